"""`agl eval`, which scores a model. It keeps the rollouts in a folder like a run's, with only a step 0."""

import itertools
import json
import math
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.cli.explain import describe_findings
from agl_ray.cli.inputs import read_algorithm, spec_without_training
from agl_ray.config import Config
from agl_ray.config.load import load_config, search_folders, with_overrides
from agl_ray.config.sources import check_sources, every_task, load_data
from agl_ray.litagent.source import source_of
from agl_ray.runs import scores
from agl_ray.runs.console import RunConsole
from agl_ray.runs.findings import Evidence, diagnose
from agl_ray.runs.findings.rollouts import most_typical
from agl_ray.runs.folder import RunFolder, lasting_folder, write_whole
from agl_ray.runs.history import History, Project, describe_tasks, settings_of
from agl_ray.runs.intervals import interval, pass_at, task_weights
from agl_ray.training.launch import sample_only
from agl_ray.training.review import unused_weights
from agl_ray.training.run_models import (
    StepChoice,
    check_starting_weights,
    find_checkpoint,
    model_of,
    precision_of,
    with_starting_model,
)
from agl_ray.training.spec import RunSpec
from agl_ray.types import Dataset, InputError, RunError
from agl_ray.types.training import AlgorithmTraits, Group, Metrics, outcomes_of, reaches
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
    out: Path | None = None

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
    config = with_overrides(config, {"train.val_samples": evaluation.samples, "store.url": None, "store.port": None})
    datasets = {evaluation.tasks_key: (tasks := _tasks(config, evaluation))}
    config = with_starting_model(config)
    folders = _folders_of_run(config) if run else search_folders(source)
    spec = spec_without_training(config, folders, every_task(tasks, evaluation.limit), datasets)
    if name := evaluation.hosted:
        api_base = {"api_base": evaluation.api_base} if evaluation.api_base else {}
        spec = replace(spec, hosted_policy={"model_name": name, "litellm_params": {"model": name, **api_base}})
    label = evaluation.hosted or config.model.name
    place = run.path.resolve() if run else lasting_folder(config.run.dir)
    name = f"{place.name}-{label.rpartition('/')[2]}"
    # The failure floor ignores steps from before an edit that changed what scores mean.
    steps = run.read_history().comparable_with(math.inf, run.logged_steps()) if run else []

    with tempfile.TemporaryDirectory() as scratch, RunConsole(1, sys.stderr) as console:
        if run and evaluation.step != 0 and not evaluation.hosted:
            step, checkpoint = find_checkpoint(run, evaluation.step)
            weights, label = str(model_of(run, checkpoint, Path(scratch, "model"))), f"{source}, step {step}"
            spec, name = (
                replace(spec, config=_in_precision_of(run, config), weights=weights),
                f"{place.name}-step-{step}",
            )
        elif run and not evaluation.hosted and config.model.name == run.read_config().model.name:
            check_starting_weights(run)
        with _new_folder(evaluation.out, place.parent / "evals", name) as kept, kept.open_store(None) as store:
            _describe_in(kept, spec, label, tasks)
            groups = sample_only(replace(spec, store=store), console, evaluation.samples, "val", kept)
            _show_problems(config, groups, console)
            floor = scores.Floor.of(config.rollout.failure_reward, "val", steps, groups)
            metrics = scores.val_metrics(groups, floor, weights=config.val_weights)
            run_coroutine(store.commit_step(kept.id, 0, metrics, {}))
            kept.log_step({"step": 0} | metrics)
            report = {"model": label, "folder": str(kept.path)} | _report(groups, metrics, floor, config, evaluation)
            write_whole(kept.evaluation, json.dumps(report, indent=2) + "\n")
    return report


