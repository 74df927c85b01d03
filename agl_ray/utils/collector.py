"""Keeps Python's garbage collector out of the way of large imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """torch and transformers make 400,000 lasting objects, which it would search again and again."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # Together these move everything to the oldest generation, unsearched. It can still be collected from there.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
