"""Agreement with NumPy at the edges: extreme numbers, empty axes, layouts and subclasses."""

import itertools
import sys

import numpy as np
import pytest
import sweep

import pliant
from pliant import ArgumentError

pytestmark = [
    pytest.mark.usefixtures("interpreted"),
    pytest.mark.filterwarnings("ignore::pliant.RecompileWarning"),
]

INTS = np.array([-(2**31), -1, 0, 5, 2**31 - 1], "i4")


def test_every_function_agrees_with_numpy_or_refuses():
    results = {source: sweep.sweep(source, seed=0, count=4) for source in sweep.EXPRESSIONS}
    assert not {source: wrong for source, (wrong, _) in results.items() if wrong}
    assert sum(taken for _, taken in results.values()) > 3 * len(results)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: np.clip(x, -n - 1, n),
        lambda x, n: (x < n, x == n, -n < x, x != n + 0.0, x < pliant.asarray(n) if n else x),
        lambda x, n: x / n,
    ],
)
def test_an_int_beyond_the_dtype_counts_by_its_value(function, monkeypatch):
    for static, n in itertools.product([(), "n"], [2**31, 2**32 + 5, sys.maxsize, 4]):
        found = pliant.jit(function, static=static)(INTS, n)
        with monkeypatch.context() as patch:
            patch.setattr(pliant, "asarray", np.asarray)
            np.testing.assert_allclose(found, function(INTS, n), rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x + n,
        lambda x, n: np.minimum(x, n),
        lambda x, n: np.where(x > 0, x, n),
        lambda x, n: np.full_like(x, n),
        lambda x, n: sweep.put(x, 0, n),
        lambda x, n: x * (pliant.arange(2) * n).sum(),
    ],
)
def test_an_int_that_would_wrap_is_refused(function):
    f = pliant.jit(function, strict=True)
    assert f(INTS, 1).dtype == np.int32
    for attempt in f, pliant.jit(function, static="n"):
        with pytest.raises((ArgumentError, OverflowError), match="out of bounds for i32"):
            attempt(INTS, 2**31)


@pytest.mark.parametrize("reduce", [np.max, np.min, np.argmax, np.argmin, lambda x: max(x[:, 0])])
def test_the_extreme_of_nothing_is_refused_whichever_call_comes_first(reduce):
    for sizes in (0, 2, 0), (2, 0):
        f = pliant.jit(lambda x: reduce(x))
        for x in (np.ones((n, 3), "f4") for n in sizes):
            if x.size:
                assert f(x) == reduce(x)
                continue
            with pytest.raises(ValueError, match="of nothing"):
                f(x)


def test_an_empty_axis_that_is_not_reduced_or_has_an_initial_value():
    f = pliant.jit(lambda x: (x.max(1), x.max(0, initial=-1), pliant.logsumexp(x)))
    rows, columns, total = f(np.ones((0, 2), "f4"))
    assert (rows.tolist(), columns.tolist(), total) == ([], [-1, -1], -np.inf)


def test_python_numbers_raise_where_python_does():
    for function in lambda a, b: a / b, lambda a, b: a % b, lambda a, b: b**-a:
        f = pliant.jit(function)
        assert f(2.0, 4.0) == function(2.0, 4.0)
        with pytest.raises(ArgumentError, match="zero"):
            f(2.0, 0.0)
    with pytest.raises(ValueError, match="negative powers"):
        pliant.jit(lambda x: x**-1)(INTS)


VIEWS = """
x.ravel(); x.reshape(-1); x.T.ravel(); x.T.reshape(-1); x[:, ::2].reshape(-1); x[:, ::2].ravel()
x[::2].reshape(-1, 2); x[::2, None].reshape(-1, 2, 2); x[::-1, ::-1].reshape(-1); x[:, :1].ravel()
x[1:].ravel(); x.T.reshape(2, 2, -1); x.reshape(-1, 2, 2)[::2].reshape(-1, 4)
x[:, 0].reshape(-1, 1)
x.reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, 4); x.T.T.ravel()[::2].reshape(2, -1); x.flatten()
"""
LAYOUTS = [np.copy, np.asfortranarray, lambda x: np.repeat(x, 2, 0)[::2], lambda x: x[::-1]]


@pytest.mark.parametrize("view", VIEWS.strip().replace("\n", "; ").split("; "))
@pytest.mark.parametrize("write", ["y[...] = -1", "x += 1"])
def test_a_write_shows_in_the_same_arrays_as_in_numpy(view, write):
    names = {}
    exec(f"def f(x):\n y = {view}; {write}; return y * 1", names)
    f = pliant.jit(names["f"])
    for rows, layout in itertools.product([3, 1, 4, 2, 0], LAYOUTS):
        before = np.arange(rows * 4.0).reshape(rows, 4)
        x, expected = layout(before.copy()), layout(before.copy())
        try:
            wanted = names["f"](expected)
            found = f(x)
        except ArgumentError as error:
            assert "x: is not row-major" in str(error) and not x.flags.c_contiguous
            np.testing.assert_array_equal(x, layout(before))
        except ValueError:  # NumPy cannot infer the -1 of an empty array
            assert not rows
        else:
            np.testing.assert_array_equal(found, wanted)
            np.testing.assert_array_equal(x, expected)


def test_any_layout_will_do_where_no_write_shows_the_difference():
    x = np.asfortranarray(np.arange(8.0).reshape(2, 4))
    assert pliant.jit(lambda x: x.ravel())(x).tolist() == list(range(8))
    pliant.jit(lambda x: x.reshape(len(x), 2, -1).__imul__(2))(x)
    assert x[1].tolist() == [8, 10, 12, 14]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_subclass_with_its_own_arithmetic_is_refused(tmp_path):
    f, plain = pliant.jit(lambda x: (x * x).sum()), np.ones((2, 2))
    f(plain)
    masked = np.ma.array(plain, mask=[[0, 1], [0, 0]])
    for odd in masked, np.matrix(plain):
        with pytest.raises(TypeError, match=f"x: a {type(odd).__name__}"):
            f(odd)
    for attempt, name in [
        (lambda: pliant.jit(lambda x: x * masked)(plain), "masked"),
        (lambda: pliant.Store({"w": masked}), "w"),
        (lambda: pliant.TrainState({"w": masked}), "w"),
    ]:
        with pytest.raises(TypeError, match=f"{name}: .*[mM]asked"):
            attempt()
    np.save(tmp_path / "x", plain)
    assert f(np.load(tmp_path / "x.npy", mmap_mode="r")) == f(plain.astype(">f8")) == 4
    with pytest.raises(ArgumentError, match="x: is updated in place"):
        pliant.jit(lambda x: x.__iadd__(1))(plain.astype(">f8"))


def test_the_triangle_of_a_vector_is_square():
    f = pliant.jit(lambda x: (np.tril(x), np.triu(x, 1)), strict=True)
    for x in np.arange(3), np.arange(0):
        np.testing.assert_array_equal(f(x), (np.tril(x), np.triu(x, 1)))
