"""A jitted function reads and writes what is outside it as it would without jit."""

import concurrent.futures
import dataclasses
import functools
import gc
import os
import signal
import sys
import types
import weakref

import numpy as np
import pytest
from twins import run_twins

import pliant
from pliant import GuardError, RecompileWarning, TracingError

pytestmark = pytest.mark.usefixtures("interpreted")


def cases(text):
    """Each case is a program, and after "=>" what is done between calls. A "|" begins a new
    line."""
    return [
        pytest.param(*(part.strip().replace(" | ", "\n") for part in line.split("=>")), id=line)
        for line in text.replace("\n    ", " ").strip().splitlines()
    ]


WEIGHT_UPDATES = """
def f(x): return x * (w * 2) => w += 1
def f(x): return x * (w * 2) => w = w + 1
def f(x): return x * w => w = w + 1
def f(x): return x * np.exp(-w) + np.arctan(w)[::-1] => w[1] = w[1] + 1
def f(x): return x * w.sum() / w[0] - w.mean(dtype="f8") => w *= 3
def f(x): return x * w[[2, 0, 1]] + w.astype("f2") + w.argmax() => w[0] += 0.5
def f(x): return x @ np.linalg.inv(np.diag(w)).T => w += 1
def f(x): return x * np.concatenate([w[1:], w[:1]]) + np.split(w, 3)[1] => w += 1
def f(x): return sum(x * v for v in w) => w += 1
def f(x): |  m = w.copy(); m[0] = 0; m *= w; return x * m => w += 1
def f(x): return w[x.argmax()] + w.dot(x) => w = w * 2
m = np.ones((3, 3), "f4", order="F") | def f(x): return x @ m + x @ m.T => m = m + np.triu(m)
b = np.float32(1) | def f(x): return x + b + b * b => b = b - np.float32(0.25)
p = {"w": w, "step": 0} | def f(x): return x * p["w"] => p["w"] = p["w"] + 1; p["step"] += 1
p = {"a": {"w": w}} | def f(x): return x * p["a"]["w"] => p = {"a": {"w": p["a"]["w"] + 1}}
p = {"a": w, "b": -w} | def f(x): return [x * v**2 for v in p.values()]
    => p = {k: v + 1 for k, v in p.items()}
p = [(w, -w), (w + 1, w + 2)] | def f(x): |  for a, b in p: x = x * a + b * 2 |  return x
    => p[1] = (p[1][0] * 2, p[1][1]); w += 1
P = collections.namedtuple("P", "w n") | p = P(w, 2) | def f(x): return x * p.w**p.n
    => p = p._replace(w=p.w + 1)
m = Box(a=Box(w=w), step=0) | def f(x): return x * m.a.w => m.a.w = m.a.w + 1; m.step += 1
m = [Box(w=w), Box(w=-w)] | def f(x): return [x * (layer.w + 1) for layer in m]
    => m[1].w = m[1].w * 2
class M(Box): |  def g(self, x): return x * self.w | m = M(w=w, step=0) | f = m.g
    => m.w = m.w + 1; m.step += 1
class M(Box): |  def __call__(self, x): return x * (self.w / 2) | f = m = M(w=w) => m.w = m.w + 1
class M(Box): |  half = property(lambda self: self.w / 2) | m = M(w=w) | f = lambda x: x * m.half
    => m.w = m.w + 1
class M: |  __slots__ = ("w",) | m = M(); m.w = w | def f(x): return x * -m.w => m.w = m.w + 1
class M: |  w = ramp() | class N(M): pass | m = N() | def f(x): return x * -m.w => M.w = M.w + 1
class M(Box): |  def g(self): return -self.w | class N(M): |  def g(self): return super().g() + 1
    | m = N(w=w) | def f(x): return x * m.g() => m.w = m.w + 1
class M: |  def __getattr__(self, name): return p[name] | p = {"a": w} | m = M()
    | def f(x): return x * -m.a => p["a"] = p["a"] + 1
m = Box(w=w, step=0) | def f(x): return x * getattr(m, "k", 2) * m.w * hasattr(m, "w")
    => m.w = m.w + 1; m.step += 1
m = Box(w1=w) | def f(x): return x * -getattr(m, "w" + str(1)) => m.w1 = m.w1 + 1
m = Box(w=w) | def f(x): return x * -copy.copy(m).w => m.w = m.w + 1
m = Box(w=w) | def f(x): return x * -Box(inner=m).inner.w => m.w = m.w + 1
@dataclasses.dataclass(frozen=True) | class D: w: object | m = D(w) | def f(x): return x * -m.w
    => m = D(m.w + 1)
def make(v): |  def put(u): nonlocal v; v = u |  return lambda x: [x * -v for _ in "a"], put
    | f, put = make(w) => w = w + 1; put(w)
def g(v=w): return -v | def f(x): return x * g() => w += 1
def g(*, v={"w": w}): return -v["w"] | def f(x): return x * g()
    => g.__kwdefaults__["v"]["w"] = w = w + 1
p = {"w": w} | def f(x, p=p): return x * p["w"] => p["w"] = p["w"] + 1
f = functools.partial(lambda v, x: x * (v * 2), w) => w += 1
p = {"w": w} | f = functools.partial(lambda x, p: x * -p["w"], p=p) => p["w"] = p["w"] + 1
g = functools.partial(lambda v: -v, v=w) | def f(x): return x * g() => w += 1
m = types.ModuleType("m"); exec("def g(): return -v", vars(m)); m.v = w | f = lambda x: x * m.g()
    => m.v = m.v + 1
@contextlib.contextmanager | def g(): yield -w | def f(x): |  with g() as v: return x * v => w += 1
p = collections.ChainMap({"w": w}) | def f(x): return x * -p["w"] => p["w"] = p["w"] + 1
g = functools.cache(lambda n: ramp(n)) | def f(x): return x * (g(1) * 2) + g(n=2) => g(1)[0] += 1
g = functools.lru_cache(lambda: w * 2) | def f(x): return x * g() => w += 1
g = functools.lru_cache(lambda: (w * 2, 1)) | f = lambda x: x * -g()[0] => w += 1; g.cache_clear()
class M: g = functools.cache(lambda self: ramp()) | m = M() | def f(x): return x * -m.g()
    => m.g()[0] += 1
s = np.array([3, 1]) | def f(x): return x.reshape(s) * w => w += 1
def f(x): text = f"{w} {w.shape}"; return x * w => w += 1
m = Box(w=w, step=0) | def f(x): "{:.2f}".format(1); return x * (lambda m: m.w)(m) => m.step += 1
m = types.SimpleNamespace(w=w, step=0) | f = lambda x: x * (lambda m: m.w)(m) => m.step += 1
"""

