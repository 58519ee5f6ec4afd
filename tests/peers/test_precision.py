"""Mixed precision, QLoRA and converted models against PyTorch, transformers and peft."""

import subprocess

import pytest
import torch
from conftest import PROGRAM
from peft import PeftModel
from test_models import make_model, random_rows
from test_training import Recipe, load_whole, mixed_records, reference_steps, save_with_tokenizer
from transformers import AutoModelForCausalLM


def convert(source, out, weights):
    subprocess.run([PROGRAM, "convert", source, "--weights", weights, "--out", out], check=True)
    return out


def largest_gap(steps, wanted):
    return max(abs(a["loss"] - b["loss"]) for a, b in zip(steps, wanted, strict=True))


def test_transformers_loads_floats_and_refuses_packed_weights(tmp_path):
    model = make_model("llama")
    source = save_with_tokenizer(model, tmp_path / "source")
    halved = AutoModelForCausalLM.from_pretrained(convert(source, tmp_path / "bf16", "bf16"))
    for ours, theirs in zip(halved.parameters(), model.parameters(), strict=True):
        assert torch.equal(ours, theirs.bfloat16())
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(convert(source, tmp_path / "int4", "int4"))


def test_mixed_precision_is_as_near_to_f32_as_autocast(tmp_path, train, record_property):
    records, rows = mixed_records()
    source, recipe = save_with_tokenizer(make_model("llama"), tmp_path / "source"), Recipe(lr=3e-3)
    steps, summary = train(source, records, tmp_path / "out", "--compute=bf16", *recipe.options())
    assert (summary["compute"], summary["compiles"]) == ("bf16", 1)
    exact = list(reference_steps(load_whole(source), rows, recipe))
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        theirs = list(reference_steps(load_whole(source), rows, recipe))
    record_property("loss_errors", (largest_gap(steps, exact), largest_gap(theirs, exact)))
    assert 1e-5 < largest_gap(steps, exact) < 2 * largest_gap(theirs, exact)
    load_whole(tmp_path / "out")


@pytest.mark.parametrize(("name", "weights"), [("qwen2", "int4"), ("gpt2", "int8")])
def test_qlora_is_lora_on_the_decoded_weights(name, weights, tmp_path, train, score_error):
    records, rows = mixed_records()
    source = save_with_tokenizer(make_model(name), tmp_path / "source")
    packed, recipe = convert(source, tmp_path / "packed", weights), Recipe(lr=1e-2)
    decoded = convert(packed, tmp_path / "decoded", "f32")
    train(packed, records, tmp_path / "start", "--lora=4", "--steps=0")
    exact, _ = train(
        packed, records, tmp_path / "a", "--lora=4", "--compute=f32", *recipe.options()
    )
    rounded, summary = train(packed, records, tmp_path / "b", "--lora=4", *recipe.options())
    assert summary["compute"] == "int8"

    model = PeftModel.from_pretrained(load_whole(decoded), tmp_path / "start", is_trainable=True)
    wanted = list(reference_steps(model.eval(), rows, recipe))
    assert largest_gap(exact, wanted) < 1e-3 and largest_gap(rounded, wanted) < 0.05
    loaded = PeftModel.from_pretrained(load_whole(decoded), tmp_path / "b")
    options = ["--adapter", tmp_path / "b", "--compute=f32", "--kv=f32"]
    assert score_error(packed, loaded, random_rows(50, 9), *options) < 1e-4
