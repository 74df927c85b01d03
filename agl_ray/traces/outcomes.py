"""How a rollout ended, which of its calls are trained on, and the reward that it is trained on if it failed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from agl_ray.traces.chat_spans import is_call
from agl_ray.traces.reward_placement import place_rewards
from agl_ray.traces.rewards import ANNOTATION, find_reward_spans, is_reward_span
from agl_ray.traces.tree import SpanTree, match_rewards
from agl_ray.types import RolloutStatus, Span
from agl_ray.types.calls import Origin
from agl_ray.types.statuses import Ending
from agl_ray.types.training import INTRINSIC, Group, Outcome, Turn

_SILENT_ENDINGS = {
    "timeout": "The attempt ran past rollout.timeout_s.",
    "unresponsive": "Whatever ran the attempt died or stopped responding.",
}


@dataclass(frozen=True)
class AttemptSummary:
    """How one attempt at a rollout went."""

    attempt_id: str
    status: str
    ending: Ending | None
    worker_id: str | None
    error: Any


@dataclass(frozen=True)
class CallSummary:
    """A recorded call without its tokens."""

    span: Span  # its place among the attempt's spans
    origin: Origin
    version: int
    temperature: float
    truncated: bool
    forked: bool
    prompt_tokens: int
    sampled_tokens: int
    last_message: object  # the content of the last message that it was sent


@dataclass(frozen=True)
class AttemptTrace:
    """What one attempt recorded, in order."""

    spans: list[Span]
    calls: list[CallSummary]
    agent_match: str | None
    why_not_judged: str | None = None  # if its group was to get a reward as a whole, and that failed


def select_calls(trace: AttemptTrace) -> tuple[list[CallSummary], list[CallSummary], SpanTree]:
    """The calls to train on, the calls of agents that `agent_match` leaves out, and the tree of all spans.

    A judge's calls are in neither list. Where a request did not say who made it, the spans round it decide.
    """
    tree = SpanTree([*trace.spans, *(call.span for call in trace.calls)])
    trained: list[CallSummary] = []
    others: list[CallSummary] = []
    for call in trace.calls:
        origin = call.origin
        if origin.is_side_call or (origin.in_judge is None and tree.is_judge(call.span)):
            continue
        if origin.agent is None:
            is_matched = tree.matching_agent(call.span, trace.agent_match) is not None
        else:
            is_matched = not origin.is_of_other_agent(trace.agent_match)
        (trained if is_matched else others).append(call)
    return trained, others, tree


def outcome_of(
    rollout_id: str,
    status: RolloutStatus,
    attempts: Sequence[AttemptSummary],
    trace: AttemptTrace,
    replies: int,
    too_long: bool,
) -> Outcome:
    """`trace`, `replies` and `too_long` describe the last attempt."""
    trained, others, tree = select_calls(trace)
    trained_spans, other_spans = [call.span for call in trained], [call.span for call in others]
    last_messages = {call.span.sequence_id: call.last_message for call in trained}
    placed = place_rewards(trained_spans, other_spans, trace.spans, tree, last_messages)
    reward = placed.total if status == "succeeded" else None
    ending, error = _ending(status, reward, attempts)
    if trace.why_not_judged:  # failures too: alone, they would be all that a score has of the group
        reward, ending, error = None, "lost", trace.why_not_judged
    return Outcome(
        rollout_id=rollout_id,
        status=status,
        ending=ending,
        reward=reward,
        error=error,
        attempts=len(attempts),
        replies=replies,
        rewards_emitted=len(find_reward_spans(trace.spans)),
        summed_reward=sum(filter(None, match_rewards(trained_spans, trace.spans, other_spans))),
        calls=len(trained),
        excluded_calls=len(trace.calls) - len(trained),
        external_calls=sum(map(is_call, trace.spans)),
        truncated_calls=sum(call.truncated for call in trained),
        forked_calls=sum(call.forked for call in trained),
        prompt_tokens=sum(call.prompt_tokens for call in trained),
        sampled_tokens=sum(call.sampled_tokens for call in trained),
        oldest_version=min((call.version for call in trained), default=None),
        temperature=trained[-1].temperature if trained else None,
        too_long=too_long,
        turns=placed.turns,
        closing_reward=placed.closing,
        unplaced_rewards=placed.unplaced,
        parts=placed.parts,
        attachments=_attachments(trace.spans),
    )


def _attachments(spans: Sequence[Span]) -> dict[str, str]:
    annotations = [span for span in spans if span.name == ANNOTATION and not is_reward_span(span)]
    return {key: str(value) for span in annotations for key, value in span.attributes.items() if key.startswith("agl.")}


def _ending(status: str, reward: float | None, attempts: Sequence[AttemptSummary]) -> tuple[Ending, str | None]:
    """How the rollout ended and, unless it finished, why it has no reward."""
    if reward is not None:
        return "finished", None
    if status == "succeeded":
        return "no_reward", "The agent gave no reward. Return a number, or call agl.emit_reward."
    if status == "failed" and attempts:
        last = attempts[-1]
        return last.ending or "lost", str(last.error or _SILENT_ENDINGS.get(last.status, "The attempt failed."))
    return "lost", f"The rollout is {status}."


def with_penalties(groups: Sequence[Group], per_token: float, free_tokens: int, per_turn: float) -> list[Group]:
    """Lowers each reward. A failure that has one pays as much as any rollout of its group, so a crash saves nothing."""

    def cost_of(outcome: Outcome) -> float:
        return per_token * max(0, outcome.sampled_tokens - free_tokens) + per_turn * max(0, outcome.calls - 1)

    def penalised(outcome: Outcome, group: Group) -> Outcome:
        cost = max(map(cost_of, group.outcomes)) if outcome.ending == "failed" else cost_of(outcome)
        if not cost or outcome.reward is None:
            return outcome
        lowered = {name: getattr(outcome, name) - cost for name in ("reward", "summed_reward", "closing_reward")}
        return replace(outcome, **lowered)

    return [replace(group, outcomes=[penalised(each, group) for each in group.outcomes]) for group in groups]


def without_need_of_rewards(groups: Sequence[Group]) -> list[Group]:
    """A rollout that gave no reward counts as having finished with 0."""

    def finished(outcome: Outcome) -> Outcome:
        return replace(outcome, ending="finished", reward=0.0, error=None) if outcome.ending == "no_reward" else outcome

    return [replace(group, outcomes=list(map(finished, group.outcomes))) for group in groups]


def with_failure_rewards(
    groups: Sequence[Group], failure_reward: float | None, intrinsic_coef: float = 1.0, lowest_before: float = 0.0
) -> list[Group]:
    """Gives each failed episode a reward, so that every algorithm can treat it like any other.

    Unless `failure_reward` is set, the reward is 0, or twice the group's lowest return if that is negative. A tie is
    not enough: where every step costs something, an early crash must lose to a long episode that finishes. A group in
    which nothing finished uses the run's lowest return. `lowest_before` is the lowest of the earlier steps.
    """

    def lowest(outcomes: Sequence[Outcome]) -> float:
        ended = (each for each in outcomes if each.ending in ("finished", "failed"))
        return min([0.0, *(_lowest_return(each, intrinsic_coef) for each in ended)])

    lowest_of_run = min([lowest_before, *(lowest(group.outcomes) for group in groups)])
    result = []
    for group in groups:
        reward = failure_reward
        if reward is None:
            any_finished = any(each.ending == "finished" for each in group.outcomes)
            reward = 2 * (lowest(group.outcomes) if any_finished else lowest_of_run)
        outcomes = [_with_reward(each, reward) if each.ending == "failed" else each for each in group.outcomes]
        result.append(replace(group, outcomes=outcomes))
    return result


def step_total(outcome: Outcome) -> float:
    """The sum of the rewards of the episode's calls."""
    return math.fsum(turn.reward or 0.0 for turn in outcome.turns)


def _lowest_return(outcome: Outcome, intrinsic_coef: float) -> float:
    """A lower bound on the episode's return, whichever way an algorithm adds up its rewards."""
    penalties = math.fsum(min(0.0, turn.parts.get(INTRINSIC, 0.0)) for turn in outcome.turns)
    totals = outcome.reward or 0.0, step_total(outcome) + outcome.closing_reward, outcome.summed_reward
    return min(totals) + intrinsic_coef * penalties


def _with_reward(outcome: Outcome, reward: float) -> Outcome:
    """Adjusts the closing reward, so that every way of adding up the episode's rewards gives `reward`."""
    turns = list(map(_without_bonus, outcome.turns))
    closing = reward - step_total(outcome)
    return replace(outcome, reward=reward, summed_reward=reward, closing_reward=closing, turns=turns)


def _without_bonus(turn: Turn) -> Turn:
    if turn.parts.get(INTRINSIC, 0.0) <= 0:
        return turn
    return replace(turn, parts=turn.parts | {INTRINSIC: 0.0})
