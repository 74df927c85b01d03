"""A `ray://` client is outside the cluster, so its driver runs in an actor on the head node."""

import functools
import os
import secrets
import sys
from collections.abc import Callable
from typing import Any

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

    from agl_ray.training.backends.ray.errors import as_run_error
    from agl_ray.training.backends.ray.placement import release

    if not ray.is_initialized():
        ray.init(log_to_driver=False)
    try:
        pickled = cloudpickle.dumps((kind, arguments))
    except Exception as error:
        raise InputError(
            f"Over ray://, the agent, the algorithm and the tasks are sent to the cluster, and one cannot be: {error}"
        ) from None
    shell: Any = ray.remote(_Host)
    actor = shell.options(num_cpus=0, resources={"node:__internal_head__": 0.001}, max_concurrency=8).remote()
    mark = f"-hosted-{secrets.token_hex(4)}"

    @functools.cache
    def end() -> None:
        if ray.is_initialized():
            ray.kill(actor)
            ray.get(ray.remote(num_cpus=0)(release).remote(mark))

    def call(method: str, *arguments: Any) -> Any:
        with as_run_error("The driver on the head node"):
            try:
                return ray.get(actor.call.remote(method, *arguments))
            except RayTaskError as error:
                raise error.cause from None
            except RayActorError:
                end()
                raise

    try:
        call("", pickled, mark)
    except BaseException:
        end()
        raise
    return call, end


class _Host:
    def call(self, method: str, *arguments: Any) -> Any:
        if method:
            return getattr(self._hosted, method)(*arguments)
        from ray import cloudpickle

        from agl_ray.runs.folder import HOSTED

        os.environ[HOSTED] = arguments[1]
        try:
            kind, given = cloudpickle.loads(arguments[0])
        except ImportError as error:
            raise InputError(
                f"The cluster lacks what the agent needs: {error}. Send it with ray.init(runtime_env=...)."
            ) from None
        self._hosted: Any = kind(*given)
        return None
