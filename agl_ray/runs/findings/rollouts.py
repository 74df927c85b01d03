"""Findings in the newest rollouts."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence

from agl_ray.runs.findings.evidence import Evidence, Finding
from agl_ray.types.training import Outcome, differ
from agl_ray.utils.logs import last_line

_SOME = 0.1  # of the rollouts, or of the calls
_NEARLY_ALL = 0.95
_ENOUGH = 8  # rollouts, for none of them to do well by more than chance


def prompts_too_long(evidence: Evidence) -> Finding | None:
    limit = evidence.config.sampler.max_context
    return _among_rollouts(
        evidence,
        # An agent may end its episode when the context is full. It then has calls and a reward.
        lambda outcome: outcome.too_long and not (outcome.calls and outcome.reward is not None),
        "sent a prompt that does not fit the context",
        f"Shorten the prompts or the history, or raise sampler.max_context (now {limit or 'the limit of the model'}).",
    )


def agent_errors(evidence: Evidence) -> Finding | None:
    """Failures that the model is learning to avoid are part of the task. It cannot where a whole group fails."""
    late = any("rollout.timeout_s" in (outcome.error or "") for outcome in evidence.outcomes)
    or_timeout = f", or raise rollout.timeout_s (now {evidence.config.rollout.timeout_s:g})" if late else ""
    unfinished = (group for group in evidence.groups if all(each.ending != "finished" for each in group.outcomes))
    in_failed_group = {each.rollout_id for group in unfinished for each in group.outcomes}

    def is_hit(outcome: Outcome) -> bool:
        counts = outcome.ending == "failed" and (not evidence.is_learning or outcome.rollout_id in in_failed_group)
        return outcome.status == "failed" and (counts or outcome.ending == "lost") and not outcome.too_long

    endings = {each.ending for each in filter(is_hit, evidence.outcomes)}
    fixes = {
        "lost": "A lost rollout is not trained on: fix what its error names.",
        "failed": "After a reply, an error is trained on as the model's failure. If the model is not to blame, fix the "
        f"agent{or_timeout}, and raise agl.ToolUnavailableError for a tool that is down.",
    }
    fix = " ".join(text for ending, text in fixes.items() if ending in endings)
    return _among_rollouts(evidence, is_hit, "raised an error or ran out of time", fix)


def judge_errors(evidence: Evidence) -> Finding | None:
    lost = [each for each in evidence.outcomes if each.ending == "lost" and each.status == "succeeded"]
    if not lost or len(lost) < _SOME * len(evidence.outcomes):
        return None
    typical = most_typical(lost, lambda outcome: outcome.error)[0]
    return Finding(
        f"{len(lost)} of the last {len(evidence.outcomes)} rollouts are not trained on: their group got no scores.",
        "Fix what the error names. A judge may need a larger model, or a longer context.",
        typical.rollout_id,
        typical.error,
    )


def no_rewards(evidence: Evidence) -> Finding | None:
    return _among_rollouts(
        evidence,
        lambda outcome: outcome.ending == "no_reward" and (evidence.traits.needs_rewards or not evidence.training),
        "ended without a usable reward, and are not trained on",
        "Return a finite number on every path through the agent.",
    )


def no_model_calls(evidence: Evidence) -> Finding | None:
    def made_none(outcome: Outcome) -> bool:
        calls = outcome.calls if evidence.training else outcome.replies
        return outcome.status == "succeeded" and not calls and not outcome.too_long

    what = "made no call to train on" if evidence.training else "got no reply from the model"
    if any(outcome.excluded_calls for outcome in evidence.outcomes):
        fix = "Check `models`, and algorithm.agent_match against the names of your agents. "
        fix += "A call inside a reward is never trained on."
    else:
        fix = "Give the agent's client base_url=llm.endpoint and model=llm.model, "
        fix += "and turn off its cache of replies, as with dspy.LM(..., cache=False)."
    return _among_rollouts(evidence, made_none, what, fix)


def _among_rollouts(evidence: Evidence, is_hit: Callable[[Outcome], bool], what: str, fix: str) -> Finding | None:
    hit, total = list(filter(is_hit, evidence.outcomes)), len(evidence.outcomes)
    if not hit or len(hit) < _SOME * total:
        return None
    typical = most_typical(hit, lambda outcome: outcome.error)[0]
    error = typical.error if typical.status == "failed" else None
    return Finding(f"{len(hit)} of the last {total} rollouts {what}.", fix, typical.rollout_id, error)


def most_typical(outcomes: Sequence[Outcome], problem: Callable[[Outcome], str | None]) -> tuple[Outcome, int]:
    """The first outcome with the most common problem, and how many have that problem."""
    troubled = list(filter(problem, outcomes)) or outcomes
    ((commonest, count),) = Counter(error_signature(problem(each)) for each in troubled).most_common(1)
    return next(each for each in troubled if error_signature(problem(each)) == commonest), count


def error_signature(problem: str | None) -> str:
    """What two reports of one fault have in common: the last line, up to any details."""
    return last_line(problem or "").partition(":")[0]


def truncated_replies(evidence: Evidence) -> Finding | None:
    """A reply that is cut after it has given its answer does no harm, so the rewards must show some."""
    calls = sum(outcome.calls for outcome in evidence.outcomes)
    cut = sum(outcome.truncated_calls for outcome in evidence.outcomes)
    if not cut or cut < calls / 2 or not evidence.training or evidence.is_learning or not evidence.has_lasted():
        return None
    hit = [outcome for outcome in evidence.scored if outcome.truncated_calls]
    if not hit:
        return None
    mean = statistics.fmean(outcome.reward or 0 for outcome in evidence.scored)
    never_pays = len(hit) >= _ENOUGH and all((outcome.reward or 0) <= mean for outcome in hit)
    if not never_pays and cut < _NEARLY_ALL * calls:
        return None
    harm = ", and none of their rollouts earned more than the mean" if never_pays else ""
    return Finding(
        f"{cut} of the last {calls} replies were cut at the token limit{harm}.",
        f"Raise sampler.max_tokens (now {evidence.config.sampler.max_tokens or 'unset'}) and the agent's max_tokens.",
        hit[0].rollout_id,
    )


def constant_rewards(evidence: Evidence) -> Finding | None:
    share, scored, algorithm = evidence.constant_share, evidence.scored, evidence.config.algorithm
    rewards = [outcome.reward or 0.0 for outcome in scored]
    imitates_success = evidence.traits.imitates and any(reward > 0 for reward in rewards)
    if not (scored and evidence.training and evidence.traits.needs_rewards) or imitates_success or evidence.is_solved:
        return None
    # Rare successes are how a hard task begins.
    too_rare = share >= _NEARLY_ALL and len(evidence.series("train/reward")) >= 10 and not evidence.has_risen
    if not (too_rare or (share == 1 and evidence.has_lasted())):
        return None
    seen = (
        f"Each of the last {len(scored)} rollouts earned {scored[0].reward:g}"
        if not differ(rewards)
        else f"In {share:.0%} of the last {len(evidence.groups)} groups, all rollouts earned the same"
    )
    return Finding(
        f"{seen}. The model learns only where rewards differ.",
        "Check that the reward depends on the reply. If the tasks are too hard, reward partial progress or start with "
        f"SFT; if too easy, use harder ones. Or raise algorithm.group_size (now {algorithm.group_size}) or "
        f"sampler.temperature (now {evidence.config.sampler.temperature:g}).",
        scored[0].rollout_id,
    )


def history_forks(evidence: Evidence) -> Finding | None:
    calls = sum(outcome.calls for outcome in evidence.outcomes)
    forked = sum(outcome.forked_calls for outcome in evidence.outcomes)
    if not forked or forked < _SOME * calls:
        return None
    return Finding(
        f"{forked} of the last {calls} calls had a history that differs from what was sampled. Each is trained on as "
        "it was sent, but shares fewer tokens with the call before it, so steps are slower.",
        "Have the agent append each reply unchanged, and leave earlier messages as they are. A chat template that "
        "drops earlier reasoning has the same effect: see model.name.",
        next(outcome.rollout_id for outcome in evidence.outcomes if outcome.forked_calls),
    )
