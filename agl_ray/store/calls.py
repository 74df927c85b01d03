"""Model calls. Each is stored once, as what it adds to an earlier call, so space grows with tokens, not turns²."""

import hashlib
import time
from collections.abc import Mapping, Set

import numpy as np

from agl_ray.store import images, lifecycle
from agl_ray.store.database import Database, Row
from agl_ray.types.calls import (
    Call,
    CallRecord,
    CallReservation,
    CallTry,
    Ids,
    Message,
    Origin,
    Overlap,
    Tool,
    Transcript,
    Weights,
    context_after,
    train_ids_after,
    without_overlap,
)
from agl_ray.types.errors import UnknownIdError
from agl_ray.types.training import Trajectory

_WHERE_ATTEMPT = "WHERE rollout_id = ? AND attempt_id = ?"
_OF_ATTEMPT = f"FROM calls {_WHERE_ATTEMPT}"
# The fields of Call and CallRecord that are stored unchanged, in columns of the same name.
_CALL_COLUMNS = ("temperature", "version", "finish_reason", "grammar")
_RECORD_COLUMNS = ("sequence_id", "text", "start_time", "end_time", "traced_as", "reply", "placeholder_id")
_TRANSCRIPT = ("transcript_length", "transcript_digest", "transcript_messages")
_TRAIN_IDS = ("shared_train_ids", "new_train_ids")
_TOKEN_COLUMNS = (
    "sequence_id", "parent", "shared_ids", "new_ids", "output_ids", "logprobs", "later_versions", *_TRAIN_IDS
)  # fmt: skip
_LONGEST_CALLS = 2  # that a reservation lists. A call nearly always continues the longest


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
    db: Database,
    run_id: str,
    rollout_id: str,
    attempt_id: str,
    name: str | None = None,
    sent: CallTry | None = None,
    replicas: int = 1,
) -> CallReservation | None:
    """Reserves a call's place among the spans. None if the attempt is no longer current.

    `name` is the model that the call asks for, unless the config declares it.
    """
    if not _is_heard_from(db, rollout_id, attempt_id):
        return None
    (rollout,) = db.all(
        "SELECT rollouts.mode, group_id, seed, config, client_id, agent_match, policy_name, replica, "
        "attempts.start_time FROM rollouts "
        "JOIN attempts USING (rollout_id) LEFT JOIN episodes USING (rollout_id) LEFT JOIN groups USING (group_id) "
        "WHERE rollout_id = ? AND attempt_id = ?",
        *(rollout_id, attempt_id),
    )
    if name and not rollout["policy_name"]:
        db.update("attempts", {"policy_name": name}, rollout_id=rollout_id, attempt_id=attempt_id)
    if replicas > 1 and rollout["replica"] is None:
        rollout["replica"] = _choose_replica(db, rollout["group_id"], replicas)
        db.update("attempts", {"replica": rollout["replica"]}, rollout_id=rollout_id, attempt_id=attempt_id)
    sequence_id = next_sequence_id(db, rollout_id)
    if sent:
        _note_try(db, rollout_id, attempt_id, sequence_id, sent)
    timeout = rollout["config"]["timeout_seconds"]
    earlier = get_transcripts(db, rollout_id, attempt_id, _LONGEST_CALLS)
    return CallReservation(
        sequence_id=sequence_id,
        training=rollout["mode"] == "train",
        replica=rollout["replica"],
        seed=derive_seed(rollout_id if rollout["seed"] is None else rollout["seed"], sequence_id),
        deadline=None if timeout is None else rollout["start_time"] + timeout,
        weights=get_weights(db, run_id),
        earlier=earlier,
        keeps_temperature=rollout["client_id"] is not None and rollout["mode"] != "train",
        agent_match=rollout["agent_match"],
        policy_name=rollout["policy_name"] or name,
        time_limit=timeout,
        has_more_earlier=len(earlier) == _LONGEST_CALLS,
    )


