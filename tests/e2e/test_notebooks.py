"""Training from a real Jupyter kernel, on a cluster that was there before."""

import re
import subprocess
import sys
from contextlib import contextmanager

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from agl_ray.runs.folder import RunFolder
from tests.support.runs import ROOT, free_port, ray_head, read_lines, succeeds, wait_until

pytestmark = pytest.mark.full

FIRST_CELL = """
import ray, agl_ray as agl
from openai import OpenAI

ray.init(address={address!r})

@agl.rollout
def agent(task, llm):
    with OpenAI(base_url=llm.endpoint, api_key="dummy") as client:
        reply = client.chat.completions.create(model=llm.model, messages=[{{"role": "user", "content": task}}])
    return sum(map(str.isalpha, reply.choices[0].message.content))

def trainer(name, steps):
    return agl.Trainer(algorithm=agl.GRPO({{
        "model": {{"name": {model!r}, "precision": "fp32"}}, "train": {{"steps": steps, "batch_size": 2}},
        "sampler": {{"max_tokens": 6}}, "rollout": {{"workers": 1}}, "run": {{"dir": {folder!r} + "/" + name}},
    }}))
"""
NOTHING_HELD = """
import time, ray
from ray import serve
ray.init(log_to_driver=False)
for _ in range(60):
    actors = [each for each in ray._private.state.actors().values() if each["State"] != "DEAD"]
    held = [each["ActorClassName"] for each in actors if each["ActorClassName"] != "ServeController"]
    if not held and ray.available_resources()["CPU"] == ray.cluster_resources()["CPU"]:
        break
    time.sleep(0.5)
else:
    raise SystemExit(f"{held} {ray.available_resources()}")
assert not serve.status().applications
"""


class Kernel:
    def __init__(self, manager, client):
        self.interrupt, self._client = manager.interrupt_kernel, client

    def send(self, code):
        self._client.execute(code)

    def outcome(self):
        """The name of the cell's exception, or `ok`; and the traceback."""
        while (message := self._client.get_shell_msg(timeout=600))["msg_type"] != "execute_reply":
            pass  # a kernel that was slow to start answers several requests for its details
        reply = message["content"]
        return reply.get("ename", "ok"), re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(reply.get("traceback", ())))

    def run(self, code):
        self.send(code)
        assert (outcome := self.outcome())[0] == "ok", outcome[1]


@contextmanager
def kernel_on_a_cluster(scheme, model, folder):
    """Also yields a check that the cluster is up, and that nothing of a run is left on it."""
    port = free_port()
    with ray_head(f"--ray-client-server-port={port}") as (env, _):
        address = f"ray://127.0.0.1:{port}" if scheme == "ray" else env["RAY_ADDRESS"]
        own = {name: value for name, value in env.items() if name != "RAY_ADDRESS"}
        manager, client = start_new_kernel(env=own, cwd=str(folder))
        try:
            kernel = Kernel(manager, client)
            kernel.run(FIRST_CELL.format(address=address, model=str(model), folder=str(folder)))
            check = [sys.executable, "-c", NOTHING_HELD]
            yield kernel, lambda: succeeds(subprocess.run(check, env=env, capture_output=True, text=True))
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("scheme", ["address", "ray"])
def test_an_interrupted_fit_leaks_nothing_and_a_second_one_resumes(tiny, tmp_path, scheme):
    run = RunFolder(tmp_path / "run")
    with kernel_on_a_cluster(scheme, tiny(), tmp_path) as (kernel, nothing_is_held):
        kernel.send('trainer("run", 10000).fit(agent, ["a", "b"])')
        wait_until(lambda: len(run.logged_steps()) > 2)
        kernel.interrupt()
        assert kernel.outcome()[0] == "KeyboardInterrupt"
        nothing_is_held()
        steps = run.logged_steps()[-1]["step"] + 2
        kernel.run(f'trainer("run", {steps}).fit(agent, ["a", "b"]); assert ray.nodes()[0]["Alive"]')
        nothing_is_held()
    assert [step["step"] for step in read_lines(run.metrics)] == list(range(1, steps + 1))


def test_two_runs_go_on_in_the_background_without_meeting(tiny, tmp_path):
    with kernel_on_a_cluster("ray", tiny(), tmp_path) as (kernel, nothing_is_held):
        kernel.run("""
one, two = [trainer(name, 10000).start(agent, [name + "1", name + "2"]) for name in ("one", "two")]
while len(one.metrics()) < 2 or len(two.metrics()) < 2:
    two.wait(1)
assert isinstance(one.chat("Hello"), str)
one.stop()
done = len(two.metrics())
while len(two.metrics()) < done + 2:
    two.wait(1)
two.stop(save=False)
assert (one.state, two.state) == ("interrupted", "interrupted")
assert set(one.rollouts().task) == {"one1", "one2"} and set(two.rollouts().task) == {"two1", "two2"}
assert list(two.rollouts(last=3).status) == ["succeeded"] * 3  # and none that the stop cut short
assert max(one.metrics()["policy/logprob_gap"].max(), two.metrics()["policy/logprob_gap"].max()) < 1e-3
import pytest
pytest.raises(agl.InputError, one.chat, "Hello").match("Resume it")
one.resume()
del one, two
import gc; gc.collect()
""")
        nothing_is_held()


def test_the_hello_notebook_learns(smol, tmp_path):
    notebook = nbformat.read(ROOT / "recipes/hello/hello.ipynb", as_version=4)
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": tmp_path}}).execute()
    steps = read_lines(tmp_path / "runs/hello-notebook/metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(len(steps)))
    assert steps[-1]["val/reward"] > steps[0]["val/reward"] + 0.4
    assert "image/png" in notebook.cells[-1].outputs[-1].data
