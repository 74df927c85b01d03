"""Our C++ kernels against plain torch in fp64, and the layers that use them against transformers' own."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from torch.nn.functional import silu
from transformers import AutoConfig, AutoModelForCausalLM

from agl_ray.model.attention import OWN_ATTENTION
from agl_ray.model.cpu import layers, library
from agl_ray.model.cpu.attention import BLOCK_TOKENS, Block, BlockAttention
from agl_ray.model.cpu.decoding import DENSE_FAMILIES, WholeBlock
from agl_ray.model.cpu.elementwise import rms_norm, rotate, swiglu
from agl_ray.model.cpu.linear import has_kernel_for, linear
from agl_ray.training.learner.tree_attention import Tree, TreeAttention
from agl_ray.training.sampler.weights import speed_up_decoding

CPU = torch.device("cpu")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 0.03}
few_cases = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(params=["native", *(pytest.param(lanes, marks=pytest.mark.slow) for lanes in (4, 16))])
def vectors(request, compiler):
    """This processor's, and those of ARM and of AVX-512, which the compiler makes up from what there is."""
    if request.param != "native":
        compiler(f"c++ -DLANES={request.param}")
    assert library.why_no_kernels() is None
    torch.manual_seed(0)


def assert_same(kernel, plain, *inputs):
    """The output, and the gradient of each input."""
    ours = [each.clone().requires_grad_() for each in inputs]
    exact = [each.double().requires_grad_() for each in inputs]
    output, expected = kernel(*ours), plain(*exact)
    gradient = torch.randn_like(output)
    output.backward(gradient)
    expected.backward(gradient.double())
    assert output.dtype == inputs[-1].dtype
    for actual, wanted in [(output, expected), *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]:
        assert (actual - wanted).abs().max() <= TOLERANCE[output.dtype] * max(1, wanted.abs().max())
    with torch.no_grad():
        assert torch.equal(kernel(*inputs), output)


@few_cases
@given(rows=st.integers(1, 150), width=st.integers(1, 70), outputs=st.integers(1, 210), biased=st.booleans())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear(vectors, dtype, rows, width, outputs, biased):
    inputs, weight, bias = torch.randn(1, width, rows).mT, torch.randn(outputs, width), torch.randn(outputs) * biased
    inputs, weight, bias = (each.to(dtype) for each in (inputs, weight, bias))
    expected = inputs.double() @ weight.double().T + bias
    rounding = 2**-8 if dtype == torch.bfloat16 else 0  # of the result alone
    slack = 1e-4 if has_kernel_for(weight) else 0.1  # torch rounds before it adds the bias, too
    output = linear(inputs, weight, bias if biased else None)
    torch.testing.assert_close(output.double(), expected, atol=slack, rtol=rounding)


@few_cases
@given(rows=st.integers(1, 700), width=st.integers(2, 70), dtype=DTYPES)
def test_rms_norm(vectors, rows, width, dtype):
    def plain(inputs, weight):
        return weight * inputs / (inputs.square().mean(-1, keepdim=True) + 0.1).sqrt()

    inputs, weight = torch.randn(1, rows, width, dtype=dtype), torch.randn(width, dtype=dtype)
    assert_same(lambda *tensors: rms_norm(*tensors, 0.1), plain, inputs, weight)


@few_cases
@given(rows=st.integers(1, 700), width=st.integers(1, 70), dtype=DTYPES, scale=st.sampled_from([1, 100]))
def test_swiglu(vectors, rows, width, dtype, scale):
    gate, up = torch.randn(2, rows, width, dtype=dtype)
    assert_same(swiglu, lambda gate, up: silu(gate) * up, gate * scale, up)


@few_cases
@given(tokens=st.integers(1, 300), heads=st.integers(1, 4), half=st.integers(1, 35), dtype=DTYPES)
def test_rotate(vectors, tokens, heads, half, dtype):
    angles = torch.randn(1, tokens, half, dtype=torch.float64)

    def plain(inputs):
        turned = torch.complex(*inputs.chunk(2, -1)) * (1j * angles[:, :, None]).exp()
        return torch.cat([turned.real, turned.imag], -1)

    cos, sin = (each.repeat(1, 1, 2).to(dtype) for each in (angles.cos(), angles.sin()))
    assert_same(lambda inputs: rotate(inputs, cos, sin), plain, torch.randn(1, tokens, heads, 2 * half, dtype=dtype))


