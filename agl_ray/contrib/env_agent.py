"""`EnvAgent` and its settings, and the reading and writing of EMPO2's tips."""

import functools
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from agl_ray.contrib import environments
from agl_ray.contrib.environments import EnvResponse, Pool, ScienceWorld
from agl_ray.contrib.prompts import ASK_FOR_TIP, Captioner, History, HistoryEntry, as_reply, nearest_action, read_action
from agl_ray.contrib.settings import read_agent_config
from agl_ray.emitter import emit_reward, emit_tips, operation
from agl_ray.litagent import LitAgent
from agl_ray.traces.rewards import REWARD
from agl_ray.types import LLM, AttemptedRollout, InputError, NamedResources, ToolUnavailableError
from agl_ray.types.calls import Message
from agl_ray.types.training import INTRINSIC

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_DEFAULT_STEPS = 30
_EXTRINSIC = "extrinsic_reward"
_ADDED_BY_THE_RUN = ("train_mode", "global_steps", "data_id")


class EnvConfig(BaseModel):
    """An `EnvAgent`'s `agent_config`. docs/agents.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    env_name: str | None = None
    captioner: Captioner = Captioner()
    max_steps: Annotated[int, Field(ge=1)] | None = None
    step_timeout_s: Annotated[float, Field(gt=0)] = 120
    format_penalty: Annotated[float, Field(ge=0)] = 0
    reward_scale: float = Field(1, gt=0, validation_alias=AliasChoices("reward_scale", "reawrd_scale"))
    use_success_rate: bool = False
    use_action_correction: bool = False
    record_original_action: bool = True
    seed: int = 0
    # Accepted since Agent Lightning's files have them. Here observations and rollouts are always stored.
    log_env_obs: bool = True
    save_rollout: bool = True
    binary_reward: Literal[False] = False
    alfworld_kwargs: dict[str, Any] | None = None


class EnvAgent(LitAgent[Any]):
    """An agent that plays a text environment, with one model call for each action.

    `config` is a dict, an OmegaConf tree or a path. `make_env` makes any environment other than ScienceWorld.
    """

    def __init__(self, config: Any = None, make_env: Callable[[], Any] | None = None) -> None:
        super().__init__()
        self.config = settings = read_agent_config(EnvConfig, config)
        if make_env is None and settings.env_name != "scienceworld":
            raise InputError(
                f"agent_config.env_name: it is {settings.env_name!r}, and only 'scienceworld' is built in. "
                "For another environment, pass its class: EnvAgent(config, MyEnvironment)."
            )
        make_env = make_env or functools.partial(ScienceWorld, lists_actions=settings.use_action_correction)
        self._pool = Pool(make_env, settings.step_timeout_s)

    @contextmanager
    def task_checker(self) -> Iterator[Callable[[Any], None]]:
        env = self._pool.make_env()

        def check(task: Any) -> None:
            self._max_steps(task)
            if hasattr(env, "check_task"):
                env.check_task(task)

        try:
            if not all(callable(getattr(env, method, None)) for method in ("reset", "step")):
                raise InputError(f"agent: its environment, a {type(env).__name__}, needs the methods reset and step.")
            yield check
        finally:
            environments.close([env])

    async def rollout_async(self, task: Any, resources: NamedResources, rollout: AttemptedRollout) -> None:
        """Plays one episode. Every reward names its call, so the rollout's total is their sum."""
        from openai import AsyncOpenAI, BadRequestError

        llm, settings, pool = resources["main_llm"], self.config, self._pool
        assert isinstance(llm, LLM)
        mode = task.get("train_mode") if isinstance(task, dict) else None
        scale = settings.reward_scale if rollout.mode == "train" else 1
        total, overflow = 0.0, None
        async with AsyncOpenAI(base_url=llm.endpoint, api_key=llm.api_key or "unused") as client, pool.borrow() as env:
            state = await pool.call(environments.reset, env, task, self._seed(task))
            history = self._history(state)
            for number in range(self._max_steps(task)):
                now = history.entries[-1]
                if mode in ("off-policy", "on-policy-with-tips"):
                    now.tips = await _recall_tips(client, _task_key(task), history)
                without_tips = history.messages(with_tips=False) if mode == "off-policy" else None
                try:
                    response = await _ask(client, llm, history.messages(), without_tips)
                except BadRequestError as error:
                    if number == 0 or not _is_overflow(error):
                        raise
                    overflow = error  # raised below, once the environment is back in its pool
                    break
                well_formed = self._choose_action(now, response.choices[0].message, state)
                state = await _step(pool, env, now.action)
                earned = float(state.info.get("success", 0)) if settings.use_success_rate else state.reward
                parts = {_EXTRINSIC: scale * earned, INTRINSIC: 0.0 if well_formed else -settings.format_penalty}
                reward_options = {"primary_key": _EXTRINSIC, "call": response, "observation": now.observation}
                emit_reward(parts, **reward_options)
                total += earned
                history.entries.append(HistoryEntry(state.observation))
                if state.done:
                    break
            if mode and not overflow:
                await _write_tips(client, llm, _task_key(task), history, total)
        stats = {"steps": len(history.entries) - 1, "out_of_context": float(overflow is not None)}
        if "success" in state.info:
            stats["success"] = float(state.info["success"])
        emit_reward(parts | stats, **reward_options)  # replaces the last reward, to add the episode's stats
        if overflow:
            raise overflow

    def demonstrate(self, env: Any, task: Any, actions: Sequence[str]) -> list[dict[str, list[Message]]]:
        """Plays the given actions. Returns conversations for SFT, with the prompts that a rollout would have."""
        history = self._history(environments.reset(env, task, self._seed(task)))
        chats: list[list[Message]] = []
        for action in actions:
            now = history.entries[-1]
            now.action, now.reply = action, as_reply(action, self.config.captioner)
            chat = [*history.messages(), {"role": "assistant", "content": now.reply}]
            chats = [*(each for each in chats if each != chat[: len(each)]), chat]
            if (state := environments.step(env, action)).done:
                break
            history.entries.append(HistoryEntry(state.observation))
        return [{"messages": chat} for chat in chats]

    def _history(self, first: EnvResponse) -> History:
        task, help_ = (str(first.info.get(key, "")) for key in ("task", "help"))
        return History(self.config.captioner, task, help_, [HistoryEntry(first.observation)])

    def _choose_action(self, now: HistoryEntry, message: Any, state: EnvResponse) -> bool:
        """Sets the entry's action. Returns whether the reply was well formed."""
        settings, reply = self.config, message.content or ""
        now.action, well_formed = read_action(reply, settings.captioner, hasattr(message, "reasoning_content"))
        if settings.use_action_correction:
            if "actions" not in state.info:
                raise ValueError("use_action_correction needs the valid actions, in the environment's info['actions'].")
            now.action = nearest_action(now.action, state.info["actions"])
        now.reply = reply if settings.record_original_action else as_reply(now.action, settings.captioner)
        return well_formed

    def _max_steps(self, task: Any) -> int:
        own = task.get("max_steps") if isinstance(task, dict) else None
        steps = _DEFAULT_STEPS if own in (None, "") else environments.whole_number(own)
        if not steps:
            raise ValueError(f"its max_steps, {own!r}, must be a whole number of 1 or more")
        return self.config.max_steps or steps

    def _seed(self, task: Any) -> int:
        """The rollouts of a task must start alike, or they could not be compared."""
        return zlib.crc32(f"{self.config.seed}/{_task_key(task)}".encode())


