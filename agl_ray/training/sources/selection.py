"""Pure functions that choose what a step trains on: its finished groups, or its episodes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from agl_ray.types.statuses import Until
from agl_ray.types.training import EndedEpisode, EpisodePool, GroupBuffer, WaitingGroup, differ

# A pool this many times a batch is trained on as it is, so that no mix of tasks can keep a step waiting for ever.
_OVERFLOW = {"tasks": 2, "episodes": 2, "non_dummy_tasks": 8}


def choose_groups(waiting: Sequence[WaitingGroup], size: int, oldest_allowed: int) -> tuple[list[str], list[str]]:
    """The ids of the `size` groups to train on, or none if the step must wait, and those of the stale groups.

    Groups of the oldest weights go first. A stale group's task is sampled again, and is waited for this time, so that
    long episodes are trained on too.
    """
    stale = [group.group_id for group in waiting if group.version is not None and group.version < oldest_allowed]
    usable = sorted((group for group in waiting if group.group_id not in stale), key=_expected_version)
    finished = [group for group in usable if group.is_finished]
    due = [group for group in usable if group.is_resampled and group.version == oldest_allowed]
    # Failures are quick. They must not fill a batch, and so stop the run, while rollouts that work are on their way.
    working = [group for group in finished if group.has_success][:1]
    must_wait = (
        len(finished) < size or not all(group.is_finished for group in due) or (not working and finished != usable)
    )
    if must_wait:
        return [], stale
    return list(dict.fromkeys(group.group_id for group in [*due, *working, *finished]))[:size], stale


def _expected_version(group: WaitingGroup) -> int:
    return group.queued_for - 1 if group.version is None else group.version


def steps_to_queue(buffer: GroupBuffer, step: int, last_allowed: int, size: int) -> list[int]:
    """The steps up to `last_allowed` that have a task without a group."""
    first = step + 1 if buffer.is_taken else step
    new = {each for each in range(first, last_allowed + 1) if buffer.queued.get(each, 0) < size}
    return sorted(new | {each for each in buffer.owed if each <= last_allowed})


@dataclass(frozen=True)
class BatchRule:
    """When a swarm's pool holds enough episodes for a step, and when no more may begin."""

    batch_size: int
    group_size: int
    until: Until
    max_open: int
    quiet_s: float
    last_step: int

    def whole_groups(self, pool: EpisodePool) -> int:
        """A task that fills several groups counts as several, so a few tasks are enough for any batch."""
        tasks = pool.tasks
        if self.until == "non_dummy_tasks":
            tasks = [task for task in tasks if differ([task.lowest_reward, task.highest_reward])]
        return sum(task.count // self.group_size for task in tasks)

    def why_ready(self, pool: EpisodePool) -> Literal["complete", "overflow", "quiet"] | None:
        """None while the step must wait."""
        groups = self.whole_groups(pool)
        if (pool.waiting // self.group_size if self.until == "episodes" else groups) >= self.batch_size:
            return "complete"
        # Open episodes may yet complete the groups.
        if self._overflows(pool) and (not pool.open or pool.since_last_end_s >= self.quiet_s):
            return "overflow"
        return "quiet" if groups and pool.quiet_s >= self.quiet_s else None

    def has_room(self, pool: EpisodePool) -> bool:
        is_crowded = self.why_ready(pool) or pool.open >= self.max_open or self._overflows(pool)
        return not (is_crowded or pool.learning or pool.version >= self.last_step)

    def choose(self, pool: EpisodePool, ended: Sequence[EndedEpisode]) -> tuple[list[list[str]], list[str]]:
        """The episodes of each group to train on, and those that wait one step for their group's missing members."""
        can_wait = self.why_ready(pool) == "complete" and self.until != "episodes"
        by_task: dict[str | None, list[EndedEpisode]] = defaultdict(list)
        for episode in ended:
            by_task[episode.task_id].append(episode)
        chosen, passed_over = [], []
        for members in by_task.values():
            is_short = 0 < sum(member.usable for member in members) < self.group_size
            if can_wait and is_short and not any(member.waited for member in members):
                passed_over += [member.rollout_id for member in members]
            else:
                chosen.append([member.rollout_id for member in members])
        return chosen, passed_over

    def _overflows(self, pool: EpisodePool) -> bool:
        return pool.waiting >= self.batch_size * self.group_size * _OVERFLOW[self.until]
