"""How PyTorch lays a tensor out. Pliant's tensors are row-major, so others cross permuted.

Nothing here compares symbolic sizes, which would add guards.
"""

import math
from collections.abc import Sequence

import torch


def _typical(size: int | torch.SymInt) -> int:
    """The value when no symbol is 0 or 1, since those make different strides equal."""
    if isinstance(size, int):
        return size
    hints = size.node.shape_env.backed_var_to_val
    expression = size.node.expr
    typical = {symbol: max(hints.get(symbol, 0), 16) for symbol in expression.free_symbols}
    return int(expression.xreplace(typical))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost. An axis of size 1 keeps its place."""
    sizes = [_typical(size) for size in tensor.shape]
    strides = [_typical(stride) for stride in tensor.stride()]
    moving = [axis for axis, size in enumerate(sizes) if size != 1 and strides[axis] != 0]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(by_stride) if axis in moving else axis for axis in range(len(sizes))]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def is_identity(order: Sequence[int]) -> bool:
    return all(place == axis for place, axis in enumerate(order))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is row-major once its axes are in the order of memory."""
    expected = 1
    for axis in reversed(memory_order(tensor)):
        size = _typical(tensor.shape[axis])
        if size != 1 and _typical(tensor.stride(axis)) != expected:
            return False
        expected *= size
    return True


def is_reachable(tensor: torch.Tensor) -> bool:
    """Whether it is on the CPU or the first GPU."""
    return tensor.device.type == "cpu" or (tensor.is_cuda and not tensor.device.index)


def fills_storage(tensor: torch.Tensor) -> bool:
    count = math.prod(_typical(size) for size in tensor.shape)
    return bool(_typical(tensor.untyped_storage().nbytes()) == count * tensor.element_size())
