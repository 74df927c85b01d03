"""Answers a call from the sampler, and records it before the agent sees it."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from agl_ray.config.schema import UNASKED_MAX_TOKENS, SamplerConfig
from agl_ray.llm_proxy.chat import Caller, ChatError, ChatRequest, ChatResponse, hung_up_error, unknown_attempt_error
from agl_ray.llm_proxy.images import ImageIntake
from agl_ray.llm_proxy.last_calls import AttemptKey, LastCalls
from agl_ray.llm_proxy.live import LiveReplies, OnPiece
from agl_ray.llm_proxy.prompts import Notices, grammar_for, prompt_text
from agl_ray.llm_proxy.replies import response_to
from agl_ray.model.chat import ChatCodec, Prompt
from agl_ray.model.chat.images import PromptImages, placeholders_in
from agl_ray.model.chat.template import after, unescaped
from agl_ray.store import LightningStore
from agl_ray.traces.chat_spans import response_id
from agl_ray.types.calls import (
    FROZEN,
    Call,
    CallRecord,
    CallReservation,
    Ids,
    OnTokens,
    Origin,
    Reply,
    Sampling,
    Weights,
    context_after,
    without_overlap,
)
from agl_ray.types.statuses import Role

_API_TEMPERATURE = 1.0  # what a request without one means to OpenAI and Anthropic


class Generate(Protocol):
    """Returns a reply, and the version of the weights that sampled its first token. `replica` None is any."""

    def __call__(
        self,
        prompt: Ids,
        sampling: Sampling,
        at_least: Weights,
        replica: int | None,
        on_tokens: OnTokens | None = None,
        /,
    ) -> Awaitable[tuple[Reply, int]]: ...


@dataclass
class _Choice:
    """One of a request's `n` replies, while it is prepared, sampled and recorded."""

    request: ChatRequest
    reservation: CallReservation
    origin: Origin
    notices: Notices
    began: float = field(default_factory=time.time)
    parent: CallRecord | None = None  # the earlier call whose ids its prompt begins with
    train_ids: Ids | None = None
    id: str = field(init=False)  # of its response
    images: PromptImages = field(init=False)
    prompt: Prompt = field(init=False)
    sampling: Sampling = field(init=False)

    @property
    def is_untrained(self) -> bool:
        """Whether it is known already that the call will not be trained on."""
        return self.origin.is_side_call or self.origin.is_of_other_agent(self.reservation.agent_match)


