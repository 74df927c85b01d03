"""Text environments: the built-in ScienceWorld, and the running of any object with `reset` and `step`.

An environment runs off the event loop, with a time limit, and is reused between episodes.
"""

import asyncio
import inspect
import shutil
import subprocess
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from agl_ray.types import InputError, ToolUnavailableError
from agl_ray.utils.concurrency import on_own_thread

_JAVA_OPTIONS = ["-Xmx1g", "-Xms64m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
# The simulator walks its objects in the order of their identity hashes. With one hash for all, a replay is exact.
_JAVA_OPTIONS += ["-XX:+UnlockExperimentalVMOptions", "-XX:hashCode=2"]
_SIMPLIFICATIONS = "easy"
_MAX_MOVES = 100  # of the simulator's clock, on which `wait` takes ten
_SUCCESS_ABOVE = 70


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
        waiting = on_own_thread("environment", function, *arguments)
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


class ScienceWorld:
    """A ScienceWorld simulator in a JVM that ends with this process. A task has `sub_task_name` and `variation_idx`.

    It runs the simulator of the `scienceworld` package, but not through its wrapper. That leaves the JVM's port open to
    any local user, lets its heap grow past a gigabyte, and fetches every valid action singly, at each step.
    """

    every_action_is_quick = True  # so a step that times out means a frozen JVM, and is not the model's doing

    def __init__(self, lists_actions: bool = True) -> None:
        try:
            from py4j.java_gateway import GatewayParameters, JavaGateway, launch_gateway
            from scienceworld.constants import BASEPATH, JAR_PATH
        except ImportError:
            raise InputError("ScienceWorld is not installed. Run `scripts/setup scienceworld`.") from None
        if not (java := shutil.which("java")):
            raise InputError("ScienceWorld needs Java, and there is no `java`. Install it: apt install default-jre.")
        try:
            port, token, self.process = launch_gateway(
                classpath=JAR_PATH, javaopts=_JAVA_OPTIONS, java_path=java, cwd=BASEPATH,
                die_on_exit=True, enable_auth=True, return_proc=True,
            )  # fmt: skip
        except ValueError:
            raise InputError(f"{java} did not start ScienceWorld. Check `java -version`, and free memory.") from None
        self.close = weakref.finalize(self, _end, self.process)
        # py4j would free Java's objects from Python's garbage collector, so a frozen JVM would block any thread.
        self._gateway = JavaGateway(
            gateway_parameters=GatewayParameters(port=port, auth_token=token, enable_memory_management=False)
        )
        self._simulator = self._gateway.jvm.scienceworld.runtime.pythonapi.PythonInterface()
        self._lists_actions, self._score = lists_actions, 0
        self.task_names: list[str] = sorted(self._strings(self._simulator.getTaskNames()))

    def check_task(self, task: Any) -> None:
        if not (isinstance(task, dict) and {"sub_task_name", "variation_idx"} <= task.keys()):
            raise ValueError("it needs sub_task_name and variation_idx")
        name, variation = task["sub_task_name"], task["variation_idx"]
        if name not in self.task_names:
            suggestions = get_close_matches(str(name), self.task_names, 1) or self.task_names
            raise ValueError(f"ScienceWorld has no task {name!r}. It has {', '.join(suggestions)}")
        count = self._simulator.getTaskMaxVariations(name)
        if whole_number(variation) not in range(count):
            raise ValueError(f"{name} has the variations 0 to {count - 1}, and no {variation!r}")

    def variations(self, name: str) -> dict[str, list[int]]:
        """The task's variation numbers in each of the splits `train`, `dev` and `test`."""
        self._load({"sub_task_name": name, "variation_idx": 0})
        return {
            split: list(getattr(self._simulator, f"getVariations{split.title()}")())
            for split in ("train", "dev", "test")
        }

    def gold_path(self, task: dict[str, Any]) -> list[str]:
        self._load(task, gold=True)
        path = self._strings(self._simulator.getGoldActionSequence())
        return [action for action in path if not action.startswith("open door")]  # all doors start open

    def reset(self, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        with self._translate_errors():
            self._load(options)
            observation, *_, info = self.step("look around")
            self._score = 0  # what the first look earns goes to the first action, so that rewards add up to the score
            forms = ", ".join(self._strings(self._simulator.getPossibleActions()))
            return observation, info | {"task": self._simulator.getTaskDescription(), "help": f"Actions: {forms}."}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """The reward is the change in the score, which is 100 for a solved task and -100 for a failed one."""
        with self._translate_errors():
            simulator = self._simulator
            observation, before = simulator.step(action.lower().encode(errors="replace").decode()), self._score
            self._score = round(100 * simulator.getScore())
            ended = simulator.getCompleted() or self._score < 0
            info: dict[str, Any] = {"score": self._score, "success": ended and self._score > _SUCCESS_ABOVE}
            if self._lists_actions:
                info["actions"] = self._strings(simulator.getValidActionObjectCombinations())
            return observation.strip(), self._score - before, ended, simulator.getNumMoves() > _MAX_MOVES, info

    def _load(self, task: dict[str, Any], gold: bool = False) -> None:
        self.check_task(task)
        self._simulator.load(task["sub_task_name"], whole_number(task["variation_idx"]), _SIMPLIFICATIONS, gold)

    def _strings(self, java_list: Any) -> list[str]:
        """Fetches a Java list of strings in one request, and frees it."""
        joined = self._gateway.jvm.java.lang.String.join("\n", java_list)
        self._gateway.detach(java_list)
        return list(filter(None, joined.split("\n")))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turns py4j's errors into ours. A JVM that has gone is not the model's fault."""
        from py4j.protocol import Py4JError, Py4JJavaError

        try:
            yield
        except Py4JJavaError as error:
            raise RuntimeError(f"ScienceWorld failed: {error!s:.500}") from None
        except (Py4JError, OSError) as error:
            raise ToolUnavailableError(f"ScienceWorld's JVM has gone: {error}") from None


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
