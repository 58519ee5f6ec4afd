"""The text parts of multimodal checkpoints, and their adapters, against transformers and peft."""

import json
import subprocess

import pytest
import torch
import transformers
from conftest import PROGRAM
from decoder_checks import randomized
from peft import LoraConfig, PeftModel, get_peft_model
from test_models import LLAMA, SHARED, random_rows
from test_training import load_whole, save_with_tokenizer

pytestmark = pytest.mark.filterwarnings("error:.*missing adapter keys")

TEXT = SHARED | LLAMA | {"hidden_size": 32, "head_dim": 8, "pad_token_id": 0}
VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 28}
VISION |= {"num_attention_heads": 2, "patch_size": 14}
DELTA = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "full_attention_interval": 2}
WRAPPERS = {
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "tie_word_embeddings": False}
    | {"vision_config": VISION | {"model_type": "pixtral"}},
    "gemma3": {"text_config": TEXT | {"final_logit_softcapping": 2.0}}
    | {"vision_config": VISION, "mm_tokens_per_image": 4},
    "qwen3_5": {"text_config": TEXT | DELTA}
    | {"vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}},
}
ROWS = random_rows(20, 7)
RECORDS, IDS = [{"ids": row} for row in ROWS], torch.tensor(ROWS[:1])
LORA = ["--lora", 2, "--steps", 2, "--lr", 0.05]


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    """Interpreting a tiny model is quicker than compiling it."""
    monkeypatch.setenv("PLIANT_CC", "no-compiler")


def write(wrapper, folder):
    config = transformers.AutoConfig.for_model(wrapper, **WRAPPERS[wrapper])
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    save_with_tokenizer(model, folder)
    return model


@pytest.mark.parametrize("wrapper", ["mistral3", "gemma3"])
def test_it_scores_trains_and_is_saved_alone(wrapper, tmp_path, score_error, train):
    model = write(wrapper, tmp_path / "source")
    for original_names in (True, False):
        model.save_pretrained(tmp_path / "source", save_original_format=original_names)
        assert score_error(tmp_path / "source", model, ROWS) < 1e-4

    train(tmp_path / "source", RECORDS, tmp_path / "adapter", *LORA)
    train(tmp_path / "source", RECORDS, tmp_path / "merged", *LORA, "--merge")
    assert "vision_config" not in json.loads((tmp_path / "merged" / "config.json").read_text())
    before, merged = model(IDS).logits, load_whole(tmp_path / "merged")(IDS).logits
    assert (merged - before).abs().max() > 0.1
    adapted = PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert (adapted(input_ids=IDS).logits - merged).abs().max() < 1e-3


@pytest.mark.parametrize("wrapper", ["gemma3", "qwen3_5"])
def test_an_adapter_of_the_whole_model_loads(wrapper, tmp_path, score_error):
    settings = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(write(wrapper, tmp_path / "source"), settings)
    model.save_pretrained(tmp_path / "adapter")
    assert score_error(tmp_path / "source", model, ROWS, "--adapter", tmp_path / "adapter") < 1e-4


def test_an_adapter_of_a_quantised_copy_suits_the_checkpoint(tmp_path, score_error, train):
    model = write("gemma3", tmp_path / "source")
    convert = [PROGRAM, "convert", tmp_path / "source", "--weights=int8", "--out", tmp_path / "q"]
    subprocess.run(convert, check=True)
    train(tmp_path / "q", RECORDS, tmp_path / "adapter", *LORA)
    adapted = PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert score_error(tmp_path / "source", adapted, ROWS, "--adapter", tmp_path / "adapter") < 1e-4


def test_an_embedder_pools_by_the_mean_and_its_adapter_loads(tmp_path, pliant, train):
    write("gemma3", tmp_path / "source")
    pairs = [{"anchor": chr(0x110 + i) * 3, "positive": chr(0x120 + i) * 2} for i in range(4)]
    train(tmp_path / "source", pairs, tmp_path / "adapter", *LORA)
    body = transformers.AutoModel.from_pretrained(tmp_path / "source")
    for folder in ("source", "adapter"):
        model = body if folder == "source" else PeftModel.from_pretrained(body, tmp_path / folder)
        (result,) = pliant("embed", tmp_path / folder, RECORDS[:1])
        wanted = model(input_ids=IDS).last_hidden_state[0].mean(0)
        assert (torch.tensor(result["embedding"]) - wanted).abs().max() < 1e-4


def test_a_classifiers_adapter_loads(tmp_path, pliant, train):
    write("qwen3_5", tmp_path / "source")
    labelled = [record | {"label": i} for i, record in enumerate(RECORDS)]
    train(tmp_path / "source", labelled, tmp_path / "adapter", "--task=classify", *LORA)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "source")
    wanted = PeftModel.from_pretrained(base, tmp_path / "adapter")(input_ids=IDS).logits[0]
    (result,) = pliant("classify", tmp_path / "adapter", RECORDS[:1])
    assert (torch.tensor(result["logits"]) - wanted).abs().max() < 1e-4
