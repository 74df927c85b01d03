"""What a run shows: a line for each step, each warning once, and in a terminal what it is doing now."""

import shlex
from types import TracebackType
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from agl_ray.config.schema import UNTIL_STOPPED
from agl_ray.findings import Finding
from agl_ray.loop.checkpoints import remote_weights
from agl_ray.loop.run_folder import RunFolder
from agl_ray.types.training import Metrics
from agl_ray.utils.text import printable

_MAX_WARNINGS = 50


class Terminal:
    def __init__(self, steps: int, output: TextIO | None = None) -> None:
        self._steps = steps
        self._console = Console(
            file=output, force_jupyter=False, highlight=False, markup=False, emoji=False, soft_wrap=True
        )
        self._spinner = self._console.status("")
        self._warned: set[str] = set()
        self._found: set[str] = set()

    def __enter__(self) -> "Terminal":
        if self._console.is_terminal:
            self._spinner.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._console.is_terminal:
            self._spinner.stop()

    def activity(self, text: str) -> None:
        self._spinner.update(Text(text))

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def warn_once(self, key: str, text: str) -> None:
        if key in self._warned or len(self._warned) > _MAX_WARNINGS:
            return
        self._warned.add(key)
        if len(self._warned) > _MAX_WARNINGS:
            text = "Further warnings are not shown. `agl export --rollouts` has every rollout's error."
        self._console.print(f"warning: {printable(text)}", style="yellow")

    def finding(self, finding: Finding) -> None:
        if finding.code not in self._found:
            self._found.add(finding.code)
            look = f" Look at {finding.rollout_id}." if finding.rollout_id else ""
            text = f"finding {finding.code}: {finding.evidence} {finding.cure}{look}"
            self._console.print(printable(text), style="yellow")

    def step(self, metrics: Metrics) -> None:
        self.say(describe_step(metrics, self._steps))

    def finish(self, summary: dict[str, Any], run: RunFolder) -> None:
        first, last = summary["val_reward_first"], summary["val_reward_last"]
        scores = (
            ""
            if None in (first, last) or sum("val/reward" in step for step in run.steps) < 2
            else f" Validation reward: {first:.3f} -> {last:.3f}."
        )
        updates, steps = (
            f"{summary[f'{name}s']} {name}{'s' * (summary[f'{name}s'] != 1)}" for name in ("update", "step")
        )
        self.say(f"Done: {updates} in {steps}, {summary['wall_s']:.0f} s.{scores}")
        if not summary["updates"]:
            self.warn_once("no_updates", "The model did not change. It learns only where rewards differ.")
        if (newest := run.checkpoints.newest()) and (remote := remote_weights(newest)):
            self.say(f"The weights are at {remote}")
        elif summary["steps"]:
            self.say(f"Get the model with: agl export {shlex.quote(str(run.path))} --model DIR")


def describe_step(metrics: Metrics, steps: int) -> str:
    number = metrics["step"]
    parts = [f"step {number}" if steps == UNTIL_STOPPED else f"step {number:>{len(str(steps))}}/{steps}"]
    for label, prefix, counts in (("reward", "train", "rollouts"), ("val", "val", "val"), ("test", "test", "test")):
        if f"{prefix}/reward" in metrics:
            parts.append(f"{label} {metrics[f'{prefix}/reward']:.3f}")
        if failed := metrics.get(f"{counts}/failed"):
            parts.append(f"({failed} {prefix} rollouts failed)")
    if "conversations/given" in metrics and "train/loss" in metrics:
        parts.append(f"loss {metrics['train/loss']:.3f}")
    if "critic/explained_variance" in metrics:
        parts.append(f"critic explains {metrics['critic/explained_variance']:.2f}")
    if metrics.get("train/updated"):
        parts.append(f"computed {metrics['tokens/computed']} of {metrics['tokens/flat']} tokens")
    elif metrics.get("critic/warming_up"):
        parts.append("only the critic learns")
    elif "train/updated" in metrics:
        equal = "every group's rewards are equal" if metrics["tokens/skipped"] else "no rollout to train on"
        parts.append(f"no update: {'the gradient is not finite' if metrics['tokens/computed'] else equal}")
    if stale := metrics.get("groups/stale"):
        parts.append(f"({stale} stale groups sampled again)")
    if "time/step_s" in metrics:
        parts.append(f"{metrics['time/step_s']:.1f} s")
    return "  ".join(parts)
