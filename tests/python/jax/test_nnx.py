"""Models as users of nnx write them: 20 steps at 20 shapes with one compile, beside nnx.jit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax_checks import assert_same, compiles
from tagging import RUNS, SHAPES, TAGS, VOCABULARY, WIDTH, batch_of, masked_loss, optimizer

import pliant.jax

pytestmark = pytest.mark.filterwarnings("error::pliant.RecompileWarning")


class Encoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            2,
            WIDTH,
            attention_fn=pliant.jax.attention,
            dropout_rate=0.1,
            deterministic=False,
            decode=False,
            rngs=rngs,
        )
        self.norm, self.dropout = nnx.RMSNorm(WIDTH, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(WIDTH, TAGS, rngs=rngs)

    def __call__(self, ids, mask):
        angles = jnp.arange(ids.shape[1])[:, None] / 100 ** (jnp.arange(WIDTH // 2) / WIDTH)
        x = self.embed(ids) + jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        x = x + self.attention(self.norm(x), mask=mask[:, None, None])
        return self.head(self.dropout(nnx.silu(x)))


class Listener(nnx.Module):
    """A 2-D convolution over tokens and features, as for a spectrogram, and then an RNN."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.convolution = nnx.Conv(1, 2, (3, 3), strides=(1, 2), rngs=rngs)
        self.norm = nnx.BatchNorm(2, epsilon=0.1, rngs=rngs)
        self.rnn = nnx.RNN(nnx.GRUCell(WIDTH, WIDTH, rngs=rngs), rngs=rngs)
        self.head = nnx.Linear(WIDTH, TAGS, rngs=rngs)

    def __call__(self, ids, mask):
        x = self.norm(nnx.tanh(self.convolution(self.embed(ids)[..., None])))
        return self.head(self.rnn(x.reshape(*ids.shape, -1)))


def nnx_step(model, optimizer, batch):
    loss, gradients = nnx.value_and_grad(
        lambda m: masked_loss(m(batch["ids"], batch["mask"]), batch)
    )(model)
    optimizer.update(model, gradients)
    return loss


@pytest.mark.parametrize("shapes", RUNS)
@pytest.mark.parametrize(("kind", "donated"), [(Encoder, ()), (Listener, (0, 1))])
def test_nnx(kind, donated, shapes):
    models = [kind(nnx.Rngs(0)) for _ in range(2)]
    ours, theirs = ((m, nnx.Optimizer(m, optimizer(), wrt=nnx.Param)) for m in models)
    our_step = functools.partial(pliant.jax.nnx_jit(nnx_step, donate_argnums=donated), *ours)
    their_step, before = functools.partial(nnx.jit(nnx_step), *theirs), compiles()
    for shape in shapes:
        assert_same(our_step(batch_of(*shape)), their_step(batch_of(*shape)), 1e-4)
    assert_same(jax.tree.leaves(nnx.state(ours)), jax.tree.leaves(nnx.state(theirs)), 1e-4)
    for shape in SHAPES:
        our_step(batch_of(*shape))
    assert compiles() == before + 1


def test_nnx_modules_are_trees_for_the_plain_jit():
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    apply, before = pliant.jax.jit(lambda model, x: model(x)), compiles()
    for rows in 3, 1:
        assert_same(apply(model, jnp.ones((rows, 4))), model(jnp.ones((rows, 4))))
    assert compiles() == before + 1


def test_nnx_jit_keeps_what_does_not_change_and_refuses_a_new_attribute():
    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    scale = jax.tree.leaves(model.scale)[0]
    pliant.jax.nnx_jit(lambda model, x: model(x))(model, jnp.ones((3, 4)))
    assert jax.tree.leaves(model.scale)[0] is scale
    np.testing.assert_allclose(model.mean[...], 0.01, 1e-5)
    with pytest.raises(pliant.UnsupportedError, match="attribute"):
        pliant.jax.nnx_jit(lambda model, x: setattr(model, "seen", nnx.Cache(x)))(
            model, jnp.ones(1)
        )
