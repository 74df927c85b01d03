"""Findings in what the updates do to the model."""

import statistics

from agl_ray.runs.findings.evidence import RECENT_STEPS, Evidence, Finding

_LARGE_GAP, _LARGE_FP32_GAP = 0.2, 0.02  # several times what rounding gives
_FEW_WEIGHTS = 0.05
_NO_ENTROPY = 0.05  # nats a token
_FLAT_STEPS = 20


def nonfinite_gradients(evidence: Evidence) -> Finding | None:
    steps = [step["step"] for step in evidence.steps[-RECENT_STEPS:] if step.get("train/nonfinite_gradient")]
    if not steps:
        return None
    return Finding(
        "nonfinite_gradients",
        f"The gradient was not finite in step {', '.join(map(str, steps))}, so the update was skipped.",
        f"Lower train.lr (now {evidence.config.train.lr:g}), and check any algorithm.loss of your own.",
        evidence.newest,
    )


def logprob_gap(evidence: Evidence) -> Finding | None:
    gaps, exact = evidence.recent("policy/logprob_gap"), evidence.is_exact
    limit = _LARGE_FP32_GAP if exact else _LARGE_GAP
    if not gaps or (gap := statistics.median_high(gaps)) <= limit:
        return None
    return Finding(
        "logprob_gap",
        f"Sampler and learner differ by {gap:.2f} in logprob, where rounding explains less than {limit}. "
        "The gradient is then of another model than the one that sampled.",
        f"Try {'' if exact else 'model.precision=fp32, '}another sampler.engine, or learner.packing=flat.",
        evidence.newest,
    )


def vanishing_updates(evidence: Evidence) -> Finding | None:
    shares, steps = evidence.recent("train/weights_changed"), len(evidence.series("train/reward"))
    if not shares or max(shares) >= _FEW_WEIGHTS or evidence.is_learning or not evidence.has_lasted(8):
        return None
    if steps < 2 and max(shares):  # it could not have risen yet
        return None
    return Finding(
        "vanishing_updates",
        f"An update changes only {statistics.fmean(shares):.1%} of the weights, and the reward has not risen. The "
        "other changes are too small even for fp32.",
        f"Raise train.lr (now {evidence.config.train.lr:g}).",
        evidence.newest,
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
        "entropy_collapse",
        f"The entropy is {now:.3f} nats a token, from a peak of {peak:.3f}, so the model hardly tries anything new.",
        f"Raise sampler.temperature (now {config.sampler.temperature:g}) or algorithm.entropy_coef "
        f"(now {config.algorithm.entropy_coef:g}), or start again with a lower train.lr (now {config.train.lr:g}).",
        evidence.newest,
    )


def falling_reward(evidence: Evidence) -> Finding | None:
    """The last three steps are all far below the best one."""
    steps = [step for step in evidence.steps if "train/reward" in step]
    if len(steps) < 4 or evidence.is_solved:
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
        "falling_reward",
        f"The training reward has fallen from {high:.3f} at step {steps[peak]['step']} to {now:.3f}.",
        f"Start again with a lower train.lr (now {evidence.config.train.lr:g}), or with an algorithm.kl_coef.",
        evidence.newest,
    )


def flat_reward(evidence: Evidence) -> Finding | None:
    rewards, train = evidence.series("train/reward"), evidence.config.train
    if len(rewards) < _FLAT_STEPS or evidence.is_learning or evidence.series("conversations/given"):
        return None
    first, last = (statistics.fmean(part) for part in (rewards[:RECENT_STEPS], rewards[-RECENT_STEPS:]))
    return Finding(
        "flat_reward",
        f"In {len(rewards)} steps the training reward has gone from {first:.3f} to {last:.3f}, which is no rise "
        "beyond chance.",
        f"Check that better replies earn more. Then raise train.lr (now {train.lr:g}) or train.batch_size "
        f"(now {train.batch_size}).",
        evidence.newest,
    )
