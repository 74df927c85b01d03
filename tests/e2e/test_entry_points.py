"""Whole runs through outside stores and runners, Tinker, VERL and SFT. The `full` ones teach the real model hello."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import yaml

from tests.e2e.test_runs import assert_trained_on_fresh_weights
from tests.support.runs import AGL, ROOT, agl, free_port, ray_head, read_lines, started, succeeds, write_project
from tests.support.tinker_server import tinker_server

pytestmark = pytest.mark.slow
HELLO = """
from recipes.hello.agent import hello
TRAIN, VAL = [str(n) for n in range(96)], [str(n) for n in range(1000, 1024)]
"""


def run_script(folder, code, env=None):
    (folder / "script.py").write_text(f"import asyncio, threading\nimport agl_ray as agl\n{code}")
    env = (env or os.environ) | {"PYTHONPATH": str(ROOT)}
    return succeeds(
        subprocess.run([sys.executable, "script.py"], cwd=folder, env=env, capture_output=True, text=True, timeout=1600)
    )


@contextmanager
def store_and_runners(folder, agent):
    url = f"http://127.0.0.1:{(port := free_port())}"
    with (
        started([*AGL, "runner", agent, "--store", url, "-n", 2], folder / "runner.log"),
        started([*AGL, "store", "--port", port, "--db", folder / "outside.db"], folder / "store.log"),
    ):
        yield url


def tinker_config(model, builder, **more):
    return f"""
from agl_ray.algorithm.tinker import AGLDatasetBuilder, Config, Tinker, main
config = Config(dataset_builder=AGLDatasetBuilder({builder}), model_name={str(model)!r}, renderer_name="any",
                log_path="run", **{more!r})
"""


def val_reward(run):
    summary = json.loads((run / "summary.json").read_text())
    print(summary)
    assert summary["val_reward_first"] < 0.5
    return summary["val_reward_last"]


def test_a_verl_file_trains_lora_in_three_terminals(tmp_path, tiny):
    write_project(tmp_path, tiny(), tasks=[{"text": n} for n in range(4)])
    tree = {
        "algorithm": {"adv_estimator": "grpo"},
        "data": {
            "train_files": "train.jsonl",
            "val_files": "val.jsonl",
            "train_batch_size": 4,
            "max_response_length": 6,
            "max_prompt_length": 4096,
        },
        "actor_rollout_ref": {
            "model": {"path": str(tiny()), "lora_rank": 4},
            "rollout": {"n": 4},
            "actor": {"optim": {"lr": 1e-2}, "ppo_mini_batch_size": 4},
        },
        "trainer": {"total_epochs": 2, "default_local_dir": str(run := tmp_path / "run"), "logger": ["console"]},
    }
    (tmp_path / "verl.yaml").write_text(yaml.safe_dump(tree))
    with store_and_runners(tmp_path, "tests.support.agents:letters") as url:
        output = succeeds(agl("train", tmp_path / "verl.yaml", f"store.url={url}", "model.precision=fp32"))
        succeeds(agl("export", run, "--rollouts", tmp_path / "rollouts"))
    assert output.count("trainer.logger") == 1
    assert_trained_on_fresh_weights(run, 2)
    assert not (run / "store.db").exists()
    trained = [each for each in read_lines(tmp_path / "rollouts") if each["step"]]
    assert (len(trained), len({each["task"]["data_id"] for each in trained})) == (32, 4)


@pytest.mark.full
def test_an_unguarded_script_beside_unpicklable_globals_joins_a_running_ray(tmp_path, tiny):
    options = {"learning_rate": 1e-2, "max_tokens": 6, "lora_rank": 4, "llm_proxy_port": free_port()}
    code = f"""
import ray
from tests.support.agents import letters
from tests.integration.test_trainer import Collects
LOCK = threading.Lock()

@agl.rollout
def on_ray(task, prompt_template):
    with LOCK:
        return ray.get_runtime_context().get_actor_id() is not None

class Team(agl.LitAgent):
    def rollout(self, task, resources, rollout):
        with LOCK:
            pass
        for name in ("helper", "writer"):
            with agl.operation(**{{"agent.name": name}}):
                reward = letters(task, resources["main_llm"])
        return reward

