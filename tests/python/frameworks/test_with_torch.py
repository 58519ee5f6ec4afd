"""A jitted function as one part of a PyTorch model."""

import copy

import numpy as np
import pytest
import torch

import pliant


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int32])
def test_tensors_pass_without_a_copy(dtype):
    @pliant.jit(strict=True)
    def f(x, total):
        total += x.T
        return total, x * 2

    for total in torch.ones(3, 2, dtype=dtype), torch.ones(4, 6, dtype=dtype)[:2, ::2].T:
        x = torch.arange(6, dtype=dtype).view(2, 3)
        same, doubled = f(x, total)
        assert same is total and torch.equal(total, x.T + 1)
        assert doubled.dtype == dtype and torch.equal(doubled, x * 2)


@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_state_dict_trains_as_its_module_does(keep_vars):
    module = torch.nn.Module()
    module.a = module.b = torch.nn.Parameter(torch.tensor([3.0]))
    module.c = torch.nn.Parameter(torch.ones(1), requires_grad=not keep_vars)
    state = pliant.TrainState(module.state_dict(keep_vars=keep_vars), pliant.optim.SGD(0.1))
    state.step(lambda p: (p["a"] * p["b"] + p["c"]).sum())
    (module.a * module.b + module.c).sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert module.a.item() == pytest.approx(2.4)
    for name, tensor in module.state_dict().items():
        assert state.params[name] == pytest.approx(tensor.item())


def test_tensors_that_cannot_be_read_or_written_are_named():
    @pliant.jit
    def f(x):
        x += 1

    f(torch.ones(2))
    for bad in torch.ones(2, device="meta"), torch.ones(2).to_sparse(), torch.ones(2) * 1j:
        with pytest.raises(TypeError, match="x: "):
            f(bad)
    with pytest.raises(ValueError, match=r"x: .* share memory"):
        f(torch.ones(1).expand(2))
    with pytest.raises(TypeError, match="resolve_neg"):
        f(torch.tensor([1j, 2j]).conj().imag)
    with pytest.raises(RuntimeError, match="x: is a leaf"):
        f(torch.ones(2, requires_grad=True))


def test_it_trains_inside_a_model_like_eager():
    def block(x, gate, scale, layer, tanh):
        return tanh(x @ layer.weight.T + layer.bias) * gate * scale, x.shape[0], x.argmax(-1)

    def train(layers, block):
        optimizer, losses = torch.optim.SGD(layers.parameters(), lr=0.1), []
        for n in 1, 4, 3:
            x = torch.linspace(-1, 1, n * 3).view(n, 3)
            y, rows, _ = block(layers[0](x), layers[0].bias, 0.5 * n)
            loss = layers[2](y).square().sum() / rows
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, list(layers.parameters())

    torch.manual_seed(0)
    eager = torch.nn.ModuleList(torch.nn.Linear(*sizes) for sizes in [(3, 5), (5, 5), (5, 1)])
    mixed = copy.deepcopy(eager)
    jitted = pliant.jit(lambda x, g, s: block(x, g, s, mixed[1], pliant.tanh), strict=True)
    with torch.no_grad():  # leaves a route that a call with gradients must not take
        assert not jitted(torch.ones(2, 5), mixed[0].bias, 1.0)[0].requires_grad
    before = pliant.stats()["compiles"]
    expected = train(eager, lambda x, g, s: block(x, g, s, eager[1], torch.tanh))
    torch.testing.assert_close(train(mixed, jitted), expected, atol=1e-6, rtol=1e-5)
    assert pliant.stats()["compiles"] == before + 1


def test_gradients_pass_through_updates_in_place():
    @pliant.jit
    def append(cache, row, i, calls):
        calls += 1
        cache[i] = row * cache[i - 1]
        return cache.sum() * calls

    def twice(row):
        cache, calls = row.expand(3, 2).clone(), np.zeros((), "f8")
        return append(cache, row, 1, calls) * append(cache, row, 2, calls), cache

    assert torch.autograd.gradcheck(
        twice, torch.tensor([0.5, 2.0], dtype=torch.float64, requires_grad=True)
    )


def test_autograd_learns_of_a_write():
    @pliant.jit
    def clear(x):
        x[...] = 0

    for _ in range(2):  # the first call and a warm one
        x = torch.ones(2)
        y = (torch.ones(2, requires_grad=True) * x).sum()
        clear(x)
        with pytest.raises(RuntimeError, match="inplace operation"):
            y.backward()


def test_it_runs_inside_torch_compile():
    double = pliant.jit(lambda x: x * 2)
    compiled = torch.compile(lambda x: double(x + 1) + 1, backend="eager")
    assert [compiled(torch.ones(n)).sum().item() for n in (1, 2)] == [5, 10]


def test_a_negated_view_keeps_its_sign():
    negated = torch.tensor([[1j, 2j]]).conj().imag
    assert pliant.Store({"w": negated})["w"].tolist() == [[-1, -2]]
    assert pliant.TrainState({"w": negated}).params["w"].tolist() == [[-1, -2]]
    with pytest.raises(TypeError, match="resolve_neg"):
        pliant.jit(lambda x: x * negated)(torch.ones(2))
