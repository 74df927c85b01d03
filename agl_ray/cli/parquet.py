"""Exported rollouts as parquet. The fields that have no fixed shape are JSON text."""

import json
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from agl_ray.traces.views import RolloutView, as_export_line

_IDS, _TEXT = pa.list_(pa.int32()), pa.string()
_CALL = {
    **dict.fromkeys(("prompt_ids", "output_ids", "train_prompt_ids"), _IDS),
    **dict.fromkeys(("text", "finish_reason", "grammar", "reward_parts"), _TEXT),
    **dict.fromkeys(("temperature", "reward"), pa.float64()),
    "logprobs": pa.list_(pa.float32()),
    "version": pa.int64(),
    "excluded": pa.bool_(),
}
_ROLLOUT = {
    **dict.fromkeys(("rollout_id", "group_id", "mode", "status", "task", "error", "ending"), _TEXT),
    **dict.fromkeys(("step", "attempts"), pa.int64()),
    "reward": pa.float64(),
    "calls": pa.list_(pa.struct(_CALL)),
}


async def write_parquet(pages: AsyncIterator[list[RolloutView]], file: Path) -> int:
    count = 0
    with pyarrow.parquet.ParquetWriter(file, schema := pa.schema(_ROLLOUT)) as writer:
        async for page in pages:
            writer.write_table(pa.Table.from_pylist(list(map(_row, page)), schema))
            count += len(page)
    return count


def _row(view: RolloutView) -> dict[str, Any]:
    line = as_export_line(view)
    calls = [call | {"reward_parts": json.dumps(call["reward_parts"])} for call in line["calls"]]
    error = line["error"] and line["error"].encode(errors="backslashreplace").decode()  # Arrow has no lone surrogates
    return line | {"task": json.dumps(line["task"]), "error": error, "calls": calls}
