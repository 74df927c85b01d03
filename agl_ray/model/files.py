"""Finds a model's files, on disk or on the hub."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import hf_hub_download, resolve_revision, snapshot_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors import SafetensorError, safe_open

from agl_ray.types import InputError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_WEIGHT_FILES = ["model*.safetensors"]
_USUAL_FILES = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "model.safetensors.index.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
]
_SAMPLE_BYTES = 2**16
COPIES: dict[str, Path] = {}  # model name -> this node's copy, for models that came from another node


def model_folder(name: str, *, weights: bool = True, key: str = "model.name") -> Path:
    """The local folder of a model. The hub is asked only for what the cache lacks."""
    if name in COPIES:
        folder = COPIES[name]
    elif os.path.isdir(name):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        folder = Path(name)
    else:
        try:
            folder = _cached(name, weights) or _download(name, weights)
        except Exception as error:
            reason = str(error).strip().splitlines()[0]
            raise InputError(
                f"{key}: {name} is not a folder, and the hub did not supply it. Check its spelling, or log in with "
                f"`hf auth login` if the model is private. The cause: {reason}"
            ) from None
    if not (folder / "config.json").is_file():
        raise InputError(f"{key}: {name} has no config.json. Name a model in Hugging Face's format.")
    if weights and not has_weights(folder):
        raise InputError(f"{key}: {name} lacks model.safetensors or a shard of it. Save it with save_pretrained.")
    return folder


def refuse_quantised(name: str, key: str = "model.name") -> None:
    """It reads only the config."""
    config = json.loads((model_folder(name, weights=False) / "config.json").read_text(encoding="utf-8"))
    if settings := config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config"):
        raise InputError(
            f"{key}: {name} is quantised ({settings.get('quant_method', 'by bitsandbytes')}), and such weights "
            "cannot be trained. Name its bf16 version. If it has none, load it in transformers with a "
            "quantization_config that has dequantize=True, and name the folder that save_pretrained writes."
        )


def _cached(name: str, weights: bool) -> Path | None:
    try:
        folder = Path(snapshot_download(name, allow_patterns=patterns(weights), local_files_only=True))
    except FileNotFoundError:
        return None
    described = all((folder / file).is_file() for file in ("config.json", "tokenizer_config.json"))
    return folder if described and (not weights or has_weights(folder)) else None


def _download(name: str, weights: bool) -> Path:
    with contextlib.nullcontext() if weights else disable_progress_bars():
        with contextlib.suppress(LocalEntryNotFoundError):
            snapshot_download(name, allow_patterns=patterns(weights))
        return _cached(name, weights) or _download_by_name(name, weights)


def _download_by_name(name: str, weights: bool) -> Path:
    """Some mirrors of the hub serve a model's files, but no list of them."""
    revision = resolve_revision(name)
    folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent

    def fetch(files: Iterable[str]) -> None:
        for file in files:
            try:
                hf_hub_download(name, file, revision=revision)
            except EntryNotFoundError as error:
                if not (_is_404(error) or _is_404(error.__cause__)):
                    raise

    fetch(_USUAL_FILES)
    if weights:
        fetch(weight_files(folder))
    return folder


def _is_404(error: BaseException | None) -> bool:
    """The client reports a 404 without the hub's own error header as the cause of a failure to connect."""
    return isinstance(error, HfHubHTTPError) and error.response.status_code == 404


def patterns(weights: bool) -> list[str]:
    return _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES


def has_weights(folder: Path) -> bool:
    return all((folder / shard).is_file() for shard in weight_files(folder))


def weights_digest(name: str) -> str | None:
    """A fingerprint of the model's weights, or None if they are not on this machine.

    It hashes only a piece from the middle of each tensor, since reading a large model would take minutes.
    """
    folder = model_folder(name, weights=False)
    if not has_weights(folder):
        return None
    samples = {}
    for shard in weight_files(folder):
        _check_whole(folder / shard)
        with (folder / shard).open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
            for tensor in header.keys() - {"__metadata__"}:
                start, end = header[tensor]["data_offsets"]
                length = min(end - start, _SAMPLE_BYTES)
                file.seek(data + (start + end - length) // 2)
                samples[tensor] = hashlib.sha256(file.read(length)).hexdigest()
    return hashlib.sha256(json.dumps(samples, sort_keys=True).encode()).hexdigest()[:16]


def _check_whole(file: Path) -> None:
    """Opening it checks its header, and that it is as long as the header says."""
    try:
        with safe_open(file, "numpy"):
            pass
    except SafetensorError as error:
        raise InputError(f"model.name: {file} is damaged or cut short. Fetch or save it again. ({error})") from None


def weight_files(folder: Path) -> set[str]:
    """The names of those that transformers would load."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.is_file() or not index.is_file():
        return {whole.name}
    return set(json.loads(index.read_text())["weight_map"].values())
