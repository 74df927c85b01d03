"""The agent side: the decorator, rewards, and many rollouts in one process."""

import asyncio
import contextvars
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import agl_ray as agl
from agl_ray.litagent.source import resolve_agent

pytestmark = pytest.mark.anyio


@pytest.fixture
def run(store):
    async def run(agent, tasks, mode="train", concurrency=32, **config):
        await store.update_resources("run", {"main_llm": agl.ProxyLLM(endpoint="http://127.0.0.1:1/v1", model="m")})
        await store.open_batch("run", 1, mode, tasks, 1, agl.RolloutConfig(**config), 0)
        runner = agl.LitAgentRunner(agl.OtelTracer(), concurrency=concurrency)
        with runner.run_context(agent=resolve_agent(agent), store=store):
            await runner.run_queue()
        return [group.outcomes[0] for group in await store.get_groups("run", 1, mode)]

    return run


def rewards(outcomes):
    return [outcome.error or outcome.reward for outcome in outcomes]


def test_an_agents_process_loads_nothing_heavy():
    code = "import sys, recipes.hello.agent; from agl_ray import *; "
    code += "print(*{'torch', 'transformers', 'ray', 'datasets', 'litellm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_a_decorated_function_is_still_that_function():
    @agl.rollout
    def double(task, llm):
        """Doubles."""
        return 2 * task

    assert (double(4, None), double.__name__, double.__doc__) == (8, "double", "Doubles.")


@pytest.mark.parametrize("function", [lambda task: 0, lambda llm, task: 0, lambda task, llm, tools: 0])
def test_a_signature_that_cannot_be_called_is_refused_at_once(function):
    with pytest.raises(NotImplementedError, match="The first argument must be `task`"):
        agl.rollout(function)


async def test_the_endpoint_names_the_attempt(run):
    def agent(task, rollout, llm):
        return (
            llm.endpoint == f"http://127.0.0.1:1/rollout/{rollout.rollout_id}/attempt/{rollout.attempt.attempt_id}/v1"
        )

    assert rewards(await run(agent, ["task"])) == [1]


async def test_sync_rollouts_run_together_and_share_neither_state_nor_rewards(run):
    barrier = threading.Barrier(24, timeout=30)

    class Remembers(agl.LitAgent):
        def __init__(self):
            self.seen, self.lock = [], threading.Lock()  # a lock cannot be copied

        def rollout(self, task, resources, rollout):
            self.seen.append(task)
            barrier.wait()
            asyncio.run(asyncio.sleep(0))
            agl.emit_reward(sum(self.seen))

    assert rewards(await run(Remembers(), range(24))) == list(range(24))


async def test_async_rollouts_run_together_and_keep_their_own_rewards(run):
    barrier = asyncio.Barrier(24)

    async def agent(task, llm):
        await asyncio.wait_for(barrier.wait(), 30)
        await asyncio.to_thread(agl.emit_reward, {"length": -1, "score": task}, primary_key="score")

    assert rewards(await run(agent, range(24))) == list(range(24))


async def test_no_more_rollouts_run_than_the_concurrency_allows(run):
    running = set()

    async def agent(task, llm):
        running.add(task)
        await asyncio.sleep(0.2)
        count = len(running)
        running.remove(task)
        return count

    assert max(rewards(await run(agent, range(9), concurrency=3))) == 3


@pytest.mark.parametrize(("mode", "reward"), [("train", 1), ("val", 2)])
async def test_the_mode_chooses_the_method(run, mode, reward):
    class Both(agl.LitAgent):
        def rollout(self, task, resources, rollout):
            return 1

        def validation_rollout(self, task, resources, rollout):
            return 2

    assert rewards(await run(Both, ["task"], mode)) == [reward]


async def test_any_kind_of_number_is_a_reward_and_the_returned_one_is_last(run):
    def agent(task, llm):
        agl.emit_reward(99)
        return [0, True, np.float32(0.5), np.bool_(True), np.int64(-3)][task]

    assert rewards(await run(agent, range(5))) == [0, 1, 0.5, 1, -3]


async def test_a_reward_before_a_crash_does_not_count(run):
    def agent(task, llm):
        agl.emit_reward(1)
        raise ValueError("too late")

    (outcome,) = await run(agent, ["task"])
    assert (outcome.reward, outcome.error.splitlines()[-1]) == (None, "ValueError: too late")


@pytest.mark.parametrize(("tasks", "with_context", "works"), [(1, False, True), (2, False, False), (2, True, True)])
async def test_a_thread_of_the_agent_can_reward_only_where_its_rollout_is_certain(run, tasks, with_context, works):
    barrier = threading.Barrier(tasks, timeout=30)

    def agent(task, llm):
        barrier.wait()
        with ThreadPoolExecutor() as pool:
            pool.submit(*[contextvars.copy_context().run] * with_context, agl.emit_reward, task).result()

    results = rewards(await run(agent, range(tasks)))
    assert results == list(range(tasks)) if works else all("copy_context" in result for result in results)


def test_a_reward_outside_a_rollout_is_an_error():
    with pytest.raises(RuntimeError, match="No rollout is running"):
        agl.emit_reward(1)


@pytest.mark.slow
async def test_an_async_agent_that_hangs_is_cancelled_and_retried(run):
    cancelled = []

    async def agent(task, llm, rollout):
        try:
            await asyncio.sleep(3600 if rollout.attempt.sequence_id == 1 else 0)
        except asyncio.CancelledError:
            cancelled.append(task)
            raise
        return 1

    (outcome,) = await run(agent, ["task"], timeout_seconds=0.5, max_attempts=2, retry_condition=["timeout"])
    assert (outcome.reward, outcome.attempts, cancelled) == (1, 2, ["task"])
