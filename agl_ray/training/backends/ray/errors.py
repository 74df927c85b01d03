"""Turns Ray's errors into one that names the component."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import ActorDiedError, RayError, RayTaskError, RuntimeEnvSetupError

from agl_ray.types import RunError

_OUT_OF_MEMORY = re.compile("MemoryError|out of memory|can't allocate memory|running low on memory")


def plain_text(error: BaseException) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()


def is_death(error: BaseException) -> bool:
    """Whether a process was lost. Anything else is a fault that another process would repeat."""
    if isinstance(error, ActorDiedError) and error.actor_init_failed:
        return False
    return isinstance(error, RayError) and not isinstance(error, RayTaskError | RuntimeEnvSetupError)


def is_out_of_memory(error: BaseException) -> bool:
    """By torch's word, Python's or Ray's. The kernel's cannot be told from any other kill."""
    cause = getattr(error, "cause", error)
    return bool(_OUT_OF_MEMORY.search(f"{type(cause).__name__} {cause}"))


@contextmanager
def as_run_error(component: str) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise RunError(
            f"{component} failed: {plain_text(error)}\n\n"
            "The run's logs/ folder has more. The same command resumes the run."
        ) from None
