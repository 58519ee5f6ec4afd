"""Attention on Pliant's kernels, forward and backward, with no buffer of queries by keys."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._binding.graph import Value
from .._errors import UnsupportedError
from ._lowerings import Builder, key_from_words, lowering
from ._primitives import define


class _Form(NamedTuple):
    """The operands are q, k, v, and then those that `extras` names: a bias and a mask as
    [..., heads or 1, queries or 1, keys], each row's count of keys, and its dropout key."""

    extras: tuple[str, ...]
    is_causal: bool
    rate: float


# ---- In JAX ----


def _scramble(x: Any) -> Any:
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def _dropout_fractions(words: Any, heads: Any, positions: Any, keys: Any) -> Any:
    """The numbers that the kernel draws: see random_bits in src/base/scalar.h."""
    with jax.enable_x64():
        golden = np.uint64(0x9E3779B97F4A7C15)
        words, heads, positions, keys = (
            x.astype(np.uint64) for x in (words, heads, positions, keys)
        )
        seed = _scramble((words[..., 0] << 32 | words[..., 1]) + golden)[..., None, None, None]
        counters = (heads << 48) + (positions << 24) + keys
        bits = _scramble(_scramble(seed + golden * counters) ^ seed)
        return (bits & 0xFFFFFF).astype(np.float32) * np.float32(2**-24)


