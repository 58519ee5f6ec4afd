"""Results that most callers never read, and so are computed only if they are: the logits beside a
fused loss, and the cache that `forward` returns by default."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._native import fingerprint
from .. import _internals
from .recorder import mapped
from .snapshot import Snapshot

_moments: weakref.WeakSet["Moment"] = weakref.WeakSet()


def _before_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimizer does not count its writes in the tensors' versions."""
    if _moments:
        updated = {id(x) for group in optimizer.param_groups for x in group["params"]}
        for moment in list(_moments):
            moment.before_update(updated)


register_optimizer_step_pre_hook(_before_update)


class Moment:
    """The state in which a call was made, so that more of its results can be computed later."""

    def __init__(self, snapshot: Snapshot, sampled: int | None = None) -> None:
        """No version counts a write through `.data`, so a few values of each parameter are noted
        too, or of about `sampled` of them."""
        self.snapshot, self._was_updated = snapshot, False
        parameters = [x for x in snapshot.tensors if type(x) is torch.nn.Parameter]
        self._sampled = parameters[:: len(parameters) // sampled + 1 if sampled else 1]
        self._marks, self._random = self._marks_now(), torch.get_rng_state()
        self._grad_mode = torch.is_grad_enabled()
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        _moments.add(self)

    def _marks_now(self) -> list[int]:
        samples = [fingerprint(x, "a weight") for x in self._sampled]
        return [*map(_internals.version_of, self.snapshot.tensors), *samples]

    def before_update(self, tensor_ids: set[int]) -> None:
        self._was_updated |= not tensor_ids.isdisjoint(self.snapshot.names)

    @property
    def has_same_weights(self) -> bool:
        return not self._was_updated and self._marks == self._marks_now()

    @property
    def has_same_model(self) -> bool:
        return self.has_same_weights and not self.snapshot.has_changed()

    def require_same_model(self, what: str) -> None:
        if not self.has_same_model:
            raise _too_late(what)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with (
            torch.random.fork_rng(devices=[]),
            torch.set_grad_enabled(self._grad_mode),
            torch.autocast("cpu", *self._autocast),
        ):
            torch.set_rng_state(self._random)
            yield


def _too_late(what: str) -> RuntimeError:
    return RuntimeError(
        f"pliant.torch.optimize computes {what} when first needed, and the model has changed since "
        "the call; use that before the optimizer's step"
    )


class DeferredLogits(Moment):
    """`compute()` needs the weights as they were. `rescue(self)` is called before an optimizer
    changes them, and may give the logits. `on_read()` is called when they are first asked for."""

    def __init__(
        self,
        snapshot: Snapshot,
        compute: Callable[[], torch.Tensor],
        rescue: Callable[[Moment], torch.Tensor | None],
        on_read: Callable[[], None],
    ) -> None:
        self._compute, self._rescue, self._on_read = compute, rescue, on_read
        self._value: torch.Tensor | None = None
        super().__init__(snapshot)

    def before_update(self, tensor_ids: set[int]) -> None:
        is_hit = self._value is None and not tensor_ids.isdisjoint(self.snapshot.names)
        if is_hit and not self._was_updated:
            self._value = self._rescue(self)
        super().before_update(tensor_ids)

    def value(self) -> torch.Tensor:
        self._on_read()
        if self._value is None:
            if not self.has_same_weights:
                raise _too_late("the logits")
            with self.again():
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

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For what skips `__torch_function__`, as `torch.tensor(x)` does."""
        with torch.overrides.enable_reentrant_dispatch():
            args, kwargs = mapped(cls, lambda x: x._get().detach(), (args, kwargs or {}))
        return op(*args, **kwargs)


class DeferredCache(transformers.DynamicCache):  # type: ignore[misc]
    """It becomes the computed cache when one of a cache's attributes is read."""

    _ATTRIBUTES = frozenset(vars(transformers.DynamicCache()))

    def __init__(self, moment: Moment, compute: Callable[[], Any]) -> None:
        self._moment, self._compute = moment, compute

    def _become(self) -> None:
        self._moment.require_same_model("the cache")
        with self._moment.again():
            cache = self._compute()
        self.__dict__, self.__class__ = vars(cache), type(cache)

    def __getattr__(self, name: str) -> Any:
        if name not in self._ATTRIBUTES:
            raise AttributeError(name)
        self._become()
        return getattr(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._become()
        return self.__reduce_ex__(protocol)
