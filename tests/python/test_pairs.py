"""Pairs of texts through pliant.lm.Tokenizer. tests/peers compares the ids with `tokenizers`."""

import pytest

import pliant
import pliant.lm


def test_a_pair_has_types_and_is_cut_to_length(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    assert pliant.lm.Tokenizer(tmp_path).max_length is None
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 6}')
    tokenizer = pliant.lm.Tokenizer(tmp_path)
    pair = tokenizer.encode_pair("a a a a", "b", max_length=tokenizer.max_length)
    assert (pair.ids, pair.type_ids, pair.full_length) == ([2, 5, 5, 3, 6, 3], [0] * 4 + [1] * 2, 8)
    assert tokenizer.encode_pair("a").ids == [2, 5, 3]
    assert tokenizer.encode_pair("a", "").ids == [2, 5, 3, 3]
    assert tokenizer.encode_pair("a", "b", post_process=False).ids == [5, 6]
    for limit in 0, 2:
        with pytest.raises(pliant.ArgumentError, match="max_length"):
            tokenizer.encode_pair("a", "b", max_length=limit)
