"""The learner's ranks as actors, and the handle that replaces them all if one dies."""

import asyncio
import itertools
import re
import secrets
import shutil
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from agl_ray.config import Config
from agl_ray.runs.checkpoints import Checkpoints, step_of
from agl_ray.store import LightningStore
from agl_ray.training.backends.ray.actor_process import take_cores
from agl_ray.training.backends.ray.context import ActorContext, Heartbeat
from agl_ray.training.backends.ray.watchdog import Deaths, as_run_error, is_death, is_out_of_memory, plain_text
from agl_ray.training.rl.objective import Objective
from agl_ray.training.rl.updates import Update
from agl_ray.types.calls import Channel, Receiver
from agl_ray.types.training import Metrics, Trajectory
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.heap import return_free_memory
from agl_ray.utils.imports import collector_paused, lasting_objects

_BATCH_WAIT_S = 5  # longer means that its node has gone
_LOST_PEER = re.compile("gloo|nccl|DistNetworkError|DistStoreError|DistBackendError", re.IGNORECASE)
_IDLE_CHECK_S = 1.0
_SENDERS = 2  # a second rank serves the replica that is on the GPU of the first


class LearnerActor:
    """One rank."""

    def __init__(
        self, context: ActorContext, config: Config, objective: Objective, index: int, store: LightningStore
    ) -> None:
        self._heartbeat = Heartbeat(context, "learner", index)
        self._context, self._config, self._index, self._store = context, config, index, store
        self._objective = objective
        self._listener: int | None = None
        self._saving: Future[None] | None = None
        self._calls = itertools.count()

    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def listen(self, is_local: bool = False) -> tuple[str, int]:
        """Where ranks on several nodes meet, or the members of a broadcast. `is_local` if all are on this node."""
        address = LOOPBACK if is_local else ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
        port, self._listener = listener.getsockname()[1], listener.detach()
        return address, port

    def load(
        self, rendezvous: str | tuple[str, int], checkpoint: Path | None, sharers: int, oom_retries: int
    ) -> list[str]:
        """`rendezvous` is a fresh name if all ranks are on one node. Returns what the learner has to announce."""
        with lasting_objects():
            take_cores(sharers)
            from agl_ray.training.learner.learner import Learner
            from agl_ray.training.learner.sharding import Rank

        context, rank = self._context, Rank(self._index, self._config.learner.ranks)
        if isinstance(rendezvous, str):
            rank = replace(rank, rendezvous=context.scratch / rendezvous)
        else:
            rank = replace(rank, rendezvous=rendezvous, listener=self._listener)
        if sum(node["Alive"] for node in ray.nodes()) > 1:
            rank = replace(rank, interface=_cluster_interface())
        with self._working():
            context.adopt_model()
            context.adopt_teacher()
            with collector_paused():
                self._learner = Learner(self._config, self._objective, rank, checkpoint, oom_retries, context.open_file)
        return self._learner.notices

    def step(self, batches: "list[ray.ObjectRef[Any]]", updates: Sequence[Update], version: int) -> Metrics:
        """Trains on the workers' batches. What they lack, or the object store has lost, is read from the store."""
        with self._working():
            trajectories: dict[str, Trajectory] = {}
            for batch in ray.wait(batches, num_returns=len(batches), timeout=_BATCH_WAIT_S)[0] if batches else ():
                with suppress(RayError):
                    trajectories |= ray.get(batch, timeout=_BATCH_WAIT_S)
            if missing := sorted({rollout_id for update in updates for rollout_id in update} - trajectories.keys()):
                trajectories |= asyncio.run(self._store.get_trajectories(missing))
            self._learner.version = version
            metrics = self._learner.learn(trajectories, updates)
        return metrics | {"rollouts/reloaded": len(missing)}

    def export(self, folder: Path, as_stored: bool) -> None:
        with self._working(), self._context.writing(folder) as place:
            self._learner.export(place, as_stored)

    def stream(self, channel: Channel, as_stored: bool) -> str | None:
        with self._working():
            return self._learner.stream(channel, self._listener if self._index == 0 else None, as_stored)

    def start_saving(self, folder: Path) -> None:
        with self._working():
            self._saving = self._learner.start_saving(self._context.writing(folder))

    def has_saved(self) -> bool:
        """Raises the error of a write that has failed."""
        if self._saving and self._saving.done():
            self._saving.result()
            self._saving = None
            return_free_memory()
        return self._saving is None

    def offload(self) -> None:
        with self._working():
            self._learner.offload()

    def onload(self) -> None:
        with self._working():
            self._learner.onload()

    @contextmanager
    def _working(self) -> Iterator[None]:
        call = next(self._calls)
        self._heartbeat.progress = lambda: f"{call}/{self._learner.packs_done if call else 0}/{_files_moved()}"
        try:
            yield
        finally:
            self._heartbeat.progress = lambda: _files_moved() if self._saving and not self._saving.done() else None
            return_free_memory()


