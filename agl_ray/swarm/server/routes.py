"""The swarm's HTTP routes. Each takes a JSON object, and is safe to send twice with the same `request_id`."""

import asyncio
import hashlib
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agl_ray.store.wire import name_the_field
from agl_ray.swarm.job import JobValues
from agl_ray.swarm.records import LONGEST_WAIT_S, WorkflowOutput
from agl_ray.swarm.server.relay import Relay, key_digest
from agl_ray.swarm.server.scheduler import RunScheduler
from agl_ray.traces.rewards import MAX_REWARD
from agl_ray.training.sources.swarm import ServedRun
from agl_ray.types.errors import UnknownIdError
from agl_ray.types.rollouts import MAX_TASK_BYTES, encode_task
from agl_ray.types.statuses import Fault
from agl_ray.utils import access
from agl_ray.utils.access import Refusal
from agl_ray.utils.http import read_body

logger = logging.getLogger(__name__)
Json = dict[str, Any]
_Name = Annotated[str, Field(max_length=200)]
_POLL_S = 0.2
_ROUTES = (
    "sync_train_config", "start_engine", "stop_engine", "get_engine_status", "get_rollout_stat",
    "claim_episode", "end_episode", "fail_episode", "abort_episode", "can_continue_episode",
)  # fmt: skip


