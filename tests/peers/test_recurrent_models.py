"""LFM2 and Qwen3.5, as tiny random models, against transformers and peft."""

import copy
import json
import subprocess

import gguf
import pytest
import torch
from conftest import PROGRAM, run_program
from decoder_checks import check_full_training, check_lora, largest_gap, randomized
from gguf_models import finish
from test_models import SHARED, random_rows
from test_training import load_whole
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SIZES = SHARED | {"hidden_size": 42, "intermediate_size": 50, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 3, "num_key_value_heads": 1, "max_position_embeddings": 128}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 16}
DELTA |= {"linear_key_head_dim": 7, "linear_value_head_dim": 5, "full_attention_interval": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}

# The part of a name before any dash is the model_type.
MODELS = {
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 7, "block_ffn_dim_multiplier": 1.3},
    "lfm2-options": {
        "layer_types": ["conv", "conv", "full_attention"],
        "conv_bias": True,
        "conv_L_cache": 5,
        "norm_eps": 0.1,
        "head_dim": 6,
        "block_auto_adjust_ff_dim": False,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0},
    },
    "qwen3_5_text": DELTA,
    "qwen3_5_text-options": DELTA
    | {
        "layer_types": ["full_attention", "linear_attention", "linear_attention"],
        "linear_conv_kernel_dim": 2,
        "linear_num_value_heads": 2,
        "attention_bias": True,
        "hidden_act": "gelu",
        "rms_norm_eps": 0.1,
        "tie_word_embeddings": True,
        "rope_parameters": YARN
        | {"rope_theta": 50.0, "partial_rotary_factor": 0.75, "mrope_section": [2, 2, 2]},
    },
}
FAMILIES = ["lfm2", "qwen3_5_text"]


def with_slow_decay(model):
    """The rates of decay are low enough that old tokens matter."""
    for key, weight in randomized(model).named_parameters():
        if key.endswith("A_log"):
            weight.data -= 2
    return model


def make_config(name, **changes):
    return AutoConfig.for_model(name.split("-")[0], **SIZES | copy.deepcopy(MODELS[name]) | changes)


def make_model(name, **changes):
    config = make_config(name, **changes)
    return with_slow_decay(AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def edit_config(folder, changes, removed=()):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in removed}))


def records_of(rows):
    return [{"ids": row} for row in rows]


@pytest.mark.parametrize("name", MODELS)
def test_scores_and_tokens_in_any_batch_or_chunk(name, tmp_path, pliant, score_error, continuation):
    model = make_model(name)
    model.save_pretrained(tmp_path)
    rows = random_rows(128, 2, 33, 1, 70)
    assert score_error(tmp_path, model, rows) < 1e-4
    scores = [
        [result["logprobs"] for result in pliant("score", tmp_path, records_of(rows), *options)]
        for options in ([], ["--chunk=1", "--batch-size=1"], ["--chunk=13", "--threads=3"])
    ]
    assert scores[0] == scores[1] == scores[2]

    prompts = [rows[0][:40], rows[0][:30] + rows[1], rows[3]]
    for beams in [1, 3] if name == "qwen3_5_text" else [1]:
        options = ["--max-tokens=12", "--chunk=9", f"--beams={beams}"]
        results = pliant("generate", tmp_path, records_of(prompts), *options)
        wanted = [continuation(model, ids, max_new_tokens=12, num_beams=beams) for ids in prompts]
        assert [result["ids"] for result in results] == wanted


@pytest.mark.parametrize(
    ("name", "changes", "removed"),
    [
        (
            "lfm2",
            {"block_ff_dim": 50, "intermediate_size": 9, "tie_embedding": True},
            ["layer_types", "rope_parameters", "norm_eps", "conv_L_cache"],
        ),
        (
            "qwen3_5_text",
            {"full_attention_interval": 2},
            ["layer_types", "rope_parameters", "partial_rotary_factor", "rms_norm_eps"],
        ),
    ],
)
def test_older_and_absent_keys(name, changes, removed, tmp_path, score_error):
    make_model(name).save_pretrained(tmp_path)
    edit_config(tmp_path, changes | {"tie_word_embeddings": False}, removed)
    assert score_error(tmp_path, load_whole(tmp_path), random_rows(40)) < 1e-4


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
        ("lfm2", "full_attn_idxs", "all"),
        ("lfm2", "partial_rotary_factor", 0.5),
        ("lfm2", "conv_L_cache", 0),
        ("qwen3_5_text", "linear_num_value_heads", 5),
        ("qwen3_5_text", "layer_types", ["conv"] * 3),
    ],
)
def test_refusals_name_the_key(name, key, value, tmp_path):
    make_config(name).save_pretrained(tmp_path)
    edit_config(tmp_path, {key: value})
    words = [PROGRAM, "score", tmp_path, "--data", "-"]
    done = subprocess.run(words, input='{"ids": [1]}', capture_output=True, text=True, check=False)
    assert done.returncode != 0 and key in done.stderr


def test_the_text_part_of_a_multimodal_checkpoint(tmp_path, score_error):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": SIZES["hidden_size"], "num_position_embeddings": 4}
    text = make_config("qwen3_5_text").to_dict()
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    model = with_slow_decay(AutoModelForImageTextToText.from_config(config, dtype=torch.float32))
    model.save_pretrained(tmp_path)
    assert score_error(tmp_path, model, random_rows(40, 3)) < 1e-4


