"""What a teacher is shown of the student's calls, and how its logprobs become advantages."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from agl_ray.training.rl.packs import holds_whole_reply, merge_turns
from agl_ray.training.rl.samples import Floats, Sample
from agl_ray.types import InputError
from agl_ray.types.calls import Ids
from agl_ray.types.training import Metrics, Trajectory

_ROWS_AT_ONCE = 16


def with_hint(trajectory: Trajectory, hint: Sequence[int]) -> Trajectory:
    """The same calls, with the hint before each prompt."""
    ids = np.array(hint, np.int32)
    calls = [
        call if place in trajectory.prefixes else replace(call, prompt_ids=np.r_[ids, call.prompt_ids])
        for place, call in enumerate(trajectory.calls)
    ]
    prefixes = {place: (earlier, length + len(hint)) for place, (earlier, length) in trajectory.prefixes.items()}
    return replace(trajectory, calls=calls, prefixes=prefixes)


def score_rows(samples: Sequence[Sample], score: Callable[[Ids], Floats]) -> list[Floats]:
    """Each sample's logprobs from a teacher that takes plain sequences. The turns of a conversation go as one."""
    if any(sample.images for sample in samples):
        raise InputError("teacher.api_base: a server cannot be sent token ids with images. Name a local teacher.")
    rows = merge_turns(samples, holds_whole_reply)
    found: dict[int, Floats] = {}
    sequences = (np.r_[samples[row[-1]].inputs(), samples[row[-1]].call.output_ids[-1]] for row in rows)
    with ThreadPoolExecutor(_ROWS_AT_ONCE) as threads:
        for row, logprobs in zip(rows, threads.map(score, sequences), strict=True):
            found |= {place: logprobs[samples[place].prompt_length - 1 : samples[place].length] for place in row}
    return [found[place] for place in range(len(samples))]


def taught(samples: Sequence[Sample], teachers: Sequence[Floats], coef: float) -> tuple[list[Sample], Metrics]:
    """The samples with the teacher's part in their advantages. The mean of what it adds is a reverse KL, negated."""
    gains = [logprobs - sample.call.logprobs for sample, logprobs in zip(samples, teachers, strict=True)]
    advantages = [
        np.asarray(each.advantage + coef * gain, np.float32) for each, gain in zip(samples, gains, strict=True)
    ]
    changed = [replace(each, advantage=advantage) for each, advantage in zip(samples, advantages, strict=True)]
    return changed, {"teacher/kl": -float(np.concatenate(gains).mean())}
