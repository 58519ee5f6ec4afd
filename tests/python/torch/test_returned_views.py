"""Results and arguments that share memory with an argument which the function writes."""

import pytest
import torch
from agreement import agree, with_dynamic_compile, with_torch_compile
from torch.testing import assert_close

import pliant.torch


@pytest.mark.parametrize("compiler", [with_dynamic_compile, pliant.torch.jit])
def test_a_view_with_a_negative_bound_and_then_a_write(usage, compiler):
    def function(j, k):
        t = j[0, -k:]
        j[-1, :] = 0
        u = t[None]  # noqa: F841 (it ties the row's length to k)
        return t

    compiled = compiler(function)
    assert compiled(torch.arange(35.0).view(5, 7), -6).tolist() == [6]
    agree(function, (torch.arange(35.0).view(5, 7), 2), compiler=lambda _: compiled)


def test_strides_hold_where_a_size_falls_as_a_symbol_grows(usage):
    def function(x, k):
        return x.new_ones(3, 2 - k) * 2, x.new_ones(2 - k, 3).T * 2

    agree(function, (torch.ones(2), -3), (torch.ones(2), -1), check_stride=True)


@pytest.mark.parametrize("trains", [False, True])
def test_the_argument_may_lie_anywhere_in_its_storage(usage, trains):
    def function(x, weight, k):
        x.add_(weight)
        return x[k:, 1:], x.split(k)[0]

    results = []
    for run in function, with_dynamic_compile(function):
        weight = torch.ones(3, requires_grad=trains)
        whole = torch.arange(42.0).view(6, 7).clone()
        views = run(whole[2:, 1:7:2], weight, 2)
        if trains:
            (views[0].sum() + 2 * views[1].sum()).backward()
        views = [view.detach() for view in views]
        whole.detach().neg_()
        results.append((views, whole, weight.grad))
    assert_close(*results)


def test_a_view_of_a_cache_does_not_copy_it(usage):
    def function(cache, new, at):
        cache[at : at + len(new)] = new
        return cache[: at + len(new)]

    agree(function, *[(torch.randn(9, 2), torch.randn(n, 2), at) for n, at in [(3, 2), (1, 5)]])
    assert {(p.info["outputs"], p.info["state_copies"]) for p in usage.programs} == {(0, 0)}


@pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning")
@pytest.mark.parametrize("starts", [(4, 2, 1), (2, 1, 4)], ids=str)
@pytest.mark.parametrize("compiler", [with_torch_compile, pliant.torch.jit])
def test_arguments_may_overlap_in_one_call_and_not_in_another(usage, compiler, starts):
    def function(written, read):
        written += 1
        return read * 2

    compiled = compiler(function)
    for start in starts:
        ours, theirs = torch.arange(9.0), torch.arange(9.0)
        result = compiled(ours[:3], ours[start : start + 3])
        assert_close((result, ours), (function(theirs[:3], theirs[start : start + 3]), theirs))


def test_parts_of_one_tensor_that_lie_apart_cause_no_fallback(usage):
    calls = [(torch.ones(3), torch.ones(3)), tuple(torch.randn(2, 3))]
    agree(lambda written, read: written.add_(read) * 2, *calls)
    assert usage.fallback_ops == 0
