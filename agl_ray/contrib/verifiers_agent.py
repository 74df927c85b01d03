"""An agent for a verifiers environment. That package's pins conflict with ours, so it has its own Python."""

import asyncio
import json
import multiprocessing.connection
import os
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from agl_ray.config.schema import Count, Section, Text
from agl_ray.config.sources import FIRST_HELD_OUT_SEED
from agl_ray.contrib.settings import read_agent_config, seed_of
from agl_ray.emitter import emit_reward
from agl_ray.litagent import LitAgent
from agl_ray.types import LLM, AttemptedRollout, InputError, NamedResources, ToolUnavailableError
from agl_ray.types.errors import RewardError
from agl_ray.utils.processes import kill_tree

Json = dict[str, Any]
_PROGRAM = Path(__file__).with_name("verifiers_program.py")
_START_S, _CLEAN_UP_S = 900, 10  # a taskset may download its data at the start
_TOTAL = "total"


class VerifiersConfig(Section):
    python: Text
    env: dict[str, Any]
    limit: Count | None = None


class VerifiersAgent(LitAgent[Any]):
    """A task is `{"seed": n}`. Training counts from the start of the taskset, and validation from its end."""

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        settings = read_agent_config(VerifiersConfig, config)
        # Not resolved: a virtual environment's Python is a link to one that lacks its packages.
        self.config = settings.model_copy(update={"python": str(Path(settings.python).expanduser().absolute())})

    @contextmanager
    def task_checker(self) -> Iterator[Callable[[Any], None]]:
        with closing(_Program(self.config)) as program:
            size = program.size
        seeds_by_place: dict[int, int] = {}

        def check(task: Any) -> None:
            if seeds_by_place.setdefault(_place_of(task, size), task["seed"]) != task["seed"]:
                raise ValueError(f"it is a training task too. The taskset has {size} tasks for both, so lower `seeds`")

        yield check

    async def rollout_async(self, task: Any, resources: NamedResources, rollout: AttemptedRollout) -> None:
        llm = resources["main_llm"]
        assert isinstance(llm, LLM)
        program = await asyncio.to_thread(_shared_program, self.config)
        endpoint = {"url": llm.endpoint, "api_key": llm.api_key or "unused", "model": llm.model}
        answer = await program.run_episode(endpoint | {"place": _place_of(task, program.size)})
        if error := answer.get("error"):
            raise _kind_of(error)(f"{error['type']}: {error['message']:.2000}")
        if not (rewards := answer["rewards"]):
            raise RewardError("The environment gave no reward. Give its task a @vf.reward, or a judge.")
        total = sum(score * weight for score, weight in rewards.values())
        parts = {f"own_{name}" if name == _TOTAL else name: score for name, (score, _) in rewards.items()}
        emit_reward(parts | {_TOTAL: total}, primary_key=_TOTAL)


def _place_of(task: Any, size: int) -> int:
    is_held_out, count = divmod(seed_of(task), FIRST_HELD_OUT_SEED)
    if count >= size or is_held_out > 1:
        raise ValueError(f"the taskset has only {size} tasks, so lower `seeds`")
    return size - 1 - count if is_held_out else count


def _kind_of(error: Json) -> type[Exception]:
    """Whose fault it is: the model's, that of the reward's code, or nobody's."""
    is_refused_request = error["type"] == "ProviderError" and 400 <= (error["status"] or 0) < 429
    if is_refused_request or error["type"] in ("HarnessError", "TimeoutError"):
        return RuntimeError
    return RewardError if error["type"] in ("TaskError", "EnvError") else ToolUnavailableError


class _Program:
    """A running `verifiers_program`. It ends when it is closed, or when this process does."""

    def __init__(self, config: VerifiersConfig) -> None:
        # Ours would put our packages before its own.
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command, pipe = [str(config.python), "-P", str(_PROGRAM)], subprocess.PIPE
        try:
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables, encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"agent_config.python: {config.python} cannot be run ({error.strerror}). "
                "Name the Python of an environment that has verifiers and your taskset."
            ) from None
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers, self._sending = self._process.stdin, self._process.stdout, threading.Lock()
        self._waiting: dict[str, Future[Json]] = {}
        self.has_ended = False
        self._send(config.model_dump())
        first = self._first_answer()
        if "refusal" in first:
            self.close()
            raise InputError(f"agent_config: verifiers cannot start: {first['refusal'].rstrip('.')}.")
        self.size: int = first["tasks"]
        threading.Thread(target=self._read_answers, name="agl-verifiers", daemon=True).start()

    async def run_episode(self, request: Json) -> Json:
        name = uuid.uuid4().hex
        self._waiting[name] = future = Future[Json]()
        try:
            self._send(request | {"id": name})
            answer = {} if self.has_ended else await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self._send({"id": name})
            raise
        finally:
            del self._waiting[name]
        if not answer:
            raise ToolUnavailableError("The process of the verifiers environment has ended.")
        return answer

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._requests.close()
        try:
            self._process.wait(_CLEAN_UP_S)
        except subprocess.TimeoutExpired:
            kill_tree(self._process.pid)
            self._process.wait()

    def _first_answer(self) -> Json:
        if not multiprocessing.connection.wait([self._answers.fileno()], _START_S):
            return {"refusal": f"the taskset did not load in {_START_S} s. Load it once by hand, to see where it waits"}
        return dict(json.loads(self._answers.readline() or '{"refusal": "its Python ended at once"}'))

    def _send(self, message: Json) -> None:
        with self._sending, suppress(BrokenPipeError):  # the reader tells those who wait
            print(json.dumps(message), file=self._requests, flush=True)

    def _read_answers(self) -> None:
        try:
            for answer in map(json.loads, self._answers):
                self._settle(answer.get("id"), answer)
        finally:
            self.has_ended = True
            for name in list(self._waiting):
                self._settle(name, {})

    def _settle(self, name: str, answer: Json) -> None:
        with suppress(KeyError, InvalidStateError):  # its rollout was cancelled
            self._waiting[name].set_result(answer)


_programs: dict[str, _Program] = {}  # a worker's rollouts share one, since it takes seconds to start
_starting = threading.Lock()


def _shared_program(config: VerifiersConfig) -> _Program:
    with _starting:
        if (key := config.model_dump_json()) not in _programs or _programs[key].has_ended:
            try:
                _programs[key] = _Program(config)
            except InputError as error:  # on another node, perhaps
                raise ToolUnavailableError(str(error)) from None
        return _programs[key]
