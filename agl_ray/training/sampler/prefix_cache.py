"""Tracks which slots of the KV cache hold which tokens."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agl_ray.types.calls import Ids, shared_length

Slots = NDArray[np.int64]
_MAX_FINISHED = 512


@dataclass(frozen=True, eq=False)
class Cached:
    """A sequence of tokens, and the cache slots that hold their keys and values."""

    ids: Ids
    slots: Slots  # one for each of `ids`, and perhaps more, for tokens yet to come


class PrefixCache:
    """Hands out the slots of the KV cache, with reference counts. A prefix that sequences share is held once."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = np.zeros(size, np.int16)  # of each slot
        self._finished: list[Cached] = []  # least recently used first

    def claim(self, prefix: Ids, length: int, running: list[Cached]) -> tuple[Slots, int] | None:
        """Slots for `length` tokens that begin with `prefix`, and how many are filled already. None if it is full."""
        matches = [(shared_length(prefix, each.ids), each) for each in [*running, *self._finished]]
        filled, donor = max(matches, key=lambda match: match[0], default=(0, None))
        shared = donor.slots[:filled] if donor else np.empty(0, np.int64)
        if filled and donor in self._finished:
            self._finished.remove(donor)
            self._finished.append(donor)
        if self._free < length - filled and self._unpinned(shared, running) < length - filled:
            return None
        self._users[shared] += 1
        while self._free < length - filled:
            self._forget(self._finished[0])
        # The lowest free slots, so that the operating system never has to allocate the memory of the rest.
        fresh = np.flatnonzero(self._users[: np.count_nonzero(self._users) + length] == 0)[: length - filled]
        self._users[fresh] = 1
        return np.concatenate([shared, fresh]), filled

    def finish(self, done: Cached) -> None:
        """Keeps a finished sequence cached for later turns, for as long as there is room."""
        self._users[done.slots[len(done.ids) :]] -= 1
        for old in [each for each in self._finished if shared_length(each.ids, done.ids) == len(each.ids)]:
            self._forget(old)
        self._finished.append(Cached(done.ids, done.slots[: len(done.ids)]))
        if len(self._finished) > _MAX_FINISHED:
            self._forget(self._finished[0])

    @property
    def _free(self) -> int:
        return self.size - int(np.count_nonzero(self._users))

    def _unpinned(self, shared: Slots, running: list[Cached]) -> int:
        """The slots that would be free if every finished sequence were forgotten."""
        pinned = np.zeros(self.size, bool)
        for slots in (shared, *(each.slots for each in running)):
            pinned[slots] = True
        return self.size - int(np.count_nonzero(pinned))

    def _forget(self, old: Cached) -> None:
        self._finished.remove(old)
        self._users[old.slots] -= 1
