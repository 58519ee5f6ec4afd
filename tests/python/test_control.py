"""Loops and conditions."""

import numpy as np
import pytest

import pliant


def test_a_scan_and_its_gradient_at_every_length():
    def recur(decay, xs):
        last, all_steps = pliant.scan(lambda h, x: (h * decay + x["x"], h), pliant.zeros(1), xs)
        return last.sum(), all_steps

    f = pliant.value_and_grad(recur, has_aux=True)
    for xs, last, steps, slope in ([1], 1, [0], 0), ([1, 2, 3], 11, [0, 1, 4], 6), ([], 0, [], 0):
        (got, got_steps), got_slope = f(2.0, {"x": np.float32(xs)})
        assert (got, got_steps[:, 0].tolist(), got_slope) == (last, steps, slope)
    assert f.stats.compiles == 1


def test_a_body_gets_the_index_and_writes_its_carry():
    table = np.float32([[1, 2], [3, 4]])

    @pliant.jit(strict=True)
    def f(start, n):
        def body(carry, i):
            carry["seen"][i] = pliant.asarray(table.T)[i % 2, 1] + max(i, 1)
            return {"count": carry["count"] + 1, "seen": carry["seen"], "tag": "t"}, i * i

        carry, squares = pliant.scan(body, {"seen": start, "count": 0, "tag": "t"}, length=n)
        return carry["seen"], carry["count"], squares

    start = np.zeros(4, "f4")
    assert [x.tolist() for x in f(start, 3)] == [[4, 5, 5, 0], 3, [0, 1, 4]]
    with pytest.raises(pliant.ArgumentError, match=r"test_control.py:\d+"):
        f(start, 5)
    assert not start.any()


def test_rows_stop_by_themselves():
    @pliant.jit(strict=True)
    def collatz(x, limit):
        def body(carry):
            x, steps, total = carry
            return pliant.where(x % 2, 3 * x + 1, x // 2), steps + 1, total + 1

        return pliant.while_loop(lambda c: c[0] != 1, body, (x, x * 0, 0), limit)

    assert [x.tolist() for x in collatz(np.array([1, 4, 6]), 100)] == [[1, 1, 1], [0, 2, 8], 8]
    assert [x.tolist() for x in collatz(np.array([6]), 2)] == [[10], [2], 2]
    doubled = pliant.jit(
        lambda x: pliant.scan(lambda c, _: (2 * c, c), x, length=4, until=lambda c: c > 3)
    )
    assert doubled(np.array([1, 2]))[1].T.tolist() == [[1, 2, 0, 0], [2, 0, 0, 0]]


def test_only_the_chosen_branch_runs():
    def pick(x, i):
        return pliant.cond(i < len(x), lambda x: x[i] ** 2, lambda x: x.sum(), x)

    f = pliant.value_and_grad(pick)
    for i, value, gradient in (1, 9, [0, 6]), (7, 5, [1, 1]):
        got = f(np.float32([2, 3]), i)
        assert (got[0], got[1].tolist()) == (value, gradient)
    assert f.stats.compiles == 1


def writes_outside(x):
    def body(carry, _):
        x[0] += 1
        return carry, None

    pliant.scan(body, 0, length=2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (writes_outside, "pass it in and return it"),
        (
            lambda x: pliant.scan(lambda c, x: (c + x, None), 0, x),
            "changes from i64 to f32",
        ),
        (lambda x: pliant.scan(lambda c, x: ((c,), None), (x, x), x), "expected a tuple"),
        (lambda x: pliant.scan(lambda c, i: (c if i else -c, None), x, length=2), "index"),
        (lambda x: pliant.cond(x[0] > 0, lambda: x, lambda: None), "changes"),
        (lambda x: pliant.cond(x[0] < 0, lambda: x, lambda: x[1:]), "sizes|hold"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pliant.jit(function)(np.ones(2, "f4"))
