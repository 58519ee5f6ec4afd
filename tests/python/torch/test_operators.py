"""Each lowered or decomposed operator against PyTorch's OpInfo samples, gradients included.

An evenly spaced share of the samples runs by default, and all with PLIANT_ALL_SAMPLES=1.
"""

import functools
import itertools
import os
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from opinfo_harness import Case, TiedCase, UnspecifiedCase, cases_of, check
from torch.testing._internal.common_methods_invocations import op_db

import pliant.torch
from pliant.torch._decompositions import DECOMPOSED
from pliant.torch._lowerings import LOWERINGS

aten, prims = torch.ops.aten, torch.ops.prims

TORCH = """
    __getitem__ __rsub__ _native_batch_norm_legit _softmax_backward_data abs add addcdiv addcmul
    addmm addmv all amax amin aminmax any arange argmax argmin baddbmm bitwise_and bitwise_not
    bitwise_or bitwise_xor bmm bool cat ceil clamp clamp_max clamp_min clone constant_pad_nd cos
    count_nonzero cumsum diag_embed diagonal diagonal_scatter div.floor_rounding
    div.no_rounding_mode div.trunc_rounding dot eq erf exp exp2 expand expm1 eye fill flip floor
    floor_divide fmod frac full full_like gather ge gt index_add index_copy index_fill index_put
    index_select int isinf isnan isneginf isposinf le lerp log log10 log1p log2 log_softmax
    logaddexp logical_and logical_not logical_or logical_xor logit logsumexp lt masked_fill
    masked_scatter masked_select max.reduction_no_dim max.reduction_with_dim maximum mean
    min.reduction_no_dim min.reduction_with_dim minimum mm mul mv nan_to_num narrow
    native_batch_norm native_dropout_backward native_group_norm native_layer_norm ne neg new_full
    new_ones new_zeros nonzero norm ones ones_like permute pow prod reciprocal remainder repeat
    reshape roll round rsqrt rsub scalar_tensor scatter scatter_add select select_scatter sgn
    sigmoid sign sin slice slice_scatter softmax sort split split_with_sizes sqrt squeeze
    squeeze.multiple stack std sub sum t tan tanh topk torch.ops.aten._safe_softmax.default
    transpose tril triu trunc unbind unfold unsqueeze var var_mean view where xlogy zero_ zeros
    zeros_like
"""
FUNCTIONAL = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm
    binary_cross_entropy binary_cross_entropy_with_logits celu conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d ctc_loss elu embedding gelu glu hardsigmoid hardswish hardtanh
    huber_loss leaky_relu linear logsigmoid max_pool1d max_pool2d max_pool3d mish mse_loss nll_loss
    pad.reflect pad.replicate prelu relu rms_norm scaled_dot_product_attention silu smooth_l1_loss
    softplus threshold
"""
RANDOM_OR_EMPTY = """
    empty empty_like empty_permuted empty_strided new_empty new_empty_strided rand_like randint
    randn randn_like
