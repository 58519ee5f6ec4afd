"""PyTorch's own CUDA tensors. `make gpu-check` runs this, since no stand-in can."""

import pytest
import torch

import pliant

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a real GPU")


def test_a_call_comes_after_the_work_in_the_current_stream():
    def add(total, x):
        total += x
        return total * 2

    with torch.cuda.stream(torch.cuda.Stream()):
        for function in (pliant.jit(add), torch.compile(add, backend="pliant")):
            total, x = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda")
            for step in range(1, 4):
                torch.cuda._sleep(20_000_000)
                x.fill_(1)
                doubled = function(total, x)
                x.zero_()
                assert doubled.is_cuda
                assert (doubled == 2 * step).all()
                assert (total == step).all()


def test_a_block_trains_as_in_pytorch():
    torch.manual_seed(0)
    weight = torch.randn(48, 16, device="cuda", requires_grad=True)

    def loss(x):
        q, k, v = (x @ weight.T).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.square().mean()

    compiled, before = torch.compile(loss, backend="pliant"), pliant.stats()["fallback_ops"]
    for length in (5, 40):
        x = torch.randn(2, length, 16, device="cuda") / 4
        ours, theirs = (torch.autograd.grad(f(x), weight)[0] for f in (compiled, loss))
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert pliant.stats()["fallback_ops"] == before


@pytest.mark.parametrize("compiler", [pliant.jit, lambda f: torch.compile(f, backend="pliant")])
def test_record_stream_keeps_a_result_for_another_stream(compiler):
    double, x, side = (
        compiler(lambda x: x * 2),
        torch.ones(1 << 20, device="cuda"),
        torch.cuda.Stream(),
    )
    zeros = torch.zeros_like(x)
    double(x)
    before = torch.cuda.memory_allocated()
    result = double(x)
    assert torch.cuda.memory_allocated() - before >= result.nbytes
    with torch.cuda.stream(side):
        torch.cuda._sleep(500_000_000)
        copy = result.clone()
    result.record_stream(side)
    del result
    later = [double(zeros) for _ in range(4)]
    torch.cuda.synchronize()
    assert (copy == 2).all()
    assert not any(result.any() for result in later)
