"""The driver's side of the proxies: one at home, and one on each other node that has a worker."""

from collections.abc import Callable
from typing import Any

import ray

from agl_ray.cluster.failures import as_run_error


class Proxies:
    def __init__(self, start_actor: Callable[[int, str], Any], home: str) -> None:
        """`start_actor` takes an index and a node."""
        self._start_actor, self._home = start_actor, home
        self._actors = {home: start_actor(0, home)}

    async def home_url(self) -> str:
        with as_run_error("The proxy"):
            return await self._actors[self._home].ready.remote()

    async def nearer_urls(self, node: str) -> dict[str, str]:
        """Raises RayError if the node is lost meanwhile."""
        if node not in self._actors:
            self._actors[node] = self._start_actor(len(self._actors), node)
        url = await self._actors[node].ready.remote()
        return {await self.home_url(): url}

    def end(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor)