@few_cases
@given(
    sizes=st.lists(st.sampled_from([1, 1, 2, 9, BLOCK_TOKENS, BLOCK_TOKENS]), min_size=1, max_size=8),
    heads=st.integers(1, 3),
    group=st.integers(1, 7),
    dim=st.sampled_from([3, 16, 20, 64]),
    density=st.sampled_from([0.02, 0.7]),
    dtype=DTYPES,
)
def test_attention(vectors, sizes, heads, group, dim, density, dtype):
    tokens = sum(sizes)
    visible = (torch.rand(tokens, tokens) < density) | torch.eye(tokens, dtype=torch.bool)
    blocks = [
        Block(rows, keys := np.flatnonzero(visible[rows].any(0)), visible.numpy()[rows][:, keys])
        for rows in np.split(torch.randperm(tokens).numpy(), np.cumsum(sizes)[:-1])
    ]

    def plain(query, key, value):
        scores = torch.einsum("htgd,hkd->hgtk", query, key).masked_fill(~visible, -torch.inf)
        return torch.einsum("hgtk,hkd->htgd", scores.softmax(-1), value)

    key, value = torch.randn(2, heads, tokens, dim, dtype=dtype)
    assert_same(BlockAttention(blocks), plain, torch.randn(heads, tokens, group, dim) * 2 / dim**0.5, key, value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 5])
def test_diverged_weights_still_show_as_nan(vectors, dtype, tokens):
    broken, ones = torch.full((1, tokens, 8), torch.nan, dtype=dtype), torch.ones(1, tokens, 8, dtype=dtype)
    attend = BlockAttention([Block(np.arange(tokens), np.arange(tokens), np.ones((tokens, tokens), bool))])
    outputs = swiglu(broken, ones), rms_norm(broken, ones[0, 0], 1e-6), attend(ones[:, :, None].float(), broken, ones)
    assert all(output.isnan().all() for output in outputs)


def stock_model(family):
    sizes = {"hidden_size": 24, "intermediate_size": 40, "head_dim": 12, "num_hidden_layers": 2, "vocab_size": 50}
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8} if "Moe" in family else {}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family.lower().replace("moe", "_moe"), **sizes, **experts, **heads)
    torch.manual_seed(0)
    stock = AutoModelForCausalLM.from_config(config).eval()
    for weights in stock.parameters():  # also norms and biases, which start at one and zero
        weights.data.normal_(0, 0.3)
    return stock


def fused_copy(stock):
    fused = copy.deepcopy(stock)
    assert layers.fuse_layers(fused)
    fused.set_attn_implementation(OWN_ATTENTION)
    assert "forward" in vars(fused.model.norm) and "forward" in vars(fused.model.layers[0].self_attn)
    return fused, TreeAttention(fused.config, Tree(torch.full((40,), 40), torch.arange(40), torch.arange(40)))


@pytest.mark.parametrize("family", layers.FAMILIES)
def test_in_bf16_a_fused_model_is_as_close_to_fp32_as_the_stock_one(family):
    stock, ids = stock_model(family).bfloat16(), torch.randint(50, (1, 40))
    fused, chain = fused_copy(stock)
    exact = copy.deepcopy(stock).float()(ids).logits
    ours, theirs = fused(ids, use_cache=False, agl_attend=chain).logits, stock(ids).logits
    assert ours.dtype == torch.bfloat16
    assert (ours - exact).abs().median() < 1.2 * (theirs - exact).abs().median()

    with torch.no_grad():
        speed_up_decoding(fused)
        is_whole = family in DENSE_FAMILIES and library.multiplies_bf16()
        assert isinstance(fused.model.layers[0].forward, WholeBlock) == is_whole
        decoded = fused(ids, use_cache=False, agl_attend=chain).logits
    assert (decoded - exact).abs().median() < 1.2 * (theirs - exact).abs().median()


@pytest.mark.parametrize("family", layers.FAMILIES)
def test_a_fused_model_gives_the_logits_and_gradients_of_the_stock_one(family):
    stock, ids = stock_model(family), torch.randint(50, (1, 40))
    fused, chain = fused_copy(stock)
    logits = fused(ids, use_cache=False, agl_attend=chain).logits, stock(ids, use_cache=False).logits
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    for each in logits:
        each.square().mean().backward()
    for ours, theirs in zip(fused.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)

    with torch.no_grad():
        speed_up_decoding(fused)
        assert isinstance(fused.model.layers[0].forward, WholeBlock) == (family in DENSE_FAMILIES)
        torch.testing.assert_close(fused(ids, use_cache=False, agl_attend=chain).logits, logits[1], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_kernels_are_compiled_once_and_kept(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stamps = []
    for _ in range(2):
        compiler("c++")
        assert library.has_kernels(CPU) and library.kernel_notices(CPU) == []
        (file,) = (tmp_path / "agl-ray").glob("*.so")
        stamps.append(file.stat().st_mtime_ns)
    assert stamps[0] == stamps[1]


@pytest.mark.parametrize(
    ("command", "cause"), [("no-such-compiler", "no-such-compiler"), ("c++ -fno-such-option", "no-such-option")]
)
def test_a_missing_or_failing_compiler_is_named(compiler, command, cause):
    compiler(command)
    (notice,) = library.kernel_notices(CPU)
    assert cause in notice and "C++ compiler" in notice
    assert not library.has_kernels(CPU) and library.kernel_notices(torch.device("cuda")) == []
