"""The targets of records."""

import pathlib

import pytest

import pliant

FOLDER = pathlib.Path(__file__).parents[1] / "data/records"


def chat(answer):
    turns = [("human", "q"), ("gpt", answer)]
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


def learned(tokenizer, records):
    """The text of each record's targets."""
    return [
        tokenizer.decode(
            [i for i, target in zip(each.ids, each.targets, strict=True) if target],
            keep_special=True,
        )
        for each in tokenizer.targets(records)
    ]


def test_targets_are_those_of_training():
    tokenizer = pliant.lm.Tokenizer(FOLDER)
    masked = {"input_ids": [70, 71, 72], "labels": [-100, -100, 72]}
    records = [[], "a</s>", {"prompt": "Sky:", "completion": 7}, chat("a"), masked]
    assert learned(tokenizer, records) == ["", " a</s>", "7</s>", "a<end>\n", "c"]
    assert tokenizer.targets([masked]) == [pliant.lm.Example([70, 71, 72], [False, False, True])]


def test_a_lossy_template_needs_consent():
    tokenizer, records = pliant.lm.Tokenizer(FOLDER), [chat("<think>T</think>A")]
    with pytest.raises(pliant.Error, match="leaves out the reasoning of message 2"):
        tokenizer.targets(records)
    assert learned(tokenizer, pliant.lm.Data(records, template_as_is=True)) == ["A<end>\n"]
