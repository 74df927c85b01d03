"""Runs the episodes of a verifiers environment. It runs in that package's own Python, and imports none of ours.

Each line of its input and output is JSON. It reads the settings, and answers with the number of tasks. From then on it
reads requests for episodes, and answers each with its rewards. It ends when its input closes.
"""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TextIO

Json = dict[str, Any]
_VERSION = "0.4."  # the functions below replace parts that are not public
_INFERENCE_DOMAIN, _SANDBOX_DOMAIN = "pinference.ai", "primeintellect.ai"


class Episodes:
    """An environment with local defaults, and its tasks."""

    def __init__(self, settings: Json) -> None:
        import verifiers.v1 as vf

        config = _with_local_defaults(vf.resolve_env_config(json.loads(json.dumps(settings["env"]))), settings["env"])
        self._policy = _role_of_policy(config)
        _refuse_default_judges(config, settings["env"])
        self.env = vf.load_environment(config)
        taskset = self.env.taskset.take(settings["limit"]) if settings["limit"] else self.env.taskset
        if not taskset.bounded:
            raise ValueError("this taskset has no end. Set agent_config.limit to the number of tasks to take from it")
        self.tasks = list(taskset)
        self.clients: dict[str, Any] = {}  # by their URL, for the episodes that are running

    async def run(self, request: Json) -> Json:
        import verifiers.v1 as vf
        from verifiers.v1.clients.eval import EvalClient

        config = vf.EvalClientConfig(base_url=request["url"], api_key_var="")
        self.clients[config.base_url] = client = EvalClient(config)
        client.api_key = request["api_key"]
        try:
            episode = await self.env.run_episode(
                self.tasks[request["place"]], vf.ModelContext(request["model"], config)
            )
        finally:
            await self.clients.pop(config.base_url).close()
        if not episode.ok:
            # An error in one agent's run is the cause of any that the environment raises after it.
            errors = [trace.last_error for trace in episode.traces if not trace.ok] + episode.errors
            error = next(filter(None, errors), None)
            if error is None:
                return {"error": {"type": "TimeoutError", "message": "the episode ran out of time", "status": None}}
            return {"error": {"type": error.type, "message": error.message, "status": error.status_code}}
        if len(own := [trace for trace in episode.traces if trace.agent.name == self._policy]) != 1:
            message = f"it ran the agent {self._policy} {len(own)} times, and a rollout has one reward"
            return {"error": {"type": "EnvError", "message": message, "status": None}}
        return {"rewards": {name: (each.score, each.weight) for name, each in own[0].rewards.items() if each}}


def _with_local_defaults(config: Any, written: Json) -> Any:
    """An agent runs on this machine, unless the user names its runtime. There it gets no shell unless they ask."""
    from verifiers.v1.configs.agent import agent_config_fields
    from verifiers.v1.harnesses.null.harness import NullHarnessConfig
    from verifiers.v1.runtimes import SubprocessConfig, runtime_is_local
    from verifiers.v1.utils.loaders import harness_class

    changed = {}
    for role, agent in agent_config_fields(config).items():
        if "type" in ((written.get(role) or {}).get("runtime") or {}):
            continue
        runtime = agent.runtime if runtime_is_local(agent.runtime) else SubprocessConfig()
        harness = config.agent_harnesses()[role]
        if isinstance(runtime, SubprocessConfig):
            if agent.harness is None and harness.id == "bash":
                harness = NullHarnessConfig(id="null")
            if harness_class(harness.id).EXECUTES_CODE:
                raise ValueError(
                    f"the harness {harness.id} runs code that the model writes. Set agent_config.env.{role}.runtime to "
                    "{type: docker}, or to {type: subprocess} to allow that on this machine"
                )
        changed[role] = agent.model_copy(update={"runtime": runtime, "harness": harness})
    return config.model_copy(update=changed)


def _role_of_policy(config: Any) -> str:
    from verifiers.v1.configs.agent import agent_config_fields

    roles = [role for role, agent in agent_config_fields(config).items() if agent.model is None]
    if len(roles) != 1:
        raise ValueError(
            f"just one agent may name no model, and be trained, but these do: {', '.join(roles) or 'none'}. "
            "Give each of the others a model, as in agent_config.env.user.model, and declare it under `models`"
        )
    return str(roles[0])


