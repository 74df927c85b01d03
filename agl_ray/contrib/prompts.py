"""From an episode so far to the model's messages, and from its reply to an action."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from agl_ray.types.calls import Message

_INSTRUCTIONS = {
    "naive": "You play a text game. Reply with one action, and nothing else.",
    "cot": "You play a text game. Think inside <think></think>, then give one action inside <action></action>.",
}
ASK_FOR_TIP = (
    "The game is over. In one sentence of under 100 words, say what you learned and how far you got, "
    "to help the next attempt."
)
_ACTION = re.compile(r"<action>(.*?)</action>", re.DOTALL)
_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL)
_CHINESE = re.compile(r"[\u4e00-\u9fff]")  # small Qwen models drift into it
_UNTAGGED_CHARACTERS = 30


class Captioner(BaseModel):
    """How an episode is turned into a prompt, and what form of reply is asked for."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    type: Literal["naive", "cot"] = "naive"
    prompt_type: Literal["chat", "single"] = "chat"
    max_history: Annotated[int, Field(ge=-1)] = -1


@dataclass
class HistoryEntry:
    """One step of an episode: what the agent saw, and what it did then."""

    observation: str
    tips: list[str] = field(default_factory=list)
    reply: str = ""  # what the history shows as the reply
    action: str = ""


@dataclass
class History:
    """An episode so far, from which the next prompt is built. The last entry is the current step."""

    captioner: Captioner
    task: str
    help: str
    entries: list[HistoryEntry]

    @property
    def visible(self) -> list[HistoryEntry]:
        limit = self.captioner.max_history
        return self.entries if limit < 0 else self.entries[-limit - 1 :]

    def messages(self, with_tips: bool = True) -> list[Message]:
        """The next prompt. Instructions come first, so each chat prompt extends the last and they share a prefix."""
        *past, now = self.visible

        def shown(entry: HistoryEntry) -> str:
            tips = "".join(f"\n<tip>{tip}</tip>" for tip in entry.tips if with_tips)
            return _joined(entry.observation, f"Tips from earlier attempts:{tips}" if tips else "")

        messages = [{"role": "system", "content": _joined(_INSTRUCTIONS[self.captioner.type], self.help)}]
        if self.captioner.prompt_type == "single":
            recent = [f"You saw: {shown(each)}\nYou did: {each.action}" for each in past]
            present = f"Steps taken: {len(self.entries) - 1}.\nYou see: {shown(now)}"
            return [*messages, {"role": "user", "content": _joined(self.task, *recent, present)}]
        for each in past:
            messages += [{"role": "user", "content": shown(each)}, {"role": "assistant", "content": each.reply}]
        messages.append({"role": "user", "content": shown(now)})
        messages[1]["content"] = _joined(self.task, messages[1]["content"])
        return messages


def read_action(reply: str, captioner: Captioner, has_reasoning: bool = False) -> tuple[str, bool]:
    """The action, and whether the reply was well formed. `has_reasoning`: the endpoint has removed the thought."""
    if captioner.type == "naive":
        action, _, more = reply.strip().partition("\n")
        well_formed = bool(action) and not more
    else:
        tagged = _ACTION.search(_THOUGHT.sub("", reply))
        action = tagged[1] if tagged else reply[-_UNTAGGED_CHARACTERS:]
        well_formed = bool(tagged and (has_reasoning or _THOUGHT.search(reply)))
    return action.strip(), well_formed and not _CHINESE.search(reply)


def as_reply(action: str, captioner: Captioner) -> str:
    return action if captioner.type == "naive" else f"<think></think><action>{action}</action>"


def nearest_action(action: str, valid: Sequence[str]) -> str:
    """The valid action whose words have the highest Jaccard similarity, or `action` if none shares a word."""
    words = _words(action)

    def similarity(other: str) -> float:
        return len(words & _words(other)) / (len(words | _words(other)) or 1)

    best = action if action in valid else max(sorted(valid), key=similarity, default=action)
    return best if similarity(best) else action


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _joined(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))
