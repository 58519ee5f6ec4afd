"""Cutting a graph that has its own gradients into a forward and a backward graph."""

import re
from collections.abc import Collection

from ..._binding.c import encode, lib, own
from ..._binding.graph import Graph, Role

SAVED = "saved"  # begins the names of the backward graph's new arguments

_DEFINITION = re.compile(r'(%\d+) = (\w+)\(([^)]*)\)?.*?(?: : ([^"]*?))?(?: "(.*)")?$')
_VALUE = re.compile(r"%\d+")
_COSTLY = ("matmul", "result")  # a result is one of a kernel's, such as attention's


class _Text:
    """A graph's statements, as docs/reference/formats.md describes them."""

    def __init__(self, graph: Graph) -> None:
        self.lines = [line for line in graph.text().splitlines() if line != "end"]
        found = (_DEFINITION.match(line) for line in self.lines)
        self.definitions = {match[1]: match for match in found if match}
        self.outputs = [line.split()[1] for line in self.lines if line.startswith("output ")]

    def operands(self, value: str) -> list[str]:
        return _VALUE.findall(self.definitions[value][3])

    def needed_for(self, results: Collection[str], given: Collection[str]) -> set[str]:
        needed = set(results)
        for value in reversed(self.definitions):
            if value in needed and value not in given:
                needed.update(self.operands(value))
        return needed

    def graph_of(self, values: set[str], given: list[str], results: list[str]) -> Graph:
        """These values, of which those given are arguments."""
        places = {value: place for place, value in enumerate(given)}
        lines = []
        for line in self.lines:
            value = _VALUE.search(line.partition('"')[0])
            if line.startswith("output ") or (value and value[0] not in values):
                continue
            if value and value[0] in places and line.startswith("%"):
                kind, name = self.definitions[value[0]][4], f"{SAVED}{places[value[0]]}"
                line = f'{value[0]} = input() : {kind} "{name}"'
            lines.append(line)
        lines += [f'output {value} "result{place}"' for place, value in enumerate(results)]
        text = encode("\n".join([*lines, "end\n"]))
        graph = Graph(own(lib.pli_graph_parse(text, len(text)), lib.pli_graph_free))
        inputs = (_DEFINITION.match(line) for line in lines if " = input() " in line)
        graph.parameters = {match[5]: Role.ARRAY for match in inputs if match}
        graph._is_number = bytearray(len(results))
        return graph


def split(graph: Graph, seeds: Collection[str], early_results: int) -> tuple[Graph, Graph]:
    """The first graph gives the first results, which do not depend on the arguments `seeds`, and
    then the products that the other results need. The second takes those, and gives the others. It
    repeats the elementwise work between products, which costs less than storing it."""
    text = _Text(graph)
    inputs = {x: match[5] for x, match in text.definitions.items() if match[2] == "input"}
    late = {value for value, name in inputs.items() if name in seeds}
    for value in text.definitions:
        if not late.isdisjoint(text.operands(value)):
            late.add(value)
    costly = {x for x, match in text.definitions.items() if match[2] in _COSTLY} - late
    firsts, lasts = text.outputs[:early_results], text.outputs[early_results:]
    backward = text.needed_for(lasts, costly) | inputs.keys()
    saved = [x for x in text.definitions if x in costly and x in backward]
    forward = text.definitions.keys() - late
    return text.graph_of(forward, [], firsts + saved), text.graph_of(backward, saved, lasts)
