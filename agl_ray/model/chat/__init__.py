"""Converts between chat messages and token ids."""

from agl_ray.model.chat.codec import ChatCodec, Prompt

__all__ = ["ChatCodec", "Prompt"]
