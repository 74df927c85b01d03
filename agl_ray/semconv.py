"""Span names and attribute keys (semantic conventions), under the names that Agent Lightning programs import."""

from enum import Enum

from agl_ray import emitter
from agl_ray.traces import rewards, tree
from agl_ray.types import spans

AGL_ANNOTATION = rewards.ANNOTATION
AGL_MESSAGE = emitter.MESSAGE
AGL_OBJECT = emitter.OBJECT
AGL_EXCEPTION = emitter.EXCEPTION
AGL_OPERATION = tree.OPERATION
AGL_REWARD = rewards.REWARD
AGL_VIRTUAL = spans.VIRTUAL

RewardPydanticModel = rewards.RewardPart
LinkPydanticModel = rewards.LinkMatch


class LightningResourceAttributes(Enum):
    """Keys of an OpenTelemetry resource. The first three place a span that reaches the store over OTLP."""

    ROLLOUT_ID = spans.ROLLOUT_ID
    ATTEMPT_ID = spans.ATTEMPT_ID
    SPAN_SEQUENCE_ID = spans.SEQUENCE_ID
    TRACER_NAME = "agentlightning.tracer.name"


class LightningSpanAttributes(Enum):
    """Keys, and prefixes of keys, that the emitters write into a span's attributes."""

    REWARD = rewards.REWARD
    LINK = rewards.LINK
    TAG = rewards.TAG
    MESSAGE_BODY = emitter.MESSAGE_BODY
    OBJECT_TYPE = emitter.OBJECT_TYPE
    OBJECT_LITERAL = emitter.OBJECT_LITERAL
    OBJECT_JSON = emitter.OBJECT_JSON
    OPERATION_NAME = tree.OPERATION_NAME
    OPERATION_INPUT = tree.OPERATION_INPUT
    OPERATION_OUTPUT = tree.OPERATION_OUTPUT


class RewardAttributes(Enum):
    """The fields of each part of a reward, as in `agentlightning.reward.0.value`."""

    REWARD_NAME = "name"
    REWARD_VALUE = "value"


class LinkAttributes(Enum):
    """The fields of each link, as in `agentlightning.link.0.key_match`."""

    KEY_MATCH = "key_match"
    VALUE_MATCH = "value_match"
