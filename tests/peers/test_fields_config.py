"""The table of config.json's fields, against the fields that transformers has and reads."""

import dataclasses
import inspect
import json
import re
from fnmatch import fnmatchcase

import pytest
import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    cache_utils,
    masking_utils,
    modeling_rope_utils,
    modeling_utils,
)
from transformers.models.auto import auto_factory

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"]
FAMILIES += ["gemma2", "gemma3_text", "granite", "granitemoehybrid", "olmo2", "phi3", "smollm3"]
FAMILIES += ["lfm2", "qwen3_5_text"]
ENCODERS = ["bert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta"]
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "num_key_value_heads": 2, "initializer_range": 0.5}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
READ = re.compile(r"""(?:\bconfig\.|attr\((?:self\.)?(?:layer_)?config, ")(?!json\b)(\w+)""")


def row_for(rows, scope, key):
    """The row that names a key. The last, which takes any key, does not count."""
    for row in rows[:-1]:
        if fnmatchcase(key, row["name"]) and scope in (row.get("scope") or scope).split():
            return row
    return None


def keys_read_by(*modules):
    return {key for module in modules for key in READ.findall(inspect.getsource(module))}


def fields_of(kind):
    return {field.name for field in dataclasses.fields(kind)} | set(kind.attribute_map)


def keys_of(family):
    config = AutoConfig.for_model(family)
    kind = type(config)
    model = inspect.getmodule(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind])
    fields = fields_of(kind)
    read = keys_read_by(model)
    for other in vars(inspect.getmodule(kind)).values():
        if inspect.isclass(other) and other.__module__ == kind.__module__:
            read -= fields_of(other)  # the same file may have a multimodal model
    read |= keys_read_by(modeling_utils, masking_utils, cache_utils, modeling_rope_utils)
    if family == "qwen3_5_text":  # its file has the vision model too
        others = [vars(AutoConfig.for_model(name)) for name in ("qwen3_5", "qwen3_5_vision")]
        read -= {key for other in others for key in other} - set(vars(config))
    read |= set(re.findall(r'hasattr\(config, "(\w+)"', inspect.getsource(auto_factory)))
    # Methods, and attributes of the class, are not in the file.
    read = {key for key in read if not key.startswith("_") and not hasattr(kind, key)}
    taken = re.findall(r'kwargs\.pop\("(\w+)"', inspect.getsource(PreTrainedConfig.__post_init__))
    looked_for = re.findall(r'"(\w+)" in config_dict', inspect.getsource(PreTrainedConfig))
    return fields | read | set(taken) | set(looked_for)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_field_of_a_family_has_a_row(field_table, family):
    rows, keys = field_table("config"), keys_of(family)
    assert {"transformers_weights", "auto_map", "is_causal", "per_layer_config"} <= keys
    assert sorted(key for key in keys if not row_for(rows, family, key)) == []


def test_every_parameter_of_rope_has_a_row(field_table):
    rows, source = field_table("config"), inspect.getsource(modeling_rope_utils)
    keys = set(modeling_rope_utils.RopeParameters.__annotations__)
    keys |= set(re.findall(r'rope_parameters(?:_dict)?(?:\[|\.get\()"(\w+)"', source))
    assert sorted(key for key in keys if not row_for(rows, "rope", key)) == []


def test_the_families_are_those_of_the_table(field_table):
    scopes = {word for row in field_table("config") for word in (row.get("scope") or "").split()}
    assert scopes == {*FAMILIES, *ENCODERS, "rope"}


WITHOUT_EFFECT = {
    "reorder_and_upcast_attn": True,
    "summary_type": "mean",
    "pretraining_tp": 2,
    "attention_dropout": 0.5,
    "head_dim": 4,
    "rope_theta": 7.0,
    "sliding_window": 2,
    "pad_token_id": 3,
    "bos_token_id": 4,
    "init_std": 9.0,
    "num_labels": 5,
    "classifier_dropout": 0.5,
    "use_cache": False,
    "attn_implementation": "eager",
    "chunk_size_feed_forward": 1,
    "gradient_checkpointing": True,
    "output_hidden_states": True,
    "attention_bias": True,
    "mlp_bias": True,
    "use_sliding_window": True,
    "logit_scale": 3.0,
}


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2"])
def test_fields_without_effect_have_none_in_transformers(
    field_table, score_error, tmp_path, family
):
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES)).eval()
    plain.save_pretrained(tmp_path)
    rows, path = field_table("config"), tmp_path / "config.json"
    changes = {
        key: value
        for key, value in WITHOUT_EFFECT.items()
        if (row_for(rows, family, key) or rows[-1])["use"] == rows[-1]["use"]
    }
    assert len(changes) > 10
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    changed, ids = AutoModelForCausalLM.from_pretrained(tmp_path), [5, 3, 9, 4, 7, 8]
    with torch.no_grad():
        logits = [model(torch.tensor([ids])).logits for model in (plain, changed)]
    torch.testing.assert_close(*logits)
    assert score_error(tmp_path, changed, [ids]) < 1e-4


def test_gpt2_takes_the_usual_names_of_its_sizes(score_error, tmp_path):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("gpt2", **SIZES)).save_pretrained(
        tmp_path
    )
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_attention_heads": 4}))
    reference = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert reference.config.n_head == 4
    assert score_error(tmp_path, reference, [[5, 3, 9, 4, 7, 8]]) < 1e-4
