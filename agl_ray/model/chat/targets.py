"""Writes a given assistant message as the text that the model would have to sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agl_ray.model.chat.fitting import fit_messages
from agl_ray.model.chat.images import NO_IMAGES, PromptImages
from agl_ray.model.chat.probes import HELLO
from agl_ray.model.chat.template import ChatTemplate
from agl_ray.types.calls import Message, Tool


@dataclass(frozen=True)
class Target:
    """A prompt and its reply, both escaped, and the token after the reply if the template writes one."""

    prompt: str
    reply: str
    end: str | None


def write_target(
    template: ChatTemplate,
    history: Sequence[Message],
    message: Message,
    tools: Sequence[Tool],
    options: dict[str, Any],
    images: PromptImages = NO_IMAGES,
) -> Target:
    """What the template writes after its generation prompt, with any part of the message that it omits put back."""
    traits, reasoning = template.traits, message.get("reasoning_content", "")
    if reasoning and not template.thinks:
        raise ValueError("it has reasoning, and the model's chat template has no place for that. Remove the reasoning")
    if reasoning and not _can_think_by_default(template, options):
        options = {"enable_thinking": True} | options
    text = ""
    if message.get("tool_calls") and not traits.takes_text_beside_calls:
        text, message = message["content"], message | {"content": ""}
    fitted = fit_messages(history, traits)
    prompt = template.render_fitted(fitted, tools, options)
    reply = _after_prompt(template, prompt, fitted, message, tools, options)
    if reply is None or _lacks_thought(template, prompt, reply, reasoning):
        reply = _with_own_thought(template, prompt, message, tools, options)
    if text:
        parser, thought_end = traits.calls.parser, template.markup.thought_end
        place = parser.find(reply, reply.find(thought_end) if reasoning else 0)
        reply = reply[:place] + (parser.text_before or "{}").format(template.escaped(text)) + reply[place:]
    end = traits.call_end if message.get("tool_calls") else traits.turn_end
    # Some templates close the last turn of a conversation with another end token than the earlier ones.
    found = [(reply.index(token), token) for token in (end, traits.turn_end) if token and token in reply]
    if found:
        place, end = min(found)
        reply = reply[:place]
    if template.escaped(message["content"]).strip() not in reply:
        raise ValueError("the chat template drops part of a reply's content. Remove the reasoning tags from it")
    return Target(template.render_fitted(fitted, tools, options, images=images) if images else prompt, reply, end)


def _can_think_by_default(template: ChatTemplate, options: dict[str, Any]) -> bool:
    return not template.markup.is_past_thought(template.render(HELLO, (), options))


def _after_prompt(
    template: ChatTemplate,
    prompt: str,
    history: list[Message],
    message: Message,
    tools: Sequence[Tool],
    options: dict[str, Any],
) -> str | None:
    """None if the template writes the history or the start of the turn differently once the reply is there."""
    try:
        whole = template.render_fitted([*history, message], tools, options, add_generation_prompt=False)
    except ValueError:
        return None
    if not whole.startswith(prompt):
        return None
    # DeepSeek R1's template opens the block of calls only in the first turn that has any.
    lacks_calls = message.get("tool_calls") and template.traits.calls.parser.find(whole, len(prompt)) < 0
    return None if lacks_calls else whole[len(prompt) :]


def _lacks_thought(template: ChatTemplate, prompt: str, reply: str, reasoning: str) -> bool:
    if not reasoning and not template.markup.is_in_thought(prompt):
        return False
    thought, end, _ = reply.partition(template.markup.thought_end)
    return not (end and template.escaped(reasoning).strip() in thought)


def _with_own_thought(
    template: ChatTemplate, prompt: str, message: Message, tools: Sequence[Tool], options: dict[str, Any]
) -> str:
    """The template's answer in a conversation of one turn, after a thought that fits the end of `prompt`."""
    markup, reasoning = template.markup, template.escaped(message.get("reasoning_content", ""))
    bare = {key: value for key, value in message.items() if key != "reasoning_content"}
    before, hello, asked = template.render_fitted(HELLO, tools, options).rpartition(HELLO[0]["content"])
    whole = template.render_fitted([*HELLO, bare], tools, options, add_generation_prompt=False)
    after_user = whole[whole.index(hello, _shared_length(before, whole)) + len(hello) :]
    if template.thinks and not markup.answer_starts:
        asked = asked.partition(markup.thought_start)[0].partition(markup.thought_end)[0]
    answer = after_user[_shared_length(asked, after_user) :]
    if template.thinks and not markup.answer_starts:
        empty, end, rest = answer.partition(markup.thought_end)
        if end and empty.strip() in ("", markup.thought_start):
            answer = rest.lstrip("\n")
    if markup.is_past_thought(prompt) and reasoning:
        raise ValueError("it has reasoning, and the chat template turns reasoning off. Remove the reasoning")
    if not reasoning and not markup.is_in_thought(prompt):
        return answer
    line = "" if markup.answer_starts else "\n"
    start = "" if markup.is_in_thought(prompt) else markup.thought_start + line
    return start + reasoning + line + markup.thought_end + markup.next_section + answer


def _shared_length(first: str, second: str) -> int:
    differing = (place for place, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))
