"""A run folder knows its project, records each change, and keeps its best checkpoint."""

import asyncio
import json
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

import agl_ray as agl
from agl_ray.cli.evaluate import Evaluation, evaluate
from agl_ray.cli.export import export_run
from agl_ray.litagent.source import AgentName, _used_in_script, resolve_agent, source_of
from agl_ray.runs.console import RunConsole
from agl_ray.runs.folder import RunFolder
from tests.integration.test_loop import cut_off_at
from tests.support import agents
from tests.support.configs import load_config
from tests.support.models import write_tiny_model
from tests.support.runs import read_lines

pytestmark = pytest.mark.anyio
AGENT = """
import agl_ray as agl
from tests.support.agents import letters

@agl.rollout
def solve(task, llm):
    from my_rewards import bonus
    return letters(task, llm) + bonus()
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes an agent whose reward is partly in a second file, and imports both afresh."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(bonus, name="mine", comment=""):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "my_agent.py").write_text(AGENT + comment)
        (folder / "my_rewards.py").write_text(f"def bonus():\n    return {bonus}\n")
        for module in ("my_agent", "my_rewards"):
            sys.modules.pop(module, None)
        return AgentName("my_agent.py:solve", (folder,))

    return write


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_an_edit_to_an_imported_file_changes_the_digest_and_a_comment_does_not(project):
    first, commented, edited = (source_of(project(*each)) for each in ([0], [0, "mine", "# Why."], [1]))
    assert first == commented and first.digest != edited.digest and first.name == "solve"


def test_in_a_script_only_what_the_agent_uses_is_its_code(tmp_path):
    def solve():
        pass

    def code(scale, steps):
        text = f"SCALE = {scale}\ndef reward(): return SCALE\ndef solve(): return reward()\nfit(solve, steps={steps})"
        (tmp_path / "train.py").write_text(text)
        return _used_in_script(tmp_path / "train.py", solve)

    solve.__qualname__ = "solve"
    assert code(1, 4) == code(1, 8) != code(2, 4)


NESTED = {
    "solve": "if __name__ == '__main__':\n  def solve(): return {0}\n  fit(solve, steps={1})",
    "main.<locals>.solve": "def main():\n  scale = {0}\n  def solve(): return scale\n  fit(solve, steps={1})",
}


@pytest.mark.parametrize("name", NESTED)
def test_so_it_is_for_an_agent_inside_a_block_or_a_function(tmp_path, name):
    def code(scale, steps):
        (tmp_path / "train.py").write_text(NESTED[name].format(scale, steps))
        return _used_in_script(tmp_path / "train.py", SimpleNamespace(__qualname__=name))

    assert code(1, 4) == code(1, 8) != code(2, 4)


class Penalised(agl.LitAgent):
    def __init__(self, penalty):
        self.penalty, self.played = penalty, 0

    def rollout(self, task, resources, rollout):
        return -self.penalty


class Callable:
    def __call__(self, task, llm):
        return 0


def penalised(penalty, task, llm):
    return -penalty


def enclosing(penalty):
    return agl.rollout(lambda task, llm: -penalty)


@pytest.mark.parametrize("make", [Penalised, enclosing, lambda penalty: agl.rollout(partial(penalised, penalty))])
def test_what_an_agent_is_built_from_counts_and_its_state_does_not(make):
    used = make(1)
    used.played = 7
    assert source_of(used) == source_of(make(1)) != source_of(make(2))


def test_an_agent_may_use_a_variable_that_is_assigned_later():
    def before_assignment(penalty):
        agent = agl.rollout(lambda task, llm: len(later) - penalty)
        source = source_of(agent)
        later = []
        assert source_of(agent) == source
        return source

    assert before_assignment(1) != before_assignment(2)


def test_a_callable_object_has_a_source_too():
    assert source_of(agl.rollout(Callable())).name == "Callable"


@pytest.mark.slow
async def test_another_project_is_refused_and_changes_nothing(fit, project, tmp_path):
    model = f"model.name={write_tiny_model(tmp_path / 'base')}"
    await fit(project(0), model)
    before = contents(tmp_path / "run")

    async def is_refused(why, agent, **tasks):
        with pytest.raises(agl.InputError, match=rf"(?s)holds another run: {why}.*a new run\.dir.*model\.name="):
            await fit(agent, model, "train.steps=2", **tasks)
        assert contents(tmp_path / "run") == before

    await is_refused("its agent was solve, and is now letters", agents.letters)
    await is_refused("its agent was in .*mine", project(1, "other"))
    await is_refused("it trained on 2 tasks", project(0), tasks=["a", "c"])
    weights = load_file(file := tmp_path / "base/model.safetensors")
    save_file(weights | {"model.norm.weight": 2 * weights["model.norm.weight"]}, tmp_path / "new", {"format": "pt"})
    kept = file.rename(tmp_path / "old")
    (tmp_path / "new").rename(file)
    await is_refused("it began with other weights", project(0))
    kept.rename(file)
    assert len(await fit(project(0, "moved"), model, "train.steps=2", tasks=["b", "a"])) == 2


@pytest.mark.slow
@pytest.mark.parametrize("save_every", [0, 1, 2])
async def test_after_an_edit_the_run_goes_on_and_replays_no_old_reward(fit, project, monkeypatch, tmp_path, save_every):
    settings = ["train.steps=4", f"train.save_every={save_every}", "train.val_every=0"]
    await cut_off_at(4, fit, monkeypatch, *settings, val=["v"], agent=project(0))
    steps = await fit(project(10), *settings, val=["v"])
    saved = {0: 0, 1: 3, 2: 2}[save_every]
    assert [step["train/reward"] >= 10 for step in steps[1:]] == [number > saved for number in range(1, 5)]
    assert (steps[0]["val/reward"] >= 10) == (not saved)
    changes = RunFolder(tmp_path / "run").read_history().changes
    assert [(each.step, str(each)) for each in changes] == [(saved + 1, "the agent's code changed")] * bool(saved)


@pytest.mark.slow
async def test_each_change_is_recorded_and_the_card_names_the_settings_that_were_used(fit, tmp_path):
    await fit(agents.letters, "train.lr=0.001")
    await fit(agents.letters, "train.steps=2", "train.lr=0.002", "command.env={KEY: secret}")
    history = (tmp_path / "run/history.json").read_text()
    assert {"step": 2, "key": "train.lr", "before": 0.001, "after": 0.002} in json.loads(history)["changes"]
    assert "secret" not in history
    for step, rate in ((1, 0.001), (2, 0.002)):
        export_run(tmp_path / "run", tmp_path / str(step), None, step=step)
        card = (tmp_path / f"{step}/README.md").read_text()
        assert f"| `train.lr` | {rate} |" in card
        assert ("From step 2 on: train.lr changed from 0.001 to 0.002." in card) == (step == 2)


@pytest.mark.slow
async def test_a_finished_run_says_that_it_has_nothing_to_do_and_changes_nothing(fit, tmp_path, capsys):
    await fit(agents.letters, val=["v"])
    before, _ = contents(run := tmp_path / "run"), capsys.readouterr()
    config = load_config(run / "config.yaml", [f"run.dir={run}", "train.lr=0.5", "rollout.workers=0"])
    agl.GRPO(config).run(["a", "b"], ["v"])
    shown = capsys.readouterr().out
    assert "Nothing to do" in shown and "train.lr changed from 0.001 to 0.5" in shown and "Done" not in shown
    assert contents(run) == before


@pytest.mark.slow
@pytest.mark.parametrize("save_every", [0, 1])
async def test_the_best_checkpoint_is_kept_named_copied_and_exported(fit, tmp_path, capsys, save_every):
    scores = [0.1, 0.9, 0.3, 0.2, 0.0, 0.0]

    def agent(task, llm, rollout):
        reward = agents.letters(task, llm)
        return scores.pop(0) if rollout.mode == "val" else reward

    settings = ["train.val_every=1", f"train.save_every={save_every}", "train.keep_checkpoints=1"]
    settings.append(f"run.checkpoint_url={tmp_path / 'copy'}")
    await fit(agent, "train.steps=4", *settings, val=["v"])
    run = RunFolder(tmp_path / "run")
    assert list(run.checkpoints.by_step()) == [1, 4]
    run.steps = run.logged_steps()
    RunConsole(4).say_where_the_model_is(run)
    assert "best checkpoint is of step 1: 0.900" in (shown := capsys.readouterr().out) and "--step best" in shown
    best = (run.checkpoints.by_step()[1] / "model/model.safetensors").read_bytes()

    shutil.rmtree(run.path)
    await fit(agent, "train.steps=5", *settings, val=["v"])
    export_run(run.path, tmp_path / "best", None, step="best")
    assert (tmp_path / "best/model.safetensors").read_bytes() == best


@pytest.mark.slow
async def test_exported_chats_leave_out_validation(fit, tmp_path):
    await fit(agents.letters, val=["v"])
    export_run(tmp_path / "run", None, None, chats=tmp_path / "chats.jsonl")
    assert [chat["mode"] for chat in read_lines(tmp_path / "chats.jsonl")] == ["train"] * 8


@pytest.mark.slow
async def test_negative_rewards_after_an_edit_rewrite_no_earlier_score(fit, tmp_path):
    def earning(reward):
        def agent(task, llm):
            agents.ask(llm, task)
            return {"a": reward}[task]

        return agl.rollout(agent)

    await fit(earning(1), val=["a", "b"])
    steps = await fit(earning(-1), "train.steps=2", val=["a", "b"])
    scores = RunFolder.existing(tmp_path / "run").read_history().scores_of(steps, "val")
    assert [each.figure for each in scores.values()] == ["0.500", "0.500", "at most -1.000"]


async def test_eval_takes_its_failure_floor_only_from_steps_since_an_edit(fit, project, tmp_path):
    before = await fit(resolve_agent(project(-5)), val=["a"])
    await fit(resolve_agent(project(0)), "train.steps=2", val=["a"])
    assert before[-1]["val/reward_min"] < 0
    (tasks := tmp_path / "tasks.json").write_text('["a"]')
    agent = ["agent=tests.support.agents:letters"]
    report = await asyncio.to_thread(evaluate, tmp_path / "run", agent, Evaluation(tasks=str(tasks)))
    assert report["failure_reward"] == 0


def test_a_variant_takes_effect_over_a_runs_own_config():
    written = load_config({"model": {"name": "any"}, "algorithm": {"clip_low": 0.1}}).model_dump()
    algorithm = load_config(written, ["algorithm.variant=dapo"]).algorithm
    assert (algorithm.clip_high, algorithm.aggregation, algorithm.clip_low) == (0.28, "token_mean", 0.1)
    assert load_config(written, ["algorithm.name=gigpo"]).algorithm.gamma == 0.95
    written["algorithm"]["variant"] = "dapo"
    with pytest.raises(agl.InputError, match="dapo would have no effect"):
        load_config(written)


def test_a_class_refuses_a_config_that_names_another_algorithm():
    with pytest.raises(agl.InputError, match="the config says ppo, but the class is GRPO"):
        agl.GRPO({"model": {"name": "any"}, "algorithm": {"name": "ppo"}})
    ppo = agl.PPO({"model": {"name": "any"}, "algorithm": {"name": "grpo"}})
    assert ppo.config.algorithm.name == "ppo" and "in place of the config's grpo" in ppo.notes[0]


def test_the_tasks_of_a_config_that_is_given_to_fit_are_used(tmp_path):
    (tmp_path / "val.jsonl").write_text("")
    config = {"model": {"name": "never fetched"}, "data": {"val": str(tmp_path / "val.jsonl")}}
    with pytest.raises(agl.InputError, match=r"data\.val: .*no tasks"):
        agl.Trainer(algorithm=agl.GRPO(config)).fit(agents.letters, ["a"])
