"""Runs many of PyTorch's OpInfo samples as one graph, and compares with eager."""

import copy

import torch
from functorch.compile import aot_function, make_boxed_func
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from pliant.torch._backend import tracing_settings
from pliant.torch._decompositions import decompositions
from pliant.torch._partition import Options, compile_graph

# Looser than PyTorch's own by what a different order of summing costs.
TOLERANCES = {
    torch.float64: {"rtol": 1e-7, "atol": 1e-7},
    torch.float32: {"rtol": 1e-4, "atol": 1e-4},
    torch.bfloat16: {"rtol": 1.6e-2, "atol": 1e-2},
    torch.float16: {"rtol": 2e-3, "atol": 2e-3},
}

# For some samples a size depends on the data, and Dynamo hands no graph over.
SOMETIMES_READ_DATA = {"__getitem__", "index_fill", "index_put", "narrow", "tensor_split"}


def is_tensor(x):
    return isinstance(x, torch.Tensor)


def with_gradients(results, tensors):
    """For each case, its results and then the gradients of its tensors."""
    outputs = [x for x in tree_leaves(results) if x.requires_grad]
    cotangents = [(torch.arange(x.numel()) % 5 - 1.5).to(x.dtype).view(x.shape) for x in outputs]
    inputs = [x for x in tree_leaves(tensors) if x.requires_grad]
    found = (
        torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True) if outputs else ()
    )
    gradients = dict(zip(inputs, found, strict=False))
    return [
        [*own, *(gradients.get(x, torch.zeros_like(x)) for x in given if x.requires_grad)]
        for own, given in zip(results, tensors, strict=True)
    ]


class Case:
    """A call, as a function of its tensors alone."""

    def __init__(self, function, *arguments, **keywords):
        self.function = function
        self.leaves, self.structure = tree_flatten((arguments, keywords))

    def tensors(self, widened=False):
        def fresh(x):
            own = copy.deepcopy(x.detach())  # unlike a clone, with the very same strides
            own = own.double() if widened and x.is_floating_point() else own
            return own.requires_grad_(x.requires_grad)

        return [fresh(x) for x in self.leaves if is_tensor(x)]

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if is_tensor(x) else x for x in self.leaves]
        arguments, keywords = tree_unflatten(leaves, self.structure)
        results = tree_leaves(self.function(*arguments, **keywords))
        return [x.clone() for x in results if is_tensor(x)]  # a bare view would not reach Pliant

    def eager(self, widened=False):
        tensors = self.tensors(widened)
        return with_gradients([self(tensors)], [tensors])[0]

    def check(self, results):
        for i, (result, expected) in enumerate(zip(results, self.eager(), strict=True)):
            settings = {"equal_nan": True, **TOLERANCES.get(expected.dtype, {})}
            if expected.is_floating_point() and not result.allclose(expected, **settings):
                # Where eager's own rounding shows, its f64 answer counts too.
                exact = self.eager(widened=True)[i].to(expected.dtype)
                expected = torch.where(result.isclose(expected, **settings), expected, exact)
            torch.testing.assert_close(
                result, expected, **settings, msg=lambda text, i=i: f"{self}, result {i}: {text}"
            )

    def __repr__(self):
        arguments = tree_unflatten(self.leaves, self.structure)
        return str(tree_map(lambda x: (x.dtype, *x.shape) if is_tensor(x) else x, arguments))


def can_be_traced(case):
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        tensors = [mode.from_tensor(x) for x in case.leaves if is_tensor(x)]
        try:
            with_gradients([case(tensors)], [tensors])
        except (DataDependentOutputException, DynamicOutputShapeException):
            return False
    return True


class UnspecifiedCase(Case):
    """A call whose values are random or not set, so that only its type can be compared."""

    def check(self, results):
        for result, expected in zip(results, self.eager(), strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape), self


class TiedCase(Case):
    """A call of topk on values with ties, among which it may choose any."""

    def __init__(self, function, x, k, dim=-1, *rest):
        def values_twice(x):
            values, places = function(x, k, dim, *rest)
            return values, x.gather(dim, places)

        super().__init__(values_twice, x)


def cases_of(op, dtype, gradients=False, kind=Case):
    torch.manual_seed(0)
    gradients = gradients and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    cases = [
        kind(op.op, sample.input, *sample.args, **sample.kwargs)
        for sample in op.sample_inputs_func(op, "cpu", dtype, gradients)
        if not sample.kwargs.get("dropout_p")
    ]
    return list(filter(can_be_traced, cases)) if op.name in SOMETIMES_READ_DATA else cases


def check(cases, backend="interpreter", symbolic=False):
    """Returns the operators that the graphs held."""
    tensors = [case.tensors() for case in cases]
    operators = set()

    def compile_aten(module, _):
        operators.update(node.target for node in module.graph.nodes)
        return make_boxed_func(compile_graph(module, Options(backend)).function)

    compiled = aot_function(
        lambda tensors: [case(given) for case, given in zip(cases, tensors, strict=True)],
        compile_aten,
        decompositions=decompositions(),
        dynamic=symbolic,
    )
    with (
        tracing_settings(torch.nn.Module(), Options()),
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
    ):
        results = compiled(tensors)
    for case, own in zip(cases, with_gradients(results, tensors), strict=True):
        case.check(own)
    return operators
