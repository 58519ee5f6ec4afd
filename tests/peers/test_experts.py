"""Mixtures of experts, against transformers."""

import pytest
import torch
from decoder_checks import randomized
from peft import PeftModel
from test_models import LLAMA, SHARED, random_rows
from test_training import Recipe, follow, load_whole, mixed_records, save_with_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

__all__ = ["follow"]

MODELS = {
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 37}
    | {"sliding_window": 9, "head_dim": 10},
    "qwen3_moe": {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 33}
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]}
    | {"attention_bias": True, "use_sliding_window": True, "sliding_window": 11},
}


def make_model(family, **changes):
    config = AutoConfig.for_model(family, **(SHARED | LLAMA | MODELS[family] | changes))
    return randomized(AutoModelForCausalLM.from_config(config, experts_implementation="eager"))


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("one_tensor_each", [True, False])
def test_scores_from_either_layout(family, one_tensor_each, tmp_path, score_error):
    model = make_model(family, norm_topk_prob=one_tensor_each)
    model.save_pretrained(tmp_path, save_original_format=one_tensor_each)
    assert score_error(tmp_path, model, random_rows(128, 2, 33, 1, 70), "--chunk", 50) < 1e-4


@pytest.mark.parametrize("weights", ["f32", "bf16", "int8", "int4"])
def test_bits_do_not_depend_on_the_batch(weights, tmp_path, pliant):
    make_model("qwen3_moe", hidden_size=64, moe_intermediate_size=96).save_pretrained(tmp_path)
    records = [{"ids": row} for row in random_rows(90, 2, 33, 17)]
    together = pliant("score", tmp_path, records, "--weights", weights)
    alone = ["--batch-size", 1, "--chunk", 1, "--threads", 1]
    assert pliant("score", tmp_path, records, "--weights", weights, *alone) == together


def test_greedy_tokens(tmp_path, pliant, continuation):
    model, prompts = make_model("mixtral"), random_rows(1, 30, 5)
    model.save_pretrained(tmp_path)
    results = pliant("generate", tmp_path, [{"ids": row} for row in prompts], "--max-tokens", 20)
    wanted = [continuation(model, prompt, max_new_tokens=20) for prompt in prompts]
    assert [result["ids"] for result in results] == wanted


def test_full_training(tmp_path, train, follow):
    records, rows = mixed_records()
    model, recipe = make_model("mixtral"), Recipe(lr=1e-3, weight_decay=0.1)
    source = save_with_tokenizer(model, tmp_path / "source")
    steps, summary = train(source, records, tmp_path / "out", *recipe.options())
    assert summary["compiles"] == 1
    follow(steps, model, rows, recipe)
    ids = torch.tensor(random_rows(50))
    saved = load_whole(tmp_path / "out")
    saved.set_experts_implementation("eager")  # the default refuses odd sizes
    assert (saved(ids).logits - model(ids).logits).abs().max() < 1e-3


def test_lora(tmp_path, train, follow):
    records, rows = mixed_records()
    base, recipe = make_model("qwen3_moe"), Recipe(lr=3e-3)
    source = save_with_tokenizer(base, tmp_path / "source")
    train(source, records, tmp_path / "start", "--lora", 4, "--steps", 0)
    steps, _ = train(source, records, tmp_path / "adapter", "--lora", 4, *recipe.options())
    model = PeftModel.from_pretrained(base, tmp_path / "start", is_trainable=True).eval()
    follow(steps, model, rows, recipe)


@pytest.mark.parametrize("key", ["output_router_logits", "router_jitter_noise"])
def test_settings_of_training_are_refused_by_name(key, tmp_path, train):
    value = True if key == "output_router_logits" else 0.1
    make_model("mixtral", **{key: value}).save_pretrained(tmp_path / "source")
    with pytest.raises(AssertionError, match=f"training with {key}"):
        train(tmp_path / "source", [{"ids": [1, 2, 3]}], tmp_path / "out")


@pytest.mark.parametrize("module", ["gate", "experts"])
def test_an_adapter_holds_no_experts(module, tmp_path, train):
    make_model("mixtral").save_pretrained(tmp_path / "source")
    options = ["--lora", 2, "--modules-to-save", module]
    with pytest.raises(AssertionError, match="experts or their router"):
        train(tmp_path / "source", [{"ids": [1, 2, 3]}], tmp_path / "out", *options)
