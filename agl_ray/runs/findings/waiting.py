"""Findings in where a step's time goes."""

import statistics
from collections.abc import Callable

from agl_ray.runs.findings.evidence import RECENT_STEPS, Evidence, Finding
from agl_ray.types.training import Metrics

_WORTH_SAYING_S = 2.0  # in a step
_MANY_DROPS = 0.1  # for each group that is trained on


def stale_drops(evidence: Evidence) -> Finding | None:
    drops, train = evidence.recent("groups/stale"), evidence.config.train
    if not drops or sum(drops) < _MANY_DROPS * len(drops) * train.batch_size:
        return None
    return Finding(
        "stale_drops",
        f"The last {len(drops)} steps trained on {len(drops) * train.batch_size} groups, and dropped {sum(drops):g} "
        "whose weights had grown too old. Their sampling was wasted.",
        f"Raise train.max_staleness (now {train.max_staleness}), or shorten the slowest episodes.",
        evidence.newest,
    )


def sampler_starved(evidence: Evidence) -> Finding | None:
    waits = _medians(evidence, lambda step: (step.get("time/agents_s", 0), step["time/step_s"]))
    if not _is_most(*waits, share=0.7):
        return None
    return Finding(
        "sampler_starved",
        "The sampler had no request for {:.1f} s of a step's {:.1f} s, while the agents did other things.".format(
            *waits
        ),
        _more_in_flight(evidence) or f"Make the agent's tools quicker, or add rollout.workers. {_overlap(evidence)}",
        evidence.newest,
    )


def learner_starved(evidence: Evidence) -> Finding | None:
    def wait_and_step(step: Metrics) -> tuple[float, float]:
        """As if every rollout had been computed: a step with little to learn from is short of rewards, not speed."""
        if not (flat := step.get("tokens/flat")):
            return 0, 0
        learning = step["time/learn_s"] * (1 + step.get("tokens/skipped", 0) / flat)
        return step["time/sample_s"], step["time/sample_s"] + learning + step.get("time/publish_s", 0)

    waits = _medians(evidence, wait_and_step)
    if not _is_most(*waits, share=0.85):
        return None
    agents, sampler = _medians(evidence, lambda step: (step.get("time/agents_s", 0), step.get("time/sampler_s", 0)))
    sampler_config = evidence.config.sampler
    slow = (
        "The agents take most of that time."
        if agents > sampler
        else f"Add sampler.replicas (now {sampler_config.replicas}), or lower sampler.max_tokens "
        f"(now {sampler_config.max_tokens or 'unset'})."
    )
    return Finding(
        "learner_starved",
        f"The learner waited {waits[0]:.1f} s for each batch, and had work for only {waits[1] - waits[0]:.1f} s.",
        _more_in_flight(evidence) or f"{slow} {_overlap(evidence)}",
        evidence.newest,
    )


def _medians(evidence: Evidence, measure: Callable[[Metrics], tuple[float, float]]) -> tuple[float, float]:
    steps = [step for step in evidence.steps if {"time/sample_s", "time/learn_s", "time/step_s"} <= step.keys()]
    if not steps or not evidence.has_lasted():
        return 0, 0
    first, second = zip(*map(measure, steps[-RECENT_STEPS:]), strict=True)
    return statistics.median_low(first), statistics.median_low(second)  # the first step is slower


def _is_most(wait: float, whole: float, share: float) -> bool:
    return wait >= max(_WORTH_SAYING_S, share * whole)


def _more_in_flight(evidence: Evidence) -> str | None:
    config = evidence.config
    if evidence.series("episodes/abandoned"):
        return "Have the swarm's clients run more episodes at once, up to swarm.max_episodes."
    room, batch = (
        config.rollout.workers * config.rollout.concurrency,
        config.train.batch_size * config.algorithm.group_size,
    )
    if not room:
        return "Start more outside runners, or give them a higher --concurrency."
    if room < batch:
        return f"Only {room} of a step's {batch} rollouts run at once. Raise rollout.concurrency or rollout.workers."
    return None


def _overlap(evidence: Evidence) -> str:
    return f"A higher train.max_staleness (now {evidence.config.train.max_staleness}) samples ahead of the learner."