"""
EXACT = TORCH.split() + [f"nn.functional.{name}" for name in FUNCTIONAL.split()]
UNSPECIFIED = RANDOM_OR_EMPTY.split()
OP_INFOS = {op.full_name: op for op in op_db}

# The fallbacks that docs/reference/pytorch.md gives for these operators, which some samples meet.
EXPECTED_FALLBACKS = {
    "gather": "its indices have fewer",
    "pow": "an integer's exponent",
    "prod": "aten.cumprod",
    "scatter": r"aten\.scatter runs in PyTorch: Pliant lacks",
}

EVERYTHING = os.environ.get("PLIANT_ALL_SAMPLES") == "1"
SAMPLES = {torch.float32: 6, torch.bfloat16: 1, torch.int64: 2, torch.uint8: 1, torch.bool: 1}
if EVERYTHING:
    OTHERS = torch.float64, torch.float16, torch.int32, torch.int16, torch.int8, torch.uint16
    SAMPLES = dict.fromkeys([*SAMPLES, *OTHERS], 10_000)


def some_cases(name, dtype, most):
    op = OP_INFOS[name]
    if dtype not in op.supported_dtypes("cpu"):
        return []
    if name in UNSPECIFIED:
        cases = cases_of(op, dtype, kind=UnspecifiedCase)
    elif name == "topk" and dtype not in (torch.float32, torch.float64):
        cases = cases_of(op, dtype, kind=TiedCase)
    else:
        cases = cases_of(op, dtype, gradients=dtype.is_floating_point)
    return cases[:: -max(-(-len(cases) // most), 1)]


def check_without_fallback(names, cases, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("error", pliant.torch.FallbackWarning)
        for name in EXPECTED_FALLBACKS.keys() & names:
            warnings.filterwarnings("ignore", f".*{EXPECTED_FALLBACKS[name]}")
        return check(cases, **settings)


@functools.cache
def check_samples(name):
    cases = [case for dtype, most in SAMPLES.items() for case in some_cases(name, dtype, most)]
    parts = [cases[start : start + 50] for start in range(0, len(cases), 50)]
    # These tolerances are for f32 softmax weights. AMX rounds those of bf16 attention, which
    # test_attention.py and tests/kernels/test_attention_unit.c check by their own bounds.
    rounds = name.endswith("dot_product_attention") and pliant.cpu_info().has_matrix_unit
    symbolic = name in ("masked_select", "nonzero")  # their results' sizes need symbols
    with mock.patch.dict(os.environ, {"PLIANT_ISA": "avx512"} if rounds else {}):
        checked = (check_without_fallback([name], part, symbolic=symbolic) for part in parts)
        return set().union(*checked)


@pytest.mark.parametrize("name", EXACT + UNSPECIFIED)
def test_samples(usage, name):
    assert check_samples(name)


@pytest.mark.parametrize("start", range(0, len(EXACT), 25))
def test_samples_with_symbolic_sizes_in_generated_code(usage, start):
    names = EXACT[start : start + 25]
    most = 6 if EVERYTHING else 1
    cases = [case for name in names for case in some_cases(name, torch.float32, most)]
    check_without_fallback(names, cases, backend="native", symbolic=True)
    assert usage.compiles > 0


def grouped_products():
    """Each pair of ranks, in each layout. The second group is empty."""
    ends = torch.tensor([8, 8, 24], dtype=torch.int32)
    shapes = [((24, 16), (3, 16, 8)), ((16, 24), (24, 8)), ((3, 8, 16), (16, 24))]
    for pair in [*shapes, ((3, 8, 16), (3, 16, 8))]:
        x, y = (torch.randint(-3, 4, shape).bfloat16() for shape in pair)
        for operands in itertools.product(*((m, m.mT.contiguous().mT) for m in (x, y))):
            leaves = [m.detach().requires_grad_() for m in operands]
            yield Case(aten._grouped_mm, *leaves, ends if pair in shapes else None)


@functools.cache
def check_overloads_without_samples():
    x, whole, index = torch.randn(3, 4), torch.arange(-3, 9).view(3, 4), torch.tensor([2, 0])
    comparisons = (torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge)
    cases = [
        *(Case(function, whole, 2) for function in comparisons),
        *(Case(function, whole, 6) for function in (torch.bitwise_and, torch.bitwise_or)),
        *(Case(op.Scalar, x, 1.5) for op in (aten.add, aten.sub, aten.mul, aten.div, aten.fmod)),
        Case(torch.bitwise_xor, whole, 6),
        Case(torch.remainder, whole, -4),
        Case(torch.remainder, 5, x),
        Case(torch.pow, 1.5, x),
        Case(torch.pow, whole, 5),
        Case(torch.clamp_max, x, 0.5),
        Case(torch.clamp_min, x, 0.5),
        Case(torch.clamp, x, -0.5, 0.5),
        Case(aten.div.Scalar_mode, whole, -2, rounding_mode="trunc"),
        Case(aten.fill.Tensor, x, torch.tensor(2.5)),
        Case(aten._unsafe_index, x, [None, index]),
        Case(aten._unsafe_index_put, x, [index], x[1:] + 1, True),
        Case(aten._efficientzerotensor, [2, 3]),
        Case(aten.alias, x),
        Case(lambda x: (x.any(), x.all(), torch.eye(3)), whole),
        Case(lambda x, row: x.clone().copy_(row), whole, x[0]),
        Case(aten.copy, x, whole[0]),
        Case(aten.squeeze_copy, x[:1], 0),
        Case(lambda x: (x + 1).as_strided((2, 3), (1, 2), 3), x.T),
        Case(lambda x: x * torch.tensor([1.0, 2, 3, 4]), x),
        Case(prims.convert_element_type, x, torch.int32),
        Case(prims.fma, x, x, x),
        *grouped_products(),
        *(
            Case(
                torch.nn.functional.pad,
                torch.randn(2, *[3] * axes).requires_grad_(),
                [2, 1] * axes,
                mode,
            )
            for axes in (1, 2, 3)
            for mode in ("reflect", "replicate")
        ),
        Case(aten.sort.stable, whole % 3, stable=True, descending=True),
        Case(aten.sort.default, x),
        Case(
            torch.gru,
            x[None],
            x[None],
            [torch.randn(12, 4).requires_grad_()] * 2,
            False,
            1,
            0.0,
            True,
            False,
            False,
        ),
        UnspecifiedCase(torch.rand, 2, 3),
        UnspecifiedCase(torch.rand_like, x),
        UnspecifiedCase(lambda x: x.clone().uniform_(), x),
        UnspecifiedCase(lambda x: x.clone().normal_(), x),
        UnspecifiedCase(lambda x: x.clone().bernoulli_(0.5), x),
        UnspecifiedCase(lambda x: x.clone().bernoulli_(x.sigmoid()), x),
        UnspecifiedCase(torch.bernoulli, x.sigmoid()),
        UnspecifiedCase(torch.native_dropout, x, 0.5, True),
    ]
    return check_without_fallback([], cases, backend="native")


def test_overloads_without_samples(usage):
    assert check_overloads_without_samples()


def test_edge_values(usage):
    edges = [0.0, -0.0, 1e-30, -1e-7, 0.5, -1, 1, 2.5, -2.5, 88, 200, -200, 1e30]
    x = torch.tensor([*edges, torch.inf, -torch.inf, torch.nan])
    unary = "abs ceil erf exp exp2 expm1 log log2 log10 log1p relu round rsqrt sigmoid sign sqrt "
    unary += "tanh trunc reciprocal isinf isnan logical_not"
    binary = "maximum minimum pow fmod remainder div lt ge ne"
    cases = [Case(getattr(torch, name), x) for name in unary.split()]
    cases += [Case(getattr(torch, name), x[:, None], x[:-4]) for name in binary.split()]
    cases += [Case(torch.pow, x, exponent) for exponent in (0, 3, -2, 0.5, -0.5, 1.5, 7)]
    check_without_fallback([], cases, backend="native")
    tiny = torch.tensor([1e-30, -1e-7, 1e-4])
    results = pliant.torch.jit(lambda x: (x.log1p(), x.expm1()))(tiny)
    torch.testing.assert_close(results, (tiny.log1p(), tiny.expm1()), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_narrow_integers_wrap_as_in_eager(usage, dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, limits.min + 1, 0, 1, 2, 44, 100, limits.max - 1, limits.max])
    x, real = x.to(dtype), torch.tensor([-300.5, -1.5, -0.5, 0.9, 127.9, 255.5, 256, 70000])
    numbers = "add sub mul floor_divide remainder fmod bitwise_and eq lt ge"
    pairs = "add sub mul maximum lt floor_divide remainder fmod"
    unary = "neg abs sign bitwise_not square sum argmax any all sqrt"
    cases = [Case(getattr(torch, name), x, n) for name in numbers.split() for n in (3, -1, 300)]
    cases += [Case(getattr(torch, name), x[:, None], x[3:]) for name in pairs.split()]
    cases += [Case(getattr(torch, name), x) for name in unary.split()]
    cases += [
        Case(lambda x: (x.cumsum(0), x.sum(dtype=x.dtype), x.sort(stable=True), x / 255), x),
        Case(lambda x: (x + x.to(torch.int8), x.masked_fill(x > 2, -1), x.clamp(-1, 100)), x),
        Case(lambda x: (x.to(dtype), x.to(torch.uint16).long()), real),
    ]
    check_without_fallback([], cases, backend="native")


def test_every_lowering_is_tested():
    tested = check_overloads_without_samples().union(*map(check_samples, EXACT + UNSPECIFIED))
    assert not ", ".join(str(op) for op in LOWERINGS if op not in tested)


def test_the_docs_list_the_operators():
    page = (Path(__file__).parents[3] / "docs/reference/pytorch.md").read_text()
    lowered, decomposed = (
        set(re.findall(r"`(\w+)`", page.split(f"### {heading}\n")[1].split("\n#")[0]))
        for heading in ("Lowered", "Decomposed")
    )
    assert lowered == {op.overloadpacket.__name__ for op in LOWERINGS if op.namespace != "pliant"}
    assert decomposed == set(DECOMPOSED)