OTHER_CHANGES = """
c = Box(scale=2.0) | def f(x): return x * c.scale => c.scale += 1
c = types.SimpleNamespace(on=True) | def f(x): return x if c.on else -x => c.on = not c.on
c = {"k": 0.0} | def f(x): return x * np.copysign(1, c.get("k")) => c["k"] = -c["k"]
c = {} | def f(x): return x * c.get("k", 1) => c["k"] = len(c) + 2
c = Box() | def f(x): return x * getattr(c, "k", 1) => c.k = 5
c = [1, 2] | def f(x): return x * sum(c) * len(c) => c.append(3)
c = [1, 2] | def f(x): return x * c[-1] => c.append(len(c) + 5)
c = {1} | def f(x): return x * len(c) => c.add(len(c) + 1)
c = collections.deque([w]) | def f(x): return x * -c[-1] => w += 1
c = collections.OrderedDict(a=1, b=2) | def f(x): return x * next(iter(c.values()))
    => c.move_to_end(next(iter(c)))
c = bytearray(b"a") | def f(x): return x * c[0] => c[0] += 1
c = contextvars.ContextVar("c", default=1) | def f(x): return x * c.get() => c.set(c.get() + 1)
m = Box(k=1); c = weakref.ref(m) | def f(x): return x * c().k => m.k += 1
c = functools.cache(lambda: Box(k=1)); c() | def f(x): return x * c().k => c().k += 1
def g(x): return x | def f(x): return g(x) => def g(x): return -x
def g(x): return x | def f(x): return g(x) => g.__code__ = (lambda x: -x).__code__
def f(x, k=1): return x * k | g = f => g.__defaults__ = (g.__defaults__[0] + 1,)
class M: |  k = 1 |  def g(self): return self.k | m = M() | def f(x): return x * m.g() => m.k = 4
class M: |  def g(self): return 1 | m = M() | def f(x): return x * m.g() => M.g = lambda _: 7
class M: |  k = 1 |  g = classmethod(lambda cls: cls.k) | def f(x): return x * M.g() => M.k += 1
def g(): return g.k | g.k = 1 | def f(x): return x * g() => g.k += 1
k = 1 | def f(x): return x * globals()["k"] => k += 1
def f(x): return x * float(w[0]) if w.sum() > 8 else x * w.tolist()[1] => w += 1
def f(x): return x * np.array(w) + np.asarray(w)[::-1] => w += 1
def f(x): return x * np.frombuffer(memoryview(w), "f4") => w += 1
def f(x): |  m = np.zeros(3, "f4"); m += w; m[1:] = w[:2]; return x * m => w += 1
def f(x): return x * len(w) * w.shape[0] + w.sum() => w = np.append(w, w[0])
def f(x): return x[:, None] * w => w = np.append(w, w[0])
v = w | def f(x): return x * w + v => v = v + 1
def f(x): return x * w => w = w.astype("f8") / 3
import operator | g = operator.attrgetter("k"); m = Box(k=1) | def f(x): return x * g(m) => m.k += 1
class M: |  k = 1 |  def g(self): return self.k | def f(x): return x * M().g() => M.k += 1
class M: k = property(lambda _: 1) | m = M() | def f(x): return x * m.k => M.k = 3
g = np.poly1d([1.0, 2.0]) | def f(x): return x * g(2.0) => g.coeffs[0] += 1
def f(x): return x * w if type(w) is np.ndarray else x => w += 1
c = [itertools.count()] | def f(x): return [x * next(i) for i in c] => pass
rng = np.random.default_rng(0) | def f(x): return x + rng.normal(size=3) => pass
rng = random.Random(0) | def f(x): return x + rng.random() => pass
c = itertools.count() | def f(x): return x * next(c) => pass
k = 1 | g = functools.cache(lambda: k); g() | def f(x): return x * g() => k += 1; g.cache_clear()
class M: g = staticmethod(functools.cache(ramp)) | def f(x): return x * -M().g() => M.g()[0] += 1
g = functools.cache(ramp) | def f(x): return x * g(x.shape[0]) => g(3)[0] += 1
c = Box(k=1) | def f(x): return x * int("{0.k}".format(c)) => c.k += 1
c = Box(k=1); text = "{c.k}" | def f(x): return x * int(text.format(c=c)) => c.k += 1
c = types.SimpleNamespace(k=1); d = copy.copy(c) | def f(x): return x if c == d else -x => c.k += 1
c = types.SimpleNamespace(k=1) | def f(x): return x * len(f"{c}") => c.k *= 10
c, d = [1], [1] | def f(x): return x if c is d else -x => d = c
v = ramp() | def f(x): return x if v is w else -x => v = w
c, d = {"k": 1}, {"k": 1} | def f(x): c["k"] = 5; return x * d["k"] => c["k"] = 1; d = c
def f(x): return x * abs(-2) => abs = lambda _: 7
def f(x): return x * max(1, 2) => max = min
class M: k = 1 | class N: k = 2 | m = M() | def f(x): return x * m.k => m.__class__ = N
class M: __mul__ = lambda _, x: x | m = M() | def f(x): return m * x => M.__mul__ = lambda _, x: -x
from concurrent.futures import ThreadPoolExecutor | k = 1 | def f(x):
    |  with ThreadPoolExecutor(1) as pool: return x * pool.submit(lambda: k).result() => k += 1
c = np.ones((200, 200), "f4", order="F") | def f(x): return x * np.asarray(c).sum() => c[99, 9] += 9
"""

