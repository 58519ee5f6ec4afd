"""Reading and writing items and attributes without running a subclass's code."""

from __future__ import annotations

import collections
import functools
import operator
from typing import Any

from .._tracing.reads import MISSING, Op


def get(holder: Any, op: Op, key: Any) -> Any:
    if op == Op.ITEM and isinstance(holder, dict):
        return dict.get(holder, key, MISSING)
    if op == Op.ITEM:
        return items_of(holder)[key] if type(holder) not in (list, tuple) else holder[key]
    try:
        return getattr(holder, key)
    except (AttributeError, ValueError):  # the latter for a closure's empty cell
        return MISSING


def items_of(container: Any) -> Any:
    """A copy, made without a subclass's code."""
    if isinstance(container, dict):
        return dict(dict.items(container))
    return list((list if isinstance(container, list) else tuple).__iter__(container))


def put(holder: Any, op: Op, key: Any, value: Any) -> None:
    """Sets or deletes, without rerunning the hooks that the function's own write has run."""
    if op == Op.ITEM:
        kinds = collections.OrderedDict, dict, list
        base: Any = next(kind for kind in kinds if isinstance(holder, kind))
        write, delete = base.__setitem__, base.__delitem__
    elif isinstance(holder, functools.partial) and key == "args":
        holder.__setstate__((holder.func, value, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        return
    else:
        base = type if isinstance(holder, type) else object
        write, delete = base.__setattr__, base.__delattr__
    if value is not MISSING:
        write(holder, key, value)
    elif get(holder, op, key) is not MISSING:
        delete(holder, key)


def refill(container: Any, items: Any) -> None:
    """Gives a list or a dict these items, or a dataclass these attributes."""
    if isinstance(container, list):
        list.__setitem__(container, slice(None), items)
    elif isinstance(container, dict):
        for key in [] if list(container) == list(items) else list(container):
            put(container, Op.ITEM, key, MISSING)
        for key, item in items.items():
            put(container, Op.ITEM, key, item)
    else:
        for key in [*getattr(container, "__dict__", ()), *items]:
            put(container, Op.ATTRIBUTE, key, items.get(key, MISSING))


def are_same(before: Any, now: Any) -> bool:
    """Whether two lists, or two dicts, have the very same items."""
    if isinstance(before, dict):
        return list(before) == list(now) and are_same(list(before.values()), list(now.values()))
    return len(before) == len(now) and all(map(operator.is_, before, now))
