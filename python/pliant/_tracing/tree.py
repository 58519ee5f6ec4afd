"""Nested tuples, lists, dicts and dataclasses: taking them apart, and putting them together."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

Node = tuple[Any, ...]


class Kind(IntEnum):
    """The first item of a node of a pattern or a template: see native/dispatcher.c."""

    LEAF = 0
    STATIC = 1
    SEQUENCE = 2
    DICT = 3
    OBJECT = 4
    ARGUMENT = 5
    CALL = 6
    KEEP = 7


class Leaf(NamedTuple):
    path: str
    value: Any
    static: bool  # inside a dataclass field whose metadata says so


class Structure(NamedTuple):
    """A tree without its leaves."""

    kind: Kind
    container: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()

    def _assemble(self, items: Sequence[Any]) -> Any:
        if self.kind == Kind.SEQUENCE:
            return getattr(self.container, "_make", self.container)(items)
        if self.kind == Kind.DICT:
            built = self.container()
            built.update(zip(self.keys, items, strict=True))
            return built
        instance = object.__new__(self.container)  # __post_init__ must not run a second time
        for name, item in zip(self.keys, items, strict=True):
            object.__setattr__(instance, name, item)
        return instance

    def names(self, prefix: str = "") -> Iterator[str]:
        """For each leaf, a name like layers.0.weight."""
        if self.kind == Kind.LEAF:
            yield prefix.removesuffix(".")
        keys = self.keys or getattr(self.container, "_fields", tuple(range(len(self.children))))
        for key, child in zip(keys, self.children, strict=True):
            yield from child.names(f"{prefix}{key}.")

    def build(self, leaves: Iterable[Any]) -> Any:
        pending = iter(leaves)
        if self.kind == Kind.LEAF:
            return next(pending)
        return self._assemble(tuple([child.build(pending) for child in self.children]))

    def parts(self, tree: Any) -> Iterator[Any]:
        """The leaves and containers of a tree like this one, each container after its items."""
        if self.kind != Kind.LEAF:
            for child, item in zip(self.children, split(tree)[1], strict=True):
                yield from child.parts(item)
        yield tree

    def pattern(self, leaves: Iterator[Node], cells: Iterator[int | None]) -> Node:
        """The pattern that the dispatcher matches an argument against. `cells` names, for each of
        the parts, the cell that receives it, if any."""
        if self.kind == Kind.LEAF:
            node = next(leaves)
        else:
            children = tuple([child.pattern(leaves, cells) for child in self.children])
            node = self.kind, self.container, children, self.keys
        cell = next(cells)
        return node if cell is None else (Kind.KEEP, node, cell)

    def template(self, children: Iterable[Node]) -> Node:
        """The template from which the dispatcher builds this container."""
        is_plain = self.container in (tuple, list)
        return Kind.CALL, self.container if is_plain else self._assemble, tuple(children)


def split(tree: Any) -> tuple[Structure, list[Any]]:
    """The outermost level of a tree, and its items."""
    container = type(tree)
    if isinstance(tree, tuple | list):
        return Structure(Kind.SEQUENCE, container), list(tree)
    if isinstance(tree, dict):
        return Structure(Kind.DICT, container, tuple(tree)), list(tree.values())
    if dataclasses.is_dataclass(container):
        fields = dict.fromkeys(field.name for field in dataclasses.fields(tree))
        keys = tuple(fields | getattr(tree, "__dict__", {}))
        return Structure(Kind.OBJECT, container, keys), [getattr(tree, key) for key in keys]
    return Structure(Kind.LEAF), []


def _flatten(tree: Any, path: str, static: bool, leaves: list[Leaf]) -> Structure:
    level, items = split(tree)
    fixed = set()
    if level.kind == Kind.LEAF:
        leaves.append(Leaf(path, tree, static))
        return level
    if level.kind == Kind.SEQUENCE:
        names = getattr(tree, "_fields", None)
        steps = [f".{name}" for name in names] if names else [f"[{i}]" for i in range(len(tree))]
    elif level.kind == Kind.OBJECT:
        fixed = {f".{x.name}" for x in dataclasses.fields(tree) if x.metadata.get("static")}
        steps = [f".{key}" for key in level.keys]
    elif isinstance(tree, collections.defaultdict):
        raise TypeError(f"{path}: a defaultdict cannot be traced; pass a dict")
    else:
        steps = [f"[{key!r}]" for key in level.keys]
    children = [
        _flatten(item, path + step, static or step in fixed, leaves)
        for step, item in zip(steps, items, strict=True)
    ]
    return level._replace(children=tuple(children))


def flatten(tree: Any, path: str = "", static: bool = False) -> tuple[list[Leaf], Structure]:
    leaves: list[Leaf] = []
    return leaves, _flatten(tree, path, static, leaves)


def tree_leaves(tree: Any) -> list[Any]:
    """All that nested tuples, lists, dicts and dataclasses hold, in order."""
    return [leaf.value for leaf in flatten(tree)[0]]


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    """The leaves of a tree that must have this structure, but for the order of dicts' keys."""
    if structure.kind == Kind.LEAF:
        return [tree]
    if structure.kind == Kind.SEQUENCE:
        fits = isinstance(tree, tuple | list) and len(tree) == len(structure.children)
        items = tree
    elif structure.kind == Kind.DICT:
        fits = isinstance(tree, dict) and set(tree) == set(structure.keys)
        items = fits and [tree[key] for key in structure.keys]
    else:
        fits = type(tree) is structure.container
        items = fits and [getattr(tree, key) for key in structure.keys]
    if not fits:
        entries = list(structure.keys) or f"{len(structure.children)} items"
        raise TypeError(f"{what}: expected a {structure.container.__name__} with {entries}")
    pairs = zip(structure.children, items, strict=True)
    return [leaf for child, item in pairs for leaf in leaves_like(child, item, what)]


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same structure, with `function` applied to the leaves in each place.

    None, and the dataclass fields that are marked static, stay as they are in the first tree.
    """
    leaves, structure = flatten(tree)
    rest = [leaves_like(structure, other, "tree_map") for other in others]
    return structure.build(
        leaf.value if leaf.static or leaf.value is None else function(leaf.value, *values)
        for leaf, *values in zip(leaves, *rest, strict=True)
    )
