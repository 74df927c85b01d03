"""Helpers for algorithms that drive the store themselves."""

import functools
import random
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any, TypeVar

from agl_ray.algorithm.base import Algorithm
from agl_ray.types import Dataset

T = TypeVar("T")
AsyncMethod = Callable[..., Coroutine[Any, Any, T]]


def batch_iter_over_dataset(dataset: Dataset[T], batch_size: int) -> Iterator[list[T]]:
    """Yields batches without end, and reshuffles for each epoch. No batch holds a task twice."""
    size = min(batch_size, len(dataset))
    upcoming: list[int] = []
    while True:
        if len(upcoming) < size:  # the rest of one epoch is topped up from the next
            upcoming += [index for index in random.sample(range(len(dataset)), len(dataset)) if index not in upcoming]
        yield [dataset[index] for index in upcoming[:size]]
        del upcoming[:size]


def with_store(func: AsyncMethod[T]) -> AsyncMethod[T]:
    """Decorates an algorithm's async method, which then gets the store as its first argument after `self`."""

    @functools.wraps(func)
    async def method(self: Algorithm, *args: Any, **kwargs: Any) -> T:
        return await func(self, self.get_store(), *args, **kwargs)

    return method


def with_llm_proxy(required: bool = False, auto_start: bool = True) -> Callable[[AsyncMethod[T]], AsyncMethod[T]]:
    """Like `with_store`, for the algorithm's proxy or None. `auto_start` runs the proxy while the method runs."""

    def decorate(func: AsyncMethod[T]) -> AsyncMethod[T]:
        @functools.wraps(func)
        async def method(self: Algorithm, *args: Any, **kwargs: Any) -> T:
            if required and self.get_llm_proxy() is None:
                raise ValueError("The algorithm needs an LLM proxy. Give the Trainer one, or call set_llm_proxy.")
            async with proxy_running(self) if auto_start else nullcontext():
                return await func(self, self.get_llm_proxy(), *args, **kwargs)

        return method

    return decorate


@asynccontextmanager
async def proxy_running(algorithm: Algorithm) -> AsyncIterator[None]:
    """Runs the algorithm's proxy during the block, if it has one that is not running already."""
    proxy = algorithm.get_llm_proxy()
    if proxy is None or proxy.is_running():
        yield
        return
    await proxy.start()
    try:
        yield
    finally:
        await proxy.stop()
