"""What pliant.jit promises: one compile, guards, arguments in place, and errors."""

import collections
import dataclasses
import inspect
import math
import pickle
import types
from typing import Annotated, NamedTuple

import ml_dtypes
import numpy as np
import pytest

import pliant
from pliant import ArgumentError, Dim, GuardError, RecompileWarning, Static, TracingError

quietly = pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")


def ramp(*shape):
    return np.arange(math.prod(shape), dtype="f4").reshape(shape)


def here(offset):
    return f"test_jit.py:{inspect.currentframe().f_back.f_lineno + offset}"


# ---- One compile ----


@pytest.mark.parametrize("weights_inside", [False, True])
def test_kv_update_traces_and_compiles_once(weights_inside):
    def draw():
        return pliant.random.normal(1, (50, 16)), pliant.random.normal(2, (8, 16))

    table, projection = pliant.jit(draw)()

    @pliant.jit(strict=True)
    def update(ids, seen, cache):
        n = ids.shape[1]
        rows, weight = draw() if weights_inside else (table, projection)
        keys = (pliant.asarray(rows)[ids] @ weight.T).reshape(1, n, 2, 4).transpose(0, 2, 1, 3)
        positions = pliant.arange(seen, seen + n)
        cache[:, :, positions] = keys
        return cache, seen + n, positions, max(seen - 8 + 1, 0)

    before = pliant.stats()
    cache, seen = np.zeros((1, 2, 12, 4), "f4"), 0
    ids = np.arange(12)[None] * 7 % 50
    for n in 1, 7, 0, 1, 2:
        same, end, positions, offset = update(ids[:, seen : seen + n], seen, cache)
        assert same is cache and type(end) is type(offset) is int
        assert (end, offset) == (seen + n, max(seen - 7, 0))
        assert positions.tolist() == list(range(seen, end))
        seen = end
    keys = (table[ids] @ projection.T).reshape(1, 12, 2, 4).transpose(0, 2, 1, 3)
    np.testing.assert_allclose(cache[:, :, :11], keys[:, :, :11], atol=1e-5)
    with pytest.raises(ArgumentError, match=r"test_jit.py:\d+: .*12"):
        update(ids[:, :2], seen, cache)
    assert not cache[:, :, 11].any()
    assert [pliant.stats()[name] - before[name] for name in ("traces", "compiles")] == [1, 1]
    assert (update.stats.calls, update.stats.compiles) == (6, 1)
    assert "cache: f32[" in update.explain() and "0 copies of state" in update.explain()
    assert "forced copies of state: none" in update.explain(kernels=True)


def test_a_slice_of_a_cache_is_written_or_refused():
    @pliant.jit(strict=True)
    def append(cache, seen, rows):
        cache[seen : seen + len(rows)] = rows

    cache = np.zeros((4, 2), "f4")
    append(cache, 0, ramp(1, 2))
    append(cache, 1, ramp(3, 2))
    for seen, n in (4, 1), (3, 2):
        with pytest.raises(ArgumentError, match=f"rows.shape\\[0\\] = {n}"):
            append(cache, seen, -ramp(n, 2))
    assert cache.tolist() == [[0, 1], [0, 1], [2, 3], [4, 5]]


