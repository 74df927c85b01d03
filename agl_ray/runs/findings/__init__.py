"""Why a run is not learning. docs/monitoring.md lists the findings, with their thresholds."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from agl_ray.runs.findings import metrics, rollouts
from agl_ray.runs.findings.evidence import RECENT_ROLLOUTS, Evidence, Finding

__all__ = ["RECENT_ROLLOUTS", "Evidence", "Finding", "diagnose"]

Rule = Callable[[Evidence], Finding | None]
# A rule's name is the public code of its finding.
_CAUSES = (
    rollouts.prompts_too_long,
    rollouts.agent_errors,
    rollouts.judge_errors,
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
# These look only at rollouts and rewards, and so can apply to one source.
_OF_A_SOURCE = (*(rule for rule in (*_CAUSES, *_COSTS) if rule.__module__ == rollouts.__name__), metrics.falling_reward)


def diagnose(evidence: Evidence) -> list[Finding]:
    """What all sources have is said once. What only some have is said of each of those, since the rest may hide it."""
    overall = _findings(evidence, _CAUSES, _COSTS)
    if len(names := sorted({group.source for group in evidence.groups if group.source})) < 2:
        return overall
    causes, costs = ([rule for rule in rules if rule in _OF_A_SOURCE] for rules in (_CAUSES, _COSTS))
    own = [
        replace(each, source=name, evidence=f"Source {name}: {each.evidence}")
        for name in names
        for each in _findings(evidence.of_source(name), causes, costs)
        if each.code != "flat_reward" or evidence.is_learning  # otherwise the whole run has a cause
    ]
    counts = Counter(each.code for each in own)
    overall = [each for each in overall if counts[each.code] in (0, len(names))]
    said = {each.code for each in overall}
    return [each for each in own if each.code not in said] + overall


def _findings(evidence: Evidence, causes: Sequence[Rule], costs: Sequence[Rule]) -> list[Finding]:
    """Causes come first, and then what only costs time. A flat curve is a finding if nothing else explains it."""
    newest = next((outcome.rollout_id for outcome in evidence.scored or evidence.outcomes), None)

    def among(*rules: Rule) -> list[Finding]:
        found = {rule.__name__: finding for rule in rules if (finding := rule(evidence))}
        return [replace(each, code=code, rollout_id=each.rollout_id or newest) for code, each in found.items()]

    return (among(*causes) or among(metrics.flat_reward)) + among(*costs)
