"""ScienceWorld on the Gymnasium interface.

It runs the simulator of the `scienceworld` package, but not through that package's wrapper. That one leaves the JVM's
port open to any local user, lets its heap grow past a gigabyte, and fetches every valid action singly, at each step.
"""

import shutil
import subprocess
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

from agl_ray.contrib.environments import whole_number
from agl_ray.types import InputError, ToolUnavailableError

_JAVA_OPTIONS = ["-Xmx1g", "-Xms64m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
# The simulator walks its objects in the order of their identity hashes. With one hash for all, a replay is exact.
_JAVA_OPTIONS += ["-XX:+UnlockExperimentalVMOptions", "-XX:hashCode=2"]
_SIMPLIFICATIONS = "easy"
_MAX_MOVES = 100  # of the simulator's clock, on which `wait` takes ten
_SUCCESS_ABOVE = 70


class ScienceWorld:
    """A ScienceWorld simulator in a JVM that ends with this process. A task has `sub_task_name` and `variation_idx`."""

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