def test_numbers_are_symbolic_and_keep_their_types():
    @pliant.jit(strict=True)
    def numbers(n, c, x):
        assert isinstance(n, int) and isinstance(c, float) and isinstance(x.shape[0], int)
        return (
            (n - 5) // 4,
            (n - 5) % 4,
            min(10, c),
            n < c,
            pliant.arange(n, n + 2),
            x * c,
            x.sum() * c,
        )

    x = np.ones(2, ml_dtypes.bfloat16)
    for n, c in (2, 1.5), (2**53 + 1, 2.5), (np.int64(-7), np.float64(11)):
        *scalars, exact, scaled, total = numbers(n, c, x)
        assert scalars == [(n - 5) // 4, (n - 5) % 4, min(10, c), n < c]
        assert [type(s) for s in scalars] == [int, int, float, bool]
        assert exact.tolist() == [n, n + 1]
        assert scaled.dtype == total.dtype == x.dtype and total == 2 * c


def test_builtins_are_rebound_only_while_tracing():
    def helper(n):
        return max(n, 3), max("a", "bb", key=len), min(range(2, 5))

    f = pliant.jit(lambda n: helper(n), strict=True)
    assert (f(1), f(5)) == ((3, "bb", 2), (5, "bb", 2))
    assert not {"max", "min", "len"} & set(globals())


def test_sizes_that_were_equal_by_accident_may_part():
    f = pliant.jit(lambda q, k: q @ k.T, strict=True)
    for q, k in (ramp(4, 4), ramp(4, 4)), (ramp(1, 4), ramp(7, 4)), (ramp(2, 3), ramp(0, 3)):
        np.testing.assert_array_equal(f(q, k), q @ k.T)


def test_a_weight_pins_a_size_and_is_read_at_each_call():
    weight = ramp(3, 4)
    f = pliant.jit(lambda x, y: (x + y) @ weight.T)
    f(ramp(2, 4), ramp(2, 4))
    assert "x: f32[x.shape[0], 4]" in f.explain() and "y: f32[y.shape[0], 4]" in f.explain()
    weight += 1
    np.testing.assert_array_equal(f(ramp(5, 4), ramp(5, 4)), 2 * ramp(5, 4) @ weight.T)
    with pytest.raises(ArgumentError, match=r"x: expected f32\[x.shape\[0\],4\], got f32\[2,5\]"):
        f(ramp(2, 5), ramp(2, 5))
    assert f.stats.compiles == 1


# ---- Guards ----


def test_a_branch_is_a_guard_and_a_miss_says_why():
    line = here(4)

    @pliant.jit
    def f(x):
        return x.sum() if x.shape[0] > 2 else x.max()

    assert f(ramp(4)) == 6
    with pytest.warns(
        RecompileWarning, match=rf"{line} assumed x.shape\[0\] > 2, but .* = 2"
    ) as seen:
        assert f(ramp(2)) == 1
    assert seen[0].filename == __file__
    assert [f(ramp(n)) for n in (3, 1, 5, 2)] == [3, 0, 10, 1]
    assert f.stats.compiles == 2 and line in f.stats.misses[0] and line in f.explain()


@quietly
@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    "function",
    [
        lambda n, t: n * 2 if t > 0.5 else n,
        lambda n, t: 1 / t if t else -1.0,
        lambda n, t: math.copysign(n, t),
        lambda n, t: int(t * n) if t == t else 0,
        lambda n, t: sum(range(n)),
        lambda n, t: {1: "one"}.get(n, "other"),
        lambda n, t: f"layer{n}",
        lambda n, t: [4, 5, 6, 7][n],
        lambda n, t: n & 1 == 0 and n in (0, 3),
        lambda n, t: (max(t, n) + 0.0, max(n, t) + 0.0, sorted([n, 2])),
        lambda n, t: math.sqrt(n) + len(np.arange(n)) + round(n / 3),
    ],
)
def test_no_answer_depends_on_an_earlier_call(function):
    f = pliant.jit(function)
    calls = [(1, 0.0), (3, 0.75), (1, -0.0), (0, 0.25), (2, math.nan), (1, 2.0)]
    for n, t in calls + calls[::-1]:
        assert repr(f(n, t)) == repr(function(n, t))
    assert f.stats.compiles <= len(calls)


OFFSET = 1


def shifted(x):
    return x + OFFSET


def test_rebinding_a_number_is_a_miss_and_an_array_is_not(monkeypatch):
    weight = ramp(2)
    f = pliant.jit(lambda x: sum(shifted(x * weight) for _ in range(1)))
    assert f(ramp(2)).tolist() == [1, 2]
    weight = weight + 1
    assert f(ramp(2)).tolist() == [1, 3]
    monkeypatch.setitem(globals(), "OFFSET", 1000)
    with pytest.warns(RecompileWarning, match="OFFSET has changed"):
        assert f(ramp(2)).tolist() == [1000, 1002]
    monkeypatch.setitem(globals(), "OFFSET", int("1000"))
    assert f(ramp(2)).tolist() == [1000, 1002]
    assert (f._hits, f.stats.compiles) == (2, 2)


