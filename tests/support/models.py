"""Tiny random models of real architectures, and the plain forward pass that everything is compared with."""

import importlib.util
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

END = 1
VOCABULARY = 320
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = (
    "hello there, the user and the assistant think that this system will answer another question with nothing "
    "but numbers, because every other kind of reply would waste their precious time and yours"
)
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "long": ("llama", {}),
    "smallest": ("llama", {"tie_word_embeddings": True, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4}),
    "windowed": ("qwen3", {"use_sliding_window": True, "tie_word_embeddings": False, **_WINDOWED}),
    "padded": ("qwen2", {"pad_token_id": 7}),
    "experts": ("mixtral", {"num_local_experts": 3}),
    "capped": ("gemma2", {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0, **_WINDOWED}),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "dropout": ("llama", {"attention_dropout": 0.5}),
    "block_dropout": ("biogpt", {"hidden_dropout_prob": 0.5}),
    "ignored_window": ("llama", {"sliding_window": 5}),
    "wide_window": ("mistral", {"sliding_window": 20}),
    "stored_head": ("qwen3", {"tie_word_embeddings": True}),
    "many_experts": ("qwen3_moe", {"num_experts": 5, **_EXPERTS}),
    "shared_expert": ("glm4_moe", {"n_routed_experts": 4, "first_k_dense_replace": 1, **_EXPERTS}),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOWED}),
    "hybrid": ("qwen3_next", {"num_experts": 4, "shared_expert_intermediate_size": 32, **_EXPERTS, **_LINEAR}),
    "hybrid_with_vision": ("qwen3_5_text", _LINEAR),
    "vision": ("mistral", {"sliding_window": None}),
}
# The architecture that holds the text model, and its vision tower.
_WITH_VISION = {
    "hybrid_with_vision": ("qwen3_5", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    "vision": ("mistral3", {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}),
}


def write_tiny_model(folder, kind="llama", seed=0):
    model_type, options = _ARCHITECTURES[kind]
    config = AutoConfig.for_model(
        model_type,
        vocab_size=VOCABULARY,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=4096 if kind == "long" else 512,
        initializer_range=0.15,  # large, so that a wrong mask or position changes the logits by much
        bos_token_id=None,
        eos_token_id=END,
        **{"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "pad_token_id": None} | options,
    )
    torch.manual_seed(seed)
    if kind in _WITH_VISION:
        outer, tower = _WITH_VISION[kind]
        tower = tower | {"hidden_size": 16, "intermediate_size": 16}
        config = AutoConfig.for_model(outer, text_config=config.to_dict(), vision_config=tower)
        config.tie_word_embeddings = False
    auto_class = AutoModelForImageTextToText if kind in _WITH_VISION else AutoModelForCausalLM
    auto_class.from_config(config).save_pretrained(folder)
    _as_published(folder, kind)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def _as_published(folder, kind):
    """Real files have tensors that transformers does not write."""
    tensors = tensors_in(folder)
    if kind == "stored_head":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    if kind == "shared_expert":
        tensors["model.layers.46.eh_proj.weight"] = torch.randn(64, 128)  # of the draft head
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = torch.randn(4)
    save_file({name: each.clone() for name, each in tensors.items()}, Path(folder, "new"), {"format": "pt"})
    Path(folder, "new").replace(Path(folder, "model.safetensors"))


def tensors_in(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def write_shaped_model(folder, template):
    """The templates are those that TRL ships. As in the real models, Qwen's tags are tokens of their own."""
    text = (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{template}.jinja").read_text()
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = text.replace("<|eot_id|>", "<|im_end|>")  # its end token, which is this model's
    if template.startswith("qwen"):
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    if template.startswith("llama"):
        tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>"})
    model = plain_model(write_tiny_model(folder))
    model.resize_token_embeddings(len(tokenizer) + 3, mean_resizing=False)  # real heads have spare rows too
    model.config.max_position_embeddings = 8192
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TEXT, "hello " * 9], trainer)
    assert tokenizer.get_vocab_size() == VOCABULARY
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHATML)


def plain_model(folder):
    is_mistral3 = AutoConfig.from_pretrained(folder).model_type == "mistral3"
    auto_class = AutoModelForImageTextToText if is_mistral3 else AutoModelForCausalLM
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def plain_distributions(model, prompt, output, temperature=1.0):
    """Logprobs of the whole vocabulary before each output token, from one sequence through stock transformers."""
    ids = torch.tensor([[*map(int, prompt), *map(int, output)]])
    return (model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(-1)


@torch.no_grad()
def plain_logprobs(model, prompt, output, temperature=1.0):
    return plain_distributions(model, prompt, output, temperature).numpy()[np.arange(len(output)), output]
