"""Compares a compiled function with the eager one."""

import copy

import torch
from torch.testing import assert_close

import pliant.torch


def agree(function, *calls, compiler=pliant.torch.jit, **tolerances):
    """Each call's arguments are copied for each side, with their strides and shared memory."""
    compiled = compiler(function)
    for arguments in calls:
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        assert_close(compiled(*ours), function(*theirs), equal_nan=True, **tolerances)
        assert_close(ours, theirs, equal_nan=True, **tolerances)


def with_torch_compile(function):
    return torch.compile(function, backend="pliant", fullgraph=True)


def with_dynamic_compile(function):
    return torch.compile(function, backend="pliant", dynamic=True)


def interpreted(function):
    """For tests of the tracing, which need not wait for the C compiler."""
    return pliant.torch.jit(function, options={"backend": "interpreter"})
