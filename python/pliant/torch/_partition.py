"""Splits an ATen graph into Pliant programs and the operators that stay in PyTorch."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import fx

from .. import ArgumentError
from .._calls.constants import Precision
from .._calls.stats import count
from ._assignments import hoist_assignments
from ._attention import share_repeated_heads
from ._constants import ConstantInputs, Selection
from ._control import compile_bodies
from ._dtypes import dtype_refusal
from ._glue import Glue
from ._internals import is_mutating
from ._layout import fills_storage, is_dense, is_reachable
from ._lowerings import LOWERINGS
from ._lowerings.registry import DTYPES, MAX_RANK, Unsupported
from ._masks import count_selections
from ._nodes import (
    aten,
    base_of,
    example,
    is_arithmetic,
    is_assignment,
    is_item,
    is_operator,
    is_view,
    leaves,
    operator_name,
)
from ._segment import Segment

# These compute nothing, so running them in Python is no fallback.
_BOOKKEEPING = (
    aten._local_scalar_dense.default,
    aten._assert_scalar.default,
    aten._assert_async.msg,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)

_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """An operator runs in PyTorch, between Pliant's programs."""


@dataclasses.dataclass(frozen=True)
class Options:
    backend: str = "native"
    fallback_random: bool = False
    constant: Selection | None = None
    weights: str | None = None
    compute: str = "auto"

    def __post_init__(self) -> None:
        if self.precision.rounds and self.constant is False:
            raise ValueError("weights and compute apply to constants, but constant is False")
        listed = self.constant if isinstance(self.constant, Collection) else ()
        is_simple = isinstance(self.constant, bool | Collection | None) or callable(self.constant)
        if not is_simple or not all(isinstance(name, str) for name in listed):
            raise TypeError("constant is a bool, names, or a function of a name and a tensor")

    @property
    def precision(self) -> Precision:
        return Precision(self.weights, self.compute)

    @property
    def selection(self) -> Selection:
        return self.precision.rounds if self.constant is None else self.constant


@dataclasses.dataclass(frozen=True)
class Compiled:
    function: Callable[..., Any]
    programs: list[Any]


def compile_graph(
    module: fx.GraphModule, options: Options, constants: ConstantInputs | None = None
) -> Compiled:
    graph = fx.Graph()  # AOTAutograd keeps the original, and may compile it again
    graph.output(graph.graph_copy(module.graph, {}))
    programs = []

    def compile_body(body: fx.GraphModule) -> Callable[..., Any]:
        compiled = compile_graph(body, options)
        programs.extend(compiled.programs)
        return compiled.function

    compile_bodies(module, graph, compile_body)
    count_selections(graph)
    share_repeated_heads(graph)
    hoist_assignments(graph)
    whole = _Partition(module, graph, options, constants or ConstantInputs({}, Precision())).run()
    return Compiled(whole.function, whole.programs + programs)


def _unfit(tensor: torch.Tensor) -> str | None:
    if not is_reachable(tensor):
        return f"a tensor is on {tensor.device}"
    if tensor.dtype not in DTYPES:
        return f"Pliant has no {tensor.dtype}"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return "a tensor is not a plain strided one"
    if tensor.dim() > MAX_RANK:
        return f"a tensor has more than {MAX_RANK} axes"
    return None


def _storage_is_known(node: fx.Node) -> bool:
    """Dynamo guards neither the size of an input's storage nor where in it the input starts."""
    return fills_storage(example(node)) and base_of(node).target in LOWERINGS


def report_fallback(name: str, reason: str) -> None:
    count("fallback_ops")
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"pliant: {name} runs in PyTorch: {reason}", FallbackWarning, stacklevel=1)


