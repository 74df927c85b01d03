"""`@rollout`: an agent from a function."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

from agl_ray.litagent.agent import LitAgent
from agl_ray.types import LLM, AttemptedRollout, NamedResources, PromptTemplate, ProxyLLM, RolloutRawResult

T = TypeVar("T")
_RESOURCE_KINDS = {"llm": LLM, "prompt_template": PromptTemplate}


class FunctionalLitAgent(LitAgent[T]):
    """An agent that runs a function, with the arguments that the function names. Calling it calls the function."""

    def __init__(self, function: Callable[..., Any], strip_proxy: bool = True) -> None:
        names = list(inspect.signature(function).parameters)
        wanted = set(names[1:])
        if names[:1] != ["task"] or not wanted & set(_RESOURCE_KINDS) or wanted - {*_RESOURCE_KINDS, "rollout"}:
            raise NotImplementedError(
                f"@rollout cannot call a function of ({', '.join(names)}). The first argument must be `task`; "
                "then come `llm` or `prompt_template` or both, and optionally `rollout`."
            )
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._wanted = wanted
        self._strip_proxy = strip_proxy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # Like a plain function, it is pickled by name if possible, so that its module's globals are not pickled.
        name = getattr(self, "__qualname__", "")
        if self.__module__ != "__main__" and getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return FunctionalLitAgent, (self._function, self._strip_proxy)

    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self._function, inspect.unwrap(self._function))))

    def rollout(self, task: T, resources: NamedResources, rollout: AttemptedRollout) -> RolloutRawResult:
        return self._function(task, **self._arguments(resources, rollout))

    async def rollout_async(self, task: T, resources: NamedResources, rollout: AttemptedRollout) -> RolloutRawResult:
        return await self._function(task, **self._arguments(resources, rollout))

    def _arguments(self, resources: NamedResources, rollout: AttemptedRollout) -> dict[str, Any]:
        arguments: dict[str, Any] = {"rollout": rollout} if "rollout" in self._wanted else {}
        for name in self._wanted & set(_RESOURCE_KINDS):
            kind = _RESOURCE_KINDS[name]
            resource = next((resource for resource in resources.values() if isinstance(resource, kind)), None)
            if resource is None:
                raise ValueError(f"The agent takes `{name}`, but the resources {list(resources)} hold no such thing.")
            if self._strip_proxy and isinstance(resource, ProxyLLM):
                resource = resource.with_attempted_rollout(rollout)
            arguments[name] = resource
        return arguments


def rollout(function: Callable[..., Any]) -> FunctionalLitAgent[Any]:
    """Makes an agent of a sync or async function `(task, llm)`, which may also take `rollout`."""
    return FunctionalLitAgent(function)


def llm_rollout(func: Callable[..., Any] | None = None, *, strip_proxy: bool = True) -> Any:
    """`@rollout` for a function that takes `llm`. Without `strip_proxy`, a ProxyLLM reaches it as one."""
    return _agent_taking("llm", strip_proxy, func) if func else functools.partial(_agent_taking, "llm", strip_proxy)


def prompt_rollout(func: Callable[..., Any] | None = None) -> Any:
    """`@rollout` for a function that takes `prompt_template`."""
    return _agent_taking("prompt_template", True, func) if func else prompt_rollout


def _agent_taking(resource: str, strip_proxy: bool, function: Callable[..., Any]) -> FunctionalLitAgent[Any]:
    if resource not in inspect.signature(function).parameters:
        raise ValueError(f"The function must take `task`, then `{resource}`.")
    try:
        return FunctionalLitAgent(function, strip_proxy)
    except NotImplementedError as error:
        raise ValueError(str(error)) from None
