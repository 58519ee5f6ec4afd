"""Training classifiers and embedders, against transformers, peft and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from test_encoders import FAMILIES, as_records, assert_close, column, write_tiny
from transformers import AutoModel, AutoModelForMaskedLM, AutoTokenizer
from transformers import AutoModelForSequenceClassification as Classifier

RATE, BATCH = 0.1, 3
SGD = ["--optimizer", "sgd", "--lr", RATE, "--clip", 0, "--dropout", 0, "--no-shuffle"]
SGD += ["--batch-size", BATCH, "--epochs", 2]
QWEN = {"num_key_value_heads": 1, "head_dim": 6, "pad_token_id": 1, "tie_word_embeddings": False}
SETTINGS = FAMILIES | {"qwen3": QWEN}
TEXTS = ["a b c", "d", "e f g h i j k l m n o p q", "z y", "r s t u v"]
OTHERS = ["b a", "k l m n", "p", "y z z x w", "u"]
THIRDS = ["q q", "c", "h g f", "a d j m p s", "x"]


@pytest.fixture(autouse=True)
def interpreted(request, monkeypatch):
    """Interpreting so small a model is quicker than compiling it, so only two tests compile."""
    if not request.node.name.endswith(("pytorch[bert]", "ranking_loss[bert]")):
        monkeypatch.setenv("PLIANT_CC", "no-compiler")


def follow(steps, parameters, records, loss_of, accumulate=1):
    """Takes the same steps in PyTorch, where a step's batches count by their records."""
    optimizer, wanted = torch.optim.SGD(parameters, lr=RATE), []
    for start in [*range(0, len(records), BATCH * accumulate)] * 2:
        step = records[start : start + BATCH * accumulate]
        batches = [step[i : i + BATCH] for i in range(0, len(step), BATCH)]
        loss = sum(loss_of(batch) * len(batch) for batch in batches) / len(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        wanted.append(loss.item())
    assert_close(column(steps, "loss"), np.array(wanted))


# ---- Classifiers ----


def outputs_of(model, folder, records, labels=None):
    texts = [[record[key] for record in records] for key in records[0] if key != "label"]
    inputs = AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    return model(**inputs, labels=None if labels is None else torch.tensor(labels))


def load_whole(folder):
    model, found = Classifier.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


def check_classifier(pliant, steps, model, folder, records, encode):
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def loss_of(batch):
        return outputs_of(model, folder, batch, [encode(each["label"]) for each in batch]).loss

    follow(steps, trained, records, loss_of)
    results = pliant("classify", folder, records)
    assert_close(column(results, "logits"), logits_of(model, folder, records))
    return results


@torch.no_grad()
def logits_of(model, folder, records):
    return outputs_of(model, folder, records).logits.numpy()


def labelled(labels, pairs=False):
    records = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    seconds = [{"text_pair": other} if pairs else {} for other in OTHERS]
    return [record | second for record, second in zip(records, seconds, strict=True)]


def multi_hot(names):
    return [float(name in names) for name in "xyz"]


# Each family has another kind of label. The last two are its names, and its value for PyTorch.
PROBLEMS = {
    "bert": (labelled("yxzzy", pairs=True), "single_label_classification", "xyz", "xyz".index),
    "distilbert": (
        labelled([10, 2, 2, -1, 10]),
        "single_label_classification",
        ["-1", "2", "10"],
        [-1, 2, 10].index,
    ),
    "roberta": (labelled([0.5, 2.0, -1, 0, 0.25], pairs=True), "regression", ["LABEL_0"], float),
    "xlm-roberta": (
        labelled([["z"], [], ["x", "y"], ["y"], ["z", "x"]]),
        "multi_label_classification",
        "xyz",
        multi_hot,
    ),
    "mpnet": (
        labelled([[0, 1], [1, 1], [0, 0], [0.25, 0], [1, 0]]),
        "multi_label_classification",
        ["LABEL_0", "LABEL_1"],
        lambda label: [float(value) for value in label],
    ),
    "modernbert": (
        labelled([True, False, False, True, True]),
        "single_label_classification",
        ["false", "true"],
        int,
    ),
    "qwen3": (labelled([1, 0, 2, 2, 1]), "single_label_classification", "012", int),
}


@pytest.mark.parametrize("family", PROBLEMS)
def test_a_new_classifier_follows_pytorch(pliant, train, tmp_path, family):
    base, start, out = (tmp_path / name for name in ("base", "start", "out"))
    kinds = {"bert": AutoModel, "qwen3": transformers.AutoModelForCausalLM}
    write_tiny(base, family, kinds.get(family, AutoModelForMaskedLM), **SETTINGS[family])
    records, problem, names, encode = PROBLEMS[family]
    task = ["--task", "classify"] * (family == "qwen3")
    train(base, records, start, "--steps", 0, *task)
    steps, summary = train(base, records, out, *SGD, *task)
    assert summary["compiles"] == 1
    model, saved = load_whole(start), load_whole(out)
    results = check_classifier(pliant, steps, model, out, records, encode)
    assert_close(column(results, "logits"), logits_of(saved, out, records))
    assert saved.config.architectures == [type(saved).__name__]
    assert saved.config.problem_type == problem
    assert saved.config.id2label == dict(enumerate(names))
    assert saved.config.label2id == {name: i for i, name in enumerate(names)}
    kept = {"bert": ("pooler.dense.weight", "bert."), "modernbert": ("head.dense.weight", "")}
    if family in kept:
        name, prefix = kept[family]
        first = load_file(start / "model.safetensors")[prefix + name]
        assert torch.equal(first, load_file(base / "model.safetensors")[name])


def test_a_reranker_keeps_its_head_and_loads_as_a_cross_encoder(pliant, train, tmp_path):
    base, out = tmp_path / "base", tmp_path / "out"
    model = write_tiny(base, "bert", Classifier, num_labels=1)
    model.config.problem_type = "multi_label_classification"
    records = labelled([1, 0, 0, 1, 1], pairs=True)
    steps, _ = train(base, records, out, *SGD, "--problem-type", "multi-label")
    check_classifier(pliant, steps, model, out, records, lambda label: [float(label)])
    wanted = CrossEncoder(str(out), device="cpu").predict(list(zip(TEXTS, OTHERS, strict=True)))
    assert_close(column(pliant("rerank", out, records), "score"), wanted)


def test_held_out_accuracy_is_that_of_the_logits(train, tmp_path):
    base, held_out = tmp_path / "base", tmp_path / "held.jsonl"
    model = write_tiny(base, "distilbert", Classifier, id2label=dict(enumerate("xyz")))
    best = logits_of(model, base, as_records(TEXTS)).argmax(1)
    records = labelled(["xyz"[(label + (i < 2)) % 3] for i, label in enumerate(best)])
    held_out.write_text("".join(json.dumps(record) + "\n" for record in records))
    _, summary = train(base, records, tmp_path / "out", "--steps", 0, "--eval", held_out)
    loss = outputs_of(model, base, records, ["xyz".index(each["label"]) for each in records]).loss
    assert summary["eval_accuracy"] == pytest.approx(0.6)
    assert summary["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.filterwarnings("error:.*while loading the checkpoint")
@pytest.mark.parametrize("family", ["bert", "roberta", "qwen3"])
def test_a_classifiers_adapter_follows_peft(pliant, train, tmp_path, family):
    """A masked BERT has no pooler, so the adapter must hold the one that was drawn."""
    base, start, out = (tmp_path / name for name in ("base", "start", "out"))
    kind = transformers.AutoModelForCausalLM if family == "qwen3" else AutoModelForMaskedLM
    write_tiny(base, family, kind, **SETTINGS[family])
    records, lora = labelled("yxzzy"), ["--lora", 2, "--lora-alpha", 5, "--task", "classify"]
    train(base, records, start, "--steps", 0, *lora)
    steps, _ = train(base, records, out, *SGD, *lora)
    labels = json.loads((out / "pliant_labels.json").read_text())
    assert labels.pop("version") == 1

    def load(folder):
        bare = Classifier.from_pretrained(base, **labels)
        return PeftModel.from_pretrained(bare, folder, is_trainable=True).eval()

    results = check_classifier(pliant, steps, load(start), out, records, "xyz".index)
    saved = load(out)
    assert saved.peft_config["default"].task_type == "SEQ_CLS"
    wanted = logits_of(saved, out, records)
    assert_close(column(results, "logits"), wanted)
    assert list(column(results, "label")) == ["xyz"[i] for i in wanted.argmax(1)]


def test_pefts_own_classifier_loads_on_the_bare_base(pliant, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    write_tiny(base, "bert")
    settings = LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(Classifier.from_pretrained(base, num_labels=4), settings).eval()
    model.save_pretrained(adapter)
    results = pliant("classify", base, as_records(TEXTS), "--adapter", adapter)
    assert_close(column(results, "logits"), logits_of(model, base, as_records(TEXTS)))


# ---- Embedders ----


def matches(negatives=False):
    keys = ["anchor", "positive", "negative"][: 2 + negatives]
    rows = zip(TEXTS, OTHERS, THIRDS, strict=True)
    return [dict(zip(keys, row, strict=False)) for row in rows]


def embedder(folder):
    return SentenceTransformer(str(folder), device="cpu").eval()


def check_embedder(pliant, steps, model, out, records, scale=20, prompts=(), accumulate=1):
    loss = losses.MultipleNegativesRankingLoss(model, scale=scale)

    def loss_of(batch):
        columns = {key: [record[key] for record in batch] for key in batch[0]}
        inputs = [model.preprocess(columns[key], prompt=dict(prompts).get(key)) for key in columns]
        return loss(inputs, None)

    trained = [weight for weight in model.parameters() if weight.requires_grad]
    follow(steps, trained, records, loss_of, accumulate)
    got = column(pliant("embed", out, as_records(TEXTS)), "embedding")
    assert_close(got, model.encode(TEXTS), 1e-3)
    assert_close(got, embedder(out).encode(TEXTS))


@pytest.mark.parametrize("family", SETTINGS)
def test_a_plain_model_follows_the_ranking_loss(pliant, train, tmp_path, family):
    base, out = tmp_path / "base", tmp_path / "out"
    kind = transformers.AutoModelForCausalLM if family == "qwen3" else AutoModel
    template = "{% for m in messages %}a {{ m.content }} b {% endfor %}" * (family == "qwen3")
    write_tiny(base, family, kind, template or None, **SETTINGS[family])
    records = matches(negatives=family in ("bert", "mpnet", "qwen3"))
    steps, summary = train(base, records, out, *SGD, "--scale", 3)
    assert summary["compiles"] == 1
    assert (out / "modules.json").exists()
    check_embedder(pliant, steps, embedder(base), out, records, scale=3)


def test_a_folders_modules_and_prompts_are_trained_through(pliant, train, tmp_path):
    trunk, base, out = (tmp_path / name for name in ("trunk", "base", "out"))
    write_tiny(trunk)
    torch.manual_seed(1)
    pooling = modules.Pooling(30, ("cls", "max", "mean"), include_prompt=False)
    parts = [modules.Transformer(str(trunk)), pooling, modules.Dense(90, 7), modules.Normalize()]
    prompts = {"query": "q r ", "passage": "p "}
    SentenceTransformer(modules=parts, prompts=prompts, device="cpu").save(str(base))
    records = matches(negatives=True)
    steps, _ = train(base, records, out, *SGD, "--accumulate", 2)
    by_column = {"anchor": "q r ", "positive": "p ", "negative": "p "}
    check_embedder(pliant, steps, embedder(base), out, records, prompts=by_column, accumulate=2)
    assert embedder(out).prompts["passage"] == "p "


@pytest.mark.filterwarnings("error:.*while loading the checkpoint")
@pytest.mark.parametrize("family", ["mpnet", "qwen3"])
def test_an_embedders_adapter_follows_peft(pliant, train, tmp_path, family):
    base, start, out = (tmp_path / name for name in ("base", "start", "out"))
    kind = transformers.AutoModelForCausalLM if family == "qwen3" else AutoModel
    write_tiny(base, family, kind, **SETTINGS[family])
    train(base, matches(), start, "--steps", 0, "--lora", 2)
    steps, _ = train(base, matches(), out, *SGD, "--lora", 2, "--scale", 5)
    model = embedder(base)
    adapted = PeftModel.from_pretrained(model[0].auto_model, start, is_trainable=True).eval()
    assert adapted.peft_config["default"].task_type == "FEATURE_EXTRACTION"
    check_embedder(pliant, steps, model, out, matches(), scale=5)
