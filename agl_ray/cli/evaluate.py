"""`agl eval` and `agl dev`, which run an agent without training it."""

import json
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.cli.explain import describe_advantage, describe_episode, describe_findings
from agl_ray.cli.export import StepChoice, check_starting_weights, find_checkpoint, model_of
from agl_ray.cli.inputs import read_algorithm, spec_without_training, training_tasks
from agl_ray.config import Config
from agl_ray.config.load import load_config, search_folders, with_overrides
from agl_ray.config.tasks import check_tasks, load_tasks
from agl_ray.llm_proxy.policy_endpoint import read_model
from agl_ray.runs import scores
from agl_ray.runs.console import RunConsole
from agl_ray.runs.findings import Evidence, diagnose
from agl_ray.runs.findings.rollouts import most_typical
from agl_ray.runs.folder import RunFolder
from agl_ray.runs.scores import interval, pass_at
from agl_ray.store import InMemoryLightningStore, LightningStore
from agl_ray.traces.outcomes import with_failure_rewards
from agl_ray.traces.views import as_episode
from agl_ray.training.algorithm import check_user_functions
from agl_ray.training.launch import sample_only
from agl_ray.training.rl.packs import tree_pack
from agl_ray.training.rl.samples import samples_of
from agl_ray.training.rl.updates import Update, advantages_in
from agl_ray.training.sources.selection import tasks_of_step
from agl_ray.training.sources.tasks import add_demonstrations, check_demonstrations
from agl_ray.types import InputError, RunError
from agl_ray.types.training import Group, Outcome, outcomes_of, reaches
from agl_ray.utils.concurrency import run_coroutine
from agl_ray.utils.logs import last_line, printable


@dataclass(frozen=True)
class Evaluation:
    """The options of `agl eval`."""

    tasks: str | None = None
    limit: int | None = None
    samples: int = 1
    pass_reward: float = 1.0
    step: StepChoice = None
    hosted: str | None = None
    api_base: str | None = None

    @property
    def tasks_key(self) -> str:
        return "--tasks" if self.tasks else "data.val"


def evaluate(source: Path, overrides: Sequence[str], evaluation: Evaluation) -> dict[str, Any]:
    if (source / "config.json").is_file():
        raise InputError(f"{source} is a model, without an agent or tasks. Run: agl eval CONFIG model.name={source}")
    run = RunFolder.existing(source) if source.is_dir() else None
    if evaluation.step is not None and (evaluation.hosted or not run):
        raise InputError("--step: it chooses a checkpoint, so give a run folder, and no --hosted.")
    if evaluation.api_base and not evaluation.hosted:
        raise InputError("--api-base: it goes with --hosted, such as --hosted hosted_vllm/my-model.")
    config = _config_of_run(run, overrides, evaluation) if run else read_algorithm(source, overrides).config
    tasks = _tasks(config, evaluation)
    # A run does not know the folder of its first config, but its tasks are usually there.
    folders = search_folders(config.data.train if run and config.data and config.data.train else source)
    spec = spec_without_training(config, folders, tasks, {evaluation.tasks_key: tasks})
    if name := evaluation.hosted:
        api_base = {"api_base": evaluation.api_base} if evaluation.api_base else {}
        spec = replace(spec, hosted_policy={"model_name": name, "litellm_params": {"model": name, **api_base}})
    label = evaluation.hosted or config.model.name
    # The failure floor ignores steps from before an edit that changed what scores mean.
    steps = run.read_history().comparable_with(math.inf, run.logged_steps()) if run else []

    with tempfile.TemporaryDirectory() as scratch, RunConsole(1, sys.stderr) as console:
        if run and evaluation.step != 0 and not evaluation.hosted:
            step, checkpoint = find_checkpoint(run, evaluation.step)
            weights, label = str(model_of(run, checkpoint, Path(scratch, "model"))), f"{source}, step {step}"
            spec = replace(spec, config=_in_precision_of(run, config), weights=weights)
        elif run and not evaluation.hosted and config.model.name == run.read_config().model.name:
            check_starting_weights(run)
        groups = sample_only(spec, console, evaluation.samples, "val")
        if findings := diagnose(Evidence(config, [], groups, ended=True, training=False)):
            console.say(describe_findings([replace(each, rollout_id=None) for each in findings]))
    floor = scores.Floor.of(config.rollout.failure_reward, "val", steps, groups)
    return {"model": label} | _report(groups, floor, evaluation)


