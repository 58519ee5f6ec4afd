"""Compares the values of every public op, on every backend, with PyTorch's or NumPy's."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from c_api import ALL_AXES, BACKENDS, DTYPES, Graph, PliantError, has_matrix_unit
from torch import bfloat16, float16, float32, float64, int32, int64
from torch.nn import functional
from transformers.models.llama import modeling_llama

HALVES = [float16, bfloat16]
REALS = [*HALVES, float32, float64]
INTEGERS = [int32, int64]
NUMBERS = INTEGERS + REALS
INF, NAN = math.inf, math.nan

# ---- Comparing ----


def difference(result, expected, ulps, absolute):
    """What is wrong with a result, or None. With no tolerance, the sign of zero counts too."""
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        return f"{result.dtype} {result.shape}, not {expected.dtype} {expected.shape}"
    right = result == expected
    if expected.is_floating_point():
        limits = torch.finfo(expected.dtype)
        if ulps or absolute:
            error = ulps * limits.eps * expected.double().abs().clamp(min=limits.tiny) + absolute
            right |= expected.isfinite() & ((result.double() - expected.double()).abs() <= error)
        else:
            right &= result.signbit() == expected.signbit()
        right |= result.isnan() & expected.isnan()
    if right.all():
        return None
    places = (~right).flatten().nonzero()[:4, 0]
    got, wanted = (x.flatten()[places].tolist() for x in (result, expected))
    return f"{int((~right).sum())} differ; at {places.tolist()}: {got}, not {wanted}"


class Comparison(Graph):
    """Collects many results in one graph, so that a test compiles once."""

    def __init__(self):
        super().__init__()
        self.cases = []

    def expect(self, label, value, expected, ulps=0, absolute=0):
        self.cases.append((label, value, torch.as_tensor(expected), ulps, absolute))

    def expect_rounded(self, label, value, exact, dtype, ulps=4, absolute=0):
        """`exact` is in f64. A 16-bit result is rounded from f32, so it can be one step off."""
        absolute *= torch.finfo(float64 if dtype == float64 else float32).eps
        self.expect(label, value, exact.to(dtype), 1 if dtype in HALVES else ulps, absolute)

    def verify(self):
        assert self.cases
        results = self.evaluate([case[1] for case in self.cases], BACKENDS)
        faults = [
            f"{backend}: {label}: {fault}"
            for backend in BACKENDS
            for result, (label, _, *wanted) in zip(results[backend], self.cases, strict=True)
            if (fault := difference(result, *wanted))
        ]
        assert not faults, "\n".join(faults)


@pytest.fixture
def g():
    torch.manual_seed(0)
    with Comparison() as graph:
        yield graph


# ---- Operands ----


def random(dtype, *shape):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype in INTEGERS:
        return torch.randint(-9, 10, shape, dtype=dtype)
    return torch.randn(shape, dtype=float64).to(dtype)


def special(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        return torch.tensor([0, 1, -1, 2, -2, 3, 7, -7, 100, limits.max, limits.min], dtype=dtype)
    limits = torch.finfo(dtype)
    magnitudes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 100, limits.tiny / 4, limits.max, INF]
    return torch.tensor([*magnitudes, *(-float(x) for x in magnitudes), NAN], dtype=dtype)


def sweep(dtype):
    """Special values, and for reals a fine grid and every order of magnitude."""
    if dtype not in REALS:
        return special(dtype)
    if dtype in HALVES:
        return torch.arange(-(2**15), 2**15, 7).to(torch.int16).view(dtype)
    powers = torch.logspace(-44, 38, 1000, dtype=dtype)
    grids = [torch.linspace(-limit, limit, 2001, dtype=dtype) for limit in (5, 110)]
    return torch.cat([special(dtype), *grids, powers, -powers])


def pairs(dtype):
    """Operands that broadcast to every pair of special values."""
    return special(dtype)[:, None], special(dtype)


def real_dtype(dtype):
    return dtype if dtype in REALS else float32


def with_numpy(function, *operands):
    """NumPy has no bf16, so 16-bit floats go through f32."""
    dtype = operands[0].dtype
    with np.errstate(all="ignore"):
        result = function(*((x.float() if dtype in HALVES else x).numpy() for x in operands))
    return torch.as_tensor(result).to(dtype)


# ---- Elementwise ----


def test_exact_unary_ops(g):
    for dtype in NUMBERS:
        x = torch.cat([special(dtype), sweep(dtype)])
        for name in ("neg", "abs", "floor", "ceil", "round"):
            g.expect(f"{name} {dtype}", g.apply(name, x), getattr(torch, name)(x))
        # PyTorch's sign of NaN is 0. The peers also disagree on the sign of a zero result.
        g.expect(f"sign {dtype}", g.sign(x), with_numpy(np.sign, x), ulps=0.1)
        g.expect(f"relu {dtype}", g.relu(x), x.relu(), ulps=0.1)
    for dtype in [torch.bool, *INTEGERS]:
        g.expect(f"not {dtype}", g.apply("not", special(dtype)), ~special(dtype))
    g.verify()


def test_real_functions(g):
    for dtype in DTYPES:
        x, real = torch.cat([special(dtype), sweep(dtype)]), real_dtype(dtype)
        exact = x.to(real).double()
        for name in ("sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "erf"):
            g.expect_rounded(f"{name} {dtype}", g.apply(name, x), getattr(torch, name)(exact), real)
        # As in PyTorch, exp(-x) overflows where the result would be subnormal.
        g.expect_rounded(f"sigmoid {dtype}", g.sigmoid(x), exact.sigmoid(), real, absolute=1e-31)
    g.verify()


def test_activations(g):
    for dtype in REALS:
        x = torch.cat([torch.linspace(-30, 30, 3001), torch.tensor([1e4, -1e4, NAN])]).to(dtype)
        exact = x.double()
        g.expect_rounded(f"silu {dtype}", g.silu(x), functional.silu(exact), dtype)
        g.expect_rounded(f"gelu {dtype}", g.gelu(x), functional.gelu(exact), dtype, absolute=4)
        approximate = functional.gelu(exact, approximate="tanh")
        g.expect_rounded(f"gelu_tanh {dtype}", g.gelu_tanh(x), approximate, dtype, absolute=4)
    g.verify()


def test_arithmetic(g):
    for dtype in NUMBERS:
        a, b = pairs(dtype)
        for name in ("add", "sub", "mul", "div"):
            g.expect(f"{name} {dtype}", g.apply(name, a, b), getattr(torch, name)(a, b))
        # Either zero may win a tie between 0 and -0.
        g.expect(f"min {dtype}", g.min(a, b), torch.minimum(a, b), ulps=0.1)
        g.expect(f"max {dtype}", g.max(a, b), torch.maximum(a, b), ulps=0.1)
        real = real_dtype(dtype)
        power = a.to(real).double() ** b.to(real).double()
        g.expect_rounded(f"pow {dtype}", g.pow(a, b), power, real, ulps=1)
    g.verify()


def test_integer_division_rounds_down(g):
    """NumPy is the peer here: PyTorch raises on a zero divisor."""
    for dtype in INTEGERS:
        a, b = pairs(dtype)
        g.expect(f"floor_div {dtype}", g.floor_div(a, b), with_numpy(np.floor_divide, a, b))
        g.expect(f"mod {dtype}", g.mod(a, b), with_numpy(np.mod, a, b))
        for literal in (4, -4, 3, -1):
            g.expect(f"{dtype} // {literal}", g.floor_div(b[:-1], literal), b[:-1] // literal)
            g.expect(f"{dtype} % {literal}", g.mod(b[:-1], literal), b[:-1] % literal)
    g.verify()


def test_real_division_rounds_down(g):
    for dtype in REALS:
        a, b = pairs(dtype)
        quotient = with_numpy(np.floor_divide, a.double(), b.double()).to(dtype)
        g.expect(f"floor_div {dtype}", g.floor_div(a, b), quotient)
        g.expect(f"mod {dtype}", g.mod(a, b), with_numpy(np.mod, a, b))
    g.verify()


def test_comparisons_and_logic(g):
    for dtype in DTYPES:
        a, b = pairs(dtype)
        for name in ("eq", "ne", "lt", "le", "gt", "ge"):
            g.expect(f"{name} {dtype}", g.apply(name, a, b), getattr(torch, name)(a, b))
        condition = random(torch.bool, len(b), len(b))
        g.expect(f"where {dtype}", g.where(condition, a, b), torch.where(condition, a, b))
        for name in ("and", "or", "xor") if dtype not in REALS else ():
            expected = getattr(torch, f"bitwise_{name}")(a, b)
            g.expect(f"{name} {dtype}", g.apply(name, a, b), expected)
    g.verify()


def saturated(x, dtype):
    """Pliant defines the conversions that PyTorch leaves to the CPU."""
    limits = torch.iinfo(dtype)
    bounded = (0 if math.isnan(v) else min(max(v, limits.min), limits.max) for v in x.tolist())
    return torch.tensor([int(v) for v in bounded], dtype=dtype)


def ties(dtype):
    """f32 values halfway between neighbours in a 16-bit dtype, and just to either side."""
    bits = torch.arange(0, 2**15 - 1, 31).to(torch.int16)
    middles = ((bits.view(dtype).double() + (bits + 1).view(dtype).double()) / 2).float()
    return torch.cat([middles, -middles, *(middles.nextafter(torch.tensor(x)) for x in (0.0, INF))])


def test_casts(g):
    for source in DTYPES:
        x = torch.cat([special(source), sweep(source)])
        for target in DTYPES:
            expected = saturated(x, target) if source in REALS and target in INTEGERS else x
            g.expect(f"{source} to {target}", g.cast(x, target), expected.to(target))
    for dtype in HALVES:
        x = torch.cat([ties(dtype), torch.tensor([65519.996, 65520, 2**-25])])
        g.expect(f"ties to {dtype}", g.cast(x, dtype), x.to(dtype))
        g.expect(f"through {dtype}", g.cast(g.cast(x, dtype), float32), x.to(dtype).float())
        a, b = random(dtype, 99), random(dtype, 99)
        g.expect(f"each op rounds in {dtype}", g.add(g.mul(a, b), a), a * b + a)
    g.verify()


# ---- Promotion ----


def test_tensors_promote(g):
    operands = {dtype: random(dtype, 19) for dtype in DTYPES}
    for a, b in itertools.permutations(operands.values(), 2):
        g.expect(f"{a.dtype} * {b.dtype}", g.mul(a, b), a * b)
    for a, b in itertools.combinations(operands.values(), 2):
        g.expect(f"{a.dtype} < {b.dtype}", g.lt(a, b), a < b)
        g.expect(f"concat {a.dtype} {b.dtype}", g.concat(0, [a, b]), torch.cat([a, b]))
    g.verify()


def test_scalars_and_literals_count_for_less(g):
    condition = random(torch.bool, 19)
    scalars = [torch.tensor(3).to(dtype) for dtype in (int64, float16, float64)]
    for dtype in DTYPES:
        x = random(dtype, 19)
        for other in [*scalars, 3, 0.1]:
            g.expect(f"{dtype} * {other!r}", g.mul(x, other), x * other)
        g.expect(f"{dtype} * size", g.mul(x, g.dim(x, 0)), x * len(x))
        g.expect(f"where {dtype}", g.where(condition, x, 0.1), torch.where(condition, x, 0.1))
    for a, b in itertools.combinations(scalars, 2):
        g.expect(f"scalars {a.dtype} {b.dtype}", g.add(a, b), a + b)
    for a, b in [(1, 2), (1, 0.1)]:
        g.expect(f"where {a} {b}", g.where(condition, a, b), torch.where(condition, a, b))
    g.verify()


def test_a_literal_is_compared_in_the_tensors_dtype(g):
    for dtype in REALS:
        x = torch.tensor([0.05, 0.1, 0.2], dtype=dtype)
        for name in ("eq", "lt", "gt"):
            g.expect(f"{name} {dtype}", g.apply(name, x, 0.1), getattr(torch, name)(x, 0.1))
    g.verify()


def test_integers_are_rounded_to_the_16_bit_dtype_that_they_meet(g):
    for dtype in HALVES:
        a, b = torch.arange(2040, 2100), random(dtype, 60)
        g.expect(f"mul {dtype}", g.mul(a, b), a * b)
        g.expect(f"eq {dtype}", g.eq(a, a.to(dtype)), a == a.to(dtype))
    g.verify()


def test_arithmetic_on_bools_counts_as_integers(g):
    """PyTorch gives bool for a sum or a product, and refuses a difference."""
    a, b = pairs(torch.bool)
    for name in ("add", "sub", "mul"):
        g.expect(name, g.apply(name, a, b), getattr(torch, name)(a.long(), b.long()))
    g.expect("min", g.min(a, b), torch.minimum(a, b))
    g.expect("max", g.max(a, b), torch.maximum(a, b))
    g.verify()


# ---- Reductions ----


def expect_reductions(g, x, axis):
    label, real = f"{x.dtype} {list(x.shape)} axis {axis}", real_dtype(x.dtype)
    flat, dim = (x.flatten(), 0) if axis == ALL_AXES else (x, axis)
    for name in ("sum", "prod", "cumsum"):
        value, peer = g.apply(name, x, axis), getattr(torch, name)
        if x.dtype in REALS:
            ulps = 1 + flat.shape[dim] / 2 * (name == "prod")
            absolute = flat.shape[dim] * (x.dtype == float64)
            exact = peer(flat.double(), dim)
            g.expect_rounded(f"{name} {label}", value, exact, real, ulps, absolute)
        else:
            g.expect(f"{name} {label}", value, peer(flat, dim))
    g.expect_rounded(f"mean {label}", g.mean(x, axis), flat.double().mean(dim), real, 2, 1)
    if flat.shape[dim] == 0:
        return
    for name in ("amax", "amin"):
        g.expect(f"{name} {label}", g.apply(name, x, axis), getattr(torch, name)(flat, dim))
    ordered = flat.int() if x.dtype == torch.bool else flat
    for name in ("argmax", "argmin"):
        g.expect(f"{name} {label}", g.apply(name, x, axis), getattr(torch, name)(ordered, dim))


def test_reductions(g):
    for dtype, axis in zip(DTYPES, itertools.cycle([-1, 1, 0, ALL_AXES])):
        expect_reductions(g, random(dtype, 3, 5, 37), axis)
    for axis in (0, -1, ALL_AXES):
        expect_reductions(g, random(float32, 19, 70), axis)
    expect_reductions(g, torch.tensor(2.5), ALL_AXES)
    g.verify()


def test_reductions_of_ties_nans_and_infinities(g):
    x = torch.randint(1, 4, (7, 70)).float()
    x[0, [41, 66]], x[1, 69], x[2, [3, 50]], x[3], x[4] = NAN, NAN, INF, -INF, 1
    x[5, 20], x[5, 60] = INF, -INF
    expect_reductions(g, x, 1)
    expect_reductions(g, x.T, 0)
    g.verify()


def test_reductions_of_nothing(g):
    for dtype, lowest, highest in [(float32, -INF, INF), (int32, -(2**31), 2**31 - 1)]:
        x = random(dtype, 3, 0)
        expect_reductions(g, x, 1)
        g.expect(f"amax {dtype}", g.amax(x, 1), torch.full((3,), lowest, dtype=dtype))
        g.expect(f"amin {dtype}", g.amin(x, 1), torch.full((3,), highest, dtype=dtype))
    expect_reductions(g, random(float32, 0, 3), 1)
    g.verify()


def test_the_argmax_of_nothing_is_refused(g):
    with pytest.raises(PliantError, match="argmax"):
        g.evaluate([g.argmax(random(float32, 3, 0), 1)], ["native"])


def test_long_sums_keep_their_digits(g):
    x = torch.rand(300_000) + 100
    g.expect_rounded("sum", g.sum(x, 0), x.double().sum(), float32, ulps=1)
    g.expect_rounded("cumsum", g.cumsum(x, 0), x.double().cumsum(0), float32, ulps=1)
    g.verify()


# ---- Shapes and indexing ----


@pytest.mark.parametrize("dtype", [torch.bool, bfloat16, int64])
def test_views(g, dtype):
    x, column = random(dtype, 4, 6, 5), random(dtype, 6, 1)
    g.expect("reshape", g.reshape(x, [-1, 8]), x.reshape(-1, 8))
    g.expect("expand", g.expand(column, [2, g.dim(x, 1), 3]), column.expand(2, 6, 3))
    g.expect("permute", g.permute(x, [2, 0, -2]), x.permute(2, 0, 1))
    g.expect("transpose", g.transpose(x, -1, 0), x.transpose(-1, 0))
    g.expect("unsqueeze", g.unsqueeze(x, -2), x.unsqueeze(-2))
    g.expect("squeeze", g.squeeze(column, 1), column.squeeze(1))
    g.expect("flatten", g.flatten(g.transpose(x, 0, 1), 1, 2), x.transpose(0, 1).flatten(1, 2))
    g.expect("unflatten", g.unflatten(x, 1, [-1, 3]), x.unflatten(1, [-1, 3]))
    g.expect("narrow", g.narrow(x, 1, 2, 3), x.narrow(1, 2, 3))
    parts = [x, x[:, :0], x[:, 1:3]]
    g.expect("concat", g.concat(1, parts), torch.cat(parts, 1))
    g.expect("pad", g.pad(x, -2, 2, g.dim(x, 0), 1), functional.pad(x, (0, 0, 2, 4), value=1))
    g.expect("full", g.full(1, dtype, [g.dim(x, 0), 3]), torch.full((4, 3), 1, dtype=dtype))
    g.verify()


def test_slices_follow_python(g):
    x, bounds = torch.arange(7), [-(2**63), -9, -7, -2, 0, 3, 7, 2**63 - 1]
    literals = [
        (None, None),
        (None, -2),
        (3, None),
        (bounds[0], bounds[-1]),
        (bounds[-1], bounds[0]),
    ]
    sizes = {bound: g.size(bound) for bound in bounds[1:-1]}
    for step in (1, 3, -1, -2):
        for start, stop in itertools.product(sizes, sizes):
            value = g.slice(x, 0, sizes[start], sizes[stop], step)
            g.expect(f"symbols {start}:{stop}:{step}", value, x.numpy()[start:stop:step].copy())
        for start, stop in literals:
            value = g.slice(x, 0, start, stop, step)
            g.expect(f"{start}:{stop}:{step}", value, x.numpy()[start:stop:step].copy())
    for start, stop in [(0, 5), (-3, 2), (4, 4), (2**53, 2**53 + 3)]:
        g.expect(f"arange {start} {stop}", g.arange(start, stop), np.arange(start, stop))
    g.verify()


def updated(x, index, updates, add):
    """NumPy applies repeated indices in order."""

    def update(target, values):
        target = target.copy()
        if add:
            np.add.at(target, index, values)
        else:
            target[index] = values
        return target

    return with_numpy(update, x, updates)


@pytest.mark.parametrize("dtype", [torch.bool, int32, bfloat16, float32])
def test_indexing(g, dtype):
    # Sums of small integers are exact in each dtype.
    values = functools.partial(random, int64 if dtype == bfloat16 else dtype)
    x = values(4, 6, 5).to(dtype)
    slices, elements = torch.randint(6, (3, 7), dtype=int32), torch.randint(6, (3, 9, 5))
    points = [torch.randint(4, (8, 1)), torch.randint(6, (8, 9)), torch.tensor(2)]
    along = (np.arange(3)[:, None, None], elements.numpy(), np.arange(5))
    g.expect("gather", g.gather(x, 1, slices), x[:, slices])
    g.expect("gather a literal", g.gather(x, -1, 3), x[..., 3])
    g.expect("gather_along", g.gather_along(x, 1, elements), x.gather(1, elements))
    g.expect("gather_nd", g.gather_nd(x, points), x[tuple(points)])
    for copy, add, arguments, index in [
        ("index_copy", "index_add", (1, slices), (slice(None), slices.numpy())),
        ("scatter", "scatter_add", (1, elements), along),
        ("scatter_nd", "scatter_add_nd", (points,), tuple(p.numpy() for p in points)),
    ]:
        updates = values(*np.empty(x.shape)[index].shape).to(dtype)
        for name in (copy,) if dtype == torch.bool else (copy, add):
            expected = updated(x, index, updates, name == add)
            g.expect(name, g.apply(name, x, *arguments, updates), expected)
    g.verify()


# ---- Matrices, norms and attention ----


def test_matmul_and_linear(g):
    shapes = [
        ((9,), (9,)),
        ((9,), (2, 9, 5)),
        ((2, 4, 9), (9,)),
        ((2, 1, 4, 9), (3, 9, 5)),
        ((4, 0), (0, 5)),
    ]
    for dtype, (left, right) in itertools.product([int32, bfloat16, float32, float64], shapes):
        a, b, label = random(dtype, *left), random(dtype, *right), f"{dtype} {left} {right}"
        if dtype in REALS:
            g.expect_rounded(label, g.matmul(a, b), a.double() @ b.double(), dtype, absolute=9)
        else:
            g.expect(label, g.matmul(a, b), a @ b)
    for left, right in [(int64, float32), (float16, bfloat16), (float32, float64)]:
        a, b, dtype = random(left, 4, 9), random(right, 9, 5), torch.promote_types(left, right)
        exact = a.double() @ b.double()
        g.expect_rounded(f"{left} {right}", g.matmul(a, b), exact, dtype, absolute=40)
    for dtype in REALS:
        x, weight = random(dtype, 2, 4, 9), random(dtype, 35, 9)
        exact = functional.linear(x.double(), weight.double())
        g.expect_rounded(f"linear {dtype}", g.linear(x, weight, None), exact, dtype, absolute=9)
    g.verify()


def test_linear_adds_its_bias_before_rounding(g):
    for dtype in REALS:
        x, weight, bias = random(dtype, 2, 4, 9), random(dtype, 35, 9), random(dtype, 35)
        exact = functional.linear(x.double(), weight.double(), bias.double())
        g.expect_rounded(f"{dtype}", g.linear(x, weight, bias), exact, dtype, absolute=9)
    g.verify()


def test_softmax(g):
    for dtype in [int64, *REALS]:
        x = random(dtype, 7, 37)
        if dtype in REALS:
            x[0] += 1000
            x[1, ::2], x[2], x[3, 5], x[4, 36] = -INF, -INF, NAN, INF
        for name, axis in itertools.product(("softmax", "log_softmax"), (0, -1)):
            exact, real = getattr(torch, name)(x.double(), axis), real_dtype(dtype)
            g.expect_rounded(f"{name} {dtype} {axis}", g.apply(name, x, axis), exact, real, 4, 1)
    g.verify()


def test_norms(g):
    for dtype in REALS:
        x, weight, bias = random(dtype, 2, 5, 67), random(dtype, 67), random(dtype, 67)
        x[0, 0], x[0, 1] = 0, 3
        x[1, 0] *= 300  # its squares overflow f16
        x[1, 1] *= 1e-3  # epsilon matters
        for w, b in [(weight, bias), (None, None)]:
            wide = [t if t is None else t.double() for t in (w, b)]
            exact = functional.layer_norm(x.double(), (67,), *wide, 1e-5)
            g.expect_rounded(f"layer {dtype}", g.layer_norm(x, w, b, 1e-5), exact, dtype, 4, 4)
            exact = functional.rms_norm(x.double(), (67,), wide[0], 1e-6)
            g.expect_rounded(f"rms {dtype}", g.rms_norm(x, w, 1e-6), exact, dtype)
    far = random(float32, 3, 67) + 1000
    exact = functional.layer_norm(far.double(), (67,))
    g.expect_rounded("far from 0", g.layer_norm(far, None, None, 1e-5), exact, float32, 4, 1000)
    g.verify()


def test_rope_matches_transformers(g):
    config = modeling_llama.LlamaConfig(hidden_size=72, num_attention_heads=3)
    rotary = modeling_llama.LlamaRotaryEmbedding(config)
    positions = torch.tensor([[0, 1, 2, 3, 4], [7, 500, 4095, 32768, 131071]])
    for dtype in [*HALVES, float32]:
        x = random(dtype, 2, 5, 3, 24)
        for places in (positions, positions[1:]):
            wide = x.float()
            exact, _ = modeling_llama.apply_rotary_pos_emb(
                wide, wide, *rotary(wide, places), unsqueeze_dim=2
            )
            value = g.rope(x, places.squeeze(0), rotary.inv_freq)
            g.expect_rounded(f"{dtype} {places.shape}", value, exact, dtype, absolute=4)
    g.verify()


def attend(q, k, v, **options):
    """PyTorch's attention in f64, with tokens before heads."""
    operands = (x.double().transpose(-2, -3) for x in (q, k, v))
    result = functional.scaled_dot_product_attention(*operands, enable_gqa=True, **options)
    return result.transpose(-2, -3)


