"""Model calls. Each is stored once, as what it adds to an earlier call, so space grows with tokens, not turns²."""

import hashlib
import time
from collections.abc import Mapping

import numpy as np

from agl_ray.store import lifecycle
from agl_ray.store.database import Database, Row
from agl_ray.types.calls import (
    Call,
    CallRecord,
    CallReservation,
    CallTry,
    Ids,
    Message,
    Origin,
    Tool,
    Transcript,
    Weights,
    count_shared,
    shared_length,
)
from agl_ray.types.errors import UnknownIdError

_WHERE_ATTEMPT = "WHERE rollout_id = ? AND attempt_id = ?"
_OF_ATTEMPT = f"FROM calls {_WHERE_ATTEMPT}"
# The fields of Call and CallRecord that are stored unchanged, in columns of the same name.
_CALL_COLUMNS = ("temperature", "version", "finish_reason", "grammar")
_RECORD_COLUMNS = ("sequence_id", "text", "start_time", "end_time", "traced_as", "reply")
_TRANSCRIPT = ("transcript_length", "transcript_digest", "transcript_messages")


def publish_weights(db: Database, run_id: str, weights: Weights) -> None:
    """Every call of the run is from now on sampled from these weights."""
    sql = "REPLACE INTO weights (run_id, version, path, published_at) VALUES (?, ?, ?, ?)"
    db.run(sql, run_id, weights.version, weights.path, time.time())


def get_weights(db: Database, run_id: str) -> Weights:
    row = db.one("SELECT version, path FROM weights WHERE run_id = ?", run_id)
    return Weights(**row) if row else Weights(0, None)


def next_sequence_id(db: Database, rollout_id: str) -> int:
    sql = "UPDATE rollouts SET last_sequence_id = last_sequence_id + 1 WHERE rollout_id = ? RETURNING last_sequence_id"
    return db.value(sql, rollout_id)


def begin_call(
    db: Database, run_id: str, rollout_id: str, attempt_id: str, name: str | None = None, sent: CallTry | None = None
) -> CallReservation | None:
    """Reserves a call's place among the spans. None if the attempt is no longer current.

    `name` is the model that the call asks for, unless the config declares it.
    """
    attempt = lifecycle.find_attempt(db, rollout_id, attempt_id)
    if attempt.attempt_id != attempt_id or not lifecycle.is_current(db, attempt):
        return None
    lifecycle.record_heartbeat(db, attempt)
    (rollout,) = db.all(
        "SELECT rollouts.mode, group_id, seed, config, client_id, agent_match, policy_name FROM rollouts "
        "JOIN attempts USING (rollout_id) LEFT JOIN episodes USING (rollout_id) LEFT JOIN groups USING (group_id) "
        "WHERE rollout_id = ? AND attempt_id = ?",
        *(rollout_id, attempt_id),
    )
    if name and not rollout["policy_name"]:
        lifecycle.change_attempt(db, attempt, policy_name=name)
    is_episode = rollout["client_id"] is not None
    sequence_id = next_sequence_id(db, rollout_id)
    if sent:
        _note_try(db, rollout_id, attempt_id, sequence_id, sent)
    timeout = rollout["config"]["timeout_seconds"]
    earlier = db.all(f"SELECT sequence_id, {', '.join(_TRANSCRIPT)} {_OF_ATTEMPT} AND received", rollout_id, attempt_id)
    return CallReservation(
        sequence_id=sequence_id,
        training=rollout["mode"] == "train",
        group_id=rollout_id if is_episode else rollout["group_id"],  # an episode's group is not known yet
        seed=derive_seed(rollout_id if rollout["seed"] is None else rollout["seed"], sequence_id),
        deadline=None if timeout is None else attempt.start_time + timeout,
        weights=get_weights(db, run_id),
        earlier={row["sequence_id"]: _transcript(row) for row in earlier},
        keeps_temperature=is_episode and rollout["mode"] != "train",
        agent_match=rollout["agent_match"],
        policy_name=rollout["policy_name"] or name,
        time_limit=timeout,
    )


