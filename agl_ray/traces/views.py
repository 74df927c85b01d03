"""One view of a stored rollout, and the shapes that the dashboard, the commands and the exports give it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agl_ray.traces import chat_spans
from agl_ray.traces.outcomes import AttemptSummary
from agl_ray.traces.rewards import get_reward_value
from agl_ray.types import RolloutMode, RolloutStatus, Span
from agl_ray.types.calls import CallRecord, Message, count_shared
from agl_ray.types.images import MARK, with_image_parts, with_marks
from agl_ray.types.statuses import Ending
from agl_ray.types.training import Outcome, Turn

Json = dict[str, Any]
_PREVIEW_CHARACTERS = 200


@dataclass(frozen=True)
class RolloutRow:
    """A rollout's task, and its place in a run. The fields of a run are None for a rollout outside any."""

    place: int  # in the order of creation
    rollout_id: str
    task: Any
    mode: RolloutMode | None
    status: RolloutStatus
    reward: float | None
    start_time: float
    end_time: float | None
    run_id: str | None
    group_id: str | None
    step: int | None
    trained_in: int | None
    advantage: list[float]
    discarded: int | None
    stale_in: int | None
    source: str | None

    @property
    def why_set_aside(self) -> str | None:
        if self.stale_in:
            return f"Step {self.stale_in} dropped its group, since the weights that sampled it had grown too old."
        if self.discarded:
            return "The run stopped before this batch was used. A resumed run samples it again, so it does not count."
        return "A program cancelled it through the store." if self.status == "cancelled" else None


@dataclass(frozen=True)
class RolloutView:
    """A rollout in full. Calls, spans and notices are those of its last attempt."""

    row: RolloutRow
    outcome: Outcome
    attempts: list[AttemptSummary]
    calls: list[CallRecord]
    spans: list[Span]
    notices: list[str]
    judges_reason: str | None = None

    @property
    def ending(self) -> Ending | None:
        """None while it runs, or if it was cancelled."""
        return self.outcome.ending if self.row.status in ("succeeded", "failed") else None

    @property
    def images(self) -> list[str]:
        """The digests of those in its calls."""
        return list(dict.fromkeys(digest for record in self.calls for digest in _images_of(record)))

    def calls_with_turns(self) -> list[tuple[CallRecord, Turn | None]]:
        """A call that is not trained on has no turn."""
        turns = {turn.sequence_id: turn for turn in self.outcome.turns}
        return [(record, turns.get(record.sequence_id)) for record in self.calls]


def as_list_item(row: RolloutRow, last_reply: str) -> Json:
    return vars(row) | {"task": _preview(_as_text(row.task)), "reply": _preview(last_reply), "why": row.why_set_aside}


def as_episode(view: RolloutView) -> Json:
    """For the dashboard's page of one rollout, `agl dev` and `agl explain --rollout`."""
    calls = [_shown_call(record, turn) for record, turn in view.calls_with_turns()]
    calls += [_external_call(span) for span in view.spans if chat_spans.is_call(span)]
    return vars(view.row) | {
        "task": _as_text(view.row.task),
        "reward": view.outcome.reward,
        "ending": view.ending,
        "error": None if view.row.end_time is None else view.outcome.error,
        "attempts": [
            {"status": each.status, "worker_id": each.worker_id, "error": each.error} for each in view.attempts
        ],
        "calls": _without_repeated_messages(sorted(calls, key=lambda call: call["sequence_id"])),
        "spans": [span.model_dump() | {"reward": get_reward_value(span)} for span in view.spans],
        "judges_reason": view.judges_reason,
        "notices": list(filter(None, [view.row.why_set_aside, *view.notices])),
    }


def as_summary(view: RolloutView) -> Json:
    """The fields that every export of a rollout begins with."""
    row, outcome = view.row, view.outcome
    return {
        "rollout_id": row.rollout_id,
        "group_id": row.group_id,
        "mode": row.mode,
        "status": row.status,
        "task": row.task,
        "reward": outcome.reward,
        "step": row.trained_in,
        "attempts": outcome.attempts,
        "error": outcome.error,
        "ending": view.ending,
        "source": row.source,
    }


def as_export_line(view: RolloutView, images: Mapping[str, str]) -> Json:
    """A line of `agl export --rollouts`. `images` has the data URL of each of the view's."""
    calls = [_exported_call(record, turn) for record, turn in view.calls_with_turns()]
    return as_summary(view) | {"calls": calls, "images": [{"digest": key, "url": url} for key, url in images.items()]}


