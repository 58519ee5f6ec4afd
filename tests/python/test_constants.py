"""Arguments that are declared constant: packed once, never stale, and freed with their arrays."""

import concurrent.futures
import gc
import itertools
import logging
import mmap
import os
from typing import Any

import numpy as np
import pytest
from graph_text import kernel_operands, record_graphs, states
from ml_dtypes import bfloat16

import pliant
from pliant import nn
from pliant._calls.constants import Constants

rng = np.random.default_rng(0)


def noise(*shape, dtype="f4"):
    return rng.standard_normal(shape).astype(dtype)


def stored_bytes():
    gc.collect()
    return pliant.stats()["constant_bytes"]


def quantised(weight, quantization, axis):
    store = pliant.Store()
    store.quantize("w", weight, quantization, output_axis=axis)
    return store["w"]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def packed(monkeypatch, caplog):
    """The name of each argument that is copied. None may be unpacked again, which is logged."""
    names, copy = [], Constants._copy

    def note_and_copy(self, array, name, *rest):
        names.append(name)
        return copy(self, array, name, *rest)

    monkeypatch.setattr(Constants, "_copy", note_and_copy)
    yield names
    assert not [x for x in caplog.get_records("call") if x.levelno >= logging.WARNING]


def linear(x, w):
    return x @ w.T


# ---- Once ----


def test_each_array_is_packed_once_for_one_compile(packed):
    f = pliant.jit(linear, constant="w", strict=True)
    weights = [noise(64, 40), noise(64, 40), noise(33, 7), noise(0, 5), noise(1, 1)]
    for rows, w in itertools.product([3, 0, 1, 70], weights):
        x = noise(rows, w.shape[1])
        np.testing.assert_array_equal(f(x, w), pliant.jit(linear)(x, w))
    assert packed == ["w"] * len(weights) and f.stats.compiles == 1
    assert "w: f32[w.shape[0], w.shape[1]], constant, stored as f32" in f.explain()


def test_functions_and_variants_share_a_copy(packed):
    def twice(x, w: pliant.Constant[Any], factor: pliant.Static[int]):
        return factor * (x @ w.T)

    f, g, x, w = pliant.jit(linear, constant="w"), pliant.jit(twice), noise(2, 32), noise(64, 32)
    before = stored_bytes()
    assert_close(f(x, w) + g(x, w, 2) + g(x, w, 3), 6 * x @ w.T)
    assert packed == ["w"] and stored_bytes() == before + w.nbytes
    w.flags.writeable = True
    f(x, w)
    assert packed == ["w", "w"] and stored_bytes() == before + w.nbytes


def test_any_mix_of_arrays_finds_its_own_copies(packed):
    f = pliant.jit(lambda x, a, b: x @ a @ b, constant=["a", "b"])
    x, firsts, seconds = noise(2, 32), noise(3, 32, 32), noise(3, 32, 32)
    firsts, seconds = list(firsts), list(seconds)
    pairs = [*zip(firsts, seconds, strict=True), *itertools.product(firsts, seconds)]
    for a, b in pairs:
        assert_close(f(x, a, b), x @ a @ b)
    assert len(packed) <= 12
    packed.clear()
    for a, b in pairs:
        assert_close(f(x, a, b), x @ a @ b)
    assert not packed


def test_threads_call_with_arrays_of_their_own():
    f, x = pliant.jit(linear, constant="w"), noise(2, 32)

    def work(w):
        for _ in range(20):
            assert_close(f(x, w), x @ w.T)
            assert_close(f(x, -w), -x @ w.T)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [noise(48, 32) for _ in range(4)]))


def test_with_a_kv_cache_and_a_store(packed):
    store = pliant.Store({"w": np.float32(2)})

    def attend(x, w: pliant.Static[Any], cache):
        cache.advance(x[..., 0])
        heads = (x @ w)[:, :, None] * store["w"]
        return cache.attention("layer", heads, heads, heads)

    w, x = noise(32, 32) / 8, noise(1, 3, 32)
    results = []
    for f in pliant.jit(attend), pliant.jit(attend, constant="w"):
        cache = pliant.KVCache(rows=1)
        results.append([f(x[:, :2], w, cache), f(x[:, 2:], w, cache)][-1])
    np.testing.assert_array_equal(*results)
    assert packed == ["w"]


# ---- Never stale ----


def test_an_array_is_read_only_until_it_is_thawed_or_let_go(packed):
    f, g = (pliant.jit(linear, constant="w", weights=name) for name in ("f32", "f16"))
    x, w = np.ones((1, 200), "f4"), np.ones((300, 200), "f4")
    assert f(x, w).sum() == g(x, w).sum() == w.size
    with pytest.raises(ValueError, match="read-only"):
        w[17, 5] = 2
    w.flags.writeable = True
    w[17, 5] = 2
    assert f(x, w).sum() == g(x, w).sum() == w.size + 1
    assert len(packed) == 4 and not w.flags.writeable
    del f
    gc.collect()
    assert not w.flags.writeable
    del g
    gc.collect()
    assert w.flags.writeable


