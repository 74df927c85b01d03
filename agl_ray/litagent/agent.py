"""`LitAgent`, `@rollout`, which makes one of a function, and how a runner calls and copies one."""

import copy
import functools
import hashlib
import inspect
import json
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Generic, Self, SupportsIndex, TypeVar

from agl_ray.types import LLM, AttemptedRollout, NamedResources, PromptTemplate, ProxyLLM, RolloutMode, RolloutRawResult

T = TypeVar("T")
_RESOURCE_KINDS = {"llm": LLM, "prompt_template": PromptTemplate}


class _Owner:
    """A weak reference to the agent's runner or trainer. A copy of the agent shares it, and a pickle drops it."""

    def __init__(self, owner: Any = None) -> None:
        self._reference = None if owner is None else weakref.ref(owner)

    def __deepcopy__(self, memo: Any) -> "_Owner":
        return self

    def __reduce__(self) -> Any:
        return _Owner, ()

    def get(self, kind: str) -> Any:
        owner = self._reference() if self._reference else None
        if owner is None:
            raise ValueError(f"The agent has no {kind} in this process.")
        return owner


def digest_of_arguments(arguments: Any) -> str:
    """A digest of the numbers and strings in `arguments`. Other objects count by their type alone."""
    try:
        text = json.dumps(arguments, skipkeys=True, default=lambda value: type(value).__name__)
    except (ValueError, RecursionError):  # they contain themselves
        text = ""
    return hashlib.sha256(text.encode()).hexdigest()


class LitAgent(Generic[T]):
    """The base class of agents. Override `rollout` or `rollout_async`.

    Two rollouts never use one agent at once, so state may live on `self`.
    """

    trained_agents: str | None = None
    _trainer = _runner = _Owner()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        agent = super().__new__(cls)
        # So that a resumed run can tell MyAgent(penalty=2) from MyAgent(penalty=1).
        object.__setattr__(agent, "_built_from", digest_of_arguments([args, kwargs]))
        return agent

    def __init__(self, *, trained_agents: str | None = None) -> None:
        if trained_agents is not None:
            message = "trained_agents is deprecated: use the adapter's agent_match."
            warnings.warn(message, DeprecationWarning, stacklevel=2)
            self.trained_agents = trained_agents

    def rollout(self, task: T, resources: NamedResources, rollout: AttemptedRollout) -> RolloutRawResult:
        """Runs one task. Returns its reward, or None after calling `emit_reward`."""
        raise NotImplementedError(f"{type(self).__name__} must override rollout or rollout_async.")

    async def rollout_async(self, task: T, resources: NamedResources, rollout: AttemptedRollout) -> RolloutRawResult:
        raise NotImplementedError(f"{type(self).__name__} must override rollout or rollout_async.")

    def training_rollout(self, task: T, resources: NamedResources, rollout: AttemptedRollout) -> RolloutRawResult:
        return self.rollout(task, resources=resources, rollout=rollout)

    def validation_rollout(self, task: T, resources: NamedResources, rollout: AttemptedRollout) -> RolloutRawResult:
        return self.rollout(task, resources=resources, rollout=rollout)

    async def training_rollout_async(
        self, task: T, resources: NamedResources, rollout: AttemptedRollout
    ) -> RolloutRawResult:
        return await self.rollout_async(task, resources=resources, rollout=rollout)

    async def validation_rollout_async(
        self, task: T, resources: NamedResources, rollout: AttemptedRollout
    ) -> RolloutRawResult:
        return await self.rollout_async(task, resources=resources, rollout=rollout)

    def is_async(self) -> bool:
        return any(overrides(self, f"{prefix}rollout_async") for prefix in ("", "training_", "validation_"))

    def set_trainer(self, trainer: Any) -> None:
        object.__setattr__(self, "_trainer", _Owner(trainer))  # the agent may be a frozen dataclass

    def set_runner(self, runner: Any) -> None:
        object.__setattr__(self, "_runner", _Owner(runner))

    def get_trainer(self) -> Any:
        return self._trainer.get("trainer")

    def get_runner(self) -> Any:
        return self._runner.get("runner")

    def get_tracer(self) -> Any:
        try:
            return self.get_runner().tracer
        except ValueError:
            return self.get_trainer().tracer

    trainer = property(get_trainer)
    runner = property(get_runner)
    tracer = property(get_tracer)


def overrides(agent: LitAgent[Any], method: str) -> bool:
    return getattr(type(agent), method) is not getattr(LitAgent, method)


def entry_point(agent: LitAgent[Any], mode: RolloutMode | None) -> Callable[..., Any]:
    """The method that runs a rollout in `mode`."""
    name = "training_rollout" if mode == "train" else "validation_rollout"
    return getattr(agent, f"{name}_async" if agent.is_async() else name)


def copy_agent(agent: LitAgent[Any]) -> tuple[LitAgent[Any], list[str]]:
    """A deep copy, and the attributes that it had to share: a lock or an HTTP client cannot be copied."""
    clone = object.__new__(type(agent))
    state = object.__getstate__(agent)
    attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}  # a tuple with slots
    assert isinstance(attributes, dict)
    copies: dict[int, Any] = {id(agent): clone}
    shared = []
    for name, value in attributes.items():
        memo = dict(copies)  # a failed copy leaves half-made objects in its memo
        try:
            value, copies = copy.deepcopy(value, memo), memo
        except Exception:
            shared.append(name)
        object.__setattr__(clone, name, value)
    return clone, shared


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
