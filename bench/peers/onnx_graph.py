"""What the ONNX Runtime entrants share: a graph under construction, and a session."""

from pathlib import Path
from typing import Any

import onnx
import onnxruntime

FUSED = "com.microsoft"


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def constant(self, array: Any) -> str:
        self.constants.append(onnx.numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return str(self.constants[-1].name)

    def node(self, kind: str, *inputs: str, more: tuple[str, ...] = (), **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(kind, inputs, [name, *more], name, **attributes))
        return name

    def finish(self, inputs: list[Any], outputs: list[Any]) -> Any:
        graph = onnx.helper.make_graph(self.nodes, "model", inputs, outputs)
        versions = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(FUSED, 1)]
        model = onnx.helper.make_model(graph, opset_imports=versions, ir_version=10)
        model.graph.initializer.extend(self.constants)
        return model


def session(path: Path, threads: int) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
