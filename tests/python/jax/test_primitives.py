"""Each primitive against JAX, at several sizes from one compile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params, primitives
from jax_checks import assert_same, compiles, normal
from primitive_cases import GROUPS

import pliant
import pliant.jax
from pliant.jax._lowerings import LOWERINGS

pytestmark = pytest.mark.filterwarnings("error::pliant.RecompileWarning")


@pytest.mark.parametrize("name", GROUPS)
def test_a_group(name):
    # A product with a parameter fixes the second axis.
    ours = pliant.jax.jit(lambda x, params: GROUPS[name](x * params))
    before = compiles()
    for rows in 7, 1:
        x = normal(rows, 6)
        assert_same(ours(x, np.ones(6)), jax.jit(GROUPS[name])(x), 2e-5)
    assert compiles() == before + 1


def names_in(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from names_in(inner)


def test_the_groups_use_every_primitive():
    x = normal(7, 6)
    used = {name for f in GROUPS.values() for name in names_in(jax.make_jaxpr(f)(x).jaxpr)}
    modules = primitives, jax.lax
    known = {getattr(m, x).name for m in modules for x in dir(m) if x.endswith("_p")}
    assert sorted(known.intersection(LOWERINGS) - used) == []


def test_64_bits():
    def f(x, key):
        whole = (x * 2**40).astype(jnp.int64)
        drawn = (
            jax.random.normal(key, x.shape),
            jax.random.bits(key, x.shape),
            jax.random.key(2**40 + 1),
        )
        return jnp.tanh(x @ x.T).sum(0) + 1 / 3, whole // 7, whole.astype(jnp.uint64) % 1000, drawn

    with jax.enable_x64():
        x, key = normal(3, 4).astype(np.float64), jax.random.key(1)
        assert_same(pliant.jax.jit(f)(x, key), jax.jit(f)(x, key), 1e-12)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (jnp.linalg.cholesky, "primitive cholesky"),
        (lambda x: jax.debug.print("{}", x), r"test_primitives.py:\d+.*primitive debug_"),
        (lambda x: jnp.fft.fft(x).real, "complex64|fft"),
        (lambda x: jax.random.bits(jax.random.key(0, impl="rbg")), "key<rbg>"),
        (lambda x: x.at[0].apply(jnp.sin), "scatter with a function"),
    ],
)
def test_what_is_unknown_is_named(f, message):
    with pytest.raises(pliant.UnsupportedError, match=message):
        pliant.jax.jit(f)(np.eye(3))


def test_dead_code_need_not_be_known():
    assert pliant.jax.jit(lambda x: [jnp.linalg.cholesky(x), x.sum()][1])(np.eye(3)) == 3


def test_the_other_threefry_is_refused():
    with (
        jax.threefry_partitionable(False),
        pytest.raises(pliant.UnsupportedError, match="partitionable"),
    ):
        pliant.jax.jit(jax.random.split)(jax.random.key(0))
