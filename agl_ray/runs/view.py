"""Reads a run folder from outside, live or not, without Ray."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from agl_ray.config.load import PRIVATE_KEYS
from agl_ray.runs.findings import RECENT_ROLLOUTS, Evidence, Finding, diagnose
from agl_ray.runs.folder import RunFolder, read_json
from agl_ray.runs.history import SOURCE_AGENTS, digest_of
from agl_ray.runs.report import Side, read_side, report_on
from agl_ray.store import LightningStore
from agl_ray.types import InputError
from agl_ray.types.training import Metrics

_STORE_WAIT_S = 5
_FRESH_S = 20  # how long a live run's findings are cached


class FolderView:
    """A run as the commands and the dashboard read it."""

    def __init__(self, path: Path) -> None:
        self.run = RunFolder.existing(path)
        self.name, self.run_id = self.run.path.resolve().name, self.run.id
        self._found: tuple[object, list[Finding]] = None, []

    def status(self) -> dict[str, Any]:
        run = self.run
        live, summary = run.is_live(), read_json(run.summary)
        state = "running" if live else summary.get("state", "running")
        if state == "running" and not live:  # it was killed
            state = "interrupted"
        processes = run.processes() if live else []
        roles = ("proxy", "store", "dashboard", "metrics")
        urls = {f"{role}_url": run.url_of(role) if live else None for role in roles}
        return {
            "state": state,
            "step": summary.get("steps", 0),
            **urls,
            "store_url": run.store_url() or urls["store_url"],
            **({"token": token} if live and (token := run.own_token()) else {}),
            "processes": [{key: each[key] for key in ("role", "pid", "node")} for each in processes],
        }

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[LightningStore]:
        url = self.run.store_url()
        if not (url or self.run.store.is_file()):
            raise InputError(f"{self.run.path} has no {self.run.store.name}: the run has not begun, or it was removed.")
        with self.run.open_store(url, to_read=True) as store:
            try:
                await asyncio.wait_for(store.get_weights(self.run_id), _STORE_WAIT_S)
            except TimeoutError:
                raise InputError(f"The rollouts are in the store at {url}, which does not answer. Start it.") from None
            yield store

    async def steps(self) -> list[Metrics]:
        return self.run.logged_steps()

    async def model(self) -> str | None:
        """A checkpoint has the tokenizer too, so a run folder can be read on another machine."""
        newest = self.run.checkpoints.newest()
        return str(newest / "model") if newest and (newest / "model").is_dir() else self.run.read_config().model.name

    async def findings(self) -> list[Finding]:
        steps, ended = self.run.logged_steps(), not self.run.is_live()
        moment = steps[-1:], read_json(self.run.summary), ended or time.monotonic() // _FRESH_S
        if self._found[0] != moment:
            async with self.reading() as store:
                training = await store.get_recent_groups(self.run_id, "train", RECENT_ROLLOUTS)
                groups = training or await store.get_recent_groups(self.run_id, "val", RECENT_ROLLOUTS)
            config, traits = self.run.read_config(), self.run.read_history().traits
            self._found = moment, diagnose(Evidence(config, steps, groups, ended, bool(training), traits))
        return self._found[1]

    async def settings(self) -> dict[str, Any]:
        """By dotted key. One that may hold a secret is there as a digest."""
        history = self.run.read_history()
        project = {f"project.{name}": value for name, value in vars(history.project).items()}
        changes = [f"From step {change.step} on: {change}." for change in history.changes]
        private = history.settings.keys() & {*PRIVATE_KEYS, SOURCE_AGENTS}
        unset = {key: None for key in private if history.settings[key] in map(digest_of, ("null", "{}"))}
        digests = sorted(private - unset.keys())
        return {"values": project | history.settings | unset, "digests": digests, "changes": changes}

    async def compare(self, own_step: int | None, other: "FolderView", other_step: int | None) -> dict[str, Any]:
        """`other` against this run. A step that is None is the best, or within one run, on this side, the first."""
        if own_step is None and other.run.path.samefile(self.run.path):
            validated = [int(step["step"]) for step in self.run.logged_steps() if "val/reward" in step]
            if len(validated) == 1:
                raise InputError(f"{self.run.path} has only one score. Name a second run or evaluation to compare.")
            own_step = min(validated, default=None)
        return report_on(await self._side(own_step), await other._side(other_step))

    async def _side(self, step: int | None) -> Side:
        async with self.reading() as store:
            return await read_side(self.run, store, step)

    async def health(self) -> dict[str, Any]:
        run, status = self.run, self.status()
        components = []
        for entry in run.processes() if status["state"] == "running" else ():
            with suppress(OSError):  # it has just ended
                silent_s = time.time() - run.entry_of(entry["role"], entry["index"]).stat().st_mtime
                known = {key: entry[key] for key in ("role", "index", "pid", "node")}
                components.append(known | {"silent_s": silent_s if "beat" in entry else 0})
        return {"state": status["state"], "error": read_json(run.summary).get("error"), "parts": components}