class Recorder:
    """Samples and records the calls to the policy. What it remembers is also in the store, so a restart loses none."""

    def __init__(
        self,
        store: LightningStore,
        run_id: str,
        codec: ChatCodec,
        generate: Generate,
        config: SamplerConfig,
        model_name: str,
        roles: Mapping[str, Role] | None = None,
        open_attempts: int = 64,
    ) -> None:
        """`open_attempts` is about how many run at once."""
        self._last_calls = LastCalls(2 * open_attempts)
        self.codec, self.model_name, self.roles = codec, model_name, dict(roles or {})
        self.store, self._run_id = store, run_id
        self._generate = generate
        self._config = config
        self._images = ImageIntake(codec.images, self.id_of_image)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.model_name, *self.roles]))

    async def complete(
        self, name: str, requests: Sequence[ChatRequest], caller: Caller, on_piece: OnPiece | None = None
    ) -> list[ChatResponse]:
        """Answers one request for each choice. Unless the agent gets them all, none is trained on."""
        attempt, origin = caller.attempt, Origin(self.roles.get(name, "policy"), caller.in_judge, caller.agent)
        undeclared = None if name in self.roles else name or None
        choices = [
            _Choice(request, await self._reserve(caller, undeclared, index), origin, request.notices | caller.notices)
            for index, request in enumerate(requests)
        ]
        responses: list[ChatResponse] = []
        try:
            _refuse_second_name(choices[0].reservation.policy_name, undeclared, self.model_name)
            for choice in choices:
                await self._prepare(choice, caller)
            caller.accepted.set()
            prompts = [(each.request, each.prompt) for each in choices]
            live = LiveReplies(self.codec, prompts, choices[0].id, on_piece) if on_piece else None
            for index, sampled in enumerate(await self._sample(choices, caller, live)):
                responses.append(await self._record(choices[index], *sampled, attempt, _span_of(caller, index)))
                if live:
                    live.check(index, responses[index].message)
            if caller.hung_up.done():
                raise hung_up_error()
            return responses
        except BaseException as error:
            if isinstance(error, Exception):
                code = error.code if isinstance(error, ChatError) else "proxy_error"
                choices[0].notices[code] = f"A call got no reply. {error}"
            if attempt:
                for choice in choices[: len(responses)]:
                    await self.store.withdraw_call(*attempt, choice.reservation.sequence_id)
            raise
        finally:
            for choice in choices:
                if attempt and choice.notices:
                    sequence_id = choice.reservation.sequence_id
                    await self.store.add_notices(*attempt, sequence_id, choice.notices, origin.is_side_call)

    async def count_tokens(self, request: ChatRequest) -> int:
        images = await self._images.admit(request.images, keep=False)
        return len(await asyncio.to_thread(self._encode, request, images))

    async def id_of_image(self, url: str) -> int:
        return await self.store.add_image(url)

    async def _reserve(self, caller: Caller, name: str | None, index: int) -> CallReservation:
        if caller.attempt is None:
            weights = await self.store.get_weights(self._run_id)
            return CallReservation(0, False, None, secrets.randbits(56), None, weights, {}, keeps_temperature=True)
        sent = replace(caller.sent, digest=f"{caller.sent.digest}/{index}") if caller.sent else None
        try:
            reservation = await self.store.begin_call(self._run_id, *caller.attempt, name, sent, self._config.replicas)
        except ValueError:
            raise unknown_attempt_error() from None
        if reservation is None:
            raise _ended()
        return reservation

    async def _prepare(self, choice: _Choice, caller: Caller) -> None:
        request, codec = choice.request, self.codec
        attempt, number = caller.attempt, choice.reservation.sequence_id
        choice.id = response_id(attempt[1], number) if attempt else f"chatcmpl-{secrets.token_hex(12)}"
        choice.images = images = await self._images.admit(request.images)
        escaped = await caller.compute(self._text, request, images, choice.notices)
        ids, text = await self._ids(escaped, choice, caller), unescaped(escaped)
        if len(ids) >= codec.max_context:
            raise self._too_long(str(len(ids)))
        if not len(ids):
            raise ChatError(400, "invalid_messages", "The prompt has no tokens.", "messages")
        choice.prompt = Prompt(text, ids, request.messages or [{"role": "user", "content": text}])
        if request.train_messages:
            choice.train_ids = await caller.compute(
                self._encode, replace(request, messages=request.train_messages), images
            )
            if len(choice.train_ids) >= codec.max_context:
                raise self._too_long(str(len(choice.train_ids)))
        grammar = None
        if request.tool_choice == "required" or request.schema is not None:
            grammar = await asyncio.to_thread(grammar_for, codec, request, choice.prompt)
        max_tokens, temperature = self._max_tokens(choice), self._temperature(choice)
        seed = choice.reservation.seed if request.seed is None else request.seed
        shown = {image.id: image.url for image in images.values() if image.id in ids}
        choice.sampling = Sampling(
            max_tokens, temperature, seed, codec.stop_ids, grammar, request.top_logprobs, request.shaping, shown
        )

    def _text(self, request: ChatRequest, images: PromptImages, notices: Notices) -> str:
        given = request.bare_prompt
        if isinstance(given, list) and len(given) >= self.codec.max_context:
            raise self._too_long(str(len(given)))
        text = prompt_text(self.codec, request, images, notices)
        if self.codec.is_far_too_long(text) or placeholders_in(text, images) >= self.codec.max_context:
            raise self._too_long(f"more than {self.codec.max_context}")
        return text

    def _encode(self, request: ChatRequest, images: PromptImages) -> Ids:
        return self.codec.encode(self._text(request, images, {}), images)

    async def _ids(self, text: str, choice: _Choice, caller: Caller) -> Ids:
        if isinstance(given := choice.request.bare_prompt, list):
            return np.array(given, np.int32)
        if caller.attempt and (parent := await self._continued_call(unescaped(text), choice, caller.attempt)):
            before, tail = context_after(parent)[0], after(text, parent.transcript.length)
            if (ids := await caller.compute(self.codec.extend, before, tail, choice.images)) is not None:
                choice.parent = parent
                return ids
        return await caller.compute(self.codec.encode, text, choice.images)

    async def _continued_call(self, text: str, choice: _Choice, attempt: AttemptKey) -> CallRecord | None:
        number = self.codec.find_continued(text, choice.reservation.earlier)
        if number is None and choice.reservation.has_more_earlier:
            number = self.codec.find_continued(text, await self.store.get_transcripts(*attempt))
        if number is None:
            return None
        last = self._last_calls.get(attempt)
        return last if last and last.sequence_id == number else await self.store.get_call(*attempt, number)

    def _too_long(self, tokens: str) -> ChatError:
        message = (
            f"This model's maximum context length is {self.codec.max_context} tokens. "
            f"The messages take {tokens}, which leaves no room for a reply. Shorten them."
        )
        if self.codec.images:
            message += " If they have images, images.processor can make those take fewer tokens."
        return ChatError(400, "context_length_exceeded", message, "messages")

    def _temperature(self, choice: _Choice) -> float:
        key = "temperature" if choice.reservation.training else "val_temperature"
        ours, theirs = getattr(self._config, key), choice.request.temperature
        if theirs is None:
            return _API_TEMPERATURE if ours is None or choice.origin.is_side_call else ours
        if ours is None or choice.reservation.keeps_temperature or choice.is_untrained:
            return theirs if theirs >= 0.01 else 0  # dividing by less could overflow
        if theirs != ours:
            choice.notices[key] = f"The agent's temperature {theirs} is overridden by sampler.{key}={ours}."
        return ours

    def _max_tokens(self, choice: _Choice) -> int:
        taken = max(len(choice.prompt.ids), 0 if choice.train_ids is None else len(choice.train_ids))
        limit, cause = self.codec.max_context - taken, "the room left in the context"
        wanted = choice.request.max_tokens
        if wanted is None:
            return min(limit, self._config.max_tokens or UNASKED_MAX_TOKENS)
        if self._config.max_tokens and self._config.max_tokens < limit and not choice.origin.is_side_call:
            limit, cause = self._config.max_tokens, "sampler.max_tokens"
        if wanted > limit:
            choice.notices["max_tokens"] = f"The agent's max_tokens {wanted} is lowered to {limit}, which is {cause}."
        return min(wanted, limit)

    async def _sample(
        self, choices: list[_Choice], caller: Caller, live: LiveReplies | None
    ) -> list[tuple[Reply, int]]:
        reservation = choices[0].reservation
        weights = FROZEN if choices[0].origin.role == "frozen" else reservation.weights
        calls = [
            partial(self._generate, each.prompt.ids, each.sampling, weights, reservation.replica) for each in choices
        ]
        if live:
            calls = [partial(call, partial(live.feed, index)) for index, call in enumerate(calls)]
        tasks = [asyncio.ensure_future(call()) for call in calls]
        try:
            await self._wait(asyncio.gather(*tasks, return_exceptions=True), reservation, caller)
        finally:
            unfinished = [task for task in tasks if task.cancel()]
        if caller.hung_up.done():
            raise hung_up_error()
        if unfinished:
            raise ChatError(504, "sampler_timeout", "The sampler had not answered when rollout.timeout_s ran out.")
        for error in filter(None, (task.exception() for task in tasks)):
            if isinstance(error, NotImplementedError):
                raise ChatError(400, "unsupported_parameter", f"This cannot be sampled: {error}.")
            raise ChatError(503, "sampler_error", f"The sampler failed: {error}") from error
        return [task.result() for task in tasks]

    async def _wait(self, work: asyncio.Future[Any], reservation: CallReservation, caller: Caller) -> None:
        """Waits until the work is done, the agent hangs up or the attempt's time is over."""

        async def ends_within(seconds: float | None) -> bool:
            awaited: list[asyncio.Future[Any]] = [work, caller.hung_up]
            return bool((await asyncio.wait(awaited, timeout=seconds, return_when=asyncio.FIRST_COMPLETED))[0])

        if caller.attempt is None or reservation.deadline is None or reservation.time_limit is None:
            await ends_within(None)
            return
        # A timeout is the sampler's fault if one reply took half of the attempt's time. Note that before it comes.
        half = reservation.time_limit / 2
        if half < reservation.deadline - time.time() and not await ends_within(half):
            slow = {"sampler_slow": "The sampler took more than half of rollout.timeout_s over one reply."}
            await self.store.add_notices(*caller.attempt, reservation.sequence_id, slow)
        await ends_within(reservation.deadline - time.time())

    async def _record(
        self, choice: _Choice, sampled: Reply, version: int, attempt: AttemptKey | None, traced_as: str | None
    ) -> ChatResponse:
        prompt, sampling, sequence_id = choice.prompt, choice.sampling, choice.reservation.sequence_id
        answer = response_to(self.codec, choice.request, prompt, sampled, choice.notices)
        reply, message = answer.reply, answer.message
        if attempt:
            ids, logprobs = np.array(reply.ids, np.int32), np.array(reply.logprobs, np.float32)
            call = Call(prompt.ids, ids, logprobs, sampling.temperature, version, reply.finish_reason, sampling.grammar)
            if len(set(versions := sampled.versions[: len(ids)])) > 1:
                call = replace(call, later_versions=np.array(versions, np.int32))
            record = CallRecord(
                sequence_id=sequence_id,
                call=call,
                messages=prompt.messages,
                text=answer.text,
                transcript=self.codec.transcript(prompt, reply),
                forked=_forked(choice),
                start_time=choice.began,
                end_time=time.time(),
                traced_as=traced_as,
                reply=None if message == {"role": "assistant", "content": answer.text} else message,
                tools=choice.request.tools,
                train_prompt_ids=choice.train_ids,
                origin=choice.origin,
                placeholder_id=self.codec.images.placeholder_id if self.codec.images and choice.images else None,
            )
            await self._store_call(attempt, record, choice.parent or self._last_calls.get(attempt))
        thought = len(self.codec.encode(message["reasoning_content"])) if "reasoning_content" in message else 0
        return replace(answer, id=choice.id, reasoning_tokens=min(thought, len(reply.ids)))

    async def _store_call(self, attempt: AttemptKey, record: CallRecord, earlier: CallRecord | None) -> None:
        """Sends only what the call adds to an `earlier` one. Without that, the store looks for one itself."""
        if earlier and earlier.sequence_id < record.sequence_id:
            is_stored = await self.store.add_continuation(*attempt, *without_overlap(record, earlier))
        else:
            is_stored = await self.store.add_call(*attempt, record)
        if not is_stored:
            raise _ended()
        self._last_calls.put(attempt, record)