def _note_try(db: Database, rollout_id: str, attempt_id: str, sequence_id: int, sent: CallTry) -> None:
    """A retry shows that the reply to the try before it, if there is one, never reached the agent."""
    attempt = {"rollout_id": rollout_id, "attempt_id": attempt_id}
    sql = f"SELECT max(sequence_id) FROM tries {_WHERE_ATTEMPT} AND digest = ? AND retry < ? AND NOT superseded"
    if sent.retry and (earlier := db.value(sql, rollout_id, attempt_id, sent.digest, sent.retry)):
        db.update("tries", {"superseded": 1}, **attempt, sequence_id=earlier)
        withdraw_call(db, rollout_id, attempt_id, earlier)
    db.insert("tries", attempt | {"sequence_id": sequence_id, **vars(sent)})


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def add_call(db: Database, rollout_id: str, attempt_id: str, record: CallRecord, parent: int | None = None) -> bool:
    """Records a call that continues the call `parent`, if any. False if the attempt is no longer current."""
    attempt, call = lifecycle.find_attempt(db, rollout_id, attempt_id), record.call
    if not (len(call.prompt_ids) and 0 < len(call.output_ids) == len(call.logprobs)):
        raise ValueError("record.call: it needs prompt ids, output ids, and one logprob for each of those.")
    sql = f"SELECT 1 {_OF_ATTEMPT} AND sequence_id = ? AND sequence_id < ?"
    if parent is not None and not db.one(sql, rollout_id, attempt_id, parent, record.sequence_id):
        raise UnknownIdError(f"parent: the attempt has no earlier call {parent}.")
    if not lifecycle.is_current(db, attempt):
        return False
    lifecycle.record_heartbeat(db, attempt)
    if parent is None:  # it may still begin like the last one
        sql = f"SELECT max(sequence_id) {_OF_ATTEMPT} AND sequence_id < ?"
        parent = db.value(sql, rollout_id, attempt_id, record.sequence_id)
    earlier = _read_call(db, rollout_id, attempt_id, parent)
    ids, messages = _context_after(earlier)
    shared_ids = shared_length(ids, call.prompt_ids)
    shared_messages = count_shared(messages, record.messages)
    superseded = f"SELECT superseded FROM tries {_WHERE_ATTEMPT} AND sequence_id = ?"
    row = {
        "rollout_id": rollout_id,
        "attempt_id": attempt_id,
        "parent": parent,
        "shared_ids": shared_ids,
        "shared_messages": shared_messages,
        "new_ids": call.prompt_ids[shared_ids:].astype("<i4").tobytes(),
        "output_ids": call.output_ids.astype("<i4").tobytes(),
        "logprobs": call.logprobs.astype("<f4").tobytes(),
        "messages": record.messages[shared_messages:],
        "tools": None if record.tools == (earlier.tools if earlier else []) else list(map(vars, record.tools)),
        "forked": record.forked,
        "received": not db.value(superseded, rollout_id, attempt_id, record.sequence_id),
        **vars(record.origin),
        **{name: getattr(call, name) for name in _CALL_COLUMNS},
        **{name: getattr(record, name) for name in _RECORD_COLUMNS},
        **{column: getattr(record.transcript, column.removeprefix("transcript_")) for column in _TRANSCRIPT},
    }
    if (train_ids := record.train_prompt_ids) is not None:
        shared = shared_length(_train_ids_after(earlier), train_ids)
        row |= {"shared_train_ids": shared, "new_train_ids": train_ids[shared:].astype("<i4").tobytes()}
    db.insert("calls", row, skip_duplicate=True)
    return True


def withdraw_call(db: Database, rollout_id: str, attempt_id: str, sequence_id: int) -> None:
    """Marks a call whose reply never reached the agent."""
    db.update("calls", {"received": 0}, rollout_id=rollout_id, attempt_id=attempt_id, sequence_id=sequence_id)


