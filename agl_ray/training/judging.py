"""Has a group reward score each training group, and stores what it says, so that a replay never asks again."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from agl_ray.config.secrets import concealed
from agl_ray.store import LightningStore
from agl_ray.traces.rewards import finite_reward
from agl_ray.traces.views import as_conversation
from agl_ray.types.calls import Message
from agl_ray.types.training import Group, Judgement, Metrics, differ
from agl_ray.utils.concurrency import on_own_thread

# From a task and its conversations to a score for each, or a (score, reason). It may be async.
GroupReward = Callable[[Any, list[list[Message]]], Any]
_GROUPS_AT_ONCE = 16
_LONGEST_REASON = 4000  # characters


async def judge_batch(
    reward: GroupReward, store: LightningStore, run_id: str, step: int, timeout_s: float
) -> tuple[list[Group], Metrics]:
    """The step's groups, once each has its scores or the reason why not."""
    done, room = await store.get_judgements(run_id, step), asyncio.Semaphore(_GROUPS_AT_ONCE)

    async def judge(group: Group) -> None:
        async with room:
            if judgement := await _judgement(reward, store, group, timeout_s):
                await store.judge_group(group.group_id, judgement)
                done[group.group_id] = judgement

    groups = await store.get_groups(run_id, step, "train")
    await asyncio.gather(*(judge(group) for group in groups if group.group_id not in done))
    metrics: Metrics = {
        "judge/failed": sum(bool(each.error) for each in done.values()),
        "judge/ties": sum(len(each.scores) > 1 and not differ(each.scores.values()) for each in done.values()),
    }
    return await store.get_groups(run_id, step, "train"), metrics


async def _judgement(reward: GroupReward, store: LightningStore, group: Group, timeout_s: float) -> Judgement | None:
    """None if no rollout of the group ran to its end and made a call. A failed one keeps its failure reward."""
    names = [each.rollout_id for each in group.outcomes if each.status == "succeeded" and each.calls]
    if not (views := [await store.get_rollout_view(name, with_spans=False) for name in names]):
        return None
    try:
        given = await asyncio.wait_for(_call(reward, views[0].row.task, list(map(as_conversation, views))), timeout_s)
        if not isinstance(given, list | tuple | np.ndarray) or len(given) != len(names):
            raise ValueError(f"it must return a list of {len(names)} scores, and gave {given!r:.200}")
        pairs = dict(zip(names, (each if isinstance(each, tuple) else (each, "") for each in given), strict=True))
        scores = {name: finite_reward(score) for name, (score, _) in pairs.items()}
        return Judgement(scores, {name: _shortened(str(reason)) for name, (_, reason) in pairs.items() if reason})
    except TimeoutError:
        return Judgement(error=f"The group reward gave no scores: it ran past rollout.timeout_s ({timeout_s:g} s).")
    except Exception as error:
        return Judgement(error=concealed(f"The group reward gave no scores: {type(error).__name__}: {error!s:.2000}"))


async def _call(reward: GroupReward, task: Any, conversations: list[list[Message]]) -> Any:
    result = await on_own_thread("group-reward", reward, task, conversations)
    return await result if inspect.isawaitable(result) else result


def _shortened(reason: str) -> str:
    left_out = len(reason) - _LONGEST_REASON
    return f"{reason[:_LONGEST_REASON]} [{left_out} characters left out]" if left_out > 0 else reason
