"""`agl eval`."""

import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agl_ray.algorithm.trial import Trial
from agl_ray.cli.export import find_checkpoint, model_of
from agl_ray.cli.inputs import read_algorithm, required_agent
from agl_ray.cli.show import describe_findings
from agl_ray.config import Config, load_config
from agl_ray.config.load import search_folders
from agl_ray.config.tasks import check_for_agent, check_tasks, load_tasks
from agl_ray.findings import Evidence, diagnose
from agl_ray.findings.rollouts import most_typical
from agl_ray.llm_proxy.hosted import ModelConfig
from agl_ray.loop import scores
from agl_ray.loop.blocking import run_coroutine
from agl_ray.loop.run_folder import RunFolder
from agl_ray.loop.terminal import Terminal
from agl_ray.rl.estimates import interval, pass_at
from agl_ray.store import InMemoryLightningStore
from agl_ray.types import InputError, RunError
from agl_ray.types.training import Group
from agl_ray.utils.text import last_line, printable


@dataclass(frozen=True)
class Exam:
    tasks: str | None = None
    limit: int | None = None
    samples: int = 1
    pass_reward: float = 1.0
    step: int | None = None
    hosted: str | None = None
    api_base: str | None = None

    @property
    def tasks_key(self) -> str:
        return "--tasks" if self.tasks else "data.val"


def evaluate(source: Path, overrides: Sequence[str], exam: Exam) -> dict[str, Any]:
    if (source / "config.json").is_file():
        raise InputError(f"{source} is a model, without an agent or tasks. Run: agl eval CONFIG model.name={source}")
    run = RunFolder.existing(source) if source.is_dir() else None
    if exam.step is not None and (exam.hosted or not run):
        raise InputError("--step: it chooses a checkpoint, so give a run folder, and no --hosted.")
    if exam.api_base and not exam.hosted:
        raise InputError("--api-base: it goes with --hosted, such as --hosted hosted_vllm/my-model.")
    config = load_config(run.read_config(), overrides) if run else read_algorithm(source, overrides).config
    if run and exam.step != 0 and config.model.name != run.read_config().model.name:
        raise InputError("model.name: a run is scored at its checkpoint. Give its config.yaml, or add --step 0.")
    tasks = _tasks(config, exam)
    # A run does not know the folder of its first config, but its tasks are usually there.
    folders = search_folders(config.data.train if run and config.data else source)
    agent, label = required_agent(config, folders), exam.hosted or config.model.name
    check_for_agent(agent, {exam.tasks_key: tasks})
    with tempfile.TemporaryDirectory() as scratch, Terminal(1, sys.stderr) as terminal:
        if run and exam.step != 0 and not exam.hosted:
            step, checkpoint = find_checkpoint(run, exam.step)
            folder = model_of(checkpoint, Path(scratch, "model"))
            config = config.model_copy(update={"model": config.model.model_copy(update={"name": str(folder)})})
            label = f"{source}, step {step}"
        trial = Trial(config, InMemoryLightningStore(), terminal, _hosted(config, exam))
        groups = run_coroutine(trial.play(agent, tasks, exam.samples, "val"))
        if findings := diagnose(Evidence(config, [], groups, ended=True, training=False, hosted=bool(exam.hosted))):
            terminal.say(describe_findings([replace(each, rollout_id=None) for each in findings]))
    return {"model": label} | _figures(config, groups, exam)


def _tasks(config: Config, exam: Exam) -> list[Any]:
    key, source = exam.tasks_key, exam.tasks or (config.data and config.data.val)
    if not source:
        raise InputError("data.val: missing. Name the tasks to score there, or with --tasks FILE.")
    check_tasks(key, tasks := load_tasks(key, source))
    return [tasks[index] for index in range(len(tasks))[: exam.limit]]


def _hosted(config: Config, exam: Exam) -> ModelConfig | None:
    if not exam.hosted:
        return None
    defaults = {"temperature": config.sampler.val_temperature, "max_tokens": config.sampler.max_tokens}
    place = {"api_base": exam.api_base} if exam.api_base else {}
    return {"model_name": exam.hosted, "litellm_params": {"model": exam.hosted, **place, **defaults}}


def _figures(config: Config, groups: Sequence[Group], exam: Exam) -> dict[str, Any]:
    outcomes, failure_reward = scores.outcomes_of(groups), scores.failure_reward(config, [], groups)
    failed = [outcome for outcome in outcomes if outcome.reward is None]
    error = most_typical(failed, lambda outcome: outcome.error)[0].error if failed else None
    if len(failed) == len(outcomes):
        raise RunError(f"None of the {len(outcomes)} rollouts earned a reward, so there is no score.")
    means = [scores.score(group.outcomes, failure_reward) for group in groups]
    passes = [
        sum(each.reward is not None and each.reward >= exam.pass_reward and not each.second_chance for each in tries)
        for tries in (group.outcomes for group in groups)
    ]
    rewards = [failure_reward if each.reward is None else each.reward for each in outcomes]
    ks = sorted({*(2**power for power in range(exam.samples.bit_length())), exam.samples})
    return {
        "tasks": len(groups),
        "rollouts": len(outcomes),
        "mean": statistics.fmean(means),
        "interval": interval(means, bounded=all(0 <= reward <= 1 for reward in rewards)),
        "pass_at": {str(k): statistics.fmean(pass_at(k, exam.samples, count) for count in passes) for k in ks},
        "pass_reward": exam.pass_reward,
        "failed": len(failed),
        "second_chances": sum(each.second_chance for each in outcomes if each.reward is not None),
        "failure_reward": failure_reward,
        "error": error,
        "calls": sum(each.calls + each.foreign_calls for each in outcomes),
        "truncated_calls": None if exam.hosted else sum(each.truncated_calls for each in outcomes),
    }


def describe(report: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(report)
    within = "95% interval {:.3f} to {:.3f}".format(*report["interval"]) if report["interval"] else "one task"
    passes = ", ".join(f"pass@{k} {share:.3f}" for k, share in report["pass_at"].items())
    lines = [
        "{model}: {rollouts} rollouts of {tasks} tasks".format(**report),
        f"Mean reward {report['mean']:.3f} ({within})",
        f"{passes} (a reward of {report['pass_reward']:g} or more passes)",
        "Failed: {failed}".format(**report),
    ]
    if report["failed"] or report["second_chances"]:
        lines[-1] += ", and {second_chances} more before a retry. Each counts as {failure_reward:g}.".format(**report)
    if report["error"]:
        lines.append(f"The commonest error: {last_line(report['error'])}")
    if report["truncated_calls"]:
        lines.append("Cut at the token limit: {truncated_calls} of {calls} replies.".format(**report))
    return printable("\n".join(lines))
