"""The web page: its files, and the routes under /dashboard/api that it reads. It never writes."""

import asyncio
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agl_ray.traces.views import RolloutView, as_episode
from agl_ray.types import InputError, RolloutMode, RolloutStatus
from agl_ray.types.errors import UnknownIdError
from agl_ray.types.training import Metrics
from agl_ray.utils import access
from agl_ray.utils.access import Refusal
from agl_ray.utils.http import strict_json

MOST_POINTS = 400  # of a curve
MOST_TASKS = 200  # that a comparison lists as better, and as worse
_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; "
    "require-trusted-types-for 'script'",  # so no text can be parsed as HTML, even by mistake
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class RolloutReader(Protocol):
    """The store's queries that the page uses. The store serves the page, so it cannot be imported here."""

    async def find_rollouts(self, run_id: str | None) -> dict[str, Any]: ...

    async def find_same_task(self, rollout_id: str) -> list[dict[str, Any]]: ...

    async def get_rollout_view(self, rollout_id: str) -> RolloutView: ...

    async def get_images(self, digests: Sequence[str]) -> dict[str, str]: ...

    async def get_activity(self) -> dict[str, Any]: ...


class RunView(Protocol):
    """A run as the page reads it."""

    @property
    def name(self) -> str: ...

    @property
    def run_id(self) -> str | None:
        """None stands for all that the store holds."""

    def reading(self) -> AbstractAsyncContextManager[RolloutReader]: ...

    async def steps(self) -> list[Metrics]: ...

    async def model(self) -> str | None:
        """The model whose tokenizer decodes the run's tokens."""

    async def findings(self) -> Sequence[object] | None:
        """None without the run's config."""

    async def settings(self) -> dict[str, Any] | None:
        """Likewise."""

    async def compare(self, own_step: int | None, other: Any, other_step: int | None) -> dict[str, Any]:
        """The report of `agl compare`, with this run as A and the view `other` as B."""

    async def health(self) -> dict[str, Any]: ...


class _Query(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    run: str | None = None
    id: str = ""
    group_id: str | None = None
    step: int | None = Field(None, ge=0, lt=2**62)
    mode: RolloutMode | None = None
    status: RolloutStatus | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    text: str | None = Field(None, max_length=1000)
    text_in: Literal["task", "prompt", "reply", "error"] | None = None
    source: str | None = Field(None, max_length=64)
    sort: Literal["reward", "-reward", "advantage", "-advantage"] | None = None
    before: int | None = Field(None, ge=0, lt=2**62)
    skip: int = Field(0, ge=0, lt=2**62)
    against: str | None = None  # these three are for a comparison, in which `run` is B
    step_a: int | None = Field(None, ge=0)
    step_b: int | None = Field(None, ge=0)


def dashboard_app(views: Sequence[RunView], token: str | None) -> Starlette:
    async def fixed() -> Sequence[RunView]:
        return views

    return Starlette(routes=dashboard_routes(fixed, token))


def dashboard_routes(list_views: Callable[[], Awaitable[Sequence[RunView]]], token: str | None) -> list[Route]:
    files = {file.name: file for file in _STATIC.iterdir()}

    async def static(request: Request) -> Response:
        if not (file := files.get(request.path_params.get("name", "index.html"))):
            return Response("There is no such file.", 404)
        return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.suffix])

    async def api(request: Request) -> Response:
        try:
            access.check(request.headers, token)
            query = _Query.model_validate({key: value for key, value in request.query_params.items() if value})
            return _json(await _answer(request.path_params["name"], _by_name(await list_views()), query))
        except ValidationError as error:
            problem = error.errors()[0]
            return _json({"detail": "{loc[0]}: {msg}.".format(**problem), "field": problem["loc"][0]}, 400)
        except Refusal as error:
            return _json({"detail": str(error)}, error.status)
        except (UnknownIdError, InputError, ConnectionError) as error:
            return _json({"detail": str(error)}, 404 if isinstance(error, UnknownIdError) else 503)

    return [Route("/", static), Route("/dashboard/api/{name}", api), Route("/dashboard/{name}", static)]


