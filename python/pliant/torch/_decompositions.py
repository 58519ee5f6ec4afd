"""Operators that PyTorch's own definitions reduce to ones that Pliant lowers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

_NAMES = """
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _prelu_kernel _prelu_kernel_backward addcdiv addcmul
    aminmax binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits celu
    count_nonzero diag_embed diagonal_backward elu elu_backward frac glu glu_backward hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward huber_loss
    huber_loss_backward index_fill isneginf isposinf leaky_relu leaky_relu_backward lerp
    linalg_vector_norm log_sigmoid_backward log_sigmoid_forward logaddexp logit logit_backward
    logsumexp mish mish_backward mse_loss mse_loss_backward nan_to_num native_batch_norm
    native_batch_norm_backward native_group_norm native_group_norm_backward
    roll smooth_l1_loss smooth_l1_loss_backward softplus softplus_backward
    threshold unfold_backward xlogy
"""
DECOMPOSED = _NAMES.split()


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED]))
