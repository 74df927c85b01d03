"""Resources: versioned sets of endpoints and prompts."""

import secrets
import time
from typing import Unpack

from agl_ray.store.database import Database
from agl_ray.store.paging import Page, contains, equals, query_table
from agl_ray.types import NamedResources, PaginatedResult, ResourcesUpdate


def add_resources(db: Database, resources: NamedResources) -> ResourcesUpdate:
    return update_resources(db, f"rs-{secrets.token_hex(6)}", resources)


def update_resources(db: Database, resources_id: str, resources: NamedResources) -> ResourcesUpdate:
    """Stores the resources under the caller's id, as the latest."""
    old, now = get_resources_by_id(db, resources_id), time.time()
    update = ResourcesUpdate(
        resources_id=resources_id,
        create_time=old.create_time if old else now,
        update_time=now,
        version=old.version + 1 if old else 1,
        resources=resources,
    )
    if not db.insert("resources", update.model_dump(), skip_duplicate=True):
        db.update("resources", update.model_dump(), resources_id=resources_id)
    return update


def get_resources_by_id(db: Database, resources_id: str) -> ResourcesUpdate | None:
    row = db.one("SELECT * FROM resources WHERE resources_id = ?", resources_id)
    return ResourcesUpdate(**row) if row else None


def get_latest_resources(db: Database) -> ResourcesUpdate | None:
    resources_id = latest_resources_id(db)
    return None if resources_id is None else get_resources_by_id(db, resources_id)


def latest_resources_id(db: Database) -> str | None:
    return db.value("SELECT resources_id FROM resources ORDER BY update_time DESC, rowid DESC LIMIT 1")


def query_resources(
    db: Database, *, resources_id: str | None = None, resources_id_contains: str | None = None, **page: Unpack[Page]
) -> PaginatedResult[ResourcesUpdate]:
    filters = [equals("resources_id", resources_id), contains("resources_id", resources_id_contains)]
    fields, build = ResourcesUpdate.model_fields, ResourcesUpdate.model_validate
    return query_table(db, "resources", fields, build, filters, "and", page)
