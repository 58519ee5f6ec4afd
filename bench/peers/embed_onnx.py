"""ONNX Runtime as an encoder. The graph has the fused operators that its own optimiser makes of a
BERT, and int8 is its dynamic quantisation, with a scale for each output."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from .contest import Entry
from .embed import Forward, Task, bert_config, bert_weights, peer_entry
from .onnx_graph import FUSED, Graph, session


class Builder(Graph):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.config, self.weights = bert_config(folder), bert_weights(folder)
        self.norm_options = {"epsilon": self.config["layer_norm_eps"], "domain": FUSED}

    def matrix(self, *modules: str) -> str:
        joined = np.concatenate([self.weights[f"{module}.weight"] for module in modules])
        return self.constant(np.ascontiguousarray(joined.T))

    def bias(self, *modules: str) -> str:
        return self.constant(np.concatenate([self.weights[f"{module}.bias"] for module in modules]))

    def norm(self, module: str) -> list[str]:
        return [self.constant(self.weights[f"{module}.LayerNorm.{x}"]) for x in ("weight", "bias")]

    def add_and_norm(self, x: str, inner: str, module: str) -> str:
        change = self.node("MatMul", inner, self.matrix(f"{module}.dense"))
        inputs = change, x, *self.norm(module), self.bias(f"{module}.dense")
        return self.node("SkipLayerNormalization", *inputs, **self.norm_options)

    def layer(self, x: str, prefix: str) -> str:
        qkv = [f"{prefix}.attention.self.{name}" for name in ("query", "key", "value")]
        inputs, heads = (x, self.matrix(*qkv), self.bias(*qkv)), self.config["num_attention_heads"]
        attended = self.node("Attention", *inputs, "lengths", num_heads=heads, domain=FUSED)
        x = self.add_and_norm(x, attended, f"{prefix}.attention.output")
        up = f"{prefix}.intermediate.dense"
        inner = self.node("MatMul", x, self.matrix(up))
        inner = self.node("BiasGelu", inner, self.bias(up), domain=FUSED)
        return self.add_and_norm(x, inner, f"{prefix}.output")

    def model(self) -> Any:
        names = (
            f"embeddings.{kind}_embeddings.weight" for kind in ("word", "position", "token_type")
        )
        tables = [self.constant(self.weights[name]) for name in names]
        inputs = "ids", "types", *tables, *self.norm("embeddings"), "mask"
        x = self.node("EmbedLayerNormalization", *inputs, more=("lengths",), **self.norm_options)
        for i in range(self.config["num_hidden_layers"]):
            x = self.layer(x, f"encoder.layer.{i}")
        value, types = onnx.helper.make_tensor_value_info, onnx.TensorProto
        given = [value(name, types.INT32, ["rows", "n"]) for name in ("ids", "types", "mask")]
        return self.finish(
            given, [value(x, types.FLOAT, ["rows", "n", self.config["hidden_size"]])]
        )


def write(path: Path, _task: Task, folder: Path, weights: str) -> None:
    from onnxruntime.quantization import quantize_dynamic

    path.mkdir()
    if weights == "f32":
        onnx.save(Builder(folder).model(), path / "model.onnx")
        return
    logging.disable(logging.WARNING)  # it advises the fusions that this graph already has
    quantize_dynamic(
        Builder(folder).model(),
        path / "model.onnx",
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def enter(task: Task, folder: Path, threads: int, path: Path) -> Entry:
    def encoder(_streams: int, threads: int) -> Forward:
        model = session(path / "model.onnx", threads)

        def forward(ids: Any, mask: Any) -> Any:
            given = {"ids": ids, "types": np.zeros_like(ids), "mask": mask}
            return model.run(None, {name: x.astype(np.int32) for name, x in given.items()})[0]

        return forward

    return peer_entry(encoder, task, folder, threads, f"ONNX Runtime {onnxruntime.__version__}")
