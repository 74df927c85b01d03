"""Turns a request into the model's prompt and grammar, and the sampled tokens into a message."""

import secrets

from agl_ray.llm_proxy.chat import ChatError, ChatRequest, ChatResponse
from agl_ray.llm_proxy.formats.fields import invalid
from agl_ray.llm_proxy.formats.openai_chat import tool_call
from agl_ray.model.chat import ChatCodec, Prompt
from agl_ray.types.calls import Reply

Notices = dict[str, str]


def prompt_text(codec: ChatCodec, request: ChatRequest, notices: Notices) -> str:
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
            "The chat template has no tool format that agl-ray reads, so tools are described in the system message."
        )
    for name, value in request.template_options.items():
        if not template.takes(name) and not (name == "enable_thinking" and value == template.thinks):
            notices["template_option"] = f"The agent's {name:.80} is not applied: the chat template has no such option."
    if not template.thinks and any("reasoning_content" in message for message in messages):
        notices["reasoning_content"] = "Earlier reasoning is left out: the model's chat template has no place for it."
    begun = ""
    if request.continues:
        messages, begun = messages[:-1], messages[-1]["content"]
    try:
        text = template.render(messages, request.tools, request.template_options)
    except ValueError as error:
        raise ChatError(400, "invalid_messages", str(error), "messages") from None
    return text + template.escaped(begun)


def grammar_for(codec: ChatCodec, request: ChatRequest, prompt: Prompt) -> str:
    """The grammar of a request that forces a tool call or JSON. Compiling it may take a moment."""
    schema = None if request.tool_choice == "required" else request.schema
    tools = request.callable_tools
    grammar = codec.template.grammar(prompt.text, tools, request.several_calls, schema, codec.grammars.marker)
    if problem := codec.grammars.problem(grammar):
        param = "tools" if schema is None else "response_format"
        raise invalid(param, f"a schema cannot be enforced, so simplify it: {problem}")
    return grammar


def read_reply(codec: ChatCodec, request: ChatRequest, prompt: Prompt, reply: Reply, notices: Notices) -> ChatResponse:
    reply, text, stop_string = codec.read_reply(prompt, reply, request.stops)
    if request.bare_prompt is not None:
        return ChatResponse(reply, text, {"role": "assistant", "content": text}, stop_string, len(prompt.ids))
    parsed = codec.template.parse(prompt.text, text, request.callable_tools)
    if len(parsed.calls) > 1 and not request.several_calls:
        # As if the end of the first call were a stop string: only what the agent gets is trained on.
        text, stop_string = text[: parsed.calls[0].end], None
        reply = codec.read_reply(prompt, reply, [text])[0]
        parsed = codec.template.parse(prompt.text, text, request.callable_tools)
        notices["parallel_tool_calls"] = "A reply was cut after its first tool call, since the agent allows only one."
    if parsed.broken_call:
        notices["broken_tool_call"] = (
            f"A tool call could not be read ({parsed.broken_call}). It went back as content, and is trained on."
        )
    calls = [tool_call(f"call_{secrets.token_hex(8)}", call.name, call.arguments) for call in parsed.calls]
    optional = {"reasoning_content": parsed.reasoning, "tool_calls": calls}
    message = {"role": "assistant", "content": parsed.content} | {key: each for key, each in optional.items() if each}
    return ChatResponse(reply, text, message, stop_string, len(prompt.ids))
