"""The settings of an `EnvAgent`."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from agl_ray.config.load import read_tree
from agl_ray.types import InputError


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Captioner(_Settings):
    """How an episode is turned into a prompt, and what form of reply is asked for."""

    type: Literal["naive", "cot"] = "naive"
    prompt_type: Literal["chat", "single"] = "chat"
    max_history: Annotated[int, Field(ge=-1)] = -1


class EnvConfig(_Settings):
    """An `EnvAgent`'s `agent_config`. docs/agents.md explains each key."""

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


def read_env_config(source: Any) -> EnvConfig:
    try:
        return EnvConfig.model_validate(read_tree({} if source is None else source))
    except ValidationError as error:
        problem = error.errors()[0]
        keys = (Captioner if len(problem["loc"]) > 1 else EnvConfig).model_fields
        reason = f"unknown key. The keys here are: {', '.join(keys)}" if "extra" in problem["type"] else problem["msg"]
        raise InputError(f"agent_config.{'.'.join(map(str, problem['loc']))}: {reason}.") from None