def _forward_in_jax(q: Any, k: Any, v: Any, *extras: Any, form: _Form) -> list[Any]:
    given, dtype = (
        dict(zip(form.extras, extras, strict=True)),
        jnp.promote_types(q.dtype, "float32"),
    )
    (queries, heads, width), keys = q.shape[-3:], jnp.arange(k.shape[-3])
    k, v = (jnp.repeat(x.astype(dtype), heads // x.shape[-2], axis=-2) for x in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q.astype(dtype), k) / math.sqrt(width)
    lengths = given["lengths"][..., None, None, None] if "lengths" in given else k.shape[-3]
    positions = jnp.arange(queries)[:, None] - queries + lengths
    visible = (keys <= positions if form.is_causal else keys < lengths) & given.get("mask", True)
    weights = jax.nn.softmax(scores + given.get("bias", 0), where=visible)
    if form.rate:
        drawn = _dropout_fractions(given["key"], jnp.arange(heads)[:, None, None], positions, keys)
        boost = 1 / (1 - form.rate) if form.rate < 1 else 0
        weights = jnp.where(drawn >= form.rate, weights * boost, 0)
    return [jnp.einsum("...hqk,...khd->...qhd", weights, v).astype(q.dtype)]


def _differentiable(form: _Form) -> int:
    return 3 + ("bias" in form.extras)


def _backward_in_jax(cotangent: Any, *operands: Any, form: _Form) -> list[Any]:
    count = _differentiable(form)

    def forward(*reals: Any) -> Any:
        return _forward_in_jax(*reals, *operands[count:], form=form)[0]

    return list(jax.vjp(forward, *operands[:count])[1](cotangent))


def _like(x: Any, shape: Any) -> Any:
    return jax.core.ShapedArray(shape, x.dtype)


_forward = define(
    "pliant_attention",
    _forward_in_jax,
    lambda q, k, v, *extras, form: [_like(q, (*q.shape[:-1], v.shape[-1]))],
)
_backward = define(
    "pliant_attention_backward",
    _backward_in_jax,
    lambda _, *operands, form: [_like(x, x.shape) for x in operands[: _differentiable(form)]],
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(form: _Form, *operands: Any) -> Any:
    return _forward(*operands, form=form)[0]


def _gradients(form: _Form, operands: Any, cotangent: Any) -> tuple[Any, ...]:
    found = _backward(cotangent, *operands, form=form)
    return *found, *[None] * (len(operands) - len(found))


_attend.defvjp(lambda form, *operands: (_attend(form, *operands), operands), _gradients)


# ---- In Pliant ----


def _build(b: Builder, operands: Sequence[Value], form: _Form) -> tuple[Value, list[Value]]:
    """The result, and the operands that have gradients. JAX adds up the paths between operands
    itself, so each is cut off from the others. Equal nodes are one, so the backward pass finds the
    forward pass here, and does not run it again."""
    reals: list[Value] = []
    for x in operands[: _differentiable(form)]:
        cut = b.ops.stop_gradient(x)
        while cut in reals:
            cut = b.ops.stop_gradient(cut)
        reals.append(cut)
    q, k, v, *extras = *reals, *operands[len(reals) :]
    given = dict(zip(form.extras, extras, strict=True))
    options: dict[str, Any] = {"causal": form.is_causal}
    options |= {name: given[name] for name in ("bias", "mask") if name in given}
    if "lengths" in given:
        options["key_lengths"] = b.ops.reshape(given["lengths"], [-1])
    if form.rate:
        keys = b.ops.reshape(b.ops.cast(key_from_words(given["key"]), "i64"), [-1])
        options |= {"dropout": form.rate, "dropout_key": keys}
    return b.ops.attention(q, k, v, options), reals


@lowering("pliant_attention")
def _forward_in_pliant(b: Builder, *operands: Value, form: _Form) -> Value:
    return _build(b, operands, form)[0]


@lowering("pliant_attention_backward")
def _backward_in_pliant(b: Builder, cotangent: Value, *operands: Value, form: _Form) -> list[Value]:
    result, reals = _build(b, operands, form)
    return b.graph.vjp([result], [cotangent], reals)


# ---- For users ----


def _for_each_row(x: Any, q: Any) -> Any:
    x = jnp.asarray(x)
    x = x.reshape((1,) * (q.ndim - x.ndim) + x.shape)
    return jnp.broadcast_to(x, (*q.shape[:-3], *x.shape[-3:]))


def _heads_as_rows(x: Any, heads: Any, axis: int) -> Any:
    """Makes the heads a last batch axis, and leaves one head in their place."""
    if axis == -2 and x.shape[-2] != heads:
        x = jnp.repeat(x, heads // x.shape[-2], axis=-2)
    shape = list(x.shape)
    shape[axis] = heads
    return jnp.expand_dims(jnp.moveaxis(jnp.broadcast_to(x, shape), axis, -3), axis)


def attend(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    lengths: Any = None,
    is_causal: bool = False,
    dropout: tuple[float, Any, bool] | None = None,
) -> Any:
    """A query that sees no key gives zeros. `dropout` has the rate, a key, and whether all rows
    and heads drop the same weights."""
    if not query.ndim == key.ndim == value.ndim >= 3 or query.shape[-2] % key.shape[-2]:
        raise ValueError(
            "expected a query, a key and a value as [..., tokens, heads, features], but got "
            f"{query.shape}, {key.shape} and {value.shape}"
        )
    # These make JAX check the shapes, which tells pliant.jax.jit what axes must be equal.
    scores = (*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])
    jnp.broadcast_shapes(scores, *(jnp.shape(x) for x in (bias, mask) if x is not None))
    jnp.broadcast_shapes((*query.shape[:-3], 1, 1), key.shape[:-1], value.shape[:-1])
    jnp.broadcast_shapes(query.shape[-1:], key.shape[-1:])
    rows = query.shape[:-3]
    key, value = (jnp.broadcast_to(x, (*rows, *x.shape[-3:])) for x in (key, value))
    extras = {}
    if bias is not None:
        extras["bias"] = _for_each_row(bias, query).astype(
            jnp.promote_types(query.dtype, "float32")
        )
    if mask is not None:
        extras["mask"] = _for_each_row(mask, query).astype(bool)
    rate, seed, is_shared = dropout or (0.0, None, False)
    if is_shared:  # the kernel's numbers depend on the row's key, and on the head
        heads, rows = query.shape[-2], (*rows, query.shape[-2])
        query, key, value = (_heads_as_rows(x, heads, -2) for x in (query, key, value))
        extras = {name: _heads_as_rows(x, heads, -3) for name, x in extras.items()}
    if lengths is not None:
        extras["lengths"] = jnp.broadcast_to(lengths, rows)
    if rate:
        words = jax.random.bits(seed, (2,) if is_shared else (*rows, 2), np.uint32)
        extras["key"] = jnp.broadcast_to(words, (*rows, 2))
    result = _attend(_Form(tuple(extras), is_causal, rate), query, key, value, *extras.values())
    return jnp.moveaxis(result[..., 0, :], -3, -2) if is_shared else result


def dropout_of(rate: float, rng: Any, is_shared: bool, deterministic: bool) -> Any:
    if deterministic or not rate:
        return None
    if rng is None:
        raise ValueError("attention with dropout needs dropout_rng")
    return float(rate), rng, is_shared


def check_unused(**options: Any) -> None:
    """Flax hands a function only the options that it names, so these are named to be refused."""
    for name, value in options.items():
        if value is not None:
            raise UnsupportedError(
                f"Pliant's attention never holds its weights, so it does not take {name}"
            )


def attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    is_causal: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Any:
    """As Flax's dot_product_attention, for the `attention_fn` of linen and nnx. Scores and their
    softmax are in f32. Dropout draws other numbers than Flax's, but the same under jax.jit."""
    check_unused(
        module=module,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    dtype = dtype or jnp.result_type(query, key, value, float)
    query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    if is_causal and (mask is not None or query.shape[-3] != key.shape[-3]):
        # Flax lines up the first query with the first key, and the kernel the last ones.
        lower = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)
        mask, is_causal = lower if mask is None else jnp.logical_and(mask, lower), False
    dropout = dropout_of(dropout_rate, dropout_rng, broadcast_dropout, deterministic)
    result = attend(query, key, value, bias, mask, is_causal=is_causal, dropout=dropout)
    if mask is None:
        return result
    # In Flax a query that sees no key weighs all keys alike.
    sees = jnp.moveaxis(_for_each_row(mask, query).astype(bool).any(-1, keepdims=True), -3, -2)
    mean = jnp.repeat(value.mean(-3, keepdims=True), query.shape[-2] // value.shape[-2], axis=-2)
    return jnp.where(sees, result, mean)
