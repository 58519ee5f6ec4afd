"""Writes to a graph's inputs, which AOTAutograd has made into new values and copies at the end."""

from torch.fx import Graph, Node

from ._internals import ForwardSignature
from ._nodes import base_of, example, is_assignment, is_view, readers


def _view_of_input(graph: Graph, view: Node, inputs: dict[Node, Node]) -> Node:
    if view in inputs or not is_view(view):
        return inputs.get(view, view)
    source = _view_of_input(graph, view.args[0], inputs)
    if source is view.args[0]:
        return view
    return graph.node_copy(view, lambda node: source if node is view.args[0] else node)


def return_views_of_inputs(graph: Graph, described: ForwardSignature) -> None:
    """A result that is a view of an updated input arrives as a view of the new value. AOTAutograd
    applies its strides and offset to the input, which may lie differently in memory. So the view is
    taken of the input itself, which also spares a copy of all of it."""
    output, tokens = graph.output_node(), described.tokens
    results, placeholders = list(output.args[0]), graph.find_nodes(op="placeholder")[tokens:]
    inputs = {node.args[1]: node for node in graph.nodes if is_assignment(node)}
    updated_later = described.updated_inputs
    inputs.update(zip(results[tokens:], (placeholders[i] for i in updated_later), strict=False))
    with graph.inserting_before(output):
        for place, is_alias in enumerate(described.aliases_input, tokens + len(updated_later)):
            if is_alias:
                results[place] = _view_of_input(graph, results[place], inputs)
    output.args = (tuple(results),)


def _layout(node: Node) -> str:
    tensor = example(node)
    return str((tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()))


def hoist_assignments(graph: Graph) -> None:
    """Moves each write to where its value is computed. An operator that runs in PyTorch splits the
    graph, and if it fell between the two, a whole cache would pass from one program to the next."""
    place = {node: (index, 0) for index, node in enumerate(graph.nodes)}
    for assignment in [node for node in graph.nodes if is_assignment(node)]:
        old, new = assignment.args[:2]
        if base_of(new).op != "call_function":
            continue
        needed_first = [new, *(node for node in readers(old) if node is not assignment)]
        last = max(needed_first, key=place.__getitem__)
        if place[last] > place[assignment]:
            continue
        last.append(assignment)
        place[assignment] = (place[last][0], place[last][1] + 1)

        # Later readers can read the input, unless the value must outlive the input's next update.
        if _layout(old) == _layout(new) and all(node.op != "output" for node in readers(new)):
            for user in list(new.users):
                if place[user][0] > place[assignment][0]:
                    user.replace_input_with(new, assignment)
