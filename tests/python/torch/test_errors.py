"""What eager refuses is refused, with an exception of eager's type."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import agree, interpreted, with_torch_compile
from torch import tensor
from torch._dynamo.exc import TorchRuntimeError
from torch.autograd import forward_ad

import pliant.torch

pytestmark = pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning")

INTS, FLOATS = tensor([7, -7, 3]), torch.arange(6.0).view(2, 3)
PAIR, CHANCES = tensor([0, 1]), tensor([0.0, 1.0, 1.0])


def refuses_as_eager(compiled, function, *arguments):
    with pytest.raises((RuntimeError, IndexError, ZeroDivisionError)) as eager:
        function(*copy.deepcopy(arguments))
    kind = RuntimeError if eager.errisinstance(RuntimeError) else eager.type
    with pytest.raises((kind, TorchRuntimeError)):  # Dynamo's, for what it finds while tracing
        compiled(*copy.deepcopy(arguments))


@pytest.mark.parametrize("compiler", [with_torch_compile, pliant.torch.jit])
def test_division_by_zero_names_the_line_and_writes_nothing(usage, compiler):
    def function(total, x, y):
        total += 1
        total += x // y

    compiled, total = compiler(function), torch.zeros(3, dtype=torch.int64)
    message = r"floor_divide at test_errors\.py:\d+: ZeroDivisionError: .* by zero \(entry 1\)"
    with pytest.raises(RuntimeError, match=message):
        compiled(total, INTS, tensor([2, 0, 1]))
    assert not total.any()
    compiled(total, INTS, tensor([2, 2, 1]))
    assert total.tolist() == [4, -3, 4]
    assert (usage.compiles, usage.fallback_ops) == (1, 0)


# A function of one argument, a value that it takes, and those that it refuses.
AT_RUN_TIME = {
    "remainder": (lambda y: INTS % y, INTS, INTS * 0),
    "fmod": (lambda y: INTS.int().fmod(y), INTS.int(), INTS.int() * 0),
    "truncating": (lambda y: INTS.div(y, rounding_mode="trunc"), tensor(2), tensor(0)),
    "by an int": (lambda k: INTS // k, -2, 0),
    "by a size": (lambda x: INTS % len(x[1:]), INTS, INTS[:1]),
    "of ints": (lambda k: INTS + 7 // k, 2, 0),
    "max": (lambda x: x[1:].max(), INTS, INTS[:1]),
    "amin": (lambda x: x[1:].amin(0), FLOATS, FLOATS[:1]),
    "argmax": (lambda x: x[1:].argmax(), INTS, INTS[:1]),
    "index": (lambda i: FLOATS[i], PAIR - 2, PAIR + 1, PAIR - 3),
    "gather": (lambda i: INTS.gather(0, i), PAIR, PAIR - 1, PAIR + 2),
    "index_fill": (lambda i: INTS.index_fill(0, i, 5), PAIR - 3, PAIR - 4, PAIR + 2),
    "index_add": (lambda x: INTS.index_add(0, PAIR, x), PAIR, PAIR[:1]),
    "mask": (lambda mask: INTS.index_put((mask,), tensor(1)), INTS > 0, INTS[:1] > 0),
    "class": (lambda t: F.cross_entropy(FLOATS, t), PAIR * -100, PAIR + 2, PAIR - 1),
    "one_hot": (lambda t: F.one_hot(t, 3), PAIR, PAIR + 2, PAIR - 1),
    "power": (lambda k: INTS**k, 2, -1),
    "bce": (lambda p: F.binary_cross_entropy(p, CHANCES), CHANCES / 2, CHANCES * 2, CHANCES / 0),
    "bernoulli": (torch.bernoulli, CHANCES, CHANCES * 2),
    "randint": (lambda k: torch.randint(3, k, (2,)), 4, 3),
    "overflow": (lambda v: FLOATS.half().masked_fill(FLOATS > 1, v), -1e4, -1e9),
    "clamp": (lambda k: INTS.int().clamp(max=k), 5, 2**40),
}


@pytest.mark.parametrize("name", AT_RUN_TIME)
def test_a_later_call_is_refused(usage, name):
    function, good, *bad = AT_RUN_TIME[name]
    compiled = interpreted(function)
    agree(function, (good,), compiler=lambda _: compiled)
    for argument in bad:
        refuses_as_eager(compiled, function, argument)
    assert usage.fallback_ops == 0 or name == "power"


ALWAYS = {
    "by a literal": lambda x: x.long() % 0,
    "negative power": lambda x: x.long() ** -1,
    "overflow": lambda x: x.half().masked_fill(x > 1, -1e9),
    "softmax of ints": lambda x: x.long().softmax(0),
    "mse_loss of ints": lambda x: F.mse_loss(x.long(), x.long() + 1),
    "mixed product": lambda x: x @ x.double().T,
    "tall bias": lambda x: torch.addmm(x[:, :2], x[:1], x.T),
    "short source": lambda x: x.index_copy(0, PAIR, x[:1]),
}


@pytest.mark.parametrize("name", ALWAYS)
def test_every_call_is_refused(usage, name):
    refuses_as_eager(with_torch_compile(ALWAYS[name]), ALWAYS[name], FLOATS)


def test_nothing_divided_by_zero_and_floats_are_no_error(usage):
    agree(lambda x, y: (x[1:] // y, x / y, x.float() // y, x[1:].any()), (INTS[:1], tensor(0)))


def test_a_tangent_is_carried_or_refused(usage):
    functions = [compiler(lambda x: x * 2) for compiler in (interpreted, pliant.jit)]
    for function in functions:
        function(FLOATS)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(FLOATS, FLOATS + 1)
        assert forward_ad.unpack_dual(functions[0](dual)).tangent.equal(FLOATS * 2 + 2)
        with pytest.raises(NotImplementedError, match="tangent"):
            functions[1](dual)