def as_chats(view: RolloutView, images: Mapping[str, str]) -> list[Json]:
    """Its conversations: one for each trained call that no later call continues.

    Each trained reply is to be imitated once, so every other message of the assistant has weight 0.
    """
    chats: list[list[CallRecord]] = []  # the trained calls of each
    for record, turn in view.calls_with_turns():
        if turn is not None:
            continued = [call for chat in chats if _continues(record, chat[-1]) for call in chat]
            chats = [chat for chat in chats if not _continues(record, chat[-1])]
            chats.append([*continued, record])
    return [_as_chat(chat, images) for chat in chats]


def as_conversation(view: RolloutView) -> list[Message]:
    """All its messages in order, for a judge. If it held several conversations, one follows another."""
    shown = _without_repeated_messages([_shown_call(record, turn) for record, turn in view.calls_with_turns() if turn])
    return [message for call in shown for message in (*call["messages"], call["answer"])]


def _continues(record: CallRecord, earlier: CallRecord) -> bool:
    history = [*earlier.messages, earlier.answer]
    return record.messages[: len(history)] == history and list(record.tools) == list(earlier.tools)


def _as_chat(calls: list[CallRecord], images: Mapping[str, str]) -> Json:
    record, trained = calls[-1], {len(each.messages): each.call for each in calls}
    messages = [with_image_parts(message, images) for message in (*record.messages, record.answer)]
    for place, message in enumerate(messages):
        if place in trained and trained[place].finish_reason == "length":
            messages[place] = message | {"finish_reason": "length"}
        elif place not in trained and message["role"] == "assistant":
            messages[place] = message | {"weight": 0}
    return {"version": record.call.version, "messages": messages, "tools": [tool.as_openai() for tool in record.tools]}


def _as_text(task: Any) -> str:
    return with_marks(task if isinstance(task, str) else json.dumps(task, ensure_ascii=False))


def _preview(text: str) -> str:
    return text if len(text) <= _PREVIEW_CHARACTERS else f"{text[:_PREVIEW_CHARACTERS]}…"


def _shown_call(record: CallRecord, turn: Turn | None) -> Json:
    call = record.call
    return {
        **{name: getattr(record, name) for name in ("sequence_id", "messages", "answer", "forked")},
        **{name: getattr(call, name) for name in ("version", "finish_reason")},
        "tools": [tool.name for tool in record.tools],
        "prompt_tokens": len(call.prompt_ids),
        "ids": call.output_ids.tolist(),
        "logprobs": call.logprobs.tolist(),
        "trained": turn is not None,
        "reward": turn.reward if turn else None,
        "parts": turn.parts if turn else {},
    }


def _external_call(span: Span) -> Json:
    """A call that only a tracer or a hosted model's proxy saw. It has no tokens."""
    answers = chat_spans.read_messages(span.attributes, "gen_ai.completion") or [{"role": "assistant", "content": ""}]
    messages = json.loads(with_marks(json.dumps(chat_spans.read_messages(span.attributes, "gen_ai.prompt"))))
    return {"sequence_id": span.sequence_id, "messages": messages, "answer": answers[0], "trained": False}


def _without_repeated_messages(shown: list[Json]) -> list[Json]:
    """Each call keeps the messages that the one before it lacks. `kept` counts the rest."""
    earlier: list[Message] = []
    for call in shown:
        messages = call["messages"]
        kept = count_shared(earlier, messages)
        call |= {"messages": messages[kept:], "kept": kept, "continues": kept == len(earlier)}
        earlier = [*messages, call["answer"]]
    return shown


def _exported_call(record: CallRecord, turn: Turn | None) -> Json:
    return {
        "prompt_ids": record.as_tokens(record.call.prompt_ids),
        "output_ids": record.call.output_ids.tolist(),
        "logprobs": record.call.logprobs.tolist(),
        "version": record.call.version,
        "versions": None if record.call.later_versions is None else record.call.later_versions.tolist(),
        "text": record.text,
        "temperature": record.call.temperature,
        "finish_reason": record.call.finish_reason,
        "grammar": record.call.grammar,
        "excluded": turn is None,
        "reward": turn.reward if turn else None,
        "reward_parts": turn.parts if turn else {},
        "train_prompt_ids": None if record.train_prompt_ids is None else record.as_tokens(record.train_prompt_ids),
        "images": _images_of(record),
    }


def _images_of(record: CallRecord) -> list[str]:
    """The digests that its messages mark, in their order."""
    if record.placeholder_id is None:
        return []
    return [digest for message in record.messages for digest in MARK.findall(message["content"])]
