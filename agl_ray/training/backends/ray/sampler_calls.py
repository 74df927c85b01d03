"""Carries sampler calls in bulk. A request through Serve costs several milliseconds, whatever it holds.

Calls that begin together go to their replica as one request, and each reply streams back as soon as it is done.
"""

import asyncio
import logging
import secrets
import zlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

from agl_ray.types.calls import Ids, Reply, Sampling, Weights
from agl_ray.utils.concurrency import settle

logger = logging.getLogger(__name__)
Request = tuple[Ids, Sampling, Weights]
Sampled = tuple[Reply, int]
_CANCELLED = RuntimeError("The call was cancelled.")


class BatchReceiver(ABC):
    """A replica's side: it takes a batch of calls, and answers each as it finishes."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[Sampled | Exception]] = {}

    @abstractmethod
    async def generate(self, prompt: Ids, sampling: Sampling, at_least: Weights) -> Sampled: ...

    async def generate_many(self, requests: dict[str, Request]) -> AsyncIterator[dict[str, Sampled | Exception]]:
        tasks = {name: asyncio.create_task(self._outcome(request), name=name) for name, request in requests.items()}
        self._running |= tasks
        pending = set(tasks.values())
        try:
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                yield {task.get_name(): _CANCELLED if task.cancelled() else task.result() for task in done}
        finally:
            for name in tasks:
                self._running.pop(name).cancel()

    async def cancel(self, name: str) -> None:
        if task := self._running.get(name):
            task.cancel()

    async def _outcome(self, request: Request) -> Sampled | Exception:
        """One call's failure is not that of the others. It goes back as a plain error, which can be pickled."""
        try:
            return await self.generate(*request)
        except RayActorError:
            raise
        except NotImplementedError as error:
            return NotImplementedError(str(getattr(error, "cause", error)))
        except Exception as error:
            logger.exception("A call could not be sampled.")
            return RuntimeError(repr(error))


class CallBatcher:
    """The proxy's side: it batches the calls for each replica. For one event loop."""

    def __init__(self, handle: Any, replicas: int) -> None:
        self._handles = [handle.options(session_id=str(replica)) for replica in range(replicas)]
        self._unsent: dict[int, dict[str, tuple[Request, asyncio.Future[Sampled]]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def generate(self, request: Request, group: str | None) -> Sampled:
        """Calls of one group go to one replica, which has their prefix cached."""
        name, reply = secrets.token_hex(8), asyncio.get_running_loop().create_future()
        replica = zlib.crc32((group or name).encode()) % len(self._handles)
        if replica not in self._unsent:
            self._unsent[replica] = {}
            self._spawn(self._send(replica))
        self._unsent[replica][name] = request, reply
        try:
            return await reply
        except asyncio.CancelledError:
            if not self._unsent.get(replica, {}).pop(name, None):
                self._spawn(self._cancel(replica, name))
            raise

    async def _send(self, replica: int) -> None:
        calls = self._unsent.pop(replica)
        failure: Exception = RuntimeError("The replica dropped the call.")
        try:
            requests = {name: request for name, (request, _) in calls.items()}
            async for finished in self._handles[replica].options(stream=True).generate_many.remote(requests):
                for name, outcome in finished.items():
                    settle(calls[name][1], outcome)
        except Exception as error:
            failure = error
        finally:
            for _, reply in calls.values():
                settle(reply, failure)

    async def _cancel(self, replica: int, name: str) -> None:
        with suppress(Exception):  # at worst, the replica finishes a reply that nobody reads
            await self._handles[replica].cancel.remote(name)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


class ReplicaRouter(ConsistentHashRouter):
    """Session n goes to replica n. A hash of so few sessions would leave some replicas without any."""

    async def choose_replicas(self, candidate_replicas: list[Any], pending_request: Any = None) -> list[list[Any]]:
        ranks = await super().choose_replicas(candidate_replicas, pending_request)
        if not (ranks and pending_request and pending_request.metadata.session_id):
            return ranks
        replicas = sorted(candidate_replicas, key=lambda replica: replica.replica_id.unique_id)
        return [[replicas[int(pending_request.metadata.session_id) % len(replicas)]]]
