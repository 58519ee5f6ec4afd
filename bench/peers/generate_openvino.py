"""OpenVINO as a decoder of one row. The graph has the form of optimum-intel's stateful exports,
from which its CPU plugin makes fused attention over a cache of its own."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from ml_dtypes import bfloat16
from openvino import Type
from openvino import opset13 as op
from openvino.op import util as op_util

from .contest import Entry
from .generate import OneRowDecoder, peer_entry
from .models import read_config, read_weights
from .rounding import Rounding, nibbles

FLOATS = {"f32": (Type.f32, np.float32), "bf16": (Type.bf16, bfloat16)}


def constant(kind: Any, shape: tuple[int, ...], contents: Any) -> Any:
    """NumPy has no bf16 or i4 that OpenVINO knows, so the bytes are copied."""
    tensor = openvino.Tensor(kind, list(shape))
    tensor.data.reshape(-1).view(np.uint8)[:] = contents.reshape(-1).view(np.uint8)
    return op.constant(tensor)


def integers(*values: int) -> Any:
    return np.array(values, np.int64)


class Builder:
    def __init__(self, folder: Path, weights: str | Rounding) -> None:
        self.config, self.weights = read_config(folder), dict(read_weights(folder))
        self.format = weights
        self.ids = op.parameter([-1, -1], Type.i64, name="ids")
        self.positions = op.parameter([-1, -1], Type.i64, name="positions")
        self.beams = op.parameter([-1], Type.i32, name="beam_idx")
        self.sinks: list[Any] = []

    def weight(self, module: str) -> Any:
        return self.weights[f"model.{module}.weight"]

    def matrix(self, values: Any, kind: str | Rounding) -> Any:
        """The plugin recognises these conversions, and leaves the weights compressed."""
        if isinstance(kind, str):
            stored, dtype = FLOATS[kind]
            node = op.convert(constant(stored, values.shape, values.astype(dtype)), Type.f32)
            node.get_rt_info()["decompression_0"] = ""
            return node
        levels, scales = kind.levels(values)
        if not kind.group:
            levels, scales = levels[:, 0], scales[:, 0]
        stored, contents = (Type.i4, nibbles(levels)) if kind.bits == 4 else (Type.i8, levels)
        node = op.convert(constant(stored, levels.shape, contents), Type.f16)
        node = op.multiply(node, op.constant(scales))
        if kind.group:
            node = op.reshape(node, integers(*values.shape), False)
        return op.convert(node, Type.f32)

    def linear(self, x: Any, module: str) -> Any:
        return op.matmul(x, self.matrix(self.weight(module), self.format), False, True)

    def norm(self, x: Any, module: str) -> Any:
        mean = op.reduce_mean(op.power(x, np.float32(2)), integers(-1), True)
        root = op.sqrt(op.add(mean, np.float32(self.config.epsilon)))
        return op.multiply(self.weight(module), op.multiply(x, op.divide(np.float32(1), root)))

    def rotations(self) -> list[Any]:
        size = self.config.head_size
        frequencies = self.config.rope_base ** -(np.arange(0, size, 2) / size)
        positions = op.unsqueeze(op.convert(self.positions, Type.f32), integers(1, 3))
        angles = op.multiply(positions, np.tile(frequencies, 2).astype(np.float32))
        return [op.cos(angles), op.sin(angles)]

    def rotated(self, x: Any, cos: Any, sin: Any) -> Any:
        half, end = self.config.head_size // 2, np.iinfo(np.int64).max
        first, second = (
            op.slice(x, integers(start), integers(stop), integers(1), integers(3))
            for start, stop in ((0, half), (half, end))
        )
        turned = op.concat([op.multiply(second, np.float32(-1)), first], -1)
        return op.add(op.multiply(x, cos), op.multiply(turned, sin))

    def cached(self, x: Any, name: str) -> Any:
        """All keys or values so far, with each head repeated for the queries that share it."""
        heads, size, info = self.config.kv_heads, self.config.head_size, op_util.VariableInfo()
        info.data_shape = openvino.PartialShape([-1, heads, -1, size])
        info.data_type, info.variable_id = Type.f32, name
        variable = op_util.Variable(info)
        rows = op.gather(op.shape_of(self.ids), integers(0), 0)
        empty = op.broadcast(
            np.float32(0), op.concat([rows, op.constant(integers(heads, 0, size))], 0)
        )
        whole = op.concat([op.gather(op.read_value(empty, variable), self.beams, 0), x], 2)
        self.sinks.append(op.assign(whole, variable))
        if heads == self.config.heads:
            return whole
        repeats = integers(1, 1, self.config.heads // heads, 1, 1)
        repeated = op.broadcast(op.unsqueeze(whole, integers(2)), repeats, None, "BIDIRECTIONAL")
        return op.reshape(repeated, integers(0, self.config.heads, -1, size), True)

    def attention(self, x: Any, layer: int, rotations: list[Any]) -> Any:
        config, prefix = self.config, f"layers.{layer}.self_attn"

        def heads(name: str, count: int) -> Any:
            flat = self.linear(x, f"{prefix}.{name}_proj")
            split = op.reshape(flat, integers(0, 0, count, config.head_size), True)
            if config.family == "qwen3" and name != "v":
                split = self.norm(split, f"{prefix}.{name}_norm")
            return op.transpose(split, integers(0, 2, 1, 3))

        queries = self.rotated(heads("q", config.heads), *rotations)
        keys = self.cached(self.rotated(heads("k", config.kv_heads), *rotations), f"k{layer}")
        values = self.cached(heads("v", config.kv_heads), f"v{layer}")
        attended = op.scaled_dot_product_attention(queries, keys, values, causal=True)
        width = config.heads * config.head_size
        flat = op.reshape(op.transpose(attended, integers(0, 2, 1, 3)), integers(0, 0, width), True)
        return self.linear(flat, f"{prefix}.o_proj")

    def mlp(self, x: Any, layer: int) -> Any:
        gate, up = (self.linear(x, f"layers.{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        return self.linear(op.multiply(op.swish(gate), up), f"layers.{layer}.mlp.down_proj")

    def model(self) -> Any:
        rotations, table = self.rotations(), self.weight("embed_tokens")
        x = op.gather(self.matrix(table, "bf16"), self.ids, 0)
        for i in range(self.config.layers):
            h = self.norm(x, f"layers.{i}.input_layernorm")
            x = op.add(x, self.attention(h, i, rotations))
            x = op.add(x, self.mlp(self.norm(x, f"layers.{i}.post_attention_layernorm"), i))
        last = self.norm(op.gather(x, integers(-1), 1), "norm")
        inputs = [self.ids, self.positions, self.beams]
        return openvino.Model([op.result(self.linear(last, "embed_tokens"))], self.sinks, inputs)


def write(path: Path, folder: Path, weights: str | Rounding) -> None:
    path.mkdir()
    openvino.save_model(Builder(folder, weights).model(), path / "model.xml", False)


class OpenVino(OneRowDecoder):
    def __init__(self, path: Path, layers: int, threads: int, exact: bool) -> None:
        options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        if exact:  # by default it computes in bf16 where it can, and has an 8-bit cache
            options |= {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"}
        self.model = openvino.Core().compile_model(path / "model.xml", "CPU", options)
        self.request = self.model.create_infer_request()
        # Fused with its cache, attention also gives the keys and the values. Otherwise each step
        # would copy the cache, and this would be no fair peer.
        fused = sum(
            node.get_rt_info()["layerType"].astype(str) == "ScaledDotProductAttention"
            and node.get_output_size() == 3
            for node in self.model.get_runtime_model().get_ops()
        )
        if fused != layers:
            sys.exit(f"OpenVINO fused attention with its cache in {fused} of {layers} layers")

    def reset(self, rows: int, capacity: int) -> None:
        self.request.reset_state()
        self.length = 0

    def step(self, tokens: list[int]) -> Any:
        positions = np.arange(self.length, self.length + len(tokens))
        self.length += len(tokens)
        given = [np.array([tokens]), positions[None], np.zeros(1, np.int32)]
        return self.request.infer(given, share_inputs=True, share_outputs=True)[0][0]

    def rewind(self) -> None:
        super().rewind()
        for cache in self.request.query_state():
            cache.state = openvino.Tensor(cache.state.data[:, :, : self.length].copy())


def enter(folder: Path, path: Path, threads: int, exact: bool = False) -> Entry:
    decoder = OpenVino(path, read_config(folder).layers, threads, exact)
    names = "INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION", "DYNAMIC_QUANTIZATION_GROUP_SIZE"
    settings = ", ".join(f"{name} {decoder.model.get_property(name)}" for name in names)
    return peer_entry(decoder, folder, f"OpenVINO {openvino.__version__}; {settings}")
