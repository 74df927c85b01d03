"""A `ray://` client is outside the cluster, so its driver runs in an actor on the head node."""

import functools
import os
import pickle
import secrets
import sys
from collections.abc import Callable
from typing import Any

from agl_ray.runs.folder import HOSTED
from agl_ray.types import InputError


def is_client() -> bool:
    if "ray" in sys.modules:
        import ray

        if ray.is_initialized():
            return ray.util.client.ray.is_connected()
    return os.environ.get("RAY_ADDRESS", "").startswith("ray://")


def on_head(kind: type, *arguments: Any) -> tuple[Callable[..., Any], Callable[[], None]]:
    """Makes a `kind` there. Returns what calls its methods by name, and what ends it."""
    import ray
    from ray import cloudpickle
    from ray.exceptions import RayActorError, RayTaskError

    from agl_ray.training.backends.ray.placement import release
    from agl_ray.training.backends.ray.private_api import HEAD_NODE
    from agl_ray.training.backends.ray.watchdog import as_run_error

    if not ray.is_initialized():
        ray.init(log_to_driver=False)
    try:
        pickled = cloudpickle.dumps((kind, arguments))
    except Exception as error:
        raise InputError(
            f"Over ray://, the agent, the algorithm and the tasks are sent to the cluster, and one cannot be: {error}"
        ) from None
    actor_class: Any = ray.remote(_Host)
    actor = actor_class.options(num_cpus=0, resources={HEAD_NODE: 0.001}, max_concurrency=8).remote()
    mark = f"-hosted-{secrets.token_hex(4)}"

    @functools.cache
    def end() -> None:
        if ray.is_initialized():
            ray.kill(actor)
            ray.get(ray.remote(num_cpus=0)(release).remote(mark))

    def ask(method: str, *arguments: Any) -> Any:
        with as_run_error("The driver on the head node"):
            try:
                return ray.get(getattr(actor, method).remote(*arguments))
            except RayTaskError as error:
                raise error.cause from None
            except RayActorError:
                end()
                raise

    try:
        ask("construct", pickled, mark)
    except BaseException:
        end()
        raise
    return functools.partial(ask, "call"), end


class _Host:
    def construct(self, pickled: bytes, mark: str) -> None:
        os.environ[HOSTED] = mark
        try:
            kind, arguments = pickle.loads(pickled)
        except ImportError as error:
            raise InputError(
                f"The cluster lacks what the agent needs: {error}. Send it with ray.init(runtime_env=...)."
            ) from None
        self._hosted: Any = kind(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._hosted, method)(*arguments)
