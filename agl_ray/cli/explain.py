"""`agl explain`."""

import asyncio
import json
import shlex
from pathlib import Path

from agl_ray.cli.show import describe_advantage, describe_episode, describe_findings
from agl_ray.runs.folder import read_json
from agl_ray.runs.view import FolderView
from agl_ray.traces.views import as_episode
from agl_ray.types import InputError
from agl_ray.types.errors import UnknownIdError
from agl_ray.utils.logs import printable


def explain_run(path: Path, rollout_id: str | None, as_json: bool) -> None:
    view = FolderView(path)
    report = _rollout(view, rollout_id, as_json) if rollout_id else _findings(view, path, as_json)
    print(printable(asyncio.run(report)))


async def _findings(view: FolderView, path: Path, as_json: bool) -> str:
    findings, status, error = await view.findings(), view.status(), read_json(view.run.summary).get("error")
    if as_json:
        listed = [{"code": each.code, "message": each.message} | vars(each) for each in findings]
        return json.dumps({"findings": listed, "state": status["state"], "step": status["step"], "error": error})
    lines = [f"{view.name}: {status['state']}, at step {status['step']}."]
    steps = await view.steps()
    for mode in ("train", "val"):
        if rewards := list(view.run.scores_of(steps, mode).values()):
            lines.append(f"{mode}/reward: {rewards[0]} at first, {rewards[-1]} now.")
    lines += [f"From step {change.step} on: {change}." for change in view.run.read_history().changes]
    if error:
        lines.append(f"It stopped with this error: {error}")
    return "\n".join([*lines, "", describe_findings(findings, f"agl explain {shlex.quote(str(path))} --rollout ")])


async def _rollout(view: FolderView, rollout_id: str, as_json: bool) -> str:
    async with view.reading() as store:
        try:
            episode = as_episode(await store.get_rollout_view(rollout_id))
        except UnknownIdError:
            raise InputError(
                f"--rollout: the run has no rollout {rollout_id!r}. The dashboard lists them all."
            ) from None
    if as_json:
        return json.dumps(episode)
    advantage = describe_advantage(None if episode["trained_in"] is None else episode["advantage"])
    about = f"step {episode['step']} {episode['mode']}, {advantage}"
    return "\n".join([f"Task: {episode['task']}", describe_episode(episode, about), *episode["notices"]])
