"""Passes an episode's model calls on to the proxy, so that clients need one port and the key names the episode."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import quote

import aiohttp
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from agl_ray.llm_proxy.chat import ChatError
from agl_ray.llm_proxy.routes import MAX_BODY_BYTES_WITH_IMAGES, RETRY_HEADER, error_response
from agl_ray.swarm.server.scheduler import RunScheduler
from agl_ray.training.sources.swarm import ServedRun
from agl_ray.types.training import OpenEpisode
from agl_ray.utils import access
from agl_ray.utils.access import Refusal
from agl_ray.utils.http import read_body, wait_for_disconnect

_BAD_KEY = "The API key is of no open episode: it has ended, has expired or never was. Begin another episode."
_PASSED_HEADERS = ("anthropic-version", RETRY_HEADER)
_RETURNED_HEADERS = (b"content-type", b"cache-control", b"retry-after")


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class Relay:
    """An ASGI app for the routes under /v1."""

    def __init__(self, scheduler: RunScheduler) -> None:
        self._scheduler, self._token = scheduler, access.token()

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as self._session:
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            access.refuse_web_pages(request.headers, self._token)
            await self._relay(request, send)
        except (ChatError, Refusal) as error:
            await error_response(request, error)(scope, receive, send)

    async def _relay(self, request: Request, send: Send) -> None:
        run, digests = self._scheduler.served_run, list(map(key_digest, access.shown_keys(request.headers)))
        if run is None and not self._scheduler.ending:
            raise ChatError(503, "not_ready", "The model is not being served yet.")
        episode = run and await self._touch(run, digests)
        if not (run and episode):
            raise Refusal(401, _BAD_KEY)
        if not set(request.scope["path"].split("/")).isdisjoint({".", ".."}):  # they would name another attempt
            raise Refusal(404, "There is no such route.")
        body = await read_body(request, MAX_BODY_BYTES_WITH_IMAGES)
        work = asyncio.create_task(self._forward(run, episode, request, body, send))
        hung_up = asyncio.create_task(wait_for_disconnect(request))
        try:
            while not (work.done() or hung_up.done()):
                done, _ = await asyncio.wait([work, hung_up], timeout=episode.idle_s / 4, return_when="FIRST_COMPLETED")
                if not done:  # an episode that waits for a reply is not idle
                    with suppress(ChatError):  # if the store stays down, the proxy tells the agent
                        await self._touch(run, digests)
            if work.done():
                work.result()
        finally:
            work.cancel()  # which hangs up on the proxy in turn, so that the reply is not trained on
            hung_up.cancel()

    async def _touch(self, run: ServedRun, digests: list[str]) -> OpenEpisode | None:
        try:
            for digest in digests:
                if episode := await run.store.touch_episode(run.run_id, digest):
                    return episode
        except Exception as error:
            raise ChatError(503, "store_error", f"The store does not answer: {error!r}") from None
        return None

    async def _forward(self, run: ServedRun, episode: OpenEpisode, request: Request, body: bytes, send: Send) -> None:
        attempt = f"/rollout/{episode.rollout_id}/attempt/{episode.attempt_id}"
        url = f"{run.proxy_url}{attempt}{quote(request.scope['path'])}"
        passed = {name: request.headers[name] for name in _PASSED_HEADERS if name in request.headers}
        try:
            response = await self._session.request(
                request.method, url, data=body, headers=access.bearer(self._token) | passed
            )
        except aiohttp.ClientError:
            await self._note_no_reply(run, episode)
            raise ChatError(503, "proxy_error", "The proxy does not answer. It may be restarting.") from None
        async with response:
            if response.status == 410:
                raise Refusal(401, _BAD_KEY)
            if response.status == 429:
                await self._note_no_reply(run, episode)
            returned = [(name, value) for name, value in response.raw_headers if name.lower() in _RETURNED_HEADERS]
            await send({"type": "http.response.start", "status": response.status, "headers": returned})
            try:
                async for data in response.content.iter_any():
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            except aiohttp.ClientError:
                await self._note_no_reply(run, episode)
                raise
            await send({"type": "http.response.body"})

    async def _note_no_reply(self, run: ServedRun, episode: OpenEpisode) -> None:
        """Records that a call got no reply, so that the episode is not blamed if it now fails."""
        ids = episode.rollout_id, episode.attempt_id
        notice = {"proxy_error": "A call got no reply. The proxy was restarting, or had too many calls."}
        await run.store.add_notices(*ids, await run.store.get_next_span_sequence_id(*ids), notice)