def _config_of_run(run: RunFolder, overrides: Sequence[str], evaluation: Evaluation) -> Config:
    # A variant does not affect a score, and an old run's may be one that would now be refused.
    config = load_config(
        run.read_config_with_secrets(), ["algorithm.variant=null", *overrides], WeightTraining.schema()
    )
    if evaluation.step != 0 and config.model.name != run.read_config().model.name:
        raise InputError("model.name: a run is scored at its checkpoint. Give its config.yaml, or add --step 0.")
    return config


def _in_precision_of(run: RunFolder, config: Config) -> Config:
    """On another machine `auto` might round fp32 weights, and so score another model."""
    bits = [step["learner/bits"] for step in run.logged_steps() if "learner/bits" in step]
    if config.model.precision == "auto" and bits[-1:] == [32]:
        return with_overrides(config, {"model.precision": "fp32"})
    return config


def _tasks(config: Config, evaluation: Evaluation) -> list[Any]:
    val = config.data.val if config.data else None
    key, source = evaluation.tasks_key, evaluation.tasks or val
    if not source:
        raise InputError("data.val: missing. Name the tasks to score there, or with --tasks FILE.")
    check_tasks(key, tasks := load_tasks(key, source))
    return [tasks[index] for index in range(len(tasks))[: evaluation.limit]]


def _report(groups: Sequence[Group], floor: scores.Floor, evaluation: Evaluation) -> dict[str, Any]:
    outcomes = outcomes_of(groups)
    unfinished = [outcome for outcome in outcomes if outcome.ending != "finished"]
    error = most_typical(unfinished, lambda outcome: outcome.error)[0].error if unfinished else None
    tries = [measured for group in groups if (measured := list(filter(scores.is_measured, group.outcomes)))]
    if all(each.ending == "no_reward" for of_task in tries for each in of_task):
        raise RunError(f"None of the {len(outcomes)} rollouts earned a reward with the model, so there is no score.")
    rewards = [scores.rewards_of(of_task, floor) for of_task in tries]
    means = list(map(statistics.fmean, rewards))
    failed = sum(each.reward is None for of_task in tries for each in of_task)
    return {
        "tasks": len(tries),
        "rollouts": sum(map(len, tries)),
        "mean": statistics.fmean(means),
        "is_upper_bound": bool(failed) and not floor.is_known,
        "interval": interval(means, bounded=all(0 <= reward <= 1 for of_task in rewards for reward in of_task)),
        "pass_at": _pass_rates(tries, evaluation.pass_reward),
        "pass_reward": evaluation.pass_reward,
        "failed": failed,
        "lost": sum(each.ending == "lost" for each in outcomes),
        "without_replies": sum(each.ending == "finished" and not each.replies for each in outcomes),
        "missing": len(outcomes) - sum(map(len, tries)),
        "failure_reward": floor.reward,
        "error": error,
        "calls": sum(each.calls + each.external_calls for each in outcomes),
        "truncated_calls": None if evaluation.hosted else sum(each.truncated_calls for each in outcomes),
    }


def _pass_rates(tries: Sequence[Sequence[Outcome]], pass_reward: float) -> dict[str, float]:
    """For k = 1, 2, 4 and so on, up to the tries that every task has had."""
    most = min(map(len, tries))
    counts = [
        (len(of_task), sum(each.reward is not None and reaches(each.reward, pass_reward) for each in of_task))
        for of_task in tries
    ]
    ks = sorted({*(2**power for power in range(most.bit_length())), most})
    return {str(k): statistics.fmean(pass_at(k, *count) for count in counts) for k in ks}


