"""What the formats share: checking a body, the fields that do nothing here, and server-sent events."""

import json
from collections.abc import Awaitable, Callable
from difflib import get_close_matches
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from agl_ray.llm_proxy.chat import ChatError

Json = dict[str, Any]
Notices = dict[str, str]  # messages by code
ExtraRoute = Callable[[Json], Awaitable[Json]]  # a route that an algorithm adds to the proxy
MAX_MESSAGES = 10_000

# Each table maps a field to the values that mean "not used".
_BIASING: dict[str, tuple[Any, ...]] = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "seed": (),
}
_ADVICE: dict[str, tuple[Any, ...]] = {
    "verbosity": ("medium",),
    "truncation": ("disabled",),
    "context_management": ({}, []),
    "prediction": (),
    "max_tool_calls": (),
    "spaces_between_special_tokens": (False,),
    "image": ({},),
    "diagnostics": (),
    "fallbacks": ([],),
    "resumption": ({"type": "disabled"},),
    "server_timeout_minutes": (),
}
_REFUSED: dict[str, tuple[Any, ...]] = {
    "modalities": (["text"],),
    "best_of": (1,),
    "suffix": ("",),
    "background": (False,),
    "mcp_servers": ([],),
}
_UNUSED = _BIASING | _ADVICE | _REFUSED
# These say nothing about the reply.
_BOOKKEEPING = {
    "user", "metadata", "client_metadata", "store", "service_tier", "speed", "inference_geo", "safety_identifier",
    "cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "return_token_ids",
    "access_programs", "storage_routing", "billing_policy", "fallback_credit_token", "betas", "user_profile_id",
    "workspace_id",
}  # fmt: skip


class Fields(BaseModel):
    """Base of the request bodies. Unknown fields are kept, so that each can be refused or passed on."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    def others(self) -> Json:
        """The fields that the class does not name."""
        extras = self.model_extra or {}
        return {name: value for name, value in extras.items() if value is not None and name not in _BOOKKEEPING}

    def refuse_others(self, where: str, *harmless: str) -> None:
        if not self.model_extra:  # the usual case, for every message of every call
            return
        if used := [name for name, value in self.others().items() if value and name not in harmless]:
            raise unsupported(f"{where}.{used[0]}", self._hint(used[0]))

    def notices(self) -> Notices:
        """A notice for each field that is safely left out. A field that cannot be left out is refused."""
        notices: Notices = {}
        for name, value in self.others().items():
            if value in _UNUSED.get(name, ()):
                continue
            if name in _BIASING:
                notices |= not_applied(name, "training needs independent samples of the whole policy")
            elif name in _ADVICE:
                notices |= not_applied(name)
            else:
                raise unsupported(name, self._hint(name))
        return notices

    def _hint(self, name: str) -> str:
        meant = [] if name in _REFUSED else get_close_matches(name[:200], type(self).model_fields, 1, 0.8)
        return f"Did you mean `{meant[0]}`?" if meant else "Leave it out."


F = TypeVar("F", bound=BaseModel)


def check(kind: type[F], fields: Any, where: str = "") -> F:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # Of a union's problems, the nearest miss: the deepest, and then one whose type was right.
        problem = max(error.errors(), key=lambda problem: (len(problem["loc"]), not problem["type"].endswith("_type")))
        path = [part for part in map(str, problem["loc"]) if "[" not in part and part != "str"]
        reason = "it must be an object" if problem["type"] == "model_type" else problem["msg"]
        raise invalid(".".join(filter(None, [where, *path])) or "body", reason) from None


def not_applied(name: str, why: str = "the sampler has no such feature") -> Notices:
    return {name: f"The agent's {name} is not applied: {why}."}


def invalid(param: str, reason: str) -> ChatError:
    return ChatError(400, "invalid_request", f"{param}: {reason}.", param)


def unsupported(param: str, fix: str = "Leave it out.") -> ChatError:
    return ChatError(400, "unsupported_parameter", f"This endpoint does not support `{param:.200}`. {fix}", param)


def data_event(value: Any) -> str:
    return f"data: {json.dumps(value)}\n\n"


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n{data_event({'type': kind, **fields})}"
