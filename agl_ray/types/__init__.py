"""The public records. Those that only training needs are in `agl_ray.types.training`.

They are imported on first use, so that the engines and the learner's kernels run where there is no pydantic.
"""

from agl_ray._lazy import names_of_stub

__all__, __getattr__, __dir__ = names_of_stub(__name__, __file__)
