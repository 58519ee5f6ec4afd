"""Whole models, unmodified, against eager."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import pliant.torch

VOCABULARY = 101
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}


def gpt2():
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=4)
    return transformers.GPT2LMHeadModel(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, num_key_value_heads=2))


def qwen3():
    config = transformers.Qwen3Config(**SIZES, num_key_value_heads=2, head_dim=16)
    return transformers.Qwen3ForCausalLM(config)


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=VOCABULARY, **sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def batch(rows, length):
    ids = torch.randint(VOCABULARY, (rows, length))
    mask = torch.ones_like(ids)
    mask[0, length // 2 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def forward_and_backward(model, inputs):
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    return output.loss, output.logits, [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("make", [gpt2, llama, qwen3, bert, t5])
def test_forward_and_backward(usage, make):
    model = make().eval()
    model.loss_type = model.loss_type or "ForCausalLM"  # or GPT-2 logs, which breaks the graph
    compiled = pliant.torch.jit(model)
    for rows, length in [(2, 7), (3, 4), (5, 140)]:  # 140 spans T5's position buckets
        inputs = batch(rows, length)
        results = forward_and_backward(compiled, inputs)
        assert_close(results, forward_and_backward(model, inputs), rtol=1e-4, atol=1e-5)
    assert (usage.traces, usage.compiles, usage.fallback_ops) == (1, 2, 0)


def test_whisper(usage):
    sizes = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 10, "vocab_size": VOCABULARY}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(**sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    compiled = pliant.torch.jit(model)
    for rows, length in [(2, 7), (3, 4), (5, 30)]:
        inputs = {
            "input_features": torch.randn(rows, 8, 20),
            "labels": batch(rows, length)["labels"],
        }
        results = forward_and_backward(compiled, inputs)
        assert_close(results, forward_and_backward(model, inputs), rtol=1e-4, atol=1e-5)
    assert (usage.traces, usage.compiles, usage.fallback_ops) == (1, 2, 0)


def test_compiles_stop_after_lengths_of_1_and_more(usage):
    model = llama().eval()
    compiled = pliant.torch.jit(model)
    counts = []
    for length in [1, 6, 2, 1, 33, 4]:
        ids = torch.randint(VOCABULARY, (1, length))
        with torch.no_grad():
            assert_close(compiled(ids).logits, model(ids).logits)
        counts.append(usage.compiles)
    assert counts == [1, 2, 2, 2, 2, 2]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(usage, cache):
    eager = llama().eval()
    model = copy.deepcopy(eager)
    model.forward = pliant.torch.jit(model.forward)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "cache_implementation": cache}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    counts = []
    for length in [5, 9]:
        ids = torch.randint(3, VOCABULARY, (1, length))
        result, expected = model.generate(ids, **settings), eager.generate(ids, **settings)
        assert_close((result.sequences, result.logits), (expected.sequences, expected.logits))
        counts.append(usage.compiles)
    assert counts == [2, 2]
    assert usage.fallback_ops == 0
    assert all(program.info["state_copies"] == 0 for program in usage.programs)


def test_autocast(usage):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))
    x, results = torch.randn(5, 16), []
    for function in (pliant.torch.jit(model), model):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x)
            loss = nn.functional.cross_entropy(y, torch.arange(5) % 4)
        results.append((y, torch.autograd.grad(loss, list(model.parameters()))))
    assert_close(*results, rtol=2e-2, atol=4e-3)
    assert usage.fallback_ops == 0


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_network(usage, layout):
    eager = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 6, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5)),
    ).to(memory_format=layout)
    compiled = pliant.torch.jit(copy.deepcopy(eager))
    for shape in (4, 3, 10, 8), (3, 3, 9, 13):
        x, results = torch.randn(shape).contiguous(memory_format=layout), []
        for function in (compiled, eager):
            y = function(x)
            gradients = torch.autograd.grad(y.square().sum(), list(function.parameters()))
            results.append((y, gradients, list(function.buffers())))
        assert_close(*results, rtol=1e-4, atol=1e-5)
    assert (usage.traces, usage.compiles, usage.fallback_ops) == (1, 2, 0)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


class TwoBuckets(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 2))

    def forward(self, x):
        return self.layers(x.tanh()) / len(x)


def test_distributed_data_parallel(usage, process_group):
    eager = TwoBuckets()
    model = copy.deepcopy(eager)
    compiled = pliant.torch.jit(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
    for rows in (3, 5):
        x = torch.randn(rows, 8)
        for function in (compiled, eager):
            function(x).square().sum().backward()
        assert_close([w.grad for w in model.parameters()], [w.grad for w in eager.parameters()])
    assert usage.traces > 1  # Dynamo cuts the graph where gradients are exchanged
    assert usage.fallback_ops == 0
