"""A repeated layer is traced once, and only where that gives what running each layer gives."""

import inspect
import sys

import pytest
import torch
import transformers
from architectures import padded_batch
from optimize_checks import (
    SIZES,
    assert_close,
    assert_same_logits,
    assert_trains_alike,
    llama,
    pair,
    unlabelled,
)
from transformers.models.llama import modeling_llama

from pliant.torch._optimize import check

BATCH, LAYERS = padded_batch("right"), 4


@pytest.fixture(autouse=True)
def interpreted_and_unchecked(monkeypatch):
    """Without the check on first use, a wrong trace shows as wrong results."""
    monkeypatch.setenv("PLIANT_CC", "no-compiler")
    monkeypatch.setattr(check, "compare", lambda *_: None)


def layers_traced_in(ours):
    """The layers whose own code runs during a first call's trace."""
    layers, found = list(ours.model.layers), []
    code = inspect.unwrap(type(layers[0]).forward).__code__

    def note(frame, event, _):
        if (event, frame.f_code) == ("call", code) and ours.config._attn_implementation == "pliant":
            found.append(layers.index(frame.f_locals["self"]))

    sys.setprofile(note)
    try:
        ours(**BATCH)
    finally:
        sys.setprofile(None)
    return found


def test_like_layers_are_traced_once():
    ours, own = pair(llama(num_hidden_layers=LAYERS))
    before = [{**vars(module)} for module in ours.model.layers.modules()]
    assert layers_traced_in(ours) == [0]
    assert [vars(module) for module in ours.model.layers.modules()] == before
    assert_trains_alike(ours, own, BATCH)


def test_each_kind_of_layer_is_traced():
    torch.manual_seed(0)
    settings = {"num_hidden_layers": LAYERS, "sliding_window": 3, "num_key_value_heads": 2}
    config = transformers.Gemma2Config(**SIZES | settings, head_dim=8, attn_logit_softcapping=None)
    ours, own = pair(transformers.Gemma2ForCausalLM(config).eval())
    assert layers_traced_in(ours) == [0, 1]
    assert_trains_alike(ours, own, BATCH)


def test_a_frozen_layer_differs():
    model = llama(num_hidden_layers=LAYERS)
    model.model.layers[2].mlp.requires_grad_(False)
    ours, own = pair(model)
    assert layers_traced_in(ours) == [0, 2]
    assert_trains_alike(ours, own, BATCH)


class ReadsItsIndex(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **others):
        return super().forward(x, **others) * (2 if self.self_attn.layer_idx == LAYERS - 1 else 1)


class ReadsTheFirstLayer(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **others):
        first = self.model[0].model.layers[0]
        return super().forward(x, **others) + first.mlp.up_proj.weight[0]


class ReadsASharedWeight(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **others):
        return super().forward(x, **others) + self.bias[0][0]


class CountsTheLayersBeforeIt(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **others):
        self.earlier.append(None)
        y = super().forward(x, **others) * len(self.earlier)
        if len(self.earlier) == LAYERS:
            self.earlier.clear()
        return y


class WritesToItsInput(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **others):
        return super().forward(x.mul_(2), **others)


class ReturnsItsInput(modeling_llama.LlamaDecoderLayer):
    def forward(self, x, **_):
        return x


class Trunk(modeling_llama.LlamaModel):
    """It reads each layer's input again, after it has written to that layer's result."""

    def forward(self, input_ids, attention_mask, **_):
        x = self.embed_tokens(input_ids) * 1
        rotations = self.rotary_emb(x, torch.arange(x.shape[1])[None])
        mask = modeling_llama.create_causal_mask(self.config, x, attention_mask, None)
        for layer in self.layers:
            x = layer(x, position_embeddings=rotations, attention_mask=mask).mul_(0.5) + x
        return transformers.modeling_outputs.BaseModelOutputWithPast(last_hidden_state=x)


KINDS = [ReadsItsIndex, ReadsTheFirstLayer, ReadsASharedWeight, CountsTheLayersBeforeIt]
KINDS += [WritesToItsInput, ReturnsItsInput]


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_that_depends_on_more_than_it_shows(kind):
    model, earlier = llama(num_hidden_layers=LAYERS), []
    model.model.__class__, itself = Trunk, [model]
    for layer in model.model.layers:
        layer.__class__, layer.earlier = kind, earlier
        if kind is ReadsTheFirstLayer:
            layer.model = itself
        if kind is ReadsASharedWeight:
            layer.bias = [model.model.layers[0].mlp.up_proj.weight]
    assert_same_logits(*pair(model), BATCH)


def test_each_layer_gives_its_hidden_states():
    ours, own = pair(llama(num_hidden_layers=LAYERS))
    real = BATCH["attention_mask"] == 1
    with torch.no_grad():
        found, wanted = (
            torch.stack(x(**unlabelled(BATCH), output_hidden_states=True).hidden_states)[:, real]
            for x in (ours, own)
        )
    assert_close(found, wanted)
