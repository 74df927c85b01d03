"""Passes a call on to a hosted or self-served model through LiteLLM, and records it as a span."""

import asyncio
import copy
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict
from urllib.parse import urlsplit

from agl_ray.llm_proxy.chat import Caller, ChatError, hung_up_error, unknown_attempt_error
from agl_ray.store import LightningStore
from agl_ray.traces import chat_spans
from agl_ray.types import InputError
from agl_ray.types.errors import UnknownIdError

# Only these reach LiteLLM as arguments. Any other could steer it, as `api_base` would, so it goes on untouched.
_OPENAI_FIELDS = frozenset(
    "model messages temperature top_p n stop max_tokens max_completion_tokens presence_penalty frequency_penalty "  # noqa: SIM905
    "logit_bias logprobs top_logprobs seed tools tool_choice parallel_tool_calls functions function_call "
    "response_format reasoning_effort verbosity modalities audio prediction service_tier store user thinking".split()
)
_VENDORS = ("openai.com", "azure.com", "googleapis.com", "anthropic.com", "groq.com", "mistral.ai")
_LOCAL_COPIES = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
_NO_TOKEN_IDS = (
    "The back end of {!r} returned no token ids (prompt_token_ids, and token_ids in its choice), so this call cannot "
    "be trained on. Serve the model with a vLLM that honours return_token_ids, or use agl.GRPO or agl.SFT."
)


def import_litellm() -> Any:
    """Imports LiteLLM so that it fetches nothing and reads no `.env`."""
    for name in _LOCAL_COPIES:
        os.environ.setdefault(f"LITELLM_LOCAL_{name}", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    import litellm

    litellm.suppress_debug_info = True
    litellm.disable_hf_tokenizer_download = True
    return litellm


class ModelConfig(TypedDict):
    """One entry of a `model_list`, in LiteLLM's format."""

    model_name: str
    litellm_params: dict[str, Any]
    model_info: NotRequired[dict[str, Any]]


@dataclass(frozen=True)
class HostedSettings:
    """The hosted models of a proxy, and what to ask of them and record."""

    model_list: list[ModelConfig] = field(default_factory=list)
    router_settings: dict[str, Any] = field(default_factory=dict)
    ask_for_token_ids: bool = True
    ask_for_logprobs: bool = False
    need_token_ids: bool = False
    record: bool = True
    as_policy: dict[str, dict[str, Any]] = field(default_factory=dict)  # by name: the fields that the config overrides

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(model["model_name"] for model in self.model_list))


def check_model_list(model_list: Any) -> list[ModelConfig]:
    for index, model in enumerate(model_list):
        parameters = model.get("litellm_params") if isinstance(model, Mapping) else None
        has_model = isinstance(parameters, Mapping) and parameters.get("model")
        if not (has_model and isinstance(model.get("model_name"), str)):
            raise InputError(
                f"model_list[{index}]: it must look like "
                '{"model_name": "name", "litellm_params": {"model": "hosted_vllm/name", "api_base": "http://..."}}.'
            )
    return list(model_list)


