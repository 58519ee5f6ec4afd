"""Tiny random models of every family, written by transformers and run by both sides."""

import copy
import random
from collections import Counter

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

VOCABULARY = 131
SHARED = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 128}
GPT2 |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # so that losses are comparable
LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 7}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 32}

# The part of a name before any dash is the model_type.
MODELS = {
    "gpt2": {},
    "gpt2-options": {
        "n_inner": 50,
        "activation_function": "gelu",
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
        "layer_norm_epsilon": 0.1,
    },
    "gpt2-unscaled": {"scale_attn_weights": False, "activation_function": "relu", "n_head": 12},
    "llama": {},
    "llama-options": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "head_dim": 10,
        "num_key_value_heads": 1,
        "hidden_act": "gelu_pytorch_tanh",
        "rms_norm_eps": 0.1,
    },
    "llama-linear": rope("linear", factor=3.0),
    "llama-llama3": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED),
    "llama-longrope": rope(
        "longrope", short_factor=[1.0, 2.0, 5.0] * 2, long_factor=[1.0, 2.0, 5.0] * 2, **STRETCHED
    ),
    "llama-yarn": rope(
        "yarn", beta_fast=4.0, mscale=0.7, mscale_all_dim=1.5, truncate=False, **STRETCHED
    ),
    "mistral": {"sliding_window": 7},
    "mistral-unwindowed": {"sliding_window": None, "head_dim": 64},
    "qwen2": {"sliding_window": 7, "max_window_layers": 0},
    "qwen2-window-yarn": {**WINDOW, "max_window_layers": 1, **rope("yarn", **STRETCHED)},
    "qwen3": {},
    "qwen3-options": {
        **WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_bias": True,
        "head_dim": 16,
    },
}


def make_model(name):
    """Every weight matters: transformers' own start has unit norms, zero biases and flat logits."""
    family = name.split("-")[0]
    settings = {**SHARED, **(GPT2 if family == "gpt2" else LLAMA), **copy.deepcopy(MODELS[name])}
    config = AutoConfig.for_model(family, **settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            is_gain = weight.dim() == 1 and key.endswith("weight")
            weight.normal_(1.0 if is_gain else 0.0, 0.2)
    return model


def random_rows(*lengths):
    rng = random.Random(0)
    return [[rng.randrange(VOCABULARY) for _ in range(length)] for length in lengths]


@pytest.mark.parametrize("name", MODELS)
def test_scores(name, tmp_path, score_error):
    model = make_model(name)
    model.save_pretrained(tmp_path)
    assert score_error(tmp_path, model, random_rows(128, 2, 33, 1, 70), "--chunk", 50) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_in_shards(dtype, tmp_path, score_error):
    make_model("qwen2").to(dtype).save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    widened = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert score_error(tmp_path, widened, random_rows(70, 9), "--kv=f32", "--compute=f32") < 1e-4


def test_weights_rounded_on_loading(tmp_path, score_error):
    model = make_model("gpt2")
    model.save_pretrained(tmp_path)
    rounded = model.to(torch.bfloat16).float()
    options = ["--weights", "bf16", "--kv", "f32", "--compute", "f32"]
    assert score_error(tmp_path, rounded, random_rows(70, 9), *options) < 1e-4


@pytest.mark.parametrize(
    ("name", "penalty"),
    [
        ("gpt2", 1.0),
        ("gpt2", 1.5),
        ("llama", 1.0),
        ("mistral", 1.3),
        ("qwen2", 1.0),
        ("qwen3", 1.3),
    ],
)
def test_greedy_generation(name, penalty, tmp_path, pliant, continuation):
    model = make_model(name)
    model.generation_config.eos_token_id = [2, 9]
    model.save_pretrained(tmp_path)
    prompts = random_rows(1, 30, 5, 64)
    options = ["--max-tokens", 40, "--repetition-penalty", penalty, "--batch-size", 3]
    results = pliant("generate", tmp_path, [{"ids": prompt} for prompt in prompts], *options)
    for prompt, result in zip(prompts, results, strict=True):
        wanted = continuation(model, prompt, max_new_tokens=40, repetition_penalty=penalty)
        assert result["ids"] == wanted
        assert result["stop"] == ("eos" if wanted[-1] in (2, 9) else "length")


@pytest.mark.parametrize(
    ("name", "beams", "penalty", "eos"),
    [
        ("gpt2", 2, 1.0, [2]),
        ("llama", 4, 1.0, list(range(2, 14))),
        ("llama", 3, 1.4, [2, 9]),
        ("mistral", 5, 1.0, list(range(2, 6))),
    ],
)
def test_beam_search(name, beams, penalty, eos, tmp_path, pliant, continuation):
    model = make_model(name)
    model.generation_config.eos_token_id = eos
    model.save_pretrained(tmp_path)
    prompts = random_rows(1, 30, 5, 64, 31, 2, 12, 7)
    options = ["--max-tokens", 40, "--repetition-penalty", penalty, "--batch-size", 3]
    records = [{"ids": prompt} for prompt in prompts]
    results = [
        row["ids"] for row in pliant("generate", tmp_path, records, "--beams", beams, *options)
    ]
    settings = {"max_new_tokens": 40, "repetition_penalty": penalty, "num_beams": beams}
    assert results == [continuation(model, prompt, **settings) for prompt in prompts]
    assert results != [row["ids"] for row in pliant("generate", tmp_path, records, *options)]


def test_scores_far_beyond_a_window(tmp_path, score_error):
    model = make_model("qwen3-options")
    model.config.max_position_embeddings = 1024
    model.save_pretrained(tmp_path)
    assert score_error(tmp_path, model, random_rows(700, 300), "--chunk", 37) < 1e-4


def test_sampled_distribution(tmp_path, pliant):
    model = make_model("llama")
    model.generation_config.update(
        do_sample=True, repetition_penalty=1.4, temperature=1.5, top_k=20, top_p=0.7
    )
    model.save_pretrained(tmp_path)
    (prompt,) = random_rows(24)
    ids = torch.tensor([prompt])
    with torch.no_grad():
        logits = model(ids).logits[:, -1]
    for rule in (
        RepetitionPenaltyLogitsProcessor(1.4),
        TemperatureLogitsWarper(1.5),
        TopKLogitsWarper(20),
        TopPLogitsWarper(0.7),
    ):
        logits = rule(ids, logits)
    shares = logits[0].softmax(-1).tolist()

    draws = 4000
    options = ["--max-tokens", 1, "--seed", 0]
    results = pliant("generate", tmp_path, [{"ids": prompt}] * draws, *options)
    counts = Counter(result["ids"][0] for result in results)
    for token, share in enumerate(shares):
        deviation = (draws * share * (1 - share)) ** 0.5
        assert abs(counts[token] - draws * share) <= 4 * deviation
