"""The store, on a real SQLite file."""

import asyncio
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import numpy as np
import pytest
from hypothesis import given, strategies as st

from agl_ray import emit_reward
from agl_ray.store import SqliteLightningStore, lifecycle
from agl_ray.store.sqlite import SqliteReader
from agl_ray.types import LLM, EnqueueRolloutRequest, InputError, PromptTemplate, RolloutConfig, Span
from agl_ray.types.calls import Call, CallRecord, Transcript, context_after

pytestmark = pytest.mark.anyio
RETRY = RolloutConfig(max_attempts=2, retry_condition=["failed", "timeout", "unresponsive"])


def ids_of(rollout):
    return rollout.rollout_id, rollout.attempt.attempt_id


def span_of(rollout, sequence_id=1, **fields):
    rollout_id, attempt_id = ids_of(rollout)
    return Span.from_attributes(
        attributes={}, rollout_id=rollout_id, attempt_id=attempt_id, sequence_id=sequence_id, **fields
    )


def record_of(sequence_id, prompt, output):
    call = Call(np.array(prompt, np.int32), np.array(output, np.int32), -np.array(output, np.float32), 1.0, 0, "stop")
    messages = [{"role": "user", "content": str(token)} for token in prompt[:3]]
    return CallRecord(sequence_id, call, messages, "reply", Transcript(0, "", 0), False, 0.0, 1.0)


async def status_of(store, rollout):
    return (await store.get_rollout_by_id(rollout.rollout_id)).status


async def test_a_rollouts_life(store):
    queued = await store.enqueue_many_rollouts([EnqueueRolloutRequest(input=task) for task in ("007", {"a": [None]})])
    assert [(rollout.status, rollout.metadata) for rollout in queued] == [("queuing", {})] * 2
    first = await store.dequeue_rollout("worker")
    assert (first.input, first.status, first.attempt.sequence_id) == ("007", "preparing", 1)
    assert (await store.get_worker_by_id("worker")).status == "busy"
    await store.add_span(span_of(first))
    assert await status_of(store, first) == "running"
    await store.update_attempt(first.rollout_id, "latest", status="succeeded")
    (done,) = await store.wait_for_rollouts(rollout_ids=[rollout.rollout_id for rollout in queued], timeout=0)
    assert (done.rollout_id, done.status) == (first.rollout_id, "succeeded")
    assert done.end_time >= done.start_time
    assert (await store.get_worker_by_id("worker")).status == "idle"
    await store.update_rollout(queued[1].rollout_id, status="cancelled")
    assert await store.dequeue_rollout() is None


@pytest.mark.parametrize(("config", "attempts"), [(RolloutConfig(), 1), (RolloutConfig(max_attempts=3), 1), (RETRY, 2)])
async def test_a_retry_needs_both_a_condition_and_an_attempt_to_spare(store, config, attempts):
    rollout = await store.enqueue_rollout("task", config=config)
    while taken := await store.dequeue_rollout():
        await store.update_attempt(*ids_of(taken), status="failed")
    assert (await status_of(store, rollout), len(await store.query_attempts(rollout.rollout_id))) == (
        "failed",
        attempts,
    )


@pytest.mark.parametrize(
    ("limit", "ending"), [("timeout_seconds", "timeout"), ("unresponsive_seconds", "unresponsive")]
)
async def test_the_watchdog(store, monkeypatch, limit, ending):
    now = [time.time()]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("time.time", lambda: now[0])
    await store.enqueue_rollout("task", config=RETRY.model_copy(update={limit: 10}))
    now[0] += 100  # time in the queue does not count
    rollout = await store.dequeue_rollout("worker")
    statuses = []
    for speaks in (True, False, False):
        now[0] += 6
        await store.renew_leases("worker", [ids_of(rollout)])  # which says nothing of the agent
        await store.add_many_spans([span_of(rollout)] * speaks)
        statuses.append((await store.get_latest_attempt(rollout.rollout_id)).status)
    assert statuses == ["running", "timeout" if ending == "timeout" else "running", ending]
    assert await status_of(store, rollout) == "requeuing"
    assert (await store.get_worker_by_id("worker")).status == "unknown"


