"""Which axes become symbols, and that no call takes a trace that is not its own."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_checks import assert_same, compiles, normal

import pliant
import pliant.jax

pytestmark = pytest.mark.usefixtures("interpreted")


def follow(f, *calls):
    """Compares each call with JAX. A tuple in a call is an array's shape."""
    ours = pliant.jax.jit(f)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in calls:
            given = [normal(*x, seed=i) if type(x) is tuple else x for i, x in enumerate(call)]
            assert_same(ours(*given), jax.jit(f)(*given))
    assert all(warning.filename == __file__ for warning in caught)
    return ours.compiles, [str(warning.message) for warning in caught]


def one_each(*shapes):
    return [[shape] for shape in shapes]


@pytest.mark.parametrize(
    ("f", "calls"),
    [
        (lambda a, b: a @ b, [[(3, 3), (3, 3)], [(2, 5), (5, 1)], [(1, 1), (1, 4)]]),
        (lambda a, b: a + b[:, None], [[(1, 1), (1,)], [(2, 3), (2,)]]),
        (lambda a, b: a + b, [[(2, 2), (2,)], [(3, 4), (4,)]]),
        (lambda a, mask: a * mask, [[(2, 3, 4), (2, 1, 4)], [(5, 1, 2), (5, 1, 2)]]),
        (lambda ids, labels: ids[:, :-1] - labels, [[(2, 4), (2, 3)], [(3, 2), (3, 1)]]),
        (lambda a, b, c: jnp.concatenate([a, b]) + c, [[(2,), (2,), (4,)], [(1,), (5,), (6,)]]),
        (lambda a, b: a.ravel() + b, [[(2, 3), (6,)], [(4, 1), (4,)]]),
        (lambda x: x.reshape(-1, 2).sum(1), one_each((6,), (2,), (10,))),
        (lambda x: jnp.split(x, 3)[1], one_each((6,), (3,), (9,))),
        (lambda x: x + jnp.arange(8.0)[: len(x.shape) * x.shape[0]], one_each((8,), (1,), (5,))),
        (lambda x: jax.lax.top_k(x, 2)[0], one_each((5,), (2,), (9,))),
        (lambda x: x @ np.ones((4, 2), "f"), one_each((4, 4), (1, 4), (7, 4))),
        (
            lambda x, n: (x.shape[0] == n, x.shape[0] != n),
            [[(4,), np.arange(5)], [(2,), np.arange(3)]],
        ),
        (lambda x: np.arange(5) == x.shape[0], one_each((4,), (2,))),
        (lambda x: 1e12 / x.shape[0] ** 3 + x[0], one_each((2000,), (3,))),
        (lambda x: jnp.arange(x.shape[0]) < x.shape[0] * 0.3, one_each((50,), (10,))),
        (lambda x: x + x[::2].repeat(2), one_each((2,), (8,))),
        (lambda x: jnp.pad(x, (0, -x.shape[0] % 4)).reshape(-1, 4), one_each((1,), (9,))),
        (lambda x: x.reshape(2, -1, x.shape[1]).sum(0), one_each((2, 3), (6, 1))),
        (lambda x: x.mean() * x.size**2, one_each((4, 4), (1, 3))),
        (lambda x: x * (x.shape[0] == 1 or True), one_each((4,), (1,))),
        (lambda a, b: jax.vmap(jnp.dot)(a, b), [[(2, 2), (2, 2)], [(3, 1), (3, 1)]]),
        (
            lambda a, b: jax.lax.scan(lambda c, x: (c + x[0] * x[1], c), 0.0, (a, b)),
            [[(2,), (2,)], [(5,), (5,)]],
        ),
        (lambda a, b: jax.lax.cond(a[0] > 0, lambda: a, lambda: b), [[(2,), (2,)], [(5,), (5,)]]),
        (
            lambda x, i, scale: x[i] * scale,
            [[(3,), 0, 0.5], [(4,), 2, 7.0], [(2,), np.int32(1), jnp.float32(2)]],
        ),
    ],
)
def test_one_compile(f, calls):
    assert follow(f, *calls) == (1, [])


@pytest.mark.parametrize(
    ("f", "variants"),
    [
        (lambda x: x + 1 if x.shape[0] == 1 else x - 1, 2),
        (lambda x: x + (x.shape[0] != 4), 2),
        (lambda x: x + (x.shape == (1, 3)), 2),
        (lambda x: x + (x.shape[0] == x.shape[1]), 2),
        (lambda x: x + (x.shape[0] == 4.0), 2),
        (lambda x: x + (x.shape[0] in (1, 3)), 2),
        (lambda x: x + 1 if x.shape[0] % 2 else x, 2),
        (lambda x: x + 1 if x.shape[0] > 3 else x, 2),
        (lambda x: x[: min(x.shape[0], 2)], 2),
        (lambda x: jax.jit(lambda y: y + (y.shape[0] == 1))(x), 2),
    ],
)
def test_a_branch_on_a_size_has_a_guard(f, variants):
    count, messages = follow(f, *one_each((4, 3), (1, 3), (3, 3), (6, 3), (4, 3), (1, 3)))
    assert count == variants and len(messages) == variants - 1
    assert "compiles again: it had to assume" in messages[0] and "x.shape[0]" in messages[0]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: sum(x[:, i] for i in range(x.shape[1])),
        lambda x: x * np.arange(x.shape[1]),
        lambda x: x / math.sqrt(x.shape[1]),
        lambda x: x + 1e12 / 2 ** (20 * x.shape[1]),
        lambda x: x + int(x.shape[1]),
        lambda x: x + (x.shape[1] in {2, 5}),
        lambda x: x + {2: 1.0}.get(x.shape[1], 5.0),
    ],
)
def test_an_axis_that_jax_needs_as_a_number_is_compiled_in_and_the_user_is_told(f):
    count, (message,) = follow(f, *one_each((2, 2), (5, 2), (1, 3), (4, 3), (3, 2)))
    assert count == 2 and "each value of x.shape[1]" in message and f"{__file__}:" in message


