"""Published models, fetched by name, against transformers in f32."""

import math
import shutil
from pydoc_data.topics import topics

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


def save_rounded_as_q4_0(name, folder):
    """In each 32 weights of an output, the largest in size is -8 steps. The head stays as it is."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    head = model.get_output_embeddings()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module is not head:
            weight = module.weight.data
            blocks = weight.reshape(-1, 32)
            step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
            codes = (blocks / step + 0.5).nan_to_num().floor().clamp(max=7)
            weight.copy_((codes * step.half()).reshape(weight.shape))
    model.save_pretrained(folder)
    shutil.copy(hf_hub_download(name, "tokenizer.json"), folder)
    return folder


@pytest.fixture
def perplexity(pliant):
    """On parts of Python's language reference, which no change to this project can move."""
    records = [{"text": text[:500]} for _, text in sorted(topics.items()) if len(text) > 1500]

    def measure(model, *options):
        rows = [row["logprobs"] for row in pliant("score", model, records, *options)]
        return math.exp(-sum(map(sum, rows)) / sum(map(len, rows)))

    return measure


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_bf16_and_int8_keep_the_perplexity(name, perplexity, record_property):
    exact = perplexity(name, "--weights=f32")
    bf16 = perplexity(name, "--weights=bf16", "--compute=bf16") / exact
    int8 = perplexity(name, "--weights=int8") / exact
    record_property("perplexity_ratios", {"bf16": bf16, "int8": int8})
    assert bf16 != 1 and bf16 < 1.005
    assert int8 != 1 and abs(int8 - 1) < 0.01


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_an_int8_cache_keeps_the_perplexity(name, perplexity, record_property):
    ratio = perplexity(name, "--weights=f32", "--kv=int8") / perplexity(name, "--weights=f32")
    record_property("perplexity_ratio", ratio)
    assert ratio != 1 and abs(ratio - 1) < 0.01


@pytest.mark.long
def test_int4_loses_no_more_than_q4_0(tmp_path, perplexity, record_property):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ratio = perplexity(name, "--weights=int4") / perplexity(save_rounded_as_q4_0(name, tmp_path))
    record_property("perplexity_ratio", ratio)
    assert ratio <= 1
