"""A read-only view of the store over HTTP."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query

from agl_ray.store.base import LightningStore


def store_routes(store: LightningStore) -> APIRouter:
    routes = APIRouter(prefix="/v1/agl")

    @routes.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @routes.get("/statistics")
    async def statistics() -> dict[str, Any]:
        return await store.statistics()

    @routes.get("/rollouts", response_model=None)
    async def rollouts(
        limit: Annotated[int, Query(ge=0, le=1000)] = 100, offset: Annotated[int, Query(ge=0, lt=2**63)] = 0
    ) -> Any:
        return vars(await store.query_rollouts(limit=limit, offset=offset))

    @routes.get("/rollouts/{rollout_id}", response_model=None)
    async def rollout(rollout_id: str) -> Any:
        if found := await store.get_rollout_by_id(rollout_id):
            return found
        raise HTTPException(404, f"rollout_id: there is no rollout {rollout_id!r}.")

    return routes
