"""Quantised weights in a Store, and products in bf16."""

import os
import subprocess
import sys

import numpy as np
import pytest
from graph_text import kernel_operands, record_graphs
from ml_dtypes import bfloat16

import pliant
from pliant import nn

rng = np.random.default_rng(0)


def noise(*shape, dtype="f4"):
    return rng.standard_normal(shape).astype(dtype)


# ---- Stores ----


@pytest.mark.parametrize(("quantization", "error"), [("int8", 0.01), ("int4", 0.12)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_store_quantises_and_says_so(quantization, error, axis):
    store, weight, x = pliant.Store(), noise(64, 96), noise(5, 64 if axis else 96)
    store.quantize("exact", weight, quantization, output_axis=axis, compute="f32")
    store.quantize("fast", weight, quantization, output_axis=axis)
    rounded = store["exact"]
    assert 0 < np.linalg.norm(rounded - weight) < error * np.linalg.norm(weight)

    @pliant.jit
    def both(x):
        return [x @ (store[name] if axis else store[name].T) for name in ("exact", "fast")]

    exact, fast = both(x)
    np.testing.assert_allclose(exact, x @ (rounded if axis else rounded.T), atol=1e-4)
    assert 1e-4 < np.linalg.norm(fast - exact) / np.linalg.norm(exact) < 0.02
    size = store.nbytes // 2
    assert store.describe("exact") == pliant.StoredTensor(
        "f32", (64, 96), size, quantization, axis, "f32"
    )
    assert store.describe("fast").compute == "auto" and size < weight.nbytes / 3


def test_set_int8_rounds_no_activation():
    store = pliant.Store({"plain": np.zeros((2, 3), "f2")})
    store.set_int8("w", noise(32, 32))
    assert (store.describe("w").quantization, store.describe("w").compute) == ("int8", "f32")
    assert store.describe("plain") == pliant.StoredTensor("f16", (2, 3), 12)
    with pytest.raises(KeyError):
        store.describe("other")


def q8_0_blocks(rows, columns):
    """A block is a scale in f16 and 32 bytes."""
    blocks = np.zeros((rows, columns // 32), [("scale", "f2"), ("codes", "i1", 32)])
    blocks["scale"] = noise(*blocks.shape)
    blocks["codes"] = rng.integers(-127, 128, blocks["codes"].shape)
    values = blocks["scale"].astype("f4")[..., None] * blocks["codes"]
    return blocks.view("u1"), values.reshape(rows, columns)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, np.ndarray.tobytes])
def test_gguf_blocks_keep_their_values(form):
    store, (blocks, values), x = pliant.Store(), q8_0_blocks(40, 64), noise(3, 64)
    store.set_blocks("w", form(blocks), (40, 64), "Q8_0", compute="f32")
    np.testing.assert_array_equal(store["w"], values)
    product = pliant.jit(lambda x: x @ store["w"].T)(x)
    np.testing.assert_allclose(product, x @ values.T, rtol=1e-4, atol=1e-3)
    assert store.describe("w").quantization == "Q8_0"


def test_a_bad_format_is_refused_and_changes_nothing():
    store, (blocks, _) = pliant.Store({"w": np.ones(2, "f4")}), q8_0_blocks(2, 32)
    for attempt, words in [
        (lambda: store.quantize("w", noise(2, 32), "int3"), "int4.*'int3'"),
        (lambda: store.quantize("w", noise(2, 32), "Q4_K"), "Q4_K"),
        (lambda: store.quantize("w", noise(2, 32), "int8", compute="fp8"), "compute.*'fp8'"),
        (lambda: store.set_blocks("w", blocks, (3, 32), "Q8_0"), "bytes"),
        (lambda: store.set_blocks("w", blocks, (64,), "Q8_0"), "matrix"),
    ]:
        with pytest.raises(pliant.Error, match=words):
            attempt()
    assert store["w"].tolist() == [1, 1]


# ---- bf16 ----


def test_the_mixed_precision_product_and_its_gradients():
    a, b, seed = noise(2, 5, 40), noise(40, 7), noise(2, 5, 7)

    @pliant.jit
    def run(a, b, seed):
        y, pull_back = pliant.vjp(pliant.matmul_bf16, a, b)
        return y, pull_back(seed)[0]

    y, of_a = run(a, b, seed)
    a16, b16, seed16 = (x.astype(bfloat16).astype("f8") for x in (a, b, seed))
    assert y.dtype == of_a.dtype == np.float32
    np.testing.assert_allclose(y, a16 @ b16, atol=1e-5)
    np.testing.assert_allclose(of_a, seed16 @ b16.T, rtol=2**-8, atol=1e-5)


PRODUCTS = {
    "matmul": lambda x, w: x @ w.T,
    "batched": lambda x, w: x @ x.mT @ x * w[0],
    "einsum": lambda x, w: pliant.einsum("bti,oi->bto", x, w),
    "linear": lambda x, w: nn.linear(x, w, w[:, 0]),
    "attention": lambda x, w: nn.attention(x, x @ w.T, x @ w, causal=True),
}


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", PRODUCTS)
def test_bf16_operands_reach_the_kernels_unwidened(name, monkeypatch):
    texts = record_graphs(monkeypatch)
    both = pliant.value_and_grad(lambda x, w: PRODUCTS[name](x, w).astype("f32").sum(), (0, 1))
    both(noise(2, 3, 8, dtype=bfloat16), noise(8, 8, dtype=bfloat16))
    found = kernel_operands(texts[0])
    assert len(found) >= 3 and {dtype for _, *dtypes in found for dtype in dtypes} == {"bf16"}


def test_linear_adds_its_bias_before_it_rounds():
    x, weight, bias = (np.array(x, bfloat16) for x in ([[256, 1]], [[1, 1]], [-256]))
    assert pliant.jit(nn.linear)(x, weight, bias).tolist() == [[1]]  # bf16 has no 257


def test_cpu_info_follows_the_instruction_set():
    code = "import pliant; info = pliant.cpu_info(); print(info.isa, info.has_matrix_unit)"
    environment = os.environ | {"PLIANT_ISA": "portable"}
    found = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert found.stdout == b"portable False\n"
    info = pliant.cpu_info()
    assert info.has_matrix_unit == (info.isa in ("amx", "avx512-bf16")) and info.integer_isa
