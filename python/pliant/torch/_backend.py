"""The backend of torch.compile: AOTAutograd turns Dynamo's graph into pure ATen graphs, forward and
backward, and each of those is compiled."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import fx

from .._calls.stats import count
from ._assignments import return_views_of_inputs
from ._attention import attention_kept_whole
from ._constants import find_constants
from ._decompositions import decompositions
from ._frames import operators_replaced, trace_frame
from ._internals import (
    aot_autograd,
    floats_stay_symbolic,
    forward_signature,
    innermost_fn,
    trace_frames_with,
)
from ._nodes import aten, example, leaves
from ._partition import Options, compile_graph
from ._size_one import guard_sizes_of_one
from ._unguarded import checked


def read_options(given: Mapping[str, Any] | None) -> Options:
    names = [field.name for field in dataclasses.fields(Options)]
    for name in given or {}:
        if name not in names:
            raise ValueError(f"pliant has no option {name!r}; it has {', '.join(names)}")
    return Options(**given or {})


@contextlib.contextmanager
def tracing_settings(module: fx.GraphModule, options: Options) -> Iterator[None]:
    with (
        floats_stay_symbolic(),
        attention_kept_whole(module, options.fallback_random),
        operators_replaced(),
    ):
        yield


def _guard_convolution_settings(graph: fx.Graph) -> None:
    """Strides, dilations and groups are constants of a program. Reading an int makes a guard."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        for setting in leaves([node.args[3], node.args[5], node.args[8]]):
            int(example(setting) if isinstance(setting, fx.Node) else setting)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="pliant")` calls. Every `mode` means the same."""
    chosen = read_options(options)
    constants = find_constants(
        module,
        example_inputs,
        chosen.selection,
        chosen.precision,
        is_default=chosen.constant is None,
    )

    def compile_aten(graph: fx.GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(compile_graph(graph, chosen, constants).function)

    def compile_forward(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        guard_sizes_of_one(graph)
        _guard_convolution_settings(graph.graph)
        return_views_of_inputs(graph.graph, forward_signature())
        return compile_aten(graph, inputs)

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        constants.keep_unsaved(joint)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    guard_sizes_of_one(module)
    compiler = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=compile_aten,
        decompositions=decompositions(),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with tracing_settings(module, chosen):
        compiled: Callable[..., Any] = compiler(module, example_inputs)
    count("traces")
    # AOTAutograd turns Dynamo off around its function, which Dynamo itself does around this one.
    return checked(innermost_fn(compiled), module, example_inputs)


trace_frames_with(backend, trace_frame)
