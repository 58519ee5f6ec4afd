"""Attention, the loop that stops early, and the decode cache."""

import functools
import pathlib
import runpy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_checks import assert_same, compiles, normal
from primitive_cases import gradient, straight_through

import pliant
import pliant.jax

pytestmark = pytest.mark.filterwarnings("error::pliant.RecompileWarning")


def operands(rows, queries, keys):
    mask = normal(rows, 1, queries, keys) > 0
    mask[0, 0, 0] = False  # a query that sees no key
    k, v = (normal(rows, keys, 4, 8, seed=seed) for seed in (1, 2))
    return normal(rows, queries, 4, 8), k, v, normal(4, queries, keys), mask


def uses(attention, q, k, v, bias, mask):
    forms = {
        "plain": (attention, q, k, v),
        "masked": (functools.partial(attention, mask=mask), q, k, v, bias),
        "itself": (lambda x: attention(x, x, x, is_causal=True), q),
        "dependent": (lambda x: attention(x, 2 * x, jnp.sin(x), x[0, :, 0, :1].T), q),
        "causal": (functools.partial(attention, is_causal=True), q, k, v),
        "grouped": (functools.partial(attention, mask=mask), q, k[:, :, :2], v[:, :, :2]),
        "vmap": (jax.vmap(attention, (0, None, None)), q, k[0], v[0]),
    }
    return {name: (f(*given), gradient(f, *given)) for name, (f, *given) in forms.items()}


def as_flax(q, k, v, bias=None, mask=None, is_causal=False):
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    mask = jnp.tri(q.shape[-3], k.shape[-3], dtype=bool) if is_causal else mask
    return nn.dot_product_attention(q, k, v, bias, mask)


def test_attention_equals_that_of_flax():
    def f(params, q, k, v, bias, mask):
        return uses(pliant.jax.attention, q * params, k * params, v * params, bias, mask)

    ours, ones, before = pliant.jax.jit(f), np.ones((4, 8)), compiles()
    for sizes in (2, 5, 7), (1, 1, 1):
        expected = jax.jit(functools.partial(uses, as_flax))(*operands(*sizes))
        assert_same(ours(ones, *operands(*sizes)), expected, 1e-4)
    assert compiles() == before + 1
    assert_same(jax.jit(f)(ones, *operands(*sizes)), expected, 1e-4)


@pytest.mark.parametrize("shared", [True, False])
def test_dropout_in_attention(shared):
    def f(q, v):
        options = {
            "dropout_rate": 0.25,
            "dropout_rng": jax.random.key(3),
            "broadcast_dropout": shared,
        }
        attention = functools.partial(pliant.jax.attention, **options)
        return attention(q, q, v), gradient(attention, q, q, v)

    # With equal scores and these values, a result is a row of weights.
    q, v = (
        np.zeros((3, 64, 2, 64), "f"),
        np.tile(np.eye(64, dtype="f")[None, :, None], (3, 1, 2, 1)),
    )
    ours = pliant.jax.jit(lambda params: f(*params))
    weights = np.asarray(ours((q, v))[0]) * 64 * 0.75
    assert set(weights.round(4).ravel()) == {0, 1} and abs(weights.mean() - 0.75) < 0.03
    assert (
        (weights[0] == weights[1]).all() == (weights[:, :, 0] == weights[:, :, 1]).all() == shared
    )
    given = normal(*q.shape), normal(*v.shape, seed=1)
    assert_same(ours(given), jax.jit(f)(*given), 1e-4)


def test_attention_runs_forward_once_and_cannot_sow():
    layer, x = nn.MultiHeadAttention(2, attention_fn=pliant.jax.attention), normal(2, 5, 8)
    params = jax.jit(layer.init)(jax.random.key(0), x)
    step = pliant.jax.jit(
        jax.grad(
            lambda params, x: layer.apply(params, x, mask=nn.make_causal_mask(x[..., 0])).var()
        )
    )
    step(params, x)
    steps = step.explain(kernels=True)
    assert steps.count("= attention(") == steps.count("= attention_backward(") == 1
    with pytest.raises(pliant.UnsupportedError, match="module"):
        jax.eval_shape(functools.partial(layer.apply, sow_weights=True), params, x)


# ---- The loop ----


def cell(weights, h, x):
    h = jnp.tanh(h @ weights + x) + 0.1 * straight_through(h)
    return h, h.sum(-1)


def stopping_early(weights, h, xs, limits):
    def step(carry, x):
        h, y = cell(weights, carry["h"], x)
        return {"h": h, "count": carry["count"] + 1}, y

    start = {"h": h, "count": jnp.zeros_like(limits)}
    last, ys = pliant.jax.scan(step, start, xs, until=lambda carry: carry["count"] >= limits)
    return last["h"].sum() + (ys**2).sum(), (last, ys)


def masking(weights, h, xs, limits):
    def step(h, item):
        (new, y), goes_on = cell(weights, h, item[0]), item[1] < limits
        return jnp.where(goes_on[:, None], new, h), y * goes_on

    last, ys = jax.lax.scan(step, h, (xs, jnp.arange(len(xs))))
    return last.sum() + (ys**2).sum(), ({"h": last, "count": jnp.minimum(limits, len(xs))}, ys)


def test_the_loop_equals_a_masked_scan_with_its_custom_derivatives():
    early, masked = (
        jax.value_and_grad(f, (0, 1, 2), has_aux=True) for f in (stopping_early, masking)
    )
    ours, before = pliant.jax.jit(early), compiles()
    for steps, limits in (6, [2, 0, 4]), (1, [5]), (3, [0, 0]):
        given = (
            normal(4, 4),
            normal(len(limits), 4),
            normal(steps, len(limits), 4),
            np.array(limits),
        )
        assert_same(ours(*given), jax.jit(masked)(*given))
    assert compiles() == before + 1
    assert_same(jax.jit(early)(*given), jax.jit(masked)(*given))


