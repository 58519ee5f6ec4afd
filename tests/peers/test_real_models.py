"""Published models, fetched by name, against transformers in f32."""

import math
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

PROMPT = "The capital of France is"
NEW_TOKENS = 32
MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


@pytest.mark.parametrize("name", MODELS)
def test_greedy_continuation(name, pliant, continuation, score_error):
    options = ["--weights", "f32", "--temperature", 0, "--max-tokens", NEW_TOKENS]
    (result,) = pliant("generate", name, [{"text": PROMPT}], *options)

    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer.encode(PROMPT).ids
    wanted = continuation(model, prompt, max_new_tokens=NEW_TOKENS)
    assert result["ids"] == wanted
    assert result["text"] == tokenizer.decode(wanted, skip_special_tokens=True)
    # GPT-2's logits are near -100, where one f32 rounding is already 8e-6.
    assert score_error(name, model, [prompt + wanted], "--weights", "f32") < 1e-3


@pytest.mark.parametrize("name", MODELS)
def test_rounding_keeps_the_perplexity(name, pliant, record_property):
    text = (Path(__file__).resolve().parents[2] / "docs" / "architecture.md").read_text()
    records = [{"text": section[:2000]} for section in text.split("\n## ")]

    def perplexity(*options):
        rows = [row["logprobs"] for row in pliant("score", name, records, *options)]
        return math.exp(-sum(map(sum, rows)) / sum(map(len, rows)))

    exact = perplexity("--weights=f32")
    int8 = perplexity("--weights=int8") / exact
    bf16 = perplexity("--weights=bf16", "--compute=bf16") / exact
    record_property("perplexity_ratios", {"int8": int8, "bf16": bf16})
    assert int8 != 1 and abs(int8 - 1) < 0.01
    assert bf16 != 1 and bf16 < 1.005