{tinker_config(tiny(), "batch_size=2, n_epochs=2", **options)}
(trainer := agl.Trainer(algorithm=Collects(), port=0)).fit(on_ray, [1])
assert trainer.algorithm.rewards == [1]
ray.init()
trainer = agl.Trainer(algorithm=Tinker(config), n_workers=1, adapter={{"agent_match": "writer"}})
trainer.fit(Team(), ["a", "b"], val_dataset=["v"])
assert ray.is_initialized() and len(asyncio.run(trainer.store.query_rollouts(status_in=["succeeded"]))) == 18
"""
    with ray_head("--num-cpus=2") as (env, _):
        assert "trains on the local Ray learner" in run_script(tmp_path, code, env)
    for step in read_lines(tmp_path / "run/metrics.jsonl")[1:]:
        assert (step["train/updated"], step["calls/total"], step["calls/excluded"]) == (1, 8, 8)


def test_the_tinker_sdk_trains_under_a_trainer_and_resumes_against_an_outside_store(tmp_path, tiny):
    with tinker_server(tiny()) as service:
        options = {
            "learning_rate": 1e-2,
            "max_tokens": 6,
            "lora_rank": 4,
            "base_url": service.url,
            "llm_proxy_port": free_port(),
        }
        tasks = "batch_size=2, train_dataset=['a', 'b'], val_dataset=['v']"
        code = "import sys\nfrom tests.support.agents import letters\n" + tinker_config(tiny(), tasks, **options)
        output = run_script(
            tmp_path, code + "agl.Trainer(algorithm=Tinker(config)).fit(letters)\nassert 'ray' not in sys.modules"
        )
        assert "The weights are at tinker://" in output
        with store_and_runners(tmp_path, "tests.support.agents:letters") as url:
            run_script(
                tmp_path,
                tinker_config(tiny(), tasks + ", n_epochs=3", store_address=url, **options)
                + "asyncio.run(main(config))",
            )
    assert_trained_on_fresh_weights(tmp_path / "run", 3)


@pytest.mark.full
def test_given_conversations_train_without_an_agent(tmp_path, tiny):
    chat = {"messages": [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "there"}]}
    config = write_project(tmp_path, tiny(), tasks=[chat])
    succeeds(agl("train", config, "agent=null", "data.val=null", "algorithm.name=sft", "train.steps=3"))
    first, _, last = (step["train/loss"] for step in read_lines(tmp_path / "run/metrics.jsonl"))
    assert last < first / 2


@pytest.mark.full
def test_hello_learns_under_tinker(tmp_path, smol):
    config = tinker_config(smol, "batch_size=16", learning_rate=5e-4, max_tokens=32)
    proxy = f"agl.LLMProxy(port={free_port()}, num_retries=3, launch_mode='thread')"
    trainer = f"agl.Trainer(algorithm=Tinker(config), llm_proxy={proxy}, n_runners=8)"
    run_script(tmp_path, f"{HELLO}{config}{trainer}.fit(hello, TRAIN, val_dataset=VAL)")
    assert val_reward(tmp_path / "run") >= 0.9


@pytest.mark.full
def test_hello_learns_in_three_terminals(tmp_path, smol):
    with store_and_runners(tmp_path, "recipes/hello/agent.py:hello") as url:
        succeeds(
            agl(
                "train",
                "configs/hello.yaml",
                "agent=null",
                f"store.url={url}",
                f"run.dir={tmp_path}/run",
                "train.steps=6",
                "train.val_every=0",
            )
        )
    assert val_reward(tmp_path / "run") >= 0.9


@pytest.mark.full
def test_hello_learns_under_verl(tmp_path, smol):
    tree = {
        "algorithm": {"adv_estimator": "grpo"},
        "data": {"train_batch_size": 16, "max_response_length": 32},
        "actor_rollout_ref": {
            "model": {"path": str(smol)},
            "rollout": {"n": 4, "val_kwargs": {"temperature": 1.0}},
            "actor": {"optim": {"lr": 1e-4}},
        },
        "trainer": {"total_epochs": 1, "default_local_dir": "run"},
    }
    run_script(
        tmp_path, f"{HELLO}agl.Trainer(algorithm=agl.VERL({tree!r}), n_runners=2).fit(hello, TRAIN, val_dataset=VAL)"
    )
    assert val_reward(tmp_path / "run") >= 0.9
