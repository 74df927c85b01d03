"""What counts as a task: any JSON value within two limits."""

import json
from typing import Any

MAX_TASK_BYTES = 16 * 2**20
MAX_TASK_DEPTH = 64
STEP_KEYS = ("global_steps", "train_mode")  # an algorithm may add these to a task, which stays the same task


def encode_task(task: Any) -> str:
    """The task as JSON. Raises ValueError, saying why, if it would not reach the agent as it is."""
    level = [task]
    for _ in range(MAX_TASK_DEPTH + 1):
        dicts = [value for value in level if isinstance(value, dict)]
        if odd_keys := [key for value in dicts for key in value if not isinstance(key, str)]:
            raise ValueError(f"its key {odd_keys[0]!r} is not a string")
        lists = [value for value in level if isinstance(value, list | tuple)]
        level = [item for items in (*lists, *(value.values() for value in dicts)) for item in items]
        if not level:
            break
        if len(level) > MAX_TASK_BYTES:
            raise ValueError(f"it is larger than {MAX_TASK_BYTES >> 20} MiB")
    else:
        raise ValueError(f"it is nested more than {MAX_TASK_DEPTH} deep")
    try:
        text = json.dumps(task, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"it is not JSON ({error}); use strings, finite numbers, lists and dicts") from None
    if len(text) > MAX_TASK_BYTES:
        raise ValueError(f"it is larger than {MAX_TASK_BYTES >> 20} MiB; pass a path and let the agent read the file")
    return text
