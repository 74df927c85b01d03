"""What an algorithm hands to agents: model endpoints and prompt templates."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from agl_ray.types.rollouts import AttemptedRollout

_ENDPOINT = re.compile(r"(?P<root>.*?)(/rollout/[^/]+/attempt/[^/]+)?(?P<v1>/v1)?/?", re.DOTALL)


class Resource(BaseModel):
    """The base class of the things that an algorithm hands to agents."""


class LLM(Resource):
    """An OpenAI-style endpoint. `sampling_parameters` are advice to the agent."""

    resource_type: Literal["llm"] = "llm"
    endpoint: str
    model: str
    api_key: str | None = None
    sampling_parameters: dict[str, Any] = Field(default_factory=dict)

    def get_base_url(self, *args: Any, **kwargs: Any) -> str:
        return self.endpoint


class ProxyLLM(LLM):
    """An endpoint that records calls under the rollout and attempt named in the URL."""

    resource_type: Literal["proxy_llm"] = "proxy_llm"  # type: ignore[assignment]

    def get_base_url(self, rollout_id: str | None, attempt_id: str | None) -> str:
        if (rollout_id is None) != (attempt_id is None):
            raise ValueError("Give both rollout_id and attempt_id, or neither.")
        parts = _ENDPOINT.fullmatch(self.endpoint)
        assert parts, "the pattern matches any text"
        attempt = "" if rollout_id is None else f"/rollout/{rollout_id}/attempt/{attempt_id}"
        return parts["root"] + attempt + (parts["v1"] or "")

    def with_attempted_rollout(self, rollout: AttemptedRollout) -> LLM:
        endpoint = self.get_base_url(rollout.rollout_id, rollout.attempt.attempt_id)
        return LLM(endpoint=endpoint, **self.model_dump(exclude={"endpoint", "resource_type"}))


class PromptTemplate(Resource):
    """A prompt with placeholders, which an algorithm such as APO improves."""

    resource_type: Literal["prompt_template"] = "prompt_template"
    template: str
    engine: Literal["f-string", "jinja", "poml"]

    def format(self, **values: Any) -> str:
        if self.engine != "f-string":
            raise NotImplementedError(f"format() handles f-string templates; render this {self.engine} one yourself.")
        return self.template.format(**values)


ResourceUnion = Annotated[LLM | ProxyLLM | PromptTemplate, Field(discriminator="resource_type")]
NamedResources = dict[str, ResourceUnion]


class ResourcesUpdate(BaseModel):
    """A stored set of named resources. A rollout refers to it by `resources_id`."""

    resources_id: str
    create_time: float
    update_time: float
    version: int
    resources: NamedResources
