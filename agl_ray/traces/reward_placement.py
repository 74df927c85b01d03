"""Gives each reward of an attempt its place: on a call, or on the rollout as a whole."""

import bisect
import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

from agl_ray.traces.links import extract_links_from_attributes
from agl_ray.traces.rewards import OBSERVATION, RESPONSE_ID, find_reward_spans, get_reward_value, get_rewards_from_span
from agl_ray.traces.tree import SpanTree
from agl_ray.types import Span
from agl_ray.types.training import Turn

_OBSERVATION_CHARACTERS = 4000
_in_order = attrgetter("sequence_id")


@dataclass(frozen=True)
class Placed:
    total: float | None
    turns: list[Turn]
    closing: float
    unplaced: int
    parts: dict[str, float]  # each summed over the calls


def place_rewards(
    trained: Sequence[Span], others: Sequence[Span], spans: Sequence[Span], tree: SpanTree, seen: Mapping[int, object]
) -> Placed:
    """`others` are other agents' calls, and `seen` has the last message of each call. docs/rewards.md has the rules."""
    calls = sorted([*trained, *others], key=_in_order)
    rewards = sorted(find_reward_spans(spans), key=_in_order)
    named = {span.sequence_id: number for span in rewards if (number := _named_call(span, calls, tree)) is not None}
    final = next((span for span in reversed(rewards) if span.sequence_id not in named), None)
    own: dict[int, Span] = {}  # by call; a later reward replaces an earlier one
    for span in rewards:
        if span is not final:
            own[named.get(span.sequence_id) or _call_before(span.sequence_id, calls)] = span
    total = _value(final) if final else math.fsum(map(_value, own.values())) if own else None
    if not trained:
        return Placed(total, [], 0, 0, _parts(final) if final else {})
    last = trained[-1].sequence_id
    if final and (owner := _call_before(final.sequence_id, trained) or last) not in own:
        own[owner], final = final, None
    earned: dict[int, list[Span]] = defaultdict(list)
    for call in calls:  # what another agent's call earned goes to the trained call that led to it
        if given := own.get(call.sequence_id):
            earned[_call_before(call.sequence_id, trained) or trained[0].sequence_id].append(given)

    def turn(number: int) -> Turn:
        spans = [*([final] if final and number == last else []), *earned[number]]
        parts = {name: value for span in spans for name, value in _parts(span).items()}
        observation = (own[number].attributes if number in own else {}).get(OBSERVATION, seen[number] or "")
        reward = math.fsum(map(_value, earned[number])) if earned[number] else None
        return Turn(number, reward, parts, _bounded(str(observation)))

    unplaced = len(own.keys() - {call.sequence_id for call in calls})
    turns = [turn(call.sequence_id) for call in trained]
    names = dict.fromkeys(name for each in turns for name in each.parts)
    parts = {name: math.fsum(each.parts.get(name, 0) for each in turns) for name in names}
    return Placed(total, turns, _value(final) if final else 0, unplaced, parts)


def _named_call(reward: Span, calls: Sequence[Span], tree: SpanTree) -> int | None:
    """The last call that the reward is linked to, or whose enclosing span it is. Below 0 if it names one in vain."""
    try:
        links = extract_links_from_attributes(reward.attributes)
    except (ValueError, TypeError):
        return None
    for call in reversed(calls if links else ()):
        for span in (call, *tree.ancestors(call)):
            fields = span.attributes | {"trace_id": span.trace_id, "span_id": span.span_id}
            if all(str(fields.get(link.key_match)) == link.value_match for link in links):
                return call.sequence_id
    return -1 - reward.sequence_id if any(link.key_match == RESPONSE_ID for link in links) else None


def _call_before(moment: int, calls: Sequence[Span]) -> int:
    """The last one up to that sequence id, or 0."""
    place = bisect.bisect_right(calls, moment, key=_in_order)
    return calls[place - 1].sequence_id if place else 0


def _value(reward: Span) -> float:
    return get_reward_value(reward) or 0.0


def _parts(reward: Span) -> dict[str, float]:
    with suppress(ValueError, TypeError):  # a span from elsewhere may have only a value
        parts = get_rewards_from_span(reward)
        return {part.name: part.value for part in parts if part.name != "primary" and math.isfinite(part.value)}
    return {}


def _bounded(text: str) -> str:
    """Two long texts stay unequal, through a digest of what is cut."""
    head, rest = text[:_OBSERVATION_CHARACTERS], text[_OBSERVATION_CHARACTERS:]
    return head + hashlib.sha256(rest.encode(errors="replace")).hexdigest()[:16] if rest else head
