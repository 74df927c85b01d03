"""The store: the durable record of rollouts, their spans and calls, and the steps that trained on them."""

from agl_ray.store.base import LightningStore
from agl_ray.store.client_server import LightningStoreClient, LightningStoreServer
from agl_ray.store.memory import InMemoryLightningStore, LightningStoreThreaded
from agl_ray.store.sqlite import SqliteLightningStore

__all__ = [
    "InMemoryLightningStore",
    "LightningStore",
    "LightningStoreClient",
    "LightningStoreServer",
    "LightningStoreThreaded",
    "SqliteLightningStore",
]
