"""Where training batches come from: tasks, a swarm's clients, or demonstrations."""

from abc import ABC, abstractmethod

from agl_ray.training.step import Step
from agl_ray.types.training import Group


class BatchSource(ABC):
    """Gives the loop each step's groups. After a resume it gives the same ones again, from the store."""

    @abstractmethod
    async def next_batch(self, step: Step) -> list[Group] | None:
        """None if the run is to end before this step."""

    def checkpoint_files(self) -> dict[str, str]:
        """The text of each file in which a checkpoint is to keep its state."""
        return {}
