"""Moves each write to an input from the end of the graph to where its value is computed.

An operator that runs in PyTorch splits the graph. If it fell between a cache's update and the
write, the whole cache would pass from one program to the next.
"""

from torch.fx import Graph, Node

from ._nodes import base_of, example, is_assignment, readers


def _layout(node: Node) -> str:
    tensor = example(node)
    return str((tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()))


def hoist_assignments(graph: Graph) -> None:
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
