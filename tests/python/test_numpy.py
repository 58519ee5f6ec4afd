"""The same source gives the same results with NumPy and under pliant.jit."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import pliant

pytestmark = [
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.filterwarnings("ignore::pliant.RecompileWarning"),
]

# x is f32[n,4,6], y is f32[4,6], i is i64[n] in [-4, 4), and k is an int in [1, 3].
EXPRESSIONS = """
x + y, x - 2, 3 - x, x * y, x / y, 2 / x, x // 0.3, x % 0.7, -x, +x, abs(x), x**2, 2**x, abs(x)**y
i + k, i * 2, i // 3, i % -3, i**3, i**0, 2**abs(i), i & 5, i | k, i ^ 1, ~i, divmod(i, k)
x < y, x <= 0, x > k, x >= y, x == x, x != y, (x > 0) & (y > 0), (x > 0) + (y > 0), ~(x > 0)
np.exp(x), np.log(abs(x)), np.sin(x), np.cos(x), np.tanh(x), np.sqrt(abs(x)), np.sign(x), np.tan(y)
np.floor(x), np.ceil(x), np.round(x), np.rint(x), np.trunc(x), x.round(1), np.square(x)
np.log2(abs(x)), np.log10(abs(x)), np.exp2(x), np.reciprocal(x), np.logaddexp(x, y)
np.log1p(abs(x) * 1e-6) * 1e6, np.log1p(abs(x)), np.expm1(x * 1e-6) * 1e6, np.expm1(3 * x)
np.isnan(np.log(x)), np.isinf(x / 0), np.isfinite(np.log(x)), np.log1p(x * 0 - 1), np.log1p(x / 0)
np.maximum(x, y), np.minimum(x, k), np.clip(x, -0.5, y), x.clip(max=0), np.where(x > y, x, 0)
np.logical_and(x, i[:, None, None]), np.logical_or(i, 0), np.logical_xor(i, k), np.logical_not(i)
x.sum(), x.sum(0), x.sum((0, 2), keepdims=True), x.sum(()), np.sum(x > 0, axis=-1), y.prod(1)
x.mean(-1), x.mean((1, 2)), x.var(1), x.std(-1, ddof=1), x.max(1), np.amin(x, (1, 2)), y.max()
x.argmax(-1), y.argmin(), x.argmin(1, keepdims=True), (x > 1).any(1), np.all(x > -1, axis=(0, 1))
x.cumsum(0), np.cumsum(y), np.count_nonzero(i), np.linalg.norm(x, axis=-1), np.diff(x, 2)
x.reshape(-1, 8), x.reshape(len(x), 24), x.ravel(), x.flatten(), x.T, x.mT, x.transpose(1, 0, 2)
np.moveaxis(x, 0, -1), x.swapaxes(0, 1), np.expand_dims(x, (0, 2)), x[:, :1].squeeze(1)
np.concatenate([x, x * 2]), np.concatenate([x, x], -1), np.stack([i, i + 1], 1), np.flip(x, (0, 2))
np.split(x, 3, axis=-1), np.split(x, [1, k + 1], 1), np.broadcast_to(y, x.shape), np.roll(y, k)
np.repeat(x, k, 1), np.tile(i, (2, k)), np.roll(x, -k, 0), np.pad(x, ((0, 0), (k, 1), (0, 2)))
np.zeros_like(x), np.ones_like(i), np.full_like(x, k), np.tril(x), np.triu(y, k), np.pad(i, 1)
x.astype(np.int32), i.astype(np.float16), x.astype(bool), x.copy(), np.shape(x), x.size, x.ndim
x @ y.T, y @ x.mT, x @ x.mT, y[0] @ y[1], x @ y[0], y.dot(x.mT), np.outer(y[0], y[1]), i @ i
np.einsum("nab,ab->na", x, y), np.einsum("nab,mcb->ncam", x, x), np.einsum("...b,cb", x, y)
np.einsum("nab->bn", x), np.einsum("ab,cb,ncd->and", y, y, x), np.einsum("a,b->ab", y[0], y[1])
y[i], y[i, i], x[:, i], x[:, i, k], y[i[:, None], [0, -1]], x[:, k], x[..., -k], x[k:, ::-1, -k:]
np.hstack([x, x]), np.hstack([i, k]), np.vstack([y[0], y]), np.sinh(x), np.cosh(x), i << 2, i >> 1
np.nan_to_num(np.log(x)), np.nan_to_num(x / 0, posinf=5), np.isclose(x, y, atol=0.5), x.nbytes
np.tensordot(x, y), np.tensordot(x, x, ([2, 1], [2, 1])), y.astype("f4", copy=False) is y
np.clip(x, a_min=0, a_max=1), np.argsort(y, kind="stable"), np.empty_like(x).shape
np.sort(x), np.sort(x, 0), x.argsort(1), np.sort(y, None)
np.take(y, i, 1), y.take(i), np.take_along_axis(x, x.argmax(1, keepdims=True), 1), y[k, -k]
max(k, 2), min(len(x), k, 2), max([k, 1.5]) / 2, k / 2, k**2, k**-1, -k // 2, k > 1, abs(-k), k << 2
np.sqrt(k), y * np.float32(2), y + [1, 2, 3, 4, 5, 6], np.ones(6, "f4") * y, max(y[0]), sum(y)
""".strip().splitlines()


def assert_same(got, expected):
    for a, b in zip(pliant.tree_leaves(got), pliant.tree_leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        assert np.asarray(a).dtype.kind == np.asarray(b).dtype.kind
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("source", EXPRESSIONS)
def test_expressions_at_every_length_with_one_compile(source):
    function = eval(f"lambda x, y, i, k: ({source})", {"np": np})
    jitted = pliant.jit(function, strict=True)
    rng = np.random.default_rng(0)
    for n, k in (1, 1), (3, 2), (0, 3), (4, 1):
        x, y = rng.standard_normal((n, 4, 6), "f4"), rng.standard_normal((4, 6), "f4")
        i = rng.integers(-4, 4, n)
        with np.errstate(all="ignore"):
            assert_same(jitted(x, y, i, k), function(x, y, i, k))


def test_creation_with_symbolic_sizes():
    def make(xp, n, k):
        made = xp.arange(n), xp.arange(k, n, 2), xp.arange(n, -1, -k), xp.eye(n, 3, k)
        return *made, xp.zeros((n, k)), xp.ones(n, int), xp.full((k, n), 0.5), xp.linspace(k, 2, n)

    jitted = pliant.jit(lambda n, k: (*make(pliant, n, k), pliant.array([n, k])), strict=True)
    for n, k in (1, 1), (7, 3), (0, 2):
        assert_same(jitted(n, k), (*make(np, n, k), np.array([n, k])))


def strided(draw, shape):
    """Distinct numbers, in any order of axes and with any strides."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1, -3])) for _ in shape]
    outer = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    base = np.arange(1, np.prod(outer, dtype=int) + 1, dtype="f4").reshape(outer)
    return base[(*[slice(None, None, step) for step in steps], ...)].transpose(np.argsort(order))


SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
combine = pliant.jit(lambda a, b: (a * 2 - b, (a + b).sum()))


@settings(max_examples=300)
@given(
    st.data(), hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=3)
)
def test_any_broadcast_and_strides_in_any_order(data, shapes):
    a, b = (strided(data.draw, shape) for shape in shapes.input_shapes)
    if data.draw(st.booleans()):
        b = np.broadcast_to(b, shapes.result_shape)
    assert_same(combine(a, b), combine.__wrapped__(a, b))


@st.composite
def keys(draw, shape):
    if draw(st.booleans()) or not shape or 0 in shape:
        return draw(hnp.basic_indices(shape, allow_newaxis=True))
    index_shapes = draw(hnp.mutually_broadcastable_shapes(num_shapes=len(shape), max_dims=2))
    key = [
        draw(
            st.slices(n)
            | st.integers(-n, n - 1)
            | hnp.arrays("i8", s, elements=st.integers(-n, n - 1))
        )
        for n, s in zip(shape, index_shapes.input_shapes, strict=True)
    ]
    key.insert(draw(st.integers(0, len(key))), draw(st.sampled_from([None, Ellipsis])))
    return tuple(key)


@settings(max_examples=300)
@given(st.data(), SHAPES)
def test_any_index_reads(data, shape):
    x, key = strided(data.draw, shape), data.draw(keys(shape))
    assert_same(pliant.jit(lambda x: x[key])(x), x[key])


@settings(max_examples=300)
@given(st.data(), SHAPES)
def test_any_index_writes_through_any_view(data, shape):
    x = strided(data.draw, shape)
    outer = data.draw(hnp.basic_indices(shape, allow_newaxis=True).filter(lambda k: x[k].ndim))
    inner = data.draw(keys(x[outer].T.shape))
    updates = -strided(data.draw, x[outer].T[inner].shape)

    def write(x, updates):
        view = x[outer].T
        before = view.copy()
        view[inner] = updates
        return before, view * 1

    expected = x.copy()
    assert_same(pliant.jit(write)(x, np.asarray(updates)), write(expected, updates))
    np.testing.assert_array_equal(x, expected)


def move(x, a, b, c, d):
    part = x[a:b].copy()
    x[d:c:-2, c:] *= -1
    x[a:, ::-1][c:d] += 100
    return part, x[b:a:-1, :d]


moved = pliant.jit(move, strict=True)


@settings(max_examples=500)
@given(st.data(), st.tuples(*[st.integers(0, 5)] * 2), st.tuples(*[st.integers(-7, 7)] * 4))
def test_any_slice_bounds_with_one_compile(data, shape, bounds):
    x = strided(data.draw, shape)
    expected = x.copy()
    assert_same(moved(x, *bounds), move(expected, *bounds))
    np.testing.assert_array_equal(x, expected)


STATEMENTS = """
x += 1; y = x * 2; x *= y
x[1:] = x[:-1]
x[i] += 1
np.add.at(x, i, 1)
x[0][i] = 7; x[k, ::2] -= 1
x[x > 5] = 0; x[x[:, 0] > 0] = x[0] * 2
v = x.reshape(-1); v[k] = -1; v *= 2
x.reshape(2, -1)[:, i] = -1; x[None, 1:][0, i, -k:] = 5; np.add.at(x[::-1].T, i, 1)
y = x[0]; x[:] = 3; y = y + 1
y = x[0, 0]; x[0, 0] = 9; y += 1
y = x.T.reshape(-1); y += 1
y = x.copy(); z = y; z += 1; y[:, k] = x[:, 0]
np.multiply(x, 2, out=x); np.put_along_axis(x, x.argmax(1, keepdims=True), 0, 1)
x[k : k + 1] = x[:1, ::-1]; x[:, 0] = k; x[2].fill(0.5)
""".strip().splitlines()


@pytest.mark.parametrize("source", STATEMENTS)
def test_statements_that_write(source):
    namespace = {"np": np}
    exec(f"def write(x, i, k):\n y = 0; {source}; return y", namespace)
    jitted = pliant.jit(namespace["write"], strict=True)
    for rows, k in (3, 1), (5, 2):
        x, i = np.arange(rows * 4, dtype="f4").reshape(rows, 4), np.array([0, -1, 0])
        expected = x.copy()
        with warnings.catch_warnings(action="error"):
            assert_same(jitted(x, i, k), namespace["write"](expected, i, k))
        np.testing.assert_array_equal(x, expected)