class HostedModels:
    """Answers chat completions from the models of a `model_list`."""

    def __init__(self, store: LightningStore, settings: HostedSettings) -> None:
        self.names, self.replaces_policy = settings.names, bool(settings.as_policy)
        self._store, self._settings = store, settings
        models = copy.deepcopy(settings.model_list)
        for parameters in (model["litellm_params"] for model in models):
            if settings.ask_for_token_ids and _may_be_vllm(parameters):
                parameters.setdefault("return_token_ids", True)
        # After an error LiteLLM would rest the model, and so fail every other call too, unless it has a replica.
        routing = {"disable_cooldowns": len(models) == len(self.names)} | settings.router_settings
        try:
            self._router = import_litellm().Router(models, **routing) if models else None
        except Exception as error:
            raise InputError(f"model_list: LiteLLM cannot use it: {error}") from None

    async def complete(self, body: dict[str, Any], caller: Caller) -> dict[str, Any]:
        began = time.time()
        if not self.serves(body.get("model")):
            await self._refuse_model(body.get("model"), caller)
        try:
            if not body["messages"]:
                raise KeyError("messages")
            attributes = chat_spans.request_attributes(body)
        except (KeyError, TypeError, AttributeError):
            message = "messages and tools must be lists of objects."
            raise ChatError(400, "invalid_request", message, "messages") from None
        attempt = caller.attempt if self._settings.record else None
        try:
            sequence_id = await self._store.get_next_span_sequence_id(*attempt) if attempt else 0
        except UnknownIdError:
            raise unknown_attempt_error() from None
        caller.accepted.set()
        overrides = self._settings.as_policy.get(body["model"])
        if attempt and caller.notices:
            await self._store.add_notices(*attempt, sequence_id, caller.notices, of_side_call=overrides is None)
        try:
            response = await self._ask(_overridden(body, overrides or {}), caller)
        except ChatError as error:
            if attempt:
                notice = {error.code: f"A call got no reply. {error}"}
                await self._store.add_notices(*attempt, sequence_id, notice, of_side_call=overrides is None)
            raise
        if attempt:
            if overrides is not None:
                attributes[chat_spans.AS_POLICY] = True
            attributes |= chat_spans.response_attributes(response)
            if self._settings.need_token_ids and not {"prompt_token_ids", "response_token_ids"} <= attributes.keys():
                raise ChatError(400, "no_token_ids", _NO_TOKEN_IDS.format(body["model"]))
            span = chat_spans.bare_span(*attempt, sequence_id, began, time.time(), caller.traced_as)
            span.attributes |= attributes
            await self._store.add_span(span)
        return response | {chat_spans.RECORDED: bool(attempt)}

    def serves(self, model: Any) -> bool:
        wildcards = [name[:-1] for name in self.names if name.endswith("*")]
        return isinstance(model, str) and (model in self.names or model.startswith(tuple(wildcards)))

    async def _refuse_model(self, model: Any, caller: Caller) -> None:
        message = f"model: there is no {model!r}. This proxy serves {', '.join(self.names) or 'none'}."
        if self.replaces_policy and caller.attempt:
            message += " Ask for llm.model, or declare the name under `models` in the config."
            number = await self._store.get_next_span_sequence_id(*caller.attempt)
            await self._store.add_notices(*caller.attempt, number, {"undeclared_model": message})
        raise ChatError(400, "model_not_found", message, "model")

    async def _ask(self, body: dict[str, Any], caller: Caller) -> dict[str, Any]:
        assert self._router
        fields = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
        arguments = {name: fields.pop(name) for name in _OPENAI_FIELDS & fields.keys()}
        if fields:
            arguments["extra_body"] = fields
        if self._settings.ask_for_logprobs:
            arguments["logprobs"] = True
        work = asyncio.ensure_future(self._router.acompletion(**arguments))
        try:
            await asyncio.wait([work, caller.hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
        if caller.hung_up.done():
            raise hung_up_error()
        if error := work.exception():
            status = getattr(error, "status_code", None)
            status = status if isinstance(status, int) and status >= 400 else 502
            if isinstance(error, import_litellm().ContextWindowExceededError):
                raise ChatError(status, "context_length_exceeded", str(error))
            # A refusal may be caused by what the policy wrote, so it does not count as an outage.
            raise ChatError(status, "upstream_refusal" if status in (400, 422) else "upstream_error", str(error))
        return work.result().model_dump(warnings=False)


def _overridden(body: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies the config's sampling settings to a request. As for our own model, `max_tokens` is only a limit."""
    if limit := overrides.get("max_tokens"):
        field = "max_completion_tokens" if body.get("max_completion_tokens") else "max_tokens"
        asked = body.get(field)
        body = body | {field: min(asked, limit) if isinstance(asked, int) else limit}
    return body | {"temperature": overrides["temperature"]} if "temperature" in overrides else body


def _may_be_vllm(parameters: Mapping[str, Any]) -> bool:
    """Whether the server may take `return_token_ids`. A vendor's own API refuses a field that it does not know."""
    provider, host = str(parameters["model"]).partition("/")[0], urlsplit(parameters.get("api_base") or "").hostname
    return provider == "hosted_vllm" or (provider == "openai" and bool(host) and not str(host).endswith(_VENDORS))
