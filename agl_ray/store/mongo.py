"""There is no MongoDB store. This says so to a program that asks for one."""

from typing import Any, NoReturn

NO_MONGO = (
    "agl-ray has no MongoDB store. Its SQLite store is durable: use SqliteLightningStore(path), "
    "or run `agl store --db FILE` and use LightningStoreClient."
)


def MongoLightningStore(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(NO_MONGO)
