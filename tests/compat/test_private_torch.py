"""The private names of torch and transformers that we use still exist, and mean what we take them to mean."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import agl_ray
from agl_ray.model.attention import OWN_ATTENTION, attention_in_use, supports_flex_attention
from agl_ray.model.torch_private import can_pack, new_process_group, packed_linear, softmax_backward


def test_softmax_backward_is_the_gradient_of_a_softmax():
    scores, gradient = torch.randn(2, 3, 5, requires_grad=True), torch.randn(2, 3, 5)
    probabilities = scores.softmax(-1)
    probabilities.backward(gradient)
    torch.testing.assert_close(softmax_backward(gradient, probabilities.detach()), scores.grad)


@pytest.mark.parametrize("dtype", list(filter(can_pack, [torch.float32, torch.bfloat16])))
@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_packed_layers_compute_what_plain_ones_do(dtype, bias):
    torch.manual_seed(0)
    plain, inputs = torch.nn.Linear(32, 48, bias).to(dtype), torch.randn(1, 7, 32).to(dtype)
    packed = packed_linear(plain.weight, plain.bias)
    tolerance = 1e-5 if dtype == torch.float32 else 0.02
    torch.testing.assert_close(packed(inputs), plain(inputs), atol=tolerance, rtol=0)


def test_a_new_process_group_broadcasts_and_keeps_its_timeout():
    store, timeout = dist.HashStore(), timedelta(seconds=3)
    with ThreadPoolExecutor(2) as threads:
        groups = list(threads.map(lambda rank: new_process_group(store, rank, 2, timeout, "127.0.0.1"), range(2)))
    tensors = [torch.ones(3), torch.zeros(3)]
    for work in [group.broadcast(tensor, 0) for group, tensor in zip(groups, tensors, strict=True)]:
        work.wait()
    assert tensors[1].tolist() == [1, 1, 1]
    began = time.monotonic()
    with pytest.raises(RuntimeError, match="Timed out"):
        groups[1].broadcast(tensors[1], 0).wait(timedelta(seconds=60))  # nothing is sent
    assert time.monotonic() - began < 30


@pytest.mark.skipif(not dist.is_nccl_available(), reason="torch has no NCCL")
def test_nccl_options_have_a_timeout():
    assert isinstance(dist.ProcessGroupNCCL.Options()._timeout, timedelta)


def test_transformers_says_which_attention_a_model_has_and_can_have():
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1))
    for name in ("eager", "sdpa", OWN_ATTENTION):
        model.set_attn_implementation(name)
        assert attention_in_use(model.config) == name
    assert supports_flex_attention(model) and not supports_flex_attention(GPT2LMHeadModel)


def test_no_other_file_uses_a_private_name_of_torch():
    private = re.compile(r"\b(torch|dist|dcp|nn)(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    files = Path(agl_ray.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["torch_private.py"]
