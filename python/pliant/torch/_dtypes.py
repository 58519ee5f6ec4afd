"""Dtypes that eager refuses and its tracing lets through. Such an operator is left to PyTorch."""

import torch
from torch import fx

from ._nodes import call_name, example

_PRODUCTS = {"addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv"}
_FOR_FLOATS = {
    *("_log_softmax", "_softmax", "binary_cross_entropy", "gelu", "native_layer_norm", "silu"),
    *("nll_loss_forward", "nll_loss2d_forward", "normal_functional", "uniform"),
    *("std", "var", "var_mean"),
}
_FOR_NUMBERS = {"abs", "argmax", "argmin", "ceil", "floor", "relu", "round", "trunc", *_PRODUCTS}


def dtype_refusal(node: fx.Node) -> str | None:
    name, operands = call_name(node), map(example, node.all_input_nodes)
    dtypes = [x.dtype for x in operands if isinstance(x, torch.Tensor)]
    if name in _PRODUCTS and len(set(dtypes)) > 1:
        return "its operands differ in dtype"
    if (name in _FOR_FLOATS and not dtypes[0].is_floating_point) or (
        name in _FOR_NUMBERS and dtypes[0] == torch.bool
    ):
        return f"it is not defined for {dtypes[0]}"
    return None
