"""Why a run is not learning. docs/monitoring.md lists the findings, with their thresholds."""

from collections.abc import Callable
from dataclasses import replace

from agl_ray.runs.findings import metrics, rollouts
from agl_ray.runs.findings.evidence import RECENT_ROLLOUTS, Evidence, Finding

__all__ = ["RECENT_ROLLOUTS", "Evidence", "Finding", "diagnose"]

# A rule's name is the public code of its finding.
_CAUSES = (
    rollouts.prompts_too_long,
    rollouts.agent_errors,
    rollouts.no_rewards,
    rollouts.no_model_calls,
    rollouts.truncated_replies,
    rollouts.constant_rewards,
    metrics.nonfinite_gradients,
    metrics.logprob_gap,
    metrics.vanishing_updates,
    metrics.entropy_collapse,
    metrics.falling_reward,
)
_COSTS = (rollouts.history_forks, metrics.stale_drops, metrics.sampler_starved, metrics.learner_starved)


def diagnose(evidence: Evidence) -> list[Finding]:
    """Causes come first, and then what only costs time. A flat curve is a finding if nothing else explains it."""
    newest = next((outcome.rollout_id for outcome in evidence.scored or evidence.outcomes), None)

    def among(*rules: Callable[[Evidence], Finding | None]) -> list[Finding]:
        found = {rule.__name__: finding for rule in rules if (finding := rule(evidence))}
        return [replace(each, code=code, rollout_id=each.rollout_id or newest) for code, each in found.items()]

    return (among(*_CAUSES) or among(metrics.flat_reward)) + among(*_COSTS)
