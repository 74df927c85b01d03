"""Translates between a model's weights in memory and the tensors of its files, a block at a time.

The two differ for many families: transformers renames tensors as it loads them, joins experts into one, and leaves out
those that it has no use for. Only its own conversions know how, so this module asks them.
"""

import json
import math
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import logging

from agl_ray.model.loading import NO_HUB_KERNELS, empty_model, meta_model, read_config
from agl_ray.model.tensor_files import INDEX_FILE, WHOLE_FILE, TensorFiles
from agl_ray.types import InputError

Bucket = dict[str, Tensor]  # the weights of one block, or of one layer outside the blocks
Spans = Mapping[str, range]  # by the name of a weight: a run of its flattened elements
ReadSpans = Callable[[Spans], Iterator[tuple[str, Tensor]]]
_BLOCK_NUMBER = re.compile(r"\.\d+\.")
_FILE_BYTES = 5 * 10**9
_COMPARED_ELEMENTS = 2**16


class _Piece(NamedTuple):
    """Where the elements of one stored tensor go, in a span of a weight that transformers converts."""

    number: int  # of the stored tensor, among those of its block's converted weights
    source: slice | Tensor
    target: slice | Tensor


class StoredModel:
    """The model whose config is in `base`, as it is stored in `files`. By default those are the base's own."""

    def __init__(self, base: Path, files: TensorFiles | None = None) -> None:
        self._base, self._files = base, files or TensorFiles.of_model(base)
        self._converter = _load_without_memory(_with_tying(read_config(base), tied=False), self._files)
        self._state: Bucket = self._converter.state_dict()
        self._groups: dict[str, list[str]] = {}
        for name in self._state:
            block = _BLOCK_NUMBER.search(name)
            self._groups.setdefault(name[: block.end()] if block else name.rpartition(".")[0], []).append(name)
        self._pieces: dict[object, list[list[_Piece]]] = {}
        stored = {key: self.as_stored(self._empty(names)) for key, names in self._groups.items()}
        self._stored_groups = [self._groups[key] for key, tensors in stored.items() if tensors]
        self._unused = sorted(self._files.empty.keys() - {name for tensors in stored.values() for name in tensors})

    def empty_model(self) -> Any:
        """The model without its weights. As in transformers, a head that differs from the embedding is never tied."""
        config, model = read_config(self._base), self._converter
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        names = [self.stored_name(f"{name}.weight") for name, layer in model.named_modules() if layer in layers]
        if len(names) == 2 and all(name in self._files.empty for name in names):
            start = range(min(_COMPARED_ELEMENTS, *(self._files.empty[name].numel() for name in names)))
            if not torch.equal(*(self._files.read(name, start).float() for name in names)):
                config = _with_tying(config, tied=False)
        return empty_model(config)

    def read(self, spans: Spans) -> Iterator[tuple[str, Tensor]]:
        """Each of the spans as a flat tensor. No other part of a weight is read."""
        for names in self._groups.values():
            if not spans.keys() & names:
                continue
            renamed = {id(tensor): name for name, tensor in self._revert(self._empty(names)).items()}
            for name in names:
                if name in spans and id(self._state[name]) in renamed:
                    yield name, self._read(renamed[id(self._state[name])], spans[name])
            yield from self._read_converted([name for name in names if id(self._state[name]) not in renamed], spans)

    def read_whole(self, name: str) -> Tensor:
        ((_, flat),) = self.read({name: range(self._state[name].numel())})
        return flat.view(self._state[name].shape)

    def stored_name(self, name: str) -> str:
        """Of a weight that is stored as it is."""
        return next(iter(self._revert({name: self._state[name]})))

    def as_stored(self, weights: Bucket) -> Bucket:
        """A whole block's weights, as exactly the tensors that the files have for it."""
        return {name: tensor for name, tensor in self._revert(weights).items() if name in self._files.empty}

    def buckets(self, weight: Callable[[str], Tensor]) -> Iterator[Bucket]:
        """All the weights under the model's own names. `weight` gives each when its turn comes."""
        for names in self._stored_groups:
            yield {name: weight(name) for name in names}

    def stored_buckets(self, weight: Callable[[str], Tensor]) -> Iterator[Bucket]:
        """Exactly the files' tensors. Those that the model does not use, such as a draft head, stay as they are."""
        yield from map(self.as_stored, self.buckets(weight))
        for name in self._unused:
            yield {name: self._files.read_whole(name)}

    def plan_files(self, dtype: torch.dtype, writers: int) -> dict[str, str]:
        """The file for each stored tensor, so that all writers have about as much to write."""
        buckets = [*map(self.as_stored, self.buckets(self._state.__getitem__))]
        buckets += [{name: self._files.empty[name]} for name in self._unused]
        sizes = [sum(tensor.numel() for tensor in bucket.values()) * dtype.itemsize for bucket in buckets]
        wanted = math.ceil(sum(sizes) / _FILE_BYTES / writers) * writers
        shares = [sum(sizes[:place]) * wanted // sum(sizes) for place in range(len(sizes))]
        used = sorted(set(shares))
        files = [f"model-{used.index(share) + 1:05d}-of-{len(used):05d}.safetensors" for share in shares]
        pairs = zip(buckets, files, strict=True)
        return {name: file if len(used) > 1 else WHOLE_FILE for bucket, file in pairs for name in bucket}

    def write_description(self, folder: Path, dtype: torch.dtype, files: Mapping[str, str]) -> None:
        """Writes all of a Hugging Face folder but the weights and the tokenizer."""
        folder.mkdir(parents=True, exist_ok=True)
        config = json.loads((self._base / "config.json").read_text(encoding="utf-8"))
        for part in [config, *(each for each in config.values() if isinstance(each, dict))]:
            if part is config or "dtype" in part or "torch_dtype" in part:
                part.pop("torch_dtype", None)
                part["dtype"] = str(dtype).removeprefix("torch.")
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        if WHOLE_FILE not in files.values():
            (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2))
        for file in [*self._base.glob("generation_config.json"), *self._base.glob("*processor_config.json")]:
            shutil.copyfile(file, folder / file.name)

    def _empty(self, names: list[str]) -> Bucket:
        return {name: self._state[name] for name in names}

    def _revert(self, weights: Bucket) -> Bucket:
        """Files that were saved from a model without its head lack the prefix of all names."""
        prefix, present = f"{self._converter.base_model_prefix}.", self._files.empty
        reverted = revert_weight_conversion(self._converter, weights).items()
        return {name.removeprefix(prefix) if name.removeprefix(prefix) in present else name: t for name, t in reverted}

    def _read(self, name: str, span: range) -> Tensor:
        if name not in self._files.empty:
            raise InputError(f"model.name: its files lack the tensor {name}. Save the whole model again.")
        return self._files.read(name, span)

    def _read_converted(self, names: list[str], spans: Spans) -> Iterator[tuple[str, Tensor]]:
        if not spans.keys() & names:
            return
        stored, own = list(self._revert(self._empty(names)).items()), [spans.get(name, range(0)) for name in names]
        kind = tuple((_BLOCK_NUMBER.sub(".", name, 1), self._state[name].shape) for name in names), tuple(own)
        if kind not in self._pieces:  # the same for most blocks, and costly to find
            self._pieces[kind] = self._find_pieces(names, own)
        for name, span, pieces in zip(names, own, self._pieces[kind], strict=True):
            part = torch.empty(len(span))
            for number, source, target in pieces:
                key, empty = stored[number]
                whole = range(empty.numel())
                read = self._read(key, whole[source]) if isinstance(source, slice) else self._read(key, whole)[source]
                part[target] = read.float()
            if name in spans:
                yield name, part

    def _find_pieces(self, names: list[str], spans: list[range]) -> list[list[_Piece]]:
        """Numbers the elements of the weights, and sees where the conversion puts each number."""
        sizes = [self._state[name].numel() for name in names]
        numbers = torch.arange(sum(sizes), dtype=torch.int32 if sum(sizes) < 2**31 else torch.int64).split(sizes)
        numbered = {name: each.view(self._state[name].shape) for name, each in zip(names, numbers, strict=True)}
        stored = [tensor.flatten() for tensor in self._revert(numbered).values()]
        if sum(map(len, stored)) != sum(sizes):
            raise InputError(f"model.name: transformers does more to {names[0]} than rearrange it. Choose another.")
        firsts = [sum(sizes[:place]) + span.start for place, span in enumerate(spans)]
        return [list(_pieces(stored, first, len(span))) for first, span in zip(firsts, spans, strict=True)]


