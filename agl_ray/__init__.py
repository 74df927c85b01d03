"""Reinforcement learning for any LLM agent, native to Ray.

The names in `__init__.pyi` are imported on first use, so an agent loads no torch, transformers, Ray or LiteLLM.
"""

from agl_ray._lazy import names_of_stub

__version__ = "0.1.0"
__all__, __getattr__, __dir__ = names_of_stub(__name__, __file__)
