"""The records that a swarm's clients and its server exchange."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from agl_ray.traces.rewards import MAX_REWARD

DEFAULT_PORT = 10086
LONGEST_WAIT_S = 20.0  # how long the server holds one request for a free slot
COUNTED = "The swarm has counted this episode as a failure."  # a note that is added to the agent's error


class Task(BaseModel):
    """A client's task. Episodes form a group if they have the same `task_id`, or, without one, equal tasks."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    main_query: str = ""
    init_messages: list[dict[str, Any]] = []
    task_id: str = ""
    env_type: str = ""
    metadata: dict[str, Any] = {}


class WorkflowOutput(BaseModel):
    """An episode's result. Numbers in `log_metrics` are averaged into the step's metrics; the rest is only stored."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    reward: Annotated[float, Field(allow_inf_nan=False, ge=-MAX_REWARD, le=MAX_REWARD)] | None = None
    is_success: bool | None = None
    metadata: dict[str, Any] = {}
    log_metrics: Annotated[dict[str, Any], Field(max_length=100)] = {}


class OpenaiBaseUrlAndApiKey(BaseModel):
    """The endpoint for one episode's model calls. Anthropic's client takes the same URL and key."""

    base_url: str
    api_key: str = Field(repr=False)
    episode_uuid: str = ""
    model: str = "agl"  # any one name will do


class SwarmStopped(RuntimeError):
    """The run has finished, failed or been stopped, so it takes no more episodes."""
