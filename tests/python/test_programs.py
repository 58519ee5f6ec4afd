"""The thin graph layer and the call path."""

import array

import ml_dtypes
import numpy as np
import pytest

import pliant
from pliant._binding.graph import Graph
from pliant._binding.interop import NUMPY_DTYPES, to_numpy


def doubling(dtype="f32", shape=("n",), wrap=to_numpy):
    g = Graph()
    x = g.input("x", dtype, shape)
    g.output(g.ops.concat(0, [x, x]))
    return g.compile(wrap)


@pytest.fixture(scope="module")
def append():
    g = Graph()
    x, seen, scale = g.input("x", "f32", ["n"]), g.size("seen"), g.real("scale")
    cache = g.inout("cache", "f32", [6])
    end = seen + x.shape[0]
    g.assign(cache, g.ops.index_copy(cache, 0, g.ops.arange(seen, end), x * scale))
    g.output(end, number=True)
    return g.compile()


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_each_dtype_goes_in_and_comes_out(dtype):
    x = np.array([1, 0, 1, 1]).astype(NUMPY_DTYPES[dtype])[::-1]
    (y,) = doubling(dtype)(x)
    assert y.dtype == x.dtype
    assert y.tolist() == x.tolist() * 2


def test_buffers_and_dlpack_both_ways():
    class OnlyDLPack:
        def __dlpack__(self):
            return np.float32([1, 2]).__dlpack__()

    program = doubling(wrap=None)
    packed = np.array([(0, 1), (0, 2)], dtype="i1,f4")["f1"]
    for x in array.array("f", [1, 2]), OnlyDLPack(), np.array([1, 2], ">f4"), packed:
        (y,) = program(x)
        assert memoryview(y).tolist() == np.from_dlpack(y).tolist() == [1, 2, 1, 2]
    assert np.shares_memory(np.asarray(y), np.from_dlpack(y))
    (z,) = doubling("bf16", wrap=None)(np.ones(1, ml_dtypes.bfloat16))
    assert to_numpy(doubling("bf16", wrap=None)(z)[0]).tolist() == [1] * 4


@pytest.mark.parametrize("step", [1, 2, -1])
def test_an_argument_is_updated_in_place(append, step):
    cache = np.zeros(6 * abs(step), np.float32)[::step]
    assert append(np.float32([1, 2]), 3, 0.5, cache) == (5,)
    assert cache.tolist() == [0, 0, 0, 0.5, 1, 0]
    assert append.info["state_copies"] == 0


@pytest.mark.parametrize(
    ("position", "bad", "error", "message"),
    [
        (0, np.zeros(2), pliant.ArgumentError, r"x: expected f32\[n\], got f64\[2\]"),
        (0, np.zeros((2, 1), "f4"), pliant.ArgumentError, "x: expected"),
        (0, np.zeros(2, "c8"), TypeError, "x: .* complex64"),
        (0, np.zeros([1] * 9, "f4"), TypeError, "x: .* rank 8"),
        (0, None, TypeError, "x: expected an array"),
        (1, 5, pliant.ArgumentError, "seen = 5, n = 2|n = 2, seen = 5"),
        (1, 2**64, OverflowError, "seen: "),
        (1, 1.0, TypeError, "seen: expected an int"),
        (2, "1", TypeError, "scale: expected a float"),
        (3, np.zeros(5, "f4"), pliant.ArgumentError, "cache: expected"),
        (3, np.frombuffer(bytes(24), "f4"), pliant.ArgumentError, "cache: .* read-only"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(append, position, bad, error, message):
    cache = np.zeros(6, np.float32)
    arguments = [np.float32([1, 2]), 0, 1.0, cache]
    arguments[position] = bad
    with pytest.raises(error, match=message):
        append(*arguments)
    assert not cache.any()


def test_a_mistake_raises_at_once_with_its_scope():
    g = Graph()
    a, b = g.input("a", "f32", [2, 3]), g.input("b", "f32", [4, 5])
    with pytest.raises(pliant.ArgumentError, match="100%s: matmul"), g.scope("100%s"):
        a @ b


def test_options_gradients_and_the_compile_counter():
    g = Graph()
    v = g.input("v", "f32", ["n", 1, 1])
    y = g.ops.attention(v * 0, v * 0, v, {"causal": True, "scale": 0.5})
    g.output(y)
    g.output(g.vjp([y], [g.ops.full(1, "f32", y.shape)], [v])[0])
    before = pliant.stats()["compiles"]
    y, dv = g.compile(to_numpy)(np.float32([2, 4]).reshape(2, 1, 1))
    assert (y.ravel().tolist(), dv.ravel().tolist()) == ([2, 3], [1.5, 0.5])
    assert pliant.stats()["compiles"] == before + 1
