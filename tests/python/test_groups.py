"""A mixture of experts written with group_by and grouped_matmul."""

import numpy as np
import pytest

import pliant

EXPERTS, CHOSEN, OUT, WIDTH = 5, 2, 21, 40
rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape).astype("f4")


def mixture(x, weights, scores):
    chosen = pliant.argsort(-scores, axis=1)[:, :CHOSEN]
    order, offsets, inverse = pliant.group_by(chosen, EXPERTS)
    y = pliant.grouped_matmul(x[order // CHOSEN], weights, offsets)
    return (y[inverse] * pliant.take_along_axis(scores, chosen, 1)[..., None]).sum(1)


def gates_of(scores):
    return np.where(scores >= np.sort(scores, axis=1)[:, -CHOSEN, None], scores, 0)


def expected(x, weights, scores):
    return np.einsum("te,eoi,ti->to", gates_of(scores), weights.reshape(EXPERTS, OUT, WIDTH), x)


def test_one_compile_serves_every_count_of_tokens():
    weights, function = noise(EXPERTS * OUT, WIDTH), pliant.jit(mixture)
    for tokens in (7, 1, 0, 50):
        arguments = noise(tokens, WIDTH), weights, noise(tokens, EXPERTS)
        np.testing.assert_allclose(function(*arguments), expected(*arguments), atol=1e-4)
    assert function.stats.compiles == 1


def test_each_expert_gets_the_gradient_of_its_own_tokens():
    x, weights, scores = noise(9, WIDTH), noise(EXPERTS * OUT, WIDTH), noise(9, EXPERTS)
    found = pliant.jit(pliant.grad(lambda w, x, s: mixture(x, w, s).sum()))(weights, x, scores)
    np.testing.assert_allclose(found, np.repeat(gates_of(scores).T @ x, OUT, axis=0), atol=1e-4)


def test_constant_experts_are_quantised():
    rounded = pliant.jit(mixture, constant="weights", weights="int4", compute="f32")
    x, weights, scores = noise(9, WIDTH), noise(EXPERTS * OUT, WIDTH), noise(9, EXPERTS)
    store = pliant.Store()
    store.quantize("w", weights, "int4", output_axis=0)
    found = rounded(x, weights, scores)
    np.testing.assert_allclose(found, expected(x, np.asarray(store["w"]), scores), atol=1e-4)


def test_an_index_beyond_the_groups_is_refused():
    function = pliant.jit(lambda indices: pliant.group_by(indices, 3))
    order, offsets, inverse = function(np.array([[2, 0], [2, 1]], "i4"))
    assert (order.tolist(), offsets.tolist()) == ([1, 3, 0, 2], [0, 1, 2, 4])
    assert inverse.tolist() == [[2, 0], [3, 1]]
    with pytest.raises(pliant.ArgumentError, match="index 3"):
        function(np.array([[2, 3]], "i4"))