@contextmanager
def _new_folder(given: Path | None, parent: Path, name: str) -> Iterator[RunFolder]:
    """It is removed again if the evaluation fails before any rollout, and otherwise says how that ended."""
    name = re.sub(r"[^\w.-]", "_", name)[:200]
    numbered = (parent / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
    for path in [given.absolute()] if given else numbered:
        try:
            path.mkdir(parents=True, exist_ok=bool(given) and path.is_dir() and not any(path.iterdir()))
            break
        except OSError as error:
            if given or not (isinstance(error, FileExistsError) and parent.is_dir()):
                raise InputError(f"--out: {path} cannot be made: {error.strerror}. Name a new folder.") from None
    kept = RunFolder(path)
    with kept.claim():
        write_whole(kept.evaluation, "{}\n")
        try:
            yield kept
        except InputError:
            shutil.rmtree(path)
            raise
        except BaseException as error:
            if kept.config.exists():
                kept.write_summary("failed" if isinstance(error, Exception) else "interrupted", str(error) or None)
            raise
        kept.write_summary("done")


def _describe_in(kept: RunFolder, spec: RunSpec, label: str, tasks: Dataset[Any]) -> None:
    assert spec.worker
    config = with_overrides(spec.config, {"run.dir": str(kept.path)}).model_copy(update={"first_stage": None})
    code, settings = source_of(spec.worker.agent), settings_of(config.model_dump(mode="json"))
    project = Project(agent=code.name, agent_file=code.file, agent_code=code.digest, val_tasks=describe_tasks(tasks))
    kept.write_history(History(project, {"evaluated": label} | settings, AlgorithmTraits()))
    kept.write_config(config)


def _show_problems(config: Config, groups: list[Group], console: RunConsole) -> None:
    if findings := diagnose(Evidence(config, [], groups, ended=True, training=False)):
        console.say(describe_findings([replace(each, rollout_id=None) for each in findings]))
    if warning := unused_weights(config, {name for each in outcomes_of(groups) for name in each.parts}):
        console.warn_once("reward_weights", warning)


def _folders_of_run(config: Config) -> list[Path]:
    """A run does not know the folder of its first config, but its tasks are usually there."""
    train = config.data.train if config.data else None
    files = [train] if isinstance(train, str) else [source.path for source in config.sources("train").values()]
    return [*dict.fromkeys(Path(file).absolute().parent for file in files if file), Path.cwd()]


def _config_of_run(run: RunFolder, overrides: Sequence[str], evaluation: Evaluation) -> Config:
    # A variant does not affect a score, and an old run's may be one that would now be refused.
    config = load_config(
        run.read_config_with_secrets(), ["algorithm.variant=null", *overrides], WeightTraining.schema()
    )
    if evaluation.step != 0 and config.model.name != run.read_config().model.name:
        raise InputError("model.name: a run is scored at its checkpoint. Give its config.yaml, or add --step 0.")
    return config


def _in_precision_of(run: RunFolder, config: Config) -> Config:
    return (
        with_overrides(config, {"model.precision": precision_of(run)}) if config.model.precision == "auto" else config
    )


def _tasks(config: Config, evaluation: Evaluation) -> Dataset[Any]:
    val = config.data.val if config.data else None
    key, source = evaluation.tasks_key, evaluation.tasks or val
    if not source:
        raise InputError("data.val: missing. Name the tasks to score there, or with --tasks FILE.")
    check_sources(key, tasks := load_data(key, source))
    return tasks


def _report(
    groups: Sequence[Group], metrics: Metrics, floor: scores.Floor, config: Config, evaluation: Evaluation
) -> dict[str, Any]:
    outcomes, tasks = outcomes_of(groups), scores.measured_groups(groups)
    unfinished = [outcome for outcome in outcomes if outcome.ending != "finished"]
    error = most_typical(unfinished, lambda outcome: outcome.error)[0].error if unfinished else None
    if all(each.ending == "no_reward" for each in outcomes_of(tasks)):
        raise RunError(f"None of the {len(outcomes)} rollouts earned a reward with the model, so there is no score.")
    step = {"step": 0} | metrics
    sources = {
        name: _score(scores.of_source(step, name), own, {}, evaluation.pass_reward)
        for name, own in scores.by_source(tasks).items()
    }
    return _score(step, tasks, config.val_weights, evaluation.pass_reward) | {
        "unscored_sources": sorted(scores.by_source(groups).keys() - sources.keys()),
        "sources": sources,
        "pass_reward": evaluation.pass_reward,
        "lost": sum(each.ending == "lost" for each in outcomes),
        "without_replies": sum(each.ending == "finished" and not each.replies for each in outcomes),
        "failure_reward": floor.reward,
        "error": error,
        "calls": sum(each.calls + each.external_calls for each in outcomes),
        "truncated_calls": None if evaluation.hosted else sum(each.truncated_calls for each in outcomes),
    }


def _score(step: Metrics, tasks: Sequence[Group], of_sources: Mapping[str, float], goal: float) -> dict[str, Any]:
    """pass@k is given for k = 1, 2, 4 and so on, up to the tries that every task has had."""
    score, weights = scores.score_of(step, "val"), task_weights([task.source for task in tasks], of_sources)
    assert score
    tries = [len(task.outcomes) for task in tasks]
    passes = [sum(each.reward is not None and reaches(each.reward, goal) for each in task.outcomes) for task in tasks]
    ks = sorted({*(2**power for power in range(min(tries).bit_length())), min(tries)})
    chances = {str(k): [pass_at(k, *counts) for counts in zip(tries, passes, strict=True)] for k in ks}
    return vars(score) | {
        "tasks": len(tasks),
        "rollouts": sum(tries),
        "parts": {key.removeprefix("val/parts/"): mean for key, mean in step.items() if key.startswith("val/parts/")},
        "pass_at": {k: statistics.fmean(each, weights) for k, each in chances.items()},
        "pass_at_interval": {k: interval(each, bounded=True, weights=weights) for k, each in chances.items()},
    }


def _within(interval: Sequence[float] | None) -> str:
    return " [{:.3f}, {:.3f}]".format(*interval) if interval else ""


def describe(report: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(report)
    within = "95% interval {:.3f} to {:.3f}".format(*report["interval"]) if report["interval"] else "one task"
    passes = ", ".join(
        f"pass@{k} {share:.3f}{_within(report['pass_at_interval'][k])}" for k, share in report["pass_at"].items()
    )
    lines = [
        "{model}: {rollouts} rollouts of {tasks} tasks".format(**report),
        f"Mean reward {'at most ' if report['is_upper_bound'] else ''}{report['mean']:.3f} ({within})",
        *(
            f"  source {name}: {each['mean']:.3f}{_within(each['interval'])}"
            for name, each in report["sources"].items()
        ),
        *(f"  source {name}: no score, since all its rollouts are missing" for name in report["unscored_sources"]),
        *(f"  part {name}: {mean:.3f}" for name, mean in report["parts"].items()),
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
    lines.append(f"For `agl compare`, `agl dashboard` and `agl export`, it is kept in {report['folder']}")
    return printable("\n".join(lines))
