"""Dtypes that eager refuses and its tracing lets through. Such an operator is left to PyTorch."""

import torch
from torch import fx

from ._internals import named_arguments
from ._nodes import call_name, example, leaves

_PRODUCTS = {"addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv"}
_FOR_FLOATS = {
    *("_log_softmax", "_softmax", "binary_cross_entropy", "gelu", "native_layer_norm", "silu"),
    *("nll_loss_forward", "nll_loss2d_forward", "normal_functional", "uniform"),
    *("std", "var", "var_mean"),
}
_FOR_NUMBERS = {"abs", "argmax", "argmin", "ceil", "floor", "relu", "round", "trunc", *_PRODUCTS}


_NARROW_INTEGERS = (torch.uint8, torch.uint16, torch.int8, torch.int16)


def _has_narrow_indices(node: fx.Node) -> bool:
    """Eager refuses them, or reads bytes as a mask."""
    given = named_arguments(node.target, node.args, node.kwargs)
    indices = leaves(fx.map_arg([given.get("index"), given.get("indices")], example))
    return any(isinstance(x, torch.Tensor) and x.dtype in _NARROW_INTEGERS for x in indices)


def dtype_refusal(node: fx.Node) -> str | None:
    name, operands = call_name(node), map(example, node.all_input_nodes)
    dtypes = [x.dtype for x in operands if isinstance(x, torch.Tensor)]
    if name in _PRODUCTS and len(set(dtypes)) > 1:
        return "its operands differ in dtype"
    if any(dtype in _NARROW_INTEGERS for dtype in dtypes) and _has_narrow_indices(node):
        return "its indices have fewer than 32 bits"
    if (name in _FOR_FLOATS and not dtypes[0].is_floating_point) or (
        name in _FOR_NUMBERS and dtypes[0] == torch.bool
    ):
        return f"it is not defined for {dtypes[0]}"
    return None
