"""Findings in the steps' metrics: what the updates do to the model, and where a step's time goes."""

import statistics
from collections.abc import Callable

from agl_ray.runs.findings.evidence import RECENT_STEPS, Evidence, Finding
from agl_ray.types.training import Metrics

_LARGE_GAP, _LARGE_FP32_GAP = 0.2, 0.02  # several times what rounding gives
_FEW_WEIGHTS = 0.05
_NO_ENTROPY = 0.05  # nats a token
_FLAT_STEPS = 20
_MIN_WAIT_S = 2.0  # in a step
_MANY_DROPS = 0.1  # for each group that is trained on


def nonfinite_gradients(evidence: Evidence) -> Finding | None:
    steps = [step["step"] for step in evidence.steps[-RECENT_STEPS:] if step.get("train/nonfinite_gradient")]
    if not steps:
        return None
    return Finding(
        f"The gradient was not finite in step {', '.join(map(str, steps))}, so the update was skipped.",
        f"Lower train.lr (now {evidence.config.train.lr}), and check any algorithm.loss of your own.",
    )


def logprob_gap(evidence: Evidence) -> Finding | None:
    gaps, exact = evidence.recent("policy/logprob_gap"), evidence.is_fp32
    limit = _LARGE_FP32_GAP if exact else _LARGE_GAP
    if not gaps or (gap := statistics.median_high(gaps)) <= limit:
        return None
    return Finding(
        f"Sampler and learner differ by {gap:.2f} in logprob, where rounding explains less than {limit}. "
        "The gradient is then of another model than the one that sampled.",
        f"Try {'' if exact else 'model.precision=fp32, '}another sampler.engine, or learner.packing=flat.",
    )


def vanishing_updates(evidence: Evidence) -> Finding | None:
    shares, steps = evidence.recent("train/weights_changed"), evidence.steps_trained
    if not shares or max(shares) >= _FEW_WEIGHTS or evidence.is_learning or not evidence.has_lasted(8):
        return None
    if steps < 2 and max(shares):  # it could not have risen yet
        return None
    symptom = "the reward has not risen" if evidence.traits.needs_rewards else "the KL to the teacher has hardly fallen"
    return Finding(
        f"An update changes only {statistics.fmean(shares):.1%} of the weights, and {symptom}. The "
        "other changes are too small even for fp32.",
        f"Raise train.lr (now {evidence.config.train.lr}).",
    )


def entropy_collapse(evidence: Evidence) -> Finding | None:
    entropies, config = evidence.series("policy/entropy"), evidence.config
    if not entropies or evidence.traits.imitates or evidence.is_solved or not evidence.has_lasted():
        return None
    now, peak = statistics.median(entropies[-3:]), max(entropies)
    # A forced format has little entropy from the start, and still gives replies that differ where it matters.
    collapsed = now < peak / 10 or (now < _NO_ENTROPY and (evidence.constant_share >= 0.9 or now < _NO_ENTROPY / 5))
    if not collapsed or (evidence.has_risen and evidence.constant_share < 0.9):
        return None
    return Finding(
        f"The entropy is {now:.3f} nats a token, from a peak of {peak:.3f}, so the model hardly tries anything new.",
        f"Raise sampler.temperature (now {config.sampler.temperature:g}) or algorithm.entropy_coef "
        f"(now {config.algorithm.entropy_coef:g}), or start again with a lower train.lr (now {config.train.lr}).",
    )


