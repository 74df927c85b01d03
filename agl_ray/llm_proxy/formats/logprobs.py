"""The logprobs of a reply, in the shapes of OpenAI's APIs."""

from collections.abc import Callable
from itertools import accumulate

from agl_ray.llm_proxy.formats.fields import Json
from agl_ray.types.calls import Reply

Decode = Callable[[list[int]], str]
_IMPOSSIBLE = -9999.0  # OpenAI's value for a token that cannot be sampled: JSON has no infinity


def chat_logprobs(reply: Reply, decode: Decode) -> list[Json]:
    def entry(token: int, logprob: float) -> Json:
        text = decode([token])
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(text.encode())}

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in likeliest]}
        for token, logprob, likeliest in zip(reply.ids, reply.logprobs, _likeliest(reply), strict=True)
    ]


def completion_logprobs(reply: Reply, decode: Decode) -> Json:
    tokens = [decode([token]) for token in reply.ids]
    tops = []
    for token, logprob, likeliest in zip(tokens, reply.logprobs, _likeliest(reply), strict=True):
        top: dict[str, float] = {}
        for other, its_logprob in likeliest:  # two ids may have the same text, and the likelier comes first
            top.setdefault(decode([other]), max(its_logprob, _IMPOSSIBLE))
        tops.append(top | {token: logprob})
    offsets = list(accumulate(map(len, tokens[:-1]), initial=0))
    return {"tokens": tokens, "token_logprobs": reply.logprobs, "top_logprobs": tops, "text_offset": offsets}


def _likeliest(reply: Reply) -> list[list[tuple[int, float]]]:
    return reply.top_logprobs or [[]] * len(reply.ids)
