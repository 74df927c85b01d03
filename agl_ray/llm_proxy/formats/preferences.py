"""The sampling fields that training overrides or ignores, and that `agl host` applies. All formats name them alike."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from agl_ray.types.calls import Shaping

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]


class Preferences(BaseModel):
    """How a client, or a model's own files, would like replies to be sampled. None leaves it open."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[_Bias, Field(max_length=1024)] | None = None

    def over(self, defaults: "Preferences") -> "Preferences":
        return defaults.model_copy(update=self.model_dump(exclude_none=True))

    def shaping(self) -> Shaping | None:
        """None if replies are sampled from the whole distribution."""
        given = self.model_dump(exclude={"temperature", "max_tokens", "seed", "top_k"}, exclude_none=True)
        shaping = Shaping(top_k=max(0, self.top_k or 0), **given)
        return None if shaping == Shaping() else shaping