def falling_reward(evidence: Evidence) -> Finding | None:
    """The last three steps are all far below the best one."""
    steps = [step for step in evidence.steps if "train/reward" in step]
    if len(steps) < 4 or evidence.is_solved or not evidence.shows_progress:
        return None
    rewards = [step["train/reward"] for step in steps]
    width = min(RECENT_STEPS, len(steps) // 4)  # of a peak: one lucky step of many is none
    peak = max(range(len(steps) - 2 - width), key=lambda start: sum(rewards[start : start + width]))
    change, error = evidence.change(slice(peak, peak + width), slice(-3, None))
    high, now = statistics.fmean(rewards[peak : peak + width]), statistics.fmean(rewards[-3:])
    floor = min([*rewards, *evidence.series("train/reward_min")])
    if -change <= 4 * error or max(rewards[-3:]) - floor >= 0.6 * (high - floor):
        return None
    return Finding(
        f"The training reward has fallen from {high:.3f} at step {steps[peak]['step']} to {now:.3f}.",
        f"Start again with a lower train.lr (now {evidence.config.train.lr}), or with an algorithm.kl_coef.",
    )


def flat_reward(evidence: Evidence) -> Finding | None:
    rewards, train = evidence.series("train/reward"), evidence.config.train
    is_expected = evidence.series("conversations/given") or not evidence.shows_progress
    if len(rewards) < _FLAT_STEPS or evidence.is_learning or is_expected:
        return None
    first, last = (statistics.fmean(part) for part in (rewards[:RECENT_STEPS], rewards[-RECENT_STEPS:]))
    return Finding(
        f"In {len(rewards)} steps the training reward has gone from {first:.3f} to {last:.3f}, which is no rise "
        "beyond chance.",
        f"Check that better replies earn more. Then raise train.lr (now {train.lr}) or train.batch_size "
        f"(now {train.batch_size}).",
    )


def stale_drops(evidence: Evidence) -> Finding | None:
    drops, train = evidence.recent("groups/stale"), evidence.config.train
    if not drops or sum(drops) < _MANY_DROPS * len(drops) * train.batch_size:
        return None
    return Finding(
        f"The last {len(drops)} steps trained on {len(drops) * train.batch_size} groups, and dropped {sum(drops):g} "
        "whose weights had grown too old. Their sampling was wasted.",
        f"Raise train.max_staleness (now {train.max_staleness}), or shorten the slowest episodes.",
    )


def sampler_starved(evidence: Evidence) -> Finding | None:
    wait, whole = _medians(evidence, lambda step: (step.get("time/agents_s", 0), step["time/step_s"]))
    if wait < max(_MIN_WAIT_S, 0.7 * whole):
        return None
    return Finding(
        f"The sampler had no request for {wait:.1f} s of a step's {whole:.1f} s, while the agents did other things.",
        _more_in_flight(evidence) or f"Make the agent's tools quicker, or add rollout.workers. {_overlap(evidence)}",
    )


def learner_starved(evidence: Evidence) -> Finding | None:
    def wait_and_step(step: Metrics) -> tuple[float, float]:
        """As if every rollout had been computed: a step with little to learn from is short of rewards, not speed."""
        if not (flat := step.get("tokens/flat")):
            return 0, 0
        learning = step["time/learn_s"] * (1 + step.get("tokens/skipped", 0) / flat)
        return step["time/sample_s"], step["time/sample_s"] + learning + step.get("time/publish_s", 0)

    wait, whole = _medians(evidence, wait_and_step)
    if wait < max(_MIN_WAIT_S, 0.85 * whole):
        return None
    agents, sampler = _medians(evidence, lambda step: (step.get("time/agents_s", 0), step.get("time/sampler_s", 0)))
    replicas, max_tokens = evidence.config.sampler.replicas, evidence.config.sampler.max_tokens or "unset"
    if agents > sampler:
        slow = "The agents take most of that time."
    else:
        slow = f"Add sampler.replicas (now {replicas}), or lower sampler.max_tokens (now {max_tokens})."
    return Finding(
        f"The learner waited {wait:.1f} s for each batch, and had work for only {whole - wait:.1f} s.",
        _more_in_flight(evidence) or f"{slow} {_overlap(evidence)}",
    )


def _medians(evidence: Evidence, measure: Callable[[Metrics], tuple[float, float]]) -> tuple[float, float]:
    steps = [step for step in evidence.steps if {"time/sample_s", "time/learn_s", "time/step_s"} <= step.keys()]
    if not steps or not evidence.has_lasted():
        return 0, 0
    first, second = zip(*map(measure, steps[-RECENT_STEPS:]), strict=True)
    return statistics.median_low(first), statistics.median_low(second)  # the first step is slower


def _more_in_flight(evidence: Evidence) -> str | None:
    config = evidence.config
    if evidence.series("episodes/abandoned"):
        return "Have the swarm's clients run more episodes at once, up to swarm.max_episodes."
    room = config.rollout.workers * config.rollout.concurrency
    batch = config.train.batch_size * config.algorithm.group_size
    if not room:
        return "Start more outside runners, or give them a higher --concurrency."
    if room < batch:
        return f"Only {room} of a step's {batch} rollouts run at once. Raise rollout.concurrency or rollout.workers."
    return None


def _overlap(evidence: Evidence) -> str:
    return f"A higher train.max_staleness (now {evidence.config.train.max_staleness}) samples ahead of the learner."
