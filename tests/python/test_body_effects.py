"""The body of a loop or a branch is traced once, so Python's side effects in it are refused."""

import numpy as np
import pytest
from twins import PRELUDE

import pliant
from pliant import TracingError

pytestmark = pytest.mark.usefixtures("interpreted")

BODIES = {
    "scan": "pliant.scan(lambda c, _: (body(c), None), x, length=3)[0]",
    "while_loop": "pliant.while_loop(lambda c: c.sum() < 20, body, x, 3)",
    "cond": "pliant.cond(x.sum() < 0, body, lambda c: c * 8, x)",
}
WITH_BODY = """
m, log, memo, rng = Box(n=0, on=False), [], {{}}, random.Random(0)
class Lazy: size = functools.cached_property(lambda self: 2)
lazy = Lazy()
def f(x):
    own, count = Box(items=[]), 0
    m.n += 1; log.append(0); memo["before"] = 1
    def body(c):
        nonlocal count
        {statement}
        return c * 2
    return {loop}
"""


def with_body(statement, loop):
    names = {"__name__": "twin", "pliant": pliant}
    exec(PRELUDE + WITH_BODY.format(statement=statement, loop=BODIES[loop]), names)
    return pliant.jit(names["f"]), names


@pytest.mark.parametrize("loop", BODIES)
@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("m.n += 1", r"m\.n"),
        ("m.on = True", r"m\.on"),
        ("m.last = c", r"m\.last"),
        ("log.append(1)", "log"),
        ("memo[1] = memo.get(1, 0) + 1", r"memo\[1\]"),
        ("rng.random()", "random numbers from rng"),
        ("count += 1", "count"),
        ("own.items.append(c)", "own"),
    ],
)
def test_a_write_in_the_body_of_a_loop_or_a_branch_is_refused_by_name(statement, name, loop):
    f, names = with_body(statement, loop)
    with pytest.raises(TracingError, match=f"traced once, but it .*{name}"):
        f(np.arange(1, 4, dtype="f4"))
    assert (vars(names["m"]), names["log"], names["memo"]) == ({"n": 0, "on": False}, [], {})


@pytest.mark.parametrize(
    "statement",
    [
        "c = c * memo.setdefault(1, np.ones(3, 'f4'))",
        "c = c * lazy.size / 2",
        "m.on = True; c = c * len(log) * len(memo); m.on = False",
    ],
)
def test_a_body_may_fill_a_cache_or_undo_its_write(statement):
    f, names = with_body(statement, "scan")
    assert f(np.arange(1, 4, dtype="f4")).tolist() == [8, 16, 24] and names["log"] == [0]
