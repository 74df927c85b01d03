"""The base class of algorithms, and `@algo`."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from agl_ray.types import Dataset, NamedResources

if TYPE_CHECKING:
    from agl_ray.adapter import Adapter
    from agl_ray.llm_proxy import LLMProxy
    from agl_ray.store import LightningStore

T = TypeVar("T")


class Algorithm:
    """The base class of algorithms. Override `run`, sync or async. A subclass need not call `super().__init__`."""

    _trainer: Any = None
    _store: "LightningStore | None" = None
    _adapter: "Adapter[Any, Any] | None" = None
    _llm_proxy: "LLMProxy | None" = None
    _initial_resources: NamedResources | None = None

    def run(self, train_dataset: Dataset[Any] | None = None, val_dataset: Dataset[Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must override run.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.run)

    def set_trainer(self, trainer: Any) -> None:
        self._trainer = trainer

    def get_trainer(self) -> Any:
        return _required("trainer", self._trainer)

    def set_store(self, store: "LightningStore") -> None:
        self._store = store

    def get_store(self) -> "LightningStore":
        return _required("store", self._store)

    def set_adapter(self, adapter: "Adapter[Any, Any]") -> None:
        self._adapter = adapter

    def get_adapter(self) -> "Adapter[Any, Any]":
        return _required("adapter", self._adapter)

    def set_llm_proxy(self, llm_proxy: "LLMProxy | None") -> None:
        self._llm_proxy = llm_proxy

    def get_llm_proxy(self) -> "LLMProxy | None":
        return self._llm_proxy

    def set_initial_resources(self, resources: NamedResources) -> None:
        self._initial_resources = resources

    def get_initial_resources(self) -> NamedResources | None:
        return self._initial_resources


def _required(name: str, value: T | None) -> T:
    if value is None:
        raise ValueError(f"The algorithm has no {name} yet. Run it with a Trainer, or call set_{name}.")
    return value


class FastAlgorithm(Algorithm):
    """An algorithm that is cheap enough for `Trainer.dev`."""


class FunctionalAlgorithm(Algorithm):
    """Runs a function, giving it the arguments that it names. Calling the algorithm calls the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self._function)

    def run(self, train_dataset: Dataset[Any] | None = None, val_dataset: Dataset[Any] | None = None) -> Any:
        wanted = inspect.signature(self._function).parameters
        components = ("store", "adapter", "llm_proxy", "initial_resources")
        arguments = {name: getattr(self, f"get_{name}")() for name in components if name in wanted}
        for name, dataset in (("train_dataset", train_dataset), ("val_dataset", val_dataset)):
            if name in wanted:
                arguments[name] = dataset
            elif dataset is not None:
                raise TypeError(f"A {name} was given, but the algorithm's function has no argument of that name.")
        return self._function(**arguments)


def algo(func: Callable[..., Any]) -> FunctionalAlgorithm:
    """Makes an algorithm of a function of any of: store, adapter, llm_proxy, initial_resources and the data sets."""
    return FunctionalAlgorithm(func)
