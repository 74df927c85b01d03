"""Reads parts of the tensors in safetensors files, also where the files are on another machine."""

import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from agl_ray.types import InputError

OpenFile = Callable[[Path], BinaryIO]
WHOLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


def open_local(file: Path) -> BinaryIO:
    return file.open("rb")


class TensorFiles:
    """The tensors of some files. Only the headers are read at first."""

    def __init__(self, files: Iterable[Path], open_file: OpenFile = open_local) -> None:
        self.empty: dict[str, Tensor] = {}  # each tensor's shape and type, on the meta device
        self._open = open_file
        self._places: dict[str, tuple[Path, int]] = {}
        for path in files:
            with open_file(path) as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                for name, entry in header.items():
                    if entry["dtype"] not in _DTYPES:
                        raise InputError(f"model.name: {name} is quantised to {entry['dtype']}. Use a bf16 model.")
                    self.empty[name] = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
                    self._places[name] = path, file.tell() + entry["data_offsets"][0]

    @classmethod
    def of_model(cls, folder: Path, open_file: OpenFile = open_local) -> "TensorFiles":
        try:
            return cls([folder / WHOLE_FILE], open_file)
        except FileNotFoundError:
            with open_file(folder / INDEX_FILE) as index:
                return cls(sorted({folder / name for name in json.load(index)["weight_map"].values()}), open_file)

    def read(self, name: str, span: range) -> Tensor:
        """The elements in `span` of the flattened tensor."""
        (path, start), dtype = self._places[name], self.empty[name].dtype
        part = torch.empty(len(span), dtype=dtype)
        with self._open(path) as file:
            file.seek(start + span.start * dtype.itemsize)
            if file.readinto(part.view(torch.uint8).numpy()) != part.nbytes:  # type: ignore[attr-defined]
                raise InputError(f"{path} is cut short. Fetch or save it again.")
        return part

    def read_whole(self, name: str) -> Tensor:
        shape = self.empty[name].shape
        return self.read(name, range(math.prod(shape))).view(shape)
