"""Entries of a TrainState's tree that share memory, and what it does unasked."""

import ml_dtypes
import numpy as np
import pytest

import pliant
from pliant.optim import SGD


def product(params):
    return (params["a"] * params["b"]).sum()


def test_views_of_the_same_elements_are_one_parameter():
    w = np.float32([3])
    state = pliant.TrainState({"a": w[:], "b": w[::-1]}, SGD(0.1))
    state.step(product)
    assert state.params["a"] == state.params["b"] == np.float32(2.4) and w == 3


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16])
def test_what_is_said_of_one_name_holds_for_the_other(dtype):
    w = np.ones((2, 3), dtype)[:, ::2]
    params = {"a": w[:], "b": w[:], "c": np.ones(5, dtype)}
    assert pliant.TrainState(params).info["trained_elements"] == 9
    assert pliant.TrainState(params, frozen=["b"]).info["trained_elements"] == 5
    takers = [SGD(where=lambda name, _: name in "bc")]
    assert pliant.TrainState(params, takers).info["trained_elements"] == 9


W = np.ones((4, 4), "f4")


@pytest.mark.parametrize(
    ("a", "b"), [(W, W.T), (W[:3], W[2:]), (W, W.ravel()), (W[::-1], W[0]), (W, W.view("i4"))]
)
def test_other_overlaps_are_refused_unless_nothing_changes_them(a, b):
    with pytest.raises(pliant.ArgumentError, match="a and b share memory"):
        pliant.TrainState({"a": a, "b": b})
    pliant.TrainState({"a": a, "b": b}, frozen=["a", "b"])


@pytest.mark.parametrize(
    ("a", "b"), [(W[:2], W[2:]), (W[:, :2], W[:, 2:]), (W[:0], W[:0]), (W[0, 0], W[0, 0])]
)
def test_separate_parts_of_one_array_are_separate_parameters(a, b):
    params = pliant.TrainState({"a": a, "b": b}).params
    assert params["a"] is not params["b"]


def test_gradients_are_clipped_only_if_asked_and_a_checkpoint_keeps_the_choice(tmp_path):
    def loss(w):
        return 10 * w.sum()

    plain, clipping = (
        pliant.TrainState(np.zeros(1), SGD(1.0), **options) for options in ({}, {"clip_norm": 1})
    )
    clipping.save(tmp_path / "state")
    plain.step(loss)
    assert plain.params == -10
    plain.load(tmp_path / "state")
    plain.step(loss)
    assert plain.params == pytest.approx(-1)
