"""Automatic prompt optimisation: a beam search in which one model criticises a prompt and another rewrites it."""

import asyncio
import itertools
import json
import logging
import random
import statistics
import string
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from agl_ray.adapter import TraceToMessages
from agl_ray.algorithm.base import Algorithm
from agl_ray.algorithm.utils import proxy_running
from agl_ray.traces.rewards import find_final_reward
from agl_ray.types import Dataset, EnqueueRolloutRequest, PromptTemplate, RolloutMode

logger = logging.getLogger(__name__)
T = TypeVar("T")

_CRITIC = (
    "An agent used the prompt template below on several tasks. You get each run as JSON, with its reward; higher is "
    "better. Say what in the template caused the low rewards, and list specific changes to it. Do not rewrite it."
)
_EDITOR = (
    "Rewrite the prompt template below so that it meets the critique. Keep every {placeholder} exactly as it is, and "
    "add none. Reply with the new template and nothing else."
)


@dataclass
class _Candidate:
    version: str
    prompt: PromptTemplate
    score: float = float("-inf")


class APO(Algorithm, Generic[T]):
    """Improves the first PromptTemplate of the Trainer's `initial_resources`."""

    def __init__(
        self,
        async_openai_client: Any,
        *,
        gradient_model: str = "gpt-5-mini",
        apply_edit_model: str = "gpt-4.1-mini",
        diversity_temperature: float = 1.0,
        gradient_batch_size: int = 4,
        val_batch_size: int = 16,
        beam_width: int = 4,
        branch_factor: int = 4,
        beam_rounds: int = 3,
        rollout_batch_timeout: float = 3600.0,
        run_initial_validation: bool = True,
    ) -> None:
        if min(gradient_batch_size, val_batch_size, beam_width, branch_factor) < 1:
            raise ValueError("gradient_batch_size, val_batch_size, beam_width and branch_factor must be 1 or more.")
        self.async_openai_client = async_openai_client
        self.gradient_model, self.apply_edit_model = gradient_model, apply_edit_model
        self.diversity_temperature = diversity_temperature
        self.gradient_batch_size, self.val_batch_size = gradient_batch_size, val_batch_size
        self.beam_width, self.branch_factor, self.beam_rounds = beam_width, branch_factor, beam_rounds
        self.rollout_batch_timeout, self.run_initial_validation = rollout_batch_timeout, run_initial_validation
        self._best: _Candidate | None = None

    def get_best_prompt(self) -> PromptTemplate:
        if self._best is None:
            raise ValueError("There is no best prompt yet. Run the algorithm first.")
        return self._best.prompt

    def get_seed_prompt_template(self) -> tuple[str, PromptTemplate]:
        for name, resource in (self.get_initial_resources() or {}).items():
            if isinstance(resource, PromptTemplate):
                return name, resource
        raise ValueError("APO needs a PromptTemplate among the Trainer's initial_resources.")

    async def run(self, train_dataset: Dataset[T] | None = None, val_dataset: Dataset[T] | None = None) -> None:
        _, seed = self.get_seed_prompt_template()
        if not isinstance(self.get_adapter(), TraceToMessages):
            raise ValueError("APO reads conversations. Give the Trainer adapter=TraceToMessages().")
        if train_dataset is None or val_dataset is None or not (len(train_dataset) and len(val_dataset)):
            raise ValueError("APO needs both a train_dataset and a val_dataset.")
        versions = (f"v{number}" for number in itertools.count())
        beam = [_Candidate(next(versions), seed)]
        self._best = _Candidate(beam[0].version, seed)
        async with proxy_running(self):
            if self.run_initial_validation:
                await self._update_best(beam[0], val_dataset)
            for _ in range(self.beam_rounds):
                parents = itertools.islice(itertools.cycle(beam), self.beam_width)
                for parent in [parent for parent in parents for _ in range(self.branch_factor)]:
                    if prompt := await self._rewrite(parent, _sample(train_dataset, self.gradient_batch_size)):
                        beam.append(_Candidate(next(versions), prompt))
                batch = _sample(val_dataset, self.val_batch_size)  # the same for all, so that their scores compare
                for candidate in beam:
                    candidate.score = _score(await self._run_rollouts(candidate, batch, "val"))
                beam = sorted(beam, key=lambda candidate: -candidate.score)[: self.beam_width]
                await self._update_best(beam[0], val_dataset)

    async def _update_best(self, candidate: _Candidate, tasks: Dataset[T]) -> None:
        score = _score(await self._run_rollouts(candidate, [tasks[index] for index in range(len(tasks))], "val"))
        logger.info("Prompt %s scores %.3f on all validation tasks.", candidate.version, score)
        if self._best is None or score > self._best.score:
            self._best = _Candidate(candidate.version, candidate.prompt, score)

    async def _rewrite(self, parent: _Candidate, tasks: list[T]) -> PromptTemplate | None:
        template, runs = parent.prompt.template, await self._run_rollouts(parent, tasks, "train")
        critique = await self._ask(self.gradient_model, _CRITIC, template, "runs", json.dumps(runs, default=str))
        rewritten = await self._ask(self.apply_edit_model, _EDITOR, template, "critique", critique) if critique else ""
        needed = _placeholders(template) if parent.prompt.engine == "f-string" else None
        if not rewritten or (needed is not None and _placeholders(rewritten) != needed):
            logger.warning("A rewrite of %s is dropped: it is empty, or has other placeholders.", parent.version)
            return None
        return PromptTemplate(template=rewritten, engine=parent.prompt.engine)

    async def _ask(self, model: str, instruction: str, template: str, tag: str, text: str) -> str:
        content = f"{instruction}\n\n<template>\n{template}\n</template>\n\n<{tag}>\n{text}\n</{tag}>"
        response = await self.async_openai_client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": content}], temperature=self.diversity_temperature
        )
        return (response.choices[0].message.content or "").strip()

    async def _run_rollouts(self, candidate: _Candidate, tasks: list[T], mode: RolloutMode) -> list[dict[str, Any]]:
        store, version = self.get_store(), candidate.version
        name, _ = self.get_seed_prompt_template()
        await store.update_resources(version, (self.get_initial_resources() or {}) | {name: candidate.prompt})
        requests = [EnqueueRolloutRequest(input=task, mode=mode, resources_id=version) for task in tasks]
        ids = [rollout.rollout_id for rollout in await store.enqueue_many_rollouts(requests)]
        finished = await store.wait_for_rollouts(rollout_ids=ids, timeout=self.rollout_batch_timeout)
        statuses = {rollout.rollout_id: rollout.status for rollout in finished}
        # A rollout may finish just before it is cancelled. The store then raises, which is ignored.
        late = (store.update_rollout(each, status="cancelled") for each in ids if each not in statuses)
        await asyncio.gather(*late, return_exceptions=True)
        runs = []
        for rollout_id, task in zip(ids, tasks, strict=True):
            spans, status = await store.query_spans(rollout_id, "latest"), statuses.get(rollout_id, "timed out")
            reward = find_final_reward(spans) if status == "succeeded" else None
            runs.append({"task": task, "status": status, "reward": reward, "calls": self.get_adapter().adapt(spans)})
        if missing := sum(run["reward"] is None for run in runs):
            logger.warning("%d of %d rollouts of %s gave no reward, and count as 0.", missing, len(runs), version)
        return runs


def _sample(tasks: Dataset[T], count: int) -> list[T]:
    return [tasks[index] for index in random.sample(range(len(tasks)), min(count, len(tasks)))]


def _score(runs: list[dict[str, Any]]) -> float:
    return statistics.fmean(run["reward"] or 0.0 for run in runs)


def _placeholders(template: str) -> set[str] | None:
    """The fields of a format string, or None if it is malformed."""
    try:
        return {field for _, field, _, _ in string.Formatter().parse(template) if field is not None}
    except ValueError:
        return None
