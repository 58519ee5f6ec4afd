"""What a parameter's annotation says about how it is traced."""

from __future__ import annotations

import re
import typing
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from .._binding.graph import INT64_MAX
from .._binding.interop import NUMPY_DTYPES

_T = TypeVar("_T")
_TYPE = re.compile(rf"\s*({'|'.join(NUMPY_DTYPES)})?\s*(?:\[(.*)\])?\s*")


class _Mark:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name


_STATIC, _CONSTANT = _Mark("static"), _Mark("constant")

Static = Annotated[_T, _STATIC]
"""`Static[T]`: numbers and other objects are compiled in, and so are the shapes of arrays."""

Constant = Annotated[_T, _CONSTANT]
"""`Constant[T]`: its matrices are packed once, and again only when they change."""


@dataclass(frozen=True)
class Dim:
    """The range of a named axis, or of the int argument that it annotates."""

    name: str | None = None
    min: int | None = field(default=None, kw_only=True)
    max: int = field(default=INT64_MAX, kw_only=True)
    multiple_of: int = field(default=1, kw_only=True)


@dataclass
class Spec:
    static: bool = False
    constant: bool = False
    is_float: bool = False
    dtype: str | None = None
    sizes: list[str] | None = None  # each a name, a number, an expression, or _ for any size
    dims: list[Dim] = field(default_factory=list)

    def type_text(self) -> str:
        return (self.dtype or "") + ("" if self.sizes is None else f"[{','.join(self.sizes)}]")


def _read_type(text: str, spec: Spec) -> bool:
    found = _TYPE.fullmatch(text)
    if not found or not text.strip():
        return False
    spec.dtype = found[1]
    if found[2] is not None:
        sizes = re.split(r",(?![^()]*\))", found[2])
        spec.sizes = [size.strip() for size in sizes if size.strip()]
    return True


def read_annotation(name: str, annotation: Any, namespace: dict[str, Any]) -> Spec:
    spec = Spec()
    if isinstance(annotation, str):
        if annotation != "bool" and _read_type(annotation, spec):
            return spec
        try:
            annotation = eval(annotation, namespace)
        except Exception as error:
            if re.search(r"\b(Annotated|Static|Constant)\[", annotation):
                raise TypeError(f"{name}: its annotation cannot be read: {error}") from error
            return spec  # a type for checkers alone
        if isinstance(annotation, str):
            return read_annotation(name, annotation, namespace)
    is_annotated = typing.get_origin(annotation) is Annotated
    base, *marks = typing.get_args(annotation) if is_annotated else [annotation]
    spec.is_float = base is float
    for mark in marks:
        if mark is _STATIC:
            spec.static = True
        elif mark is _CONSTANT:
            spec.constant = True
        elif isinstance(mark, Dim):
            spec.dims.append(mark)
        elif (
            isinstance(mark, str) and not _read_type(mark, spec) and re.fullmatch(r"\w*\[.*", mark)
        ):
            raise TypeError(f"{name}: {mark!r} is not a type like 'f32[n,64]'")
    return spec
