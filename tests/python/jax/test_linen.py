"""Linen models as users write them: 20 steps at 20 shapes with one compile, beside jax.jit."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.training import train_state
from jax_checks import assert_same, compiles
from tagging import LONGEST, RUNS, SHAPES, TAGS, VOCABULARY, WIDTH, batch_of, masked_loss, optimizer

import pliant.jax

pytestmark = pytest.mark.filterwarnings("error::pliant.RecompileWarning")


class Block(nn.Module):
    attention_fn: Any

    @nn.compact
    def __call__(self, x, mask):
        attention = nn.MultiHeadDotProductAttention(
            2, dropout_rate=0.1, deterministic=False, attention_fn=self.attention_fn
        )
        x = x + attention(nn.LayerNorm()(x), mask=mask)
        h = nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return x + nn.Dropout(0.1, deterministic=False)(h)


class Transformer(nn.Module):
    attention_fn: Any = nn.dot_product_attention

    @nn.compact
    def __call__(self, ids, mask):
        positions = self.param("positions", nn.initializers.normal(0.1), (LONGEST, WIDTH))
        x = nn.Embed(VOCABULARY, WIDTH)(ids) + positions[: ids.shape[1]]
        mask = nn.combine_masks(nn.make_attention_mask(mask, mask), nn.make_causal_mask(ids))
        x = nn.remat(Block)(self.attention_fn)(Block(self.attention_fn)(x, mask), mask)
        return nn.Dense(TAGS)(nn.LayerNorm()(x))


class ConvolutionalTagger(nn.Module):
    @nn.compact
    def __call__(self, ids, mask):
        x = nn.Embed(VOCABULARY, WIDTH)(ids) * mask[..., None]
        x = nn.BatchNorm(use_running_average=False, epsilon=0.1)(nn.relu(nn.Conv(WIDTH, (3,))(x)))
        x = x + nn.Conv(WIDTH, (3,), kernel_dilation=2, feature_group_count=4, padding="CAUSAL")(x)
        x = nn.max_pool(x, (2,), padding="SAME") + nn.avg_pool(x, (3,), padding="SAME")
        coarse = nn.Conv(WIDTH, (4,), strides=2)(x).mean(1, keepdims=True)
        return nn.Dense(TAGS)(nn.Dropout(0.2, deterministic=False)(x + coarse))


class RecurrentTagger(nn.Module):
    @nn.compact
    def __call__(self, ids, mask):
        both = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(WIDTH)), nn.RNN(nn.GRUCell(WIDTH)))
        return nn.Dense(TAGS)(both(nn.Embed(VOCABULARY, WIDTH)(ids), seq_lengths=mask.sum(1)))


class State(train_state.TrainState):
    statistics: Any
    key: Any


def linen_step(state, batch):
    def loss_of(params):
        logits, changed = state.apply_fn(
            {"params": params, **state.statistics},
            batch["ids"],
            batch["mask"],
            rngs={"dropout": jax.random.fold_in(state.key, state.step)},
            mutable=["batch_stats"],
        )
        return masked_loss(logits, batch), changed

    (loss, changed), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients, statistics=changed), loss


@pytest.mark.parametrize("shapes", RUNS)
@pytest.mark.parametrize(
    "model",
    [Transformer(), Transformer(pliant.jax.attention), ConvolutionalTagger(), RecurrentTagger()],
    ids=["transformer", "attention_fn", "convolutions", "recurrent"],
)
def test_linen(model, shapes):
    first, key = batch_of(*shapes[0]), jax.random.key(0)
    variables = jax.jit(model.init)(key, first["ids"], first["mask"])
    theirs = State.create(
        apply_fn=model.apply,
        params=variables.pop("params"),
        tx=optimizer(),
        statistics=variables,
        key=key,
    )
    ours, before = jax.tree.map(lambda x: x.copy() if hasattr(x, "copy") else x, theirs), compiles()
    our_step, their_step = pliant.jax.jit(linen_step, donate_argnums=0), jax.jit(linen_step)
    for shape in shapes:
        ours, our_loss = our_step(ours, batch_of(*shape))
        theirs, their_loss = their_step(theirs, batch_of(*shape))
        assert_same(our_loss, their_loss, 1e-4)
    assert_same(ours, theirs, 1e-4)
    for shape in SHAPES:
        ours, _ = our_step(ours, batch_of(*shape))
    assert compiles() == before + 1


def test_a_rollout_on_the_cache_of_flax_has_gradients():
    attention = nn.MultiHeadDotProductAttention(2, decode=True)

    def total(params, query, noise):
        def step(carry, shift):
            y, cache = attention.apply({"params": params, **carry[1]}, carry[0], mutable="cache")
            return (jnp.tanh(y + shift), cache), y

        shape = query.shape[0], noise.shape[0], WIDTH
        empty = {"cache": attention.init(jax.random.key(0), jnp.zeros(shape))["cache"]}
        return (jax.lax.scan(step, (query, empty), noise)[1] ** 2).sum()

    params = attention.init(jax.random.key(1), jnp.zeros((1, 1, WIDTH)))["params"]
    ours, before = pliant.jax.jit(jax.value_and_grad(total)), compiles()
    for rows, steps in (2, 5), (1, 1):
        given = params, np.ones((rows, 1, WIDTH)), np.cos(np.arange(steps))
        assert_same(ours(*given), jax.jit(jax.value_and_grad(total))(*given), 1e-4)
    assert compiles() == before + 1


# Each of the 15 roundings to int8 errs by about 0.7%, and they add as a random walk.
@pytest.mark.parametrize(("weights", "tolerance"), [(None, 1e-5), ("int8", 0.05)])
def test_constant_parameters_are_packed_once_for_each_array(weights, tolerance):
    def apply(params, batch):
        return Transformer().apply(params, batch["ids"], batch["mask"], rngs=jax.random.key(1))

    first, stored = batch_of(2, 5), pliant.stats()["constant_bytes"]
    params = jax.jit(Transformer().init)(jax.random.key(0), first["ids"], first["mask"])
    ours = pliant.jax.jit(apply, constant_argnames="params", weights=weights)
    for given in params, jax.tree.map(jnp.negative, params):
        expected = jax.jit(apply)(given, first)
        assert (ours(given, first) - expected).std() < tolerance * expected.std()
    # Six matrices in each block and the head, and two embeddings if they get smaller.
    assert ours.explain().count(f"stored as {weights or 'f32'}") == 13 + 2 * bool(weights)
    both = pliant.stats()["constant_bytes"] - stored
    del given
    assert pliant.stats()["constant_bytes"] - stored == both / 2 > 0 and ours.compiles == 1
    with pytest.raises(pliant.ArgumentError, match="has none"):
        pliant.jax.jit(apply, weights="int8")(params, first)
