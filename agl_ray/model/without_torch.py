"""Keeps torch out of the processes that compute nothing. Importing it costs each of them seconds, and 250 MiB."""

import importlib
import os
import sys
from pathlib import Path

from agl_ray.utils.imports import call_without_importing, collector_paused


def import_tokenizers_only() -> None:
    """Imports transformers as on a machine without torch. This process can then load tokenizers, but never a model.

    Otherwise it imports torch to read a config, which every tokenizer does. So this is for our own processes, and not
    for the driver, which is the user's.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # that torch was not found
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's way to make a module missing
    try:
        importlib.import_module("transformers")  # it looks for torch once, and remembers the answer
    finally:
        del sys.modules["torch"]


def context_length(folder: Path, wanted: int | None) -> int:
    """The most tokens that a call may have. Raises InputError for a model whose tokenizer or template is unusable."""
    return call_without_importing("torch", _context_length, folder, wanted)


def _context_length(folder: Path, wanted: int | None) -> int:
    with collector_paused():
        import_tokenizers_only()
        from agl_ray.model.chat import ChatCodec

        return ChatCodec(folder, wanted).max_context