def test_steps_after_the_end_do_not_run():
    def f(x):
        def step(carry, _):
            return (jnp.log(carry[0]), carry[1] + 1), None

        return pliant.jax.scan(step, (x, 0), length=10**5, until=lambda c: c[1] == 2)[0][0]

    value, slope = pliant.jax.jit(jax.value_and_grad(f))(2.0)  # a third step would give NaN
    np.testing.assert_allclose([value, slope], [np.log(np.log(2)), 1 / (2 * np.log(2))], 1e-6)


def test_a_loop_that_is_written_wrongly_is_refused():
    with pytest.raises(TypeError, match="must return a carry like"):
        pliant.jax.scan(lambda c, _: ((c, c), None), 0, length=2)
    with pytest.raises(ValueError, match="needs a length"):
        pliant.jax.scan(lambda c, _: (c, None), 0)
    with pytest.raises(ValueError):
        pliant.jax.scan(lambda c, _: (c, None), 0, np.ones(3), length=2)


# ---- The cache ----


class Layers(nn.Module):
    @nn.compact
    def __call__(self, x, cache=None):
        first = 0 if cache is None else cache.length
        x = x + jnp.sin(first + jnp.arange(x.shape[1]))[:, None]
        for i in range(2):
            if cache is None:
                x = x + nn.MultiHeadAttention(2)(x, mask=nn.make_causal_mask(x[..., 0]))
            else:
                x = x + nn.MultiHeadAttention(2, attention_fn=cache.attention_fn(i))(x)
        return x


def decoded(params, prompt, tokens, reorder=lambda cache: cache):
    def step(cache, token):
        y = Layers().apply(params, token[:, None], cache)
        return reorder(cache), y[:, 0]

    cache = pliant.jax.DecodeCache(prompt.shape[1] + tokens.shape[1])
    first = Layers().apply(params, prompt, cache)
    _, rest = pliant.jax.scan(step, cache, tokens.swapaxes(0, 1))
    return jnp.concatenate([first, rest.swapaxes(0, 1)], 1)


@pytest.fixture(scope="module")
def params():
    return jax.jit(Layers().init)(jax.random.key(0), normal(1, 1, 8))


def value_and_gradients(f):
    return jax.value_and_grad(lambda *given: jnp.sin(f(*given)).sum(), (0, 1, 2))


def test_decoding_equals_one_causal_pass(params):
    whole = value_and_gradients(
        lambda params, *parts: Layers().apply(params, jnp.concatenate(parts, 1))
    )
    stepped = value_and_gradients(lambda params, *parts: decoded(params, *parts))
    ours, before = pliant.jax.jit(lambda params, a, b: stepped(params, a, b)), compiles()
    for rows, prompt, steps in (2, 3, 4), (1, 1, 1):
        given = params, normal(rows, prompt, 8), normal(rows, steps, 8, seed=1)
        assert_same(ours(*given), jax.jit(whole)(*given), 1e-4)
    assert compiles() == before + 1


def stacked_caches(f, *given):
    """Whether the gradient keeps keys and values for each step."""
    return "[4,2,2,7,4]" in str(jax.make_jaxpr(value_and_gradients(f))(*given))


def test_a_cache_is_kept_once_unless_the_body_rewrites_it(params):
    def swap_rows(cache):
        cache.layers = jax.tree.map(lambda x: x[::-1] if x.ndim else x, cache.layers)
        return cache

    def unrolled(params, prompt, tokens):
        cache = pliant.jax.DecodeCache(7)
        ys = [Layers().apply(params, prompt, cache)]
        for i in range(4):
            ys.append(Layers().apply(params, tokens[:, i : i + 1], cache))
            cache = swap_rows(cache)
        return jnp.concatenate(ys, 1)

    given, swapping = (
        (params, normal(2, 3, 8), normal(2, 4, 8)),
        functools.partial(decoded, reorder=swap_rows),
    )
    assert stacked_caches(swapping, *given) and not stacked_caches(decoded, *given)
    assert_same(*(jax.jit(value_and_gradients(f))(*given) for f in (swapping, unrolled)), 1e-4)


@pytest.mark.parametrize("jit", [pliant.jax.jit, jax.jit, lambda f: f])
def test_an_overflow_is_refused(jit):
    def attend(cache, x):
        return cache, cache.attention_fn("only")(x, x, x)

    f = jit(lambda xs: pliant.jax.scan(attend, pliant.jax.DecodeCache(4), xs)[1])
    assert f(normal(2, 2, 1, 8)).shape == (2, 2, 1, 8)
    with pytest.raises(Exception, match="DecodeCache is too small"):
        jax.block_until_ready(f(normal(3, 2, 1, 8)))


def test_a_cache_that_is_not_carried_is_refused(params):
    cache = pliant.jax.DecodeCache(3)
    with pytest.raises(pliant.TracingError, match="pass it in as an argument"):
        pliant.jax.scan(
            lambda x, _: (Layers().apply(params, x, cache), None), normal(1, 1, 8), length=2
        )


def test_the_example_learns_with_one_compile_of_its_step():
    path = pathlib.Path(__file__).parents[3] / "examples/action_decoder_flax.py"
    assert runpy.run_path(str(path))["train_step"].compiles == 1  # it checks its own reward