class _Partition:
    """Operators join the open segment. One that stays in PyTorch runs before that segment if it
    can, and otherwise closes it."""

    def __init__(
        self, module: fx.GraphModule, graph: fx.Graph, options: Options, constants: ConstantInputs
    ) -> None:
        self._nodes = list(graph.nodes)
        self._options, self._constants = options, constants
        self._glue = Glue(module)
        self._reads_storage = any("as_strided" in str(node.target) for node in self._nodes)
        self._lazy_views: set[fx.Node] = set()
        for node in self._nodes:
            if is_view(node) and (
                node.args[0] in self._lazy_views if is_item(node) else not self._refusal(node)
            ):
                self._lazy_views.add(node)
        self._segment = self._new_segment()
        self._left: set[fx.Node] = set()
        self._programs: list[Any] = []

    def run(self) -> Compiled:
        for node in self._nodes:
            if node.op == "output":
                self._close()
                self._glue.copy(node)
            elif node.op != "call_function":
                self._glue.copy(node)
            elif is_arithmetic(node) or is_item(node):
                continue
            elif node in self._lazy_views:
                self._glue.measure(node)
            elif node.target in _BOOKKEEPING or not is_operator(node):
                self._leave_to_pytorch(node)
            elif is_assignment(node) and base_of(node.args[1]) in self._left:
                self._leave_to_pytorch(node)  # a program for the copy alone would gain nothing
            elif reason := self._refusal(node) or self._lower(node):
                report_fallback(operator_name(node), reason)
                self._leave_to_pytorch(node)
        return Compiled(self._glue.finish(), self._programs)

    def _new_segment(self) -> Segment:
        return Segment(self._glue, self._lazy_views, self._constants)

    def _refusal(self, node: fx.Node) -> str | None:
        if node.target not in LOWERINGS and not is_assignment(node):
            return "Pliant lacks it"
        if self._options.fallback_random and torch.Tag.nondeterministic_seeded in node.target.tags:
            return "fallback_random is set"
        if any(isinstance(argument, complex) for argument in node.args):
            return "Pliant has no complex numbers"
        result = example(node)
        for value in leaves([result, *map(example, node.all_input_nodes)]):
            if isinstance(value, torch.Tensor) and (reason := _unfit(value)):
                return reason
        if is_assignment(node) and result.is_cuda and not is_dense(example(node.args[0])):
            return "it writes a tensor with gaps on the GPU"
        makes_tensor = isinstance(result, torch.Tensor) and not (
            is_view(node) or is_mutating(node.target)
        )
        if self._reads_storage and makes_tensor and not fills_storage(result):
            return "as_strided may read the gaps in its result"
        if node.target is aten.as_strided.default and not _storage_is_known(node.args[0]):
            return "it may read beyond its tensor"
        return dtype_refusal(node)

    def _with_items(self, node: fx.Node) -> Iterator[fx.Node]:
        yield node
        for user in filter(is_item, node.users):
            yield from self._with_items(user)

    def _lower(self, node: fx.Node) -> str | None:
        """Adds the node to the segment, or says why not."""
        before = len(self._segment.nodes)
        try:
            for part in self._with_items(node):
                self._segment.add(part)
        except (Unsupported, ArgumentError) as error:
            kept = list(self._segment.nodes)[:before]
            self._segment = self._new_segment()
            for part in kept:
                self._segment.add(part)
            return str(error)
        return None

    def _leave_to_pytorch(self, node: fx.Node) -> None:
        if is_mutating(node.target) or any(map(self._needs_segment, node.all_input_nodes)):
            self._close()
        for part in self._with_items(node):
            self._glue.copy(part)
            self._left.add(part)

    def _needs_segment(self, node: fx.Node) -> bool:
        if node in self._lazy_views or is_arithmetic(node):
            return not self._glue.needs_no_tensor(node) and any(
                map(self._needs_segment, node.all_input_nodes)
            )
        return node in self._segment.nodes

    def _is_needed_later(self, node: fx.Node) -> bool:
        return any(
            self._is_needed_later(user)
            if user in self._lazy_views
            else user not in self._segment.nodes and not self._glue.needs_no_tensor(user)
            for user in node.users
        )

    def _close(self) -> None:
        nodes = self._segment.nodes
        results = [
            node for node in nodes if not is_assignment(node) and self._is_needed_later(node)
        ]
        if results or any(map(is_assignment, nodes)):
            self._programs.append(self._segment.finish(results, self._options.backend))
        self._segment = self._new_segment()
