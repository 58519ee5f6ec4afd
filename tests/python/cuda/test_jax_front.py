"""With PLIANT_DEVICE=cuda, pliant.jax runs its programs on the GPU, and gives arrays on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np

import pliant.jax


def loss(w, x):
    def step(state, row):
        state = jnp.tanh(row @ w + state)
        return state, jnp.sort(state)

    return jax.lax.scan(step, jnp.zeros(3), x)[1][:, 1:].sum()


def test_a_gradient_through_a_scan_follows_jax(cached_devices):
    jitted, rng = pliant.jax.jit(jax.value_and_grad(loss)), np.random.default_rng(0)
    w = jnp.asarray(rng.standard_normal((4, 3), np.float32))
    for rows in 5, 2, 9:
        x = jnp.asarray(rng.standard_normal((rows, 4), np.float32))
        with jax.default_device(jax.devices("cpu")[0]):
            expected = jax.value_and_grad(loss)(np.asarray(w), np.asarray(x))
        for found, wanted in zip(jitted(w, x), expected, strict=True):
            assert found.device.platform == "cpu"
            np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert jitted.compiles == 1
    assert cached_devices() == {"cuda"}