@pytest.mark.parametrize(("dtype", "query_dtype"), [*((x, x) for x in REALS), (bfloat16, float32)])
def test_attention(g, dtype, query_dtype):
    q, k, v = random(dtype, 2, 9, 6, 8), random(dtype, 2, 37, 3, 8), random(dtype, 2, 37, 3, 5)
    causal = torch.ones(9, 37, dtype=torch.bool).tril(37 - 9)
    mask, bias = random(torch.bool, 2, 1, 9, 37), random(dtype, 6, 1, 37)
    mask[0, 0, 4] = False

    def attention(queries, *operands, **options):
        return g.cast(g.attention(queries.to(query_dtype), *operands, **options), dtype)

    def expect(label, value, exact):
        if query_dtype == bfloat16 and has_matrix_unit():
            # The unit rounds each attention weight to bf16, and the weights sum to one.
            rounding = torch.finfo(bfloat16).eps / 2 * v.abs().max().item()
            g.expect(label, value, exact.to(dtype), 1, rounding)
        else:
            g.expect_rounded(label, value, exact, dtype, absolute=8)

    expect("plain", attention(q, k, v), attend(q, k, v))
    expect("scale", attention(q, k, v, scale=0.2), attend(q, k, v, scale=0.2))
    expect("square", attention(k, k, v, causal=True), attend(k, k, v, is_causal=True))
    expect("causal", attention(q, k, v, causal=True), attend(q, k, v, attn_mask=causal))
    recent = attend(q, k, v, attn_mask=causal.triu(37 - 9 - 3))
    expect("window", attention(q, k, v, causal=True, window=4), recent)
    expect("mask", attention(q, k, v, mask=mask), attend(q, k, v, attn_mask=mask))
    expect("bias", attention(q, k, v, bias=bias), attend(q, k, v, attn_mask=bias.double()))
    expect("no batch", attention(q[0], k[0], v[0]), attend(q[0], k[0], v[0]))
    stacked = [torch.stack([x, -x, x.flip(1)]) for x in (q, k, v)]
    expect("two batch axes", attention(*stacked, mask=mask), attend(*stacked, attn_mask=mask))
    lengths = torch.tensor([20, 37], dtype=int32)
    live = attend(q, k, v, attn_mask=torch.arange(37) < lengths[:, None, None, None])
    expect("lengths", attention(q, k, v, key_lengths=lengths), live)
    table = torch.tensor([[1], [0]], dtype=int32)
    paged = attention(q, k.flip(0), v.flip(0), key_lengths=lengths, page_table=table)
    expect("pages", paged, live)
    g.verify()


