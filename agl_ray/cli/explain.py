"""`agl explain`, and the text of episodes, findings and a run's status, which other commands print too."""

import asyncio
import json
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agl_ray.runs.findings import Finding
from agl_ray.runs.folder import read_json
from agl_ray.runs.history import History
from agl_ray.runs.scores import change_of, of_source, sources_in
from agl_ray.runs.view import FolderView
from agl_ray.traces.views import as_episode
from agl_ray.types import InputError
from agl_ray.types.calls import Message
from agl_ray.types.errors import UnknownIdError
from agl_ray.types.training import Metrics
from agl_ray.utils import access
from agl_ray.utils.logs import printable

_ENDINGS = {"failed": "by its own doing", "lost": "not by the model's doing"}


def explain_run(path: Path, rollout_id: str | None, as_json: bool) -> None:
    view = FolderView(path)
    report = _rollout(view, rollout_id, as_json) if rollout_id else _findings(view, path, as_json)
    print(printable(asyncio.run(report)))


async def _findings(view: FolderView, path: Path, as_json: bool) -> str:
    findings, status, error = await view.findings(), view.status(), read_json(view.run.summary).get("error")
    if as_json:
        listed = [{"code": each.code, "message": each.message} | vars(each) for each in findings]
        about = {"state": status["state"], "step": status["step"], "error": error}
        return json.dumps({"findings": listed} | about | {"val_change": read_json(view.run.summary).get("val_change")})
    lines = [f"{view.name}: {status['state']}, at step {status['step']}."]
    steps, history = await view.steps(), view.run.read_history()
    for mode in ("train", "val"):
        lines += _progress(f"{mode}/reward", history, steps, mode)
        for name in sources_in(steps, mode):
            lines += _progress(f"  source {name}", history, [of_source(step, name) for step in steps], mode)
    if any(step.get("curriculum/replaced") for step in steps):
        lines.append("A curriculum changes the mix of training tasks, so judge this run by its validation.")
    if (best := history.best_step(steps, view.run.checkpoints.by_step())) is not None:
        lines.append(f"The best checkpoint is of step {best}.")
    lines += [f"From step {change.step} on: {change}." for change in history.changes]
    if error:
        lines.append(f"It stopped with this error: {error}")
    return "\n".join([*lines, "", describe_findings(findings, f"agl explain {shlex.quote(str(path))} --rollout ")])


def _progress(label: str, history: History, steps: Sequence[Metrics], mode: str) -> list[str]:
    """A line on the first score and the newest, if there are any."""
    scores = history.scores_of(steps, mode)
    if all(score.is_empty if history.traits.needs_rewards else score.mean is None for score in scores.values()):
        return []
    line = f"{label}: {scores[min(scores)].with_interval} at first, {scores[max(scores)].with_interval} now."
    change = change_of(next(step for step in steps if step["step"] == max(scores)), mode)
    since = f" since step {history.comparable_since}" if min(scores) < history.comparable_since <= max(scores) else ""
    return [f"{line} The change{since} is {change}." if change else line]


async def _rollout(view: FolderView, rollout_id: str, as_json: bool) -> str:
    async with view.reading() as store:
        try:
            episode = as_episode(await store.get_rollout_view(rollout_id))
        except UnknownIdError:
            message = f"--rollout: the run has no rollout {rollout_id!r}. The dashboard lists them all."
            raise InputError(message) from None
    if as_json:
        return json.dumps(episode)
    advantage = describe_advantage(None if episode["trained_in"] is None else episode["advantage"])
    about = f"step {episode['step']} {episode['mode']}, {advantage}"
    return "\n".join([f"Task: {episode['task']}", describe_episode(episode, about), *episode["notices"]])


def describe_episode(episode: dict[str, Any], about: str, same_start: Sequence[Message] = ()) -> str:
    """`episode` is what `as_episode` gives. Its first messages are left out if they are `same_start`."""
    earned = episode["reward"]
    reward = _ENDINGS.get(episode["ending"], "no reward") if earned is None else f"reward {earned:g}"
    state = "lost" if episode["ending"] == "lost" and episode["status"] == "failed" else episode["status"]
    tries = f"{len(episode['attempts'])} attempts" if episode["attempts"][1:] else None
    lines = [", ".join(filter(None, [f"{episode['rollout_id']}: {state}", reward, about, tries]))]
    for place, call in enumerate(episode["calls"]):
        if not call["continues"]:
            lines.append(f"  (again from message {call['kept']})" if call["kept"] else "  (a new conversation)")
        if place or call["messages"] != same_start:
            lines += [_message(message, message["role"]) for message in call["messages"]]
        lines.append(_message(call["answer"], f"assistant [{_facts(call)}]"))
    if episode["judges_reason"]:
        lines.append(_labelled("the judge", episode["judges_reason"]))
    if episode["error"]:
        lines.append(_labelled("error", episode["error"]))
    return "\n".join(lines)


def describe_advantage(advantages: list[float] | None) -> str:
    if advantages is None:
        return "not trained on"
    return "advantage " + (" ".join(f"{each:+.2f}" for each in advantages) or "for each token")


def _facts(call: dict[str, Any]) -> str:
    if "ids" not in call:
        return "another model"
    flags = {"cut": call["finish_reason"] == "length", "forked": call["forked"], "excluded": not call["trained"]}
    rewards = [f"{name} {value:g}" for name, value in call["parts"].items()]
    return ", ".join([f"{len(call['ids'])} tokens", *(flag for flag, is_set in flags.items() if is_set), *rewards])


def _message(message: Message, label: str) -> str:
    thought = message.get("reasoning_content")
    tools = ["calls {name}({arguments})".format(**call["function"]) for call in message.get("tool_calls") or ()]
    parts = [f"(thinks) {thought}" if thought else None, message.get("content"), *tools]
    return _labelled(label, "\n".join(map(str, filter(None, parts))))


def _labelled(label: str, text: str) -> str:
    return f"  {label}: {textwrap.indent(text, '      ').lstrip(' ')}"


def describe_findings(findings: Sequence[Finding], how_to_look: str = "") -> str:
    def described(finding: Finding) -> str:
        look = f"Look at: {how_to_look}{finding.rollout_id}" if finding.rollout_id else None
        lines = finding.evidence, textwrap.indent(finding.error or "", "| "), finding.cure, look
        return f"{finding.code}\n" + textwrap.indent("\n".join(filter(None, lines)), "  ")

    return "\n\n".join(map(described, findings)) or "No findings."


def describe_status(status: dict[str, Any]) -> str:
    if status["dashboard_url"]:
        status = status | {"dashboard_url": access.link(status["dashboard_url"], status.get("token"))}
    lines = [f"{key:<14} {value}" for key, value in status.items() if key != "processes" and value is not None]
    return "\n".join(lines + ["{role:<14} pid {pid} on {node}".format(**process) for process in status["processes"]])