def add_notices(
    db: Database,
    rollout_id: str,
    attempt_id: str,
    sequence_id: int,
    notices: Mapping[str, str],
    of_side_call: bool | None = None,
) -> None:
    """Notes, by code, what was overridden or refused in one call."""
    call = {"rollout_id": rollout_id, "attempt_id": attempt_id, "sequence_id": sequence_id}
    for code, message in notices.items():
        notice = {"code": code, "message": message, "of_side_call": of_side_call}
        db.insert("notices", call | notice, skip_duplicate=True)


def get_call_ids(db: Database, rollout_id: str, attempt_id: str, sequence_id: int) -> Ids:
    """A call's prompt followed by its output."""
    return _context_after(_read_call(db, rollout_id, attempt_id, sequence_id))[0]


def get_call_messages(db: Database, rollout_id: str, attempt_id: str, sequence_id: int) -> list[Message]:
    """A call's messages followed by its reply."""
    if not db.one(f"SELECT 1 {_OF_ATTEMPT} AND sequence_id = ? AND received", rollout_id, attempt_id, sequence_id):
        raise UnknownIdError(f"sequence_id: the attempt has no call {sequence_id}.")
    return _context_after(_read_call(db, rollout_id, attempt_id, sequence_id))[1]


def get_calls(db: Database, rollout_id: str, attempt_id: str) -> list[CallRecord]:
    """The calls whose replies the attempt received, in the order in which they were made."""
    records: dict[int, CallRecord] = {}
    rows = db.all(f"SELECT * {_OF_ATTEMPT} ORDER BY sequence_id", rollout_id, attempt_id)
    for row in rows:
        records[row["sequence_id"]] = _expand(row, records.get(row["parent"]))
    return [records[row["sequence_id"]] for row in rows if row["received"]]


def _read_call(db: Database, rollout_id: str, attempt_id: str, sequence_id: int | None) -> CallRecord | None:
    chain = []
    while sequence_id is not None:
        (row,) = db.all(f"SELECT * {_OF_ATTEMPT} AND sequence_id = ?", rollout_id, attempt_id, sequence_id)
        chain.append(row)
        sequence_id = row["parent"]
    record = None
    for row in reversed(chain):
        record = _expand(row, record)
    return record


def _context_after(record: CallRecord | None) -> tuple[Ids, list[Message]]:
    """The ids and messages of a conversation once a call has been answered."""
    if record is None:
        return np.empty(0, np.int32), []
    ids = np.concatenate([record.call.prompt_ids, record.call.output_ids])
    return ids, [*record.messages, record.answer]


def _train_ids_after(record: CallRecord | None) -> Ids:
    if record is None or record.train_prompt_ids is None:
        return _context_after(record)[0]
    return np.concatenate([record.train_prompt_ids, record.call.output_ids])


def _expand(row: Row, parent: CallRecord | None) -> CallRecord:
    ids, messages = _context_after(parent)
    call = Call(
        prompt_ids=np.concatenate([ids[: row["shared_ids"]], np.frombuffer(row["new_ids"], "<i4")]),
        output_ids=np.frombuffer(row["output_ids"], "<i4"),
        logprobs=np.frombuffer(row["logprobs"], "<f4"),
        **{name: row[name] for name in _CALL_COLUMNS},
    )
    train_ids = None
    if (shared := row["shared_train_ids"]) is not None:
        train_ids = np.concatenate([_train_ids_after(parent)[:shared], np.frombuffer(row["new_train_ids"], "<i4")])
    inherited = parent.tools if parent else []
    return CallRecord(
        call=call,
        messages=messages[: row["shared_messages"]] + row["messages"],
        transcript=_transcript(row),
        forked=bool(row["forked"]),
        tools=inherited if row["tools"] is None else [Tool(**tool) for tool in row["tools"]],
        train_prompt_ids=train_ids,
        origin=origin_of(row),
        **{name: row[name] for name in _RECORD_COLUMNS},
    )


def origin_of(row: Row) -> Origin:
    return Origin(row["role"], None if row["in_judge"] is None else bool(row["in_judge"]), row["agent"])


def _transcript(row: Row) -> Transcript:
    return Transcript(*(row[column] for column in _TRANSCRIPT))
