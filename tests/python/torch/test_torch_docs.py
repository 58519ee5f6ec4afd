"""The Python in the README and the docs that needs PyTorch."""

import torch
from snippets import NEED_TORCH, covered_by, run, runs

import pliant
import pliant.torch


def test_each_block_has_a_test():
    assert covered_by(globals()) == NEED_TORCH


@runs("README: From PyTorch")
def test_the_readme(request, usage):
    assert run(request)["y"].shape == (500, 64) and usage.compiles == 1


@runs("speed-up-pytorch: Compile a model")
def test_the_guide(request, usage):
    run(request)  # the block compares its results with eager's
    assert (usage.compiles, usage.fallback_ops) == (1, 0)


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
