"""Why a run is not learning. docs/monitoring.md lists the findings, with their thresholds."""

from collections.abc import Callable

from agl_ray.runs.findings import learning, rollouts, waiting
from agl_ray.runs.findings.evidence import RECENT_ROLLOUTS, Evidence, Finding

__all__ = ["RECENT_ROLLOUTS", "Evidence", "Finding", "diagnose"]

_CAUSES = (
    rollouts.prompts_too_long,
    rollouts.agent_errors,
    rollouts.no_rewards,
    rollouts.no_model_calls,
    rollouts.truncated_replies,
    rollouts.constant_rewards,
    learning.nonfinite_gradients,
    learning.logprob_gap,
    learning.vanishing_updates,
    learning.entropy_collapse,
    learning.falling_reward,
)
_COSTS = (rollouts.history_forks, waiting.stale_drops, waiting.sampler_starved, waiting.learner_starved)


def diagnose(evidence: Evidence) -> list[Finding]:
    """Causes come first, and then what only costs time. A flat curve is a finding if nothing else explains it."""

    def among(*rules: Callable[[Evidence], Finding | None]) -> list[Finding]:
        return [found for rule in rules if (found := rule(evidence))]

    return (among(*_CAUSES) or among(learning.flat_reward)) + among(*_COSTS)