WRITES = """
h = w | def f(x): global h; h = h + x; return h => h = h * 2 => h
m = Box(h=None) | def f(x): m.h = x if m.h is None else m.h * x => m.h = m.h + 1 => m.h
m = Box() | def f(x): m.last = x * 2; return x => del m.last => m.last
m = Box(on=False) | def f(x): m.on = True => m.on = False => m.on
m = Box(n=0) | def f(x): m.n += 1; return x * m.n => m.n = 10 => m.n
m = Box(w=w) | def f(x): m.w = m.w * 0.5; return x * m.w => m.w += 1 => m.w
p = {"h": w} | def f(x): p["h"] = p["h"] + x => pass => p
p = {"a": w, "b": 1} | def f(x): p.update(a=p.pop("a") * x) => pass => p
p = [w, w] | def f(x): p[0], p[1] = p[1] + x, p[0] => pass => p
log = [] | def f(x): log.append((x * 2, 1)) => log.clear() => log
log = [] | def f(x): log.append(x.sum()); return len(log) => log.pop() => log
p = {} | def f(x): return x * p.setdefault("table", ramp()) => p["table"] += 1 => p
m = Box(a=None) | def f(x): m.a = m.a or Box(w=w); return x * -m.a.w => w += 1 => m.a.w
p = set() | def f(x): p.add(len(p)) => pass => sorted(p)
class M(Box): |  t = functools.cached_property(lambda self: self.w * 2) | m = M(w=w)
    | def f(x): return x * m.t => m.w = m.w + 1 => m.t
"""

