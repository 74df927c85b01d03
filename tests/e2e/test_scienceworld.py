"""The real ScienceWorld: its JVMs, its task files, and the configs and launchers that use it."""

import os
import subprocess
import sys

import psutil
import pytest

import agl_ray as agl
from agl_ray.config.tasks import load_tasks
from agl_ray.contrib import EnvAgent, ScienceWorld
from tests.support.configs import load_config
from tests.support.runs import ROOT, is_running, read_lines, succeeds, wait_until

pytestmark = pytest.mark.anyio
TASK = {"sub_task_name": "power-component", "variation_idx": 0}
RECIPE = ROOT / "recipes/scienceworld"


def test_task_and_trial_come_from_the_environment_or_the_command_line(monkeypatch):
    monkeypatch.setenv("TRIAL", "3")
    config = load_config(ROOT / "configs/scienceworld_empo2.yaml", ["variables.task=7"])
    assert (config.run.dir, config.run.seed) == ("runs/scienceworld-empo2-7-3", 3)
    assert config.data.train.endswith("data/scienceworld/7/train.parquet")


def test_missing_java_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(agl.InputError, match="needs Java"):
        ScienceWorld()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [({"sub_task_name": "power-componnet"}, "It has power-component"), ({"variation_idx": 20}, "0 to 19, and no 20")],
)
def test_an_unknown_task_is_named_before_training(change, named):
    trainer = agl.Trainer(algorithm=agl.GRPO({"model": {"name": "never fetched"}}))
    with pytest.raises(agl.InputError, match=f"data.train: task 2 .*{named}"):
        trainer.fit(EnvAgent({"env_name": "scienceworld"}), [TASK, TASK | change])


@pytest.mark.slow
def test_numbers_may_be_as_a_csv_or_a_column_with_gaps_gives_them():
    agent, world = EnvAgent({"env_name": "scienceworld"}), ScienceWorld()
    written = [TASK | {"variation_idx": number, "max_steps": number} for number in (3, "3", 3.0)]
    first, *others = map(world.reset, written)
    assert others == [first, first] and first != world.reset(TASK)
    assert [agent._max_steps(task) for task in written] == [3, 3, 3]
    world.close()


@pytest.mark.full
def test_a_path_scores_as_in_the_packages_own_wrapper_and_replays_exactly():
    from scienceworld import ScienceWorldEnv

    reused, theirs = ScienceWorld(), ScienceWorldEnv()
    assert (len(reused.task_names), reused.task_names[25]) == (30, "power-component")
    path = reused.gold_path(TASK)
    theirs.load("power-component", 0, "easy")
    theirs.reset()
    expected = [theirs.step(action)[3]["score"] for action in path]
    theirs.close()
    episodes = []
    for world in [*[reused] * 7, ScienceWorld(), ScienceWorld(), ScienceWorld()]:
        world.reset({"sub_task_name": "boil", "variation_idx": 1})
        episodes.append([world.reset(TASK), *map(world.step, path)])
    assert all(episode == episodes[0] for episode in episodes)
    _, *steps = episodes[0]
    scores = [step[4]["score"] for step in steps]
    assert (scores[:6], scores[-1]) == (expected[:6], expected[-1])  # in between, theirs varies from run to run
    assert (sum(step[1] for step in steps), steps[-1][2], steps[-1][4]["success"]) == (100, True, True)


@pytest.mark.slow
def test_no_jvm_outlives_a_process_that_is_killed():
    code = "from agl_ray.contrib import ScienceWorld as W; w = [W(), W()]; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        jvms = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(jvms) == 2 and wait_until(lambda: not any(map(is_running, jvms)), 20)


@pytest.mark.full
@pytest.mark.parametrize("fault", ["kill", "suspend"])
async def test_a_lost_or_frozen_jvm_costs_one_attempt_and_is_ended(fit, tiny, fault):
    jvms = []

    class Unlucky(ScienceWorld):
        def reset(self, options):
            first = super().reset(options)
            if not jvms:
                jvms.append(psutil.Process(self.process.pid))
                getattr(jvms[0], fault)()
            return first

    agent = EnvAgent({"max_steps": 1, "step_timeout_s": 15}, Unlucky)
    (step,) = await fit(
        agent, f"model.name={tiny('long')}", "rollout.concurrency=1", "algorithm.group_size=2", tasks=[TASK]
    )
    assert (step["rollouts/succeeded"], step["rollouts/retried"]) == (2, 1)
    assert not is_running(jvms[0])


