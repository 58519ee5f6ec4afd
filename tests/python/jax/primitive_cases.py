"""Uses of each primitive, in groups. A group is one function of `x`, which is f32[n, 6], so that it
is compiled once, and it gives its results by name."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import ad_checkpoint, lax, random
from jax.extend.random import threefry2x32_p

GROUPS = {}
ONE_DEVICE = jnp.zeros(1).sharding
SPECIAL = np.array([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 30, np.inf, -np.inf, np.nan], "f")


def group(function):
    GROUPS[function.__name__] = function
    return function


def present(names):
    """The functions of jax.lax that this release has."""
    return {name: getattr(lax, name) for name in names.split() if hasattr(lax, name)}


def integers(x, dtype=np.int32, scale=5):
    return (x * scale).astype(np.int32).astype(dtype)


def gradient(function, *operands):
    def total(*operands):
        y = function(*operands)
        return (y * jnp.cos(jnp.arange(y.size).reshape(y.shape))).sum()

    return jax.grad(total, range(len(operands)))(*operands)


@group
def unary(x):
    x = jnp.concatenate([x.ravel(), SPECIAL])
    names = (
        "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erf_inv erfc exp exp2 expm1 "
        "floor is_finite log log1p logistic neg rsqrt round sign sin sinh sqrt square tan tanh "
        "log2 log2p1 exp2m1 one_minus_square sinpi cospi"
    )
    found = {name: function(x) for name, function in present(names).items()}
    found |= {name: function(abs(x) + 0.1) for name, function in present("lgamma digamma").items()}
    found |= {f"power {y}": lax.integer_pow(x, y) for y in (0, 1, 2, 5, -3)}
    for bits in (5, 10), (8, 7), (4, 3), (8, 23):
        found[f"precision {bits}"] = lax.reduce_precision(jnp.concatenate([x, x * 512]), *bits)
    return found | {"even": jnp.round(x), "polynomial": jnp.polyval(jnp.arange(3.0), x[:6])}


@group
def binary(x):
    a, b = (
        jnp.concatenate([y.ravel(), s.ravel()])
        for y, s in zip((x, x[::-1, ::-1] * 2), np.meshgrid(SPECIAL, SPECIAL), strict=True)
    )
    names = "add sub mul div rem pow min max atan2 eq ne lt le gt ge"
    found = {name: function(a, b) for name, function in present(names).items()}
    found |= {name: function(a, b, a) for name, function in present("fmuladd").items()}
    found["next"] = lax.bitcast_convert_type(lax.nextafter(x, -x[::-1]), np.int32)
    found["total order"] = [
        jnp.searchsorted(np.sort(SPECIAL), a, side=s) for s in ("left", "right")
    ]
    for name in "eq_to", "lt_to", "le_to":
        found[name] = getattr(lax, f"{name}_p").bind(a, b)
    found["select"] = lax.select_n(integers(abs(x)) % 3, x, 2 * x, 3 * x), jnp.where(x > 0, x, 2)
    half = x.astype(jnp.bfloat16)
    found["16 bits"] = half * half, jnp.tanh(half), x.astype(jnp.float16) + 1, half**3
    return found | {
        "clamp": lax.clamp(-0.5, a, 1.0),
        "size": x / x.shape[0],
        "sum": gradient(lambda x: x * x, x),
    }


@group
def integer(x):
    found = {}
    for dtype in np.int8, np.uint8, np.int16, np.uint32, np.int32:
        info = np.iinfo(dtype)
        edges = np.array([0, 1, 2, 7, info.bits, info.max, info.min, ~dtype(0), ~dtype(2)], dtype)
        a, b = (
            jnp.concatenate([integers(y, dtype).ravel(), e.ravel()])
            for y, e in zip((x * 9, x[:, ::-1]), np.meshgrid(edges, edges), strict=True)
        )
        names = "add sub mul div rem min max lt bitwise_and bitwise_or bitwise_xor "
        names += "shift_left shift_right_arithmetic shift_right_logical"
        own = {name: function(a, b) for name, function in present(names).items()}
        own |= {
            name: function(a)
            for name, function in present("neg sign bitwise_not population_count clz").items()
        }
        # Without the barrier, XLA converts some unsigned numbers as if they were signed.
        found[dtype.__name__] = own | {
            "real": lax.optimization_barrier(a).astype(float),
            "cube": a**3,
            "sum": a.sum(dtype=dtype),
        }
    found["saturated"] = [
        jnp.concatenate([x[0] * 200, SPECIAL]).astype(t) for t in ("i4", "u1", "?")
    ]
    parts = lax.bitcast_convert_type(x, np.uint8)
    return found | {"parts": parts, "whole": lax.bitcast_convert_type(parts, np.int32)}


@group
def shapes(x):
    n = x.shape[0]
    return {
        "broadcast": lax.broadcast_in_dim(x, (2, n, 3, 6), (1, 3)),
        "reshape": (x.reshape(-1, 2, 3), lax.reshape(x, (6 * n,), (1, 0)), x[:, None].squeeze(1)),
        "transpose": (x.T, x[::-1], x[:, ::-1]),
        "slice": (x[1:], x[:-1], x[:, 1::2], lax.slice(x, (0, 1), (n, 6), (3, 2)), x[-1]),
        "join": (jnp.concatenate([x, 2 * x]), jnp.stack([x, -x], 1), jnp.tile(x, (2, 3))),
        "split": (jnp.split(x, [1, 4], 1), jnp.unstack(x, axis=1)),
        "pad": (jnp.pad(x, ((1, 2), (0, 3))), lax.pad(x, 7.0, ((2, -1, 1), (-2, 3, 2)))),
        "iota": (jnp.arange(n), lax.broadcasted_iota(float, (2, n, 3), 1), jnp.eye(n), jnp.tri(n)),
        "empty": (lax.empty((n, 2), float).shape[0], x[:0], jnp.zeros((n, 0)).sum(1)),
        "copies": (
            jnp.array(x),
            jax.device_put(x),
            lax.stop_gradient(x),
            lax.optimization_barrier(x),
        ),
        "constrained": lax.with_sharding_constraint(x, ONE_DEVICE),
        "named": ad_checkpoint.checkpoint_name(x, "x"),
        "constants": (np.arange(6) * x, 3, jnp.ones(()), np.float32(2), True, n * n),
        "roll": jnp.roll(x, 2, 0),
    }


@group
def reductions(x):
    y, whole = x.reshape(-1, 2, 3), integers(x, scale=2)
    found = {}
    for name, axes in itertools.product(
        ["sum", "prod", "max", "min"], [0, 2, (0, 2), (1, 2), None, ()]
    ):
        found[f"{name} {axes}"] = getattr(jnp, name)(y, axes)
    for name in "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp":
        found[name] = getattr(lax, name)(x, 0), getattr(lax, name)(x, 1, reverse=True)
    found["bits"] = [f(whole, [0]) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)]
    found["truth"] = (x > -1).all(0), (x > 1).any()
    found["positions"] = whole.argmax(0), x.argmin(1), jnp.argmax(SPECIAL)
    found["sort"] = (
        jnp.sort(x, 0),
        jnp.argsort(whole),
        jnp.argsort(SPECIAL),
        jnp.argsort(whole, descending=True),
    )
    found["two keys"] = lax.sort((whole, integers(x[::-1]), x), 1, num_keys=2)
    found["best"] = lax.top_k(x, 2), lax.top_k(whole, 3), lax.approx_min_k(x, 2)
    found["softmax"] = (
        jax.nn.softmax(x, 0),
        jax.nn.logsumexp(x),
        x.var(1),
        x.astype(jnp.bfloat16).sum(0),
    )
    return found


@group
def products(x):
    y, half = x.reshape(-1, 2, 3), x.astype(jnp.bfloat16)
    z = jnp.stack([y, -y * y], 1)
    specs = (
        "ab,cb->ac",
        "ab,ac->bc",
        "ab,ac->cb",
        "ab,ab->a",
        "ab,ab->",
        "ab,cd->abcd",
        "ab,cb->bca",
    )
    found = {spec: jnp.einsum(spec, x, jnp.cos(x)) for spec in specs}
    for spec in "nqhd,nkhd->nhqk", "nqhd,mqhe->nmde", "nhqd,nqhe->de":
        found[spec] = jnp.einsum(spec, z, jnp.sin(z))
    found["bf16"] = half @ half.T, jnp.dot(half.T, half, preferred_element_type=float)
    found["f16"] = x.astype(jnp.float16) @ x.astype(jnp.float16).T
    whole = integers(x, np.int8, 30)
    found["integers"] = (
        jnp.dot(whole, whole.T, preferred_element_type=np.int32),
        whole @ whole.T,
        (x > 0) @ (x > 0).T,
    )
    experts = jnp.sin(jnp.arange(3 * 6 * 4.0)).reshape(3, 6, 4)
    sizes = jnp.stack([x.shape[0] // 2, 0, x.shape[0] // 3])
    grouped = functools.partial(lax.ragged_dot, group_sizes=sizes)
    return found | {"ragged": (grouped(x, experts), gradient(grouped, x, experts))}


@group
def gathers(x):
    rows, pairs = integers(x[:, 0], scale=4), integers(x[:, :4], scale=5)
    found = {}
    for mode in "clip", "fill", "promise_in_bounds":
        found[mode] = (
            x.at[rows].get(mode=mode),
            x.at[rows[:, None], pairs].get(mode=mode),
            x.at[:, pairs].get(mode=mode),
        )
    found["integers"] = (
        jnp.take(integers(x), rows, 0),
        jnp.take(integers(x, np.uint8), rows, 0),
        jnp.take(x > 0, rows, 0),
    )
    found["along"] = jnp.take_along_axis(x, pairs, 1), jax.vmap(lambda row, i: row[i])(x, rows)
    found["windows"] = jax.vmap(lambda row, i: lax.dynamic_slice_in_dim(row, i, 3))(x, rows)
    found["dynamic"] = [lax.dynamic_slice(x, (i, i), (1, 3)) for i in (rows[0], 100, -100, 2)]
    found["updated"] = [
        lax.dynamic_update_slice(x, jnp.ones((1, 2)), (i, i)) for i in (rows[0], 100, -100)
    ]
    found["whole"] = (
        lax.dynamic_update_slice(x, 2 * x, (rows[0], 1)),
        lax.dynamic_update_slice(x, x[:, :1], (0, 4)),
    )
    return found | {
        "gradient": gradient(lambda x: x[rows] + jnp.take_along_axis(x, pairs % 6, 1).sum(), x)
    }


@group
def scatters(x):
    rows, places = integers(x[:, 0], scale=4), np.array([9, 5, -30, 0, 2])
    found = {}
    for name, mode in itertools.product(
        ["add", "subtract", "multiply", "min", "max"], ["drop", "clip"]
    ):
        found[f"{name} {mode}"] = [
            getattr(y.at[rows], name)(y[::-1], mode=mode) for y in (x, integers(x))
        ]
    found["set"] = (
        x.at[:, places].set(x[:, :5]),
        x.at[:, places[1::2]].set(3, mode="clip"),
        x.at[0, places].set(1),
    )
    found["one"] = (
        [x.at[i].set(1) for i in (0, rows[0], 1000)],
        x.at[:, 1:3].set(2),
        x.at[0, 1].set(5),
    )
    found["batched"] = jax.vmap(lambda row, i: row.at[i].set(9))(x, rows)
    found["bool"] = (x > 0).at[rows].max(x < -1), (x > 0).at[rows].min(x < -1)
    return found | {
        "segments": jax.ops.segment_sum(x, rows, 3),
        "gradient": gradient(lambda x: x.at[:, places].set(x[:, :5] ** 2), x),
    }


def waves(*shape):
    return jnp.sin(jnp.arange(np.prod(shape), dtype=float)).reshape(shape)


@group
def convolutions(x):
    line, image = jnp.stack([x, x * x]), jnp.stack([x, -x, x * x, jnp.cos(x)], -1)[None]
    convolve = functools.partial(lax.conv_general_dilated, dimension_numbers=("NWC", "WIO", "NWC"))
    cases = {
        "same": (
            functools.partial(convolve, window_strides=[1], padding="SAME"),
            line,
            waves(3, 6, 4),
        ),
        "strided": (
            functools.partial(
                convolve,
                window_strides=[2],
                padding=[(3, 2)],
                rhs_dilation=[2],
                feature_group_count=2,
            ),
            line,
            waves(3, 3, 4),
        ),
        "transposed": (
            functools.partial(lax.conv_transpose, strides=[2], padding="SAME"),
            line,
            waves(3, 6, 2),
        ),
        "depthwise": (
            functools.partial(
                convolve, window_strides=[1], padding=[(2, 0)], feature_group_count=6
            ),
            line,
            waves(3, 1, 6),
        ),
        "image": (
            functools.partial(lax.conv, window_strides=(1, 2), padding="SAME"),
            image.transpose(0, 3, 1, 2),
            waves(3, 4, 3, 2),
        ),
    }
    return {name: (f(*operands), gradient(f, *operands)) for name, (f, *operands) in cases.items()}


@group
def pooling(x):
    x, found = jnp.round(jnp.stack([x, -x]) * 2), {}  # with ties
    for name, start in ("add", 0.0), ("max", -np.inf), ("min", np.inf):
        for shape, strides in ((1, 3, 2), (1, 2, 1)), ((1, 2, 1), (1, 1, 1)):
            pool = functools.partial(
                lax.reduce_window,
                init_value=start,
                computation=getattr(lax, name),
                window_dimensions=shape,
                window_strides=strides,
                padding="SAME",
            )
            found[f"{name} {shape}"] = (
                jax.jvp(pool, [x], [jnp.round(jnp.cos(x * 7) * 8)]),
                gradient(pool, x),
            )
    found["dilated"] = lax.reduce_window(
        x, -np.inf, lax.max, (1, 1, 2), (1, 1, 1), "VALID", (1, 1, 2), (1, 1, 3)
    )
    return found


@group
def random_numbers(x):
    key = random.fold_in(random.key(integers(x[0, 0], scale=1000)), x.shape[0])
    keys = random.split(key, x.shape[0])
    return {
        "keys": (
            keys,
            keys[0],
            keys[::-1][:, None],
            random.clone(key),
            random.split(key, (2, 3)),
            random.key_data(keys),
        ),
        "legacy": (
            random.split(random.PRNGKey(-7)),
            random.wrap_key_data(random.PRNGKey(3)),
            jnp.take(keys, jnp.arange(3), 0),
        ),
        "bits": [random.bits(key, x.shape, dtype) for dtype in ("u1", "u2", "u4")],
        "batched": jax.vmap(lambda k: random.uniform(random.fold_in(k, 5), (3,)))(keys),
        "reals": (
            random.normal(key, x.shape),
            random.uniform(key, x.shape, jnp.bfloat16),
            random.truncated_normal(key, -2, 2, (9,)),
            random.gumbel(key, (5,)),
        ),
        "choices": (
            random.bernoulli(key, 0.3, x.shape),
            random.categorical(key, x),
            random.randint(key, x.shape, -3, 1000),
            random.permutation(key, 9),
        ),
        "raw": threefry2x32_p.bind(*(integers(x[:, i], np.uint32, 10**8) for i in range(4))),
    }


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, cotangent: (3 * cotangent,))


@group
def control(x):
    weights = waves(6, 6)

    def run(x, weights, reverse):
        def step(h, row):
            h = jnp.tanh(h @ jnp.cos(weights) + row)
            return h, lax.cond(row[0] > 0, lambda: h * 2, lambda: jnp.sin(h))

        last, all_steps = lax.scan(step, x[0], x, reverse=reverse)
        return all_steps + last

    def halvings(value):
        return lax.while_loop(lambda s: abs(s[0]) > 0.1, lambda s: (s[0] / 2, s[1] + 1), (value, 0))

    found = {}
    for reverse in False, True:
        f = functools.partial(run, reverse=reverse)
        found[f"scan {reverse}"] = f(x, weights), gradient(f, x, weights)
    return found | {
        "no steps": lax.scan(lambda c, row: (c + row, c), x[0], x[:0]),
        "while": (halvings(x[0, 0]), halvings(0.01), jax.vmap(halvings)(x[:, 0])),
        "fori": (
            lax.fori_loop(0, x.shape[0], lambda i, s: s + i * x[i], x[0]),
            lax.fori_loop(1, integers(x[0, 1]), lambda i, s: s * i, 1),
        ),
        "switch": lax.map(
            lambda row: lax.switch(integers(row[0], scale=3), [jnp.sin, jnp.cos, abs], row), x
        ),
        "custom": (
            straight_through(x),
            jax.nn.relu(x),
            gradient(lambda x: jax.nn.relu(straight_through(x)), x),
        ),
        "remat": gradient(jax.checkpoint(lambda x: jnp.sin(jnp.sin(x) @ weights)), x),
        "remat of a scan": gradient(jax.checkpoint(lambda x: run(x, weights, False)), x),
        "second order": jax.hessian(lambda row: jnp.tanh(row @ weights).prod())(x[0]),
        "platform": lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos),
        "float0": jax.grad(lambda i: x[0, i], allow_int=True)(1),
    }