ARGUMENT_WRITES = """
p = {"h": w} | def f(p): p["h"] = p["h"] * 2 => p["h"] += 1 => p
p = {"n": 0, "k": "a"} | def f(p): p["n"] += 1; p["new"] = p["n"] * 0.5 => del p["new"] => p["n"]
p = {"a": w, "b": -w} | def f(p): p["a"], p["b"] = p["b"], p["a"] => pass => p, p["a"] is w
p = [w, [w + 1]] | q = p[1] | def f(p): p[1][0] = p[0] * p[1][0] => pass => q
p = [w] | def f(p): p.append(p[-1] + 1) => p.pop(0) => p
p = {"a": w, "b": w} | def f(p): p.pop("a", None) => p["a"] = w => p
@dataclasses.dataclass | class D: h: object | p = D(w) | def f(p): p.h = p.h + 1; return p
    => pass => p, f(p) is p
"""


def ramp():
    return np.arange(1, 4, dtype="f4")


@pytest.mark.parametrize(("source", "change"), cases(WEIGHT_UPDATES))
def test_a_weight_is_current_with_no_second_trace(source, change):
    f, traces = run_twins(source, change, state="w")
    assert (traces, f._hits) == (0, 4)


@pytest.mark.parametrize(("source", "change"), cases(OTHER_CHANGES))
def test_any_other_change_is_seen(source, change):
    run_twins(source, change)


@pytest.mark.parametrize(("source", "change", "state"), cases(WRITES))
def test_each_call_writes_to_the_outside(source, change, state):
    run_twins(source, change, state)


@pytest.mark.parametrize(("source", "change", "state"), cases(ARGUMENT_WRITES))
def test_each_call_writes_to_a_list_dict_or_dataclass_argument(source, change, state):
    run_twins(source, change, state, given="p")


class Cell:
    def __init__(self):
        self.w, self.h, self.scale = ramp(), ramp() * 0, 1

    @pliant.jit
    def step(self, x):
        self.h = self.h + x * self.w * self.scale
        return self.h.sum()


def test_a_method_keeps_its_state_in_each_instance_with_no_second_trace():
    first, second = Cell(), Cell()
    assert [cell.step(ramp()) for cell in (first, first, second)] == [14, 28, 14]
    traces = pliant.stats()["traces"]
    first.w = first.w * 0 - 1
    assert [first.step(ramp()), second.step(ramp())] == [22, 28]
    assert pliant.stats()["traces"] == traces and type(first.w) is type(first.h) is np.ndarray
    first.scale = 2
    with pytest.warns(RecompileWarning, match=r"self\.scale has changed"):
        assert first.step(ramp()) == 10


def test_a_static_object_is_read_in_each_call():
    class Options:
        __eq__, __hash__ = lambda self, other: True, lambda self: 0

    f, first, second = pliant.jit(lambda x, o: x * o.w, static="o"), Options(), Options()
    first.w, second.w = ramp(), -ramp()
    assert [f(ramp(), o).sum() for o in (first, second, first)] == [14, -14, 14]
    assert f._hits == 2


def test_a_flag_has_a_variant_for_each_value_and_strict_names_it():
    config = types.SimpleNamespace(training=True)

    def f(x):
        return x * 2 if config.training else x

    lax, strict = pliant.jit(f), pliant.jit(f, strict=True)
    assert lax(1) == strict(1) == 2
    config.training = False
    with pytest.raises(GuardError, match=r"config\.training has changed"):
        strict(1)
    with pytest.warns(RecompileWarning, match=r"config\.training"):
        assert lax(1) == 1
    for config.training in True, False:
        assert lax(1) == 1 + config.training
    assert lax._hits == 2


