"""How Dynamo traces a frame for Pliant: with which settings, and what it leaves to eager."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from traceback import FrameSummary
from types import CodeType
from typing import Any

import torch

from . import _encoder, _internals, _sequences
from ._decompositions import COMPOSITES
from ._internals import Compiled, Trace, Untraced
from ._partition import report_fallback

_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parent
_PYTHON = Path(contextlib.__file__).parent


@contextlib.contextmanager
def operators_replaced() -> Iterator[None]:
    """For Dynamo's tracing and AOTAutograd's alike."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_internals.convolutions_unguarded())
        for op, definition in (COMPOSITES | _sequences.COMPOSITES).items():
            stack.enter_context(_internals.composite_replaced(op, definition))
        yield


def _is_library(frame: FrameSummary) -> bool:
    return any(Path(frame.filename).is_relative_to(folder) for folder in _LIBRARIES)


def _line_of(gap: Untraced) -> FrameSummary:
    return next((frame for frame in gap.stack if not _is_library(frame)), gap.stack[-1])


def _is_bookkeeping(gap: Untraced, code: CodeType) -> bool:
    """Python's own library and DistributedDataParallel compute nothing with tensors, and Dynamo
    traces what they call by itself."""
    path = Path(_line_of(gap).filename if gap.stack else code.co_filename)
    is_pythons = path.is_relative_to(_PYTHON) and "site-packages" not in path.parts
    is_parallel = path.name == "distributed.py" and path.is_relative_to(_LIBRARIES[0])
    return is_pythons or is_parallel or path.name.startswith("<frozen ")


def _is_harmless(gap: Untraced) -> bool:
    """Dynamo traces PyTorch's own layers only as part of their callers, so a break inside one, such
    as an nn.Sequential, leaves the rest of it in eager. Module.__call__ has no work of its own."""
    inner = [frame for frame in gap.stack if frame.filename != torch.nn.modules.module.__file__]
    return (
        bool(inner)
        and gap.reason.startswith(_internals.HARMLESS_BREAKS)
        and not any(map(_is_library, inner))
    )


def _report(gap: Untraced, code: CodeType) -> None:
    if gap.stack:
        line = _line_of(gap)
        what = f"a part of the line at {Path(line.filename).name}:{line.lineno}"
    else:
        what = f"the function {code.co_name} at {Path(code.co_filename).name}:{code.co_firstlineno}"
    summary = gap.reason.strip().partition("\n")[0]
    report_fallback(what, f"Dynamo does not trace it ({summary})")


def _keeping_floats(compiled: Compiled, places: list[int]) -> Compiled:
    """Most of a model's floats, such as its norms' epsilons, are the same objects at every call.
    Making a tensor of each would take longer than the rest of a small call."""
    latest: dict[int, tuple[Any, Any]] = dict.fromkeys(places, (None, None))

    def run(*given: Any) -> Any:
        arguments = list(given)
        for place, (number, tensor) in latest.items():
            if given[place] is not number:
                tensor = _internals.as_tensor(given[place])
                if type(given[place]) is float and type(tensor) is torch.Tensor:
                    latest[place] = given[place], tensor
            arguments[place] = tensor
        return compiled(*arguments)

    return run


def trace_frame(trace: Trace, code: CodeType, oblivious: bool = False) -> Any:
    """Tries for one graph first, and then takes Dynamo's usual settings. Nothing of the frame has
    run by then, so a failed attempt leaves no side effect, and a warm call never comes here."""
    with (
        _internals.recurrent_modules_allowed(),
        _internals.profiler_marks_dropped(),
        _internals.numbers_unwrapped(code, _keeping_floats),
        _internals.functions_replaced(_sequences.FUNCTIONS | _encoder.FUNCTIONS),
        operators_replaced(),
    ):
        sizes = _internals.size_oblivious() if oblivious else contextlib.nullcontext()
        try:
            with sizes, _internals.in_one_graph():
                result, gaps = _internals.trace_and_list_gaps(trace)
        except Exception:  # an error that is real comes again
            result = None
        if result is None:
            result, gaps = _internals.trace_and_list_gaps(trace)
    for gap in gaps:
        if not (_is_harmless(gap) or _is_bookkeeping(gap, code)):
            _report(gap, code)
    return result
