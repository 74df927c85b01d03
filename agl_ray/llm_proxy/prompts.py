"""Turns a request into the model's prompt and grammar, and the sampled tokens into a message."""

import secrets

from agl_ray.llm_proxy.chat import ChatError, ChatRequest, ChatResponse
from agl_ray.llm_proxy.formats.fields import invalid
from agl_ray.llm_proxy.formats.openai_chat import tool_call
from agl_ray.model.chat import ChatCodec, Prompt, ReplyStream
from agl_ray.model.chat.images import PromptImages
from agl_ray.model.chat.markup import PLAIN
from agl_ray.model.chat.replies import ReplyParser
from agl_ray.model.chat.template import unescaped
from agl_ray.model.chat.tool_parsers import HERMES
from agl_ray.types.calls import Reply

Notices = dict[str, str]


def prompt_text(codec: ChatCodec, request: ChatRequest, images: PromptImages, notices: Notices) -> str:
    """The prompt, escaped for `codec.encode`. A bare prompt is not escaped: its author writes the control tokens."""
    if isinstance(request.bare_prompt, str):
        return codec.with_start(request.bare_prompt)
    if request.bare_prompt is not None:
        if max(request.bare_prompt, default=0) >= codec.vocabulary:
            raise invalid("prompt", f"token ids must be below {codec.vocabulary}")
        return codec.decode(request.bare_prompt)
    template, messages = codec.template, request.messages
    if request.tools and not template.knows_tools:
        notices["tools_described"] = (
            "The chat template does not show tools in a format that agl-ray reads, so the system message does."
        )
    for name, value in request.template_options.items():
        if not template.takes(name) and not (name == "enable_thinking" and value == template.thinks):
            notices["template_option"] = f"The agent's {name:.80} is not applied: the chat template has no such option."
    if not template.thinks and any("reasoning_content" in message for message in messages):
        notices["reasoning_content"] = "Earlier reasoning is left out: the model's chat template has no place for it."
    if not template.traits.shows_names and any(each["role"] == "assistant" and each.get("name") for each in messages):
        notices["message_name"] = "An assistant message's name is left out: the chat template has no place for it."
    history = messages[:-1] if request.continues else messages
    try:
        text = template.render(history, request.tools, request.template_options, images)
    except ValueError as error:
        raise ChatError(400, "invalid_messages", str(error), "messages") from None
    return text + template.begun_reply(text, messages[-1]) if request.continues else text


def grammar_for(codec: ChatCodec, request: ChatRequest, prompt: Prompt) -> str:
    """The grammar of a request that forces a tool call or JSON. Compiling it may take a moment."""
    schema = None if request.tool_choice == "required" else request.schema
    tools, begun = request.callable_tools, _begun(codec, request)
    grammar = codec.template.grammar(prompt.text, tools, request.several_calls, schema, codec.grammars.marker, begun)
    if problem := codec.grammars.problem(grammar):
        param = "tools" if schema is None else "response_format"
        raise invalid(param, f"a schema cannot be enforced, so simplify it: {problem}")
    return grammar


def read_reply(codec: ChatCodec, request: ChatRequest, prompt: Prompt, reply: Reply, notices: Notices) -> ChatResponse:
    reply, text, stop_string = codec.read_reply(prompt, reply, request.stops)
    if request.bare_prompt is not None:
        return ChatResponse(reply, text, {"role": "assistant", "content": text}, stop_string, len(prompt.ids))
    parser = _reply_parser(codec, request, prompt)
    parser.feed(text)
    _, parsed = parser.finish(stop_string)
    notices.update(parsed.notices)
    if parser.is_in_thought and reply.finish_reason == "stop" and stop_string is None and not parsed.notices:
        notices["unfinished_reasoning"] = "A reply ended inside its reasoning, so the agent got no answer."
    if parsed.cut_at is not None:
        # As if the end of the first call were a stop string: only what the agent gets is trained on.
        text, stop_string = text[: parsed.cut_at], None
        reply = codec.read_reply(prompt, reply, [text])[0]
        notices["parallel_tool_calls"] = "A reply was cut after its first tool call, since the agent allows only one."
    calls = [tool_call(f"call_{secrets.token_hex(8)}", call.name, call.arguments) for call in parsed.calls]
    optional = {"reasoning_content": parsed.reasoning, "tool_calls": calls}
    message = {"role": "assistant", "content": parsed.content} | {key: each for key, each in optional.items() if each}
    return ChatResponse(reply, text, message, stop_string, len(prompt.ids))


def reply_stream(codec: ChatCodec, request: ChatRequest, prompt: Prompt) -> ReplyStream:
    """Parses the reply while it is sampled. Its deltas add up to the message of `read_reply`."""
    return ReplyStream(codec, prompt, _reply_parser(codec, request, prompt), request.stops)


def _reply_parser(codec: ChatCodec, request: ChatRequest, prompt: Prompt) -> ReplyParser:
    if request.bare_prompt is not None:
        return ReplyParser(PLAIN, HERMES, tools=())
    begun = _begun(codec, request)
    return codec.template.reply_parser(prompt.text, request.callable_tools, request.several_calls, begun)


def _begun(codec: ChatCodec, request: ChatRequest) -> str:
    """The end of the prompt that the client wrote as the start of the reply."""
    if not request.continues:
        return ""
    before = codec.template.render(request.messages[:-1], request.tools, request.template_options)
    return unescaped(codec.template.begun_reply(before, request.messages[-1]))
