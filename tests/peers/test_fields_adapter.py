"""The table of adapter_config.json's fields, against peft's LoraConfig."""

import dataclasses
import json
import subprocess
import typing

import pytest
from conftest import PROGRAM
from peft import LoraConfig, PeftModel
from test_adapters import gap, load_base, rows_for, write_adapter, write_base

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RETIRED = {"merge_weights"}  # early versions of peft wrote it


def test_the_table_has_the_fields_of_peft(field_table):
    names = [row["name"] for row in field_table("adapter")]
    assert names[-1] == "*"
    assert sorted(names[:-1]) == sorted({f.name for f in dataclasses.fields(LoraConfig)} | RETIRED)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    source = write_base("untied", folder / "source")
    model = write_adapter(source, folder / "adapter")
    return source, folder / "adapter", model


@pytest.fixture
def merge_with(folders, tmp_path):
    """Merges the adapter with one setting changed, which stays so until the next call."""
    path = folders[1] / "adapter_config.json"
    original = path.read_text()

    def run(key, value):
        path.write_text(json.dumps({**json.loads(original), key: value}))
        words = [PROGRAM, "merge", folders[1], "--out", tmp_path / f"{key}-{value}"]
        return subprocess.run(words, capture_output=True, text=True, check=False)

    yield run
    path.write_text(original)


def test_refused_fields_are_named(field_table, merge_with):
    for row in field_table("adapter"):
        if row["use"] == "refused":
            key = row["name"].replace("*", "next_years_variant")
            done = merge_with(key, "on")
            assert done.returncode == 1 and f'{key} is "on"' in done.stderr


def test_accepted_starts_leave_the_base_alone(folders, merge_with):
    source, adapter, model = folders
    (field,) = (f for f in dataclasses.fields(LoraConfig) if f.name == "init_lora_weights")
    hint = eval(field.type, {"Literal": typing.Literal})
    accepted = []
    for start in typing.get_args(typing.get_args(hint)[1]):
        if merge_with(field.name, start).returncode == 0:
            accepted.append(start)
            if start != "orthogonal":  # peft wants an even rank for it
                loaded = PeftModel.from_pretrained(load_base(source), adapter)
                assert gap(loaded, model, rows_for(None)) == 0
    assert sorted(accepted) == ["eva", "gaussian", "mica", "nora", "orthogonal"]


def test_fields_without_effect_have_none_in_peft(field_table, folders, merge_with):
    source, adapter, model = folders
    values = {"megatron_core": "other", "qalora_group_size": 3, "peft_version": "0.19.0"}
    values |= {"auto_mapping": {"base_model_class": "X"}, "loftq_config": {"loftq_bits": 4}}
    values |= {"inference_mode": False, "fan_in_fan_out": True, "merge_weights": True}
    values |= {"eva_config": {"rho": 1.5}, "runtime_config": {"ephemeral_gpu_offload": True}}
    values |= {"corda_config": {"verbose": True}, "astra_config": {"verbose": True}}
    values |= {"lora_ga_config": {"stable_gamma": 4}}
    rows = field_table("adapter")
    assert values.keys() == {r["name"] for r in rows if r["use"] not in ("honoured", "refused")}
    for key, value in values.items():
        assert merge_with(key, value).returncode == 0
        loaded = PeftModel.from_pretrained(load_base(source), adapter)
        assert gap(loaded, model, rows_for(None)) == 0, key
