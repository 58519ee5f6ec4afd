"""Expressions on seeded arrays of every dtype, with empty axes and extreme values, in NumPy and
under pliant.jit. Each must give NumPy's values, or be refused."""

import sys
import warnings

import numpy as np

import pliant

DTYPES = ["bool", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
SHAPES = [(7,), (0,), (1,), (), (3, 4), (1, 1), (0, 3), (2, 0), (2, 1, 3)]
INTS = [0, 1, -1, 2, -3, 5, 31, 64, 2**31 - 1, 2**31, -(2**31), -(2**31) - 1, sys.maxsize]
REALS = [
    0.0,
    -0.0,
    0.5,
    -1.5,
    2.5,
    2**-13,
    20.0,
    89.0,
    -100.0,
    7e4,
    2.0**100,
    np.inf,
    -np.inf,
    np.nan,
]

UNARY = """negative abs sign square reciprocal sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan
sinh cosh tanh floor ceil round trunc isnan isinf isfinite nan_to_num copy logical_not invert sum
prod mean var std max min argmax argmin any all count_nonzero linalg.norm cumsum diff sort ravel
transpose squeeze flip tril triu zeros_like ones_like bitwise_count arcsin arccos arctan arcsinh
arccosh arctanh cbrt cumprod nonzero flatnonzero argwhere where add.accumulate maximum.accumulate
minimum.accumulate logaddexp.accumulate bitwise_and.reduce bitwise_or.reduce bitwise_xor.reduce"""
BINARY = """add subtract multiply divide floor_divide remainder power logaddexp minimum maximum
isclose equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor
bitwise_and bitwise_or bitwise_xor left_shift right_shift arctan2 nextafter fmod"""
WITH_AXIS = """sum prod mean var max min argmax argmin any all count_nonzero cumsum sort expand_dims
flip"""
# x and y are arrays of one shape, i has indices, s is an extreme number, and k is a small int.
OTHERS = """
np.clip(x, 0, s); np.clip(x, s, None); np.clip(x, y, s); np.where(x, y, s); np.where(x, x, y)
np.round(x, abs(k)); np.round(x % 999, k)
np.var(x, ddof=k); np.diff(x, k); np.argsort(x, stable=True); np.max(x, initial=s)
x.astype(bool); x.astype("f4"); np.full_like(x, s); np.pad(x, 1, constant_values=s)
np.pad(x[None], k)
x << k; x >> k; x << s; x >> s; x**k; divmod(x, y); max(x); min(x); x < y.sum(); x + y.max()
np.reshape(x, k); np.reshape(x, (k, -1)); np.roll(x, k); np.roll(x, s, 0); np.repeat(x, k)
np.tile(x, k); np.split(x, k); np.split(x, [k, 2]); np.swapaxes(x, 0, k); np.moveaxis(x, k, 0)
np.broadcast_to(x, (k, *x.shape)); np.concatenate([x, y]); np.stack([x, y], k); np.hstack([x, y])
np.vstack([x, y]); np.tril(x, k); np.triu(x, s); x[k]; x[s]; x[i]; x[k:s]; x[::k]; x[..., i]
np.take(x, i); np.take(x, k, 0); np.squeeze(x[None], k); np.take_along_axis(x, i, 0); x[i, k]
x @ y.T; np.dot(x, y.T); np.outer(x, y); np.tensordot(x, y, x.ndim); np.einsum("i,i", x, y)
np.einsum("i...->...", x); np.nan_to_num(x, nan=s); x.sum(dtype="f8")
put(x, k, s); put(x, i, s); put(x, ..., y[..., :1] > 0); put(x, x > 0, s); put(x, slice(k), [s])
x[y > 0]; x[np.nonzero(y)]; x[y > 0] * 2 + y[y > 0]; x[x > 0] < y[y > 0]; x[y > k].sum(0)
x[y > 0].mean(); x[y > 0].max(); x[y > 0].min(initial=s); x[y > 0].prod(); x[y > 0].all()
x[y.any(-1)].sum(-1); x[y > 0].astype("f4") - y.max(); put(x, y > 0, y[y > 0] > 1)
x[y > 0].size; np.exp(x[x < 9]); imul_where(x, y > 0, k)
at(np.multiply, x, i, 2); at(np.minimum, x, i, 1); at(np.maximum, x, k, 1); at(np.maximum, x, i, 1)
at(np.add, x, i, 1); iadd(x, y); iadd(x, s); xp.arange(k, 4, k); xp.arange(0.5, k); xp.eye(k, 2, k)
xp.linspace(k, s, 3); xp.linspace(0, 1, k); xp.zeros(k); xp.array([s, k], x.dtype); xp.array([s, k])
s / k; s // k; s % k; k / s; k % s; s * k; s + k; s**k; k**0.5; s < k; -s; abs(s); max(s, k); k << 2
3 << k; 99 >> k; x << y; 1 << x
"""


def put(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def imul_where(x, mask, factor):
    x = x.copy()
    x[mask] *= factor
    return x


def at(ufunc, x, key, value):
    x = x.copy()
    ufunc.at(x, key, value)
    return x


def iadd(x, y):
    x = x.copy()
    x += y
    return x


EXPRESSIONS = [
    *(f"np.{name}(x)" for name in UNARY.split()),
    *(f"np.{name}({pair})" for name in BINARY.split() for pair in ("x, y", "x, s", "s, x")),
    *(f"np.{name}(x, k)" for name in WITH_AXIS.split()),
    *OTHERS.strip().replace("\n", "; ").split("; "),
]


def draw_array(rng, dtype, shape, is_mild):
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    pool = REALS
    if dtype[0] in "iu":
        limits = np.iinfo(dtype)
        pool = [n for n in INTS if limits.min <= n <= limits.max] + [limits.min, limits.max]
    pool = pool[:6] if rng.random() < 0.5 or is_mild else pool
    return np.asarray(np.array(pool, dtype)[rng.integers(len(pool), size=shape)])


def draw_call(rng, is_mild):
    def pick(items):
        return items[rng.integers(len(items))]

    shape, dtype = pick(SHAPES[:1] * 3 + SHAPES), pick(DTYPES)
    other = pick([dtype] * 6 + DTYPES)
    if "f2" in (dtype, other) and {"i", "u"} & set(
        dtype + other
    ):  # which gives float16, as in PyTorch
        other = dtype
    x, y = (draw_array(rng, each, shape, is_mild) for each in (dtype, other))
    s = pick([*INTS, 2**70, *REALS])
    return x, y, rng.integers(-3, pick([1, 3, 9]), pick([0, 1, 3])), s, int(rng.integers(-2, 4))


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (pliant.Error, ArithmeticError, IndexError, TypeError, ValueError) as error:
        return error


def agree(found, wanted):
    """Floats are compared in the narrower dtype, since new ones are float32."""
    found, wanted = np.asarray(found), np.asarray(wanted)
    if found.shape != wanted.shape:
        return False
    reals = [x.dtype for x in (found, wanted) if x.dtype.kind == "f"]
    if not reals:
        return np.array_equal(found, wanted)
    narrow = np.finfo(min(reals, key=lambda dtype: dtype.itemsize))
    found, wanted = found.astype(narrow.dtype), wanted.astype(narrow.dtype)
    return np.allclose(found, wanted, rtol=16 * narrow.eps, atol=narrow.tiny, equal_nan=True)


def all_agree(found, wanted):
    found, wanted = pliant.tree_leaves(found), pliant.tree_leaves(wanted)
    is_result = len(found) == len(wanted) and not any(isinstance(x, Exception) for x in wanted)
    return is_result and all(map(agree, found, wanted))


def sweep(source, seed, count):
    """Gives the calls that differ, and how many that NumPy takes were not refused."""
    rng, wrong, taken = np.random.default_rng([seed, *source.encode()]), [], 0
    plain, traced = (
        eval(f"lambda x, y, i, s, k: {source}", globals() | {"xp": xp}) for xp in (np, pliant)
    )
    jitted = pliant.jit(traced), pliant.jit(traced, static=["s", "k"])
    # What is left when huge terms cancel depends on the order in which BLAS adds them.
    is_mild = any(name in source for name in ("@", "dot", "einsum", "norm"))
    with warnings.catch_warnings(action="ignore"):
        for number in range(count):
            call = draw_call(rng, is_mild)
            is_static = number % 2 or call[3] == 2**70
            wanted, found = outcome(plain, *call), outcome(jitted[is_static], *call)
            if isinstance(found, Exception):
                continue
            taken += 1
            if isinstance(wanted, TypeError):  # such as for the negative of a bool
                continue
            x, y, *rest = call  # integers and float16 meet floats as float32, as in PyTorch
            in_f32 = outcome(plain, x.astype("f4"), y.astype("f4"), *rest)
            is_real = all(np.asarray(z).dtype.kind == "f" for z in pliant.tree_leaves(found))
            allows_f32 = is_real and x.dtype != "f8" and not isinstance(wanted, Exception)
            if not (all_agree(found, wanted) or (allows_f32 and all_agree(found, in_f32))):
                wrong.append((call, found, wanted))
    return wrong, taken