def test_a_change_that_leaves_the_program_the_same_does_not_compile():
    p = {"w": ramp(), "step": 0}
    f = pliant.jit(lambda x: x * dict(p)["w"], strict=True)
    for p["step"] in range(2):
        assert f(ramp()).sum() == 14
    p["step"] = 2
    with pytest.warns(RecompileWarning, match=r"every call: p has changed"):
        assert f(ramp()).sum() == 14
    assert f.stats.compiles == 1


def test_a_function_that_is_traced_at_every_call_says_why():
    calls = 0

    @pliant.jit
    def f(x):
        nonlocal calls
        calls += 1
        return x + np.random.rand(3)

    first = f(ramp())
    with pytest.warns(RecompileWarning, match="every call: it draws .* np.random"):
        assert (f(ramp()) != first).all()
    assert calls == 2 and f.stats.compiles == 1


def test_modules_and_the_environment(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("scale = 2")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SHIFT", "1")

    @pliant.jit
    def f(x):
        from late_settings import scale

        return x * scale + int(os.getenv("SHIFT"))

    assert f(1) == f(1) == 3 and f._hits == 1
    with pytest.warns(RecompileWarning):
        sys.modules["late_settings"].scale = 3
        assert f(1) == 4
        monkeypatch.setenv("SHIFT", "2")
        assert f(1) == 5
    del sys.modules["late_settings"]


def test_layers_loops_and_gradients_read_current_values():
    layer, scale = pliant.nn.Linear.create(3, 1, 0), ramp()
    inner = pliant.jit(lambda x: layer(x * -scale).sum())
    f = pliant.jit(lambda x: pliant.scan(lambda c, _: (pliant.grad(inner)(c), 0), x, length=1)[0])
    for _ in range(3):
        layer, scale = dataclasses.replace(layer, weight=layer.weight + 1), scale + 1
        np.testing.assert_allclose(f(ramp()), -scale * layer.weight[0], rtol=1e-6)
    assert f._hits == 2


def test_a_loss_reads_current_values():
    outside = types.SimpleNamespace(w=ramp(), shift=0, steps=0)

    def loss(params, x):
        outside.steps += 1
        return (params * x * (outside.w * 2)).sum() + outside.shift

    state, found = pliant.TrainState(np.ones(3, "f4"), pliant.optim.SGD(0.0)), []
    for outside.w, outside.shift in (ramp(), 0), (-ramp(), 0), (ramp(), 1):
        found.append(state.step(loss, ramp()).loss)
    assert found == [28, -28, 29] and outside.steps == 3 and state.cache.info["misses"] == 2
    with pytest.raises(TracingError, match=r"outside\.steps|outside"):
        state.step(lambda params, x: setattr(outside, "steps", x) or params.sum(), ramp())
    assert outside.steps == 3


def write_in_place(m, x):
    m.w += 1


def write_traced(m, x):
    m.w += x


def write_through_a_view(m, x):
    m.w[1:].fill(0)


def write_through_asarray(m, x):
    np.add.at(np.asarray(m.w).copy(), [0], 1)
    np.add.at(m.w, [0], 1)


def hide_a_traced_value(m, x):
    m.w = types.SimpleNamespace(y=x)


@pytest.mark.parametrize(
    "write",
    [
        write_in_place,
        write_traced,
        write_through_a_view,
        write_through_asarray,
        hide_a_traced_value,
    ],
)
def test_a_write_that_cannot_be_repeated_is_refused_by_name_and_changes_nothing(write):
    w = ramp()
    m = types.SimpleNamespace(w=w, calls=0)

    def f(x):
        m.calls += 1
        write(m, x)

    with pytest.raises(TracingError, match=r"m\.w"):
        pliant.jit(f)(ramp())
    assert m.w is w and w.tolist() == [1, 2, 3] and m.calls == 0


@pytest.mark.parametrize("use", [lambda a, b: a.update(k=b["k"] + 1), lambda a, b: a is b])
def test_an_argument_with_an_alias_is_refused_where_that_matters(use):
    p, q = {"k": ramp()}, {"k": ramp()}
    twice, outside = pliant.jit(use), pliant.jit(lambda a: use(a, q))
    assert not twice(p, q) and not outside(p)
    before = q["k"]
    for call in lambda: twice(q, q), lambda: outside(q):
        with pytest.raises(TracingError, match=r"argument \(dict\) is written or compared"):
            call()
    assert q["k"] is before


def test_an_updated_argument_that_is_also_computed_from_outside_is_refused():
    w = ramp()

    @pliant.jit
    def f(x):
        x += 1
        return x * (w * 2)

    assert [f(ramp()).sum() for _ in range(2)] == [40, 40] and f._hits == 1
    with pytest.raises(TracingError, match="read from outside"):
        f(w)
    assert w.tolist() == [1, 2, 3]


def test_a_large_array_that_is_handed_out_is_traced_once():
    table = np.ones(1 << 15, "f4")
    f = pliant.jit(lambda x: x * np.asarray(table).sum())
    assert [f(1.0) for _ in range(3)] == [table.size] * 3 and f._hits == 2


def test_a_cache_keeps_no_traced_value():
    table = functools.cache(lambda: pliant.arange(3))
    for _ in range(2):
        assert pliant.jit(lambda x: x * table())(ramp()).tolist() == [0, 2, 6]


def test_a_call_that_is_refused_writes_nothing():
    state, log = {"h": ramp()}, []

    @pliant.jit
    def f(state, i):
        state["h"] = state["h"][i]
        log.append(1)

    for _ in range(2):
        with pytest.raises(pliant.ArgumentError):
            f(state, np.array([7]))
        f(state, np.array([2, 1, 0]))
    assert state["h"].tolist() == [1, 2, 3] and log == [1, 1]


def test_a_weight_that_is_replaced_is_freed():
    p = {"w": ramp()}
    f, old = pliant.jit(lambda x: x * p["w"] + p["w"].T * 2), weakref.ref(p["w"])
    f(ramp())
    p["w"] = ramp()
    gc.collect()
    assert old() is None and f(ramp()).sum() == 26


def test_threads_trace_and_call_with_one_weight():
    p = {"w": ramp()}
    shared = pliant.jit(lambda x: x * (p["w"] * 2))

    def work(k):
        own = pliant.jit(lambda x: x * (p["w"] + k))
        return own, [shared(ramp()).sum() + own(ramp()).sum() for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        done = list(pool.map(work, range(8)))
    assert type(p["w"]) is np.ndarray
    p["w"] = -p["w"]
    for k, (own, sums) in enumerate(done):
        assert set(sums) == {42 + 6 * k} and own(ramp()).sum() == 6 * k - 14


counts = {}


def test_what_the_collector_runs_during_a_trace_is_not_repeated():
    counts.update(collections=0, finalized=0)

    class Garbage:
        def __del__(self):
            counts["finalized"] += 1

    def count(phase, _):
        counts["collections"] += phase == "stop"

    f = pliant.jit(lambda x: x + 0 * gc.collect())
    garbage = Garbage()
    garbage.cycle = garbage
    gc.disable()
    gc.callbacks.append(count)
    try:
        del garbage
        for _ in range(3):
            f(ramp())
    finally:
        gc.callbacks.remove(count)
        gc.enable()
    assert (counts["collections"], counts["finalized"]) == (1, 1)


@pytest.mark.parametrize("packed", [False, True])
def test_a_signal_handled_during_a_trace_is_handled_once(packed):
    counts.update(signals=0)

    def handle(number, frame):
        counts["signals"] += 1

    def body(x):
        signal.raise_signal(signal.SIGUSR1)
        return x + 1

    f = pliant.jit(body)
    before = signal.signal(signal.SIGUSR1, (lambda *all: handle(*all)) if packed else handle)
    try:
        for _ in range(3):
            f(ramp())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert counts["signals"] == 1


def test_a_debuggers_hook_sees_the_function_and_stays():
    seen, before = [], sys.gettrace()

    def hook(frame, event, _):
        seen.append(frame.f_code.co_name)

    def body(x):
        return x + 1

    sys.settrace(hook)
    try:
        pliant.jit(body)(1)
        assert sys.gettrace() is hook and "body" in seen
    finally:
        sys.settrace(before)


def test_an_export_refuses_a_function_that_writes_outside(tmp_path):
    with pytest.raises(pliant.UnsupportedError, match=r"writes self\.h"):
        Cell.step.export(tmp_path / "step.c", (Cell(), ramp()))
