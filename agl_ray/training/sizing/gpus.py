"""How many GPUs a run needs, and whether its learner and sampler share them."""

from agl_ray.config import Config
from agl_ray.types import InputError


def shares_gpus(config: Config, free: float, total: float) -> bool:
    """Raises InputError, with the sums, if the run needs more than are `free`."""
    ranks, sampler = config.learner.ranks, config.sampler
    of_replicas = sampler.replicas * sampler.tensor_parallel
    shares = free < ranks + of_replicas if sampler.share_gpus == "auto" else sampler.share_gpus
    replicas = f"sampler.replicas={sampler.replicas}"
    replicas += f" x sampler.tensor_parallel={sampler.tensor_parallel}" if sampler.tensor_parallel > 1 else ""
    if (needed := max(ranks, of_replicas) if shares else ranks + of_replicas) > free:
        raise InputError(
            f"This run needs {needed} GPUs: learner.ranks={ranks} {'shared with' if shares else '+'} {replicas}. "
            f"The cluster has {free:g} free of {total:g}. "
            f"Lower those keys{'' if shares else ', set sampler.share_gpus=true'} or add GPUs."
        )
    if shares and of_replicas > ranks:
        raise InputError(
            f"{replicas} cannot share the GPUs of learner.ranks={ranks}: no two replicas can be on one GPU. "
            "Raise learner.ranks or lower sampler.replicas."
        )
    return shares