def describe(report: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(report)
    within = "95% interval {:.3f} to {:.3f}".format(*report["interval"]) if report["interval"] else "one task"
    passes = ", ".join(f"pass@{k} {share:.3f}" for k, share in report["pass_at"].items())
    lines = [
        "{model}: {rollouts} rollouts of {tasks} tasks".format(**report),
        f"Mean reward {'at most ' if report['is_upper_bound'] else ''}{report['mean']:.3f} ({within})",
        f"{passes} (a reward of {report['pass_reward']:g} or more passes)",
        "Failed: {failed}".format(**report),
    ]
    if report["failed"]:
        lines[-1] += ". Each counts as {failure_reward:g}.".format(**report)
    if report["is_upper_bound"]:
        lines[-1] += " It might have earned less: set rollout.failure_reward to the lowest reward that there can be."
    if report["lost"]:
        lines.append("Missing: {lost} more failed before a reply, or through no fault of the model.".format(**report))
    if report["without_replies"]:
        lines.append(
            "Missing: {without_replies} more never called the model, and are not counted as tries. "
            "Turn off the client's cache of replies.".format(**report)
        )
    if report["error"]:
        lines.append(f"The commonest error: {last_line(report['error'])}")
    if report["truncated_calls"]:
        lines.append("Cut at the token limit: {truncated_calls} of {calls} replies.".format(**report))
    return printable("\n".join(lines))


def try_out(file: Path, overrides: Sequence[str], count: int) -> None:
    """`agl dev`: runs a few of the first step's rollouts, and shows them in full."""
    algorithm = read_algorithm(file, overrides)
    config, every = algorithm.config, training_tasks(algorithm)
    check_user_functions(config)
    algorithm.check_losses()
    check_tasks("data.train", every)
    tasks = tasks_of_step(every, 1, min(count, len(every)), config.run.seed if config.train.shuffle else None)
    with RunConsole(1) as console:
        if algorithm.uses_demonstrations(every):
            store: Any = InMemoryLightningStore()
            codec = read_model(config.model.name, config.sampler.max_context)
            check_demonstrations(tasks, codec)
            groups = run_coroutine(add_demonstrations(store, "dev", 1, tasks, codec))
        else:
            spec = spec_without_training(config, search_folders(file), tasks, {"data.train": every})
            store, groups = spec.store, sample_only(spec, console, config.algorithm.group_size, "train")
        run_coroutine(_show_rollouts(algorithm, store, groups, console))


async def _show_rollouts(
    algorithm: WeightTraining, store: LightningStore, groups: list[Group], console: RunConsole
) -> None:
    config, objective = algorithm.config, algorithm.objective()
    trained = with_failure_rewards(groups, config.rollout.failure_reward, config.algorithm.intrinsic_coef)
    update = {name: credit for each in algorithm.assign_credit(trained) for name, credit in each.items()}
    advantages = advantages_in([update], has_critic=objective.critic is not None)
    errors: set[str] = set()
    for group in groups:
        episodes = [as_episode(await store.get_rollout_view(outcome.rollout_id)) for outcome in group.outcomes]
        console.say(f"Task: {episodes[0]['task']}")
        start = next((call["messages"] for call in episodes[0]["calls"]), ())
        for place, episode in enumerate(episodes):
            advantage = describe_advantage(advantages.get(episode["rollout_id"]))
            if error := episode["error"]:  # in full only once
                episode["error"] = last_line(error) if error in errors else error
                errors.add(error)
            console.say(describe_episode(episode, advantage, start if place else ()))
        console.say("")
    outcomes, floor = outcomes_of(groups), scores.Floor.of(config.rollout.failure_reward, "train", [], groups)
    metrics = {"step": 1} | scores.train_metrics(groups, trained, floor)
    console.say(f"Mean reward {scores.score_of(metrics, 'train')} in {len(outcomes)} rollouts.")
    console.say(await _what_is_trained(store, update, objective.computes_every_rollout))
    findings = diagnose(Evidence(config, [metrics], groups, ended=True, traits=algorithm.traits))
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
        f"{sum(each.length for each in samples)} tokens, or {tree_pack(samples).nodes} as a prefix tree."
    )
