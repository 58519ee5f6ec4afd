"""The backend of torch.compile: AOTAutograd turns Dynamo's graph into pure ATen graphs, forward and
backward, and each of those is compiled."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import graph_compile
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from .._calls.stats import count
from ._assignments import return_views_of_inputs
from ._attention import attention_kept_whole
from ._constants import find_constants
from ._decompositions import adaptive_average, checked_one_hot, composite_replaced, decompositions
from ._nodes import aten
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
    # That pass makes a constant of every float it cannot turn into a tensor, and then has Dynamo
    # start over. Programs take floats as they are.
    floats_stay_symbolic = mock.patch.object(graph_compile, "tensorify_python_scalars")
    with (
        floats_stay_symbolic,
        attention_kept_whole(module, options.fallback_random),
        composite_replaced(aten.one_hot.default, checked_one_hot),
        composite_replaced(aten.adaptive_avg_pool2d.default, adaptive_average),
        composite_replaced(aten.adaptive_avg_pool3d.default, adaptive_average),
    ):
        yield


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
        return_views_of_inputs(graph.graph, TracingContext.get().fw_metadata)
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
    return checked(compiled, module, example_inputs)