@pytest.mark.parametrize(("leased", "status"), [(True, "preparing"), (False, "timeout")])
async def test_a_live_runner_has_a_moment_to_report_its_own_timeout(store, monkeypatch, leased, status):
    now = [time.time()]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("time.time", lambda: now[0])
    await store.enqueue_rollout("task", config=RETRY.model_copy(update={"timeout_seconds": 3}))
    (rollout,) = await store.dequeue_many_rollouts(limit=1, worker_id="worker", leased=leased)
    now[0] += 3.5
    assert (await store.get_latest_attempt(rollout.rollout_id)).status == status


async def test_a_late_report_is_marked_stale_and_changes_nothing(store):
    await store.open_batch("run", 1, "train", ["task"], 1, RETRY, 0)
    late = await store.dequeue_rollout("slow")
    await store.add_call(*ids_of(late), record_of(1, [1], [2]))
    await store.release_worker("slow")
    retry = await store.dequeue_rollout("quick")
    await store.add_call(*ids_of(retry), record_of(2, [3], [4]))
    assert await store.finish_attempt(*ids_of(retry), "succeeded", last_spans=[emit_reward(0.25, propagate=False)])

    assert not await store.add_call(*ids_of(late), record_of(9, [5], [6]))
    assert not await store.finish_attempt(*ids_of(late), "succeeded", last_spans=[emit_reward(9, propagate=False)])
    ((outcome,),) = [group.outcomes for group in await store.get_groups("run", 1, "train")]
    assert (outcome.reward, outcome.attempts, outcome.calls) == (0.25, 2, 1)
    (call,) = (await store.get_trajectories([late.rollout_id]))[late.rollout_id].calls
    assert call.output_ids.tolist() == [4]
    assert (await store.query_attempts(late.rollout_id))[0].metadata == {"stale_report": "succeeded"}


async def test_a_request_that_is_delivered_twice_takes_effect_once(store):
    async def twice(name, *arguments):
        first, second = [await store.perform(name, arguments, {}, f"request for {name}") for _ in range(2)]
        assert first == second
        return first

    await twice("enqueue_rollout", "task")
    await store.enqueue_rollout("other")
    rollout = await twice("dequeue_rollout")
    await twice("append_spans", *ids_of(rollout), [emit_reward(1, propagate=False)])
    span = span_of(rollout, 2)
    assert [await store.add_span(span) for _ in range(2)] == [span, None]
    for _ in range(2):
        await store.add_call(*ids_of(rollout), record_of(3, [1], [2]))
        await store.open_batch("run", 1, "train", ["task"], 2, RETRY, 0)
    assert await twice("finish_attempt", *ids_of(rollout), "succeeded")
    totals = await store.statistics()
    assert [totals[f"total_{name}"] for name in ("rollouts", "attempts", "spans", "calls")] == [4, 1, 3, 1]


async def test_a_write_that_fails_leaves_nothing(store):
    with pytest.raises(ValueError, match="not JSON"):
        await store.enqueue_many_rollouts([EnqueueRolloutRequest(input=task) for task in ("fine", {1.5})])
    assert (await store.query_rollouts()).total == 0


async def test_unknown_ids(store):
    assert await store.get_rollout_by_id("ro-none") is None
    assert await store.get_latest_attempt("ro-none") is None
    with pytest.raises(ValueError, match="no rollout"):
        await store.update_attempt("ro-none", "latest", status="failed")
    with pytest.raises(ValueError, match="no rollout"):
        await store.update_rollout("ro-none", metadata={})


async def test_queries_filter_sort_and_page_and_text_stays_text(store):
    rollouts = [await store.enqueue_rollout(task, metadata={"n": task}) for task in range(5)]
    await store.dequeue_many_rollouts(limit=2)
    page = await store.query_rollouts(status_in=["queuing"], sort_by="start_time", sort_order="desc", limit=2, offset=1)
    assert ([rollout.input for rollout in page], page.total) == ([3, 2], 3)
    either = {"status_in": ["preparing"], "rollout_id_in": [rollouts[4].rollout_id]}
    assert [len(await store.query_rollouts(**either, filter_logic=logic)) for logic in ("and", "or")] == [0, 3]
    for text in ("%", "_", "' OR 1 --"):
        assert not await store.query_rollouts(rollout_id_contains=text)
    with pytest.raises(ValueError, match="sort_by must be one of"):
        await store.query_rollouts(sort_by="1; DROP TABLE rollouts")
    assert (await store.update_rollout(rollouts[0].rollout_id, metadata=None)).metadata is None


