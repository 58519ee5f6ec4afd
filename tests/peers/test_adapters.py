"""Adapters with whole modules, embeddings and heads, and `pliant merge`, against peft."""

import json
import subprocess

import pytest
import torch
from conftest import PROGRAM
from peft import LoraConfig, PeftModel, get_peft_model
from test_models import GPT2, LLAMA, SHARED, random_rows
from test_training import Recipe, load_whole, reference_steps
from transformers import AutoConfig, AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, of tied embeddings

PADDING = 7
BOTH = ["embed_tokens", "lm_head"]
TIE = {"ensure_weight_tying": True}


def write_base(kind, folder, **settings):
    """One block, which compiles fast. `kind` is gpt2, tied or untied."""
    family, sizes = ("gpt2", GPT2) if kind == "gpt2" else ("qwen2", LLAMA)
    config = AutoConfig.for_model(family, **SHARED, **sizes, pad_token_id=PADDING)
    config.update({"tie_word_embeddings": kind != "untied", "num_hidden_layers": 1, **settings})
    if family == "qwen2":
        config.layer_types = ["full_attention"]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    perturb(model, 0.2).save_pretrained(folder)
    return folder


def perturb(model, deviation):
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=deviation)
    return model.eval()


def load_base(folder, vocabulary=None):
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    return base


def write_adapter(source, folder, vocabulary=None, **settings):
    config = LoraConfig(
        task_type="CAUSAL_LM", r=3, lora_alpha=5, **json.loads(json.dumps(settings))
    )
    model = perturb(get_peft_model(load_base(source, vocabulary), config), 0.05)
    model.save_pretrained(folder)
    return model


def rows_for(vocabulary):
    """They hold the padding token, and the last of the vocabulary."""
    size = vocabulary or SHARED["vocab_size"]
    return [[size - 1, PADDING, *(i % size for i in row), size - 1] for row in random_rows(20, 5)]


def gap(first, second, rows):
    ids = torch.tensor(rows[:1])
    with torch.no_grad():
        return (first(ids).logits - second(ids).logits).abs().max().item()


def merge(*words):
    subprocess.run([PROGRAM, "merge", *words], check=True, capture_output=True)
    return words[words.index("--out") + 1]


