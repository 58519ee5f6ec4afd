"""pliant.jax.jit takes and gives what jax.jit does."""

import concurrent.futures
import functools
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax_checks import assert_same, normal

import pliant
import pliant.jax
from pliant.jax import _private


def test_trees_numbers_and_weak_types():
    def f(tree, *rest, scale=2):
        return {"sum": [tree["a"] + rest[0], None], "scaled": (tree["b"][0] * scale, rest[1] + 1)}

    given = {"b": [jnp.ones(3, jnp.bfloat16)], "a": np.arange(4.0)[::-2], "c": None}, True, 3
    assert_same(pliant.jax.jit(f)(*given, scale=0.5), jax.jit(f)(*given, scale=0.5))
    with pytest.raises(TypeError):
        pliant.jax.jit(f)(*given[:2], "text")


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnames": "mode"}])
def test_static_arguments_by_position_and_by_name(options):
    @pliant.jax.jit(**options)
    def f(x, mode):
        return x + {"up": 1, "down": -1}.get(mode, 10 * (mode is True))

    assert [f(1, "up"), f(1, mode="down"), f(2, "up"), f(1, True), f(1, 1)] == [2, 0, 3, 11, 1]
    with pytest.raises(ValueError, match="the static argument mode: unhashable"):
        f(1, [])


def test_options_that_cannot_be_honoured_are_refused():
    pliant.jax.jit(abs, inline=True, in_shardings=None, backend="cpu")
    with pytest.raises(pliant.UnsupportedError, match="out_shardings"):
        pliant.jax.jit(abs, out_shardings=jnp.ones(1).sharding)
    with pytest.raises(TypeError, match="static_argnum"):
        pliant.jax.jit(abs, static_argnum=0)
    with pytest.raises(ValueError, match="donate_argnums has 1"):
        pliant.jax.jit(lambda x: x, donate_argnums=1)
    with pytest.raises(ValueError, match="both static and donated"):
        pliant.jax.jit(lambda x: x, donate_argnums=0, static_argnames="x")


def test_constants_are_those_of_the_trace():
    table, key = np.arange(3.0), jax.random.key(4)
    f = pliant.jax.jit(lambda i: jnp.asarray(table)[i] + jax.random.uniform(key))
    first = f(1)
    table[1] = 100
    assert f(1) == first == 1 + jax.random.uniform(key)


def test_settings_of_jax_are_followed():
    f = pliant.jax.jit(lambda x: x + jnp.ones(2))
    with jax.enable_x64():
        assert f(np.ones(2, "f")).dtype == np.float64
    assert f(np.ones(2, "f")).dtype == np.float32


def test_it_nests_and_says_when_jax_is_outermost():
    inner = pliant.jax.jit(lambda x, power: (x**power).sum(), static_argnums=1)
    outer, x = pliant.jax.jit(jax.grad(lambda x: inner(x, 2))), normal(3)
    assert_same(outer(x), jnp.asarray(2 * x))
    assert (inner.compiles, outer.compiles) == (0, 1)
    with pytest.warns(pliant.RecompileWarning, match="runs on XLA"):
        assert_same(jax.grad(inner)(x, 2), jnp.asarray(2 * x))


def test_a_method_and_threads():
    class Scaler:
        @pliant.jax.jit(static_argnums=0)
        def scale(self, x):
            return x * 3

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(Scaler().scale, map(np.ones, range(1, 30))))
    assert [x.sum() for x in results] == [
        3 * n for n in range(1, 30)
    ] and Scaler.scale.compiles == 1


def test_a_release_of_jax_that_was_not_tested_is_refused():
    _private.check_version("0.12.2.dev1")
    for version in "0.9.2", "0.13.0":
        with pytest.raises(ImportError, match=f"this is {version}"):
            _private.check_version(version)


# ---- Donation ----


@pytest.fixture(scope="module")
def update():
    return pliant.jax.jit(
        lambda s, x: ({"a": s["b"] + x, "b": s["a"] * 2}, x.sum()), donate_argnums=0
    )


def state():
    return {"a": jnp.full(500, 1.0, "f"), "b": jnp.full(500, 2.0, "f")}


def addresses(tree):
    return {x.unsafe_buffer_pointer() for x in jax.tree.leaves(tree)}


def test_donated_state_is_deleted_and_exists_once(update):
    first, x = state(), jnp.ones(500)
    second, _ = update(first, x)
    places = addresses(second)
    third, total = update(second, x)
    assert all(old.is_deleted() for old in jax.tree.leaves([first, second])) and not x.is_deleted()
    assert addresses(third) == places == addresses(update(third, x)[0]) and total == 500


def test_memory_that_something_else_reads_is_not_written(update):
    spare = np.ones(1000, "f")
    own = spare[-spare.ctypes.data % 64 // 4 :][:500]  # which JAX uses with no copy
    second, _ = update({"a": jax.device_put(own), "b": own}, own)
    view, shared = np.asarray(second["a"]), np.from_dlpack(second["b"])
    third, _ = update(second, own)
    assert [set(x.tolist()) for x in (own, view, shared)] == [{1}, {2}, {2}]
    assert [set(third[name].tolist()) for name in "ab"] == [{3}, {4}]


def test_an_array_may_be_donated_twice_and_read_too(update):
    x = update(state(), jnp.ones(500))[0]["a"]
    after, total = update({"a": x, "b": x}, x)
    assert (after["a"][0], after["b"][0], total) == (6, 6, 1500)


def test_a_result_outlives_its_function_and_a_deleted_array_is_refused(update):
    result = pliant.jax.jit(lambda x: x + 1, donate_argnums=0)(jnp.ones(10**5))
    gc.collect()
    assert result.sum() == 2 * 10**5
    old = state()
    new, _ = update(old, jnp.ones(500))
    with pytest.raises(Exception, match="deleted"):
        update({"a": new["a"], "b": old["b"]}, jnp.ones(500))
    assert new["a"][0] == 3


def test_a_refused_call_leaves_donated_state_as_it_was():
    @pliant.jax.jit(donate_argnums=0)
    def step(state, tokens):
        attended = pliant.jax.DecodeCache(4).attention_fn(0)(tokens, tokens, tokens)
        return state[0] + attended.sum(), jax.random.split(state[1])[0]

    given = jnp.ones(300, jnp.bfloat16), jax.random.key(0)
    for _ in range(2):  # with JAX's own memory, and then with a result
        before = jax.tree.map(lambda x: x.copy(), given)
        with pytest.raises(pliant.ArgumentError, match="DecodeCache is too small"):
            step(given, normal(5, 1, 2))
        assert_same(given, before, 0)
        given = step(given, normal(4, 1, 2))


def test_remat_keeps_less():
    def scratch(wrap):
        def loss(params, x):
            def block(x):
                return functools.reduce(lambda x, _: jnp.tanh(x @ params), range(4), x)

            return functools.reduce(lambda x, _: wrap(block)(x), range(4), x).sum()

        f = pliant.jax.jit(jax.grad(loss))
        f(np.eye(16), np.ones((3, 16)))
        return int(re.search(r"scratch .*?(\d+)\*x.shape", f.explain(kernels=True))[1])

    assert scratch(jax.checkpoint) < 0.65 * scratch(lambda f: f)
