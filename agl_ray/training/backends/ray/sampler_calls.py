"""Carries sampler calls in bulk. A request through Serve costs several milliseconds, whatever it holds.

Calls that begin together go to their replica as one request, and each reply streams back as soon as it is done. The new
tokens of all its streamed calls come back together, a few times a second.
"""

import asyncio
import functools
import logging
import random
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter

from agl_ray.types.calls import Ids, OnTokens, Reply, Sampling, Weights
from agl_ray.utils.concurrency import settle

logger = logging.getLogger(__name__)
Request = tuple[Ids, Sampling, Weights]
Sampled = tuple[Reply, int]
# By the names of calls: the new tokens of those that stream, and the outcomes of those that have ended.
Progress = tuple[dict[str, Reply], dict[str, Sampled | Exception]]
_CANCELLED = RuntimeError("The call was cancelled.")
_MIN_PAUSE_S = 0.05  # between two messages of tokens, for one request
_TOKEN_MESSAGES_PER_S = 100  # for one replica, so that many streams do not take its time from sampling


class _Outbox:
    """The tokens that wait for a request's next message, and when that is due."""

    def __init__(self) -> None:
        self.due = asyncio.Event()
        self._runs: dict[str, list[Reply]] = {}
        self._loop = asyncio.get_running_loop()
        self._not_before = self._loop.time()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, name: str, run: Reply) -> None:
        self._runs.setdefault(name, []).append(run)
        if self._timer is None:
            self._timer = self._loop.call_at(self._not_before, self.due.set)

    def take(self, pause_s: float) -> dict[str, Reply]:
        """Empties it. Further tokens are due only after the pause."""
        self.due.clear()
        if self._timer:
            self._timer.cancel()
            self._timer, self._not_before = None, self._loop.time() + pause_s
        runs, self._runs = self._runs, {}
        return {name: Reply.join(each) for name, each in runs.items()}


class BatchReceiver(ABC):
    """A replica's side: it takes a batch of calls, and answers each as it finishes."""

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[Sampled | Exception]] = {}
        self._streaming_requests = 0

    @abstractmethod
    async def generate(
        self, prompt: Ids, sampling: Sampling, at_least: Weights, on_tokens: OnTokens | None = None
    ) -> Sampled: ...

    async def generate_many(self, requests: dict[str, Request], streamed: Collection[str]) -> AsyncIterator[Progress]:
        outbox, tasks = _Outbox(), {}
        for name, request in requests.items():
            on_tokens = functools.partial(outbox.add, name) if name in streamed else None
            tasks[name] = asyncio.create_task(self._outcome(request, on_tokens), name=name)
            tasks[name].add_done_callback(lambda _: outbox.due.set())
        self._running |= tasks
        self._streaming_requests += bool(streamed)
        pending = set(tasks.values())
        try:
            while pending:
                await outbox.due.wait()
                done = {task for task in pending if task.done()}
                pending -= done
                runs = outbox.take(max(_MIN_PAUSE_S, self._streaming_requests / _TOKEN_MESSAGES_PER_S))
                if runs or done:
                    yield runs, {task.get_name(): _CANCELLED if task.cancelled() else task.result() for task in done}
        finally:
            self._streaming_requests -= bool(streamed)
            for name in tasks:
                self._running.pop(name).cancel()

    async def cancel(self, name: str) -> None:
        if task := self._running.get(name):
            task.cancel()

    async def _outcome(self, request: Request, on_tokens: OnTokens | None) -> Sampled | Exception:
        """One call's failure is not that of the others. It goes back as a plain error, which can be pickled."""
        try:
            return await self.generate(*request, on_tokens)
        except NotImplementedError as error:
            return NotImplementedError(str(error))
        except Exception as error:
            logger.exception("A call could not be sampled.")
            return RuntimeError(repr(error))


class BatchForwarder:
    """A replica's side, if its `BatchReceiver` is another actor. Batches and their messages pass through whole."""

    def __init__(self, host: Any) -> None:
        self._host = host

    async def generate_many(self, requests: dict[str, Request], streamed: Collection[str]) -> AsyncIterator[Progress]:
        messages = self._host.generate_many.remote(requests, streamed)
        try:
            async for message in messages:
                yield await message
        except (asyncio.CancelledError, GeneratorExit):
            ray.cancel(messages)
            raise

    async def cancel(self, name: str) -> None:
        await self._host.cancel.remote(name)


@dataclass(frozen=True)
class _Call:
    """A call that waits for its reply."""

    request: Request
    on_tokens: OnTokens | None
    reply: asyncio.Future[Sampled]

    def deliver(self, run: Reply) -> None:
        if self.on_tokens and not self.reply.done():
            try:
                self.on_tokens(run)
            except Exception as error:
                settle(self.reply, error)


class CallBatcher:
    """The proxy's side: it batches the calls for each replica. For one event loop."""

    def __init__(self, handle: Any, replicas: int) -> None:
        self._handles = [handle.options(session_id=str(replica)) for replica in range(replicas)]
        self._unsent: dict[int, dict[str, _Call]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def generate(self, request: Request, replica: int | None, on_tokens: OnTokens | None = None) -> Sampled:
        """The store has chosen the replica of an attempt's calls. Any other call goes to one at random."""
        name, reply = secrets.token_hex(8), asyncio.get_running_loop().create_future()
        replica = random.randrange(len(self._handles)) if replica is None else replica % len(self._handles)
        if replica not in self._unsent:
            self._unsent[replica] = {}
            self._spawn(self._send(replica))
        self._unsent[replica][name] = _Call(request, on_tokens, reply)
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
            requests = {name: call.request for name, call in calls.items()}
            streamed = {name for name, call in calls.items() if call.on_tokens}
            messages = self._handles[replica].options(stream=True).generate_many.remote(requests, streamed)
            async for runs, finished in messages:
                for name, run in runs.items():
                    calls[name].deliver(run)
                    # Its listener raised, or its cancellation reached the replica before the call did.
                    if calls[name].reply.done() and name not in finished:
                        self._spawn(self._cancel(replica, name))
                for name, outcome in finished.items():
                    settle(calls[name].reply, outcome)
        except Exception as error:
            failure = error
        finally:
            for call in calls.values():
                settle(call.reply, failure)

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
