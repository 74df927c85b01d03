"""EMPO2's records: its config keys, the tips that an episode leaves, and an agent's request for tips."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationInfo, field_validator

from agl_ray.config.schema import Count, LocalPath, Section
from agl_ray.llm_proxy.formats.fields import Fields
from agl_ray.traces.rewards import TIPS
from agl_ray.types.training import Outcome


class TipsConfig(Section):
    """The config's section `tips`."""

    off_policy: Annotated[float, Field(ge=0, le=1)] = 0.17
    """EMPO2: the share of steps that are sampled with tips and trained without."""
    on_policy: Annotated[float, Field(ge=0, le=1, validate_default=True)] = 0.08
    """The share of steps that are sampled and trained with tips. The rest have none."""
    encoder: LocalPath = "sentence-transformers/all-MiniLM-L6-v2"
    """Embeds situations, as the mean over their tokens. A hub name or a folder."""
    similarity: Annotated[float, Field(ge=-1, le=1)] = 0.5
    """A tip is recalled where the cosine of the situations is above this."""
    count: Count = 10
    """The most tips recalled at once, those of the best episodes first."""
    capacity: Count = 1000
    """The tips, and the states, that a bucket holds. The oldest go first."""
    novelty_similarity: Annotated[float, Field(ge=-1, le=1)] = 0.95
    """A state has been seen before if its cosine with an earlier one is above this."""

    @field_validator("on_policy")
    @classmethod
    def _are_shares(cls, share: float, others: ValidationInfo) -> float:
        if share + others.data.get("off_policy", 0) > 1:
            raise ValueError("together with tips.off_policy it must be at most 1")
        return share


class TipsQuery(Fields):
    """The body of a request to the route `tips`."""

    bucket: str
    situation: str


@dataclass(frozen=True)
class Tips:
    """What an episode leaves for the memory."""

    bucket: str
    entries: list[tuple[str, str]]  # the situation in which a tip applies, and the tip


_TIPS = TypeAdapter(Tips)


def tips_of(outcome: Outcome) -> Tips | None:
    try:
        return _TIPS.validate_json(outcome.attachments[TIPS])
    except (KeyError, ValueError):  # counted among the episodes that left none
        return None