# The base, its new vocabulary, peft's settings, and whether the merged model is tied.
CASES = {
    "saved-head": ("tied", None, {"modules_to_save": ["lm_head", "norm", "mlp"]}, False),
    "saved-embedding": ("tied", 140, {"modules_to_save": ["embed_tokens"]}, False),
    "saved-both": ("untied", 140, {"modules_to_save": BOTH, "bias": "lora_only"}, False),
    "saved-as-one": ("tied", 140, {"modules_to_save": ["lm_head"], **TIE}, True),
    "resized": ("tied", 100, {}, True),
    "lora-embedding": ("tied", None, {"target_modules": ["embed_tokens"]}, False),
    "lora-head": ("tied", 140, {"target_modules": ".*(lm_head|o_proj)"}, False),
    "lora-both": ("untied", 140, {"target_modules": BOTH, "rank_pattern": {"lm_head": 70}}, False),
    "lora-as-one": ("tied", None, {"target_modules": ["embed_tokens"], **TIE}, True),
    "lora-two-scales": (
        "tied",
        None,
        {"target_modules": BOTH, "alpha_pattern": {"lm_head": 1}, **TIE},
        False,
    ),
    "lora-and-saved": (
        "tied",
        140,
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
        False,
    ),
    "mica": ("untied", None, {"target_modules": BOTH, "init_lora_weights": "mica"}, False),
    "gpt2-lora": ("gpt2", 140, {"target_modules": ["wte", "wpe", "c_fc"], "bias": "all"}, False),
    "gpt2-lora-as-one": ("gpt2", None, {"target_modules": ["lm_head"], **TIE}, True),
    "gpt2-saved": ("gpt2", None, {"modules_to_save": ["wpe", "ln_1", "mlp"], "bias": "all"}, True),
    "whole-name": (
        "untied",
        None,
        {"target_modules": ["lm_head", "embed_tokens", "k_proj"], "layers_to_transform": [0]},
        False,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_merging_and_saving_keep_what_peft_computes(case, tmp_path):
    kind, vocabulary, settings, stays_tied = CASES[case]
    source, adapter = write_base(kind, tmp_path / "source"), tmp_path / "adapter"
    model, rows = write_adapter(source, adapter, vocabulary, **settings), rows_for(vocabulary)
    merged = load_whole(merge(adapter, "--out", tmp_path / "merged"))
    assert merged.config.tie_word_embeddings == stays_tied
    assert gap(merged, model, rows) < 1e-4

    words = ["train", adapter, "--data=-", "--steps=0", "--out", tmp_path / "copy"]
    subprocess.run([PROGRAM, *words], input=b'{"ids": [1, 2]}', check=True, capture_output=True)
    copy = PeftModel.from_pretrained(load_base(source, vocabulary), tmp_path / "copy")
    assert gap(copy, model, rows) == 0


# Between them these have every kind of tensor. Each compiles two programs.
TRAINED = ["saved-embedding", "lora-as-one", "mica", "gpt2-lora"]


@pytest.mark.parametrize("case", TRAINED)
def test_scoring_and_training_further(case, tmp_path, train, score_error):
    kind, vocabulary, settings, _ = CASES[case]
    source, adapter = write_base(kind, tmp_path / "source"), tmp_path / "adapter"
    model, rows = write_adapter(source, adapter, vocabulary, **settings), rows_for(vocabulary)
    assert score_error(source, model, rows, "--adapter", adapter) < 1e-4

    # peft's optimizer takes shared factors for two parameters, which only plain descent hides.
    shares_factors = "lora" in case and "ensure_weight_tying" in settings
    recipe = Recipe("sgd", lr=0.01, clip=0) if shares_factors else Recipe(lr=3e-3, weight_decay=0.1)
    steps, _ = train(adapter, [{"ids": row} for row in rows], tmp_path / "out", *recipe.options())
    wanted = reference_steps(model, [(row, row) for row in rows], recipe)
    assert [s["loss"] for s in steps] == pytest.approx([s["loss"] for s in wanted], abs=1e-3)
    saved = PeftModel.from_pretrained(load_base(source, vocabulary), tmp_path / "out")
    assert gap(saved, model, rows) < 1e-3


def test_a_new_adapter_starts_as_pefts_does(tmp_path, train):
    source, out = write_base("tied", tmp_path / "source"), tmp_path / "out"
    options = ["--lora=8", "--lora-targets=embed_tokens,all-linear", "--lora-dropout=0.25"]
    options += ["--modules-to-save=lm_head,mlp", "--steps=0"]
    _, summary = train(source, [{"ids": [1, 2]}], out, *options)
    ours = PeftModel.from_pretrained(load_base(source), out, is_trainable=True)
    assert ours.peft_config["default"].lora_dropout == 0.25
    assert ours.get_nb_trainable_parameters()[0] == summary["trained_parameters"]
    targets = ["embed_tokens", "q_proj", "k_proj", "v_proj", "o_proj"]
    settings = LoraConfig(r=8, target_modules=targets, modules_to_save=["lm_head"])
    theirs = get_peft_model(load_base(source), settings).state_dict()
    factors = {key: value for key, value in ours.state_dict().items() if "lora_" in key}
    assert factors.keys() == {key for key in theirs if "lora_" in key}
    for key, value in factors.items():
        assert value.std().item() == pytest.approx(theirs[key].std().item(), rel=0.2), key
    assert gap(ours.eval(), load_base(source), rows_for(None)) == 0


def test_a_bf16_model_merges_to_the_weights_of_merge_and_unload(tmp_path):
    source, adapter = tmp_path / "source", tmp_path / "adapter"
    load_base(write_base("untied", tmp_path / "wide")).bfloat16().save_pretrained(source)
    model = write_adapter(source, adapter, target_modules="all-linear", modules_to_save=["norm"])
    wanted = model.merge_and_unload().state_dict()
    for options, dtype in ([], torch.float32), (["--weights=bf16"], torch.bfloat16):
        out = merge(source, "--adapter", adapter, "--out", tmp_path / str(dtype), *options)
        for key, found in AutoModelForCausalLM.from_pretrained(out).state_dict().items():
            torch.testing.assert_close(found, wanted[key].to(dtype))


DROPOUTS = {
    "attention": ({"attn_pdrop": 0.5}, 0.0),
    "embedding-and-residual": ({"embd_pdrop": 0.05, "resid_pdrop": 0.3}, 0.0),
    "lora": ({}, 0.5),
}


@pytest.mark.parametrize("case", DROPOUTS)
def test_dropout_gives_the_mean_loss_of_pytorch(case, tmp_path, train):
    """On the model's own likeliest tokens, whose loss any noise raises."""
    rates, lora_dropout = DROPOUTS[case]
    source, adapter = write_base("gpt2", tmp_path / "source", **rates), tmp_path / "adapter"
    settings = {"target_modules": ["c_proj", "lm_head"], "lora_dropout": lora_dropout}
    model = perturb(write_adapter(source, adapter, **settings), 0.15)
    model.save_pretrained(adapter)
    ids, copies = torch.tensor([[5]]), 1000
    with torch.no_grad():
        for _ in range(8):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
        without = model(input_ids=ids, labels=ids).loss.item()
        logits = model.train()(ids.expand(copies, -1)).logits[:, :-1]
    losses = -logits.log_softmax(-1).gather(2, ids[:, 1:, None].expand(copies, -1, 1)).mean((1, 2))
    records = [{"ids": ids[0].tolist()}] * copies
    (step,), _ = train(adapter, records, tmp_path / "out", f"--batch-size={copies}")
    bound = 4 * losses.std().item() * (2 / copies) ** 0.5
    assert abs(step["loss"] - losses.mean().item()) < bound < (losses.mean().item() - without) / 3
