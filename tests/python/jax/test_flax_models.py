"""Models as Flax users write them: 20 steps at 20 shapes with one compile, beside jax.jit."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training import train_state
from jax_checks import assert_same, compiles

import pliant.jax

pytestmark = pytest.mark.filterwarnings("error::pliant.RecompileWarning")

VOCABULARY, WIDTH, TAGS, LONGEST = 23, 16, 5, 40
# Rows and tokens. The first are equal by chance, and each is 1 somewhere.
SHAPES = [(3, 3), (1, 1), (2, 7), (4, 1), (1, 9), (5, 16), (2, 17), (3, 40), (6, 2), (2, 2)]
SHAPES += [(2 + i % 3, 4 + 3 * i) for i in range(10)]
# Each shape costs jax.jit a compile, so the quick run has few of them.
RUNS = [pytest.param(SHAPES[:3], id="3"), pytest.param(SHAPES, id="20", marks=pytest.mark.long)]


def batch_of(rows, tokens):
    rng = np.random.default_rng([rows, tokens])
    lengths = rng.integers(1, tokens + 1, rows)
    return {
        "ids": rng.integers(VOCABULARY, size=(rows, tokens)),
        "tags": rng.integers(TAGS, size=(rows, tokens)),
        "mask": np.arange(tokens) < lengths[:, None],
    }


def masked_loss(logits, batch):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tags"])
    return (losses * batch["mask"]).sum() / batch["mask"].sum()


def optimizer():
    """Adam would blow up the rounding in a gradient that is 0, as that of a key's bias is."""
    rate = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 3, 20)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, eps=1e-4))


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


class Encoder(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            2, WIDTH, dropout_rate=0.1, deterministic=False, decode=False, rngs=rngs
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
