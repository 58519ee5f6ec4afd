"""Adapters with whole modules, and merging them, through the binding."""

import json

import numpy as np
import pytest

import pliant

IDS = [[3, 1, 4, 1, 5]]


def test_an_adapter_with_whole_modules_is_saved_and_merged(tmp_path):
    config = {"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": True}
    blank, base, adapter = tmp_path / "blank", tmp_path / "base", tmp_path / "adapter"
    blank.mkdir()
    (blank / "config.json").write_text(json.dumps(config))
    pliant.lm.convert(blank, base, from_scratch=True)

    model = pliant.lm.load(base)
    model.add_adapter(
        2, targets=["v_proj"], dropout=0.5, modules_to_save=["lm_head"], ensure_weight_tying=True
    )
    assert model.info["adapter_parameters"] == 2 * (8 + 8) + 8 * 8
    model.train(IDS, steps=3, learning_rate=0.1, folder=adapter)
    saved = json.loads((adapter / "adapter_config.json").read_text())
    assert saved["lora_dropout"] == 0.5 and saved["ensure_weight_tying"]

    pliant.lm.merge(adapter, tmp_path / "merged")
    np.testing.assert_allclose(
        pliant.lm.load(tmp_path / "merged").score(IDS)[0], model.score(IDS)[0], atol=1e-5
    )
    pliant.lm.merge(base, tmp_path / "half", adapter=adapter, weights="bf16")
    assert pliant.lm.load(tmp_path / "half").info["weights"] == "bf16"
    with pytest.raises(pliant.ArgumentError, match="new or empty"):
        pliant.lm.merge(adapter, base)
