"""How weights reach the replicas in real runs."""

import importlib.util
import os
import random
import shutil

import pytest
import torch

from tests.support.audit import audit
from tests.support.chaos import Ordeal
from tests.support.nodes import Cluster
from tests.support.runs import AGL, agl, read_lines, started, succeeds, write_project

VLLM = [pytest.mark.vllm, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")]
SPY = """
import os, pathlib, agl_ray as agl
from tests.support.agents import ask, share_of_letters

@agl.rollout
def agent(task, llm):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    here = pathlib.Path(__file__).parent
    with (here / "seen").open("a") as seen:
        seen.writelines(f"{file.name}\\n" for file in (here / "run/live").rglob("*.safetensors"))
    reply = ask(llm, "hello")
    return 0.0 if task == "flat" else share_of_letters(reply)
"""


def received(run):
    lines = (run / "logs/sampler-0.log").read_text().splitlines()
    return [int(line.split()[2]) for line in lines if line.startswith("Received version")]


@pytest.mark.full
@pytest.mark.parametrize(
    ("setting", "broadcasts", "files"),
    [
        ("learner.ranks=2", [1, 3], set()),
        ("model.lora_rank=4", [], {"adapter_model.safetensors"}),
        ("sampler.weight_transfer=files", [], {"model.safetensors"}),
    ],
)
def test_only_an_update_travels_and_agents_see_no_gpu(tiny, tmp_path, setting, broadcasts, files):
    (tmp_path / "spy.py").write_text(SPY)
    config = write_project(tmp_path, tiny(), tasks=["varied", "flat", "varied", "flat"])
    steps = ["train.steps=4", "train.batch_size=1", "train.shuffle=false", "train.lr=1e-2", "algorithm.group_size=8"]
    succeeds(agl("train", config, "agent=spy:agent", *steps, setting))
    metrics = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    assert [(step["train/updated"], step["rollouts/failed"]) for step in metrics] == [(1, 0), (0, 0)] * 2
    assert max(step["policy/logprob_gap"] for step in metrics) < 1e-3
    assert received(tmp_path / "run") == broadcasts and set((tmp_path / "seen").read_text().split()) == files


@pytest.mark.full
def test_a_replica_catches_up_while_it_samples_ahead(tiny, tmp_path):
    with Ordeal(tmp_path, tiny(), 24, ["train.max_staleness=2", "learner.ranks=2"]) as ordeal:
        ordeal.wait(lambda: ordeal.steps() > 3)
        assert ordeal.recover(ordeal.kill("sampler", random.Random(0)))
        ordeal.finish()


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="namespaces need root and iproute2")
@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPUs exist only in Ray's book-keeping")
@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=VLLM)])
def test_a_split_replica_shares_the_gpus_of_two_ranks(tiny, tmp_path, engine):
    tasks, log = list(range(6)), tmp_path / "log"
    command = [*AGL, "train", write_project(tmp_path, tiny(), tasks=tasks), "train.steps=3", "train.batch_size=2"]
    command += ["train.lr=1e-4", "learner.ranks=2", "sampler.tensor_parallel=2", f"sampler.engine={engine}"]
    with (
        Cluster(tmp_path, "--num-gpus=2") as cluster,
        started(cluster.head.inside(*command), log, cluster.env) as driver,
    ):
        assert driver.wait(900) == 0, log.read_text()
    assert "on shared GPUs" in log.read_text() and received(tmp_path / "run") == [1, 2, 3]
    assert any(f"GPUs [{gpus}]" in (tmp_path / "run/logs/sampler-0.log").read_text() for gpus in ("0,1", "1,0"))
    audit(tmp_path / "run", tasks)
