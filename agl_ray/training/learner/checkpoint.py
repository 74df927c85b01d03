"""A rank's part in writing and reading a checkpoint. It writes only its share, and reads only its shards."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from agl_ray.model.storage import Bucket, StoredModel, write_tensors
from agl_ray.model.tensor_files import OpenFile, TensorFiles
from agl_ray.training.learner.sharding import background_group

# Writes what it holds into a folder, from any thread. What was on a GPU has been copied. What was in host memory has
# not, and so must not change until then.
Snapshot = Callable[[Path], None]


def nested(parts: Mapping[str, Snapshot]) -> Snapshot:
    """Each part goes to the subfolder of its name."""

    def write(folder: Path) -> None:
        for name, part in parts.items():
            part(folder / name)

    return write


def model_snapshot(model: StoredModel, buckets: Iterator[Bucket], dtype: torch.dtype) -> Snapshot:
    """A Hugging Face folder, whose files the ranks divide among them."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    files = model.plan_files(dtype, ranks)
    own: dict[str, Bucket] = {file: {} for file in sorted(set(files.values()))[rank::ranks]}
    for bucket in buckets:
        for name, tensor in bucket.items():
            if files[name] in own:
                own[files[name]][name] = tensor.cpu()

    def write(folder: Path) -> None:
        if rank == 0:
            model.write_description(folder, dtype, files)
        for file, tensors in own.items():
            write_tensors(tensors, folder / file)

    return write


def state_snapshot(state: Mapping[str, Any]) -> Snapshot:
    """In torch's distributed format. It does not wait for the disk, which the driver flushes later."""
    on_host, group = _on_host(state), background_group()

    def write(folder: Path) -> None:
        try:
            dcp.save(on_host, storage_writer=dcp.FileSystemWriter(folder, sync_files=False), process_group=group)
        except dcp.CheckpointException as error:  # which is no Exception
            raise RuntimeError(str(error)) from None

    return write


def _on_host(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _on_host(each) if isinstance(each, dict) else each.detach().to("cpu") for key, each in state.items()}


@dataclass(frozen=True)
class Saved:
    """A checkpoint, or a folder in one. It may be on another machine, so only `open_file` reaches it."""

    folder: Path
    open_file: OpenFile

    def within(self, name: str) -> "Saved":
        return Saved(self.folder / name, self.open_file)

    def read_json(self, name: str) -> dict[str, Any]:
        with self.open_file(self.folder / name) as file:
            return json.load(file)

    def model_files(self) -> TensorFiles:
        return TensorFiles.of_model(self.folder / "model", self.open_file)

    def has_state(self, name: str) -> bool:
        try:
            self.open_file(self.folder / name / ".metadata").close()
        except FileNotFoundError:
            return False
        return True

    def load_state(self, state: dict[str, Any], name: str) -> None:
        """Fills the tensors of `state`, whatever number of ranks wrote them."""
        reader = dcp.FileSystemReader(self.folder / name)
        reader.fs = _Files(self.open_file)
        dcp.load(state, storage_reader=reader)


class _Files(FileSystem):
    def __init__(self, open_file: OpenFile) -> None:
        self._open_file = open_file

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with self._open_file(Path(path)) as file:
            yield file