def run(script, *arguments, cwd):
    return subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)


@pytest.mark.full
def test_task_files_and_gold_conversations(tmp_path):
    options = ["--gold", 2, "--config", ROOT / "configs/scienceworld_cpu.yaml"]
    succeeds(run(RECIPE / "make_tasks.py", 25, *options, cwd=tmp_path))
    train, test = (load_tasks("", str(tmp_path / f"data/scienceworld/25/{name}.parquet")) for name in ("train", "test"))
    assert (len(train), len(test), train[0]) == (320, 20, TASK | {"max_steps": 30})
    first, _ = read_lines(tmp_path / "data/scienceworld/25/gold.jsonl")
    assert {"role": "assistant", "content": "focus on red light bulb"} in first["messages"]
    refused = run(RECIPE / "make_tasks.py", 30, cwd=tmp_path)
    assert (refused.returncode, "29 use-thermometer" in refused.stderr) == (2, True)


LAUNCHER = """
import sys
from datasets import Dataset
from omegaconf import OmegaConf
from agl_ray import Trainer
from agl_ray.algorithm.verl import VERL
from agl_ray.contrib import EMPO2Agent, EnvAgentLightningTrainer, EnvAgentModeDaemon, reset_memory

environment = OmegaConf.create({
    "env_name": "scienceworld", "seed": 0, "format_penalty": 0.0, "binary_reward": False, "save_rollout": False,
    "log_env_obs": False, "reawrd_scale": 1.0, "use_success_rate": False, "use_action_correction": True,
    "record_original_action": True, "captioner": {"type": "naive", "prompt_type": "chat", "max_history": -1},
})
config = OmegaConf.create({
    "agentlightning": {"port": 9999},
    "algorithm": {"adv_estimator": "grpo", "use_final_reward_as_step_reward": False, "use_intrinsic_reward": True},
    "data": {"train_batch_size": 1, "max_prompt_length": 4500, "max_response_length": 4, "max_train_length": 4500},
    "actor_rollout_ref": {"model": {"path": sys.argv[1]}, "rollout": {"n": 2}, "actor": {"entropy_coeff": 0.01}},
    "trainer": {"default_local_dir": "run", "total_training_steps": 3, "critic_warmup": 0},
    "tips": {"use_tips": True, "use_low_prob_masking": False},
    "run": {"seed": int(sys.argv[2])},
})
reset_memory(5)
tasks = Dataset.from_list([{"sub_task_name": "power-component", "variation_idx": 0, "max_steps": 2}])
algorithm = VERL(config=config, trainer_cls=EnvAgentLightningTrainer, daemon_cls=EnvAgentModeDaemon)
Trainer(algorithm=algorithm, n_workers=1).fit(EMPO2Agent(environment), tasks, val_dataset=tasks)
"""


@pytest.mark.full
def test_a_launcher_for_agent_lightning_runs_empo2_and_survives_the_death_of_its_memory(tiny, tmp_path):
    from agl_ray.algorithm.empo2 import mode_of
    from agl_ray.algorithm.empo2.tips import TipsConfig
    from agl_ray.runs.view import FolderView

    seed = next(seed for seed in range(99) if mode_of(3, seed, TipsConfig()) == "off-policy")
    (tmp_path / "launch.py").write_text(LAUNCHER)
    metrics = tmp_path / "run/metrics.jsonl"
    with subprocess.Popen([sys.executable, "launch.py", tiny("long"), str(seed)], cwd=tmp_path) as driver:
        wait_until(lambda: driver.poll() is not None or (metrics.exists() and len(read_lines(metrics)) > 1))
        jvms = [each for each in psutil.Process(driver.pid).children(recursive=True) if each.name() == "java"]
        os.kill(
            next(
                each["pid"] for each in FolderView(tmp_path / "run").status()["processes"] if each["role"] == "memory"
            ),
            9,
        )
        assert driver.wait(300) == 0
    _, first, _, last = read_lines(metrics)
    assert last["tips/stored"] > first["tips/stored"] > 0
    assert (last["tips/off_policy"], last["train/updated"], last["policy/masked_fraction"]) == (1, 1, 0)
    assert jvms and not any(map(is_running, jvms))
