"""Which of a folder's files count, in Pliant and in transformers."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "initializer_range": 0.5, "tie_word_embeddings": True}
IDS = [[5, 3, 9, 4, 7, 8]]


def random_model(seed):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES))


def stale_index(folder, other):
    random_model(1).save_pretrained(other, max_shard_size="2KB")
    assert (other / "model.safetensors.index.json").exists()
    shutil.copytree(other, folder, dirs_exist_ok=True)


def named_weights(folder, other):
    random_model(1).save_pretrained(other)
    shutil.copy(other / "model.safetensors", folder / "other.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "other.safetensors"
    (folder / "config.json").write_text(json.dumps(config))


def tensor_in_two_shards(folder, _):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    save_file({"model.norm.weight": torch.full([16], 3.0)}, folder / "b.safetensors")
    places = {"model.norm.weight": "a.safetensors", "model.embed_tokens.weight": "b.safetensors"}
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def own_head_and_another(folder, _):
    extra = {"lm_head.weight": torch.randn(32, 16), "v_head.weight": torch.ones(1, 16)}
    path = folder / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | extra, path)


def adapter_beside(folder, _):
    settings = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(random_model(1), settings).save_pretrained(folder)


@pytest.mark.parametrize(
    "change",
    [stale_index, named_weights, tensor_in_two_shards, own_head_and_another, adapter_beside],
)
def test_the_weights_are_those_that_transformers_loads(score_error, tmp_path, change):
    folder = tmp_path / "model"
    random_model(0).save_pretrained(folder)
    change(folder, tmp_path / "other")
    assert score_error(folder, AutoModelForCausalLM.from_pretrained(folder), IDS) < 1e-4


def test_transformers_finds_the_model_by_the_name_as_given(
    train, score_error, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    random_model(0).save_pretrained("base")
    train("base", [{"ids": IDS[0]}], "out", "--lora", 2, "--lr", 0.1)
    for file in (tmp_path / "out").rglob("*"):
        assert file.is_dir() or str(tmp_path).encode() not in file.read_bytes()
    reference = AutoModelForCausalLM.from_pretrained("out")
    monkeypatch.chdir("out")
    assert score_error(".", reference, IDS) < 1e-4