def _span_of(caller: Caller, index: int) -> str | None:
    """The span id of a choice. The first replaces the tracer's span, and the others are its siblings."""
    if not (caller.traced_as and index):
        return caller.traced_as
    trace, _, parent = caller.traced_as.split("-")
    return f"{trace}-{secrets.token_hex(8)}-{parent}"


def _forked(choice: _Choice) -> bool:
    """Whether the last reply in the history, after earlier calls, had to be tokenised afresh."""
    request, earlier = choice.request, choice.reservation.earlier
    history = request.messages[:-1] if request.continues else request.messages
    replies = [place for place, message in enumerate(history, 1) if message["role"] == "assistant"]
    reused = 0 if choice.parent is None else choice.parent.transcript.messages
    return bool(earlier and replies) and reused < replies[-1]


def _refuse_second_name(first: str | None, second: str | None, policy: str) -> None:
    if not first or not second or first == second:
        return
    other = json.dumps(first if second == policy else second)[:200]
    message = (
        f"This attempt has called two models, {first!r:.200} and {second!r:.200}, and only one name can mean the "
        f"policy. Declare the other in the config, as `models: {{{other}: WHAT}}`. WHAT is `{{hosted: openai/gpt-4o}}` "
        "for a model elsewhere, `frozen` for the starting model, `untrained` for the policy without training on these "
        "calls, or `policy` to train on them too."
    )
    raise ChatError(400, "undeclared_model", message, "model")


def _ended() -> ChatError:
    return ChatError(410, "attempt_ended", "Its attempt has ended: it finished, timed out or was replaced by a retry.")
