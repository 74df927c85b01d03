"""Reads image files within limits, and turns them into a model's pixels and placeholders. It needs no torch."""

import functools
import io
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 2**25  # an 8K screen has a few less
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Family:
    """How an architecture takes images."""

    token: str  # what its chat template writes for one, and its processor expands
    pixel_keys: tuple[str, ...]  # the arguments of its `get_image_features`
    has_grid_positions: bool = False  # a placeholder's position has a row and a column
    sees_whole_image: bool = False  # a placeholder also sees those after it
    tile_option: str | None = None  # of its processor. The tower gives a fixed count of features for that size


FAMILIES = {
    "idefics3": Family("<image>", ("pixel_values", "pixel_attention_mask"), tile_option="max_image_size"),
    "qwen3_vl": Family("<|image_pad|>", ("pixel_values", "image_grid_thw"), has_grid_positions=True),
    "gemma3": Family("<start_of_image>", ("pixel_values",), sees_whole_image=True, tile_option="size"),
}
FAMILY_NAMES = "SmolVLM, Idefics3, Qwen3-VL or Gemma 3"


class Expansion(NamedTuple):
    """The text that replaces a family's token for one image, and how many placeholders it has."""

    text: str
    placeholders: int


def _check_pillow() -> None:
    if not find_spec("PIL"):
        raise ValueError("Pillow is not installed. Run `scripts/setup images`")


def open_image(data: bytes) -> Any:
    """Reads only the header. Raises ValueError, saying why, for an image that is not taken."""
    _check_pillow()
    from PIL import Image

    too_large = ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels. Scale it down")
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"it is larger than {MAX_IMAGE_BYTES >> 20} MiB. Scale it down")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError):
        raise ValueError("it is not a PNG, JPEG, WebP or GIF file. Send one of those") from None
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise too_large
    return image


def decode_image(data: bytes) -> Any:
    """In RGB, upright, and on white where it is transparent. Raises ValueError like `open_image`."""
    image = open_image(data)
    from PIL import Image, ImageOps

    try:
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise ValueError("it is animated. Send one frame")
        image = ImageOps.exif_transpose(image)
        if image.mode == "I;16":  # Pillow would clip it to 8 bits, and so make nearly all of it white
            image = image.point(lambda grey: grey / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, SyntaxError, EOFError, struct.error) as error:  # Pillow has one for each kind of damage
        raise ValueError(f"it is damaged ({error})") from None


class ImageProcessor:
    """One model's processor. It is loaded with the first image, so a run without any needs no Pillow."""

    def __init__(self, folder: Path, config: Any, options: Mapping[str, Any]) -> None:
        self._folder, self._options = folder, dict(options)
        self.family = FAMILIES[config.model_type]
        self.placeholder_id: int = config.image_token_id
        self.unsampled_ids = [self.placeholder_id]  # and those that an engine would take for the start of an image
        self.unsampled_ids += filter(None, (getattr(config, key, None) for key in ("video_token_id", "boi_token_id")))
        self.expansion = functools.lru_cache(256)(self._expansion)

    @classmethod
    def of(cls, folder: Path, config: Any, options: Mapping[str, Any] | None = None) -> "ImageProcessor | None":
        """None for a model that takes no images. `config` is the whole model's."""
        has_processor = any((folder / name).is_file() for name in _PROCESSOR_FILES)
        return cls(folder, config, options or {}) if config.model_type in FAMILIES and has_processor else None

    def pixels(self, image: Any) -> dict[str, Any]:
        """The vision tower's inputs, as numpy arrays."""
        return {key: value for key, value in self._process(image).items() if key in self.family.pixel_keys}

    def check_options(self) -> None:
        """Raises ValueError, saying why. transformers would ignore a name that it does not know."""
        _check_pillow()
        known = sorted(self._images.to_dict().keys() & self._option_names)
        if unknown := self._options.keys() - self._option_names:
            raise ValueError(f"this model's processor has no {min(unknown)!r}. It has {', '.join(known)}")
        if self.family.tile_option in self._options:
            raise ValueError(f"{self.family.tile_option} is fixed by this model's vision tower. Leave it out")
        self.expansion(64, 64)

    def save(self, folder: Path) -> None:
        """Writes the processor's files, with the options in them."""
        for file in filter(Path.is_file, (self._folder / name for name in _PROCESSOR_FILES)):
            settings = json.loads(file.read_text(encoding="utf-8"))
            if file.name == "preprocessor_config.json":
                settings |= self._options
            elif "image_processor" in settings:
                settings["image_processor"] |= self._options
            (folder / file.name).write_text(json.dumps(settings, indent=2))

    @property
    def _option_names(self) -> set[str]:
        return set(self._images.valid_kwargs.__annotations__)

    @functools.cached_property
    def _images(self) -> Any:
        from transformers import AutoImageProcessor

        # Pillow's, so that all processes compute the same pixels whether or not they have torch.
        return AutoImageProcessor.from_pretrained(self._folder, backend="pil", **self._options)

    @functools.cached_property
    def _whole_processor(self) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self._folder, backend="pil", trust_remote_code=False)

    def _process(self, image: Any) -> Any:
        tiles = {"return_row_col_info": True} if "return_row_col_info" in self._option_names else {}
        return self._images([[image]], return_tensors="np", **tiles)

    def _expansion(self, width: int, height: int) -> Expansion:
        """It depends only on the image's size. Raises ValueError for a size that the processor refuses."""
        from PIL import Image

        processed = self._process(Image.new("RGB", (width, height)))
        if self.family.has_grid_positions:  # Qwen's whole processor cannot be loaded without torchvision
            count = int(processed["image_grid_thw"].prod()) // self._images.merge_size**2
            return Expansion(self.family.token * count, count)
        processor = self._whole_processor
        text = processor.replace_image_token(processed, image_idx=0)
        return Expansion(text, text.count(processor.tokenizer.convert_ids_to_tokens(self.placeholder_id)))
