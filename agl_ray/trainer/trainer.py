"""The way in from Python."""

from typing import Any

from agl_ray.algorithm.policy_gradient import PolicyGradient
from agl_ray.types import Dataset, InputError


class Trainer:
    def __init__(self, *, algorithm: PolicyGradient) -> None:
        if not isinstance(algorithm, PolicyGradient):
            raise InputError(f"algorithm: expected one such as agl.GRPO(config), not {algorithm!r:.80}.")
        self.algorithm = algorithm

    def fit(self, agent: Any, train_dataset: Dataset[Any], *, val_dataset: Dataset[Any] | None = None) -> None:
        """Trains the model behind `agent`, and blocks until the run ends. The results are in `run.dir`.

        Raises InputError before anything is trained if an input cannot be used, and RunError if the run fails.
        """
        self.algorithm.fit(agent, train_dataset, val_dataset)
