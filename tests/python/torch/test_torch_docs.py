"""The Python in the README and the docs that needs PyTorch."""

import pytest
import tokenizers
import torch
import transformers
from snippets import NEED_TORCH, covered_by, run, runs

import pliant
import pliant.torch


def test_each_block_has_a_test():
    assert covered_by(globals()) == NEED_TORCH


@runs("README: From PyTorch")
def test_the_readme(request, usage):
    assert run(request)["y"].shape == (500, 64) and usage.compiles == 1


@runs("speed-up-pytorch: Compile a model")
def test_the_guide(request, usage):
    run(request)  # the block compares its results with eager's
    assert (usage.compiles, usage.fallback_ops) == (1, 0)


@runs("pytorch: One compile")
def test_one_compile(request, usage):
    append = run(request, pliant=pliant, torch=torch, F=torch.nn.functional)["append"]
    cache, table, projection = torch.zeros(1, 8, 9, 128), torch.ones(5, 2), torch.ones(1024, 2)
    seen = 0
    for n in 3, 1, 2:
        seen = append(torch.zeros(1, n, dtype=torch.int64), cache, seen, table, projection)
    assert (seen, cache.sum().item(), usage.compiles) == (6, 6 * 1024 * 2, 1)


@runs("pytorch: Sequence layers")
def test_sequence_layers(request, usage):
    scores = run(request, pliant=pliant, torch=torch, nn=torch.nn)["scores"]
    assert [x.shape for x in scores] == [(5, 3, 9), (80, 3, 9)]
    assert (usage.traces, usage.fallback_ops) == (1, 0)


@runs("pytorch: Constant weights")
def test_constant_weights(request, usage):
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 64)), torch.ones(32)
    model[1].requires_grad_(False)
    found = run(request, pliant=pliant, torch=torch, model=model, x=x)
    gradient, model[0].weight.grad = model[0].weight.grad, None
    y = model(x)
    y.sum().backward()
    torch.testing.assert_close(found["y"].float(), y, rtol=0.02, atol=0.02)
    assert 0 < (gradient - model[0].weight.grad).norm() < 0.2 * gradient.norm()


@pytest.fixture
def tiny_folder(tmp_path):
    """A Llama whose tokens are letters."""
    letters = tokenizers.models.BPE({chr(32 + i): i for i in range(96)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(letters), pad_token="~"
    )
    tokenizer.save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    return tmp_path


@runs("speed-up-pytorch: Optimize a transformers model")
def test_optimize(request, usage, tiny_folder):
    found = run(request, name=tiny_folder)
    own = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    assert torch.equal(found["tokens"], own.generate(**found["batch"], max_new_tokens=8))
    own(**found["batch"], labels=found["labels"]).loss.backward()
    torch.testing.assert_close(found["model"].lm_head.weight.grad, own.lm_head.weight.grad)
    assert (usage.compiles, usage.fallback_ops) == (2, 0)


@runs("speed-up-pytorch: Use Trainer")
def test_trainer(request, usage, tiny_folder, monkeypatch):
    monkeypatch.chdir(tiny_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    before = model.lm_head.weight.clone()
    given = {"tokenizer": transformers.AutoTokenizer.from_pretrained(tiny_folder), "model": model}
    texts = ["ab" * count for count in range(1, 20)]
    run(request, pliant=pliant, transformers=transformers, texts=texts, **given)
    saved = transformers.AutoModelForCausalLM.from_pretrained("tuned").lm_head.weight
    assert torch.equal(saved, model.lm_head.weight) and not torch.equal(saved, before)
    assert (usage.compiles, usage.fallback_ops) == (1, 0)
