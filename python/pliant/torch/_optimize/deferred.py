"""Results that most callers never read, and so are computed only if they are: the logits beside a
fused loss, and the cache that `forward` returns by default."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import _internals
from .recorder import mapped
from .snapshot import Snapshot

_pending: weakref.WeakSet["Deferred"] = weakref.WeakSet()


def _note_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer does not count its writes in the tensors' versions."""
    if _pending:
        updated = {id(x) for group in optimizer.param_groups for x in group["params"]}
        for deferred in list(_pending):
            deferred.was_updated |= not updated.isdisjoint(deferred.snapshot.names)


register_optimizer_step_post_hook(_note_update)


class Deferred:
    """A call that can be made later, as long as the model is as it is now."""

    def __init__(self, what: str, snapshot: Snapshot, compute: Callable[[], Any]) -> None:
        self.snapshot, self.was_updated = snapshot, False
        self._what, self._compute = what, compute
        self._versions = sum(map(_internals.version_of, snapshot.tensors))
        self._grad_mode = torch.is_grad_enabled()
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        self._value: Any = None
        _pending.add(self)

    def value(self) -> Any:
        if self._value is None:
            versions = sum(map(_internals.version_of, self.snapshot.tensors))
            if self.was_updated or versions != self._versions or self.snapshot.has_changed():
                raise RuntimeError(
                    f"pliant.torch.optimize computes {self._what} when first read, and the model "
                    "has changed since the call; read that before the optimizer's step"
                )
            with torch.set_grad_enabled(self._grad_mode), torch.autocast("cpu", *self._autocast):
                self._value = self._compute()
        return self._value


_Tensor: Any = torch.Tensor
_ASK_FOR_TYPE = {_Tensor.size, _Tensor.dim, _Tensor.numel, _Tensor.is_floating_point} | {
    getattr(_Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")
}


class _StandIn(torch.autograd.Function):  # type: ignore[misc]
    """An autograd.Function links its gradient to the stand-in for a tensor, and not to the tensor
    that it reads. That gradient must not get lost."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, shape: Any, dtype: torch.dtype) -> Any:
        context.set_materialize_grads(False)
        return torch.full((), torch.nan, dtype=dtype).expand(shape)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> Any:
        if gradient is not None:
            raise RuntimeError(
                "pliant.torch.optimize computes the logits beside a loss when they are first read, "
                "which an autograd.Function does too late; give it logits.contiguous()"
            )
        return None, None, None


class DeferredTensor(torch.Tensor):  # type: ignore[misc]
    """Any use of it but a question about its type is a use of the computed tensor."""

    _get: Callable[[], torch.Tensor]
    _anchor: torch.Tensor

    @classmethod
    def of(cls, get: Callable[[], Any], anchor: torch.Tensor, shape: Any, dtype: Any) -> Any:
        """`anchor` depends on the parameters that the tensor does."""
        tensor = _StandIn.apply(anchor, shape, dtype).as_subclass(cls)
        tensor._get, tensor._anchor = get, anchor
        return tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _ASK_FOR_TYPE:
            return super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.float:  # accelerate widens every result of mixed precision
            (x,) = args
            return cls.of(lambda: x._get().float(), x._anchor, x.shape, torch.float32)
        args, kwargs = mapped(cls, lambda x: x._get(), (args, kwargs or {}))
        return function(*args, **kwargs)


class DeferredCache(transformers.DynamicCache):  # type: ignore[misc]
    """It becomes the computed cache when one of a cache's attributes is read."""

    _ATTRIBUTES = frozenset(vars(transformers.DynamicCache()))

    def __init__(self, deferred: Deferred) -> None:
        self._deferred = deferred

    def _become(self) -> None:
        cache = self._deferred.value()
        self.__dict__, self.__class__ = vars(cache), type(cache)

    def __getattr__(self, name: str) -> Any:
        if name not in self._ATTRIBUTES:
            raise AttributeError(name)
        self._become()
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._become()
        return self.__reduce_ex__(protocol)