def get_transcripts(db: Database, rollout_id: str, attempt_id: str, limit: int = -1) -> dict[int, Transcript]:
    """Of the attempt's calls, longest first, by sequence id. A limit of -1 is all."""
    order = "ORDER BY transcript_length DESC, rowid DESC LIMIT ?"
    sql = f"SELECT sequence_id, {', '.join(_TRANSCRIPT)} {_OF_ATTEMPT} AND received {order}"
    return {row["sequence_id"]: _transcript(row) for row in db.all(sql, rollout_id, attempt_id, limit)}


def _is_heard_from(db: Database, rollout_id: str, attempt_id: str) -> bool:
    """Records a heartbeat, unless the attempt is no longer current."""
    if lifecycle.beat_if_running(db, rollout_id, attempt_id):
        return True
    attempt = lifecycle.find_attempt(db, rollout_id, attempt_id)
    if attempt.attempt_id != attempt_id or not lifecycle.is_current(db, attempt):
        return False
    lifecycle.record_heartbeat(db, attempt)
    return True


def _choose_replica(db: Database, group_id: str | None, replicas: int) -> int:
    """The group's own, which has its prefix cached. A new group gets the one with the fewest open attempts."""
    sql = "SELECT replica FROM rollouts JOIN attempts USING (rollout_id) WHERE group_id = ? AND replica < ? LIMIT 1"
    if (chosen := db.value(sql, group_id, replicas)) is not None:
        return chosen
    sql = "SELECT replica, count(*) AS open FROM attempts WHERE end_time IS NULL AND replica NOT NULL GROUP BY replica"
    loads = {row["replica"]: row["open"] for row in db.all(sql)}
    return min(range(replicas), key=lambda replica: loads.get(replica, 0))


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
    if parent is None:  # it may still begin like the last one
        sql = f"SELECT max(sequence_id) {_OF_ATTEMPT} AND sequence_id < ?"
        parent = db.value(sql, rollout_id, attempt_id, record.sequence_id)
    earlier = None if parent is None else get_call(db, rollout_id, attempt_id, parent)
    return add_continuation(db, rollout_id, attempt_id, *without_overlap(record, earlier))


def add_continuation(db: Database, rollout_id: str, attempt_id: str, record: CallRecord, overlap: Overlap) -> bool:
    """Like `add_call`, for a record that holds only what it adds. Its cost does not depend on the calls before it."""
    call, parent = record.call, overlap.parent
    if not (overlap.ids + len(call.prompt_ids) and 0 < len(call.output_ids) == len(call.logprobs)):
        raise ValueError("record.call: it needs prompt ids, output ids, and one logprob for each of those.")
    sql = f"SELECT 1 {_OF_ATTEMPT} AND sequence_id = ? AND sequence_id < ?"
    if parent is not None and not db.one(sql, rollout_id, attempt_id, parent, record.sequence_id):
        raise UnknownIdError(f"parent: the attempt has no earlier call {parent}.")
    for ids in (call.prompt_ids, record.train_prompt_ids):
        images.check_images_exist(db, ids)
    if not _is_heard_from(db, rollout_id, attempt_id):
        return False
    superseded = f"SELECT superseded FROM tries {_WHERE_ATTEMPT} AND sequence_id = ?"
    row = {
        "rollout_id": rollout_id,
        "attempt_id": attempt_id,
        "parent": parent,
        "shared_ids": overlap.ids,
        "shared_messages": overlap.messages,
        "new_ids": _as_bytes(call.prompt_ids),
        "output_ids": _as_bytes(call.output_ids),
        "logprobs": call.logprobs.astype("<f4").tobytes(),
        "later_versions": _as_bytes(call.later_versions),
        "shared_train_ids": None if record.train_prompt_ids is None else overlap.train_ids,
        "new_train_ids": _as_bytes(record.train_prompt_ids),
        "messages": record.messages,
        "tools": None if overlap.tools else list(map(vars, record.tools)),
        "forked": record.forked,
        "received": not db.value(superseded, rollout_id, attempt_id, record.sequence_id),
        **vars(record.origin),
        **{name: getattr(call, name) for name in _CALL_COLUMNS},
        **{name: getattr(record, name) for name in _RECORD_COLUMNS},
        **{column: getattr(record.transcript, column.removeprefix("transcript_")) for column in _TRANSCRIPT},
    }
    db.insert("calls", row, skip_duplicate=True)
    return True