def test_a_write_through_a_view_stays_inside_it():
    @pliant.jit
    def f(x, i):
        x[1:3][i] = 7

    x = np.zeros(5, "f4")
    f(x, np.array([-1]))
    with pytest.raises(ArgumentError, match=r"test_jit.py:\d+: index 2"):
        f(x, np.array([0, 2]))
    assert x.tolist() == [0, 0, 7, 0, 0]


def test_a_broadcast_from_one_is_a_guard():
    f = pliant.jit(lambda a, b: a + b, strict=True)
    assert f(ramp(3), ramp(1) + 1).tolist() == [1, 2, 3]
    assert f(ramp(1), ramp(1)).tolist() == [0]
    with pytest.raises(GuardError, match=r"b.shape\[0\] == 1, but b.shape\[0\] = 3"):
        f(ramp(3), ramp(3))
    with pytest.raises(GuardError, match="b is f64 of rank 1, and was f32 of rank 1"):
        f(ramp(3), np.ones(1))
    with pytest.raises(ArgumentError, match=r"a.shape\[0\] = 3"):
        f(ramp(3), ramp(2))
    assert f.stats.compiles == 1


@quietly
def test_a_missed_guard_writes_nothing():
    @pliant.jit
    def f(x, rate):
        x += 1
        if rate > 1:
            x *= 10

    x = np.zeros(1, "f4")
    for rate in 0.5, 2.0, 0.5, 2.0:
        f(x, rate)
    assert x[0] == 220


@quietly
@pytest.mark.usefixtures("interpreted")
def test_variants_are_bounded():
    f = pliant.jit(lambda n: len(range(n)))
    assert [f(n) for n in range(70)] == list(range(70))
    assert f.stats.variants == 64 and f(0) == 0


# ---- Trees and annotations ----


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    heads: int = dataclasses.field(default=2, metadata={"static": True})

    @pliant.jit
    def __call__(self, x):
        return [x * self.weight for _ in range(self.heads)]


def test_trees_go_in_and_come_out():
    @pliant.jit(strict=True)
    def f(tree, *rest, scale=2, **named):
        pair, layer = tree["pair"], tree["layers"][0]
        result = Pair(layer(pair.first)[-1] * scale, pair.second + rest[0] + named["extra"])
        return {"pair": result, "layer": Layer(layer.weight, 3), "other": [None, "text"]}

    for n in 1, 2, 3:
        weight = ramp(n)
        tree = {"pair": Pair(ramp(n), n), "layers": [Layer(weight)], "mode": None}
        got = f(tree, 10, extra=100) if n < 3 else f(tree, 10, extra=100, scale=-1)
        assert got["pair"].first.tolist() == (ramp(n) ** 2 * (2 if n < 3 else -1)).tolist()
        assert got["pair"].second == n + 110 and got["other"] == [None, "text"]
        assert got["layer"].weight is weight and got["layer"].heads == 3


def test_names_positions_and_defaults_share_a_program():
    f = pliant.jit(lambda x, k=1, c=0.5: x * k + c, strict=True)
    x = ramp(2)
    for _ in range(2):
        assert [f(x)[1], f(x, 2)[1], f(c=1.0, x=x)[1], f(x, c=0.0, k=7)[1]] == [1.5, 2.5, 2, 7]
    assert f._hits == 4
    with pytest.raises(TypeError, match="x"):
        f(k=2)


@quietly
def test_a_dicts_order_is_seen():
    f = pliant.jit(lambda d: next(iter(d.values())) + 0)
    ordered = collections.OrderedDict(a=1, b=2)
    assert [f({"a": 1, "b": 2}), f({"b": 2, "a": 1}), f(ordered)] == [1, 2, 1]
    ordered.move_to_end("a")
    assert f(ordered) == 2


