"""Tensors and modules from outside a jitted function are current at each call."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from twins import run_twins

import pliant

pytestmark = pytest.mark.usefixtures("interpreted")

PRELUDE = """
import torch
torch.manual_seed(0)
w = torch.nn.Parameter(torch.tensor(w))
m = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
"""


def twins(source, change):
    change = f"with torch.no_grad(): {change}"
    return run_twins(source, change, prelude=PRELUDE, given="torch.tensor(ramp(2))")


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("def f(x): return x * w.exp()", "w.zero_()"),
        ("def f(x): return w * x + torch.softmax(w, 0) * w.max(0).values", "w.data[1] += 1"),
        ("def f(x): return x * (w * torch.arange(3))", "w = torch.nn.Parameter(w + 1)"),
        ("def f(x): h = w * 2; h += 1; return x * h.relu_()", "w.sub_(2)"),
        ("def f(x): return x * torch.tensor(w.detach().numpy() * 2)", "w.add_(1)"),
        ("def f(x): return x @ m[0].weight.T", "m[0].weight = torch.nn.Parameter(-m[0].weight)"),
        ("def f(x): return x * m(w)", "m[0].bias.add_(1)"),
        ("def f(x): return x * sum(p.sum() for p in m.parameters())", "m[0].bias.data += 1"),
        ("m[0].n = 0\ndef f(x): return x * m[0].bias", "m[0].n += 1; m[0].bias.data += 1"),
        ("def f(x): text = f'{w}'; return x * w", "w.add_(1)"),
    ],
)
def test_a_tensor_is_current_with_no_second_trace(source, change):
    assert twins(source, change)[1] == 0


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("def f(x): return x * w[0].item() if w.sum() > 8 else x", "w.add_(1)"),
        ("def f(x): return x * 2 if m.training else x", "m.train(not m.training)"),
        ("def f(x): return x * m(w)", "m[1] = torch.nn.ReLU()"),
        ("def f(x): h = torch.zeros(3); h += w; return x * h", "w.add_(1)"),
        ("v = ramp()\ndef f(x): return x * torch.from_numpy(v).exp()", "v += 1"),
        ("g = torch.Generator()\ndef f(x): return x + torch.rand(3, generator=g)", "pass"),
    ],
)
def test_any_other_change_is_seen(source, change):
    twins(source, change)


def test_gradients_reach_a_parameter_through_eager_operations_at_every_step():
    def loss(x, w):
        with torch.no_grad():
            scale = w.abs().max()
        return (x * w.exp() / scale).sum()

    ours, theirs = (torch.nn.Parameter(torch.tensor([0.5, -1.0])) for _ in range(2))
    f, x = pliant.jit(lambda x: loss(x, ours), strict=True), torch.tensor([1.0, 2.0])
    optimizer = torch.optim.SGD([ours, theirs], lr=0.1)
    with torch.no_grad():
        f(x)
    for _ in range(3):
        optimizer.zero_grad()
        (f(x) + loss(x, theirs)).backward()
        optimizer.step()
        torch.testing.assert_close(ours, theirs)


def test_the_backward_pass_follows_the_forward_pass():
    config, x = {"power": 2}, torch.tensor(3.0, requires_grad=True)
    y = pliant.jit(lambda x: x ** config["power"])(x)
    config["power"] = 3
    y.backward()
    assert x.grad == 6


def test_random_numbers_are_drawn_for_each_call():
    f = pliant.jit(lambda x: x + torch.randn(3))
    first = f(torch.zeros(3))
    with pytest.warns(pliant.RecompileWarning, match="randn draws random numbers"):
        assert (f(torch.zeros(3)) != first).all()


def test_a_write_to_a_tensor_from_outside_is_refused():
    total = torch.zeros(2)
    for write in lambda x: total.add_(1), lambda x: total.data[:1].fill_(1):
        with pytest.raises(pliant.TracingError, match="total cannot be written"):
            pliant.jit(write)(1)
    assert not total.any()


@pytest.mark.filterwarnings("ignore::pliant.RecompileWarning")
def test_an_array_of_jax_is_current():
    p = {"w": jnp.ones(2)}
    by_operator, by_function = (
        pliant.jit(f, strict=True) for f in (lambda x: x * -p["w"], lambda x: x * jnp.sign(p["w"]))
    )
    for sign in 1, -1, 1:
        p["w"] = jnp.full(2, sign, "float32")
        assert by_function(np.ones(2, "f4"))[0] == -by_operator(np.ones(2, "f4"))[0] == sign
    assert by_operator._hits == 2


def test_a_dataclass_that_jax_flattens_is_current():
    source = """
    import jax
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Params: w: object
    p = Params(jax.numpy.ones(3))
    def f(x): return x * jax.tree.leaves(p)[0]
    """
    assert run_twins(source, "p.w = p.w + 1")[1] == 0