def _as_bytes(ids: Ids | None) -> bytes | None:
    return None if ids is None else ids.astype("<i4").tobytes()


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


def get_call(db: Database, rollout_id: str, attempt_id: str, sequence_id: int) -> CallRecord:
    """One call, rebuilt from its parents."""
    chain: list[Row] = []
    wanted: int | None = sequence_id
    while wanted is not None:
        if (row := db.one(f"SELECT * {_OF_ATTEMPT} AND sequence_id = ?", rollout_id, attempt_id, wanted)) is None:
            raise UnknownIdError(f"parent: the attempt has no earlier call {wanted}.")
        chain.append(row)
        wanted = row["parent"]
    record = _expand(chain.pop(), None)
    for row in reversed(chain):
        record = _expand(row, record)
    return record


def get_call_messages(db: Database, rollout_id: str, attempt_id: str, sequence_id: int) -> list[Message]:
    """A call's messages followed by its reply."""
    if not db.one(f"SELECT 1 {_OF_ATTEMPT} AND sequence_id = ? AND received", rollout_id, attempt_id, sequence_id):
        raise UnknownIdError(f"sequence_id: the attempt has no call {sequence_id}.")
    return context_after(get_call(db, rollout_id, attempt_id, sequence_id))[1]


def get_calls(db: Database, rollout_id: str, attempt_id: str) -> list[CallRecord]:
    """The calls whose replies the attempt received, in the order in which they were made."""
    records: dict[int, CallRecord] = {}
    rows = db.all(f"SELECT * {_OF_ATTEMPT} ORDER BY sequence_id", rollout_id, attempt_id)
    for row in rows:
        records[row["sequence_id"]] = _expand(row, records.get(row["parent"]))
    return [records[row["sequence_id"]] for row in rows if row["received"]]


def read_trajectory(db: Database, rollout_id: str, attempt_id: str, trained: Set[int]) -> Trajectory:
    """The calls with these sequence ids, each with the prompt that it is trained after."""
    sql = f"SELECT {', '.join(_CALL_COLUMNS + _TOKEN_COLUMNS)} {_OF_ATTEMPT} ORDER BY sequence_id"
    trajectory, places = Trajectory(rollout_id, []), dict[int | None, int]()
    for row in db.all(sql, rollout_id, attempt_id):
        if row["sequence_id"] not in trained:
            continue
        off_policy, earlier = row["shared_train_ids"] is not None, places.get(row["parent"])
        shared, added = (row[key] for key in (_TRAIN_IDS if off_policy else ("shared_ids", "new_ids")))
        prompt = np.frombuffer(added, "<i4")
        if shared and earlier is not None and (off_policy or not trajectory.calls[earlier].off_policy):
            trajectory.prefixes[len(places)] = earlier, shared
        elif shared:  # what it shares is not trained on
            record = get_call(db, rollout_id, attempt_id, row["sequence_id"])
            prompt = record.call.prompt_ids if record.train_prompt_ids is None else record.train_prompt_ids
        places[row["sequence_id"]] = len(places)
        trajectory.calls.append(_call_of(row, prompt, off_policy))
    return trajectory


def _call_of(row: Row, prompt: Ids, off_policy: bool = False) -> Call:
    return Call(
        prompt_ids=prompt,
        output_ids=np.frombuffer(row["output_ids"], "<i4"),
        logprobs=np.frombuffer(row["logprobs"], "<f4"),
        off_policy=off_policy,
        later_versions=np.frombuffer(row["later_versions"], "<i4") if row["later_versions"] else None,
        **{name: row[name] for name in _CALL_COLUMNS},
    )


def _expand(row: Row, parent: CallRecord | None) -> CallRecord:
    ids, messages = context_after(parent)
    call = _call_of(row, np.concatenate([ids[: row["shared_ids"]], np.frombuffer(row["new_ids"], "<i4")]))
    train_ids = None
    if (shared := row["shared_train_ids"]) is not None:
        train_ids = np.concatenate([train_ids_after(parent)[:shared], np.frombuffer(row["new_train_ids"], "<i4")])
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
