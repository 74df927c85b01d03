"""There is no Weave tracer. This says so to a program that imports one."""

from typing import Any, NoReturn


def WeaveTracer(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("agl-ray has no Weave tracer. Use AgentOpsTracer or OtelTracer.")