def _is_primes(host: str, written: Json) -> bool:
    """Whether that is a host of verifiers' makers which the user has not asked for."""
    text = json.dumps(written)
    serves_named_runtime = host.endswith(_SANDBOX_DOMAIN) and '"type": "prime"' in text
    return host.endswith((_SANDBOX_DOMAIN, _INFERENCE_DOMAIN)) and host not in text and not serves_named_runtime


def _refuse_default_judges(config: Any, written: Json) -> None:
    from httpx import URL

    for judge in config.taskset.task.judges:
        if _is_primes(host := URL(judge.base_url).host, written):
            raise ValueError(
                f"the judge {judge.id} would send the episodes to {host}. "
                "Give it a base_url under agent_config.env.taskset.task.judges"
            )


@contextmanager
def _without_remote_defaults(written: Json) -> Iterator[None]:
    """For what the config does not show: a judge that a task builds for itself, and the installers of a harness."""
    import httpx
    from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
    from verifiers.v1.runtimes import SubprocessRuntime

    stock_send, stock_prepare = httpx.AsyncClient.send, SubprocessRuntime.prepare_uv_script

    async def send(client: httpx.AsyncClient, request: httpx.Request, **options: Any) -> httpx.Response:
        if _is_primes(request.url.host, written):
            from openai import OpenAIError  # the SDK passes this one on, and hides the message of any other

            raise OpenAIError(f"nothing is sent to {request.url.host} unless agent_config.env names that host")
        return await stock_send(client, request, **options)

    async def prepare(runtime: Any, script: str | bytes, *arguments: Any, **options: Any) -> list[str]:
        if script == CHAT_PROGRAM_SOURCE:  # it needs nothing that verifiers does not, so nothing is installed
            return [sys.executable, chat_program.name]
        if not shutil.which("uv"):
            raise RuntimeError("it needs uv, which verifiers would download. Install uv beside verifiers")
        return list(await stock_prepare(runtime, script, *arguments, **options))

    # These last as long as this process, which runs nothing else.
    httpx.AsyncClient.send = send  # type: ignore[method-assign, assignment]
    SubprocessRuntime.prepare_uv_script = prepare
    with tempfile.NamedTemporaryFile("w", suffix=".py", encoding="utf-8") as chat_program:
        chat_program.write(CHAT_PROGRAM_SOURCE)
        chat_program.flush()
        yield


def _use_clients_of(episodes: Episodes) -> None:
    """verifiers keeps a client for every URL that it has seen, and each rollout has a URL of its own."""
    from verifiers.v1.interception.server import InterceptionServer

    stock = InterceptionServer._client

    def client_for(server: Any, config: Any) -> Any:
        return episodes.clients.get(config.base_url) or stock(server, config)

    InterceptionServer._client = client_for


async def _serve(episodes: Episodes, requests: TextIO, answers: TextIO) -> None:
    running: dict[str, asyncio.Task[None]] = {}

    async def answer(request: Json) -> None:
        try:
            result = await episodes.run(request)
        except Exception as error:
            result = {"error": {"type": "EnvError", "message": repr(error), "status": None}}
        finally:
            del running[request["id"]]
        print(json.dumps({"id": request["id"]} | result), file=answers)

    async with episodes.env.serving():
        print(json.dumps({"tasks": len(episodes.tasks)}), file=answers)
        while line := await asyncio.to_thread(requests.readline):
            request = json.loads(line)
            if "place" in request:
                running[request["id"]] = asyncio.create_task(answer(request))
            elif request["id"] in running:  # a request without a place withdraws the episode
                running[request["id"]].cancel()
        for task in running.values():
            task.cancel()
        await asyncio.gather(*running.values(), return_exceptions=True)


def main() -> None:
    # The environment's own code must neither read our input nor print into our output.
    requests, answers = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", 1, encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    settings = json.loads(requests.readline())
    try:
        if not (found := version("verifiers")).startswith(_VERSION):
            raise ValueError(f"it needs verifiers {_VERSION}x, but {sys.executable} has {found}")
        with _without_remote_defaults(settings["env"]):
            _use_clients_of(episodes := Episodes(settings))
            asyncio.run(_serve(episodes, requests, answers))
    except Exception as error:
        with suppress(BrokenPipeError):
            print(json.dumps({"refusal": str(error) or repr(error)}), file=answers)


if __name__ == "__main__":
    main()
