"""On-policy distillation: the student samples, and a teacher scores those very tokens."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from agl_ray.algorithm.grpo import GRPO
from agl_ray.algorithm.teacher_endpoint import TeacherEndpoint
from agl_ray.config import ConfigSource
from agl_ray.config.load import bad_value, with_overrides
from agl_ray.config.secrets import key_in
from agl_ray.config.sources import check_sources
from agl_ray.model.files import model_folder, refuse_quantised
from agl_ray.model.images import ImageProcessor
from agl_ray.training.backend import MemoryHandle
from agl_ray.training.rl.objective import Teacher
from agl_ray.training.rl.updates import Update
from agl_ray.training.sizing import ASSUMED_TOKENS
from agl_ray.training.spec import RunSpec
from agl_ray.training.step import Step
from agl_ray.types import InputError, RunError
from agl_ray.types.training import Advantages, AlgorithmTraits, Group, Outcome

if TYPE_CHECKING:
    from agl_ray.model.chat import ChatCodec

_HINT = "Here is an example of a good answer to the request that follows:\n\n{}"
_LEAST_CONTEXT = 128  # the tokens that a demonstration must leave for the conversation
_SCREEN_SIZE = 1920, 1080
_PROBE = "Vocabularies differ: 12345 naïve def f(x): return [x]"
_NEED_REWARDS = (
    "algorithm.refill_rounds", "algorithm.group_reward", "algorithm.token_penalty", "algorithm.turn_penalty",
    "train.curriculum",
)  # fmt: skip


class Distill(GRPO):
    """Makes a token more likely where the teacher finds it likelier than the student did."""

    name = "distill"
    traits = AlgorithmTraits(compares_within_groups=False, needs_rewards=False)
    _codec: "ChatCodec"  # the policy's, from `checked_spec`

    def __init__(self, config: ConfigSource) -> None:
        super().__init__(config)
        teacher = self.config.teacher
        self._hints: dict[str, tuple[int, ...]] = {}  # of the step's rollouts
        if not teacher.name and (teacher.api_base or not teacher.demonstration):
            raise InputError("teacher.name: missing. Name a model, or set teacher.demonstration for the policy itself.")
        if teacher.api_base and self.config.sampler.temperature != 1:
            raise bad_value(self.config, "sampler.temperature", "a teacher's server gives logprobs at temperature 1")
        if teacher.reward_coef and self.config.algorithm.group_size < 2:
            raise bad_value(
                self.config, "algorithm.group_size", "rewards are compared in a group, so it needs 2 or more"
            )
        if teacher.reward_coef:
            self.traits = replace(self.traits, compares_within_groups=True, needs_rewards=True)
        elif unused := [key for key in _NEED_REWARDS if attrgetter(key)(self.config)]:
            raise InputError(
                f"{unused[0]}: it works on rewards, which distillation ignores by default. "
                "Set teacher.reward_coef above 0, or leave the key out."
            )
        if self.config.algorithm.advantage:
            raise bad_value(self.config, "algorithm.advantage", "under distill, the teacher gives the advantages")

    def teacher(self) -> Teacher:
        settings = self.config.teacher
        if not settings.api_base:
            return Teacher(settings.coef, is_in_learner=bool(settings.name))
        key = settings.api_key_env and key_in(settings.api_key_env, "teacher.api_key_env")
        return Teacher(settings.coef, score=TeacherEndpoint(settings.api_base, str(settings.name), key))

    def group_advantages(self, group: list[Outcome]) -> Advantages:
        """The reward's part alone. The learner adds the teacher's, token by token."""
        weight, found = self.config.teacher.reward_coef, super().group_advantages(group)
        return {each: np.multiply(weight, advantage).tolist() for each, advantage in found.items()}

    async def process_batch(self, groups: list[Group], step: Step, memory: MemoryHandle | None) -> list[Group]:
        if field := self.config.teacher.demonstration:
            tasks = await step.tasks()
            hints = {group.group_id: self._hint(tasks[group.group_id], field) for group in groups}
            self._hints = {each.rollout_id: hints[group.group_id] for group in groups for each in group.outcomes}
        return groups

    def assign_credit(self, groups: Sequence[Group]) -> list[Update]:
        updates = super().assign_credit(groups)
        for update in updates:
            update |= {name: replace(credit, hint=self._hints.get(name, ())) for name, credit in update.items()}
        return updates

    def checked_spec(self, spec: RunSpec) -> RunSpec:
        settings, self._codec, hint_lengths = self.config.teacher, spec.codec, [0]
        if field := settings.demonstration:
            if spec.swarm:
                raise InputError("teacher.demonstration: a swarm's tasks cannot be checked for one. Name a teacher.")
            check_sources("data.train", spec.tasks, lambda task: hint_lengths.append(len(self._hint(task, field))))
        if isinstance(endpoint := self.teacher().score, TeacherEndpoint):
            _check_endpoint(endpoint, spec.codec)
            limit = endpoint.longest_prompt()
        else:
            limit = _check_local(settings.name or spec.config.model.name, spec.config.model.name)
            _check_images(settings.name, spec)
        spec = _with_context_that_fits(spec, limit, max(hint_lengths)) if limit else spec
        if self.teacher().is_in_learner:
            model_folder(str(settings.name), key="teacher.name")
        return spec

    def _hint(self, task: Any, field: str) -> tuple[int, ...]:
        """A turn of its own, as the template writes it, in front of the whole prompt."""
        shown = [{"role": "user", "content": _HINT.format(_demonstration(task, field))}]
        return tuple(
            self._codec.encode(self._codec.template.render_fitted(shown, add_generation_prompt=False)).tolist()
        )


def _with_context_that_fits(spec: RunSpec, teachers_context: int, hint_length: int) -> RunSpec:
    room = teachers_context - hint_length
    if room >= spec.codec.max_context:
        return spec
    reason = f"the teacher reads {teachers_context} tokens"
    if hint_length:
        reason += f", and the turn with the longest demonstration takes {hint_length}"
    if hint_length and room < _LEAST_CONTEXT:
        raise InputError(f"teacher.demonstration: {reason}. Shorten it.")
    # A server's limit may change between a run and its resumption, so it never sets a default.
    if spec.config.sampler.max_context or spec.config.teacher.api_base:
        raise InputError(f"sampler.max_context: {reason}. Set it to {room} or less.")
    context = min(room, ASSUMED_TOKENS)  # what `agl plan` counts on while the key is unset
    note = f"sampler.max_context is not set, so it is {context}. It may be up to {room}, since {reason}."
    config = with_overrides(spec.config, {"sampler.max_context": context})
    return replace(spec, config=config, notes=[*spec.notes, note])


def _demonstration(task: Any, field: str) -> str:
    if not (isinstance(task, dict) and isinstance(task.get(field), str) and task[field]):
        raise ValueError(f"it has no text in the field {field!r}, which teacher.demonstration names")
    return task[field]


def _check_endpoint(endpoint: TeacherEndpoint, codec: "ChatCodec") -> None:
    try:
        text, _ = endpoint.echo(codec.encode(_PROBE))
    except RunError as error:
        raise InputError(str(error)) from None
    if _PROBE not in text:
        raise InputError(
            f"teacher.name: {endpoint.model} has another vocabulary: it reads the policy's ids for {_PROBE!r} as "
            f"{text!r:.200}. Choose a teacher of the policy's own family."
        )


def _check_local(name: str, policy: str) -> int | None:
    """Returns the most tokens that the teacher reads."""
    from transformers import AutoConfig, AutoTokenizer

    folders = model_folder(name, weights=False, key="teacher.name"), model_folder(policy, weights=False)
    refuse_quantised(name, "teacher.name")
    try:
        theirs, ours = (AutoTokenizer.from_pretrained(each, trust_remote_code=False).get_vocab() for each in folders)
    except (OSError, ValueError):
        raise InputError(
            f"teacher.name: {name} has no tokenizer that transformers can read, so its vocabulary cannot be checked. "
            "Copy the tokenizer's files there."
        ) from None
    teacher, student = (AutoConfig.from_pretrained(each, trust_remote_code=False).get_text_config() for each in folders)
    if not ours.items() <= theirs.items() or teacher.vocab_size < student.vocab_size:
        raise InputError(
            f"teacher.name: {name} has another vocabulary than {policy}, so it cannot score that model's tokens. "
            "Choose a teacher of the same family."
        )
    return getattr(teacher, "max_position_embeddings", None)


def _check_images(teacher: str | None, spec: RunSpec) -> None:
    """The teacher is given the policy's placeholders, so it must make as many features of an image."""
    from transformers import AutoConfig

    if not (teacher and spec.codec.images and find_spec("PIL")):  # without Pillow, a run has no images
        return
    folder = model_folder(teacher, weights=False, key="teacher.name")
    theirs = ImageProcessor.of(folder, AutoConfig.from_pretrained(folder), spec.config.images.processor)
    if theirs and theirs.expansion(*_SCREEN_SIZE) != spec.codec.images.expansion(*_SCREEN_SIZE):
        raise InputError(
            f"teacher.name: {teacher} makes other tokens of an image than the policy. "
            "Choose a teacher with the same image processor."
        )
