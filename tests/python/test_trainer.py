"""`Model.trainer`: what the binding adds to the C library, and compiled programs' bits."""

import json

import numpy as np
import pytest

import pliant

CONFIG = {"model_type": "llama", "vocab_size": 50, "hidden_size": 32, "intermediate_size": 40}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
RECORDS = [[1, 2, 3, 4, 5], [1, 2, 3, 9], [7, 8]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    blank, folder = tmp_path_factory.mktemp("blank"), tmp_path_factory.mktemp("model")
    (blank / "config.json").write_text(json.dumps(CONFIG))
    pliant.lm.load(blank, from_scratch=True).save(folder)
    return folder


@pytest.fixture
def model(folder):
    return pliant.lm.load(folder)


def scores(model, records=RECORDS):
    return [row.tolist() for row in model.score(records)]


def test_weights_scale_the_cross_entropy_with_one_compile(model):
    trainer, before = model.trainer(learning_rate=1e-2), scores(model)
    compiles = pliant.stats()["compiles"]
    weights = [[0, -1, 2, 0.5], np.array([1, 0, 3]), None]
    result = trainer.step([{"ids": x, "weights": w} for x, w in zip(RECORDS, weights, strict=True)])
    assert result.logprobs == before != scores(model)
    flat = np.concatenate(before)
    assert result.loss == pytest.approx(-np.mean(flat * [0, -1, 2, 0.5, 1, 0, 3, 1]), rel=1e-5)
    assert (result.step, result.outcome, result.targets) == (1, "applied", 8)

    assert trainer.step([list(range(40))] * 20, learning_rate=0).learning_rate == 0
    assert trainer.step([[3]]).logprobs == [[]]
    assert trainer.step([]).outcome == "no targets"
    assert (trainer.steps, pliant.stats()["compiles"]) == (4, compiles + 1)


def own_layer(step, x):
    q, k, v = (step.linear(name, x, 32).reshape(-1, 2, 16) for name in "qkv")
    return x + step.cache.attention("layer", q, k, v).reshape(-1, 32)


@pytest.mark.parametrize("kind", ["f32", "bf16 with LoRA", "defined"])
def test_sampled_tokens_have_the_trainers_bits(kind, folder):
    if kind == "defined":
        sizes = {"vocabulary": 50, "width": 32, "context": 512}
        model = pliant.lm.define(own_layer, from_scratch=True, compute="bf16", **sizes)
    else:
        precision = {} if kind == "f32" else {"weights": "bf16", "compute": "bf16"}
        model = pliant.lm.load(folder, **precision)
    if "LoRA" in kind:
        model.add_adapter(rank=2)
    trainer = model.trainer(learning_rate=1e-2, batch_size=3)
    for step, length in enumerate([1, 9, 254]):  # the last crosses a tile of attention's keys
        prompt = [7 * i % 50 for i in range(length)]
        sampling = {"temperature": 1, "max_tokens": 6, "seed": step, "logprobs": True}
        (group,) = model.generate([prompt], num_return_sequences=4, **sampling)
        result = trainer.step([prompt + sample.ids for sample in group])
        assert [row[length - 1 :] for row in result.logprobs] == [x.logprobs for x in group]


def test_a_loss_takes_the_records_fields_by_name(folder):
    def loss(logprobs, mask, scale, by_token, by_target, shift=1.0):
        return -(logprobs * (mask * scale[:, None] + by_token + by_target)).sum() * shift

    def run(make, *given):
        model = pliant.lm.load(folder)
        trainer = model.trainer(learning_rate=1e-2, optimizer="sgd", clip_norm=0, batch_size=2)
        losses = [trainer.step([make(x) for x in RECORDS[:n]], *given).loss for n in (3, 1, 2)]
        return losses, np.concatenate(scores(model))

    def with_fields(ids):
        fields = {"scale": ids[0], "by_token": ids[1:], "by_target": [3] * (len(ids) - 2)}
        return {"ids": ids, "completion_mask": [0, 0] + [1] * (len(ids) - 2)} | fields

    def by_hand(logprobs, weights):
        return -(logprobs * weights).sum()

    def with_weights(ids):
        return {"ids": ids, "weights": [ids[1], *(x + ids[0] + 3 for x in ids[2:])]}

    wanted_losses, wanted = run(with_weights, by_hand)
    traces = pliant.stats()["traces"]
    losses, found = run(with_fields, loss)
    assert pliant.stats()["traces"] == traces + 1
    assert losses == wanted_losses
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("records", "loss", "message"),
    [
        ([{"ids": [1, 2, 3], "weights": [1, 1, 1]}], None, "has 3 weights, and needs 2"),
        ([{"ids": [1, 2, 3], "weights": []}], None, "has 0 weights, and needs 2"),
        ([{"ids": [1, 2, 3], "weights": 2}], None, "must be a list"),
        ([{"ids": [1, 2], "weights": ["x"]}], None, "must hold numbers"),
        ([{"ids": [1, 2], "weights": [float("inf")]}], None, "inf at index 0"),
        ([{"ids": [1, 2], "weights": [1]}], lambda logprobs: logprobs.sum(), "not both"),
        ([[1, 2], [1, 99]], None, "99"),
        ([{"ids": [1, 2], "old": 1}, [1, 2]], lambda logprobs, old: 0, "record 1 has none"),
        ([{"ids": [1, 2], "old": [1, 2]}], lambda logprobs, old: 0, "each of the 1 targets"),
        ([[1, 2]], lambda logprobs: logprobs, "scalar"),
        ([[1, 2]], lambda logprobs: 1 / 0, "division"),
    ],
)
def test_a_bad_step_changes_nothing(model, records, loss, message):
    trainer, before = model.trainer(learning_rate=1), scores(model)
    with pytest.raises((pliant.Error, TypeError, ZeroDivisionError), match=message):
        trainer.step(records, loss)
    assert (trainer.steps, scores(model)) == (0, before)


def test_it_resumes_with_its_adapter_and_its_options(folder, model, tmp_path):
    base = scores(model)
    model.add_adapter(rank=2)
    with model.trainer(learning_rate=1e-2, warmup=3) as trainer:
        for _ in range(2):
            trainer.step(RECORDS)
        trainer.save(tmp_path)
        wanted = [trainer.step(RECORDS).logprobs for _ in range(2)]
    with pytest.raises(ValueError, match="closed"):
        trainer.step(RECORDS)
    again = pliant.lm.load(folder).trainer(folder=tmp_path, resume=True)
    assert [again.step(RECORDS).logprobs for _ in range(2)] == wanted
    assert again.logprobs(RECORDS, reference=True) == base != again.logprobs(RECORDS)


def test_options_of_a_whole_run_are_refused(model):
    with pytest.raises(TypeError, match="epochs"):
        model.trainer(epochs=2)
    with pytest.raises(pliant.ArgumentError, match="shuffle"):
        model.trainer(shuffle=True)
