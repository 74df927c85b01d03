"""A second process on the file of a live store, as a notebook or `agl export` is."""

import sqlite3
import threading
from contextlib import closing

import pytest

from agl_ray.store.sqlite import SqliteReader

pytestmark = pytest.mark.anyio


@pytest.fixture
def writer(store, tmp_path):
    """Stands for another process."""
    with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None, check_same_thread=False)) as other:
        yield other


async def test_a_reader_neither_waits_for_a_writer_nor_writes(store, writer, tmp_path):
    rollout = await store.enqueue_rollout("task")
    writer.execute("BEGIN IMMEDIATE")
    with closing(SqliteReader(tmp_path / "store.db")) as reader:
        assert (await reader.get_rollout_by_id(rollout.rollout_id)).input == "task"
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            await reader.enqueue_rollout("another")


async def test_a_write_waits_for_another_process(store, writer):
    await store.enqueue_rollout("task")
    writer.execute("BEGIN IMMEDIATE")
    threading.Timer(0.3, writer.execute, ["COMMIT"]).start()
    assert (await store.dequeue_rollout()).input == "task"
