"""Our two attentions in bf16, on scores as large as those of models with biased keys."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from agl_ray.model.attention import own_attention
from agl_ray.model.cpu.library import has_kernels
from agl_ray.training.learner.tree_attention import Tree, TreeAttention
from agl_ray.training.sampler.cache_attention import GroupedAttention, KernelAttention

LENGTH = 100


def in_the_learner(layer, query, key, value):
    nodes = torch.arange(LENGTH)
    chain = TreeAttention(SimpleNamespace(num_hidden_layers=1), Tree(torch.full((LENGTH,), LENGTH), nodes, nodes))
    return chain(layer, query, key, value)


def in_the_engine(layer, query, key, value):
    cache = torch.stack([key.transpose(0, 1), value.transpose(0, 1)], 1)
    if has_kernels(cache.device):
        return KernelAttention([np.arange(LENGTH)], [0], {None})(query, cache, None)
    return GroupedAttention([np.arange(LENGTH)], [0], torch.arange(LENGTH), cache[None])(query, cache, None)


@pytest.mark.parametrize("attend", [in_the_learner, in_the_engine])
@pytest.mark.usefixtures("with_and_without_kernels")
def test_large_scores_are_not_rounded(attend):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, LENGTH, 32).bfloat16()
    query[..., 0], key[..., 0] = 40, 40  # so every score is near 280, where bf16 has steps of 2
    expected = scaled_dot_product_attention(query.double(), key.double(), value.double(), is_causal=True)
    output, _ = own_attention(SimpleNamespace(layer_idx=0), query, key, value, None, agl_attend=attend)
    assert output.dtype == torch.bfloat16
    assert (output.transpose(1, 2) - expected).norm() / expected.norm() < 0.01


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.usefixtures("with_and_without_kernels")
def test_a_pass_that_mixes_prefills_with_rows_that_share_a_long_prefix(window):
    torch.manual_seed(0)
    cache, free = torch.randn(3000, 2, 2, 12), iter(torch.randperm(3000).tolist())

    def slots(count):
        return np.array([next(free) for _ in range(count)])

    prefixes = slots(300), slots(700)
    sequences = [np.append(prefixes[row % 9 == 0], slots(1 + row)) for row in range(42)] + [slots(5), slots(70)]
    starts = [len(each) - (40 if row in (3, 43) else 1) for row, each in enumerate(sequences)]
    seen = [each[: end + 1] for each, start in zip(sequences, starts, strict=True) for end in range(start, len(each))]
    query = torch.randn(2, len(seen), 3, 12)
    if has_kernels(cache.device):
        attend = KernelAttention(sequences, starts, {window})
    else:
        attend = GroupedAttention(sequences, starts, torch.tensor([len(each) - 1 for each in seen]), cache[None])
    for token, output in enumerate(attend(query, cache, window).unbind(1)):
        key, value = cache[seen[token][-(window or 0) :]].permute(1, 2, 0, 3)
        torch.testing.assert_close(output, scaled_dot_product_attention(query[:, token], key, value, scale=1))