def _files_moved() -> int:
    """Rises while this process reads or writes large files, so that a slow disk is not taken for a hang."""
    counters = psutil.Process().io_counters()
    return (counters.read_chars + counters.write_chars) // 2**26


def _cluster_interface() -> str:
    """Left alone, gloo takes whatever the host name resolves to, which is often loopback."""
    ours = ray.util.get_node_ip_address()
    return next(name for name, each in psutil.net_if_addrs().items() if ours in {one.address for one in each})


def _clear_subfolders(checkpoint: Path) -> None:
    """Ranks that died half way have left files, which must not mix with the new ones. The driver's own files stay."""
    for folder in filter(Path.is_dir, checkpoint.iterdir()):
        shutil.rmtree(folder, ignore_errors=True)


class _RankLost(Exception):
    def __init__(self, index: int, error: BaseException, in_step: bool = False) -> None:
        self.index, self.error, self.is_out_of_memory = index, error, in_step and is_out_of_memory(error)


class Learners:
    """The handle of all ranks. If one dies, all start again from the checkpoint, and redo the steps since."""

    def __init__(
        self, start_actor: Callable[[int], Any], count: int, sharers: int, checkpoints: Checkpoints, deaths: Deaths
    ) -> None:
        self.notices: list[str] = []
        self._start_actor, self._count, self._sharers = start_actor, count, sharers
        self._checkpoints, self._deaths = checkpoints, deaths
        self._ranks: list[Any] = []  # started by the first call
        self._loaded = False
        self._oom_retries = 0  # how often a step has run out of memory
        self._unsaved: dict[int, Sequence[Update]] = {}  # by the version that they were applied to
        self._saving: tuple[Path, int] | None = None  # the checkpoint that is being written, and its version
        self._version = 0  # after the last step
        self._turn = asyncio.Lock()

    @property
    def is_up(self) -> bool:
        return self._loaded

    async def ready(self) -> None:
        await self.call("node")

    async def step(self, batches: list[Any], updates: Sequence[Update], version: int) -> Metrics:
        metrics = await self.call("step", batches, updates, version)
        saved = self._checkpoints.newest_step()
        self._unsaved = {each: done for each, done in self._unsaved.items() if each >= saved} | {version: updates}
        self._version = version + 1
        return metrics

    async def export(self, folder: Path, as_stored: bool) -> None:
        await self.call("export", folder, as_stored, prepare=lambda: shutil.rmtree(folder, ignore_errors=True))

    async def start_saving(self, folder: Path) -> None:
        await self.call("start_saving", folder, prepare=lambda: _clear_subfolders(folder))
        self._saving = folder, self._version

    async def answer(self) -> bool:
        """Whether all ranks are there. Unlike `ready`, it starts none."""
        return await self._ask_if_up("node")

    async def has_saved(self) -> bool:
        """False too if the ranks are lost. Those that replace them write the checkpoint as they redo its step."""
        if is_saved := await self._ask_if_up("has_saved"):
            self._saving = None
        return is_saved

    async def _ask_if_up(self, method: str) -> bool:
        async with self._turn:
            try:
                return self._loaded and all(await self._on_all(method))
            except _RankLost as loss:
                self._replace(loss)
                return False

    async def stream(
        self,
        receivers: Sequence[Receiver],
        as_stored: bool,
        timeout_s: float,
        receive: Callable[[Channel], Awaitable[list[str | None]]],
    ) -> str | None:
        """Broadcasts the weights while the replicas `receive`. Returns what went wrong."""
        async with self._turn:
            receiving = None
            try:
                await self._load()
                is_local = len({*await self._on_all("node"), *(each.node for each in receivers)}) == 1
                ((host, port),) = await self._on_all("listen", is_local, ranks=1)
                senders, gpus = min(self._count, _SENDERS), sum(each.gpus for each in receivers)
                receiving = asyncio.ensure_future(receive(channel := Channel(host, port, senders, gpus, timeout_s)))
                failures = await self._on_all("stream", channel, as_stored)
            except _RankLost as loss:
                self._replace(loss)
                failures = [plain_text(loss.error)]
            failures += await receiving if receiving else []
        return next(filter(None, failures), None)

    async def call(self, method: str, *arguments: Any, prepare: Callable[[], None] = lambda: None) -> Any:
        """Rank 0's result, however often the ranks have to be replaced first."""
        async with self._turn:
            while True:
                try:
                    await self._load()
                    prepare()
                    return (await self._on_all(method, *arguments))[0]
                except _RankLost as loss:
                    self._replace(loss)

    async def keep_running(self) -> None:
        """Finds a death between steps, so that the ranks are back by the time that they are needed."""
        while True:
            await asyncio.sleep(_IDLE_CHECK_S)
            await self.ready()

    async def _load(self) -> None:
        if self._loaded:
            return
        self._ranks = self._ranks or [self._start_actor(index) for index in range(self._count)]
        rendezvous: Any = f"rendezvous-{secrets.token_hex(4)}"
        if len(set(await self._on_all("node"))) > 1:
            (rendezvous,) = await self._on_all("listen", ranks=1)
        checkpoint = self._checkpoints.newest()  # read once, since the loop may be promoting the next
        try:
            of_ranks = await self._on_all("load", rendezvous, checkpoint, self._sharers, self._oom_retries)
            self.notices = list(dict.fromkeys(itertools.chain(*of_ranks)))
        finally:
            if checkpoint and not checkpoint.exists():
                raise _RankLost(0, FileNotFoundError(f"{checkpoint} gave way to a newer one while it was loaded."))
        for version, updates in self._unsaved.items():
            if not checkpoint or version >= step_of(checkpoint):
                await self._on_all("step", [], updates, version)
                if self._saving and self._saving[1] == version + 1:
                    _clear_subfolders(self._saving[0])
                    await self._on_all("start_saving", self._saving[0])
        self._loaded = True

    def _replace(self, loss: _RankLost) -> None:
        for rank in self._ranks:
            ray.kill(rank)
        news = None
        if loss.is_out_of_memory:
            self._oom_retries += 1
            news = "ran out of memory, and starts again with half as much for activations."
        self._deaths.note("learner", loss.index, loss.error, news=news)
        self._ranks, self._loaded = [], False

    async def _on_all(self, method: str, *arguments: Any, ranks: int | None = None) -> list[Any]:
        """The first failure is raised at once, since the others would wait for that rank."""
        calls = [asyncio.ensure_future(getattr(rank, method).remote(*arguments)) for rank in self._ranks[:ranks]]
        with as_run_error("The learner"):
            try:
                return await asyncio.gather(*calls)
            except RayError as error:
                lost_peer = self._count > 1 and _LOST_PEER.search(repr(getattr(error, "cause", "")))
                if not (is_death(error) or lost_peer or (method == "step" and is_out_of_memory(error))):
                    raise
                await asyncio.wait(calls, timeout=1)  # a peer's complaint may come before the news of the death
                errors = {n: each for n, call in enumerate(calls) if call.done() and (each := call.exception())}
                index = max(errors, key=lambda n: (is_out_of_memory(errors[n]), is_death(errors[n])))
                raise _RankLost(index, errors[index], method == "step") from None