class _Empty(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Sync(_Empty):
    job: JobValues


class _Start(_Empty):
    job: JobValues | None = None
    force_restart: bool = False
    request_id: _Name | None = None


class _Claim(_Empty):
    job: JobValues | None = None  # for a server that was restarted
    client_uuid: _Name = ""
    request_id: _Name = Field(default_factory=secrets.token_hex)
    episode_type: Literal["train", "eval"] = "train"
    discard_episode_timeout: Annotated[float, Field(ge=0.1, le=1e9)] = 600


class _OfEpisode(_Empty):
    client_uuid: _Name = ""
    episode_uuid: _Name


class _Abort(_OfEpisode):
    reason: Annotated[str, Field(min_length=1, max_length=2000)] = "The client aborted it."


class _End(_OfEpisode):
    request_id: _Name = Field(default_factory=secrets.token_hex)
    task: Any
    workflow_output: WorkflowOutput


class _Fail(_OfEpisode):
    request_id: _Name = Field(default_factory=secrets.token_hex)
    task: Any
    error: Annotated[str, Field(min_length=1, max_length=2000)]
    fault: Fault | None = None


class SwarmRoutes:
    """Each of `_ROUTES` is handled by the method of that name. Its `body` says what the route takes."""

    def __init__(self, scheduler: RunScheduler) -> None:
        self.last_request = time.monotonic()
        self._scheduler, self._token = scheduler, access.token()
        self._claims = asyncio.Lock()  # so that only one waiting client at a time polls the store

    def app(self) -> Starlette:
        routes = [self._route(getattr(self, name)) for name in _ROUTES]
        relay = Relay(self._scheduler)
        health = Route("/health", lambda _: JSONResponse({"status": "ok"}))
        not_found = {"detail": "There is no such route. A model's base URL ends in /v1.", "code": None}
        unknown = Route("/{path:path}", lambda _: JSONResponse(not_found, 404), methods=["GET", "POST"])
        return Starlette(routes=[Route("/v1/{path:path}", relay), health, *routes, unknown], lifespan=relay.lifespan)

    def _route(self, handler: Callable[[Any, Request], Awaitable[Json]]) -> Route:
        kind: type[_Empty] = handler.__annotations__["body"]

        async def endpoint(request: Request) -> Response:
            try:
                access.check(request.headers, self._token)
                self.last_request = time.monotonic()
                fields = from_json(await read_body(request, MAX_TASK_BYTES) or b"{}", allow_inf_nan=False)
                return JSONResponse(await handler(kind.model_validate(fields), request))
            except Exception as error:
                return self._refuse(error)

        reads = handler.__name__.startswith("get_")
        return Route(f"/{handler.__name__}", endpoint, methods=["GET", "POST"] if reads else ["POST"])

    def _refuse(self, error: Exception) -> Response:
        if isinstance(error, ValueError):
            detail = name_the_field(error) if isinstance(error, ValidationError) else str(error)
            error = Refusal(404 if isinstance(error, UnknownIdError) else 400, detail)
        elif not isinstance(error, Refusal):
            # The store is restarting, or the run ended under the request.
            is_temporary = isinstance(error, ConnectionError) or not self._scheduler.served_run
            if not is_temporary:
                logger.error("The swarm server could not answer a request.", exc_info=error)
            error = Refusal(503 if is_temporary else 500, f"The server failed: {error!r}")
        headers = {"Retry-After": "1"} if error.status in (429, 503) else None
        return JSONResponse({"detail": str(error), "code": error.code}, error.status, headers)

    def _served_run(self) -> ServedRun:
        scheduler = self._scheduler
        if run := scheduler.served_run:
            return run
        if scheduler.run_request:
            raise Refusal(503, "The run is starting or stopping.", code="booting")
        if scheduler.ending:
            raise Refusal(409, scheduler.ending, code="stopped")
        raise Refusal(503, "No run has started. Waiting for a client to start one with its job.", code="offline")

    async def sync_train_config(self, body: _Sync, request: Request) -> Json:
        return {"notices": self._scheduler.sync(body.job)}

    async def start_engine(self, body: _Start, request: Request) -> Json:
        notices = self._scheduler.start(body.job, body.force_restart, body.request_id)
        return {"notices": notices, "job": self._scheduler.job}

    async def stop_engine(self, body: _Empty, request: Request) -> Json:
        self._scheduler.stop()
        return {}

    async def get_engine_status(self, body: _Empty, request: Request) -> Json:
        run_request, state, details = self._scheduler.run_request, "OFFLINE", {}
        if run_request:
            state = "WEIGHT_EXPORTING" if run_request.state.closing.is_set() else "BOOTING"
            config = run_request.config
            details = {"model": config.model.name, "batch_size": config.train.batch_size}
            details["num_repeat"] = config.algorithm.group_size
        if run_request and (run := run_request.state.run):
            pool = await run.pool()
            details |= {"step": pool.version, "run_dir": str(run.folder)}
            if state == "BOOTING" and pool.learning:
                state = "WEIGHT_SYNCING"
            elif state == "BOOTING":
                state = "ROLLING_POST" if run.rule.why_ready(pool) else "ROLLING"
        ending = None if run_request else self._scheduler.ending
        return {"engine_status": f"ENGINE.{state}", "ending": ending, **details}

    async def get_rollout_stat(self, body: _Empty, request: Request) -> Json:
        if not (run := self._scheduler.served_run):
            return {}
        pool = await run.pool()
        return {
            "step": pool.version,
            "running_episodes": pool.open,
            "completed_episodes": pool.waiting,
            "unusable_episodes": pool.unusable,
            "completed_tasks": run.rule.whole_groups(pool),
            "completed_task_target": run.rule.batch_size,
        }

    async def claim_episode(self, body: _Claim, request: Request) -> Json:
        scheduler = self._scheduler
        can_start = body.job or scheduler.synced or scheduler.settings.names_model
        if can_start and not (scheduler.run_request or scheduler.ending):
            scheduler.start(body.job)
        key = f"agl-{secrets.token_urlsafe(24)}"
        deadline = time.monotonic() + LONGEST_WAIT_S
        async with self._claims:
            while not await request.is_disconnected():  # a client that was killed while it waited gets no episode
                run = self._served_run()
                mode = "train" if body.episode_type == "train" else run.eval_mode
                claim = body.client_uuid, body.request_id, key_digest(key), mode, body.discard_episode_timeout
                closing = scheduler.run_request is None or scheduler.run_request.state.closing.is_set()
                if not closing and (name := await run.claim(*claim)):
                    url = f"{request.base_url}v1"
                    return {"episode_uuid": name, "base_url": url, "api_key": key, "job": scheduler.job}
                if time.monotonic() > deadline:
                    break
                await asyncio.sleep(_POLL_S)
        raise Refusal(429, "A step is being learned, or swarm.max_episodes are open. Ask again.", code="busy")

    async def end_episode(self, body: _End, request: Request) -> Json:
        output = body.workflow_output
        metrics = {
            name: float(value)
            for name, value in ({"success": output.is_success} | output.log_metrics).items()
            if isinstance(value, int | float) and abs(value) <= MAX_REWARD
        }
        calls = await self._end(body, output.reward, output.model_dump(exclude={"reward"}), metrics)
        notices = {
            "An episode made no call with its key, so it is neither trained on nor scored.": not calls,
            "An episode ended without a reward, so it counts as failed.": output.reward is None,
            "Only the numbers in log_metrics are averaged.": output.log_metrics.keys() - metrics.keys(),
        }
        return {"calls": calls, "notices": [notice for notice, holds in notices.items() if holds]}

    async def fail_episode(self, body: _Fail, request: Request) -> Json:
        calls = await self._end(body, reward=None, details={}, metrics={})
        view = await self._served_run().store.get_rollout_view(body.episode_uuid)
        return {"calls": calls, "counted": view.ending != "lost"}

    async def _end(self, body: _End | _Fail, reward: float | None, details: Json, metrics: dict[str, float]) -> int:
        """Ends the episode in the store. Returns how many model calls it made."""
        store, ids = self._served_run().store, (body.episode_uuid, body.client_uuid)
        for name, value in (("task", body.task), ("workflow_output", details)):
            try:
                encode_task(value)
            except ValueError as problem:
                raise ValueError(f"{name}: {problem}.") from None
        task = body.task, _task_id(body.task)
        error, fault = (body.error, body.fault) if isinstance(body, _Fail) else (None, None)
        calls = await store.end_episode(*ids, body.request_id, *task, reward, details, metrics, error, fault)
        if calls is None:
            raise Refusal(410, f"The episode {body.episode_uuid} {await store.why_episode_is_over(*ids)}.")
        return calls

    async def abort_episode(self, body: _Abort, request: Request) -> Json:
        await self._served_run().store.abort_episode(body.episode_uuid, body.client_uuid, body.reason)
        return {}

    async def can_continue_episode(self, body: _OfEpisode, request: Request) -> Json:
        with suppress(UnknownIdError):
            over = await self._served_run().store.why_episode_is_over(body.episode_uuid, body.client_uuid)
            return {"can_continue": over is None}
        return {"can_continue": False}


def _task_id(task: Any) -> str:
    given = task.get("task_id") if isinstance(task, dict) else None
    if given is not None and given != "":
        return str(given)
    return hashlib.sha256(json.dumps(task, sort_keys=True).encode()).hexdigest()
