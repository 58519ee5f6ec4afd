"""The store from which programs read a model's tensors."""

from typing import Any, NamedTuple

import torch

from ..._binding.c import check, dtype_code, encode, lib, own, sized
from ..._binding.formats import compute_code, quantizations
from ..._calls.store import tensor_of
from ..._calls.watch import Watch
from ..._native import Buffer, page_faults


class Storage(NamedTuple):
    """How a program reads the large matrices: where they lie, or from packed copies. Those are in
    the format `weights`. With none, they are of a small model, or of what autocast rounds."""

    packs: bool = False
    weights: str | None = None
    compute: str = "auto"

    @property
    def unrounded(self) -> "Storage":
        return Storage() if self.weights else self


class Use(NamedTuple):
    """A tensor as it is, or a matrix or a stack of them in a format of Pliant's."""

    tensor: torch.Tensor
    format: str | None = None
    output_axis: int = 0
    compute: str = "auto"


class Weights:
    """A tensor that has no format is borrowed: Pliant reads PyTorch's own memory. A packed one is a
    copy, which is made again when the tensor has changed."""

    def __init__(self) -> None:
        self.pointer = own(lib.pli_store_new(), lib.pli_store_free)
        self._borrowed: dict[str, torch.Tensor] = {}
        self._packed: dict[str, tuple[torch.Tensor, Watch]] = {}

    def refresh(self, uses: dict[str, Use]) -> None:
        faults = page_faults()
        for name, use in uses.items():
            if use.format:
                tensor, watch = self._packed.get(name, (None, None))
                if tensor is not use.tensor or not watch or watch.sees_change(tensor, faults):
                    self._pack(name, use)
            elif not (name in self._borrowed and _is_same(self._borrowed[name], use.tensor)):
                self._borrow(name, use.tensor)

    def _borrow(self, name: str, tensor: torch.Tensor) -> None:
        # The alias keeps the memory alive. If it is a copy, it is made again at each call.
        alias = tensor.detach().contiguous()
        alias = alias.clone() if alias.data_ptr() % alias.element_size() else alias
        buffer = Buffer(alias, name)
        check(lib.pli_store_borrow(self.pointer, encode(name), tensor_of(buffer)))
        self._borrowed[name] = alias

    def _pack(self, name: str, use: Use) -> None:
        watch = Watch(use.tensor, name)
        buffer = Buffer(use.tensor.detach().flatten(0, -2), name)
        stored: Any = (self.pointer, encode(name), tensor_of(buffer))
        if quantization := quantizations().get(str(use.format)):
            options = sized(
                "pli_weight_options",
                quantization=quantization,
                output_axis=use.output_axis,
                compute=compute_code(use.compute),
            )
            check(lib.pli_store_quantize(*stored, options))
        else:
            check(lib.pli_store_set(*stored, dtype_code(str(use.format))))
        self._packed[name] = use.tensor, watch


def _is_same(alias: torch.Tensor, tensor: torch.Tensor) -> bool:
    return bool(alias.dtype == tensor.dtype and alias.is_set_to(tensor))
