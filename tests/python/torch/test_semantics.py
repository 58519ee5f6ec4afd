"""A compiled function does what the eager one does, also to its arguments and to memory."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from agreement import agree, interpreted, with_torch_compile
from torch import nn
from torch.testing import assert_close

import pliant.torch
from pliant.torch import _internals

# ---- Sizes and scalars ----


def test_the_backend_is_found_by_name(usage):
    calls = [(torch.randn(n, 3),) for n in (4, 5, 6, 70)]
    agree(lambda x: x.softmax(0) * x.shape[0], *calls, compiler=with_torch_compile)
    assert usage.compiles == 2  # Dynamo keeps a size constant until it changes


def test_sizes_equal_by_chance_may_part(usage):
    calls = [(torch.randn(n, 4), torch.randn(m, 4)) for n, m in [(4, 4), (1, 7), (3, 1)]]
    agree(lambda q, k: q @ k.T, *calls)
    assert usage.compiles == 1


def test_floats_stay_symbolic(usage):
    def function(x, c):
        return x.clamp(max=c) + min(10, c), torch.add(x, x, alpha=c), x**c, x > c, c / 2

    agree(function, *[(torch.rand(5) * 4, c) for c in (1.5, 2.5, -3.5, 20.0, 0.0)])
    assert (usage.compiles, usage.fallback_ops) == (1, 0)


def test_a_float_is_made_a_tensor_only_when_it_changes(usage, monkeypatch):
    made, as_tensor = [], _internals.as_tensor
    monkeypatch.setattr(_internals, "as_tensor", lambda x: made.append(x) or as_tensor(x))
    x, zero = torch.ones(2, requires_grad=True), 0.0
    compiled = interpreted(lambda x, a, b: x / a + b)
    for a in 2.5, zero, zero, -zero, 2.5:
        y = compiled(x, a, 1.5)
        assert_close((y, *torch.autograd.grad(y.sum(), x)), (x / a + 1.5, torch.ones(2) / a))
    assert sorted(made) == [0, 0, 1.5, 2.5, 2.5]


def test_a_float_that_pytorch_pins_is_guarded(usage):
    def function(x, c):
        return F.layer_norm(x, (5,), eps=c) * math.sqrt(c) + F.softplus(x, beta=c)

    agree(function, *[(torch.rand(2, 5), c) for c in (1.5, 2.5, 1.5)])


def test_integer_arithmetic_rounds_as_in_python(usage):
    def function(x, n):
        return x + (n - 5) // 4, x * ((n - 5) % 4), x * (n / 2), x + int(n * 0.7), x * (n > 3), -n

    agree(function, *[(torch.arange(3), n) for n in (2, 9, -7, 0, 1, 2**40)])
    assert usage.fallback_ops == 0


def test_slices_clamp(usage):
    def function(x, k):
        x = x * 2
        return x[:6] + 1, x[-6:] + 1, x[6:] + 1, x[1::3] + 1, x[k:] + 1, x[:k] + 1, x[k:][1:] + 1

    agree(function, *[(torch.arange(n), k) for n, k in [(9, 2), (3, -1), (3, 7), (0, 0), (1, -4)]])
    assert (usage.compiles, usage.fallback_ops) == (usage.traces, 0)


def test_an_int_as_an_index(usage):
    agree(lambda x, i: (x * 2)[i] + 1, *[(torch.randn(4, 3), i) for i in (2, -1, 0, 1, -4)])
    assert (usage.compiles, usage.fallback_ops) == (usage.traces, 0)


def masked_attention(x, y):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, y[:, :1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: y.squeeze(0).sum(0),
        lambda x, y: x * torch.squeeze(y).dim(),
        lambda x, y: (y * 2).squeeze_(0),
        lambda x, y: x + y,
        masked_attention,
    ],
    ids=["squeeze", "its shape alone", "in place", "broadcast", "mask"],
)
def test_where_a_size_of_1_changes_the_meaning(usage, function):
    for rows in [(3, 1), (1, 3)]:
        torch.compiler.reset()
        agree(function, *[(torch.randn(3, 4), torch.randn(n, 4)) for n in rows])
    assert (usage.traces, usage.fallback_ops) == (4, 0)


def test_a_formula_that_is_1_broadcasts(usage):
    calls = [(torch.randn(n), torch.randn(m)) for n, m in [(2, 5), (3, 4), (8, 4), (1, 1)]]
    agree(lambda x, y: x[: (len(x) + 1) // 2 - len(x) % 2 * (len(x) > 1)] + y, *calls)


def test_sizes_that_depend_on_the_data(usage):
    def function(x):
        chosen = x[x > 0]
        return chosen.exp() * chosen.shape[0] + x.sum().item()

    calls = [(torch.tensor(x),) for x in ([1.0, -2, 3], [-1.0, -2, -3], [1.0, -1, -1])]
    agree(function, *calls, compiler=with_torch_compile)
    assert (usage.traces, usage.fallback_ops) == (1, 0)


def test_promotion(usage):
    def function(half, whole, flags, double):
        scalar = double[0]
        mixed = half * scalar, whole * scalar, whole / 2, half + whole, flags + flags, flags * 2.5
        return *mixed, whole > 1.5, half == 0.1, half + double, whole.sum(), flags.sum()

    half = torch.tensor([0.1, 3, -7.5], dtype=torch.bfloat16)
    whole = torch.tensor([1, 2, 2**31 - 1], dtype=torch.int32)
    agree(function, (half, whole, half > 0, torch.rand(3, dtype=torch.float64)), rtol=0, atol=0)
    assert usage.fallback_ops == 0


def test_negative_indices(usage):
    def function(x, i):
        x[i, -1] = x[-1, i] * 2
        return x[i], x[:, i], x[i[:, None], i]

    agree(function, (torch.randn(5, 5), torch.tensor([-1, 0, -3])))
    with pytest.raises(ValueError, match="index"):
        pliant.torch.jit(function)(torch.randn(5, 5), torch.tensor([-6]))
    assert usage.fallback_ops == 0


# ---- Memory ----


def test_inputs_with_any_strides(usage):
    x = torch.randn(6, 8)
    views = [x, x.T, x[1:, ::2], x[:1].expand(6, 8), x[2:3, 3:4], x[:0]]
    agree(lambda x: (x.sum(1), x @ x.T), *[(view,) for view in views])


def test_results_have_eagers_strides_and_share_memory_as_in_eager(usage):
    def function(x):
        y = x.transpose(0, 2) * 2
        return y, y[1], x[:, 0], x.clone(), x.clone(), y.contiguous()

    x = torch.randn(2, 3, 4)
    results = pliant.torch.jit(function)(x)
    assert_close(results, function(x), check_stride=True)
    storages = [tensor.untyped_storage().data_ptr() for tensor in (x, *results)]
    assert [storages.index(storage) for storage in storages] == [0, 1, 1, 0, 4, 5, 6]


def test_results_outlive_later_calls(usage):
    compiled = pliant.torch.jit(lambda x: x + 1)
    results = [compiled(torch.full((3,), float(i))) for i in range(3)]
    assert [result[0].item() for result in results] == [1, 2, 3]


def shift(x, y):
    x[1:] = x[:-1].clone()
    return x + y


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return old


def read_before_and_after(x, y):
    before = x.cumprod(0)
    x.mul_(2)
    y.add_(x.cumprod(0))
    return before, x.clone()


@pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning")
@pytest.mark.parametrize("function", [shift, swap, read_before_and_after])
def test_updates_in_place(usage, function):
    base = torch.randn(12)
    apart, interleaved = (torch.randn(4), torch.randn(4)), (base[:8:2], base[1:8:2])
    for arguments in [apart, interleaved, (base[:4], base[4:8]), (base[4:8], base[4:8])]:
        torch.compiler.reset()
        agree(function, arguments, compiler=with_torch_compile)


def test_autograd_notices_an_update(usage):
    x, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    product = x * weight
    pliant.torch.jit(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_weights_are_read_where_they_are(usage):
    layer, x = nn.Linear(8, 4), torch.randn(3, 8)
    compiled = pliant.torch.jit(layer)
    optimizer = torch.optim.SGD(compiled.parameters(), lr=0.5)
    for change in [optimizer.step, layer.reset_parameters, lambda: layer.weight.data.neg_()]:
        compiled(x).sum().backward()
        change()
        assert_close(compiled(x), layer(x))
    layer.weight.data = torch.randn(4, 8)
    assert_close(compiled(x), layer(x))
    assert usage.compiles == 2


def test_an_optimizer_step_compiles(usage):
    results = []
    for compiler in [lambda step: step, lambda step: torch.compile(step, backend="pliant")]:
        weight = nn.Parameter(torch.arange(6.0))
        step = compiler(torch.optim.AdamW([weight], lr=0.1).step)
        for _ in range(3):
            weight.grad = weight.detach().sin()
            step()
        results.append(weight)
    assert_close(*results)
    assert usage.compiles > 0


# ---- Fallback ----


def test_a_missing_operator_is_counted_and_named_once(usage):
    def function(x):
        return (x.cumprod(0) + 1).cumprod(0) * 2 + x.cumprod(0)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        agree(function, (torch.randn(4),), (torch.randn(7),))
    ours = [str(w.message) for w in caught if w.category is pliant.torch.FallbackWarning]
    assert ours == ["pliant: aten.cumprod runs in PyTorch: Pliant lacks it"]
    assert (usage.fallback_ops, usage.compiles) == (3, 2)


@pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 50).abs().to(torch.uint32).float() + 1,
        lambda x: torch.complex(x, x + 1).conj().imag * 2,
        lambda x: (x + 1).view(1, 1, 1, 1, 1, 1, 1, 2, 3).exp().flatten() + 1,
        lambda x: (x.long() + 1) ** (x > 0).long() + 1,
        lambda x: x.exp().kthvalue(2).values + x.mode().indices,
        lambda x: x.as_strided((2, 2), (1, 2), 1) + (x + 1).as_strided((2, 2), (1, 2), 1),
    ],
    ids=["uint32", "complex", "rank 9", "arguments", "several results", "as_strided"],
)
def test_what_pliant_lacks_runs_in_pytorch(usage, function):
    agree(function, (torch.randn(9)[2:8],), compiler=with_torch_compile)
    assert usage.fallback_ops > 0
    assert usage.compiles > 0


@pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning", "ignore:indexing with dtype")
def test_bytes_as_an_index_are_a_mask(usage):
    mask = torch.tensor([1, 0, 1], dtype=torch.uint8)
    agree(lambda x, mask: (x + 1).index_put([mask], x[:2]), (torch.randn(3), mask))


# ---- pliant.torch.jit ----


def test_settings_are_left_as_they_were(usage):
    config = torch.fx.experimental._config
    attention = torch.ops.aten.scaled_dot_product_attention.default
    kernels = dict(attention.py_kernels)
    pliant.torch.jit(torch.sin)(torch.ones(2))
    assert usage.compiles == 1
    assert (config.backed_size_oblivious, config.use_duck_shape) == (False, True)
    assert attention.py_kernels == kernels


@pytest.mark.filterwarnings("ignore::pliant.torch.FallbackWarning")
def test_tracing_again_repeats_no_side_effect(usage):
    calls = []

    def function(q):
        calls.append(1)
        q.add_(1)
        torch._dynamo.graph_break()
        return F.scaled_dot_product_attention(q, q, q, is_causal=q.shape[2] > 1)

    agree(function, (torch.randn(2, 2, 1, 4),), (torch.randn(2, 2, 3, 4),))
    assert len(calls) == 4
    assert usage.fallback_ops == 1  # Dynamo cannot pass a symbolic bool to attention


def test_an_error_in_the_function_is_raised(usage):
    with pytest.raises(RuntimeError, match="size"):
        pliant.torch.jit(lambda x, y: x + y)(torch.ones(2), torch.ones(3))


def test_a_compiled_module_can_be_copied(usage):
    compiled, x = pliant.torch.jit(nn.Linear(3, 2)), torch.randn(4, 3)
    twin = copy.deepcopy(compiled)
    assert_close(twin(x), compiled(x))
    assert twin.weight is not compiled.weight


def test_an_unknown_option_is_refused():
    with pytest.raises(ValueError, match="no option 'fast'; it has backend, fallback_random, "):
        pliant.torch.jit(options={"fast": True})
