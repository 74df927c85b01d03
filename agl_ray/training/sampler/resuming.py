"""Keeps a stream of tokens whole when its call is sampled again, after a replica has died."""

from agl_ray.types.calls import OnTokens, Reply

_DIVERGED = "A replica died in the middle of a streamed reply, and its successor sampled other tokens."


class ResumableStream:
    """Passes each token on once, however often the call is tried. The same seed usually gives the same tokens."""

    def __init__(self, on_tokens: OnTokens) -> None:
        self._on_tokens = on_tokens
        self._runs: list[Reply] = []
        self._to_skip: list[int] = []

    def start_again(self) -> None:
        """The next try must begin with the tokens that have been passed on."""
        self._to_skip = [token for run in self._runs for token in run.ids]

    def add(self, run: Reply) -> None:
        repeated = min(len(run.ids), len(self._to_skip))
        if run.ids[:repeated] != self._to_skip[:repeated]:
            raise RuntimeError(_DIVERGED)
        del self._to_skip[:repeated]
        if repeated < len(run.ids):
            self._runs.append(run.after(repeated))
            self._on_tokens(self._runs[-1])

    def reply(self) -> Reply:
        """All that was passed on, once a try has finished. Each token keeps the logprob of its first draw."""
        if self._to_skip:
            raise RuntimeError(_DIVERGED)
        return Reply.join(self._runs)
