"""OpenAI's completions: a bare prompt, without the chat template."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field, StrictInt

from agl_ray.llm_proxy.chat import ChatRequest, ChatResponse
from agl_ray.llm_proxy.formats.fields import Json, check, invalid, unsupported
from agl_ray.llm_proxy.formats.logprobs import Decode, completion_logprobs
from agl_ray.llm_proxy.formats.openai_chat import MAX_CHOICES, SamplingFields, envelope
from agl_ray.types.calls import MAX_TOP_LOGPROBS

_Ids = list[Annotated[StrictInt, Field(ge=0)]]


class Body(SamplingFields):
    """The body of a completions request."""

    prompt: str | list[str] | _Ids | list[_Ids]
    logprobs: Annotated[int, Field(ge=0)] | None = None
    echo: bool | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if one else self.prompt  # type: ignore[list-item,return-value]


def parse(fields: Json) -> tuple[Body, list[ChatRequest]]:
    body = check(Body, fields)
    if len(body.prompts) * (body.n or 1) > MAX_CHOICES:
        raise invalid("prompt", f"one request makes at most {MAX_CHOICES} choices")
    if body.echo and body.logprobs is not None:
        raise unsupported("echo", "The prompt has no logprobs, so leave out `echo` or `logprobs`.")
    notices = body.notices()
    if (body.logprobs or 0) > MAX_TOP_LOGPROBS:
        notices["logprobs"] = (
            f"The agent's logprobs {body.logprobs} is lowered to {MAX_TOP_LOGPROBS}, which is the limit."
        )
    shared = ChatRequest(
        max_tokens=body.max_tokens,
        temperature=body.temperature,
        stops=body.stops,
        top_logprobs=min(body.logprobs or 0, MAX_TOP_LOGPROBS),
        skips_special_tokens=bool(body.skip_special_tokens),
        notices=notices,
    )
    return body, [replace(shared, bare_prompt=prompt) for prompt in body.prompts for _ in range(body.n or 1)]


def completion(body: Body, responses: Sequence[ChatResponse], decode: Decode) -> Json:
    choices = [
        {
            "index": index,
            "text": _echo(body, index, decode) + response.message["content"],
            "logprobs": None if body.logprobs is None else completion_logprobs(response.reply, decode),
            "finish_reason": response.reply.finish_reason,
        }
        for index, response in enumerate(responses)
    ]
    return envelope("text_completion", body, responses, choices)


def part(body: Body, index: int, piece: ChatResponse, decode: Decode) -> Json:
    """A completion that holds only the next piece of one choice. The first piece, which is empty, has the echo."""
    has_logprobs = body.logprobs is not None and piece.reply.ids
    logprobs = completion_logprobs(piece.reply, decode) if has_logprobs else None
    text = piece.text or _echo(body, index, decode)
    choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}
    return envelope("text_completion", body, [piece], [choice])


def _echo(body: Body, index: int, decode: Decode) -> str:
    prompt = body.prompts[index // (body.n or 1)] if body.echo else ""
    return prompt if isinstance(prompt, str) else decode(prompt)
