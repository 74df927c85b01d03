"""`agl dev`: a few of the first step's rollouts, shown in full."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agl_ray.algorithm.plugins import check_plugins
from agl_ray.algorithm.trial import TRIAL, Trial
from agl_ray.algorithm.weight_training import WeightTraining, read_model
from agl_ray.cli.inputs import read_algorithm, required_agent, training_tasks
from agl_ray.cli.show import describe_advantage, describe_episode, describe_findings
from agl_ray.config.load import search_folders
from agl_ray.config.tasks import check_for_agent, check_tasks
from agl_ray.litagent.imports import resolve_agent
from agl_ray.runs import scores
from agl_ray.runs.console import RunConsole
from agl_ray.runs.findings import Evidence, diagnose
from agl_ray.store import InMemoryLightningStore, LightningStore
from agl_ray.traces.failures import with_failure_rewards
from agl_ray.training.rl.packs import samples_of, tree_pack
from agl_ray.training.rl.updates import Update, advantages_in
from agl_ray.training.sources.tasks import tasks_of_step
from agl_ray.types import RunError
from agl_ray.types.training import Group
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.text import last_line


def try_out(file: Path, overrides: Sequence[str], count: int) -> None:
    algorithm = read_algorithm(file, overrides)
    config, every = algorithm.config, training_tasks(algorithm)
    check_plugins(config)
    check_tasks("data.train", every)
    tasks = tasks_of_step(every, 1, min(count, len(every)), config.run.seed if config.train.shuffle else None)
    store = InMemoryLightningStore()
    with RunConsole(1) as console:
        if algorithm.needs_rollouts(every, None):
            agent, trial = required_agent(config, search_folders(file)), Trial(config, store, console)
            check_for_agent(built := resolve_agent(agent), {"data.train": every})
            groups = run_coroutine(trial.play(agent, built.trained_agents, tasks, config.algorithm.group_size, "train"))
        else:
            groups = run_coroutine(_given(algorithm, store, tasks))
        run_coroutine(_report(algorithm, store, groups, console))


async def _given(algorithm: WeightTraining, store: LightningStore, tasks: list[Any]) -> list[Group]:
    codec = read_model(algorithm.config.model.name, algorithm.config.sampler.max_context)
    demonstrate = algorithm.demonstrator(codec, tasks)
    assert demonstrate
    await store.add_given_batch(TRIAL, 1, [(task, demonstrate(task)) for task in tasks])
    return await store.get_groups(TRIAL, 1, "train")


async def _report(algorithm: WeightTraining, store: LightningStore, groups: list[Group], console: RunConsole) -> None:
    config, has_critic = algorithm.config, algorithm.config.algorithm.name == "ppo"
    trained = with_failure_rewards(groups, config.rollout.failure_reward, config.algorithm.intrinsic_coef)
    update = {name: credit for each in algorithm.assign_credit(trained) for name, credit in each.items()}
    advantages = advantages_in([update], has_critic)
    errors: set[str] = set()
    for group in groups:
        episodes = [await store.get_episode(outcome.rollout_id) for outcome in group.outcomes]
        console.say(f"Task: {episodes[0]['task']}")
        start = next((call["messages"] for call in episodes[0]["calls"]), ())
        for place, episode in enumerate(episodes):
            advantage = describe_advantage(advantages.get(episode["rollout_id"]))
            if error := episode["error"]:  # in full only once
                episode["error"] = last_line(error) if error in errors else error
                errors.add(error)
            console.say(describe_episode(episode, advantage, start if place else ()))
        console.say("")
    outcomes, floor = scores.outcomes_of(groups), scores.Floor.of(config.rollout.failure_reward, "train", [], groups)
    metrics = {"step": 1} | scores.train_metrics(groups, trained, floor)
    console.say(f"Mean reward {scores.score_of(metrics, 'train')} in {len(outcomes)} rollouts.")
    console.say(await _what_is_trained(store, update, config.algorithm.computes_every_rollout))
    findings = diagnose(Evidence(config, [metrics], groups, ended=True))
    console.say(describe_findings([replace(each, error=None) for each in findings], "above, "))
    if not any(outcome.calls and outcome.reward is not None for outcome in outcomes):
        raise RunError("No rollout finished after a call to train on, so `agl train` would soon stop.")


async def _what_is_trained(store: LightningStore, update: Update, every_rollout: bool) -> str:
    trajectories = await store.get_trajectories(list(update))
    samples = [each for each in samples_of(trajectories, update) if every_rollout or each.advantage]
    if not samples:
        return "Nothing would be trained."
    return (
        f"It would train on {sum(len(each.call.output_ids) for each in samples)} sampled tokens of "
        f"{len({each.rollout_id for each in samples})} rollouts. With their prompts that is "
        f"{sum(len(each.inputs) for each in samples)} tokens, or {tree_pack(samples).nodes} as a prefix tree."
    )
