"""Tiny random models that see, and what stock transformers computes for one sequence with its images."""

import importlib.util
import io
import json
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, PreTrainedTokenizerFast

from agl_ray.model.chat import ChatCodec
from agl_ray.model.chat.images import read_image
from agl_ray.types.calls import Call
from agl_ray.types.images import bytes_of, data_url, digest_of, mark_of
from agl_ray.types.training import Credit, Trajectory
from tests.support.models import CHATML, END, VOCABULARY, tiny_tokenizer

FAMILIES = ("idefics3", "qwen3_vl", "gemma3")
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "vocab_size": 384,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": None,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.15}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_FRAMED = "<|vision_start|><|image_pad|><|vision_end|>"
# Its tokens, of which the first is the placeholder, and the token that ends a turn in its template.
_TOKENS = {
    "idefics3": (["<image>", "<fake_token_around_image>", "<global-img>", *_TILES], "<end_of_utterance>"),
    "qwen3_vl": (["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"], "<|im_end|>"),
    "gemma3": (["<image_soft_token>", "<start_of_image>", "<end_of_image>", "<start_of_turn>"], "<end_of_turn>"),
}
_PROCESSORS = {
    "idefics3": (
        {"image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor"}
        | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        {"image_seq_len": 4, "processor_class": "Idefics3Processor"},
    ),
    "qwen3_vl": (
        {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor", "patch_size": 4}
        | {"merge_size": 2, "temporal_patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1600}},
        None,
    ),
    "gemma3": (
        {"image_processor_type": "Gemma3ImageProcessor", "processor_class": "Gemma3Processor"}
        | {"size": {"height": 16, "width": 16}},
        {"image_seq_length": 4, "processor_class": "Gemma3Processor"},
    ),
}


def _architecture(family):
    first = VOCABULARY
    if family == "idefics3":
        return {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _SIGLIP, "image_token_id": first} | {
            "scale_factor": 2,
            "pad_token_id": None,
        }
    if family == "gemma3":
        text = _TEXT | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
        ids = {"image_token_index": first, "boi_token_index": first + 1, "eoi_token_index": first + 2}
        return {"text_config": text, "vision_config": _SIGLIP, "mm_tokens_per_image": 4} | ids
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    tower = _TOWER | {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64}
    tower |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    return {"text_config": _TEXT | {"rope_parameters": rope}, "vision_config": tower} | {
        name: first + place for place, name in enumerate(names)
    }


def _template(family, has_real_template):
    """The real ones are those that TRL ships, and vLLM's environment lacks it."""
    if has_real_template:
        return (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{family}.jinja").read_text()
    image = {"idefics3": "<image>", "gemma3": "<start_of_image>"}.get(family, _FRAMED)
    parts = "{% for part in message.content %}{{ part.text if part.type == 'text' else '" + image + "' }}{% endfor %}"
    content = "{% if message.content is string %}{{ message.content }}{% else %}" + parts + "{% endif %}"
    return CHATML.replace("{{ message.content }}", content)


def write_seeing_model(folder, family, seed=0, has_real_template=True):
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **_architecture(family)))
    for name, parameter in model.named_parameters():
        if "projector" in name or "connector" in name:  # Gemma's starts at zero, which would hide the image
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    tokens, end = _TOKENS[family]
    (base := tiny_tokenizer()).add_tokens(tokens, special_tokens=True)
    named = dict(zip(("image_token", "boi_token", "eoi_token"), tokens, strict=False)) if family == "gemma3" else {}
    PreTrainedTokenizerFast(
        tokenizer_object=base.backend_tokenizer,
        eos_token="<|im_end|>",
        bos_token="<|im_start|>" if family == "gemma3" else None,
        chat_template=_template(family, has_real_template).replace(end, "<|im_end|>"),
        **named,
    ).save_pretrained(folder)
    for name, settings in zip(("preprocessor_config.json", "processor_config.json"), _PROCESSORS[family], strict=True):
        if settings:
            Path(folder, name).write_text(json.dumps(settings))
    return folder


def picture(seed, size=(40, 24), kind="PNG"):
    """The data URL of coloured noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST).save(file := io.BytesIO(), kind)
    return data_url(file.getvalue(), f"image/{kind.lower()}")


def opened(url):
    return Image.open(io.BytesIO(bytes_of(url))).convert("RGB")


def part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    return {
        "role": "user",
        "content": [part(p) if p.startswith("data:") else {"type": "text", "text": p} for p in parts],
    }


def plain_seeing_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def plain_seeing_logprobs(model, prompt, output, urls, **options):
    """`urls` are the prompt's images in their order. No token that marks an image may follow."""
    config = model.config
    ids = torch.tensor([[config.image_token_id if each < 0 else int(each) for each in (*prompt, *output)]])
    inputs = {}
    if urls:
        processor = AutoImageProcessor.from_pretrained(model.name_or_path, backend="pil", **options)
        inputs = dict(processor([list(map(opened, urls))], return_tensors="pt"))
        inputs.pop("num_crops", None)
        if name := {"gemma3": "token_type_ids", "qwen3_vl": "mm_token_type_ids"}.get(config.model_type):
            inputs[name] = (ids == config.image_token_id).long()
    model.base_model.rope_deltas = None  # Qwen keeps those of the last sequence
    logits = model(input_ids=ids, use_cache=False, **inputs).logits[0, len(prompt) - 1 : -1]
    never = [getattr(config, name, None) for name in ("image_token_id", "video_token_id", "boi_token_id")]
    logits = logits.index_fill(-1, torch.tensor([each for each in never if each]), -torch.inf)
    return logits.log_softmax(-1)[np.arange(len(output)), np.asarray(output)]


class Prompts:
    """Writes token ids with images, without a store."""

    def __init__(self, folder, **options):
        self.codec, self.images = ChatCodec(Path(folder), image_options=options), {}

    def ids(self, *parts):
        """Each part is text or a data URL."""
        for url in (each for each in parts if each.startswith("data:")):
            image = read_image(self.codec.images, bytes_of(url))._replace(id=-1 - len(self.images))
            self.images.setdefault(digest_of(bytes_of(url)), image)
        marked = (mark_of(digest_of(bytes_of(each))) if each.startswith("data:") else each for each in parts)
        return self.codec.encode("".join(marked), self.images)

    def by_id(self, ids):
        return {image.id: image.url for image in self.images.values() if image.id in ids}

    def in_order(self, ids):
        by_id, runs = {image.id: image for image in self.images.values()}, groupby(ids[ids < 0].tolist())
        return [by_id[key].url for key, run in runs for _ in range(len(list(run)) // by_id[key].expansion.placeholders)]


class SeeingBatch:
    """Rollouts that share an image, differ only in one, repeat one, drop one, and have none."""

    def __init__(self, folder):
        self.folder, self.prompts, random = folder, Prompts(folder), np.random.default_rng(0)
        model, ids = plain_seeing_model(folder), self.prompts.ids
        first, same_size, tall, small = picture(1), picture(2), picture(3, (16, 40)), picture(4, (8, 8))

        @torch.no_grad()
        def call(*pieces):
            prompt, output = np.concatenate(pieces), random.integers(2, VOCABULARY, 4).astype(np.int32)
            logprobs = plain_seeing_logprobs(model, prompt, output, self.prompts.in_order(prompt)).numpy()
            return Call(prompt, output, logprobs, 1.0, 0, "stop")

        def turns(start, *observations):
            calls = [call(start)]
            for each in observations:
                calls.append(call(calls[-1].prompt_ids, calls[-1].output_ids, each))
            return calls

        start = ids("hello ", first, " there")
        rollouts = {
            "three turns": (turns(start, ids("the ", tall, small), ids("and ", first, "that")), 1.2),
            "other second image": (turns(start, ids("the ", same_size)), -0.6),
            "other first image": (turns(ids("hello ", same_size, " there")), -0.9),
            "dropped turn": ([call(start), call(ids("hello ", tall, " there"))], 0.5),
            "no image": (turns(ids("hello there")), 0.3),
        }
        self.trajectories = {
            name: Trajectory(name, calls, images=self.prompts.by_id(np.concatenate([c.prompt_ids for c in calls])))
            for name, (calls, _) in rollouts.items()
        }
        self.credits = {name: Credit(advantage, 0.1) for name, (_, advantage) in rollouts.items()}

    def __iter__(self):
        return iter((self.trajectories, self.credits))

    def plain_gradient(self):
        """Of every weight, the tower's too. Each ratio is 1, so nothing is clipped."""
        model = plain_seeing_model(self.folder)
        for name, credit in self.credits.items():
            for call in self.trajectories[name].calls:
                urls = self.prompts.in_order(call.prompt_ids)
                logprobs = plain_seeing_logprobs(model, call.prompt_ids, call.output_ids, urls)
                (-credit.weight * credit.advantage * logprobs.sum()).backward()
        return {
            name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()
        }
