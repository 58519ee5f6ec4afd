"""Compares a compiled function with the eager one."""

import copy

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import pliant.torch


def agree(function, *calls, compiler=pliant.torch.jit, **tolerances):
    """Each call's arguments are copied for each side, with their strides and shared memory."""
    compiled = compiler(function)
    for arguments in calls:
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        assert_close(compiled(*ours), function(*theirs), equal_nan=True, **tolerances)
        assert_close(ours, theirs, equal_nan=True, **tolerances)


def _with_gradients(function, arguments, weights):
    results = tree_leaves(function(*arguments))
    total = sum(x.sin().sum() for x in results if x.requires_grad)
    inputs = [x for x in (*arguments, *weights) if getattr(x, "requires_grad", False)]
    return results, torch.autograd.grad(total, inputs)


def agree_with_gradients(function, *calls, compiler=pliant.torch.jit, eager=None):
    """Those of the arguments, and of a module's parameters. Returns the compiled function."""
    compiled = compiler(function)
    weights = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    for arguments in calls:
        results = (_with_gradients(f, arguments, weights) for f in (compiled, eager or function))
        assert_close(*results, rtol=1e-4, atol=1e-5)
    return compiled


def with_torch_compile(function):
    return torch.compile(function, backend="pliant", fullgraph=True)


def with_dynamic_compile(function):
    return torch.compile(function, backend="pliant", dynamic=True)


def interpreted(function):
    """For tests of the tracing, which need not wait for the C compiler."""
    return pliant.torch.jit(function, options={"backend": "interpreter"})
