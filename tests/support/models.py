"""Tiny random models of real architectures, and the plain forward pass that everything is compared with."""

import importlib.util
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


def write_shaped_model(folder, template):
    """The templates are those that TRL ships. As in the real models, Qwen's tags are tokens of their own."""
    text = (Path(importlib.util.find_spec("trl").origin).parent / f"chat_templates/{template}.jinja").read_text()
    tokenizer = _tokenizer()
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


def _tokenizer():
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
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def plain_distributions(model, prompt, output, temperature=1.0):
    """Logprobs of the whole vocabulary before each output token, from one sequence through stock transformers."""
    ids = torch.tensor([[*map(int, prompt), *map(int, output)]])
    return (model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1] / temperature).log_softmax(-1)


@torch.no_grad()
def plain_logprobs(model, prompt, output, temperature=1.0):
    return plain_distributions(model, prompt, output, temperature).numpy()[np.arange(len(output)), output]