def same_type(*arrays):
    first, second = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
    return first == second


@pytest.mark.parametrize("f", [jnp.array_equal, same_type])
@pytest.mark.parametrize("sizes", [[(3, 3), (3, 4), (2, 2)], [(3, 4), (4, 4), (1, 4)]])
def test_functions_of_jax_that_branch_on_shapes(f, sizes):
    follow(f, *([np.ones(n), np.ones(m)] for n, m in sizes))


def test_a_size_in_the_structure_of_a_result_is_a_number():
    assert follow(lambda x: pliant.jax.DecodeCache(x.shape[0]), *one_each((2,), (3,)))[0] == 2


def test_two_axes_are_compiled_in_and_the_third_is_not():
    def f(x):
        return x / math.sqrt(x.shape[0] * x.shape[2])

    assert follow(f, *one_each((2, 2, 2), (2, 5, 2), (3, 5, 2), (3, 1, 2)))[0] == 2


def test_a_broadcast_that_a_later_call_needs_compiles_again():
    count, (message,) = follow(
        lambda a, b: a + b, [(2, 3), (2, 3)], [(2, 3), (1, 3)], [(5, 4), (1, 4)]
    )
    assert count == 2 and "b.shape[0]" in message


def test_an_empty_axis_has_its_own_program():
    assert follow(lambda x: (x.sum(0), x * 2), *one_each((2, 3), (0, 3), (0, 5), (4, 1)))[0] == 2
    assert follow(lambda x: x.sum(0), *one_each((0, 3), (2, 3), (4, 1)))[0] == 2


def test_updates_of_an_axis_that_may_be_empty_are_dropped():
    assert follow(lambda x: x[1:].at[jnp.array([0, 1])].add(1), *one_each((3,), (1,), (2,)))[0] == 2


def test_parameters_are_fixed_until_they_vary():
    def f(params, x):
        return x @ params["w"]

    ours = pliant.jax.jit(f)
    ours({"w": normal(3, 2)}, normal(4, 3))
    assert "x: [x.shape[0], 3]" in ours.explain() and "params" not in ours.explain()
    assert follow(f, *([{"w": normal(3, width)}, (width, 3)] for width in (2, 4, 5, 1)))[0] == 2


def test_weights_with_no_name_are_fixed_and_a_batch_is_not():
    def f(layers, batch):
        return sum(
            (x @ w).sum() + b.sum() for (w, b), x in zip(layers * 2, batch.values(), strict=True)
        )

    ours = pliant.jax.jit(f)
    ours([(normal(3, 2), normal(2))] * 3, {str(i): normal(4, 3) for i in range(6)})
    assert "layers" not in ours.explain() and ours.explain().count("shape[0], 3]") == 6


def test_the_states_of_many_layers_cost_few_traces_and_may_still_differ():
    runs = []

    def f(cache, x):
        runs.append(x)
        return sum((layer["keys"] * x).sum(-1).max() for layer in cache.values())

    ours, x = pliant.jax.jit(f), normal(3)
    ours({f"layer_{i}": {"keys": normal(2, 3, seed=i)} for i in range(20)}, x)
    assert len(runs) == 2
    uneven = {f"layer_{i}": {"keys": normal(2 + i, 3)} for i in range(20)}
    with pytest.warns(pliant.RecompileWarning):
        assert_same(ours(uneven, x), jax.jit(f)(uneven, x))


def test_an_error_is_the_one_that_jax_gives():
    def f(a, b):
        return jnp.tanh(a) @ b

    with pytest.raises(TypeError, match=r"got \(3,\) and \(4,\)"):
        pliant.jax.jit(f)(normal(2, 3), normal(4, 2))
    with pytest.raises(jax.errors.TracerBoolConversionError):
        pliant.jax.jit(lambda x: 1 if x.sum() else 0)(normal(2))
    ours, before = pliant.jax.jit(f), compiles()
    ours(normal(2, 3), normal(3, 2))
    with pytest.raises(TypeError, match=r"got \(3,\) and \(4,\)"):
        ours(normal(2, 3), normal(4, 2))
    assert compiles() == before + 1


def test_other_symbolic_dimensions_are_as_they_were():
    n, m = jax.export.symbolic_shape("n, m")
    assert n != m and n != 1 and n + 1 == 1 + n and n and {n: 2}[n] == 2 and n >= 1
    with pytest.raises(jax.errors.InconclusiveDimensionOperation):
        assert n > m
