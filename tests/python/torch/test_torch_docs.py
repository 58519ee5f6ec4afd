"""The Python in the README and the docs that needs PyTorch."""

import numpy as np
import torch
from snippets import NEED_TORCH, covered_by, run, runs

import pliant
import pliant.torch


def test_each_block_has_a_test():
    assert covered_by(globals()) == NEED_TORCH


def run_on_a_layer(request, usage):
    layer, x = torch.nn.Linear(4, 2), torch.ones(3, 4)
    found = run(request, pliant=pliant, torch=torch, model=layer)
    with torch.no_grad():
        torch.testing.assert_close(found["model"](x), layer(x))
    assert usage.compiles == 1
    return found


@runs("README: Pliant")
def test_the_readme(request, usage):
    append, cache = run_on_a_layer(request, usage)["append"], np.zeros(4, "f4")
    assert append(np.ones(2, "f4"), 1, cache) == 3 and cache.tolist() == [0, 1, 1, 0]


@runs("pytorch: PyTorch")
def test_the_two_ways(request, usage):
    run_on_a_layer(request, usage)


@runs("pytorch: One compile")
def test_one_compile(request, usage):
    append = run(request, pliant=pliant, torch=torch, F=torch.nn.functional)["append"]
    cache, table, projection = torch.zeros(1, 8, 9, 128), torch.ones(5, 2), torch.ones(1024, 2)
    seen = 0
    for n in 3, 1, 2:
        seen = append(torch.zeros(1, n, dtype=torch.int64), cache, seen, table, projection)
    assert (seen, cache.sum().item(), usage.compiles) == (6, 6 * 1024 * 2, 1)


@runs("pytorch: Constant weights")
def test_constant_weights(request, usage):
    model, x = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 64)), torch.ones(32)
    model[1].requires_grad_(False)
    found = run(request, pliant=pliant, torch=torch, model=model, x=x)
    gradient, model[0].weight.grad = model[0].weight.grad, None
    y = model(x)
    y.sum().backward()
    torch.testing.assert_close(found["y"].float(), y, rtol=0.02, atol=0.02)
    assert 0 < (gradient - model[0].weight.grad).norm() < 0.2 * gradient.norm()