@pliant.jit
def annotated(
    x: Annotated[pliant.Array, "f32[n,4]", Dim("n", max=6, multiple_of=2)],
    y: "Annotated[pliant.Array, '[n]']",
    seen: Annotated[int, Dim(min=0, max=10)],
    scale: float,
    times: Static[int] = 1,
):
    assert type(x.shape[1]) is type(times) is int and seen >= 0 and y.shape[0] % 2 == 0
    return (x.sum(1) + y + seen) * scale * times


def test_annotations_name_axes_and_ranges():
    assert annotated(ramp(2, 4), ramp(2), 1, 2).tolist() == [14, 48]
    assert annotated(ramp(0, 4), ramp(0), 10, 0.5).tolist() == []
    assert annotated.stats.compiles == 1 and "guard" not in annotated.explain()
    assert annotated(ramp(2, 4), ramp(2), 1, 2, 3).tolist() == [42, 144]
    assert annotated.stats.misses == ("times is 3, and was 1",)
    assert pickle.loads(pickle.dumps(annotated)) is annotated


@pytest.mark.parametrize(
    ("x", "y", "seen", "message"),
    [
        (np.zeros((2, 4)), ramp(2), 0, r"x: expected f32\[n,4\], got f64\[2,4\]"),
        (ramp(4), ramp(2), 0, r"x: expected f32\[n,4\], got f32\[4\]"),
        (ramp(2, 5), ramp(2), 0, r"x: expected"),
        (ramp(8, 4), ramp(8), 0, "x: n = 8 is outside 0 to 6"),
        (ramp(3, 4), ramp(3), 0, "x: n = 3 is not a multiple of 2"),
        (ramp(2, 4), ramp(4), 0, "y: n is 4 here, and 2 before"),
        (ramp(2, 4), ramp(2), 11, "seen: seen = 11 is outside 0 to 10"),
    ],
)
def test_a_call_against_its_annotations_is_refused(x, y, seen, message):
    annotated(ramp(2, 4), ramp(2), 1, 2)
    with pytest.raises(ArgumentError, match=message):
        annotated(x, y, seen, 2)


def test_an_int_can_name_an_axis_and_an_axis_be_an_expression():
    @pliant.jit(strict=True)
    def f(x: Annotated[pliant.Array, "[2*n]"], k: int, n: Annotated[int, Dim(multiple_of=2)]):
        return x.reshape(n, 2).sum(1) + k

    assert (f(ramp(4), 1, 2).tolist(), f(ramp(0), 1, 0).tolist()) == ([2, 6], [])
    with pytest.raises(ArgumentError, match=r"x: expected f32\[2\*n\]"):
        f(ramp(3), 1, 2)


def test_static_arguments():
    f = pliant.jit(lambda x, w, c: (x @ w / c, type(w.shape[0]).__name__), static=["w", "c"])
    assert f(ramp(1, 2), ramp(2, 1), 0.0) == (math.inf, "int")
    assert f(ramp(1, 2), ramp(2, 1), -0.0) == (-math.inf, "int")
    assert f(ramp(1, 3), ramp(3, 1), -0.0)[0] == -math.inf and f.stats.compiles == 3


# ---- Memory ----


def test_results_stay_valid():
    f = pliant.jit(lambda x: x + 1)
    results = [f(ramp(n)) for n in range(1, 40)]
    del f
    assert all(y.tolist() == (ramp(len(y)) + 1).tolist() for y in results)


def test_an_argument_that_cannot_be_updated_is_named():
    @pliant.jit
    def f(state, other):
        state["sum"] += other

    x = ramp(4)
    f({"sum": x}, ramp(4))
    frozen = ramp(4)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match=r"state\['sum'\]: .* read-only"):
        f({"sum": frozen}, x)
    with pytest.raises(ValueError, match=r"state\['sum'\]: .* overlaps other"):
        f({"sum": x}, x[::-1])
    assert x.tolist() == [0, 2, 4, 6]


