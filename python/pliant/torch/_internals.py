"""All that Pliant uses of PyTorch's private names and state. Any release may change them, so this
is the file to check before `_version.py` takes a new one."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from traceback import FrameSummary
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo import convert_frame, trace_rules, variables
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import innermost_backend, innermost_fn
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

__all__ = [
    "PythonPrinter",
    "TorchDispatchMode",
    "aot_autograd",
    "get_decompositions",
    "innermost_fn",
    "is_traceable_wrapper_subclass",
    "size_functions",
]

# ---- Tensors and operators ----

HigherOrderOperator, OperatorBase = torch._ops.HigherOrderOperator, torch._ops.OperatorBase
has_storage, storage_address = torch._C._has_storage, torch._C._storage_address

# Unlike `assert`, these two need no value while tracing. The first is for sizes.
check, assert_async = torch._check, torch._assert_async

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def is_mutating(op: Any) -> bool:
    return hasattr(op, "_schema") and bool(op._schema.is_mutable)


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by the names in its schema, with the defaults of those left out."""
    formals = op._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals}
    return defaults | dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs


def has_custom_gradient(tensor: torch.Tensor) -> bool:
    """Whether it is the result of an autograd.Function."""
    return isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)


@contextlib.contextmanager
def gradient_hooks_suspended(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Those of `Tensor.register_hook`."""
    with contextlib.ExitStack() as stack:
        for hooks in filter(None, (x._backward_hooks for x in tensors)):
            stack.enter_context(mock.patch.dict(hooks, clear=True))
        yield


def has_tangents() -> bool:
    """Whether forward-mode differentiation is under way."""
    return bool(torch.autograd.forward_ad._current_level >= 0)


def is_transformed() -> bool:
    """Whether that is, or a transform of torch.func."""
    return bool(torch._C._are_functorch_transforms_active()) or has_tangents()


def call_composite(op: Any, *arguments: Any, **named: Any) -> Any:
    """PyTorch's own definition of an operator that it builds from others."""
    return op._op_dk(_COMPOSITE, *arguments, **named)


@contextlib.contextmanager
def composite_replaced(op: Any, definition: Callable[..., Any]) -> Iterator[None]:
    """For an operator that PyTorch would spell out before any backend sees it. Where `definition`
    returns NotImplemented, it still does."""

    def replacement(*arguments: Any, **named: Any) -> Any:
        result = definition(*arguments, **named)
        return call_composite(op, *arguments, **named) if result is NotImplemented else result

    keys = _COMPOSITE, torch._C.DispatchKey.Autograd
    op._dispatch_cache.clear()
    try:
        with mock.patch.dict(op.py_kernels, dict.fromkeys(keys, replacement)):
            yield
    finally:
        op._dispatch_cache.clear()


# ---- Modules ----

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def hooks_of(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [hook for kind in _HOOKS for hook in getattr(module, kind).values()]


def has_global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, f"_global{kind}") for kind in _HOOKS)