async def test_resources_are_versioned_and_pinned_when_a_rollout_is_queued(store):
    first = await store.add_resources({"llm": LLM(endpoint="http://127.0.0.1", model="m")})
    rollout = await store.enqueue_rollout("task")
    for _ in range(2):
        await store.update_resources("mine", {"prompt": PromptTemplate(template="{x}", engine="f-string")})
    latest = await store.get_latest_resources()
    assert (latest.resources_id, latest.version, latest.resources["prompt"].format(x=1)) == ("mine", 2, "1")
    assert await store.get_resources_by_id(rollout.resources_id) == first
    assert (await store.query_resources(resources_id_contains="rs-")).total == 1


async def test_spans_and_calls_come_back_in_one_order(store):
    rollout = await store.start_rollout("task")
    await store.add_span(span_of(rollout, 7, name="tool"))
    reservation = await store.begin_call("run", *ids_of(rollout))
    await store.append_spans(*ids_of(rollout), [emit_reward(1, propagate=False)])
    await store.add_call(*ids_of(rollout), record_of(reservation.sequence_id, [1, 2], [3]))
    spans = await store.query_spans(rollout.rollout_id, "latest")
    assert [(span.sequence_id, span.name) for span in spans] == [
        (7, "tool"), (8, "litellm_request"), (9, "agentlightning.annotation")
    ]  # fmt: skip
    assert (spans[1].attributes["prompt_token_ids"], spans[1].attributes["response_token_ids"]) == ([1, 2], [3])
    assert len(await store.query_spans(rollout.rollout_id, name_contains="llm")) == 1


async def test_a_long_chat_takes_space_in_proportion_to_its_tokens(store, tmp_path):
    rollout, prompt = await store.start_rollout("task"), []
    for turn in range(1, 101):
        prompt += [turn] * 50
        await store.add_call(*ids_of(rollout), record_of(turn, prompt, [0] * 10), turn - 1 or None)
        prompt += [0] * 10
    with closing(sqlite3.connect(tmp_path / "store.db")) as db:
        assert db.execute("SELECT sum(length(new_ids) + length(output_ids)) FROM calls").fetchone() == (4 * 100 * 60,)
    assert context_after(await store.get_call(*ids_of(rollout), 100))[0].tolist() == prompt


few_tokens = st.lists(st.integers(0, 2), min_size=1, max_size=6)


@given(st.lists(st.tuples(few_tokens, few_tokens, st.booleans()), min_size=1, max_size=6), st.randoms())
def test_calls_read_back_as_written_in_whatever_order_they_end(calls, random):
    async def check(store):
        attempt = ids_of(await store.start_rollout("task"))
        records = [record_of(n, prompt, output) for n, (prompt, output, _) in enumerate(calls)]
        for record in random.sample(records, len(records)):
            await store.add_call(*attempt, record)
            if not calls[record.sequence_id][2]:
                await store.withdraw_call(*attempt, record.sequence_id)

        def plain(record):
            return [array.tolist() for array in list(vars(record.call).values())[:3]], record.messages

        received = [record for record in records if calls[record.sequence_id][2]]
        assert list(map(plain, await store.get_calls(*attempt))) == list(map(plain, received))

    with closing(SqliteLightningStore(":memory:")) as store:
        asyncio.run(check(store))


@given(
    st.lists(st.tuples(st.sampled_from(["take", "span", "cancel", "die", "succeeded", "failed"]), st.integers(0, 9)))
)
def test_no_order_of_events_loses_a_rollout_or_changes_its_ending(events):
    async def check(store):
        for task in range(2):
            await store.enqueue_rollout(task, config=RETRY)
        held, endings = [await store.dequeue_rollout("0")], {}
        for event, choice in events:
            rollout = held[choice % len(held)]
            if event == "take":
                held += await store.dequeue_many_rollouts(worker_id=str(choice % 2))
            elif event == "span":
                await store.add_span(span_of(rollout))
            elif event == "cancel":
                with suppress(ValueError):  # it has ended otherwise
                    await store.update_rollout(rollout.rollout_id, status="cancelled")
            elif event == "die":
                await store.release_worker(str(choice % 2))
            else:
                await store.finish_attempt(*ids_of(rollout), event)
            for each in await store.query_rollouts():
                assert endings.get(each.rollout_id, each.status) == each.status
                if each.status in lifecycle.FINISHED:
                    endings[each.rollout_id] = each.status
        for worker in "01":
            await store.release_worker(worker)
        while rollout := await store.dequeue_rollout():
            assert rollout.attempt.sequence_id <= RETRY.max_attempts
            await store.finish_attempt(*ids_of(rollout), "succeeded")
        assert {each.status for each in await store.query_rollouts()} <= lifecycle.FINISHED

    with closing(SqliteLightningStore(":memory:")) as store:
        asyncio.run(check(store))