def test_a_store_is_read_and_written(tmp_path):
    store = pliant.Store({"w": ramp(64, 3)}, dtype="bf16")
    store.zeros("calls", [], "i64")
    other = pliant.Store({"w": np.ones(1, "f4")})

    @pliant.jit
    def f(x):
        store["calls"] += 1
        return x @ store["w"].T + other["w"]

    for n in 1, 5:
        np.testing.assert_array_equal(f(ramp(n, 3)), ramp(n, 3) @ ramp(64, 3).T + 1)
    store["w"] = ramp(2, 3)
    with pytest.warns(RecompileWarning, match="'w' is bf16"):
        assert f(ramp(1, 3)).tolist() == [[6, 15]]
    store.save(tmp_path / "store.safetensors")
    loaded = pliant.Store.load(tmp_path / "store.safetensors")
    assert sorted(loaded) == ["calls", "w"] and loaded["calls"] == 3
    with pytest.raises(OSError, match="missing"):
        pliant.Store.load(tmp_path / "missing")


def test_a_store_keeps_a_weight_as_int8():
    rng, store = np.random.default_rng(0), pliant.Store()
    weight, x = rng.standard_normal((64, 256), "f4"), rng.standard_normal((3, 256), "f4")
    store.set_int8("w", weight)
    error = pliant.jit(lambda x: x @ store["w"].T)(x) - x @ weight.T
    assert 0 < np.linalg.norm(error) < 0.02 * np.linalg.norm(x @ weight.T)
    assert store.nbytes < weight.nbytes / 3


# ---- Errors ----


def test_errors_point_at_the_line_and_name_the_argument():
    line = here(4)

    @pliant.jit
    def f(x, ids):
        return x[ids] @ ramp(3, 2)

    with pytest.raises(ArgumentError, match=rf"(?s){line}: matmul.*x.shape\[1\] = 4"):
        f(ramp(2, 4), np.array([0]))
    f(ramp(2, 3), np.array([0]))
    for index in 2, -3:
        with pytest.raises(ArgumentError, match=rf"{line}: gather.*{index}"):
            f(ramp(2, 3), np.array([0, index]))


def test_a_reshape_that_does_not_divide():
    f = pliant.jit(lambda x: x.reshape(-1, 4), strict=True)
    assert (f(ramp(2, 6)).shape, f(ramp(0, 6)).shape) == ((3, 4), (0, 4))
    with pytest.raises(ArgumentError, match="18 does not divide by 4"):
        f(ramp(3, 6))


def write_outside(x):
    pliant.asarray(ramp(3))[0] = 1


def change_after_use(x):
    mask = np.ones(3, "f4")
    y = x * mask
    mask[0] = 0
    return y + mask


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 if x.sum() > 0 else 0, r"test_jit.py:\d+: .* pliant.where"),
        (lambda x: np.sort(x[x > 0]), "depends on data"),
        (lambda x: x[: x.argmax()], "is data"),
        (lambda x: ramp(3)[x.argmax()], r"pliant.asarray\(table\)"),
        (lambda x: np.sinc(x), "numpy.sinc cannot be traced"),
        (lambda x: ramp(3).__iadd__(x), "cannot hold traced values"),
        (write_outside, "Pass it as an argument"),
        (change_after_use, "changed later"),
    ],
)
def test_what_cannot_be_traced_says_so(function, message):
    with pytest.raises(TracingError, match=message):
        pliant.jit(function)(ramp(3))


def leak(x):
    raise KeyError(x)


def test_misuse_around_tracing():
    with pytest.raises(KeyError) as raised:
        pliant.jit(leak)(ramp(2))
    leaked = raised.value.args
    for use in lambda: leaked[0].T, lambda: pliant.jit(lambda x: x + leaked[0])(ramp(2)):
        with pytest.raises(TracingError):
            use()
    with pytest.raises(TracingError, match="only inside"):
        pliant.exp(ramp(2))
    f = pliant.jit(lambda options: 0)
    for bad in types.SimpleNamespace(), np.zeros(2, "c8"), 2**64, 1j:
        with pytest.raises((TypeError, OverflowError), match=r"options\[0\]: "):
            f([bad])
