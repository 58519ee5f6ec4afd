"""Gemma, Phi-3, Granite, OLMo 2 and SmolLM3 against transformers."""

import json
import subprocess

import pytest
from conftest import PROGRAM
from decoder_checks import (
    LENGTHS,
    InferenceChecks,
    check_full_training,
    check_lora,
    largest_gap,
    tiny_decoder,
)
from gguf_models import write_gguf
from test_models import random_rows, rope
from test_training import load_whole
from transformers import AutoModelForCausalLM

# Numbers that f32 holds exactly give a GGUF file the folder's program, which saves compiling.
EXACT = {"rms_norm_eps": 2**-6}
GEMMA = {"head_dim": 10, "query_pre_attn_scalar": 10, "sliding_window": 9}
LINEAR = {"rope_type": "linear", "factor": 3.0}
FACTORS = {"short_factor": [1.0, 1.5, 2.0], "long_factor": [1.25, 4.0, 9.0]}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.125}
GRANITE |= {"residual_multiplier": 0.375, "logits_scaling": 0.75}
MODELS = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA
    | {"attention_bias": True, "layer_types": ["sliding_attention", "full_attention"]}
    | {
        "rope_parameters": {
            "full_attention": LINEAR | {"rope_theta": 900.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        }
    },
    "granite": GRANITE | {"mlp_bias": True, "tie_word_embeddings": True},
    "olmo2": {"head_dim": 14, "attention_bias": True},
    "phi3": {"sliding_window": 45, "original_max_position_embeddings": 32, "intermediate_size": 37}
    | rope("longrope", partial_rotary_factor=0.5, attention_factor=1.25, **FACTORS),
    "smollm3": {"no_rope_layers": [0, 1], "mlp_bias": True},
}


def make_model(family, **changes):
    return tiny_decoder(family, EXACT | MODELS[family] | changes)


class TestInference(InferenceChecks):
    @pytest.fixture(params=MODELS)
    def model(self, request):
        return make_model(request.param)

    def test_gguf(self, model, tmp_path, score_error):
        write_gguf(tmp_path / "x.gguf", model)
        assert score_error(tmp_path / "x.gguf", model, random_rows(*LENGTHS)) < 1e-4


@pytest.mark.parametrize("family", MODELS)
def test_full_training(family, tmp_path):
    check_full_training(make_model(family), tmp_path)


@pytest.mark.parametrize("family", ["gemma2", "phi3"])
def test_lora(family, tmp_path):
    check_lora(make_model(family), tmp_path)


@pytest.mark.parametrize(("family", "weights"), [("gemma3_text", "int8"), ("phi3", "int4")])
def test_quantized_weights(family, weights, tmp_path, score_error):
    """Its equal in transformers has the rounded weights, which `convert` decodes."""
    source, packed, decoded = (tmp_path / name for name in ("source", "packed", "decoded"))
    model = make_model(family)
    model.save_pretrained(source)
    for given, out, kind in ((source, packed, weights), (packed, decoded, "f32")):
        subprocess.run([PROGRAM, "convert", given, "--out", out, "--weights", kind], check=True)
    rounded, options = load_whole(decoded), ["--weights", weights, "--compute=f32", "--kv=f32"]
    assert largest_gap(rounded, model) > 1e-3
    assert score_error(source, rounded, random_rows(70, 9), *options) < 1e-4


def test_granite_4_of_attention_alone(tmp_path, score_error):
    settings = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "mamba_n_heads": 4}
    settings |= {"shared_intermediate_size": 37, "position_embedding_type": "rope"}
    model = tiny_decoder("granitemoehybrid", GRANITE | settings)
    model.save_pretrained(tmp_path)
    assert score_error(tmp_path, model, random_rows(70, 9)) < 1e-4


@pytest.mark.parametrize("family", MODELS)
def test_a_gguf_model_is_saved_for_transformers(family, tmp_path):
    model = make_model(family)
    write_gguf(tmp_path / "x.gguf", model)
    subprocess.run([PROGRAM, "convert", tmp_path / "x.gguf", "--out", tmp_path / "out"], check=True)
    assert largest_gap(load_whole(tmp_path / "out"), model) < 1e-4


ABSENT = object()
OLDER_GEMMA = {"rope_parameters": ABSENT, "layer_types": ABSENT, "sliding_window_pattern": 2}
OLDER_PHI = {"rope_parameters": ABSENT, "partial_rotary_factor": 0.5, "rope_theta": 300.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.0}

# The part of a name before any dash is the model_type.
EDITS = {
    "gemma2-no-caps": {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    | {"query_pre_attn_scalar": 3, "hidden_activation": "relu", "hidden_act": "silu"},
    "gemma3_text-older": OLDER_GEMMA
    | {"rope_theta": 700.0, "rope_local_base_freq": 30.0, "rope_scaling": LINEAR},
    "gemma3_text-default-rope": OLDER_GEMMA | {"attn_logit_softcapping": 0.5},
    "gemma3_text-both-layouts": {"rope_scaling": YARN, "original_max_position_embeddings": 8},
    "phi3-su": OLDER_PHI | {"rope_scaling": FACTORS | {"type": "su", "attention_factor": 1.25}},
    "phi3-yarn": OLDER_PHI | {"rope_scaling": FACTORS | {"type": "yarn"}},
    "smollm3-interval": {"no_rope_layers": ABSENT, "no_rope_layer_interval": 2}
    | {"layer_types": ABSENT, "use_sliding_window": True, "sliding_window": 9},
}


@pytest.mark.parametrize("name", EDITS)
def test_other_ways_to_write_a_configuration(name, tmp_path, score_error):
    make_model(name.split("-")[0]).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    edited = json.loads(path.read_text()) | EDITS[name]
    path.write_text(
        json.dumps({key: value for key, value in edited.items() if value is not ABSENT})
    )
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert score_error(tmp_path, reference, random_rows(70, 9)) < 1e-4
