"""The store: the durable record of rollouts, their spans and calls, and the steps that trained on them."""

from agl_ray.store.base import LightningStore
from agl_ray.store.client import LightningStoreClient
from agl_ray.store.server import LightningStoreServer
from agl_ray.store.sqlite import InMemoryLightningStore, LightningStoreThreaded, SqliteLightningStore

__all__ = [
    "InMemoryLightningStore",
    "LightningStore",
    "LightningStoreClient",
    "LightningStoreServer",
    "LightningStoreThreaded",
    "SqliteLightningStore",
]
