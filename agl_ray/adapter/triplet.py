"""From spans to one (prompt, response, reward) for each model call."""

import ast
import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Any

from agl_ray.adapter.base import TraceToTripletBase, as_spans, has_token_ids, unique_calls
from agl_ray.traces.chat_spans import CLIENT_CALL, FROM_PROXY, PROXY_CALL
from agl_ray.traces.tree import SpanTree, match_rewards
from agl_ray.types import Span, Triplet
from agl_ray.types.spans import filter_and_unflatten_attributes

logger = logging.getLogger(__name__)


class RewardMatchPolicy(StrEnum):
    """Which calls a reward can go to. It goes to the latest of them that ended before it."""

    FIRST_OCCURRENCE = "first_occurrence"  # all calls
    FIRST_SIBLING = "first_sibling"  # the calls that have the same parent span as the reward


class TracerTraceToTriplet(TraceToTripletBase):
    """Gives a triplet for each model call in a tracer's spans. `agent_match` selects the calls of some agents."""

    def __init__(
        self,
        repair_hierarchy: bool = True,
        llm_call_match: str = r"openai\.chat\.completion",
        agent_match: str | None = None,
        exclude_llm_call_in_reward: bool = True,
        reward_match: RewardMatchPolicy = RewardMatchPolicy.FIRST_OCCURRENCE,
        _skip_empty_token_spans: bool = False,
    ) -> None:
        for name, pattern in (("llm_call_match", llm_call_match), ("agent_match", agent_match)):
            try:
                re.compile(pattern or "")
            except re.error as error:
                raise ValueError(f"{name}: {pattern!r} is no regular expression ({error}).") from None
        self.repair_hierarchy = repair_hierarchy
        self.llm_call_match = llm_call_match
        self.agent_match = agent_match
        self.exclude_llm_call_in_reward = exclude_llm_call_in_reward
        self.reward_match = RewardMatchPolicy(reward_match)
        self._skip_empty_token_spans = _skip_empty_token_spans

    def adapt(self, source: Sequence[Span], /) -> list[Triplet]:
        if not source:
            raise ValueError("There are no spans to adapt.")
        spans = sorted(as_spans(source), key=lambda span: span.start_time or 0)
        tree = SpanTree(spans, repair=self.repair_hierarchy)
        calls = unique_calls([span for span in spans if self._is_selected(span, tree)])
        if self.reward_match is RewardMatchPolicy.FIRST_SIBLING:
            rewards = [self._sibling_reward(call, calls, spans, tree) for call in calls]
        else:
            unmatched = [s for s in spans if self._is_call(s) and not tree.matching_agent(s, self.agent_match)]
            rewards = match_rewards(calls, spans, [s for s in unmatched if not tree.is_judge(s)], by_time=True)
        return [
            _triplet(call, reward, tree.matching_agent(call, self.agent_match))
            for call, reward in zip(calls, rewards, strict=True)
        ]

    def _is_call(self, span: Span) -> bool:
        names = [span.name, CLIENT_CALL] if span.attributes.get(FROM_PROXY) else [span.name]
        return any(re.search(self.llm_call_match, name) for name in names)

    def _is_selected(self, span: Span, tree: SpanTree) -> bool:
        if not self._is_call(span) or not tree.matching_agent(span, self.agent_match):
            return False
        if "gen_ai.response.id" not in span.attributes and any(map(self._is_call, tree.ancestors(span))):
            return False  # an inner layer of one call
        if self._skip_empty_token_spans and not has_token_ids(span):
            return False
        return not (self.exclude_llm_call_in_reward and tree.is_judge(span))

    @staticmethod
    def _sibling_reward(call: Span, calls: list[Span], spans: list[Span], tree: SpanTree) -> float | None:
        own_calls, own_spans = ([s for s in each if tree.parent(s) is tree.parent(call)] for each in (calls, spans))
        return match_rewards(own_calls, own_spans, by_time=True)[own_calls.index(call)]


class LlmProxyTraceToTriplet(TraceToTripletBase):
    """Reads the calls that a proxy recorded. Prompt and response hold only `token_ids`."""

    def adapt(self, source: Sequence[Span], /) -> list[Triplet]:
        spans = sorted(source, key=lambda span: (span.sequence_id, span.start_time or 0))
        proxied = unique_calls([_with_plain_ids(span) for span in spans if _is_from_proxy(span)])
        calls = list(filter(has_token_ids, proxied))
        if skipped := len(proxied) - len(calls):
            logger.warning("%d of %d calls are left out: their back end returned no token ids.", skipped, len(proxied))
        return [
            Triplet(
                prompt={"token_ids": call.attributes["prompt_token_ids"]},
                response={"token_ids": call.attributes["response_token_ids"]},
                reward=reward,
                metadata={"response_id": call.attributes.get("gen_ai.response.id")},
            )
            for call, reward in zip(calls, match_rewards(calls, spans), strict=True)
        ]


def _is_from_proxy(span: Span) -> bool:
    return bool(span.attributes.get(FROM_PROXY)) or span.name in (PROXY_CALL, "raw_gen_ai_request")


def _with_plain_ids(span: Span) -> Span:
    """LiteLLM's own exporter writes the back end's fields as Python literals, under the provider's name."""

    def field(name: str) -> Any:
        value = span.attributes.get(f"llm.hosted_vllm.{name}")
        with suppress(ValueError, SyntaxError):
            return ast.literal_eval(value) if isinstance(value, str) else value
        return None

    if span.name != "raw_gen_ai_request":
        return span
    reply = (field("response_token_ids") or [None])[0] or (field("choices") or [{}])[0].get("token_ids")
    found = {
        "prompt_token_ids": field("prompt_token_ids"),
        "response_token_ids": reply,
        "gen_ai.response.id": span.attributes.get("llm.hosted_vllm.id"),
    }
    return span.model_copy(update={"attributes": found | span.attributes})


def _triplet(call: Span, reward: float | None, agent_name: str | None) -> Triplet:
    attributes = call.attributes
    messages, completion, request, response = (
        filter_and_unflatten_attributes(attributes, f"gen_ai.{part}") or None
        for part in ("prompt", "completion", "request", "response")
    )
    reply = {"token_ids": attributes.get("response_token_ids", []), "raw_content": completion}
    if isinstance(logprobs := attributes.get("logprobs.content"), str):
        reply["logprobs"] = json.loads(logprobs)
    prompt = {"token_ids": attributes.get("prompt_token_ids", []), "raw_content": messages}
    prompt["image_urls"] = _image_urls(messages or [])
    metadata = {"request": request, "response": response, "response_id": attributes.get("gen_ai.response.id")}
    return Triplet(prompt=prompt, response=reply, reward=reward, metadata=metadata | {"agent_name": agent_name})


def _image_urls(messages: list[Any]) -> list[str]:
    urls = []
    for message in messages:
        with suppress(ValueError, TypeError, KeyError):  # content that is plain text
            content = message["content"]
            parts = json.loads(content) if isinstance(content, str) else content
            urls += [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    return urls
