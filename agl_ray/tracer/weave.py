"""A placeholder, so that a program which uses Agent Lightning's Weave tracer gets a clear error."""

from typing import Any, NoReturn


def WeaveTracer(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("agl-ray has no Weave tracer. Use AgentOpsTracer or OtelTracer.")
