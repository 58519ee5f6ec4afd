"""Embedding, reranking and classifying through the binding."""

import json
import pathlib

import numpy as np
import pytest

import pliant

TOKENIZER = pathlib.Path(__file__).parents[1] / "data/tokenizers/byte_level.json"
TEXTS = ["bees", "21 sea", "bees 21 sea bees"]


def tiny(folder, labels):
    tokenizer = json.loads(TOKENIZER.read_text("utf-8")) | {"post_processor": None}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"model_type": "bert", "vocab_size": 300, "hidden_size": 6, "intermediate_size": 5}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 1}
    config |= {"architectures": ["BertForSequenceClassification"]}
    (folder / "config.json").write_text(json.dumps(config | {"id2label": dict(enumerate(labels))}))
    return pliant.lm.load(folder, from_scratch=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("model"), ["no", "yes"])


def test_any_source_gives_the_same_rows(model, tmp_path):
    wanted = model.embed(TEXTS)
    assert (wanted.shape, wanted.dtype, model.throughput["records"]) == ((3, 6), np.float32, 3)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    sources = [
        iter(TEXTS),
        np.array(TEXTS),
        tmp_path / "texts.txt",
        [model.tokenizer.encode(text) for text in TEXTS],
        pliant.lm.Data([{"body": text} for text in TEXTS], columns="body"),
    ]
    for source in sources:
        np.testing.assert_array_equal(model.embed(source, batch_size=2), wanted)
    np.testing.assert_array_equal(model.embed(TEXTS[1]), wanted[1])
    assert model.embed([]).shape == (0, 6)


def test_options_reach_the_library(model):
    whole = model.embed("bees 21")
    np.testing.assert_array_equal(model.embed(" 21", prompt="bees"), whole)
    cut = model.embed("bees 21", dimensions=2, normalize=True)
    np.testing.assert_allclose(cut, whole[:2] / np.linalg.norm(whole[:2]), rtol=1e-6)
    with pytest.raises(pliant.ArgumentError, match="record 1: the record has 3 tokens"):
        model.embed([[1], [1, 2, 3]], max_length=2)
    np.testing.assert_array_equal(
        model.embed([[1, 2, 3]], max_length=2, truncate=True), model.embed([[1, 2]])
    )
    with pytest.raises(TypeError, match="truncation"):
        model.embed("bees", truncation=True)


def test_labels_go_with_logits(model):
    pairs = [("bees", text) for text in TEXTS]
    labels, logits = model.classify(pairs)
    assert model.labels == ["no", "yes"]
    assert list(labels) == [model.labels[i] for i in logits.argmax(1)]
    np.testing.assert_array_equal(model.rerank("bees", TEXTS), logits)
    one = model.classify("bees")
    assert type(one.label) is str and one.logits.shape == (2,)
    assert model.classify([]).label.shape == (0,)


def test_one_label_gives_one_score_for_each_text(tmp_path):
    model = tiny(tmp_path, ["fit"])
    scores = model.rerank("sea", TEXTS)
    logits = model.classify([["sea", text] for text in TEXTS]).logits
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits[:, 0])), rtol=1e-5)
    np.testing.assert_array_equal(model.rerank(None, [("sea", text) for text in TEXTS]), scores)
    assert model.rerank("sea", TEXTS[0]) == scores[0]


def test_training_gives_an_adapted_encoder_a_head_or_makes_it_an_embedder(tmp_path, monkeypatch):
    monkeypatch.setenv("PLIANT_CC", "no-compiler")
    tiny(tmp_path, ["unused"])
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("ForSequenceClassification", "Model"))
    pliant.lm.load(tmp_path, from_scratch=True).save(tmp_path / "base")
    model, seen = pliant.lm.load(tmp_path / "base"), []
    model.add_adapter(2)
    records = [{"text": text, "label": label} for text, label in zip(TEXTS, "bab", strict=True)]
    options = {"steps": 40, "learning_rate": 0.05, "dropout": 0}
    summary = model.train(
        records, held_out=records, on_accuracy=lambda *news: seen.append(news), **options
    )
    assert seen[-1] == (40, 1) and summary["eval_accuracy"] == 1
    assert model.labels == ["a", "b"] and list(model.classify(TEXTS).label) == list("bab")
    model.save(tmp_path / "adapter")
    again = pliant.lm.load(tmp_path / "adapter")
    np.testing.assert_array_equal(again.classify(TEXTS).logits, model.classify(TEXTS).logits)

    model = pliant.lm.load(tmp_path / "base")
    pairs = [{"anchor": "bees", "positive": "21 sea"}, {"anchor": "sea", "positive": "bees 21"}]
    summary = model.train(pairs, task="embed", scale=5, query_prompt="", held_out=pairs, **options)
    assert summary["eval_loss"] < summary["initial_eval_loss"] / 2
    with pytest.raises(pliant.ArgumentError, match="problem type is for a classifier"):
        model.train(pairs, problem_type="regression")
