"""What the graphs that a test compiles hand to the matmul and attention kernels."""

import re

from pliant._binding.graph import Graph

_NODE = re.compile(r"^(%\d+) = (\w+)\(([^;)]*).*? : (\w+)", re.M)
_OPERANDS = {"matmul": 2, "attention": 3, "attention_backward": 3}


def record_graphs(monkeypatch):
    """A list that gains the text of each graph that is built from now on."""
    texts, build = [], Graph.build

    def record_and_build(graph, *args, **kwargs):
        texts.append(graph.text())
        return build(graph, *args, **kwargs)

    monkeypatch.setattr(Graph, "build", record_and_build)
    return texts


def kernel_operands(text):
    """For each matmul and attention op, its name and the dtypes of the operands that it
    multiplies."""
    nodes = _NODE.findall(text)
    dtypes = {name: dtype for name, _, _, dtype in nodes}
    return [
        (op, *(dtypes[name] for name in operands.split(", ")[: _OPERANDS[op]]))
        for _, op, operands, _ in nodes
        if op in _OPERANDS
    ]


def states(text):
    """The dtype of each state, by name."""
    return {name: dtype for dtype, name in re.findall(r'= state\(\) : (\w+)\S* "(.*)"', text)}
