"""What the tests of pliant.torch.optimize share."""

import copy

import pytest
import torch
import transformers
from architectures import PADDING, VOCABULARY

import pliant.torch

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
SIZES |= {"pad_token_id": PADDING, "max_position_embeddings": 128}


def llama(model_class=transformers.LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    settings = SIZES | {"num_key_value_heads": 2, "eos_token_id": 3} | settings
    return model_class(transformers.LlamaConfig(**settings)).eval()


def bert(model_class, **settings):
    torch.manual_seed(0)
    return model_class(transformers.BertConfig(**SIZES | settings)).eval()


def pair(model, strict=True, **options):
    """An optimized copy of the model, and the model."""
    return pliant.torch.optimize(copy.deepcopy(model), strict=strict, **options), model


def runs_padded(why):
    return pytest.warns(pliant.torch.FallbackWarning, match=why)


def counted(name):
    return pliant.stats()[name]


def unlabelled(batch):
    return {name: x for name, x in batch.items() if name != "labels"}


def assert_close(found, wanted, tolerance=2e-5):
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


def assert_same_gradients(ours, own):
    for (name, x), y in zip(ours.named_parameters(), own.parameters(), strict=True):
        assert (x.grad is None) == (y.grad is None), name
        assert_close(x.grad, y.grad)
        x.grad = y.grad = None


def assert_trains_alike(ours, own, batch, loss_of=lambda result: result.loss):
    losses = [loss_of(model(**batch)) for model in (ours, own)]
    assert_close(*losses)
    for loss in losses:
        loss.backward()
    assert_same_gradients(ours, own)


@torch.no_grad()
def assert_same_logits(ours, own, batch):
    real = batch["attention_mask"] == 1
    assert_close(*(model(**unlabelled(batch)).logits[real] for model in (ours, own)))
