"""Where a Trainer's runners run."""

from agl_ray.execution.strategies import (
    ClientServerExecutionStrategy,
    ExecutionStrategy,
    SharedMemoryExecutionStrategy,
    ThreadingEvent,
)

__all__ = ["ClientServerExecutionStrategy", "ExecutionStrategy", "SharedMemoryExecutionStrategy", "ThreadingEvent"]