# ---- Training ----


@pytest.mark.parametrize("name", ["lfm2-options", "qwen3_5_text"])
def test_full_training(name, tmp_path):
    check_full_training(make_model(name), tmp_path)


@pytest.mark.parametrize("name", FAMILIES)
def test_lora(name, tmp_path):
    check_lora(make_model(name, num_hidden_layers=2), tmp_path)


def test_weights_from_scratch(tmp_path, train):
    config = make_config("qwen3_5_text", linear_num_value_heads=200, initializer_range=0.3)
    config.save_pretrained(tmp_path / "config")
    train(tmp_path / "config", [{"ids": [1, 2]}], tmp_path / "out", "--from-scratch", "--steps=0")
    ours = load_whole(tmp_path / "out").state_dict()
    torch.manual_seed(0)
    for key, theirs in AutoModelForCausalLM.from_config(config).state_dict().items():
        found, wanted = (x.exp() / 16 if "A_log" in key else x for x in (ours[key], theirs))
        assert found.std().item() == pytest.approx(wanted.std().item(), rel=0.15), key
        assert found.mean().item() == pytest.approx(wanted.mean().item(), abs=0.08), key


# ---- Quantised weights and GGUF ----

WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
IN_BLOCKS = {
    "lfm2": WHOLE_BLOCKS | {"block_auto_adjust_ff_dim": False},
    "qwen3_5_text": WHOLE_BLOCKS | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
}


@pytest.mark.parametrize(("name", "weights"), [("lfm2", "bf16"), ("qwen3_5_text", "int8")])
def test_rounded_weights(name, weights, tmp_path, pliant, score_error):
    model = make_model(name, **IN_BLOCKS[name])
    model.save_pretrained(tmp_path)
    rows, option = random_rows(50, 9), f"--weights={weights}"
    assert 1e-4 < score_error(tmp_path, model, rows, option) < 0.5
    whole = pliant("score", tmp_path, records_of(rows), option)
    assert pliant("score", tmp_path, records_of(rows), option, "--chunk=1") == whole


# Newer files have each of these pairs as one matrix.
MERGED = {"attn_qkv_gate": ["attn_qkv", "attn_gate"], "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"]}


def as_in_gguf(config, key, weight):
    """Qwen3.5's tensors, with the value heads that share a key head taken in turn."""
    if "linear_attn" not in key:
        return weight + 1 if key.endswith("norm.weight") else weight
    if ".norm." in key:
        return weight
    keys = config.linear_num_key_heads
    heads = torch.arange(config.linear_num_value_heads).reshape(keys, -1).T.flatten()
    size = config.linear_value_head_dim
    elements = (heads[:, None] * size + torch.arange(size)).flatten()
    first = 2 * keys * config.linear_key_head_dim
    if "out_proj" in key:
        return weight[:, elements]
    if "qkv" in key or "conv1d" in key:
        return torch.cat([weight[:first], weight[first + elements]])
    weight = weight[elements if "proj_z" in key else heads]
    return -weight.exp() if "A_log" in key else weight


def write_settings(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "lfm2":
        heads = config.num_key_value_heads
        writer.add_head_count_kv([0 if kind == "conv" else heads for kind in config.layer_types])
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_shortconv_l_cache(config.conv_L_cache)
        return
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(DELTA["full_attention_interval"])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


@pytest.mark.parametrize(
    ("name", "kind"), [("lfm2", "Q8_0"), ("qwen3_5_text", "F32"), ("qwen3_5_text", "Q8_0")]
)
def test_gguf(name, kind, tmp_path, score_error):
    sizes = IN_BLOCKS[name] if kind == "Q8_0" else {}
    model, kind = make_model(name, **sizes), gguf.GGMLQuantizationType[kind]
    architecture, path = "lfm2" if name == "lfm2" else "qwen35", tmp_path / "model.gguf"
    writer = gguf.GGUFWriter(path, architecture)
    write_settings(writer, model.config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 3)
    tensors = {}
    for key, parameter in model.named_parameters():
        weight, own = parameter.data, kind if parameter.dim() == 2 else kind.F32
        weight[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), own), own))
        stored = weight if name == "lfm2" else as_in_gguf(model.config, key, weight)
        tensor = names.get_name(key.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        tensors[tensor] = (stored[:, 0] if stored.dim() == 3 else stored).contiguous(), own
    for merged, parts in MERGED.items() if name != "lfm2" else ():  # in the first layer alone
        halves = [tensors.pop(f"blk.0.{part}.weight")[0] for part in parts]
        tensors[f"blk.0.{merged}.weight"] = torch.cat(halves), kind
    for tensor, (stored, own) in tensors.items():
        writer.add_tensor(tensor, gguf.quantize(stored.numpy(), own), raw_dtype=own)
    finish(writer)
    assert score_error(path, model, random_rows(50, 9), "--compute=f32", "--kv=f32") < 1e-4

    run_program("train", path, [{"ids": [1, 2]}], "--out", tmp_path / "out", "--steps=0")
    assert largest_gap(load_whole(tmp_path / "out"), model) < 1e-4
