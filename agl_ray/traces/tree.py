"""The tree of an attempt's spans, and the matching of rewards to the calls before them."""

import bisect
import re
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

from agl_ray.traces.chat_spans import is_call
from agl_ray.traces.rewards import REWARD, get_reward_value, is_reward_span
from agl_ray.types import Span

ANY_AGENT = "*"
# Where frameworks put an agent's name.
_NAME_KEYS = ("agent.name", "gen_ai.agent.name", "recipient_agent_type", "langchain.chain.type", "executor.id")
OPERATION = "agentlightning.operation"
OPERATION_NAME, OPERATION_INPUT, OPERATION_OUTPUT = f"{OPERATION}.name", f"{OPERATION}.input", f"{OPERATION}.output"


class SpanTree:
    """Finds the spans round a call, which say which agent made it and whether it is a judge's."""

    def __init__(self, spans: Sequence[Span], *, repair: bool = True) -> None:
        """With `repair`, a top-level span becomes the child of the shortest span that encloses it in time."""
        by_id = {span.span_id: span for span in spans}
        self._parents = {span.span_id: by_id.get(span.parent_id or "") for span in spans}
        if not repair:
            return
        roots = [span for span in spans if self.parent(span) is None]
        top_level = roots if len(roots) != 1 else [span for span in spans if self.parent(span) is roots[0]]
        candidates = sorted((span for span in spans if _duration(span) > 0 and not is_call(span)), key=_duration)
        for span in top_level:
            for candidate in candidates:
                if _encloses(candidate, span) and all(above is not span for above in self.ancestors(candidate)):
                    self._parents[span.span_id] = candidate
                    break

    def parent(self, span: Span) -> Span | None:
        return self._parents[span.span_id]

    def ancestors(self, span: Span) -> Iterator[Span]:
        """The spans that enclose `span`, nearest first."""
        seen = {span.span_id}
        while (above := self.parent(span)) and above.span_id not in seen:
            seen.add(above.span_id)
            span = above
            yield span

    def matching_agent(self, call: Span, pattern: str | None) -> str | None:
        """The name of the nearest enclosing agent, or None if `pattern` is not found in it."""
        name = next(filter(None, (agent_name(span.attributes) for span in self.ancestors(call))), None)
        if pattern is None:
            return name or ANY_AGENT
        return name if name and re.search(pattern, name) else None

    def is_judge(self, call: Span) -> bool:
        return any(
            is_reward_span(above) or above.attributes.get(OPERATION_NAME) == REWARD for above in self.ancestors(call)
        )


def match_rewards(
    calls: Sequence[Span], spans: Sequence[Span], others: Sequence[Span] = (), *, by_time: bool = False
) -> list[float | None]:
    """The reward of each call. A reward goes to the latest of `calls` that ended before it.

    It replaces the call's earlier reward, unless another agent's call (one of `others`) came between them.
    Without `by_time`, sequence ids give the order, which is right even if the clocks of proxy and agent differ.
    """
    start = _start if by_time else attrgetter("sequence_id")
    end = _end if by_time else attrgetter("sequence_id")
    rewards: dict[int, float] = {}
    own, all_calls = sorted(calls, key=end), sorted([*calls, *others], key=end)
    for span in sorted(spans, key=start):
        value, ended = get_reward_value(span), bisect.bisect_right(own, start(span), key=end)
        if value is not None and ended:
            call, latest = own[ended - 1], all_calls[bisect.bisect_right(all_calls, start(span), key=end) - 1]
            if call is latest or id(call) not in rewards:
                rewards[id(call)] = value
    return [rewards.get(id(call)) for call in calls]


def _start(span: Span) -> float:
    return span.start_time or 0


def _end(span: Span) -> float:
    return span.end_time or 0


def _duration(span: Span) -> float:
    return _end(span) - _start(span)


def _encloses(outer: Span, inner: Span) -> bool:
    return _start(outer) <= _start(inner) and _end(inner) <= _end(outer) and _duration(outer) > _duration(inner)


def agent_name(attributes: Mapping[str, Any]) -> str | None:
    keys: tuple[str, ...] = _NAME_KEYS
    if attributes.get("agentops.span.kind") == "agent":
        keys += ("operation.name",)
    if attributes.get("type") == "agent":
        keys += (f"{OPERATION_INPUT}.name",)
    return next((str(attributes[key]) for key in keys if key in attributes), None)
