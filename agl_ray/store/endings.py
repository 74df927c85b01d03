"""Decides whether an attempt's failure is the episode's or the infrastructure's. No other module does.

An episode's own failure is part of what the model did, so it is trained on and scored. An infrastructure failure says
nothing about the model, so the rollout is tried again.
"""

from agl_ray.store.database import Database
from agl_ray.traces.chat_spans import AS_POLICY, FROM_PROXY
from agl_ray.types import Attempt, AttemptStatus
from agl_ray.types.statuses import Ending

# The codes of the notices that the proxy leaves when it cannot answer a call.
_PROXY_ERRORS = ("sampler_error", "sampler_slow", "proxy_error", "upstream_error")
_UNDECLARED_MODEL = "undeclared_model"  # a fault in the config, which no later reply or attempt makes up for
_OF_ATTEMPT = "WHERE rollout_id = ?1 AND attempt_id = ?2"


def ending_of_failure(db: Database, attempt: Attempt, status: AttemptStatus) -> Ending:
    ids, fault = (attempt.rollout_id, attempt.attempt_id), (attempt.metadata or {}).get("fault")
    store_restarted = db.opened_at > attempt.start_time
    if status == "unresponsive" or fault == "infrastructure" or store_restarted:
        return "lost"
    if unanswered_call(db, *ids):
        return "lost"
    if fault == "reward":
        return "no_reward"
    return "failed" if count_replies(db, *ids) else "lost"


def is_worth_retrying(db: Database, attempt: Attempt, status: AttemptStatus, ending: Ending) -> bool:
    """A first prompt that does not fit the context would not fit the next time either."""
    ids = attempt.rollout_id, attempt.attempt_id
    is_hopeless = status != "unresponsive" and overflowed(db, *ids) and not count_replies(db, *ids)
    return ending == "lost" and not is_hopeless and not _notice(db, *ids, _UNDECLARED_MODEL)


def overflowed(db: Database, rollout_id: str, attempt_id: str) -> bool:
    return bool(_notice(db, rollout_id, attempt_id, "context_length_exceeded"))


def _notice(db: Database, rollout_id: str, attempt_id: str, code: str) -> str | None:
    return db.value(f"SELECT message FROM notices {_OF_ATTEMPT} AND code = ?3", rollout_id, attempt_id, code)


def count_replies(db: Database, rollout_id: str, attempt_id: str) -> int:
    """Counts the replies of the policy, or of a hosted model that is scored in its place."""
    return sum(not is_side_call for _, is_side_call in _replies(db, rollout_id, attempt_id))


def unanswered_call(db: Database, rollout_id: str, attempt_id: str) -> str | None:
    """The error of a call that the proxy failed, unless it or a later call of its kind got a reply after all.

    There are two kinds, since a judge's reply does not make up for one that the policy never gave.
    """
    if refusal := _notice(db, rollout_id, attempt_id, _UNDECLARED_MODEL):
        return refusal
    notices = db.all(f"SELECT * FROM notices {_OF_ATTEMPT} ORDER BY sequence_id DESC", rollout_id, attempt_id)
    errors = [notice for notice in notices if notice["code"] in _PROXY_ERRORS]
    replies = _replies(db, rollout_id, attempt_id) if errors else []
    for error in errors:
        later = {is_side_call for sequence_id, is_side_call in replies if sequence_id >= error["sequence_id"]}
        is_answered = bool(later) if error["of_side_call"] is None else error["of_side_call"] in later
        if not is_answered:
            return error["message"]
    return None


def _replies(db: Database, rollout_id: str, attempt_id: str) -> list[tuple[int, bool]]:
    """The sequence id of each reply, and whether it was to a side call."""
    own = f"SELECT sequence_id, role != 'policy' OR in_judge IS 1 AS side FROM calls {_OF_ATTEMPT} AND received"
    hosted = f"SELECT sequence_id, NOT {_has(AS_POLICY)} FROM spans {_OF_ATTEMPT} AND {_has(FROM_PROXY)}"
    rows = db.all(f"{own} UNION ALL {hosted}", rollout_id, attempt_id)
    return [(row["sequence_id"], bool(row["side"])) for row in rows]


def _has(attribute: str) -> str:
    """SQL that tests a span's flag as text, since JSON functions refuse NaN. Quotes inside a string are escaped."""
    return f"instr(span, '\"{attribute}\": true')"