def _by_name(views: Sequence[RunView]) -> dict[str, RunView]:
    named: dict[str, RunView] = {}
    for place, view in enumerate(views, 1):
        named[f"{view.name} ({place})" if view.name in named else view.name] = view
    return named


async def _answer(name: str, views: dict[str, RunView], query: _Query) -> Any:
    if name == "runs":
        return list(views)
    view = _view(views, query.run or next(iter(views)))
    if name == "curves":
        return _curves(await view.steps())
    if name == "health":
        return await _health(view)
    if name == "settings":
        return await view.settings()
    if name == "comparison":
        return await _comparison(_view(views, query.against) if query.against else view, view, query)
    async with view.reading() as store:
        if name == "rollouts":
            return await store.find_rollouts(
                view.run_id, **query.model_dump(exclude={"run", "id", "against", "step_a", "step_b"})
            )
        if name == "same-task":
            return await store.find_same_task(query.id)
        if name == "image":
            return (await store.get_images([query.id])).get(query.id)
        if name == "episode":
            return await _with_token_texts(as_episode(await store.get_rollout_view(query.id)), view)
    raise Refusal(404, "There is no such route.")


def _view(views: dict[str, RunView], name: str) -> RunView:
    if name not in views:
        raise UnknownIdError(f"run: there is no run {name!r} here, only {', '.join(views)}.")
    return views[name]


async def _comparison(a: RunView, b: RunView, query: _Query) -> dict[str, Any]:
    """With the steps that can be chosen, which the page needs most when these two cannot be compared."""
    choices = [[step["step"] for step in await view.steps() if "val/reward" in step] for view in (a, b)]
    try:
        report = await a.compare(query.step_a, b, query.step_b)
    except InputError as error:
        return {"choices": choices, "refusal": str(error)}
    counts = {kind: len(report[kind]) for kind in ("better", "worse")}
    return report | {"choices": choices, "counts": counts} | {kind: report[kind][:MOST_TASKS] for kind in counts}


def _curves(steps: Sequence[Metrics]) -> dict[str, Any]:
    """For each key, (step, value). A long curve has the means of equal spans, each at its last step."""
    points = defaultdict(list)
    for step in steps:
        for key in step.keys() - {"step"}:
            points[key].append((step["step"], step[key]))

    def thinned(curve: list[tuple[float, float]]) -> list[tuple[float, float]]:
        width = math.ceil(len(curve) / MOST_POINTS)
        spans = (curve[first : first + width] for first in range(0, len(curve), width))
        return [(span[-1][0], statistics.fmean(value for _, value in span)) for span in spans]

    timed = [step for step in steps if "time/step_s" in step]
    validated = [step for step in steps if "val/reward" in step]
    return {
        "curves": {key: thinned(points[key]) for key in sorted(points)},
        "last": timed[-1] if timed else None,
        "validations": validated[:1] + validated[1:][-1:],  # the first and the newest
    }


async def _health(view: RunView) -> dict[str, Any]:
    health, restarts = await view.health(), defaultdict[str, float](int)
    for step in await view.steps():
        for key in step.keys() & {f"restarts/{role}" for role in ("store", "proxy", "sampler", "worker", "learner")}:
            restarts[key.removeprefix("restarts/")] += step[key]
    try:
        findings = await view.findings()
        async with view.reading() as store:
            health |= await store.get_activity()
    except InputError as error:  # the curves are still worth showing
        findings, health["error"] = None, str(error)
    shown = None if findings is None else list(map(vars, findings))
    return health | {"findings": shown, "restarts": restarts}


async def _with_token_texts(episode: dict[str, Any], view: RunView) -> dict[str, Any]:
    from agl_ray.model.pieces import token_texts

    model = await view.model()
    for call in episode["calls"] if model else ():
        if "ids" in call:
            call["pieces"] = await asyncio.to_thread(token_texts, str(model), call["ids"])
    return episode


def _json(value: Any, status: int = 200) -> Response:
    return Response(strict_json(json.dumps(value)), status, _HEADERS, "application/json")
