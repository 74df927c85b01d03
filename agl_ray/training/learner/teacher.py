"""Gets the teacher's logprobs of the student's tokens, from a model in the learner or from a server."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch.distributed as dist

from agl_ray.training.learner.packer import Packer
from agl_ray.training.rl.objective import Teacher
from agl_ray.training.rl.samples import Floats, Sample, samples_of
from agl_ray.training.rl.teaching import score_rows, with_hint
from agl_ray.training.rl.updates import Update
from agl_ray.types.calls import Ids
from agl_ray.types.training import Trajectory


def teachers_logprobs(
    teacher: Teacher, packer: Packer, trajectories: Mapping[str, Trajectory], updates: Iterable[Update]
) -> list[Floats]:
    """Of the samples of these updates, in their order. The teacher sees each with its hint in front."""
    samples = []
    for update in updates:
        samples += samples_of({name: with_hint(trajectories[name], update[name].hint) for name in update}, update)
    return _ask_server(teacher.score, packer, samples) if teacher.score else packer.logprobs(samples)


def _ask_server(score: Callable[[Ids], Floats], packer: Packer, samples: Sequence[Sample]) -> list[Floats]:
    """Rank 0 asks for all. A server knows of no grammar."""

    def counted(ids: Ids) -> Floats:
        packer.done += 1
        return score(ids)

    found = [score_rows(samples, counted) if dist.get_rank() == 0 else []]
    dist.broadcast_object_list(found, 0)
    return found[0]
