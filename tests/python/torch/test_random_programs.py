"""Random programs against eager. PLIANT_SEEDS=100:400 runs other seeds."""

import os

import pytest
import torch
from random_programs import Program
from torch.testing import assert_close

import pliant.torch

SEEDS = range(*map(int, os.environ.get("PLIANT_SEEDS", "0:8").split(":")))
OPTIONS = {"backend": "interpreter"}
pytestmark = pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning", "ignore:var")


def whole(tensor):
    return tensor if tensor._base is None else tensor._base


def gradient(results, weight):
    parts = [x.sin().sum() for x in results if isinstance(x, torch.Tensor)]
    return torch.autograd.grad(sum(parts, weight.sum()), weight)


def check_call(program, compiled, numbers):
    ours, our_weight = program.arguments(*numbers), program.weight
    theirs, their_weight = program.arguments(*numbers), program.weight
    try:
        expected = program.function(*theirs)
    except (RuntimeError, IndexError, TypeError, ZeroDivisionError):
        if program.returns_all:  # or else the failing line may be dead code
            with pytest.raises((RuntimeError, IndexError, TypeError, ZeroDivisionError)):
                compiled(*ours)
        return
    try:
        wanted = gradient(expected, their_weight) if program.trains else None
    except RuntimeError:  # it writes over what its backward pass needs
        return
    results = compiled(*ours)
    memory = [[whole(x) for x in arguments[:2]] for arguments in (ours, theirs)]
    assert_close((results, memory[0]), (expected, memory[1]), equal_nan=True, rtol=1e-4, atol=1e-4)
    if program.trains:
        assert_close(gradient(results, our_weight), wanted, equal_nan=True, rtol=1e-3, atol=1e-3)
    elif not program.may_copy:
        for tensor in memory[0] + memory[1]:
            tensor += 100
        assert_close(results, expected, equal_nan=True, rtol=1e-4, atol=1e-4)


def check(program, compiled):
    calls = program.calls(6)
    for count, numbers in enumerate(calls, 1):
        try:
            check_call(program, compiled, numbers)
        except BaseException as error:
            error.add_note(f"{program.source}\nafter the calls {calls[:count]}")
            raise


@pytest.mark.parametrize("seed", SEEDS)
def test_jit_equals_eager(usage, seed):
    program = Program(seed)
    check(program, pliant.torch.jit(program.function, options=OPTIONS))


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_dynamic_compile_equals_eager(usage, seed):
    program = Program(-1 - seed)
    check(program, torch.compile(program.function, backend="pliant", dynamic=True, options=OPTIONS))
