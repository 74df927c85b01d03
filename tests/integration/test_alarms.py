"""Reward code that sets alarms, as math-verify does, works on an agent's thread and hits no other rollout."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import agl_ray as agl
from agl_ray.runner import LitAgentRunner, math_process
from agl_ray.runner.alarms import allow_alarms_in_threads
from agl_ray.runner.pool import ForkedWorker, SpawnedWorker, ThreadWorker, WorkerPool, WorkerSpec
from agl_ray.store import LightningStoreClient
from agl_ray.store.routes import store_app
from agl_ray.traces.rewards import find_final_reward
from agl_ray.utils.http import HttpServer
from tests.support.runs import agl as run_agl, read_lines, succeeds, wait_until, write_project

ENDLESS = "10^{10^{10}}"  # one operation, which holds the GIL
# Each task has its reward. A half means that the time ran out.
REWARDS = {"spin": 0.5, "quick": 1.0, ENDLESS: 0.5, "0.5": 1.0, "2^{-1}": 1.0, "\\frac{1}{3}": 0.0}


class Late(BaseException):
    def __init__(self, seconds, unit):
        super().__init__(f"{seconds} {unit}")


@contextmanager
def limit(seconds):
    def ring(number, frame):
        raise Late(seconds, "s")

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def spin(until=lambda: False):
    while not until():
        pass


def score(task):
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    try:
        if task in ("spin", "quick"):
            with limit(0.1 if task == "spin" else 600):
                spin(lambda: task == "quick")
            return 1.0
        seconds = 1 if task == ENDLESS else 5
        return float(verify(parse("$\\frac{1}{2}$"), parse(f"${task}$"), timeout_seconds=seconds, raise_on_error=True))
    except (Late, TimeoutException):
        return 0.5


class SyncAgent(agl.LitAgent):
    def rollout(self, task, resources, rollout):
        return score(task)


class AsyncAgent(agl.LitAgent):
    async def rollout_async(self, task, resources, rollout):
        await asyncio.sleep(0)
        return score(task)


@agl.rollout
def talks_and_scores(task, llm):
    import openai

    client = openai.OpenAI(base_url=llm.endpoint, api_key="none")
    client.chat.completions.create(model=llm.model, messages=[{"role": "user", "content": "hello"}])
    return score(task)


@pytest.fixture
def threads():
    allow_alarms_in_threads()
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def math_verify():
    import math_verify

    return math_verify


def test_an_alarm_hits_only_the_thread_that_set_it(threads):
    rang, of_process = threading.Event(), signal.getsignal(signal.SIGALRM)

    def run(seconds):
        with limit(seconds):
            spin(rang.is_set)
            return signal.alarm(0)

    patient, hasty = threads.submit(run, 600), threads.submit(run, 0.05)
    error = hasty.exception()
    rang.set()
    assert (type(error), str(error)) == (Late, "0.05 s")
    assert 0 < patient.result() <= 600
    assert signal.getsignal(signal.SIGALRM) is of_process


def test_an_alarm_without_a_handler_spares_the_process_and_other_signals_still_need_the_main_thread(threads):
    def unhandled():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        spin()

    assert isinstance(threads.submit(unhandled).exception(), TimeoutError)
    assert isinstance(threads.submit(signal.signal, signal.SIGUSR1, print).exception(), ValueError)
    assert "cannot repeat" in str(threads.submit(signal.setitimer, signal.ITIMER_REAL, 1, 1).exception())


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="threads have no clocks here")
def test_what_other_threads_compute_does_not_use_up_an_alarm(threads, monkeypatch):
    def left_after_an_hour_of_others_work():
        with limit(600), monkeypatch.context() as patch:
            now, spent = time.monotonic(), time.process_time()
            patch.setattr("agl_ray.runner.alarms.time", clocks := type("Clocks", (), {}))
            clocks.monotonic, clocks.process_time = lambda: now + 3600, lambda: spent + 3600
            clocks.clock_gettime = time.clock_gettime
            return signal.alarm(0)

    assert threads.submit(left_after_an_hour_of_others_work).result() > 0


def test_an_alarm_that_a_pooled_job_leaves_set_does_not_hit_the_next_job():
    allow_alarms_in_threads()
    left_behind = threading.Event()

    def forgets_to_cancel():
        before = set(threading.enumerate())
        signal.signal(signal.SIGALRM, lambda *_: left_behind.wait(60) and 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        return [thread for thread in set(threading.enumerate()) - before if thread.name == "agl-alarm"]

    def outlasts(timers):
        left_behind.set()
        spin(lambda: not any(timer.is_alive() for timer in timers))

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(outlasts, pool.submit(forgets_to_cancel).result()).exception() is None


def test_an_alarm_during_an_await_cancels_its_own_task_only(threads):
    async def waits():
        with limit(0.05):
            await asyncio.Event().wait()

    async def main():
        waiting = asyncio.create_task(waits())
        while not waiting.done():
            with limit(600):  # neither replaces the other task's alarm nor gets it
                await asyncio.sleep(0)
        return waiting.cancelled()

    assert threads.submit(asyncio.run, main()).result()


ANSWERS = [
    *("0.5", "\\frac{2}{4}", "50\\%", "1+1", "2", "1,000", "\\sqrt{8}", "2\\sqrt{2}", "\\pi", "3.14159", "1+2i"),
    *("x^2-1", "(x-1)(x+1)", "x=2", "f(x)=2x", "1<x<2", "x\\ge 2", "(1,2)", "[2,\\infty)", "\\mathbb{R}", "\\emptyset"),
    *("\\{2,1\\}", "1,2", "(2,1)", "(3,2,1)", "(0,1)\\cup(2,3)", "\\pm 2", "\\text{yes}", "5!", "\\binom{5}{2}"),
    *(
        "\\begin{pmatrix}1&2\\\\3&4\\end{pmatrix}",
        "\\int_0^2 x dx",
        "\\sum_{k=1}^{4} k",
        "\\log_2 4",
        "|-2|",
        "\\frac{",
    ),
]


@pytest.mark.slow
def test_math_verify_judges_in_its_helper_as_on_the_main_thread(math_verify, threads, caplog):
    from sympy import srepr

    def judge():
        parsed = [math_verify.parse(f"${answer}$") for answer in ANSWERS]
        pairs = [(gold, given) for n, gold in enumerate(parsed) for given in parsed[max(0, n - 3) : n + 4]]
        return parsed, [srepr(each) for each in parsed], [math_verify.verify(*pair) for pair in pairs]

    allow_alarms_in_threads()
    assert threads.submit(judge).result() == judge()
    assert math_process._helper_of(os.getpid())._process and "helper process failed" not in caplog.text


def test_a_helper_that_dies_or_cannot_start_costs_no_reward(math_verify, threads, caplog, monkeypatch):
    assert threads.submit(score, "0.5").result() == 1
    for executable in (None, "/missing"):
        process = math_process._helper_of(os.getpid())._process
        process.kill()
        process.wait()
        if executable:
            monkeypatch.setattr("sys.executable", executable)
        assert threads.submit(score, "0.5").result() == 1
        assert ("helper process failed" in caplog.text) == bool(executable)


@pytest.mark.parametrize(
    ("kind", "agent", "concurrency"),
    [
        (ThreadWorker, SyncAgent, 1),
        (ThreadWorker, AsyncAgent, 1),
        (ForkedWorker, AsyncAgent, 1),
        (ForkedWorker, AsyncAgent, 12),
        (SpawnedWorker, SyncAgent, 12),
    ],
)
@pytest.mark.slow
def test_rewards_and_their_timeouts_work_in_every_worker(math_verify, store, kind, agent, concurrency):
    async def rewards():
        return [find_final_reward(await store.query_spans(each.rollout_id)) for each in queued]

    def ended():
        return len(asyncio.run(store.query_rollouts(status_in=["succeeded", "failed"]))) == len(queued)

    queued = [asyncio.run(store.enqueue_rollout(task)) for task in 2 * list(REWARDS)]
    server = HttpServer(store_app(store), "127.0.0.1", 0, "store")
    work = WorkerSpec(agent(), LitAgentRunner(agl.OtelTracer(), concurrency=concurrency))
    try:
        with WorkerPool(lambda index: kind(work, LightningStoreClient(server.url), index), 1, store).running(0):
            wait_until(ended)
    finally:
        server.stop()
    assert asyncio.run(rewards()) == 2 * list(REWARDS.values())


@pytest.mark.full
def test_rewards_and_their_timeouts_work_in_a_ray_actor(math_verify, tmp_path, tiny):
    config = write_project(tmp_path, tiny(), tasks=["0.5"], val=list(REWARDS))
    succeeds(run_agl("train", config, f"agent={__name__}:talks_and_scores", "train.steps=1"))
    scores = [step["val/reward"] for step in read_lines(tmp_path / "run/metrics.jsonl")]
    assert scores == pytest.approx(2 * [sum(REWARDS.values()) / len(REWARDS)])
