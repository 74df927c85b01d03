"""Supervised fine-tuning, on the model's own best rollouts or on given conversations."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from agl_ray.algorithm.weight_training import WeightTraining
from agl_ray.config import ConfigSource
from agl_ray.config.tasks import is_conversation
from agl_ray.training.batches import Demonstrate
from agl_ray.training.rl.advantages import Advantages, best_rollouts
from agl_ray.types import Dataset, InputError
from agl_ray.types.training import Group

if TYPE_CHECKING:
    from agl_ray.model.chat import ChatCodec


class SFT(WeightTraining):
    """Each step rolls out, keeps the best fraction, and trains on those replies."""

    def __init__(self, config: ConfigSource) -> None:
        """`config` is the config tree, as a path, a dict or OmegaConf. It is checked at once."""
        self.config = self._load(config, "sft")
        self._given = False

    def advantages(self, groups: Sequence[Group]) -> Advantages:
        return dict.fromkeys(best_rollouts(groups, 1 if self._given else self.config.algorithm.keep_fraction), 1.0)

    def _has_conversations(self, tasks: Dataset[Any]) -> bool:
        imitate = self.config.algorithm.imitate
        return is_conversation(tasks[0]) if imitate == "auto" else imitate == "conversations"

    def needs_rollouts(self, tasks: Dataset[Any], val_tasks: Dataset[Any] | None) -> bool:
        return val_tasks is not None or not self._has_conversations(tasks)

    def demonstrator(self, codec: "ChatCodec", tasks: Dataset[Any]) -> Demonstrate | None:
        from agl_ray.model.chat.conversations import as_calls

        self._given = self._has_conversations(tasks)
        self.notes = [
            *self.notes,
            "The tasks are conversations, so their replies are trained on as given."
            if self._given
            else "SFT ignores step rewards, except in a rollout's total.",
        ]
        if not self._given:
            return None
        for index in range(len(tasks)):
            try:
                as_calls(codec, task := tasks[index])
                if "rollout_id" in task and task.get("mode") in ("val", "test"):
                    raise ValueError("it is from a validation, which must stay unseen. Export the chats again")
            except ValueError as error:
                raise InputError(f"data.train: conversation {index + 1} cannot be used: {error}.") from None
        return functools.partial(as_calls, codec)