def tensor_slots(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own parameters, buffers and other attributes."""
    return {**vars(module), **module._parameters, **module._buffers}


# ---- AOTAutograd ----


def floats_stay_symbolic() -> contextlib.AbstractContextManager[Any]:
    """Turns off a pass that makes a constant of every float it cannot turn into a tensor, and then
    has Dynamo start over."""
    return mock.patch.object(graph_compile, "tensorify_python_scalars")


def input_place(node: fx.Node) -> int | None:
    """Which input of Dynamo's graph a node of AOTAutograd's stands for."""
    origin = node.meta.get("desc") if node.op == "placeholder" else None
    return origin.idx if isinstance(origin, PlainAOTInput) else None


@dataclasses.dataclass(frozen=True)
class ForwardSignature:
    """The forward graph's results are tokens, then new values of inputs, and then the user's."""

    tokens: int  # its inputs start with as many
    updated_inputs: Sequence[int]
    aliases_input: Sequence[bool]  # for each of the user's results


def forward_signature() -> ForwardSignature:
    found, aliases = (
        TracingContext.get().fw_metadata,
        (OutputType.alias_of_input, OutputType.is_input),
    )
    return ForwardSignature(
        len(found.tokens),
        found.mutated_inp_runtime_indices,
        [result.output_type in aliases for result in found.output_info],
    )


# ---- Symbolic sizes ----


def sizes_apart() -> Any:
    """A context in which sizes that are equal by chance get a symbol each."""
    return shape_config.patch(use_duck_shape=False)


def is_size_oblivious() -> bool:
    return bool(shape_config.backed_size_oblivious)


@contextlib.contextmanager
def size_oblivious() -> Iterator[None]:
    """Sizes from 1 up share a symbol. PyTorch would let it be 0 too, but declares it positive to
    SymPy, which then folds `n > 0` and `max(n - 1, 0)` with no guard."""
    create = ShapeEnv.create_symbol
    signature = inspect.signature(create)

    def create_symbol(*arguments: Any, **named: Any) -> Any:
        call = signature.bind(*arguments, **named)
        shapes, value, given = *call.args[:2], call.arguments
        if not (given.get("positive", True) and given.get("do_not_specialize_zero_one")):
            return create(*arguments, **named)
        given["do_not_specialize_zero_one"] = value != 0
        symbol = create(*call.args, **call.kwargs)
        if symbol.is_Symbol and symbol.is_positive and isinstance(value, int):
            shapes.var_to_range[symbol] &= ValueRanges(1, int_oo)
        return symbol

    with (
        shape_config.patch(backed_size_oblivious=True),
        mock.patch.object(ShapeEnv, "create_symbol", create_symbol),
    ):
        yield


@contextlib.contextmanager
def convolutions_unguarded() -> Iterator[None]:
    """To find a result's layout, PyTorch asks which of its own kernels would run. That compares
    sizes with thresholds, and each would cost a graph."""
    select = torch._C._select_conv_backend

    def select_quietly(x: Any, *arguments: Any, **named: Any) -> Any:
        shapes = getattr(getattr(x, "fake_mode", None), "shape_env", None)
        with shapes.suppress_guards() if shapes else contextlib.nullcontext():
            return select(x, *arguments, **named)

    with mock.patch.object(torch._C, "_select_conv_backend", select_quietly):
        yield


# ---- Dynamo ----

Trace = Callable[[], Any]
FrameTracer = Callable[[Trace, Any], Any]

_frame_tracers: dict[int, FrameTracer] = {}
_trace_frame = convert_frame.CatchErrorsWrapper.__call__


def _trace_frame_for_backend(self: Any, frame: Any, *caches: Any) -> Any:
    backend = innermost_backend(self)
    tracer = _frame_tracers.get(id(getattr(backend, "compiler_fn", backend)))
    if tracer is None or trace_rules.check(frame.f_code):
        return _trace_frame(self, frame, *caches)

    def trace() -> Any:
        # Dynamo keeps this setting from its last trace, and would raise at its limit on graphs.
        if converter := getattr(self._torchdynamo_orig_backend, "_inner_convert", None):
            converter._box.error_on_graph_break = None
        return _trace_frame(self, frame, *caches)

    with convert_frame.compile_lock:
        return tracer(trace, frame.f_code)


def trace_frames_with(backend: Callable[..., Any], tracer: FrameTracer) -> None:
    """Has `tracer(trace, code)` stand for Dynamo's tracing of each frame, for this backend alone.
    Dynamo itself gives a backend no say until it has a graph."""
    _frame_tracers[id(backend)] = tracer
    convert_frame.CatchErrorsWrapper.__call__ = _trace_frame_for_backend


def traced_frame() -> Any:
    """It has `f_code`, `f_locals` and `f_globals`."""
    return InstructionTranslator.current_tx()


def source_of(placeholder: fx.Node) -> str | None:
    """The expression that reaches an input of Dynamo's graph from that frame."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source.name if source else None


def recurrent_modules_allowed() -> Any:
    return torch._dynamo.config.patch(allow_rnn=True)


def profiler_marks_dropped() -> Any:
    """Dynamo would mark its own bytecode for the profiler, at the cost of two calls each time."""
    return torch._dynamo.config.patch(record_runtime_overhead=False)


as_tensor = torch._as_tensor_fullprec
Compiled = Callable[..., Any]


@contextlib.contextmanager
def numbers_unwrapped(
    code: CodeType, adapt: Callable[[Compiled, list[int]], Compiled]
) -> Iterator[None]:
    """Dynamo gives a graph each symbolic float in a new tensor. For the graph of `code` it passes
    the numbers themselves to `adapt(compiled, their places)`, which must apply `as_tensor`."""
    compile_graph = OutputGraph.call_user_compiler

    def is_only_read(node: fx.Node) -> bool:
        return all(user.op == "call_method" and user.target == "item" for user in node.users)

    def compile_and_adapt(self: Any, *arguments: Any) -> Any:
        compiled = compile_graph(self, *arguments)
        if self.root_tx.f_code is not code or self.shape_env.specializations:
            return compiled  # a specialization is compiled later, and gets the same arguments
        places = []
        for place, (node, given) in enumerate(zip(self.placeholders, self.graphargs, strict=True)):
            if given.pass_arg_as_tensor and is_only_read(node):
                given.pass_arg_as_tensor = False
                places.append(place)
        return adapt(compiled, places) if places else compiled

    with mock.patch.object(OutputGraph, "call_user_compiler", compile_and_adapt):
        yield


@contextlib.contextmanager
def in_one_graph() -> Iterator[None]:
    """As with `fullgraph`: numbers and sizes may depend on data, and a graph break raises."""
    captures = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    with torch._dynamo.config.patch(captures), torch._dynamo.error_on_graph_break(True):
        yield


# It reads a mask's values, only to give attention a hint.
detect_causal_mask = torch.nn.modules.transformer._detect_is_causal_mask


@contextlib.contextmanager
def functions_replaced(stand_ins: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Dynamo traces each stand-in in place of its Python function, except for calls from the
    stand-in's own module."""
    inline = InstructionTranslatorBase.inline_user_function_return

    def inline_stand_in(self: Any, function: Any, *arguments: Any, **named: Any) -> Any:
        is_plain = isinstance(function, variables.UserFunctionVariable)
        stand_in = stand_ins.get(function.get_function()) if is_plain else None
        if stand_in and self.f_globals is not vars(sys.modules[stand_in.__module__]):
            function = variables.UserFunctionVariable(stand_in)
        return inline(self, function, *arguments, **named)

    inlined = dict.fromkeys(stand_ins, variables.UserFunctionVariable)
    with (
        mock.patch.dict(trace_rules.get_torch_obj_rule_map(), inlined),
        mock.patch.object(
            InstructionTranslatorBase, "inline_user_function_return", inline_stand_in
        ),
    ):
        yield


# After these graph breaks, Python only reads a value or prints. Dynamo traces all that follows.
HARMLESS_BREAKS = (
    "generic_jump",
    "Data-dependent branching",
    "Unsupported Tensor.item()",
    "Call to `torch._dynamo.graph_break()`",
    "logging.Logger method",
    "Failed to trace builtin operator\n  Explanation: Dynamo does not know how to trace builtin "
    "operator `print`",
)


@dataclasses.dataclass(frozen=True)
class Untraced:
    """Code that Dynamo leaves to Python. With no stack, it is the whole frame."""

    reason: str
    stack: Sequence[FrameSummary] = ()


def trace_and_list_gaps(trace: Trace) -> tuple[Any, list[Untraced]]:
    breaks, failures = len(dynamo_utils.graph_break_reasons), dynamo_utils.counters
    before = failures["unimplemented"] + failures["graph_break"]
    result = trace()
    if result.guarded_code is None:
        new = failures["unimplemented"] + failures["graph_break"] - before
        return result, [Untraced(reason) for reason in list(new)[-1:]]
    last = dynamo_utils.graph_break_reasons[breaks:][-1:]  # a frame ends at its first break
    return result, [Untraced(found.reason, found.user_stack) for found in last]
