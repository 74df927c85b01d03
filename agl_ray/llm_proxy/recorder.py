"""Answers a chat call from the sampler, and records it before the agent sees it."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from agl_ray.chat import ChatCodec, Prompt
from agl_ray.config.schema import SamplerConfig
from agl_ray.llm_proxy.chat import Caller, ChatError, ChatRequest, ChatResponse, hung_up_error, unknown_attempt_error
from agl_ray.store import LightningStore
from agl_ray.tracer.chat_spans import response_id
from agl_ray.types.training import Call, CallRecord, CallTicket, Ids, Reply, Sampling, Weights

# (prompt, sampling, the oldest weights that will do, a key that keeps related calls on one replica) -> (reply, version)
Generate = Callable[[Ids, Sampling, Weights, str | None], Awaitable[tuple[Reply, int]]]
AttemptKey = tuple[str, str]


@dataclass
class _Exchange:
    """One call in progress. Without an `attempt` it is answered but not recorded."""

    attempt: AttemptKey | None
    ticket: CallTicket
    hung_up: asyncio.Future[None]
    traced_as: str | None
    notices: dict[str, str] = field(default_factory=dict)


class Recorder:
    """Holds no state between calls, so a restart loses nothing."""

    def __init__(
        self,
        store: LightningStore,
        run_id: str,
        codec: ChatCodec,
        generate: Generate,
        config: SamplerConfig,
        model_name: str,
    ) -> None:
        self.codec, self.model_name = codec, model_name
        self._store, self._run_id = store, run_id
        self._generate = generate
        self._config = config

    async def complete(self, request: ChatRequest, caller: Caller) -> ChatResponse:
        attempt = caller.attempt
        exchange = _Exchange(attempt, await self._ticket(attempt), caller.hung_up, caller.traced_as)
        try:
            return await self._answer(request, exchange)
        except ChatError as error:
            exchange.notices[error.code] = f"A call got no reply. {error}"
            raise
        finally:
            if attempt and exchange.notices:
                await self._store.add_notices(*attempt, exchange.ticket.sequence_id, exchange.notices)

    async def _ticket(self, attempt: AttemptKey | None) -> CallTicket:
        if attempt is None:
            return CallTicket(
                0, False, None, secrets.randbits(56), None, await self._store.get_weights(self._run_id), {}
            )
        try:
            ticket = await self._store.begin_call(self._run_id, *attempt)
        except ValueError:
            raise unknown_attempt_error() from None
        if ticket is None:
            raise _ended()
        return ticket

    async def _answer(self, request: ChatRequest, exchange: _Exchange) -> ChatResponse:
        began, ticket = time.time(), exchange.ticket
        prompt, parent = await self._prompt(request, exchange)
        sampling = self._sampling(request, prompt, exchange)
        reply, version = await self._sample(prompt, sampling, exchange)
        reply, text = self.codec.read_reply(prompt, reply, request.stops)
        if exchange.attempt is None:
            return ChatResponse(f"chatcmpl-{secrets.token_hex(12)}", text, reply, len(prompt.ids))
        ids, logprobs = np.array(reply.ids, np.int32), np.array(reply.logprobs, np.float32)
        record = CallRecord(
            sequence_id=ticket.sequence_id,
            call=Call(prompt.ids, ids, logprobs, sampling.temperature, version, reply.finish_reason),
            messages=request.messages,
            text=text,
            transcript=self.codec.transcript(prompt, reply),
            forked=_forked(request, ticket, parent),
            start_time=began,
            end_time=time.time(),
            traced_as=exchange.traced_as,
        )
        if not await self._store.add_call(*exchange.attempt, record, parent):
            raise _ended()
        if exchange.hung_up.done():
            await self._store.withdraw_call(*exchange.attempt, ticket.sequence_id)
            raise hung_up_error()
        return ChatResponse(response_id(exchange.attempt[1], ticket.sequence_id), text, reply, len(prompt.ids))

    async def _prompt(self, request: ChatRequest, exchange: _Exchange) -> tuple[Prompt, int | None]:
        """The prompt, and the earlier call whose ids it begins with."""
        codec, earlier = self.codec, exchange.ticket.earlier
        try:
            text = codec.render(request.messages)
        except ValueError as error:
            raise ChatError(400, "invalid_messages", str(error), "messages") from None
        # Text that could not fit even if every token were the longest is refused without being tokenised.
        if (fewest := len(text) // codec.longest_token) >= codec.max_context:
            raise self._too_long(f"more than {fewest}")
        ids, parent = None, codec.find_continued(text, earlier)
        if exchange.attempt and parent is not None:
            ids = codec.extend(
                await self._store.get_call_ids(*exchange.attempt, parent), text[earlier[parent].length :]
            )
        if ids is None:
            ids, parent = codec.encode(text), None
        if len(ids) >= codec.max_context:
            raise self._too_long(str(len(ids)))
        if not len(ids):
            raise ChatError(400, "invalid_messages", "The chat template makes no tokens of these messages.", "messages")
        return Prompt(text, ids, request.messages), parent

    def _too_long(self, tokens: str) -> ChatError:
        message = (
            f"This model's maximum context length is {self.codec.max_context} tokens. "
            f"The messages take {tokens}, which leaves no room for a reply. Shorten them."
        )
        return ChatError(400, "context_length_exceeded", message, "messages")

    def _sampling(self, request: ChatRequest, prompt: Prompt, exchange: _Exchange) -> Sampling:
        key = "temperature" if exchange.ticket.training else "val_temperature"
        temperature, notices = getattr(self._config, key), exchange.notices
        if request.temperature not in (None, temperature):
            if exchange.attempt is None:
                temperature = request.temperature
            notices[key] = (
                f"The agent's temperature {request.temperature} is overridden by sampler.{key}={temperature}."
            )
        for name in request.overridden:
            notices[name] = (
                f"The agent's {name} is not applied: training needs independent samples of the whole policy."
            )
        limit = min(self._config.max_tokens, self.codec.max_context - len(prompt.ids))
        if (request.max_tokens or 0) > limit:
            notices["max_tokens"] = (
                f"The agent's max_tokens {request.max_tokens} is lowered to {limit}, "
                "the most that sampler.max_tokens and the context allow."
            )
        return Sampling(min(request.max_tokens or limit, limit), temperature, exchange.ticket.seed, self.codec.stop_ids)

    async def _sample(self, prompt: Prompt, sampling: Sampling, exchange: _Exchange) -> tuple[Reply, int]:
        ticket = exchange.ticket
        work = asyncio.ensure_future(self._generate(prompt.ids, sampling, ticket.weights, ticket.group_id))
        timeout = None if ticket.deadline is None else ticket.deadline - time.time()
        awaited: list[asyncio.Future[Any]] = [work, exchange.hung_up]
        try:
            await asyncio.wait(awaited, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            unfinished = work.cancel()
        if exchange.hung_up.done():
            raise hung_up_error()
        if unfinished:
            raise ChatError(504, "sampler_timeout", "The sampler had not answered when rollout.timeout_s ran out.")
        if error := work.exception():
            raise ChatError(503, "sampler_error", f"The sampler failed: {error}") from error
        return work.result()


def _forked(request: ChatRequest, ticket: CallTicket, parent: int | None) -> bool:
    """Whether the last reply in the history, after earlier calls, had to be tokenised afresh."""
    replies = [place for place, message in enumerate(request.messages, 1) if message["role"] == "assistant"]
    reused = 0 if parent is None else ticket.earlier[parent].messages
    return bool(ticket.earlier and replies) and reused < replies[-1]


def _ended() -> ChatError:
    return ChatError(410, "attempt_ended", "Its attempt has ended: it finished, timed out or was replaced by a retry.")
