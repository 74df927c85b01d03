"""`agl dev`, which shows a few rollouts and what would be trained on."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.cli.explain import describe_advantage, describe_episode, describe_findings
from agl_ray.cli.inputs import read_algorithm, spec_without_training, training_tasks
from agl_ray.config.load import search_folders
from agl_ray.config.sources import check_sources
from agl_ray.llm_proxy.policy_endpoint import read_model
from agl_ray.runs import scores
from agl_ray.runs.console import RunConsole
from agl_ray.runs.findings import Evidence, diagnose
from agl_ray.store import InMemoryLightningStore, LightningStore
from agl_ray.traces.views import as_episode
from agl_ray.training.algorithm import check_user_functions
from agl_ray.training.backends.local import LOCAL_RUN
from agl_ray.training.judging import judge_batch
from agl_ray.training.launch import sample_only
from agl_ray.training.review import as_trained, unused_weights
from agl_ray.training.rl.packs import tree_pack
from agl_ray.training.rl.samples import samples_of
from agl_ray.training.rl.updates import Update, advantages_in
from agl_ray.training.run_models import with_starting_model
from agl_ray.training.sources.order import tasks_of_step
from agl_ray.training.sources.tasks import add_demonstrations, check_demonstrations
from agl_ray.types import RunError
from agl_ray.types.training import Group, outcomes_of
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.logs import last_line


def try_out(file: Path, overrides: Sequence[str], count: int) -> None:
    """Runs a few of the first step's rollouts, and shows them in full."""
    algorithm = read_algorithm(file, overrides)
    config, every = algorithm.config, training_tasks(algorithm)
    check_user_functions(config)
    algorithm.check_losses()
    check_sources("data.train", every)
    config = with_starting_model(config)
    tasks = tasks_of_step(every, 1, min(count, len(every)), config.run.seed if config.train.shuffle else None)
    with RunConsole(1) as console:
        if algorithm.uses_demonstrations(every):
            store: Any = InMemoryLightningStore()
            codec = read_model(config)
            check_demonstrations([each.task for each in tasks], codec)
            groups = run_coroutine(add_demonstrations(store, "dev", 1, tasks, codec))
        else:
            spec = spec_without_training(config, search_folders(file), tasks, {"data.train": every})
            group_reward = algorithm.checked_group_reward()
            spec = replace(algorithm.checked_spec(replace(spec, tasks=every)), tasks=tasks)
            for note in spec.notes:
                console.say(note)
            store, groups = spec.store, sample_only(spec, console, config.algorithm.group_size, "train")
            if group_reward:
                groups, _ = run_coroutine(judge_batch(group_reward, store, LOCAL_RUN, 1, config.rollout.timeout_s))
        run_coroutine(_show_rollouts(algorithm, store, groups, console))


async def _show_rollouts(
    algorithm: WeightTraining, store: LightningStore, groups: list[Group], console: RunConsole
) -> None:
    config, objective = algorithm.config, algorithm.objective()
    trained = as_trained(config, algorithm.traits, groups)
    update = {name: credit for each in algorithm.assign_credit(trained) for name, credit in each.items()}
    advantages = advantages_in([update], objective.is_per_token)
    errors: set[str] = set()
    for group in groups:
        episodes = [as_episode(await store.get_rollout_view(outcome.rollout_id)) for outcome in group.outcomes]
        console.say(f"Task{f' of {group.source}' if group.source else ''}: {episodes[0]['task']}")
        start = next((call["messages"] for call in episodes[0]["calls"]), ())
        for place, episode in enumerate(episodes):
            advantage = describe_advantage(advantages.get(episode["rollout_id"]))
            if error := episode["error"]:  # in full only once
                episode["error"] = last_line(error) if error in errors else error
                errors.add(error)
            console.say(describe_episode(episode, advantage, start if place else ()))
        console.say("")
    outcomes, floor = outcomes_of(groups), scores.Floor.of(config.rollout.failure_reward, "train", [], groups)
    metrics = {"step": 1} | scores.train_metrics(groups, trained, floor, algorithm.traits.needs_rewards)
    if (score := scores.score_of(metrics, "train")) and not score.is_empty:
        console.say(f"Mean reward {score} in {len(outcomes)} rollouts.")
    if warning := unused_weights(config, {name for each in outcomes for name in each.parts}):
        console.warn_once("reward_weights", warning)
    console.say(await _what_is_trained(store, update, objective.computes_every_rollout))
    findings = diagnose(Evidence(config, [metrics], groups, ended=True, traits=algorithm.traits))
    console.say(describe_findings([replace(each, error=None) for each in findings], "above, "))
    if not any(
        outcome.calls and outcome.reward is not None
        for outcome in outcomes_of(groups if algorithm.traits.needs_rewards else trained)
    ):
        raise RunError("No rollout finished after a call to train on, so `agl train` would soon stop.")


async def _what_is_trained(store: LightningStore, update: Update, every_rollout: bool) -> str:
    trajectories = await store.get_trajectories(list(update))
    samples = [each for each in samples_of(trajectories, update) if every_rollout or each.advantage]
    if not samples:
        return "Nothing would be trained."
    return (
        f"It would train on {sum(len(each.call.output_ids) for each in samples)} sampled tokens of "
        f"{len({each.rollout_id for each in samples})} rollouts. With their prompts that is "
        f"{sum(each.length for each in samples)} tokens, or {tree_pack(samples).nodes} as a prefix tree."
    )
