"""An agent for the generated puzzles of the reasoning-gym package: one question, one reply, and the package's score."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from pydantic import Field

from agl_ray.config.schema import Section
from agl_ray.contrib.settings import read_agent_config, seed_of
from agl_ray.litagent import LitAgent
from agl_ray.types import LLM, AttemptedRollout, InputError, NamedResources

# Their scorers pass the model's answer to Python's `eval`, or to sympy, which does. `composite` may hold any of them.
RUN_THE_ANSWER = (
    "binary_matrix", "composite", "countdown", "intermediate_integration", "n_queens", "polynomial_multiplication",
    "puzzle24", "simple_integration", "spiral_matrix", "string_insertion",
)  # fmt: skip
# These make another puzzle from the same seed in each process, so a group's rewards could not be compared.
_IGNORE_THE_SEED = ("isomorphic_strings", "list_functions", "ransom_note")
_ONE_AT_A_TIME = threading.Lock()  # some generators seed numpy's global random numbers


class ReasoningGymConfig(Section):
    name: str
    options: dict[str, Any] = Field(default_factory=dict)
    system_prompt: str = "End your reply with the final answer alone, between <answer> and </answer>."


class ReasoningGymAgent(LitAgent[Any]):
    """A task is `{"seed": n}`. The puzzle is made anew for each rollout, since not every puzzle can be put in JSON."""

    def __init__(self, config: Any = None) -> None:
        super().__init__()
        self.config = read_agent_config(ReasoningGymConfig, config)
        _check_puzzle(self.config)

    def task_checker(self) -> AbstractContextManager[Callable[[Any], object]]:
        return nullcontext(seed_of)

    async def rollout_async(self, task: Any, resources: NamedResources, rollout: AttemptedRollout) -> float:
        from openai import AsyncOpenAI
        from reasoning_gym.utils import extract_answer

        llm = resources["main_llm"]
        assert isinstance(llm, LLM)
        generator, puzzle = await asyncio.to_thread(_make_puzzle, self.config, seed_of(task))
        system = [{"role": "system", "content": self.config.system_prompt}] if self.config.system_prompt else []
        messages: Any = [*system, {"role": "user", "content": puzzle["question"]}]
        async with AsyncOpenAI(base_url=llm.endpoint, api_key=llm.api_key or "unused") as client:
            reply = (await client.chat.completions.create(model=llm.model, messages=messages)).choices[0].message
        answer = extract_answer(text := (reply.content or "").strip())
        return float(await asyncio.to_thread(generator.score_answer, text if answer is None else answer, puzzle))


def _make_puzzle(config: ReasoningGymConfig, seed: int) -> tuple[Any, dict[str, Any]]:
    from reasoning_gym import create_dataset

    with _ONE_AT_A_TIME:
        generator = create_dataset(config.name, size=1, seed=seed, **config.options)
        return generator, generator[0]


def _check_puzzle(config: ReasoningGymConfig) -> None:
    try:
        from reasoning_gym.factory import DATASETS
    except ImportError:
        raise InputError("reasoning-gym is not installed. Run `scripts/setup reasoning-gym`.") from None
    if config.name in RUN_THE_ANSWER:
        raise InputError(f"agent_config.name: {config.name} would run the model's answer as Python. Choose another.")
    if config.name in _IGNORE_THE_SEED:
        raise InputError(f"agent_config.name: {config.name} gives different puzzles for one seed. Choose another.")
    if config.name not in DATASETS:
        close = get_close_matches(config.name, DATASETS)
        usable = sorted(DATASETS.keys() - {*RUN_THE_ANSWER, *_IGNORE_THE_SEED})
        hint = f"Did you mean {' or '.join(close)}?" if close else f"It has {', '.join(usable)}."
        raise InputError(f"agent_config.name: reasoning-gym has no {config.name!r}. {hint}")
    known = [field.name for field in fields(DATASETS[config.name][1]) if field.name not in ("size", "seed")]
    if unknown := sorted(config.options.keys() - known):
        raise InputError(f"agent_config.options: {config.name} has no {unknown[0]!r}. It has {', '.join(known)}.")
    try:
        _make_puzzle(config, 0)
    except Exception as error:  # the package checks its options with `assert`
        raise InputError(f"agent_config.options: {config.name} cannot make a puzzle with them ({error}).") from None
