"""Comparing packed results with the model's own, on a small made-up batch."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from .. import _internals
from . import private
from .packed import is_checking
from .recorder import mapped
from .refusal import Unpackable
from .snapshot import Snapshot

# Of the norm of a difference, over the norm of PyTorch's result.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-3, 0.25
_SAMPLES_IN_16_BITS = 4
_SDPA_DROPOUT = 4  # the place of that argument

runs_padded = contextvars.ContextVar("runs_padded", default=False)
"""Optimized modules are to run their own code."""


@contextlib.contextmanager
def set_to_true(variable: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = variable.set(True)
    try:
        yield
    finally:
        variable.reset(token)


_has_autocast = contextvars.ContextVar("has_autocast", default=False)
"""Some of this check ran in mixed precision, which a wrapper of `forward` may have turned on."""


class _NoDropout(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_autocast_enabled("cpu"):
            _has_autocast.set(True)
        if function is functional.dropout:
            return args[0]
        if function is functional.scaled_dot_product_attention:
            if len(args) > _SDPA_DROPOUT:
                args = (*args[:_SDPA_DROPOUT], 0.0, *args[_SDPA_DROPOUT + 1 :])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return function(*args, **kwargs)


@contextlib.contextmanager
def on_the_side(model: torch.nn.Module) -> Iterator[None]:
    """For calls that the user did not make. They leave the model and the random generator as they
    were. A failure is a reason to run padded, where PyTorch raises it again if it is real."""
    grad_mode, autocasts = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu")
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            Snapshot(model).restored(),
            torch.set_grad_enabled(grad_mode),
            torch.autocast("cpu", dtype, enabled=autocasts, cache_enabled=False),
            # These stand in for the hooks of a checkpoint that the caller may have begun.
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
        ):
            torch.clear_autocast_cache()
            yield
    except (Unpackable, MemoryError):
        raise
    except Exception as error:
        raise Unpackable(f"a trial call raised {type(error).__name__}: {error}") from error


def with_no_checkpoints(model: torch.nn.Module) -> Any:
    """A context for `autograd.grad`, which a reentrant checkpoint refuses."""
    return private.checkpoints_replaced(model, lambda layer, *args: layer(*args))


@contextlib.contextmanager
def checking(model: torch.nn.Module) -> Iterator[None]:
    with on_the_side(model), set_to_true(is_checking), with_no_checkpoints(model), _NoDropout():
        _has_autocast.set(False)
        yield


def tolerance_for(tensors: Sequence[torch.Tensor]) -> float:
    """For the check that is under way, once it has run the model."""
    is_narrow = any(x.dtype in (torch.float16, torch.bfloat16) for x in tensors)
    return _TOLERANCE_IN_16_BITS if is_narrow or _has_autocast.get() else _TOLERANCE


def on_a_sample(compare: Callable[[int], None], tensors: Sequence[torch.Tensor]) -> None:
    """Calls `compare(seed)`. A trained model magnifies 16-bit rounding on some random tokens, until
    its own gradients are wrong by more than their size. A real difference shows on every sample."""
    for seed in range(_SAMPLES_IN_16_BITS):
        try:
            return compare(seed)
        except Unpackable:
            if seed + 1 == _SAMPLES_IN_16_BITS or tolerance_for(tensors) == _TOLERANCE:
                raise


def require_close(what: str, error: float, size: float, tolerance: float) -> None:
    if not error <= tolerance * size:
        share = f"{error / size:.2g} of its size" if size else f"{error:.2g}"
        raise Unpackable(f"packed, {what} differs from the model's own by {share}")


def _tensors(fields: Mapping[str, Any], places: torch.Tensor) -> dict[str, torch.Tensor]:
    """Each field as a vector. Of a tensor with an entry for each position, only these places."""
    found: dict[str, torch.Tensor] = {}
    for name, value in fields.items():
        tensors: list[torch.Tensor] = []
        mapped(torch.Tensor, tensors.append, value)
        parts = []
        for x in tensors:
            if x.shape[:1] == (places.numel(),):
                x = x.unflatten(0, places.shape)
            parts.append((x[places] if x.shape[:2] == places.shape else x).flatten().float())
        if parts:
            found[name] = torch.cat(parts)
    return found


def _norm(x: torch.Tensor) -> float:
    return float(
        torch.linalg.vector_norm(
            x.detach(), dtype=torch.float32 if x.dtype != torch.float64 else None
        )
    )


def compare(
    packed: Mapping[str, Any],
    own: Mapping[str, Any],
    places: torch.Tensor,
    tolerance: float,
    trained: Mapping[str, torch.Tensor],
) -> None:
    """Raises unless the fields of `packed` agree, and their gradients for the `trained` tensors."""
    found, wanted = _tensors(packed, places), _tensors(own, places)
    for name, x in found.items():
        if name not in wanted or x.shape != wanted[name].shape:
            raise Unpackable(f"packed, {name} has another shape than the model's own")
        # Both may rule out the same logits.
        is_finite = wanted[name].isfinite() | (x != wanted[name])
        found[name], wanted[name] = x[is_finite], wanted[name][is_finite]
        require_close(name, _norm(found[name] - wanted[name]), _norm(wanted[name]), tolerance)
    names = [name for name in found if found[name].requires_grad and wanted[name].requires_grad]
    if not (names and trained):
        return
    random = torch.Generator().manual_seed(0)
    seeds = [torch.randn(found[name].shape, generator=random) for name in names]
    leaves = [*trained.values()]
    with _internals.gradient_hooks_suspended(leaves):
        ours, theirs = (
            torch.autograd.grad([x[name] for name in names], leaves, seeds, allow_unused=True)
            for x in (found, wanted)
        )
    # Some gradients are zero but for rounding, such as that of a bias of the keys.
    sizes = [0.0 if x is None else _norm(x) for x in theirs]
    least = max(sizes) * tolerance
    for name, x, y, size in zip(trained, ours, theirs, sizes, strict=True):
        error = size if x is None else _norm(x if y is None else x - y)
        require_close(f"the gradient of {name}", error, max(size, least), tolerance)


def require_unaffected(why: str, one: Any, other: Any, places: torch.Tensor) -> None:
    """Raises unless two runs of the same code agree. They round alike, so this stays sharp in 16
    bits, and where the effect on a loss would be slight."""
    try:
        compare(one, other, places, _TOLERANCE, {})
    except Unpackable:
        raise Unpackable(why) from None


def remembered(results: dict[Any, Unpackable | None], key: Any, check: Callable[[], None]) -> None:
    """Makes a check once, and raises its refusal each time."""
    if key not in results:
        try:
            check()
            results[key] = None
        except Unpackable as why:
            results[key] = Unpackable(str(why))  # with no traceback, which would hold tensors
            raise
    if refusal := results[key]:
        raise Unpackable(str(refusal))
