"""Runs one program twice, once with `f` jitted, and changes the outside of both between calls."""

import textwrap
import warnings

import numpy as np

import pliant

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, functools, itertools, os, random
import types, weakref
import numpy as np
def ramp(start=1): return np.arange(start, start + 3, dtype="f4")
class Box:
    def __init__(self, **fields): vars(self).update(fields)
w = ramp()
"""


def run_twins(source, change, state="None", prelude="", given="ramp(2)"):
    """Gives the jitted function, and how often it was traced after its first call. `state` is an
    expression that must be equal in both after each call; so must the results."""
    plain, jitted = ({"__name__": "twin", "pliant": pliant} for _ in range(2))
    for names in plain, jitted:
        exec(PRELUDE + prelude + textwrap.dedent(source), names)
    jitted["f"] = function = pliant.jit(jitted["f"])
    for step in range(5):
        found = []
        for names in plain, jitted:
            if step in (2, 3):
                exec(change, names)
            with warnings.catch_warnings(action="ignore", category=pliant.RecompileWarning):
                found.append(pliant.tree_leaves(eval(f"f({given}), ({state})", names)))
        for wanted, got in zip(*found, strict=True):
            assert not isinstance(got, pliant.Array) and "StandIn" not in str(type(got))
            if wanted is not None or got is not None:
                wanted, got = (x.detach() if hasattr(x, "detach") else x for x in (wanted, got))
                np.testing.assert_allclose(got, wanted, rtol=1e-5, err_msg=f"call {step}")
        if step == 0:
            traces = pliant.stats()["traces"]
    return function, pliant.stats()["traces"] - traces
