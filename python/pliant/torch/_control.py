"""torch.cond and torch.while_loop. Each body is compiled as a graph of its own, and Python chooses
what runs. So bodies may give sizes that depend on the data, and a loop needs no bound."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ._internals import HigherOrderOperator

Body = Callable[..., Any]


def _cond(bodies: Sequence[Body], predicate: Any, operands: Sequence[Any]) -> Any:
    return bodies[0 if predicate else 1](*operands)


def _iterations(bodies: Sequence[Body], carried: Sequence[Any], others: Sequence[Any]) -> Any:
    """The values after each iteration, or a copy of the first ones if none runs."""
    condition, body = bodies
    if not condition(*carried, *others):
        yield tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in carried)
        return
    while True:
        yield (carried := body(*carried, *others))
        if not condition(*carried, *others):
            return


def _while_loop(*arguments: Any) -> Any:
    return functools.reduce(lambda _, later: later, _iterations(*arguments))


def _while_loop_stack_output(*arguments: Any) -> Any:
    """The form that a loop takes if it has gradients."""
    return tuple(map(torch.stack, zip(*_iterations(*arguments), strict=True)))


RUNNERS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "while_loop_stack_output": _while_loop_stack_output,
}


def _bound(runner: Callable[..., Any], bodies: Sequence[Body]) -> Callable[..., Any]:
    def run_bodies(*arguments: Any) -> Any:
        return runner(bodies, *arguments)

    return run_bodies


def compile_bodies(
    module: fx.GraphModule, graph: fx.Graph, compile_body: Callable[[fx.GraphModule], Body]
) -> None:
    for node in graph.nodes:
        if not (isinstance(node.target, HigherOrderOperator) and node.target.name() in RUNNERS):
            continue
        bodies = [x for x in node.args if isinstance(x, fx.Node) and _is_body(module, x)]
        compiled = [compile_body(getattr(module, body.target)) for body in bodies]
        node.target = _bound(RUNNERS[node.target.name()], compiled)
        node.args, node.kwargs = tuple(x for x in node.args if not any(x is y for y in bodies)), {}


def _is_body(module: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(getattr(module, node.target), fx.GraphModule)
