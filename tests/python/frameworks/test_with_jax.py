"""A jitted function as one part of a JAX program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pliant


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32, jnp.int32])
def test_arrays_go_in_and_come_out_and_are_never_written(dtype):
    x = jnp.arange(3, dtype=dtype)
    for _ in range(2):
        y = pliant.jit(lambda x: x * 2)(x)
        assert isinstance(y, jax.Array) and y.dtype == dtype and y.tolist() == [0, 2, 4]
    write = pliant.jit(lambda x: x.fill(7))
    for function in write, jax.jit(write):
        with pytest.raises(ValueError, match="x: is updated in place"):
            function(x)
    assert x.tolist() == [0, 1, 2]


def test_inside_jit_grad_and_vmap():
    def block(xp, params, x, ids, scale):
        y = xp.tanh(x @ params["w"])[ids] * scale
        return {"y": y[1:], "rows": x.shape[0], "best": y.argmax(-1)}

    def loss(block, params, x, ids, scale):
        out = block(params, jnp.sin(x), ids, scale)
        return (out["y"] ** 2).sum() / len(range(out["rows"])) + out["best"].sum()

    ours = pliant.jit(lambda *args: block(pliant, *args), strict=True)
    before = pliant.stats()["compiles"]
    for n in 1, 4:
        rng = np.random.default_rng(n)
        params, x = {"w": rng.standard_normal((3, 2), "f4")}, rng.standard_normal((n, 3), "f4")
        got, expected = (
            jax.jit(jax.value_and_grad(lambda *args, f=f: loss(f, *args), (0, 1, 3)))(
                params, x, np.array([0, -1, 0]), 0.5
            )
            for f in (ours, lambda *args: block(jnp, *args))
        )
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), got, expected)
    assert pliant.stats()["compiles"] == before + 2

    scaled = pliant.jit(lambda x, k: (x * x).sum() * k)
    x = jnp.array([[1.0, 2.0], [3.0, 4.0]])
    assert jax.vmap(jax.grad(lambda row: scaled(row, 3)))(x).tolist() == (6 * x).tolist()
