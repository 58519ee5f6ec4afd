"""Operators that PyTorch's own definitions reduce to ones that Pliant lowers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ._internals import call_composite, get_decompositions
from ._nodes import aten

_NAMES = """
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _prelu_kernel _prelu_kernel_backward addcdiv addcmul
    aminmax binary_cross_entropy_backward binary_cross_entropy_with_logits celu
    count_nonzero diag_embed diagonal_backward elu elu_backward frac glu glu_backward hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward huber_loss
    huber_loss_backward isneginf isposinf leaky_relu leaky_relu_backward lerp
    linalg_vector_norm log_sigmoid_backward log_sigmoid_forward logaddexp logit logit_backward
    logsumexp mish mish_backward mse_loss mse_loss_backward nan_to_num native_batch_norm
    native_batch_norm_backward native_group_norm native_group_norm_backward
    roll smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward
    threshold unfold_backward xlogy
"""
DECOMPOSED = _NAMES.split()

# The rest are for floats. Given other tensors they stay whole, for eager to take or refuse.
_ANY_DTYPE = """
    addcmul aminmax count_nonzero diag_embed hardtanh isneginf isposinf logit logsumexp nan_to_num
    roll threshold xlogy
"""
MEAN, _SUM = 1, 2


def _for_floats(definition: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*arguments: Any, **named: Any) -> Any:
        if any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in arguments):
            return definition(*arguments, **named)
        return NotImplemented

    return decompose


def _also_of_nothing(loss_backward: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch's own divides by the number of entries in Python, which raises if there are none."""

    def decompose(gradient: Any, x: Any, target: Any, reduction: int, *rest: Any) -> Any:
        if reduction != MEAN:
            return loss_backward(gradient, x, target, reduction, *rest)
        share = gradient.to(torch.promote_types(x.dtype, torch.float32)) / x.numel()
        of_sum = loss_backward(share, x.to(share.dtype), target, _SUM, *rest)
        return of_sum.to(torch.promote_types(x.dtype, target.dtype))

    return decompose


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    found = get_decompositions([getattr(aten, name) for name in DECOMPOSED])
    for loss in aten.huber_loss_backward, aten.mse_loss_backward, aten.smooth_l1_loss_backward:
        found[loss.default] = _also_of_nothing(found[loss.default])
    return {
        op: definition
        if op.overloadpacket.__name__ in _ANY_DTYPE.split()
        else _for_floats(definition)
        for op, definition in found.items()
    }


def _checked_one_hot(classes: torch.Tensor, num_classes: int = -1) -> Any:
    """PyTorch's own, when traced, gives a row of zeros for a class that is out of range."""
    if num_classes != -1 and classes.dtype == torch.int64:
        valid = torch.arange(num_classes, device=classes.device)
        classes = valid.index_select(0, classes.reshape(-1)).view(classes.shape)
    return call_composite(aten.one_hot.default, classes, num_classes)


def _adaptive_average(x: torch.Tensor, counts: Sequence[int]) -> Any:
    """PyTorch's own sets the strides of a global mean in place, which nothing can lower."""
    axes = len(counts)
    if x.dim() - axes in (1, 2) and all(statically_known_true(count == 1) for count in counts):
        return x.mean(list(range(-axes, 0)), keepdim=True)
    return NotImplemented


def _max_pool1d(*arguments: Any) -> Any:
    """PyTorch's own makes a constant of the length."""
    return aten.max_pool1d_with_indices(*arguments)[0]


def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """PyTorch's gradient makes constants of the sizes."""
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.masked_select.default: _masked_select,
    aten.max_pool1d.default: _max_pool1d,
    aten.one_hot.default: _checked_one_hot,
    aten.adaptive_avg_pool2d.default: _adaptive_average,
    aten.adaptive_avg_pool3d.default: _adaptive_average,
}
