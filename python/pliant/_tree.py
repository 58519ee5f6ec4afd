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
        instance = object.__new__(self.container)  # __post_init__ has already had its turn
        for name, item in zip(self.keys, items, strict=True):
            object.__setattr__(instance, name, item)
        return instance

    def _fold(self, leaves: Iterator[Any], combine: Callable[[Structure, Node], Any]) -> Any:
        if self.kind == Kind.LEAF:
            return next(leaves)
        return combine(self, tuple([child._fold(leaves, combine) for child in self.children]))

    def names(self, prefix: str = "") -> Iterator[str]:
        """For each leaf, a name like layers.0.weight."""
        if self.kind == Kind.LEAF:
            yield prefix.removesuffix(".")
        keys = self.keys or getattr(self.container, "_fields", tuple(range(len(self.children))))
        for key, child in zip(keys, self.children, strict=True):
            yield from child.names(f"{prefix}{key}.")

    def build(self, leaves: Iterable[Any]) -> Any:
        return self._fold(iter(leaves), Structure._assemble)

    def pattern(self, leaves: Iterable[Node]) -> Any:
        """What the dispatcher matches an argument against."""
        return self._fold(iter(leaves), lambda s, nodes: (s.kind, s.container, nodes, s.keys))

    def template(self, leaves: Iterable[Node]) -> Any:
        """What the dispatcher builds a result from."""

        def combine(s: Structure, nodes: Node) -> Node:
            return Kind.CALL, s.container if s.container in (tuple, list) else s._assemble, nodes

        return self._fold(iter(leaves), combine)


def _flatten(tree: Any, path: str, static: bool, leaves: list[Leaf]) -> Structure:
    container = type(tree)
    keys: tuple[Any, ...] = ()
    if isinstance(tree, tuple | list):
        kind = Kind.SEQUENCE
        names = getattr(tree, "_fields", None)
        steps = [f".{name}" for name in names] if names else [f"[{i}]" for i in range(len(tree))]
        items = [(step, item, False) for step, item in zip(steps, tree, strict=True)]
    elif dataclasses.is_dataclass(container) and not isinstance(tree, dict):
        fields = dataclasses.fields(tree)
        declared = {field.name: field.metadata.get("static", False) for field in fields}
        kind, keys = Kind.OBJECT, tuple(declared | getattr(tree, "__dict__", {}))
        items = [(f".{key}", getattr(tree, key), declared.get(key, False)) for key in keys]
    elif isinstance(tree, dict):
        kind, keys = Kind.DICT, tuple(tree)
        if isinstance(tree, collections.defaultdict):
            raise TypeError(f"{path}: a defaultdict cannot be traced; pass a dict")
        items = [(f"[{key!r}]", item, False) for key, item in tree.items()]
    else:
        leaves.append(Leaf(path, tree, static))
        return Structure(Kind.LEAF)
    children = [_flatten(item, path + step, static or fixed, leaves) for step, item, fixed in items]
    return Structure(kind, container, keys, tuple(children))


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
