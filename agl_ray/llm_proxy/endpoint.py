"""What each route does. A call goes to a hosted model if it names one, and otherwise to the policy."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agl_ray.llm_proxy.chat import Caller
from agl_ray.llm_proxy.formats import anthropic_messages, openai_chat, openai_completions, openai_responses
from agl_ray.llm_proxy.formats.fields import Json, unsupported
from agl_ray.llm_proxy.hosted import HostedModels
from agl_ray.traces.chat_spans import RECORDED
from agl_ray.types.errors import UnknownIdError

if TYPE_CHECKING:
    from agl_ray.llm_proxy.recorder import Recorder


ExtraRoute = Callable[[Json], Awaitable[Json]]  # one that an algorithm adds


class Endpoint:
    """Answers the request bodies of each route."""

    def __init__(
        self,
        policy: "Recorder | None",
        hosted: HostedModels | None = None,
        extra_routes: Mapping[str, ExtraRoute] | None = None,
    ) -> None:
        self._policy, self._hosted, self.extra_routes = policy, hosted, extra_routes or {}

    async def chat_completions(self, body: Json, caller: Caller) -> Json:
        if self._hosted and self._is_hosted(body):
            return await self._hosted.complete(body, caller)
        return await self._sample(openai_chat, "chat/completions", body, caller)

    async def completions(self, body: Json, caller: Caller) -> Json:
        return await self._sample(openai_completions, "completions", body, caller)

    async def messages(self, body: Json, caller: Caller) -> Json:
        chat = await caller.compute(anthropic_messages.to_chat, body)
        return anthropic_messages.from_chat(body, await self.chat_completions(chat, caller))

    async def count_tokens(self, body: Json, caller: Caller) -> Json:
        policy = self._policy_for("count_tokens", body)
        _, (request, *_) = await caller.compute(lambda: openai_chat.parse(anthropic_messages.to_chat(body)))
        return {"input_tokens": await policy.count_tokens(request)}

    async def responses(self, body: Json, caller: Caller) -> Json:
        history = []
        if previous := openai_responses.previous_call(body, caller.attempt and caller.attempt[1]):
            call, instructed = previous
            assert caller.attempt
            try:
                history = await self._policy_for("previous_response_id", body).history(caller.attempt, call)
            except UnknownIdError:
                raise openai_responses.unknown_response_error() from None
            history = history[instructed:]
        chat = await caller.compute(openai_responses.to_chat, body, history)
        completion = await self.chat_completions(chat, replace(caller, is_large=caller.is_large or bool(history)))
        return openai_responses.from_chat(body, completion)

    def models(self, name: str) -> Json:
        """One model or the list, with the fields of both vendors."""

        def entry(name: str) -> Json:
            openai = {"id": name, "object": "model", "created": 0, "owned_by": "agl-ray"}
            return openai | {
                "type": "model",
                "display_name": name,
                "created_at": "1970-01-01T00:00:00Z",
                "lifecycle": "active",
            }

        names = [*(self._policy.names if self._policy else []), *(self._hosted.names if self._hosted else [])]
        return entry(name) if name else {"object": "list", "data": list(map(entry, names)), "has_more": False}

    async def _sample(self, wire_format: Any, route: str, body: Json, caller: Caller) -> Json:
        policy = self._policy_for(route, body)
        checked, requests = await caller.compute(wire_format.parse, body)
        responses = await policy.complete(checked.model, requests, caller)
        return wire_format.completion(checked, responses, policy.codec.decode) | {RECORDED: bool(caller.attempt)}

    def _is_hosted(self, body: Json) -> bool:
        if self._policy is None:
            return True
        if self._hosted is None:
            return False
        name = body.get("model")
        if self._hosted.replaces_policy:
            return not (isinstance(name, str) and self._policy.roles.get(name) == "frozen")
        return self._hosted.serves(name)

    def _policy_for(self, feature: str, body: Json) -> "Recorder":
        if self._policy is None or self._is_hosted(body):
            raise unsupported(feature, "It is only for the model being trained, not for a hosted one.")
        return self._policy
