"""An agent for an OpenEnv server. It speaks the server's protocol itself: the `openenv` package brings in Gradio."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import httpx

from agl_ray.config.schema import Count, Section, Url
from agl_ray.contrib.settings import read_agent_config
from agl_ray.emitter import emit_reward
from agl_ray.litagent import LitAgent
from agl_ray.types import LLM, AttemptedRollout, InputError, NamedResources, ToolUnavailableError

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

Json = dict[str, Any]
_LARGEST_MESSAGE = 2**24  # bytes
_LONGEST_PAUSE_S = 0.5  # between requests for a session


class OpenEnvConfig(Section):
    url: Url
    system_prompt: str = ""
    observation_field: str | None = None
    max_steps: Count = 30


class OpenEnvAgent(LitAgent[Any]):
    """A task holds the arguments of the environment's `reset`, such as `{"seed": n}`. Each reply is one action."""

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.config = read_agent_config(OpenEnvConfig, config)
        self._action: Json | None = None  # its JSON schema, once the server has been asked

    @contextmanager
    def task_checker(self) -> Iterator[Callable[[Any], None]]:
        try:
            schemas = self._schemas()
        except ToolUnavailableError as error:
            raise InputError(f"agent_config.url: {error} Start it first.") from None
        if (field := self.config.observation_field) and field not in (known := _fields(schemas["observation"])):
            raise InputError(f"agent_config.observation_field: an observation has {', '.join(known)}, and no {field}.")
        yield _check_task

    async def rollout_async(self, task: Any, resources: NamedResources, rollout: AttemptedRollout) -> None:
        from openai import AsyncOpenAI

        llm, settings = resources["main_llm"], self.config
        assert isinstance(llm, LLM)
        self._action = self._action or (await asyncio.to_thread(self._schemas))["action"]
        options: Json = {}
        if not (text_field := _only_text_field(self._action)):
            schema = self._action | {"properties": _fields(self._action)}
            options["response_format"] = {"type": "json_schema", "json_schema": {"name": "action", "schema": schema}}
        messages: Any = [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []
        async with (
            AsyncOpenAI(base_url=llm.endpoint, api_key=llm.api_key or "unused") as client,
            _episode(settings.url, task) as (session, state),
        ):
            for _ in range(settings.max_steps):
                messages.append({"role": "user", "content": (seen := self._as_text(state["observation"]))})
                response = await client.chat.completions.create(model=llm.model, messages=messages, **options)
                messages.append({"role": "assistant", "content": (reply := response.choices[0].message.content or "")})
                state = await _exchange(session, "step", {text_field: reply} if text_field else json.loads(reply))
                emit_reward(state["reward"] or 0.0, call=response, observation=seen)
                if state["done"]:
                    break

    def _schemas(self) -> Json:
        try:
            schemas = httpx.get(f"{self.config.url.rstrip('/')}/schema", timeout=30).raise_for_status().json()
            return {name: schemas[name] for name in ("action", "observation")}
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise ToolUnavailableError(f"no OpenEnv server answers there ({type(error).__name__}).") from None

    def _as_text(self, observation: Json) -> str:
        """Its metadata is never shown, since that may hold the solution."""
        field = self.config.observation_field
        shown = {name: each for name, each in observation.items() if name == field or not (field or name == "metadata")}
        value = next(iter(shown.values())) if len(shown) == 1 else shown
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _check_task(task: Any) -> None:
    if not isinstance(task, dict):
        raise ValueError('it must hold the arguments of the environment\'s reset, as {"seed": 7} does')


def _fields(schema: Json) -> Json:
    """Without those that every action or observation has."""
    return {name: each for name, each in schema["properties"].items() if name not in ("metadata", "done", "reward")}


def _only_text_field(action: Json) -> str | None:
    """If an action is just one free text, its name."""
    if len(fields := _fields(action)) != 1:
        return None
    ((name, schema),) = fields.items()
    return name if schema.get("type") == "string" and not schema.keys() & {"enum", "const", "pattern"} else None


class _ServerIsFull(Exception):
    pass


@asynccontextmanager
async def _episode(url: str, task: Json) -> AsyncIterator[tuple["ClientConnection", Json]]:
    """A session and its first state. It waits for one to be free, since many servers have only one."""
    from websockets import InvalidHandshake
    from websockets.asyncio.client import connect

    while True:
        try:
            session = await connect(f"ws{url.removeprefix('http').rstrip('/')}/ws", max_size=_LARGEST_MESSAGE)
        except (OSError, InvalidHandshake) as error:
            raise ToolUnavailableError(f"The OpenEnv server gave no session: {error}") from None
        async with session:
            try:
                first = await _exchange(session, "reset", task)
            except _ServerIsFull:
                await asyncio.sleep(random.uniform(0, _LONGEST_PAUSE_S))
                continue
            yield session, first
            return


async def _exchange(session: "ClientConnection", kind: str, data: Json) -> Json:
    from websockets import ConnectionClosed

    with suppress(ConnectionClosed):  # a server that is full says so, and closes at once
        await session.send(json.dumps({"type": kind, "data": data}))
    try:
        answer = json.loads(await session.recv())
    except ConnectionClosed as error:
        raise ToolUnavailableError(f"The OpenEnv server ended the session: {error}") from None
    if answer["type"] != "error":
        return dict(answer["data"])
    if answer["data"].get("code") == "CAPACITY_REACHED":
        raise _ServerIsFull
    # Before the first action, nothing can be the model's fault.
    problem = ToolUnavailableError if kind == "reset" else RuntimeError
    raise problem(f"The environment's {kind} failed: {answer['data']!s:.2000}")
