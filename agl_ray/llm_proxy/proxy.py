"""`LLMProxy`: the proxy in this process, in front of the models of a `model_list`."""

import asyncio
from collections.abc import Sequence
from typing import Any

from agl_ray.llm_proxy.hosted import HostedModels, HostedSettings, ModelConfig, check_model_list, import_litellm
from agl_ray.store import LightningStore
from agl_ray.types import LLM, InputError, ProxyLLM
from agl_ray.utils import access
from agl_ray.utils.access import LOOPBACK
from agl_ray.utils.http import HttpServer, listen, url_of

_CALLBACKS = ("return_token_ids", "opentelemetry", "logprobs")
_MIDDLEWARES = ("rollout_attempt", "stream_conversion")


class LLMProxy:
    """Serves the models of a `model_list` over HTTP, and records their calls in a store.

    Repeated model names are replicas. With `require_token_ids`, a reply without them is an error. It always serves
    from one thread, so `num_workers` and `launch_mode` have no effect.
    """

    def __init__(
        self,
        port: int | None = None,
        model_list: Sequence[ModelConfig] | None = None,
        store: LightningStore | None = None,
        host: str | None = None,
        litellm_config: dict[str, Any] | None = None,
        num_retries: int = 0,
        num_workers: int = 1,
        launch_mode: str = "mp",
        launcher_args: None = None,
        middlewares: Sequence[Any] | None = None,
        callbacks: Sequence[Any] | None = None,
        *,
        require_token_ids: bool = False,
    ) -> None:
        if launcher_args is not None:
            raise InputError("launcher_args: give host and port instead.")
        self.host, self.port, self.store = host or LOOPBACK, port or 0, store
        self.model_list = check_model_list(model_list or ())
        self.require_token_ids = require_token_ids
        self.wants_token_ids = False  # set by a Trainer whose adapter reads nothing else
        self._router_settings = {"num_retries": num_retries} | _router_settings(litellm_config or {})
        self._middlewares = _check_names("middlewares", middlewares or (), _MIDDLEWARES)
        self._callbacks = _check_names("callbacks", _CALLBACKS[:2] if callbacks is None else callbacks, _CALLBACKS)
        self._http: HttpServer | None = None

    def get_store(self) -> LightningStore | None:
        return self.store

    def set_store(self, store: LightningStore) -> None:
        self.store = store

    def update_model_list(self, model_list: Sequence[ModelConfig]) -> None:
        """Applies from the next start or restart."""
        self.model_list = check_model_list(model_list)

    def is_running(self) -> bool:
        return self._http is not None

    def hosted_settings(self) -> HostedSettings:
        # Among several models, one without ids may be a judge.
        only_one = len({model["model_name"] for model in self.model_list}) == 1
        return HostedSettings(
            self.model_list,
            self._router_settings,
            ask_for_token_ids="return_token_ids" in self._callbacks,
            ask_for_logprobs="logprobs" in self._callbacks,
            need_token_ids=self.require_token_ids or (self.wants_token_ids and only_one),
            record="opentelemetry" in self._callbacks,
        )

    async def start(self) -> None:
        if self.store is None:
            raise ValueError("The proxy has no store to record in. Pass one, or call set_store.")
        await self.stop()
        self._http = await asyncio.to_thread(self._serve, self.store)
        self.port = self._http.port

    async def stop(self) -> None:
        http, self._http = self._http, None
        if http:
            await asyncio.to_thread(http.stop)

    async def restart(self) -> None:
        await self.start()

    def as_resource(
        self,
        rollout_id: str | None = None,
        attempt_id: str | None = None,
        model: str | None = None,
        sampling_parameters: dict[str, Any] | None = None,
    ) -> LLM:
        """A ProxyLLM or, given both ids, an LLM whose calls are recorded under that attempt."""
        names = self.hosted_settings().names
        if model is None and len(names) != 1:
            raise ValueError(f"Say which model: the proxy has {names}.")
        if not self.port:
            with listen(self.host, 0, "proxy") as probe:
                self.port = probe.getsockname()[1]
        fields: dict[str, Any] = {"model": model or names[0], "sampling_parameters": dict(sampling_parameters or {})}
        shared = ProxyLLM(endpoint=url_of(self.host, self.port), **fields)
        endpoint = shared.get_base_url(rollout_id, attempt_id)
        if rollout_id is None or attempt_id is None:
            return shared
        return LLM(endpoint=access.keyed_url(endpoint, rollout_id, attempt_id), **fields)

    def _serve(self, store: LightningStore) -> HttpServer:
        from agl_ray.llm_proxy.routes import Endpoint, proxy_app

        app = proxy_app(Endpoint(None, HostedModels(store, self.hosted_settings())))
        for middleware in reversed(self._middlewares):
            if not isinstance(middleware, str):
                app.add_middleware(middleware)
        for callback in self._callbacks:
            if not isinstance(callback, str) and callback not in map(type, import_litellm().callbacks):
                import_litellm().callbacks.append(callback())
        return HttpServer(app, self.host, self.port, "proxy")


def _check_names(argument: str, given: Sequence[Any], known: Sequence[str]) -> list[Any]:
    if unknown := [each for each in given if each not in known and not isinstance(each, type)]:
        raise InputError(f"{argument}: {unknown[0]!r} is neither a class nor one of {', '.join(known)}.")
    return list(given)


def _router_settings(config: Any) -> dict[str, Any]:
    """Takes the router's settings from a config written for LiteLLM's own server, and refuses the rest."""
    if not isinstance(config, dict):
        raise InputError("litellm_config: give it as a dict.")
    general = dict(config.get("litellm_settings") or {})
    renamed = {"num_retries": "num_retries", "request_timeout": "timeout", "fallbacks": "fallbacks"}
    settings = {new: general.pop(old) for old, new in renamed.items() if old in general}
    if "drop_params" in general:
        settings["default_litellm_params"] = {"drop_params": general.pop("drop_params")}
    if others := [*general, *(config.keys() - {"litellm_settings", "router_settings"})]:
        raise InputError(
            f"litellm_config: {others[0]} cannot be honoured. It takes router_settings, "
            f"and under litellm_settings {', '.join(renamed)} and drop_params."
        )
    return settings | dict(config.get("router_settings") or {})