def test_the_owner_of_a_view_is_read_only_too():
    f, whole = pliant.jit(linear, constant="w"), noise(40, 64)
    view, never = whole.T, noise(2, 40)
    never.flags.writeable = False
    for w in view, never:
        assert_close(f(whole.T, w), whole.T @ w.T)
    assert not whole.flags.writeable and not view.flags.writeable
    del f
    gc.collect()
    assert whole.flags.writeable and view.flags.writeable and not never.flags.writeable


def test_an_update_through_an_older_view_is_seen():
    f, x, w = pliant.jit(linear, constant="w"), noise(2, 200), noise(300, 200)
    older = w[:]
    for part in np.s_[:], np.s_[150:], np.s_[:, :50]:
        f(x, w)
        older[part] += 1
        assert_close(f(x, w), x @ w.T)


@pytest.mark.parametrize("rows", [3, 300])
def test_a_write_to_one_element_through_an_older_view_is_seen(rows, packed):
    f, g = (pliant.jit(linear, constant="w", weights=name) for name in ("f32", "f16"))
    x, w = np.ones((1, 200), "f4"), np.ones((rows, 200), "f4")
    older = w.reshape(-1)
    for count, place in enumerate([0, w.size // 2 + 1, w.size // 3, -1, w.size // 2 + 1], 1):
        older[place] += 1
        for _ in range(2):
            assert f(x, w).sum() == g(x, w).sum() == w.size + count
    older[w.size // 2] *= 1
    assert f(x, w).sum() == w.size + 5 and len(packed) == 10


def test_a_write_by_the_system_or_in_a_child_is_seen(tmp_path, packed):
    f, x, w = pliant.jit(linear, constant="w"), np.ones((1, 200), "f4"), np.ones((300, 200), "f4")
    older = w[151, 7:8]
    (tmp_path / "two").write_bytes(np.float32(2).tobytes())
    f(x, w)
    with open(tmp_path / "two", "rb", buffering=0) as file:
        file.readinto(older)
    assert f(x, w).sum() == w.size + 1
    if (child := os.fork()) == 0:
        is_kept = f(x, w).sum() == w.size + 1 and len(packed) == 2
        older += 1
        os._exit(0 if is_kept and f(x, w).sum() == w.size + 2 else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert f(x, w).sum() == w.size + 1 and len(packed) == 2


def test_a_write_to_shared_memory_by_another_process_is_seen(packed):
    f, x = pliant.jit(linear, constant="w"), np.ones((1, 200), "f4")
    memory = mmap.mmap(-1, 300 * 200 * 4)
    w = np.frombuffer(memory, "f4").reshape(300, 200)
    w[...] = 1
    assert f(x, w).sum() == f(x, w).sum() == w.size
    if (child := os.fork()) == 0:
        np.frombuffer(memory, "f4")[151 * 200 + 7] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert f(x, w).sum() == f(x, w).sum() == w.size + 1 and len(packed) == 2


def test_a_copy_dies_with_its_array():
    f, x, before = pliant.jit(linear, constant="w"), noise(2, 32), stored_bytes()
    for _ in range(50):  # each has the id and the address of the last
        w = noise(64, 32)
        assert_close(f(x, w), x @ w.T)
        assert pliant.stats()["constant_bytes"] == before + w.nbytes
        del w
        assert pliant.stats()["constant_bytes"] == before


def test_one_array_of_several_is_replaced_alone(packed):
    f, x = pliant.jit(lambda x, p: x @ p["a"] @ p["b"], constant="p"), noise(2, 32)
    params, before = {"a": noise(32, 32), "b": noise(32, 32)}, stored_bytes()
    for _ in range(3):
        params["b"] = noise(32, 32)
        assert_close(f(x, params), x @ params["a"] @ params["b"])
    assert packed == ["p['a']", *["p['b']"] * 3] and stored_bytes() == before + 2 * 32 * 32 * 4


# ---- Formats ----

IDS = np.array([[5, 0], [63, 5]])
READERS = {
    "right": (lambda x, w: x @ w, 1),
    "transposed": (linear, 0),
    "left": (lambda x, w: w @ x.mT, 0),
    "vector": (lambda x, w: w.T @ x[0, 0], 1),
    "einsum": (lambda x, w: np.einsum("bti,oi->bto", x, w), 0),
    "broadcast": (lambda x, w: x @ np.broadcast_to(w, (x.shape[0], *w.shape)), 1),
    "rows": (lambda x, w: w[IDS], 0),
    "rows of a transpose": (lambda x, w: w.T[:, IDS], 0),
    "tied": (lambda x, w: w[IDS] @ w.T, 0),
    "loss": (lambda x, w: nn.linear_cross_entropy(x, w, IDS), 0),
    "loop": (lambda x, w: pliant.scan(lambda h, _: (np.tanh(h @ w), h), x, length=2)[0], 1),
    "gradient": (lambda x, w: pliant.grad(lambda h: np.tanh(h @ w.T).sum())(x), 0),
}


@pytest.mark.parametrize("name", READERS)
def test_each_reader_gets_the_matrix_quantised_along_its_outputs(name):
    (reader, axis), x, w = READERS[name], noise(2, 2, 64), noise(64, 64) / 8
    weights = "int8" if axis else "int4"
    f, before = pliant.jit(reader, constant="w", weights=weights, compute="f32"), stored_bytes()
    assert_close(f(x, w), pliant.jit(reader)(x, quantised(w, weights, axis)))
    assert f"stored as {weights} with outputs along axis {axis}" in f.explain()
    assert 0 < stored_bytes() - before < w.nbytes / 3


def test_other_uses_and_other_arrays_keep_their_values(packed):
    def layer(x, p):
        return p["linear"](x) * p["scale"], p["linear"].weight[:, IDS]

    x, p = noise(3, 64), {"linear": nn.Linear.create(64, 32, 0), "scale": noise(3, 32)}
    y, columns = pliant.jit(layer, constant="p", weights="int4", compute="f32")(x, p)
    weight, bias = p["linear"].weight, p["linear"].bias
    assert_close(y, (x @ quantised(weight, "int4", 0).T + bias) * p["scale"])
    np.testing.assert_array_equal(columns, weight[:, IDS])
    assert packed == ["p['linear'].weight"] and p["scale"].flags.writeable


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_by_default_activations_are_rounded_as_in_a_store(dtype):
    store, x, w = pliant.Store(), noise(3, 64, dtype=dtype), noise(32, 64, dtype=dtype)
    store.quantize("w", w, "int8")
    wanted = pliant.jit(lambda x: (x @ store["w"].T).astype(dtype))(x)
    found = pliant.jit(linear, constant="w", weights="int8")(x, w)
    assert found.dtype == dtype and found.tobytes() == wanted.tobytes()


@pytest.mark.parametrize(
    ("function", "options", "rounds_x"),
    [
        (pliant.matmul_bf16, {}, True),
        (pliant.matmul, {"compute": "bf16"}, True),
        (pliant.matmul, {"weights": "bf16", "compute": "f32"}, False),
        (pliant.matmul, {"weights": "bf16"}, None),
    ],
)
def test_a_matrix_is_cast_to_bf16_once(function, options, rounds_x, monkeypatch):
    texts, x, w = record_graphs(monkeypatch), noise(3, 64), noise(64, 32)
    found = pliant.jit(function, constant="b", **options)(x, w)
    rounds_x = pliant.cpu_info().has_matrix_unit if rounds_x is None else rounds_x
    x16, w16 = (array.astype(bfloat16).astype("f4") for array in (x, w))
    assert_close(found, (x16 if rounds_x else x) @ w16)
    assert states(texts[0]) == {"constant/b": "bf16"} and '"b"' not in texts[0]
    assert not rounds_x or kernel_operands(texts[0]) == [("matmul", "bf16", "bf16")]


def test_the_gradient_of_a_constant_is_taken_at_its_rounded_values():
    gradient, x, w = pliant.grad(lambda w, x: np.tanh(x @ w).sum()), noise(3, 64), noise(64, 32) / 8
    found = pliant.jit(gradient, constant="w", weights="int4", compute="f32")(w, x)
    assert_close(found, gradient(quantised(w, "int4", 1), x))


# ---- Refusals ----


def test_what_cannot_be_honoured_is_refused(tmp_path):
    def update(x, w):
        w += x

    x, w = noise(32, 32), noise(32, 32)
    int8 = pliant.jit(linear, constant="w", weights="int8")
    for attempt, words in [
        (lambda: pliant.jit(linear, constant="v")(x, w), "'v'"),
        (lambda: pliant.jit(linear, weights="int3"), "'int3'"),
        (lambda: pliant.jit(linear, compute="fp8"), "'fp8'"),
        (lambda: pliant.jit(linear, weights="int8")(x, w), "has none"),
        (lambda: pliant.jit(lambda w: w + 1, constant="w", weights="int8")(w), "has none"),
        (lambda: pliant.jit(update, constant="w")(x, w), "w<.*declared constant"),
        (lambda: int8(x.astype("f8"), w.astype("f8")), "w: is f64"),
        (lambda: int8.export(tmp_path / "f.c", (x, w)), "weights or compute"),
        (lambda: pliant.jit(lambda x, w: int8(x, w))(x, w), "must take w as a constant"),
        (lambda: pliant.jit(linear, constant="w")(x, memoryview(w)), "w: .* a memoryview"),
    ]:
        with pytest.raises((pliant.Error, TypeError), match=words):
            attempt()
    assert w.flags.writeable
    outer = pliant.jit(lambda x, v: int8(x, v), constant="v", weights="int8")
    np.testing.assert_array_equal(outer(x, w), int8(x, w))


def test_another_dtype_is_another_variant():
    f, x = pliant.jit(linear, constant="w", weights="f32"), noise(2, 32)
    first, second = noise(32, 32), noise(32, 32, dtype="f2")
    assert_close(f(x, first), x @ first.T)
    with pytest.warns(pliant.RecompileWarning, match="f16"):
        assert_close(f(x, second), x @ second.T)
    assert first.flags.writeable is False and f.stats.compiles == 2
