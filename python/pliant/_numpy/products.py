"""Matrix products, and what reduces to them."""

from __future__ import annotations

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from .._errors import UnsupportedError
from .._tracing.array import Array
from .._tracing.operands import apply, asarray, broadcastable
from .._tracing.trace import current, user_line

Term = tuple[Array, list[str]]  # an operand of einsum, with a label for each axis


def matmul(a: Any, b: Any) -> Array:
    """f16 and bf16 operands are read as they are stored, and summed in f32."""
    return apply("matmul", *broadcastable(current(), [asarray(a).value, asarray(b).value], 2))


def matmul_bf16(a: Any, b: Any) -> Array:
    """Mixed precision: rounds both operands to bf16, and gives their product in f32. Its gradients
    are such products too. They run on the CPU's matrix unit, if it has one."""
    return apply("matmul_bf16", *broadcastable(current(), [asarray(a).value, asarray(b).value], 2))


def dot(a: Any, b: Any) -> Array:
    left, right = asarray(a), asarray(b)
    if not left.ndim or not right.ndim:
        return left * right
    if right.ndim <= 2:
        return matmul(left, right)
    return tensordot(left, right, ([-1], [-2]))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    """Sums over the last `axes` of a and the first of b, or over a pair of lists of axes."""
    left, right = asarray(a), asarray(b)
    mine, theirs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    pairs = normalize_axis_tuple(theirs, right.ndim), normalize_axis_tuple(mine, left.ndim)
    shared = dict(zip(*pairs, strict=True))
    first = [f"a{axis}" for axis in range(left.ndim)]
    second = [first[shared[axis]] if axis in shared else f"b{axis}" for axis in range(right.ndim)]
    return _contract((left, first), (right, second), set(first) ^ set(second))[0]


def outer(a: Any, b: Any) -> Array:
    return asarray(a).ravel()[:, None] * asarray(b).ravel()


def _labels(text: str, hidden: int) -> list[str]:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    before, dots, after = text.partition("...")
    return [*before, *(str(i) for i in range(hidden if dots else 0, 0, -1)), *after]


def _arranged(term: Term, labels: list[str]) -> Array:
    """The term with its axes in the order of `labels`, and summed over its other labels."""
    x, own = term
    unwanted = tuple(axis for axis, label in enumerate(own) if label not in labels)
    kept = [label for label in own if label in labels]
    total = x.sum(unwanted, x.dtype) if unwanted else x
    return total.transpose([kept.index(label) for label in labels])


def _contract(left: Term, right: Term, needed: set[str]) -> Term:
    shared = [label for label in left[1] if label in right[1]]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = (
        [x for x in own if x in needed and x not in shared] for _, own in (left, right)
    )
    a, b = _arranged(left, batch + rows + inner), _arranged(right, batch + inner + columns)
    start = len(batch)
    row_sizes, column_sizes = a.shape[start:][: len(rows)], b.shape[start + len(inner) :]
    a = a.reshape(*a.shape[:start], math.prod(row_sizes), math.prod(a.shape[start + len(rows) :]))
    b = b.reshape(
        *b.shape[:start], math.prod(b.shape[start:][: len(inner)]), math.prod(column_sizes)
    )
    product = matmul(a, b) if inner else a * b
    return product.reshape(
        (*product.shape[:start], *row_sizes, *column_sizes)
    ), batch + rows + columns


def einsum(subscripts: str, *operands: Any) -> Array:
    """Contracts from left to right, with a matmul for each pair."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands):
        raise ValueError(f"{user_line()}: {subscripts!r} does not name {len(operands)} operands")
    terms: list[Term] = []
    for text, x in zip(texts, map(asarray, operands), strict=True):
        labels = _labels(text, x.ndim - len(text.replace("...", "")))
        if len(labels) != x.ndim:
            raise ValueError(f"{user_line()}: {text!r} does not fit {x!r}")
        if len(set(labels)) != len(labels):
            raise UnsupportedError(f"{user_line()}: {text!r} repeats a label; index the diagonal")
        terms.append((x, labels))
    used = [label for _, labels in terms for label in labels]
    if not arrow:
        output = "..." + "".join(sorted(x for x in used if x.isalpha() and used.count(x) == 1))
    wanted = _labels(output, len({label for label in used if label.isdigit()}))
    if not set(wanted) <= set(used):
        raise ValueError(f"{user_line()}: the result of {subscripts!r} has a label of no operand")
    while len(terms) > 1:
        needed = {*wanted, *(label for _, labels in terms[2:] for label in labels)}
        terms[:2] = [_contract(terms[0], terms[1], needed)]
    return _arranged(terms[0], wanted).copy()
