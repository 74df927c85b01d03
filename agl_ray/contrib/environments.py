"""Runs any object with `reset` and `step`: off the event loop, with a time limit, and reused between episodes."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class EnvResponse:
    """What the environment says after a reset or an action."""

    observation: str
    info: dict[str, Any]
    reward: float = 0.0
    done: bool = False


def reset(env: Any, task: Any, seed: int) -> EnvResponse:
    """As in Gymnasium, but `reset` may lack either argument, and may return a bare observation."""
    parameters = inspect.signature(env.reset).parameters
    has_kwargs = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    offered = {"seed": seed, "options": task if isinstance(task, dict) else {"task": task}}
    result = env.reset(**{name: value for name, value in offered.items() if has_kwargs or name in parameters})
    observation, info = result if isinstance(result, tuple) else (result, {})
    return EnvResponse(str(observation), info)


def step(env: Any, action: str) -> EnvResponse:
    match result := env.step(action):
        case (observation, reward, *ends, dict(info)) if len(ends) in (1, 2):
            return EnvResponse(str(observation), info, float(reward), any(ends))
    raise TypeError(f"step must return (observation, reward, terminated, truncated, info), not {result!r:.200}.")


class Pool:
    """The idle environments of one process. Copies of an agent share it, and a pickle starts empty."""

    def __init__(self, make_env: Callable[[], Any], timeout_s: float) -> None:
        self.make_env, self._timeout_s = make_env, timeout_s
        self._idle: list[Any] = []
        weakref.finalize(self, close, self._idle)

    def __deepcopy__(self, memo: Any) -> "Pool":
        return self

    def __reduce__(self) -> Any:
        return Pool, (self.make_env, self._timeout_s)

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Any]:
        """Lends an environment. If the episode raises, the environment is closed, since its state is unknown."""
        try:
            env = self._idle.pop()
        except IndexError:
            env = await self.call(self.make_env)
        try:
            yield env
        except BaseException:
            threading.Thread(target=close, args=([env],), daemon=True).start()
            raise
        self._idle.append(env)

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function` on a new thread, which is abandoned if it does not return in time."""
        result: Future[Any] = Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result.set_result(function(*arguments))
            except BaseException as error:
                result.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))

        threading.Thread(target=run, name="environment", daemon=True).start()
        waiting = asyncio.wrap_future(result)
        try:
            await asyncio.wait([waiting], timeout=self._timeout_s)
            if not waiting.done():
                raise TimeoutError(f"The environment did not answer within step_timeout_s ({self._timeout_s:g} s).")
            return waiting.result()
        finally:
            waiting.cancel()


def close(envs: list[Any]) -> None:
    for env in envs:
        with suppress(Exception):  # it may have no `close`, or be broken already
            env.close()


def whole_number(cell: Any) -> int | None:
    """Parses a task's number, or returns None. A CSV gives it as text, and a column with gaps gives it as 12.0."""
    digits = str(cell).strip().removesuffix(".0")
    return int(digits) if digits.isdecimal() else None
