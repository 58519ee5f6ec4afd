"""Finds the least that must be assumed of the axes for JAX to trace a function. It tries, and after
each failure assumes one thing more, which the example call has."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from .._errors import UnsupportedError
from ._axes import Axes, Dimensions, Sizes
from ._comparisons import Site, is_users
from ._formulas import renamed

_Traced = TypeVar("_Traced")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


class _Failure:
    def __init__(self, error: Exception, dimensions: Dimensions) -> None:
        self.error, self.scope, self.symbols = error, dimensions.scope, dimensions.symbols
        # The lines outside JAX that were running, outermost first.
        self.stack: list[Site] = [
            (frame.f_code, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if is_users(frame)
        ]

    def is_like(self, other: _Failure) -> bool:
        return self.stack == other.stack and type(self.error) is type(other.error)


class Search(Generic[_Traced]):
    """`trace` raises if it cannot work with the dimensions that it is given."""

    def __init__(
        self, trace: Callable[[Dimensions], _Traced], sizes: Sizes, names: dict[str, str]
    ) -> None:
        self._trace, self._sizes, self._names = trace, sizes, names

    def run(self, axes: Axes) -> tuple[Axes, _Traced]:
        outcome = self._attempt(axes)
        first: tuple[Axes, _Failure] | None = None  # of the failures in a row at one place
        while isinstance(outcome, _Failure):
            if not first or not outcome.is_like(first[1]):
                first = axes, outcome
            if explained := self._explained(axes, outcome):
                axes, outcome = explained, self._attempt(explained)
            else:  # what was assumed for this failure has not helped, and is dropped
                (axes, outcome), first = self._specialized(*first), None
        return axes, outcome

    def _attempt(self, axes: Axes) -> _Traced | _Failure:
        dimensions = axes.dimensions(self._sizes)
        dimensions.scope.is_open = True
        try:
            return self._trace(dimensions)
        except (UnsupportedError, MemoryError):
            raise
        except Exception as error:
            return _Failure(error, dimensions)
        finally:
            dimensions.scope.is_open = False

    def _explained(self, axes: Axes, failure: _Failure) -> Axes | None:
        undecided, denied = failure.scope.undecided, failure.scope.denied
        if undecided and any(error is undecided[0] for error in _chain(failure.error)):
            return axes.bounding(undecided[1])
        if denied and (not failure.stack or denied[0] == failure.stack[-1]):
            return axes.equating(denied[1], self._sizes)
        return None

    def _specialized(self, axes: Axes, failure: _Failure) -> tuple[Axes, _Traced | _Failure]:
        """Fixes as few symbols as get past the failure."""
        message = renamed(str(failure.error).partition("\n")[0], self._names)
        place = "".join(f"{code.co_filename}:{line}: " for code, line in failure.stack[-1:])

        def fixing(names: list[str]) -> tuple[Axes, _Traced | _Failure]:
            fewer = axes.fixing(names, self._sizes, place + message)
            return fewer, self._attempt(fewer)

        def is_stuck(outcome: _Traced | _Failure) -> bool:
            return isinstance(outcome, _Failure) and outcome.is_like(failure)

        # A wrong guess fails as early as before, so it costs little.
        for name in reversed(failure.symbols):
            if not is_stuck((found := fixing([name]))[1]):
                return found
        needed = failure.symbols
        found = fixing(needed) if needed else (axes, failure)
        if isinstance(found[1], _Failure):  # with no symbol left, the error is the user's own
            raise found[1].error
        for name in failure.symbols:
            others = [other for other in needed if other != name]
            if len(others) > 1 and not is_stuck((freer := fixing(others))[1]):
                needed, found = others, freer
        return found
