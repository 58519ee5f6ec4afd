"""How Dynamo traces a frame for Pliant: with which settings, and what it leaves to eager."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from . import _encoder, _internals, _sequences
from ._decompositions import COMPOSITES
from ._internals import Trace, Untraced
from ._partition import report_fallback

# Dynamo traces the functions here only as part of their callers.
_LIBRARIES = [Path(torch.__file__).parent / "nn", Path(__file__).parent]


@contextlib.contextmanager
def operators_replaced() -> Iterator[None]:
    """For Dynamo's tracing and AOTAutograd's alike."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_internals.convolutions_unguarded())
        for op, definition in (COMPOSITES | _sequences.COMPOSITES).items():
            stack.enter_context(_internals.composite_replaced(op, definition))
        yield


def _is_harmless(gap: Untraced) -> bool:
    return (
        bool(gap.stack)
        and gap.reason.startswith(_internals.HARMLESS_BREAKS)
        and not any(Path(gap.stack[-1].filename).is_relative_to(path) for path in _LIBRARIES)
    )


def _report(gap: Untraced, code: CodeType) -> None:
    if gap.stack:
        what = f"a part of the line at {Path(gap.stack[0].filename).name}:{gap.stack[0].lineno}"
    else:
        what = f"the function {code.co_name} at {Path(code.co_filename).name}:{code.co_firstlineno}"
    summary = gap.reason.strip().partition("\n")[0]
    report_fallback(what, f"Dynamo does not trace it ({summary})")


def trace_frame(trace: Trace, code: CodeType, oblivious: bool = False) -> Any:
    """Tries for one graph first, and then takes Dynamo's usual settings. Nothing of the frame has
    run by then, so a failed attempt leaves no side effect, and a warm call never comes here."""
    with (
        _internals.recurrent_modules_allowed(),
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
        if not _is_harmless(gap):
            _report(gap, code)
    return result
