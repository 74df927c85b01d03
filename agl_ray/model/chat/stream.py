"""Turns token ids into the deltas of a reply while they are being sampled."""

from collections.abc import Iterable, Sequence

import numpy as np

from agl_ray.model.chat.codec import ChatCodec, Prompt
from agl_ray.model.chat.replies import Delta, ReplyParser, partial_length

_HALF_CHARACTER = "\ufffd"


class ReplyStream:
    """Call `feed` with the new ids as they come, and `finish` once at the end.

    The deltas add up to the parse of the whole reply. They never hold half a character, markup or a stop string.
    """

    def __init__(self, codec: ChatCodec, prompt: Prompt, parser: ReplyParser, stops: Sequence[str] = ()) -> None:
        self.has_ended = False  # an end token or a stop string has come: sampling can stop, and more ids are ignored
        self._codec, self._parser, self._stops = codec, parser, stops
        self._before = prompt.ids  # the ids that were decoded last
        self._waiting: list[int] = []  # ids whose text the next one may still change
        self._held = ""  # may be the start of a stop string
        self._stop_string: str | None = None

    def feed(self, ids: Iterable[int]) -> list[Delta]:
        for token in ids:
            if self.has_ended:
                break
            self._take(token)
        ready = len(self._held) - (0 if self.has_ended else partial_length(self._held, self._stops))
        text, self._held = self._held[:ready], self._held[ready:]
        return self._parser.feed(text)

    def finish(self) -> list[Delta]:
        rest = self._held + self._codec.decode_after(self._before, self._waiting)
        return self._parser.feed(rest) + self._parser.finish(self._stop_string)[0]

    def _take(self, token: int) -> None:
        if token in self._codec.stop_ids:
            self._held += self._codec.decode_after(self._before, self._waiting)
            self._waiting, self.has_ended = [], True
            return
        self._waiting.append(token)
        text = self._held + self._codec.decode_after(self._before, self._waiting)
        self._stop_string = min((stop for stop in self._stops if stop in text), key=text.index, default=None)
        if self._stop_string is not None:
            self._held, self._waiting, self.has_ended = text[: text.index(self._stop_string)], [], True
        elif not (text.endswith(_HALF_CHARACTER) or self._codec.is_byte(token)):
            self._before = np.array(self._waiting, np.int32)
            self._held, self._waiting = text, []
