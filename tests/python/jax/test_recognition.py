"""Attention as JAX and Flax spell it becomes the attention kernel, and keeps their values."""

import re

import flax.linen as nn
import jax
import numpy as np

import pliant.jax


def layers(q, k, v, real):
    padding = nn.make_attention_mask(real, real)
    both = nn.combine_masks(padding, nn.make_causal_mask(real))
    keys, lengths = real[:, None, None, :], real.sum(1)
    few = k[:, :, :2], v[:, :, :2]
    return (
        nn.dot_product_attention(q, k, v, mask=both),
        jax.nn.dot_product_attention(q, *few, mask=keys, is_causal=True),
        jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths),
    )


def test_it_needs_no_matmul_and_no_buffer_of_pairs():
    rng, ours = np.random.default_rng(0), pliant.jax.jit(layers)
    for tokens in 5, 9:
        operands = *rng.standard_normal((3, 3, tokens, 4, 8), "f4"), rng.random((3, tokens)) < 0.6
        for found, wanted in zip(ours(*operands), jax.jit(layers)(*operands), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-5)
    text = ours.explain(kernels=True)
    assert "= attention(" in text and "= matmul(" not in text
    scratch = re.findall(r"scratch  .*", text)[-1]
    assert "shape[1]" in scratch and not re.search(r"shape\[1\]\*\w+\.shape\[1\]", scratch)
