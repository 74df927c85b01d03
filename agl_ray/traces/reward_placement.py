"""Assigns each reward of an attempt to a call, or to the rollout as a whole. docs/agents.md has the rules."""

import bisect
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from agl_ray.traces.rewards import (
    OBSERVATION,
    RESPONSE_ID,
    extract_links_from_attributes,
    find_reward_spans,
    get_reward_value,
    linkable_fields,
    named_parts,
)
from agl_ray.traces.tree import SpanTree
from agl_ray.types import Span
from agl_ray.types.training import Turn

_OBSERVATION_CHARACTERS = 4000
_in_order = attrgetter("sequence_id")


@dataclass(frozen=True)
class Placed:
    """An attempt's rewards, assigned to its trained calls."""

    total: float | None
    turns: list[Turn]  # one for each trained call
    closing: float  # the final reward, if the call before it has a reward of its own
    unplaced: int  # how many rewards belong to no call
    parts: dict[str, float]  # each named part, summed over the calls


def place_rewards(
    trained: Sequence[Span], others: Sequence[Span], spans: Sequence[Span], tree: SpanTree, seen: Mapping[int, object]
) -> Placed:
    """`others` are other agents' calls. `seen` has the last message of each call, by its sequence id."""
    calls = sorted([*trained, *others], key=_in_order)
    by_call, final = _match_to_calls(spans, calls, tree)
    total = _sum([final] if final else list(by_call.values()))
    if not trained:
        return Placed(total, [], 0, 0, _parts(final))
    last = trained[-1].sequence_id
    if final:  # it goes to the trained call before it, unless that call has a reward already
        owner = _call_before(final.sequence_id, trained) or last
        if owner not in by_call:
            by_call[owner], final = final, None
    earned: dict[int, list[Span]] = {call.sequence_id: [] for call in trained}
    for call in calls:  # what another agent's call earned goes to the trained call that led to it
        if call.sequence_id in by_call:
            earned[_call_before(call.sequence_id, trained) or trained[0].sequence_id].append(by_call[call.sequence_id])
    turns = [
        _turn(number, earned[number], by_call.get(number), final if number == last else None, seen[number])
        for number in map(_in_order, trained)
    ]
    unplaced = len(by_call.keys() - {call.sequence_id for call in calls})
    return Placed(total, turns, _value(final) if final else 0, unplaced, _summed_parts(turns))


def _match_to_calls(spans: Sequence[Span], calls: list[Span], tree: SpanTree) -> tuple[dict[int, Span], Span | None]:
    """The reward of each call by its sequence id, and the final reward: the last one that is linked to no call."""
    rewards = sorted(find_reward_spans(spans), key=_in_order)
    linked = {span.sequence_id: number for span in rewards if (number := _linked_call(span, calls, tree)) is not None}
    final = next((span for span in reversed(rewards) if span.sequence_id not in linked), None)
    by_call = {  # a later reward replaces an earlier one
        linked.get(span.sequence_id) or _call_before(span.sequence_id, calls): span
        for span in rewards
        if span is not final
    }
    return by_call, final


def _turn(sequence_id: int, earned: list[Span], own: Span | None, final: Span | None, last_message: object) -> Turn:
    """`earned` has the call's `own` reward and those of the other agents' calls that it led to."""
    parts = {name: value for span in (final, *earned) for name, value in _parts(span).items()}
    observation = (own.attributes if own else {}).get(OBSERVATION, last_message or "")
    return Turn(sequence_id, _sum(earned), parts, _shortened(str(observation)))


def _linked_call(reward: Span, calls: Sequence[Span], tree: SpanTree) -> int | None:
    """The sequence id of the last call that the reward is linked to, directly or through a span round the call.

    A link to a response id that no call has gives a negative number, which is unique to this reward.
    """
    try:
        links = extract_links_from_attributes(reward.attributes)
    except (ValueError, TypeError):
        return None
    for call in reversed(calls if links else ()):
        for span in (call, *tree.ancestors(call)):
            fields = linkable_fields(span)
            if all(str(fields.get(link.key_match)) == link.value_match for link in links):
                return call.sequence_id
    return -1 - reward.sequence_id if any(link.key_match == RESPONSE_ID for link in links) else None


def _call_before(sequence_id: int, calls: Sequence[Span]) -> int:
    """The sequence id of the last call up to `sequence_id`, or 0 if there is none."""
    place = bisect.bisect_right(calls, sequence_id, key=_in_order)
    return calls[place - 1].sequence_id if place else 0


def _value(reward: Span) -> float:
    return get_reward_value(reward) or 0.0


def _sum(rewards: Sequence[Span]) -> float | None:
    return math.fsum(map(_value, rewards)) if rewards else None


def _parts(reward: Span | None) -> dict[str, float]:
    return named_parts(reward) if reward else {}


def _summed_parts(turns: Sequence[Turn]) -> dict[str, float]:
    names = dict.fromkeys(name for turn in turns for name in turn.parts)
    return {name: math.fsum(turn.parts.get(name, 0) for turn in turns) for name in names}


def _shortened(text: str) -> str:
    """Replaces the end of a long text with a digest of it, so that different texts stay different."""
    head, rest = text[:_OBSERVATION_CHARACTERS], text[_OBSERVATION_CHARACTERS:]
    return head + hashlib.sha256(rest.encode(errors="replace")).hexdigest()[:16] if rest else head
