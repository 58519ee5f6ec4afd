"""grad, value_and_grad and vjp, and the layers, against formulas in NumPy."""

import numpy as np
import pytest

import pliant
from pliant import nn

pytestmark = pytest.mark.usefixtures("interpreted")

rng = np.random.default_rng(0)


def slopes(function, x):
    """The gradient by central differences."""
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + h) - function(x - h)) / 2e-6 for h in steps], x.shape)


def writes(x):
    y = x.copy()
    y[1:] *= x[:-1]
    y[[0, 0], 1] = x[0, 2] * 3
    return (y**2).sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.tanh(x @ x.T).mean(),
        lambda x: (np.log1p(abs(x)) + np.expm1(x) + np.logaddexp(x, 1)).sum(),
        lambda x: x.var(0).max() + np.einsum("ab,cb,cd->", x, x, x),
        lambda x: (x[::-1, [0, 2, 0]] * np.concatenate([x[:, :1], x[:, 1:] * 2], 1)).sum(),
        writes,
    ],
)
def test_gradients_at_every_length_with_one_compile(function):
    gradient = pliant.grad(function)
    for n in 2, 5:
        x = rng.standard_normal((n, 3))
        np.testing.assert_allclose(gradient(x), slopes(function, x), rtol=1e-5, atol=1e-7)
    assert gradient.stats.compiles == 1


def test_trees_numbers_and_auxiliary_results():
    def loss(model, x, scale):
        y = model["layer"](x) * model["times"]
        return y.sum() * scale, {"rows": len(x)}

    model = {"layer": nn.Linear(np.float32([[1, 2]]), np.float32([3])), "times": 2}
    both = pliant.value_and_grad(loss, (0, 2), has_aux=True)
    (value, aux), (by_model, by_scale) = both(model, np.float32([[1, 1], [0, 2]]), scale=0.5)
    assert (value, aux, by_scale, by_model["times"]) == (13, {"rows": 2}, 26.0, None)
    assert (by_model["layer"].weight.tolist(), by_model["layer"].bias.tolist()) == ([[1, 3]], [2])
    assert pliant.grad(pliant.grad(lambda t: t**3))(2.0) == 12


def test_a_value_that_is_also_used_otherwise_is_told_apart():
    @pliant.jit
    def f(x):
        closed_over = pliant.grad(lambda y: (y * x * x).sum())(x)
        first, second = pliant.grad(lambda a, b: (a * b * b).sum(), (0, 1))(x, x)
        nested = pliant.grad(lambda a: (a * pliant.grad(lambda b: (a + b).sum())(a)).sum())(x)
        return closed_over, first, second, nested

    assert [y.item() for y in f(np.float32([3]))] == [9, 9, 18, 1]


def test_a_training_step_in_place():
    @pliant.jit(strict=True)
    def step(w, x, rate):
        block = pliant.recompute(lambda w: w * x * pliant.stop_gradient(w))
        loss, gradient = pliant.value_and_grad(lambda w: block(w).sum())(w)
        w -= rate * gradient
        return loss

    w = np.float32([1])
    assert [step(w, np.float32([1]), rate) for rate in (0.5, 0.5, 0.0)] == [1, 0.25, 0.0625]


def test_vjp_and_its_refusals():
    @pliant.jit
    def f(x, seed):
        _, pull_back = pliant.vjp(lambda x: {"a": x * x, "n": len(x)}, x)
        return pull_back({"n": None, "a": seed})

    assert f(np.float32([1, 2]), np.float32([10, 100]))[0].tolist() == [20, 400]
    with pytest.raises(TypeError, match="scalar result"):
        pliant.grad(lambda x: x * 2)(np.ones(2))
    with pytest.raises(TypeError, match="argument 0 has no float"):
        pliant.grad(lambda x: x.sum() * 1.0)(np.arange(2))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_layers():
    x, w, b = (rng.standard_normal(shape, "f4") for shape in [(2, 3, 4), (5, 4), 5])
    targets = np.array([[0, 4, -1], [2, 2, 1]])
    picked = -np.log(np.take_along_axis(softmax(x @ w.T + b), targets[..., None], -1))[..., 0]
    turned = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.outer([0, 1], [1, 0.01]))[:, None]
    cases = [
        (lambda: nn.Linear(w, b)(x), x @ w.T + b),
        (lambda: nn.Embedding(w)(targets[1]), w[targets[1]]),
        (
            lambda: nn.LayerNorm.create(4, epsilon=0)(x),
            (x - x.mean(-1)[..., None]) / x.std(-1)[..., None],
        ),
        (lambda: nn.RMSNorm(w[0], 0)(x), x / np.sqrt((x * x).mean(-1, keepdims=True)) * w[0]),
        (lambda: nn.relu(x) + nn.silu(x), np.maximum(x, 0) + x / (1 + np.exp(-x))),
        (lambda: [nn.gelu(1.0), nn.gelu(1.0, approximate=True)], [0.841345, 0.841192]),
        (lambda: nn.softmax(x) + nn.log_softmax(x), softmax(x) + np.log(softmax(x))),
        (lambda: pliant.logsumexp(x, -1), np.log(np.exp(x).sum(-1))),
        (lambda: nn.one_hot(targets[1], 3), np.eye(3)[targets[1]]),
        (lambda: nn.cross_entropy(nn.linear(x, w, b), targets), picked * (targets >= 0)),
        (lambda: nn.linear_cross_entropy(x, w, targets, bias=b), picked[targets >= 0].sum()),
        (lambda: nn.rope(x, pliant.arange(2)), np.concatenate([turned.real, turned.imag], -1)),
    ]
    for function, expected in cases:
        np.testing.assert_allclose(pliant.jit(function)(), expected, rtol=1e-5, atol=1e-5)


def test_attention_with_a_mask_that_broadcasts():
    attend = pliant.jit(lambda q, v, mask: nn.attention(q, v * 0, v, causal=True, mask=mask))
    v = np.arange(6, dtype="f4").reshape(2, 3, 1, 1)
    mask = np.array([[True, True, True], [False, True, True]])[:, None, None]
    assert attend(np.zeros((2, 3, 2, 1), "f4"), v, mask)[..., 1, 0].tolist() == [
        [0, 0.5, 1],
        [0, 4, 4.5],
    ]


def test_random_numbers_follow_their_keys():
    @pliant.jit(strict=True)
    def draw(key, n):
        logits = pliant.broadcast_to(np.log(np.float32([0.25, 0.75])), (n, 2))
        kept = nn.dropout(pliant.ones(n), 0.25, pliant.random.fold_in(key, 1)) > 0
        return pliant.random.uniform(key, n), pliant.random.categorical(key, logits), kept

    long, short, other = draw(1, 4000), draw(1, 5), draw(2, 5)
    np.testing.assert_allclose([x.mean() for x in long], [0.5, 0.75, 0.75], atol=0.03)
    assert long[0][:5].tolist() == short[0].tolist() != other[0].tolist()


def test_categorical_takes_min_p_and_typical_p():
    logits = np.tile(np.log(np.float32([0.1, 0.4, 0.3, 0.2])), (200, 1))

    @pliant.jit
    def draw(x):
        sample = pliant.random.categorical
        return sample(1, x, min_p=0.6), sample(1, x, typical_p=0.45)

    assert [set(classes.tolist()) for classes in draw(logits)] == [{1, 2}, {2, 3}]
