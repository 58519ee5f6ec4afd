"""pliant.torch.optimize is for the CPU: it refuses any other device, and ignores PLIANT_DEVICE."""

import copy

import pytest
import torch
import transformers

import pliant.torch


def tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def test_a_model_on_another_device_is_refused_by_name():
    device = "cuda" if torch.cuda.is_available() else "meta"
    model, ids = tiny_llama().to(device), torch.tensor([[1, 2, 3]], device=device)
    with pytest.raises(pliant.UnsupportedError, match=r"not (a|the) CPU"):
        pliant.torch.optimize(model, strict=True)(ids)


@torch.no_grad()
def test_a_model_on_the_cpu_stays_there(cached_devices):
    model, ids = tiny_llama(), torch.tensor([[1, 2, 3]])
    optimized = pliant.torch.optimize(copy.deepcopy(model), strict=True)
    torch.testing.assert_close(optimized(ids).logits, model(ids).logits)
    assert cached_devices() == {"cpu"}
