"""What a run shows: a line for each step, each warning once, and in a terminal what it is doing now."""

import shlex
from collections.abc import Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from agl_ray.config.schema import UNTIL_STOPPED, TrainConfig
from agl_ray.runs.checkpoints import remote_weights
from agl_ray.runs.findings import Finding
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.history import History
from agl_ray.runs.scores import change_of, of_source, score_of, sources_in
from agl_ray.types.training import Metrics
from agl_ray.utils.logs import printable

_MAX_WARNINGS = 50
_MAX_SOURCES_SHOWN = 4  # in the line of a step


class RunConsole:
    """All that a run prints goes through this. Text from a model or a task cannot control the terminal."""

    def __init__(self, steps: int, output: TextIO | None = None) -> None:
        self._steps = steps
        self._console = Console(
            file=output, force_jupyter=False, highlight=False, markup=False, emoji=False, soft_wrap=True
        )
        self._spinner = self._console.status("")
        self._warned: set[str] = set()
        self._found: set[tuple[str, str | None]] = set()
        self._next_start_line_s = 0.0

    def __enter__(self) -> "RunConsole":
        if self._console.is_terminal:
            self._spinner.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._spinner.stop()

    def activity(self, text: str) -> None:
        self._spinner.update(Text(text))

    def starting(self, waiting_for: Sequence[str], seconds: float) -> None:
        """A log has no spinner, so it gets a line now and then."""
        text = f"Starting, {seconds:.0f} s so far. Not up yet: {', '.join(waiting_for)}."
        self.activity(text)
        if not self._console.is_terminal and seconds >= self._next_start_line_s:
            self._next_start_line_s = max(120, 2 * seconds)
            self.say(text)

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
        if (finding.code, finding.source) not in self._found:
            self._found.add((finding.code, finding.source))
            look = f" Look at {finding.rollout_id}." if finding.rollout_id else ""
            text = f"finding {finding.code}: {finding.evidence} {finding.cure}{look}"
            self._console.print(printable(text), style="yellow")

    def step(self, metrics: Metrics) -> None:
        self.say(describe_step(metrics, self._steps))

    def finish(self, summary: dict[str, Any], run: RunFolder, train: TrainConfig) -> None:
        if reason := run.why_stopped_early(train):
            self.say(f"Stopped early, since {reason}.")
        updates, steps = (_counted(summary[f"{name}s"], name) for name in ("update", "step"))
        validation = _describe_validation(run.read_history(), run.steps)
        self.say(f"Done: {updates} in {steps}, {summary['wall_s']:.0f} s. {validation}".strip())
        if not summary["updates"]:
            self.warn_once("no_updates", "The model did not change. It learns only where rewards differ.")
        self.say_where_the_model_is(run)

    def say_where_the_model_is(self, run: RunFolder) -> None:
        if not (kept := run.checkpoints.by_step()):
            return
        history = run.read_history()
        best = history.best_step(run.steps, kept)
        if best is not None:
            worse = " That is below the starting model." if history.best_step(run.steps, [0, best]) == 0 else ""
            self.say(f"The best checkpoint is of step {best}: {history.scores_of(run.steps, 'val')[best]}.{worse}")
        if remote := remote_weights(kept[best or max(kept)]):
            self.say(f"The weights are at {remote}")
        else:
            option = " --step best" if best else ""
            self.say(f"Get the model with: agl export {shlex.quote(str(run.path))}{option} --model DIR")


def _describe_validation(history: History, steps: Sequence[Metrics]) -> str:
    """The first validation score and the last. Empty if there are not two."""
    if len(validated := history.scores_of(steps, "val")) < 2:
        return ""
    first, last = min(validated), max(validated)
    text, since = f"Validation reward: {validated[first]} -> {validated[last]}.", history.comparable_since
    if first < since <= last:
        return f"{text} They cannot be compared: how it is measured changed at step {since}."
    change = change_of(next(step for step in steps if step["step"] == last))
    return f"{text} The change is {change}." if change else text


def _counted(count: int, name: str) -> str:
    return f"{count} {name}" if count == 1 else f"{count} {name}s"


def _describe_sources(metrics: Metrics, mode: str) -> str:
    names = sources_in([metrics], mode)
    if len(names) > _MAX_SOURCES_SHOWN:
        return ""
    shown = [f"{name} {score.figure}" for name in names if (score := score_of(of_source(metrics, name), mode))]
    return f" ({', '.join(shown)})" if shown else ""


def describe_step(metrics: Metrics, steps: int) -> str:
    number = metrics["step"]
    parts = [f"step {number}" if steps == UNTIL_STOPPED else f"step {number:>{len(str(steps))}}/{steps}"]
    for label, mode in (("reward", "train"), ("val", "val"), ("test", "test")):
        if (score := score_of(metrics, mode)) and not score.is_empty:
            parts.append(f"{label} {score.with_interval}{_describe_sources(metrics, mode)}")
    if "conversations/given" in metrics and "train/loss" in metrics:
        parts.append(f"loss {metrics['train/loss']:.3f}")
    if "train/penalty" in metrics:
        parts.append(f"penalty {metrics['train/penalty']:.3g}")
    if metrics.get("curriculum/replaced"):
        parts.append(f"({metrics['curriculum/replaced']} tasks chosen by the curriculum)")
    if "teacher/kl" in metrics:
        parts.append(f"KL to the teacher {metrics['teacher/kl']:.3f}")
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