async def test_what_was_acknowledged_survives_kill_9(tmp_path):
    writer = """
import asyncio, itertools, sys
from agl_ray.store import SqliteLightningStore
store = SqliteLightningStore(sys.argv[1])
for task in itertools.count():
    print(asyncio.run(store.enqueue_rollout(task)).rollout_id, flush=True)
"""
    with subprocess.Popen(
        [sys.executable, "-c", writer, tmp_path / "db"], stdout=subprocess.PIPE, text=True
    ) as process:
        lines = [process.stdout.readline() for _ in range(200)]
        process.kill()
        acknowledged = [line.strip() for line in [*lines, *process.stdout] if line.endswith("\n")]
    with closing(SqliteLightningStore(tmp_path / "db")) as store:
        assert (await store.query_rollouts(rollout_id_in=acknowledged)).total == len(acknowledged) >= 200


@pytest.mark.parametrize(
    ("change", "refusal"), [("user_version = 99", "store format 99"), ("application_id = 1", "another program's")]
)
def test_a_file_of_another_format_is_refused(store, tmp_path, change, refusal):
    with closing(sqlite3.connect(tmp_path / "store.db")) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
        db.execute(f"PRAGMA {change}")
    with pytest.raises(InputError, match=refusal):
        SqliteLightningStore(tmp_path / "store.db")


async def test_a_task_that_always_kills_its_worker_fails_alone(store):
    retries = RolloutConfig(max_attempts=3, retry_condition=["unresponsive"])
    await store.open_batch("run", 1, "train", ["fine", "deadly", "also fine"], 4, retries, 0)
    while taken := await store.dequeue_many_rollouts(limit=32, worker_id="w"):
        assert await store.dequeue_many_rollouts(limit=32, worker_id="w") == []
        if any(rollout.input == "deadly" for rollout in taken):
            await store.release_worker("w")
        else:
            for rollout in taken:
                await store.update_attempt(rollout.rollout_id, "latest", status="succeeded")
    assert await store.count_batch("run", 1, "train") == {"succeeded": 8, "failed": 4}


async def test_a_second_report_brings_no_reward_metadata_or_worker(store):
    rollout = await store.start_rollout("task", worker_id="first")
    for status, reward in (("succeeded", 1), ("failed", 0)):
        await store.finish_attempt(*ids_of(rollout), status, last_spans=[emit_reward(reward, propagate=False)])
    attempt = await store.update_attempt(*ids_of(rollout), status="failed", metadata={"x": 1}, worker_id="late")
    assert (attempt.status, attempt.worker_id, attempt.metadata) == ("succeeded", "first", {"stale_report": "failed"})
    assert len(await store.query_spans(rollout.rollout_id)) == 1


async def test_requests_that_share_a_commit_fail_alone_and_none_counts_if_sqlite_undoes_them(store, tmp_path):
    with closing(SqliteReader(tmp_path / "store.db")) as other:
        with store.committing_together():
            await store.enqueue_rollout("kept")
            with pytest.raises(KeyError), store._db.transaction():
                await store.enqueue_rollout("undone")
                raise KeyError
            assert not await other.query_rollouts()
        store._db.run(f"PRAGMA max_page_count = {store._db.value('PRAGMA page_count') + 5}")
        with pytest.raises(sqlite3.Error), store.committing_together():
            await store.enqueue_rollout("lost")
            with suppress(sqlite3.Error):
                await store.enqueue_rollout("too large for the disk" * 10**5)
            store._db._connection.rollback()  # as SQLite may do by itself then
        assert [each.input for each in await other.query_rollouts()] == ["kept"]
