"""Which arguments are static, donated or constant, by position and by name, as in jax.jit."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .._calls.constants import Precision
from .._errors import UnsupportedError

Places = int | str | Iterable[int] | Iterable[str] | None
_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def _listed(places: Places) -> list[Any]:
    return [] if places is None else [places] if isinstance(places, int | str) else list(places)


def _check_others(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in ("in_shardings", "out_shardings", "device", "backend", "compiler_options"):
            if value is not None and (name, value) != ("backend", "cpu"):
                raise UnsupportedError(f"pliant.jax.jit runs on one CPU, and does not take {name}")
        elif name not in ("keep_unused", "inline"):  # which change no result
            raise TypeError(f"jit() got an unexpected keyword argument {name!r}")


@dataclass(frozen=True)
class Statics:
    """The static arguments of a call: each one's place, type and value."""

    items: tuple[tuple[int | str, type, Hashable], ...]

    def restore(
        self, args: Iterable[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list(args), dict(kwargs)
        for place, _, value in self.items:
            if isinstance(place, int):
                args[place] = value
            else:
                kwargs[place] = value
        return args, kwargs


class Signature:
    """A function's parameters, and the options of `jit`."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        static_argnums: Places = None,
        static_argnames: Places = None,
        donate_argnums: Places = None,
        donate_argnames: Places = None,
        constant_argnums: Places = None,
        constant_argnames: Places = None,
        weights: str | None = None,
        compute: str = "auto",
        **others: Any,
    ) -> None:
        _check_others(others)
        try:
            self._parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # a built-in function may have none
            self._parameters = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        self._names = [x.name for x in self._parameters if x.kind in _POSITIONAL]
        self._static = self._places("static", static_argnums, static_argnames)
        self._donated = self._places("donate", donate_argnums, donate_argnames)
        self._constant = self._places("constant", constant_argnums, constant_argnames)
        for kind, places in ("static", self._static), ("constant", self._constant):
            if both := places & self._donated:
                raise ValueError(
                    f"argument {min(map(str, both))} cannot be both {kind} and donated"
                )
        self.precision = Precision(weights, compute)

    def _places(self, what: str, numbers: Places, names: Places) -> set[int | str]:
        """Given only one of the two lists, it infers the other."""
        kinds = {x.kind for x in self._parameters}
        for number in _listed(numbers):
            is_known = -len(self._names) <= number < len(self._names)
            if not is_known and inspect.Parameter.VAR_POSITIONAL not in kinds:
                raise ValueError(
                    f"{what}_argnums has {number}, but the function has no such argument"
                )
        for name in _listed(names):
            is_known = name in (x.name for x in self._parameters)
            if not is_known and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise ValueError(
                    f"{what}_argnames has {name!r}, but the function has no such argument"
                )
        places = {*_listed(numbers), *_listed(names)}
        if numbers is None or names is None:
            for pair in enumerate(self._names):
                places |= set(pair) if places.intersection(pair) else set()
        return places

    def split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Statics, tuple[Any, ...], dict[str, Any]]:
        """None, which has no leaves, takes the place of each static argument."""
        if not self._static:
            return _NO_STATICS, args, kwargs
        found = [x for x in self.arguments(args, kwargs) if self._has(self._static, x[0], args)]
        for place, value in found:
            try:
                hash(value)
            except TypeError as error:
                raise ValueError(f"the static argument {self.name(place)}: {error}") from None
        blanks = Statics(tuple((place, type(None), None) for place, _ in found))
        dynamic, named = blanks.restore(args, kwargs)
        return Statics(tuple((place, type(x), x) for place, x in found)), tuple(dynamic), named

    @staticmethod
    def arguments(args: Iterable[Any], kwargs: dict[str, Any]) -> Iterator[tuple[int | str, Any]]:
        """In the order of their leaves."""
        yield from enumerate(args)
        yield from sorted(kwargs.items(), key=lambda item: item[0])

    @staticmethod
    def _has(places: set[int | str], place: int | str, args: tuple[Any, ...]) -> bool:
        return place in places or (isinstance(place, int) and place - len(args) in places)

    def is_donated(self, place: int | str, args: tuple[Any, ...]) -> bool:
        return self._has(self._donated, place, args)

    def is_constant(self, place: int | str, args: tuple[Any, ...]) -> bool:
        return self._has(self._constant, place, args)

    def name(self, place: int | str) -> str:
        if isinstance(place, str):
            return place
        return (
            self._names[place] if place < len(self._names) else f"args[{place - len(self._names)}]"
        )


_NO_STATICS = Statics(())
