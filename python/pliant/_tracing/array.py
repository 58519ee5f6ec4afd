"""Array and Scalar: what a traced function holds in place of arrays and numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._binding.graph import Value, type_text
from .._binding.interop import NUMPY_DTYPES
from .._errors import TracingError
from .by_name import function_named, numpy_function
from .trace import Example, Trace, user_line

Number = bool | int | float
REALS = ("f16", "bf16", "f32", "f64")


def _method(name: str) -> Callable[..., Array]:
    def call(self: Array, *args: Any, **kwargs: Any) -> Array:
        result: Array = function_named(name)(self, *args, **kwargs)
        return result

    return call


def _operator(name: str, reflected: bool = False) -> Callable[[Array, Any], Array]:
    def call(self: Array, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return function_named(name)(*((other, self) if reflected else (self, other)))

    return call


def _stored(result: Any, target: Array) -> Array:
    """Stores as x += y and `out` do: they narrow a result, but do not change its kind."""
    kinds = [
        2 if dtype in REALS else int(dtype != "bool")
        for dtype in (function_named("asarray")(x)._value.dtype for x in (result, target))
    ]
    if kinds[0] > kinds[1]:
        raise TypeError(f"{user_line()}: {target!r} cannot be updated in place with {result!r}")
    target[...] = result
    return target


def _operators(name: str) -> tuple[Callable[[Array, Any], Array], ...]:
    """The methods for x + y, y + x and x += y."""

    def update(self: Array, other: Any) -> Array:
        result: Array = function_named(name)(self, other)
        if isinstance(self, Scalar) or (self.ndim == 0 and not self.root.name):
            return result  # NumPy has a scalar here, which is immutable
        return _stored(result, self)

    return _operator(name), _operator(name, reflected=True), update


class View(NamedTuple):
    """How an array aliases elements of another, so that a write to either is seen in both."""

    parent: Array
    select: Callable[[Value], Value]
    restore: Callable[[Value], Value] | None  # the inverse, if the view has each element once
    locate: Callable[[list[Value]], list[Value]]  # from an index for each axis, to the parent's
    strides: Callable[[list[Any]], list[Any]]  # as they would be in NumPy, from the parent's
    holds: Callable[[], bool] | None = None  # tells a view from a copy, if that is in doubt


class Array:
    """An array in a traced function. It has NumPy's operators, indexing and common methods.

    Its constructor, and the attributes that a NumPy array lacks, are private.
    """

    __array_priority__ = 1000

    def __init__(
        self, trace: Trace, value: Value, view: View | None = None, outermost: bool = False
    ) -> None:
        self.trace, self.alias, self._value = trace, view, value
        self._shown = view.parent.value if view else None
        self._block = [] if outermost else trace.blocks[-1:]  # the only block that may write it
        self.name = ""  # of an argument or a state
        self.port = ""  # of an argument: its name in the graph
        self.frozen = ""  # why it cannot be written

    @property
    def root(self) -> Array:
        return self.alias.parent.root if self.alias else self

    def view(self) -> View | None:
        """Returns `alias`, after settling whether NumPy would have made a view or a copy."""
        if self.alias and self.alias.holds:
            self.alias = self.alias._replace(holds=None) if self.alias.holds() else None
        return self.alias

    @property
    def value(self) -> Value:
        if self.alias and self.alias.parent.value is not self._shown and (view := self.view()):
            self._shown = view.parent.value
            self._value = view.select(self._shown)
        return self._value

    def write(self, value: Value) -> None:
        """Replaces all elements with those of a value of the same type."""
        view = self.view()
        if self.frozen:
            raise TracingError(f"{self!r} cannot be written: {self.frozen}")
        if view is None and self._block != self.trace.blocks[-1:]:
            raise TracingError(f"to write {self!r} in a loop or a branch, pass it in and return it")
        if view is None:
            self._value = value
        elif view.restore:
            view.parent.write(view.restore(value))
        else:
            function_named("_numpy.indexing.scatter_through")(self, None, value)

    # ---- What is known while tracing ----

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int where a size is constant, and elsewhere a symbol that acts like one."""
        sizes = self._value.shape
        return tuple(Scalar(self.trace, s) if isinstance(s, Value) else s for s in sizes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return NUMPY_DTYPES[self._value.dtype]

    @property
    def ndim(self) -> int:
        return self._value.rank

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    def __repr__(self) -> str:
        kind = self.trace.example.spell(type_text(self._value.dtype, self._value.shape))
        return f"{self.name or 'Array'}<{kind}>"

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("an array of rank 0 has no length")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        return iter([self[i] for i in range(len(self))])

    # ---- What is known only when the program runs ----

    def _unknown(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TracingError(
            f"{user_line()}: {self!r} has no value until the program runs. To choose or loop by "
            "it, use pliant.where, pliant.cond or pliant.while_loop; to index an array from "
            "outside with it, write pliant.asarray(table)[ids]"
        )

    __bool__: Callable[..., bool] = _unknown
    __int__: Callable[..., int] = _unknown
    __float__: Callable[..., float] = _unknown
    __array__: Callable[..., Any] = _unknown
    tolist: Callable[..., Any] = _unknown
    item: Callable[..., Any] = _unknown

    # ---- NumPy's functions lead to Pliant's ----

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        (target,) = kwargs.pop("out", [None])
        result = numpy_function(name)(*args, **kwargs)
        if target is None:
            return result
        if not isinstance(target, Array):
            raise TracingError("a NumPy array cannot hold traced values; make it with Pliant")
        return _stored(result, target)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        if name in ("shape", "ndim", "size") and len(args) == 1 and not kwargs:
            return getattr(args[0], name)
        return numpy_function(name)(*args, **kwargs)

    # ---- Operators and methods ----

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("_numpy.elementwise.shift_left")
    __rshift__, __rrshift__, __irshift__ = _operators("_numpy.elementwise.shift_right")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "copy", "abs", "invert"))
    __getitem__, __setitem__ = (
        _method("_numpy.indexing.getitem"),
        _method("_numpy.indexing.setitem"),
    )

    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_method, ("max", "min", "argmax", "argmin"))
    any, all, cumsum, argsort = map(_method, ("any", "all", "cumsum", "argsort"))
    astype, copy, clip, round, dot = map(_method, ("astype", "copy", "clip", "round", "dot"))
    squeeze, swapaxes, ravel = map(_method, ("squeeze", "swapaxes", "ravel"))
    take, repeat, cumprod, nonzero = map(_method, ("take", "repeat", "cumprod", "nonzero"))

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Array:
        return self.copy()

    def __divmod__(self, other: Any) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Array, Array]:
        return other // self, other % self

    def reshape(self, *shape: Any) -> Array:
        return _method("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Array:
        return _method("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Array:
        return self.ravel().copy()

    def fill(self, value: Any) -> None:
        self[...] = value

    @property
    def T(self) -> Array:
        return self.transpose()

    @property
    def mT(self) -> Array:
        return self.swapaxes(-1, -2)


def _dividing(name: str) -> tuple[Callable[[Array, Any], Array], ...]:
    """Division of Python's numbers, which unlike that of arrays raises for a zero."""

    def divide(a: Any, b: Any) -> Any:
        if is_number(a) and is_number(b) and not any(isinstance(x, np.generic) for x in (a, b)):
            function_named("_tracing.numbers.refuse_unless")(
                b != 0, ZeroDivisionError, "division by zero"
            )
        return function_named(name)(a, b)

    return divide, lambda self, other: divide(other, self)


class Scalar(Array):
    """A Python bool, int or float that is symbolic: an argument, a size, or arithmetic on them.

    Where Python needs its value, it gives the example call's, and adds a guard.
    """

    def __init__(
        self,
        trace: Trace,
        value: Value,
        text: str = "",
        compute: Callable[[Example], Any] | None = None,
    ) -> None:
        super().__init__(trace, value)
        self.text, self._compute = text or str(value), compute
        self.kind = {"bool": bool, "i64": int}.get(value.dtype, float)
        self.frozen = "it is a number"

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.kind  # so that isinstance(n, int) goes the way it would without tracing

    def evaluate(self, example: Example) -> Any:
        """Its value in a call; None if the call's arguments do not settle it."""
        if self._value.size_text is not None:
            found = example.size(self._value)
        else:
            found = self._compute(example) if self._compute else None
        return None if found is None else self.kind(found)

    def _example(self) -> Any:
        found = self.evaluate(self.trace.example)
        if found is None:
            self._unknown()
        return found

    def __bool__(self) -> bool:
        condition: Any = self if self.kind is bool else self != 0
        if not isinstance(condition, Scalar):
            return bool(condition)
        trace = self.trace
        outcome: bool = condition._example()
        holds = condition.value if outcome else trace.op("not", condition.value)
        if holds.size_text is None:
            broken = trace.op("where", holds, 0, 1)
            trace.op("check", broken, 0, 1, "guard")
        else:
            trace.op("require", trace.op("ne", condition.value, int(not outcome)), "guard")
        text = condition.text if outcome else f"not ({condition.text})"
        trace.assume(text, lambda example: condition.evaluate(example) is outcome)
        return outcome

    def item(self) -> Any:
        """The example call's value, which becomes a guard."""
        found = self._example()
        if self.kind is not float:
            bool(self == found)
        elif math.isnan(found):
            bool(self != self)
        elif self == found and found == 0:
            bool(function_named("divide")(1, self) > 0)  # its sign
        return found

    def __index__(self) -> int:
        if self.kind is float:
            raise TypeError(f"{self!r} is a float, and cannot be used as an integer")
        return int(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __hash__(self) -> int:
        return hash(self.item())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.item(), dtype)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec)

    def __str__(self) -> str:
        return str(self.item())

    def __repr__(self) -> str:
        return self.trace.example.spell(self.text)

    def __floor__(self) -> Any:
        return self if self.kind is not float else math.floor(self.item())

    def __ceil__(self) -> Any:
        return self if self.kind is not float else math.ceil(self.item())

    def __trunc__(self) -> Any:
        return self if self.kind is not float else math.trunc(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    __truediv__, __rtruediv__ = _dividing("divide")
    __floordiv__, __rfloordiv__ = _dividing("floor_divide")
    __mod__, __rmod__ = _dividing("remainder")
    __itruediv__, __ifloordiv__, __imod__ = __truediv__, __floordiv__, __mod__

    def bit_length(self) -> int:
        return operator.index(self).bit_length()


def is_number(x: object) -> bool:
    """A Scalar counts as a number too."""
    return isinstance(x, Number)


def size_of(size: Any) -> Value | int:
    """An int, or a symbolic one, as the graph takes a size."""
    if isinstance(size, Scalar) and size.kind is int and size.value.size_text is not None:
        return size.value
    if isinstance(size, Array) and not isinstance(size, Scalar):
        raise TracingError(
            f"{user_line()}: {size!r} is data, and sizes come from shapes and int arguments alone; "
            "for a window at such a position, index with start + pliant.arange(length)"
        )
    return operator.index(size)


def sizes_of(shape: Any) -> list[Value | int]:
    is_list = isinstance(shape, Sequence | np.ndarray)
    return [size_of(size) for size in (shape if is_list else [shape])]
