"""Converts between chat messages and token ids."""

from agl_ray.model.chat.codec import ChatCodec, Prompt
from agl_ray.model.chat.replies import Delta
from agl_ray.model.chat.stream import ReplyStream

__all__ = ["ChatCodec", "Delta", "Prompt", "ReplyStream"]
