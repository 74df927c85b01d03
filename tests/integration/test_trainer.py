"""The runner and the Trainer with algorithms of the user's, without Ray."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

import agl_ray as agl
from agl_ray.store import lifecycle
from tests.support import runs

pytestmark = pytest.mark.anyio
PROMPT = {"prompt": agl.PromptTemplate(template="{task}", engine="f-string")}
RETRY = agl.RolloutConfig(max_attempts=2, retry_condition=["unresponsive"])


class Collects(agl.Algorithm):
    def __init__(self):
        self.rewards = []

    async def run(self, train_dataset=None, val_dataset=None):
        store = self.get_store()
        await store.add_resources(PROMPT)
        ids = [(await store.enqueue_rollout(task, config=RETRY)).rollout_id for task in train_dataset]
        await store.wait_for_rollouts(rollout_ids=ids, timeout=60)
        self.rewards = [agl.find_final_reward(await store.query_spans(each, "latest")) for each in ids]


def test_runners_are_processes_and_one_that_dies_is_replaced():
    lock, before = threading.Lock(), set(psutil.Process().children())

    def agent(task, prompt_template, rollout):
        with lock:  # which could not be pickled
            if task == "die" and rollout.attempt.sequence_id == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid()

    trainer = agl.Trainer(algorithm=Collects, n_runners=2, port=0)
    trainer.fit(agent, ["die", "live"])
    assert len(trainer.algorithm.rewards) == 2 and not {None, os.getpid()} & set(trainer.algorithm.rewards)
    assert set(psutil.Process().children()) <= before


async def test_fit_works_inside_a_running_event_loop_and_a_sync_algorithm_may_start_its_own():
    class Sync(Collects):
        def run(self, train_dataset=None, val_dataset=None):
            asyncio.run(super().run(train_dataset))

    inside, outside = agl.Trainer(algorithm=Collects(), port=0), agl.Trainer(algorithm=Sync(), strategy="shm")
    inside.fit(lambda task, prompt_template: task, [1, 2])
    await asyncio.to_thread(outside.fit, lambda task, prompt_template: task, [3])
    assert inside.algorithm.rewards + outside.algorithm.rewards == [1, 2, 3]


def test_errors_of_the_algorithm_and_of_a_runners_start_reach_the_caller():
    class Broken(agl.OtelTracer):
        def init(self):
            raise OSError("no tracer today")

    with pytest.raises(ZeroDivisionError):
        agl.Trainer(algorithm=agl.algo(lambda store: 1 / 0), port=0).fit(lambda task, llm: 0)
    with pytest.raises(agl.RunError, match="no tracer today"):
        agl.Trainer(algorithm=Collects(), tracer=Broken, port=0).fit(lambda task, llm: 0, [1])
    with pytest.raises(agl.InputError, match="not a string"):
        agl.Trainer().dev(lambda task, llm: 0, "tasks.jsonl")
    with pytest.raises(TypeError, match="FastAlgorithm"):
        agl.Trainer(algorithm=Collects()).dev(lambda task, llm: 0)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(agl.InputError, match="is in use"):
        agl.Trainer(algorithm=Collects(), port=taken.getsockname()[1]).fit(lambda task, llm: 0, [1])


def test_components_may_be_named_in_every_way():
    trainer = agl.Trainer(
        tracer="agentlightning.tracer.OtelTracer",
        adapter={"agent_match": "writer"},
        store=lambda: agl.InMemoryLightningStore(),
        strategy={"type": "shm", "n_runners": 3},
        llm_proxy={"port": 1234},
        max_tasks=7,
        hooks=agl.Hook(),
    )
    assert (type(trainer.tracer), trainer.runner.tracer, trainer.runner.max_rollouts) == (
        agl.OtelTracer,
        trainer.tracer,
        7,
    )
    assert (trainer.adapter.agent_match, trainer.n_runners, trainer.llm_proxy.get_store()) == (
        "writer",
        3,
        trainer.store,
    )
    for bad in ({"tracer": 3}, {"store": agl.OtelTracer}, {"algorithm": {"lr": 1}}):
        with pytest.raises(TypeError, match=next(iter(bad))):
            agl.Trainer(**bad)


def test_dev_runs_every_task_and_the_agent_sees_its_trainer_and_runner():
    class Looks(agl.LitAgent):
        def rollout(self, task, resources, rollout):
            return float(self.tracer is self.runner.tracer is self.trainer.tracer)

    trainer = agl.Trainer(initial_resources=PROMPT, port=0)
    trainer.dev(Looks(), range(9), val_dataset=["v"])
    rollouts = asyncio.run(trainer.store.query_rollouts())
    assert [agl.find_final_reward(asyncio.run(trainer.store.query_spans(each.rollout_id))) for each in rollouts] == [
        1
    ] * 10
    with pytest.raises(ValueError, match="no runner"):
        _ = Looks().runner


async def test_a_cancel_interrupts_the_agent_and_a_late_success_changes_nothing(store):
    began, ended = asyncio.Event(), []

    async def agent(task, prompt_template):
        began.set()  # an event of the caller's loop
        try:
            await asyncio.sleep(600)
        finally:
            ended.append(task)

    await store.add_resources(PROMPT)
    rollout = await store.enqueue_rollout("task")
    runner = agl.LitAgentRunner(agl.OtelTracer(), max_rollouts=1, heartbeat_interval=0.05)
    with runner.run_context(agent=agl.rollout(agent), store=store, worker_id=5):
        working = asyncio.create_task(runner.iter())
        await began.wait()
        await store.update_rollout(rollout.rollout_id, status="cancelled")
        await asyncio.wait_for(working, 30)
    await store.update_attempt(rollout.rollout_id, "latest", status="succeeded")
    assert (ended, (await store.get_rollout_by_id(rollout.rollout_id)).status) == (["task"], "cancelled")
    assert (await store.get_worker_by_id("Worker-5")).heartbeat_stats["pid"] == os.getpid()


async def test_the_last_hook_sees_the_returned_reward_and_missing_resources_fail_the_attempt(store):
    seen = []

    class Last(agl.Hook):
        async def on_rollout_end(self, *, agent, runner, rollout, spans):
            seen.append(agl.find_final_reward(spans))

    lacking = await store.enqueue_rollout("task")
    runner = agl.LitAgentRunner(agl.OtelTracer(), max_rollouts=1)
    with runner.run_context(agent=agl.rollout(lambda task, prompt_template: 4), store=store, hooks=[Last()]):
        await runner.iter()
        await runner.step("task", resources=PROMPT)
    assert (seen, (await store.get_rollout_by_id(lacking.rollout_id)).status) == ([None, 4], "failed")


async def test_a_dead_runners_lease_runs_out_even_without_limits(store, monkeypatch):
    monkeypatch.setattr(lifecycle, "LEASE_S", 0.1)
    leased, by_hand = [await store.enqueue_rollout(n) for n in range(2)]
    await store.dequeue_many_rollouts(leased=True)
    await store.dequeue_rollout()
    (ended,) = await store.wait_for_rollouts(rollout_ids=[leased.rollout_id], timeout=30)
    assert (ended.attempt.status, (await store.get_rollout_by_id(by_hand.rollout_id)).status) == (
        "unresponsive",
        "preparing",
    )


@pytest.mark.slow
def test_three_terminals_in_the_worst_order_and_runners_end_with_their_parent(tmp_path):
    url = f"http://127.0.0.1:{(port := runs.free_port())}"
    (tmp_path / "mine.py").write_text("def agent(task, prompt_template):\n    return 2 * task\n")
    trainer = agl.Trainer(algorithm=Collects(), store=agl.LightningStoreClient(url))
    algorithm = threading.Thread(target=trainer.fit, args=(None, [1, 2, 3]))
    with runs.started(
        [*runs.AGL, "runner", f"{tmp_path}/mine.py:agent", "--store", url, "-n", 2], tmp_path / "runner"
    ) as runner:
        algorithm.start()
        runs.wait_until(lambda: "Waiting for the store" in (tmp_path / "runner").read_text(), 60)
        with runs.started([*runs.AGL, "store", "--port", port, "--db", tmp_path / "db"], tmp_path / "store") as store:
            algorithm.join()
            assert not any(
                "/ray/" in each.path or "/torch/" in each.path for p in (store, runner) for each in p.memory_maps()
            )
            children = runner.children()
            runner.kill()
            runs.wait_until(lambda: not any(map(runs.is_running, children)), 30)
    assert (trainer.algorithm.rewards, len(children)) == ([2, 4, 6], 2)


def test_the_reward_decorator_and_module_share_a_name():
    code = "import agl_ray as agl; from agl_ray.reward import emit_reward; print(agl.reward(len).__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "len\n"


def test_logging_goes_to_a_file_once(tmp_path):
    code = "import logging, agl_ray as agl\n"
    code += "for _ in range(2): agl.setup_logging('debug', files='a/log', apply_to=['mine'])\n"
    code += "logging.getLogger('mine').debug('one'); logging.getLogger('agl_ray.runner').info('two')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    assert [line.split()[-1] for line in (tmp_path / "a/log").read_text().splitlines()] == ["one", "two"]
