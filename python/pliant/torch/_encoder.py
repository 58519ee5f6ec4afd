"""What Dynamo traces in place of the fused paths that nn.TransformerEncoder and
nn.MultiheadAttention take in eval mode. Their plain paths reach Pliant's matmuls and attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._internals import detect_causal_mask


def _no_fast_path() -> bool:
    return False


def _causal_only_if_told(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True


def _eager_drops_padding(encoder: Any, src: Tensor) -> bool:
    first = encoder.layers[0]
    needs_gradient = torch.is_grad_enabled() and any(
        x.requires_grad for x in (src, *first.parameters())
    )
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and src.dim() == 3
        and not (first.training or needs_gradient or torch.is_autocast_enabled())
    )


def _encode(
    self: Any,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """Where all padding is at the ends of the rows, eager drops it, and gives zeros there."""
    if mask is not None or src_key_padding_mask is None or not _eager_drops_padding(self, src):
        return nn.TransformerEncoder.forward(self, src, mask, src_key_padding_mask, is_causal)
    x, padding = src, src_key_padding_mask != 0
    for layer in self.layers:
        x = layer(x, src_key_padding_mask=padding)
    is_at_ends = (padding == (padding.cumsum(1) > 0)).all()
    x = x.masked_fill((padding & is_at_ends).unsqueeze(-1), 0)
    return x if self.norm is None else self.norm(x)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.backends.mha.get_fastpath_enabled: _no_fast_path,
    detect_causal_mask: _causal_only_if_told,
    nn.TransformerEncoder.forward: _encode,
}