def write_tensors(tensors: Bucket, file: Path) -> None:
    """safetensors refuses tensors that share memory, as tied weights do."""
    own, seen = {}, set()
    for name, tensor in tensors.items():
        memory = tensor.untyped_storage().data_ptr()
        own[name] = tensor.clone(memory_format=torch.contiguous_format) if memory in seen else tensor.contiguous()
        seen.add(memory)
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(own, file, {"format": "pt"})


def _pieces(stored: list[Tensor], first: int, count: int) -> Iterator[_Piece]:
    """The parts of the stored tensors that hold the `count` numbers from `first` on."""
    for number, numbers in enumerate(stored):
        (source,) = ((numbers >= first) & (numbers < first + count)).nonzero(as_tuple=True)
        if len(source):
            yield _Piece(number, _as_slice(source), _as_slice(numbers[source].long() - first))


def _as_slice(indices: Tensor) -> slice | Tensor:
    return slice(int(indices[0]), int(indices[-1]) + 1) if bool((indices.diff() == 1).all()) else indices


def _with_tying(config: Any, tied: bool) -> Any:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
    return config


def _load_without_memory(config: Any, files: TensorFiles) -> Any:
    """A model remembers which conversions its files needed."""
    model = meta_model(config)
    with _quiet():  # it would report a tied head as missing
        return type(model).from_pretrained(
            None, config=model.config, state_dict=dict(files.empty), device_map="meta", **NO_HUB_KERNELS
        )


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)
