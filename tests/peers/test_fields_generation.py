"""The table of generation_config.json's fields against transformers, and what it calls honoured."""

import fnmatch
import json
import subprocess
from collections import Counter

import pytest
import torch
from conftest import PROGRAM, run_program
from test_models import VOCABULARY, make_model, random_rows
from transformers import GenerationConfig
from transformers.generation.configuration_utils import ALL_CACHE_IMPLEMENTATIONS

NOT_ATTRIBUTES = {"_commit_hash", "force_bos_token_to_be_generated"}  # that it reads all the same
FROM_GGUF = {"xtc_probability", "mirostat"}
PROMPTS = random_rows(1, 9, 3, 20)
COMMON = {"max_new_tokens": 16, "eos_token_id": list(range(2, 22))}


@pytest.fixture(scope="module")
def rows(field_table):
    return field_table("generation")


def test_the_table_has_the_fields_of_transformers(rows):
    known = set(vars(GenerationConfig())) | NOT_ATTRIBUTES | FROM_GGUF
    names = [row["name"] for row in rows]
    assert {field for name in names for field in fnmatch.filter(known, name)} == known
    assert [name for name in names if not fnmatch.filter(known, name)] == []


@pytest.fixture(scope="module")
def model():
    return make_model("llama")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    return path


def ours(folder, settings, prompts=PROMPTS, options=()):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    results, _ = run_program("generate", folder, [{"ids": ids} for ids in prompts], *options)
    return [result["ids"] for result in results]


def generate(model, settings, prompt):
    model.generation_config = GenerationConfig(**settings)
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids))


def theirs(model, settings):
    results = []
    for prompt in PROMPTS:
        for row in generate(model, settings, prompt)[:, len(prompt) :].tolist():
            ends = [i for i, token in enumerate(row) if token in settings["eos_token_id"]]
            results.append(row[: ends[0] + 1] if ends else row)
    return results


THIRD = list(range(0, VOCABULARY, 3))
PAIRS = [[a, b] for a in range(VOCABULARY) for b in range(a % 3, VOCABULARY, 3)]
BANS = {
    "min_length": {"min_length": 14},
    "min_new_tokens": {"min_new_tokens": 9, "min_length": 30},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 1, "min_new_tokens": 15},
    "suppress_tokens": {"suppress_tokens": [*THIRD, 1000]},
    "begin_suppress_tokens": {"begin_suppress_tokens": list(range(40, VOCABULARY))},
    "bad_words_ids": {"bad_words_ids": [*([token] for token in THIRD), *PAIRS]},
}
SEARCHES = {
    "longer": {"length_penalty": 2.5},
    "unnormalised": {"length_penalty": 0.0},
    "shorter": {"length_penalty": -1.0, "early_stopping": "never"},
    "early": {"early_stopping": True},
    "never": {"early_stopping": "never", "length_penalty": 1.3},
}


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", BANS)
def test_bans(name, beams, model, folder):
    settings = COMMON | BANS[name] | {"num_beams": beams, "repetition_penalty": 1.1}
    found = ours(folder, settings)
    assert found == theirs(model, settings)
    assert found != ours(folder, settings | {name: None})


@pytest.mark.parametrize("name", SEARCHES)
def test_searches(name, model, folder):
    plain = COMMON | {"num_beams": 4, "num_return_sequences": 3}
    found = ours(folder, plain | SEARCHES[name])
    assert len(found) == 3 * len(PROMPTS)
    assert found == theirs(model, plain | SEARCHES[name])
    assert found != ours(folder, plain)


def test_options_are_the_settings_of_their_names(model, folder):
    settings = {"no_repeat_ngram_size": 2, "length_penalty": -0.5, "num_return_sequences": 2}
    settings |= {"early_stopping": "never"}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    options += ["--beams=3", "--min-tokens=6", "--suppress-tokens", ",".join(map(str, THIRD))]
    settings |= {"num_beams": 3, "min_new_tokens": 6, "suppress_tokens": THIRD}
    words = [row[1:3] for row in theirs(model, COMMON | settings)]
    options += [f"--bad-words-ids={a},{b}" for a, b in words]
    wanted = theirs(model, COMMON | settings | {"bad_words_ids": words})
    assert ours(folder, COMMON, options=options) == wanted


@pytest.mark.parametrize(
    "rules",
    [
        {"min_p": 0.2, "top_k": 0},
        {"typical_p": 0.3, "top_k": 0, "temperature": 0.7},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.15, "typical_p": 0.6}
        | {"repetition_penalty": 1.3, "suppress_tokens": THIRD, "min_new_tokens": 1},
    ],
)
def test_sampled_distribution(rules, model, folder):
    draws, settings = 4000, COMMON | rules | {"do_sample": True, "max_new_tokens": 1}
    scored = settings | {"output_scores": True, "return_dict_in_generate": True}
    shares = generate(model, scored, PROMPTS[3]).scores[0][0].softmax(-1).tolist()
    settings["num_return_sequences"] = draws
    counts = Counter(ids[0] for ids in ours(folder, settings, PROMPTS[3:], ["--seed=0"]))
    assert counts.total() == draws and 1 < len(counts) < 60
    for token, share in enumerate(shares):
        assert abs(counts[token] - draws * share) <= 4 * (draws * share * (1 - share)) ** 0.5


def test_fields_without_effect_change_nothing_in_transformers(model, folder):
    idle = {"pad_token_id": PROMPTS[1][2], "bos_token_id": 7, "decoder_start_token_id": 8}
    idle |= {"remove_invalid_values": True, "diversity_penalty": 2.0, "prefill_chunk_size": 4}
    idle |= {"top_h": 0.1, "epsilon_cutoff": 0.5, "renormalize_logits": True, "min_p": 0.9}
    plain = theirs(model, COMMON)
    for settings in idle, {"use_cache": False}, {"prompt_lookup_num_tokens": 3}:
        assert ours(folder, COMMON | settings) == theirs(model, COMMON | settings) == plain


def test_refused_fields_are_refused_by_name(rows, folder):
    ways = {"greedy": {}, "sampling": {"do_sample": True}, "beams": {"num_beams": 2}}
    refused = [row for row in rows if row["use"] == "refused"]
    assert len(refused) > 20
    for row in refused:
        way = (row["scope"] or "greedy").split()[0]
        (folder / "generation_config.json").write_text(json.dumps(ways[way] | {row["name"]: 0.5}))
        done = subprocess.run(
            [PROGRAM, "generate", folder, "--ids=1"], capture_output=True, text=True, check=False
        )
        assert done.returncode == 1 and f"json: {row['name']} is 0.5" in done.stderr


def test_the_defaults_of_transformers_are_not_refused(rows, folder):
    defaults = GenerationConfig._get_default_generation_params() | {"max_new_tokens": 2}
    for way in {}, {"do_sample": True}, {"num_beams": 2}:
        assert len(ours(folder, defaults | way)) == len(PROMPTS)
    (cache,) = (row for row in rows if row["name"] == "cache_implementation")
    assert set(ALL_CACHE_IMPLEMENTATIONS) - set(cache["harmless"].split()) == {"quantized"}
