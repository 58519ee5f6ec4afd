"""`pliant.lm.define`. The example trains and generates; these are its edges."""

import numpy as np
import pytest

import pliant
import pliant.lm

SIZES = {"vocabulary": 11, "width": 32, "context": 16}


def one_layer(step, x):
    heads = x.reshape(-1, 1, 32)
    mean = step.cache.attention("mean", heads * 0, heads, heads).reshape(-1, 32)
    return x + pliant.nn.silu(step.linear("mix", mean, 32, bias=True))


def test_it_reads_a_folder_and_equals_numpy(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"embedding.weight": (11, 32), "mix.weight": (32, 32), "mix.bias": (32,)}
    weights = {name: rng.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    pliant.Store(weights).save(tmp_path / "model.safetensors")
    ids = [3, 1, 4, 1, 5, 9]
    x = weights["embedding.weight"][ids[:-1]]
    mean = x.cumsum(0) / np.arange(1, 6)[:, None]
    inner = mean @ weights["mix.weight"].T + weights["mix.bias"]
    logits = (x + inner / (1 + np.exp(-inner))) @ weights["embedding.weight"].T
    wanted = logits[range(5), ids[1:]] - np.log(np.exp(logits).sum(1))

    (found,) = pliant.lm.define(one_layer, tmp_path, tied=True, **SIZES).score([ids])
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    rounded = pliant.lm.define(one_layer, tmp_path, tied=True, weights="int8", **SIZES)
    assert rounded.info["quantization"] == "int8"
    assert 0 < np.abs(rounded.score([ids])[0] - wanted).max() < 0.05


def test_its_exceptions_reach_the_caller():
    calls = []

    def fails_later(step, x):
        calls.append(1)
        return one_layer(step, x) if len(calls) == 1 else 1 / 0

    model = pliant.lm.define(fails_later, from_scratch=True, **SIZES)
    with pytest.raises(ZeroDivisionError):
        model.score([[1, 2]])
    with pytest.raises(ZeroDivisionError):
        pliant.lm.define(fails_later, from_scratch=True, **SIZES)


def test_an_array_from_outside_is_refused():
    gains = np.ones(32, "f4")
    with pytest.raises(pliant.TracingError, match="make it a parameter"):
        pliant.lm.define(lambda step, x: x * gains, from_scratch=True, **SIZES)
