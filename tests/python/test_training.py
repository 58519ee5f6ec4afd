"""TrainState, its step cache, and the bucket helpers."""

import numpy as np
import pytest

import pliant
from pliant import ArgumentError, TracingError, nn
from pliant.optim import SGD, AdamW


def one(value):
    return np.float32([value])


def weighted(params, x):
    return (params["w"] * x).sum(), len(x)


def test_rates_and_lengths_share_one_program():
    state = pliant.TrainState({"w": one(1)}, SGD())
    read = pliant.jit(lambda: state.params["w"] * 1)
    seen = []
    for n, rate in enumerate([0.5, 0.25, 0.125, 0], 1):
        state.set(learning_rate=rate)
        result = state.step(weighted, np.ones(n, "f4"))
        assert (result.outcome, result.targets, result.gradient_norm) == ("applied", n, 1)
        seen.append(read().item())
    assert seen == [0.5, 0.25, 0.125, 0.125] and state.get("learning_rate") == 0
    assert state.cache.info["programs"] == 1 and state.info["updates"] == 4


def test_micro_batches_are_weighted_by_their_targets():
    state = pliant.TrainState({"w": one(1)}, SGD(0.1))
    state.accumulate(weighted, one(100))
    state.discard_gradients()
    for x in [4], [2, 2, 2], []:
        result = state.accumulate(weighted, np.float32(x))
    assert (result.outcome, result.loss, state.gradient("w").item()) == ("computed", 2.5, 2.5)
    assert state.apply().outcome == "applied" and state.params["w"] == 0.75
    assert state.step(weighted, one(np.nan)).outcome == "not finite" and state.params["w"] == 0.75


def test_tied_frozen_and_grouped_parameters():
    tied = one(3)
    params = {"emb": tied, "head": tied, "fixed": [one(1)], "bias": one(0), "power": 1}
    optimizers = [SGD(1.0, where=lambda name, array: name == "bias"), SGD(0.1)]
    state = pliant.TrainState(params, optimizers, frozen=["fixed"])
    state.step(lambda p: (p["emb"] * p["head"] * p["fixed"][0] ** p["power"] + p["bias"]).sum())
    after = state.params
    assert after["emb"] is after["head"] and after["emb"] == np.float32(2.4)
    assert (after["fixed"][0], after["bias"], after["power"], tied) == (1, -1, 1, 3)
    with pytest.raises(ArgumentError, match="no parameter is named fix"):
        pliant.TrainState(params, frozen=["fix"])


def test_model_state_statistics_guards_and_arrays_from_outside():
    offset = one(10)

    def loss(params, x, scale, k):
        step = pliant.current_step()
        params["mean"][...] = x.mean()
        step.statistic("flags", pliant.array([int(step.training), k]))
        return (params["w"] * (offset + x).sum()).sum() * (scale if scale > 0 else 1)

    state = pliant.TrainState({"w": one(1), "mean": one(0)}, SGD(0.0), model_state="mean")
    result = state.step(loss, np.float32([1, 3]), 2.0, k=7)
    assert (result.loss, result.statistics["flags"].tolist()) == (48, [1, 7])
    offset += 10
    result = state.evaluate(loss, np.float32([5, 7]), -1.0, 8)
    assert (result.loss, result.statistics["flags"].tolist()) == (52, [0, 8])
    assert state.params["mean"] == 2
    assert state.step(loss, np.float32([5, 7]), -1.0, 8).loss == 52


def test_a_run_resumes_with_the_same_bits(tmp_path):
    def loss(model, x):
        return (nn.dropout(model(x), 0.5, pliant.current_step().batch_key) ** 2).mean()

    cache, x = pliant.StepCache(), np.ones((8, 3), "f4")
    first, second = (
        pliant.TrainState(nn.Linear.create(3, 2, seed), AdamW(0.1), seed=seed, cache=cache)
        for seed in (1, 2)
    )
    first.warm_up(loss, x)
    first.step(loss, x)
    first.save(tmp_path / "state", b"row\0 8")
    assert second.load(tmp_path / "state") == b"row\0 8"
    assert first.step(loss, x) == second.step(loss, x)
    assert first.params.weight.tobytes() == second.params.weight.tobytes()
    assert cache.info["misses"] == 1


def test_errors_in_a_loss_come_through_and_change_nothing():
    state = pliant.TrainState({"w": np.ones((2, 3), "f4")})
    divisors = iter([1, 0])

    def fails_the_second_time(params):
        return params["w"].sum() / (1 // next(divisors))

    def writes(params):
        params["w"] += 1

    with pytest.raises(ZeroDivisionError):
        state.step(fails_the_second_time)
    with pytest.raises(TracingError, match="model_state"):
        state.step(writes)
    with pytest.raises(ArgumentError, match=r"(?s)test_training.py.*x.shape\[1\] = 5"):
        state.step(lambda params, x: (x @ params["w"]).sum(), np.ones((1, 5), "f4"))
    with pytest.raises(RuntimeError, match="inside its own call"):
        state.step(lambda params: state.apply())
    assert state.info["steps"] == 0 and (state.params["w"] == 1).all()


def test_buckets_and_padding():
    assert pliant.choose_buckets([1, 2, 9, 10], 2) == [2, 10]
    assert pliant.bucket_for([2, 10], 3) == 10
    with pytest.raises(ArgumentError, match="11"):
        pliant.bucket_for([2, 10], 11)
    padded, mask = pliant.pad_to(np.array([[5, 6]]), [None, 3], fill=-1)
    assert (padded.tolist(), mask.tolist()) == ([[5, 6, -1]], [True, True, False])
    padded, mask = pliant.pad_records([np.ones((1, 4)), np.ones((2, 4))], [3, 2])
    assert padded.sum(-1).tolist() == [[4, 0], [4, 4], [0, 0]] == (4 * mask).tolist()
