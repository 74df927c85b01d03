"""Notices that a component has died or hangs, counts its deaths, and names it in the error."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from agl_ray.config.schema import RunConfig
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder, read_json
from agl_ray.training.backends.ray.context import BEAT_S
from agl_ray.types import RunError
from agl_ray.types.training import Metrics
from agl_ray.utils.processes import kill_tree

MAX_DEATHS = 5
_LOG_TAIL_BYTES = 2000
_NODE_WAIT_S = 20
_REPLACED_BY_RAY = ("store", "proxy", "sampler", "memory", "file_server")  # the driver replaces the others, and says so
_OUT_OF_MEMORY = re.compile("MemoryError|out of memory|can't allocate memory|running low on memory")


def component_name(role: str, index: int) -> str:
    numbered = {"learner": "Learner rank", "sampler": "Sampler replica", "worker": "Worker"}
    if role in numbered:
        return f"{numbered[role]} {index}"
    return f"Proxy {index}" if index else f"The {role.replace('_', ' ')}"


class Deaths:
    """Counts and announces the deaths of components, and stops a run in which one keeps dying."""

    def __init__(self, run: RunFolder, console: RunConsole) -> None:
        self.hangs: dict[tuple[str, int], str] = {}  # why the watchdog has ended a component
        self.noted: Counter[str] = Counter()  # by role, since the launch
        self._run, self.console = run, console
        self._by_role: Counter[str] = Counter()
        self._strikes: Counter[tuple[str, int]] = Counter()

    def note(
        self, role: str, index: int, error: BaseException | None = None, strike: bool = True, news: str | None = None
    ) -> None:
        """Raises RunError at a component's fifth strike within one step."""
        name, hang = component_name(role, index), self.hangs.pop((role, index), None)
        self.noted[role] += 1
        self._by_role[role] += 1
        self._strikes[role, index] += strike
        if self._strikes[role, index] >= MAX_DEATHS:
            cause = hang or (plain_text(error) if error else "Its process ended. The machine may be out of memory.")
            raise RunError(
                f"{name} has died {MAX_DEATHS} times within one step. {cause}{self._log_tail(role, index)}"
                "\n\nThe same command resumes the run."
            )
        if not hang:
            self.console.say(f"{name} {news or 'died, and is replaced.'}")

    def end_step(self) -> Metrics:
        counts: Metrics = {f"restarts/{role}": count for role, count in self._by_role.items()}
        self._by_role.clear()
        self._strikes.clear()
        return counts

    def _log_tail(self, role: str, index: int) -> str:
        with suppress(OSError), (log := self._run.logs / f"{role}-{index}.log").open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
            if tail := file.read().decode(errors="replace").strip():
                return f"\n\n{log} ends:\n{tail}"
        return ""


@dataclass
class _Watched:
    """Time is counted in rounds, so that a driver that was itself held up blames nobody."""

    entry: dict[str, Any]
    earlier_deaths: int
    silent_s: float = 0
    stalled_s: float = 0
    ended: bool = False


class Watchdog:
    """Kills a component whose heartbeat or progress has stopped, so that it is replaced."""

    def __init__(self, run: RunFolder, config: RunConfig, deaths: Deaths, console: RunConsole) -> None:
        self._run, self._config, self._deaths, self._console = run, config, deaths, console
        self._watched: dict[tuple[str, int], _Watched] = {}

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(BEAT_S)
            if self._run.lacks_space():  # before rollouts fail because their calls cannot be recorded
                raise RunError("No space left on device.")
            for entry in map(read_json, self._run.scratch.glob("*-*.json")):
                if "beat" in entry:
                    await self._check(self._follow(entry))

    def _follow(self, entry: dict[str, Any]) -> _Watched:
        key = entry["role"], entry["index"]
        known = self._watched.get(key)
        if known is None or (known.entry["pid"], known.entry["born"]) != (entry["pid"], entry["born"]):
            if known and entry["role"] in _REPLACED_BY_RAY:
                self._deaths.note(*key)
            self._watched[key] = known = _Watched(entry, self._deaths.noted[entry["role"]])
            return known
        known.silent_s = known.silent_s + BEAT_S if entry["beat"] == known.entry["beat"] else 0
        stalled = entry["progress"] is not None and entry["progress"] == known.entry["progress"]
        known.stalled_s, known.entry = known.stalled_s + BEAT_S if stalled else 0, entry
        return known

    async def _check(self, component: _Watched) -> None:
        entry, config = component.entry, self._config
        key = role, index = entry["role"], entry["index"]
        name = f"{component_name(*key)} (pid {entry['pid']} on {entry['node']})"
        if component.ended:
            if role == "proxy" and index:  # it serves only its own node, which may have gone
                self._run.entry_of(*key).unlink(missing_ok=True)
            elif role == "learner" and component.earlier_deaths == self._deaths.noted[role]:
                component.silent_s = 0  # on shared GPUs it is not replaced before its turn
            elif component.silent_s > config.silence_s + config.stall_s:
                raise RunError(
                    f"{name} has gone, and nothing has replaced it within run.stall_s. The cluster may have no room "
                    "for it. The same command resumes the run."
                )
            return
        if component.silent_s > config.silence_s:
            why = f"It gave no sign of life for {config.silence_s:g} s (run.silence_s)."
        elif component.stalled_s > config.stall_s:
            why = f"It made no progress for {config.stall_s:g} s (run.stall_s)."
        else:
            return
        component.ended, self._deaths.hangs[key] = True, why
        if await on_node(entry["node_id"], _end_process, entry["pid"], entry["born"]):
            self._console.say(f"{name} hangs, and is replaced. {why}")
        else:
            self._deaths.hangs.pop(key, None)


async def on_node(node_id: str, function: Any, *arguments: Any) -> Any:
    """None if the node does not answer."""
    if node_id == ray.get_runtime_context().get_node_id():
        return function(*arguments)
    there: Any = NodeAffinitySchedulingStrategy(node_id, soft=False)
    with suppress(RayError, TimeoutError):
        task: Any = ray.remote(num_cpus=0, scheduling_strategy=there)(function)
        return await asyncio.wait_for(task.remote(*arguments), _NODE_WAIT_S)
    return None


def _end_process(pid: int, born: float) -> bool:
    """Not `ray.kill`, which Serve's replicas are out of reach of. The time tells a reused id from the component's."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if abs(process.create_time() - born) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            kill_tree(pid)
            return True
    return False


def plain_text(error: BaseException) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()


def is_death(error: BaseException) -> bool:
    """Whether a process was lost. Anything else is a fault that another process would repeat."""
    if isinstance(error, ActorDiedError) and error.actor_init_failed:
        return False
    return isinstance(error, RayError) and not isinstance(error, RayTaskError | RuntimeEnvSetupError)


def is_out_of_memory(error: BaseException) -> bool:
    """By torch's word, Python's or Ray's. The kernel's cannot be told from any other kill."""
    cause = getattr(error, "cause", error)
    return bool(_OUT_OF_MEMORY.search(f"{type(cause).__name__} {cause}"))


@contextmanager
def as_run_error(component: str) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise RunError(
            f"{component} failed: {plain_text(error)}\n\n"
            "The run's logs/ folder has more. The same command resumes the run."
        ) from None
