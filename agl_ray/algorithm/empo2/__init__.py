"""Exploratory Memory-Augmented On- and Off-Policy Optimisation (arXiv 2602.23008)."""

from agl_ray.algorithm.grpo import GRPO


class EMPO2(GRPO):
    """GRPO, on batches that explore with the model's own tips and earn a reward for novelty: see `Explorations`."""

    _name = "empo2"