def _task_key(task: Any) -> str:
    own = {key: each for key, each in task.items() if key not in _ADDED_BY_THE_RUN} if isinstance(task, dict) else task
    return json.dumps(own, sort_keys=True)


async def _step(pool: Pool, env: Any, action: str) -> EnvResponse:
    try:
        return await pool.call(environments.step, env, action)
    except TimeoutError as error:
        if getattr(env, "every_action_is_quick", False):
            raise ToolUnavailableError(str(error)) from None
        raise


async def _ask(client: "AsyncOpenAI", llm: LLM, messages: Any, train_messages: Any = None) -> Any:
    extra = {"train_messages": train_messages} if train_messages else None
    return await client.chat.completions.create(model=llm.model, messages=messages, extra_body=extra)


def _is_overflow(error: Any) -> bool:
    return error.code == "context_length_exceeded"


async def _recall_tips(client: "AsyncOpenAI", bucket: str, history: History) -> list[str]:
    """The tips for the current observation that the prompt does not show yet."""
    query = {"bucket": bucket, "situation": history.entries[-1].observation}
    answer: Any = await client.post("/tips", body=query, cast_to=object)
    return [tip for tip in answer["tips"] if all(tip not in entry.tips for entry in history.visible)]


async def _write_tips(client: "AsyncOpenAI", llm: LLM, bucket: str, history: History, score: float) -> None:
    from openai import BadRequestError

    messages = history.messages(with_tips=False)
    messages[-1]["content"] += f"\n\n{ASK_FOR_TIP}"
    try:
        with operation(name=REWARD):  # like a judge's, this call is not trained on
            summary = " ".join(((await _ask(client, llm, messages)).choices[0].message.content or "").split())
    except BadRequestError as error:
        if not _is_overflow(error):
            raise
        summary = ""
    played = history.entries[:-1]
    tips = [(e.observation, f"{summary} I did '{e.action}' here, and scored {score:g}.".strip()) for e in played]
    emit_tips(bucket, tips)