def test_attention_refuses_operands_of_the_wrong_kind():
    x = random(float32, 2, 1, 4)
    with Graph() as g, pytest.raises(PliantError, match="bias"):
        g.attention(x, x, x, bias=torch.tensor([True, False]))
    with Graph() as g, pytest.raises(PliantError, match="floats"):
        g.attention(x.long(), x.double(), x)


# ---- Random numbers ----

DRAWS = 200_000
LIMIT = 4.5 / math.sqrt(DRAWS)  # of a mean of DRAWS terms with variance 1


def correlation(a, b):
    return abs(np.corrcoef(a.double(), b.double())[0, 1])


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("random_uniform", torch.distributions.Uniform(0, 1)),
        ("random_normal", torch.distributions.Normal(0, 1)),
    ],
)
def test_random_numbers_have_their_distribution(g, name, peer):
    streams = [g.apply(name, key, 0, [DRAWS]) for key in (0, 1)]
    results = g.evaluate(streams, ["native", "reference"])
    for first, second in results.values():
        assert first.dtype == float32
        assert peer.support.check(first).all()
        # Kolmogorov's statistic exceeds 2.3 once in 20,000 samples.
        gap = peer.cdf(first.double().sort().values) - torch.arange(DRAWS) / DRAWS
        assert gap.abs().max() * math.sqrt(DRAWS) < 2.3
        assert abs(first.var() / peer.variance - 1) < LIMIT * math.sqrt(2)
        assert correlation(first, second) < LIMIT
        assert correlation(first[1:], first[:-1]) < LIMIT
        assert correlation(first[1:], second[:-1]) < LIMIT
    torch.testing.assert_close(results["native"], results["reference"], rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", ["random_uniform", "random_normal"])
def test_a_random_element_depends_on_its_key_and_counter_alone(g, name):
    keys, counters = torch.tensor([[5], [6]], dtype=int32), torch.tensor([[0], [-50]])
    values = [
        g.apply(name, 5, 0, [100]),
        g.apply(name, 6, 0, [100]),
        g.apply(name, 5, 37, [7, 9]),
        g.apply(name, keys, counters, [2, 50]),
    ]
    for five, six, later, rows in g.evaluate(values, BACKENDS).values():
        assert torch.equal(later.flatten(), five[37:])
        assert torch.equal(rows, torch.stack([five[:50], six[:50]]))


def test_each_random_bit_is_fair_and_independent(g):
    steps = torch.arange(DRAWS)
    values = [g.random_bits(7, steps), g.random_bits(steps, 7)]
    results = g.evaluate(values, ["native", "reference"])
    for words, reference in zip(*results.values(), strict=True):
        assert torch.equal(words, reference)
        assert len(words.unique()) == DRAWS
        signs = ((words[:, None] >> torch.arange(64)) & 1).float() * 2 - 1
        assert signs.mean(0).abs().max() < LIMIT
        assert (signs.T @ signs / DRAWS - torch.eye(64)).abs().max() < LIMIT
