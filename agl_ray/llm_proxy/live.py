"""Passes the text of a request's replies on while they are sampled. What it holds back comes with the whole reply."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from agl_ray.llm_proxy.chat import ChatRequest, ChatResponse
from agl_ray.llm_proxy.formats.events import unsent
from agl_ray.llm_proxy.prompts import reply_stream
from agl_ray.llm_proxy.replies import special_tokens
from agl_ray.model.chat import ChatCodec, Prompt
from agl_ray.model.chat.replies import partial_length
from agl_ray.types.calls import Message, Reply

# Gets a choice's index and its next piece: new reasoning or new content, with the tokens since the last piece.
# The first piece of each choice has neither text nor tokens.
OnPiece = Callable[[int, ChatResponse], None]
_NO_TOKENS = Reply([], [], "length")


class LiveReplies:
    """The choices of one streamed request."""

    def __init__(
        self, codec: ChatCodec, choices: Sequence[tuple[ChatRequest, Prompt]], response_id: str, on_piece: OnPiece
    ) -> None:
        self._readers = [_Reader(codec, request, prompt) for request, prompt in choices]
        self._prompt_tokens = [len(prompt.ids) for _, prompt in choices]
        self._id, self._on_piece, self._has_begun = response_id, on_piece, False
        self._sent: list[dict[str, str]] = [defaultdict(str) for _ in choices]  # by field

    def feed(self, index: int, run: Reply) -> None:
        for field, text, tokens in self._readers[index].read(run):
            if not self._has_begun:  # OpenAI's SDK needs to meet the choices in their order
                self._has_begun = True
                for each in range(len(self._readers)):
                    self._send(each, "content", "", _NO_TOKENS)
            self._send(index, field, text, tokens)

    def check(self, index: int, message: Message) -> None:
        """Raises if the stream cannot be completed to `message`, since the agent would never get that reply."""
        for field, sent in self._sent[index].items():
            unsent(message.get(field, ""), sent)

    def _send(self, index: int, field: str, text: str, tokens: Reply) -> None:
        self._sent[index][field] += text
        self._on_piece(index, ChatResponse(tokens, text, {field: text}, None, self._prompt_tokens[index], self._id))


class _Reader:
    """Turns the runs of one reply into pieces of its message's fields, each with the tokens that led up to it."""

    def __init__(self, codec: ChatCodec, request: ChatRequest, prompt: Prompt) -> None:
        self._codec, self._stream = codec, reply_stream(codec, request, prompt)
        self._skips_special_tokens = request.skips_special_tokens
        self._special_tokens: set[str] = set()
        self._held = ""  # may be the start of a special token
        self._unsent: list[Reply] = []

    def read(self, run: Reply) -> list[tuple[str, str, Reply]]:
        pieces: list[tuple[str, str, Reply]] = []
        # One token at a time, so that none is sent which a stop string or a second tool call cuts from the reply.
        for place, token in enumerate(run.ids):
            if self._stream.has_ended:
                break
            self._unsent.append(Reply([token], [run.logprobs[place]], "length", run.top_logprobs[place : place + 1]))
            if self._skips_special_tokens:
                self._special_tokens |= special_tokens(self._codec, [token])
            for delta in self._stream.feed([token]):
                field = "reasoning_content" if delta.kind == "reasoning" else "content"
                if not (text := self._shown(delta.text) if field == "content" else delta.text):
                    continue
                _, before, earlier = pieces.pop() if pieces and pieces[-1][0] == field else (field, "", _NO_TOKENS)
                pieces.append((field, before + text, Reply.join([earlier, *self._unsent])))
                self._unsent = []
        return pieces

    def _shown(self, content: str) -> str:
        text = self._held + content
        for token in self._special_tokens:
            text = text.replace(token, "")
        ready = len(text) - partial_length(text, self._special_tokens)
        self._held = text[ready:]
        return text[:ready]
