"""ONNX Runtime as a decoder of one row. The graph has the fused operators that its own model
builder uses, and attention updates the cache in place."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from .contest import Entry
from .generate import OneRowDecoder, peer_entry
from .models import read_config, read_weights
from .onnx_graph import FUSED, Graph, session
from .rounding import Rounding, nibbles


class Builder(Graph):
    def __init__(self, folder: Path, weights: str | Rounding) -> None:
        super().__init__()
        self.config, self.weights = read_config(folder), dict(read_weights(folder))
        self.format = weights

    def weight(self, module: str) -> Any:
        return self.weights[f"model.{module}.weight"]

    def linear(self, x: str, matrix: Any) -> str:
        if isinstance(self.format, str):
            return self.node("MatMul", x, self.constant(np.ascontiguousarray(matrix.T)))
        bits, (levels, scales) = self.format.bits, self.format.levels(matrix)
        unsigned = levels.view(np.uint8) + np.uint8(1 << bits - 1)  # the default zero point
        packed = nibbles(unsigned) if bits == 4 else unsigned
        inputs = x, self.constant(packed), self.constant(scales[..., 0].astype(np.float32))
        rows, columns = matrix.shape
        sizes = {"N": rows, "K": columns, "bits": bits, "block_size": levels.shape[-1]}
        return self.node("MatMulNBits", *inputs, domain=FUSED, accuracy_level=4, **sizes)

    def norm(self, x: str, module: str) -> str:
        gain = self.constant(self.weight(module))
        return self.node("SimplifiedLayerNormalization", x, gain, epsilon=self.config.epsilon)

    def add_and_norm(self, x: str, change: str, module: str) -> tuple[str, str]:
        total, gain = f"{module}.input", self.constant(self.weight(module))
        options: Any = {"more": ("", "", total), "epsilon": self.config.epsilon, "domain": FUSED}
        return total, self.node("SkipSimplifiedLayerNormalization", x, change, gain, **options)

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.constant(np.array(shape)))

    def attention(self, x: str, layer: int, rotations: list[str]) -> str:
        config, prefix = self.config, f"layers.{layer}.self_attn"
        matrices = [self.weight(f"{prefix}.{name}_proj") for name in "qkv"]
        if config.family == "qwen3":
            qkv = [self.linear(x, matrix) for matrix in matrices]
            for i, name in enumerate("qk"):
                heads = self.reshape(qkv[i], 1, -1, config.head_size)
                heads = self.norm(heads, f"{prefix}.{name}_norm")
                qkv[i] = self.reshape(heads, 1, -1, len(matrices[i]))
        else:
            qkv = [self.linear(x, np.concatenate(matrices)), "", ""]
        attended = self.node(
            "GroupQueryAttention",
            *(*qkv, f"past.k{layer}", f"past.v{layer}", "last", "length", *rotations),
            more=(f"present.k{layer}", f"present.v{layer}"),
            domain=FUSED,
            num_heads=config.heads,
            kv_num_heads=config.kv_heads,
            do_rotary=1,
        )
        return self.linear(attended, self.weight(f"{prefix}.o_proj"))

    def mlp(self, x: str, layer: int) -> str:
        gate, up, down = (
            self.weight(f"layers.{layer}.mlp.{n}_proj") for n in ("gate", "up", "down")
        )
        gated = self.node("QuickGelu", self.linear(x, gate), alpha=1.0, domain=FUSED)  # SiLU
        return self.linear(self.node("Mul", gated, self.linear(x, up)), down)

    def logits(self) -> str:
        config, table = self.config, self.weight("embed_tokens")
        frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
        angles = np.outer(np.arange(config.positions), frequencies)
        rotations = [self.constant(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]
        x = self.node("Gather", self.constant(table), "ids")
        h = self.norm(x, "layers.0.input_layernorm")
        for i in range(config.layers):
            attended = self.attention(h, i, rotations)
            x, h = self.add_and_norm(x, attended, f"layers.{i}.post_attention_layernorm")
            following = f"layers.{i + 1}.input_layernorm" if i + 1 < config.layers else "norm"
            x, h = self.add_and_norm(x, self.mlp(h, i), following)
        return self.linear(self.node("Gather", h, self.constant(np.array(-1)), axis=1), table)

    def save(self, folder: Path) -> None:
        value, types, config = onnx.helper.make_tensor_value_info, onnx.TensorProto, self.config
        inputs = [value("ids", types.INT64, [1, "n"]), value("last", types.INT32, [1])]
        inputs.append(value("length", types.INT32, []))
        outputs = [value(self.logits(), types.FLOAT, [1, config.vocabulary])]
        for name in cache_names(config.layers):
            shape = [1, config.kv_heads, "capacity", config.head_size]
            inputs.append(value(f"past.{name}", types.FLOAT, shape))
            outputs.append(value(f"present.{name}", types.FLOAT, shape))
        model = self.finish(inputs, outputs)
        folder.mkdir()
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")


def write(path: Path, folder: Path, weights: str | Rounding) -> None:
    Builder(folder, weights).save(path)


def cache_names(layers: int) -> list[str]:
    return [f"{kind}{layer}" for layer in range(layers) for kind in "kv"]


class OnnxRuntime(OneRowDecoder):
    def __init__(self, path: Path, config: Any, threads: int) -> None:
        self.session, self.config = session(path, threads), config

    def reset(self, rows: int, capacity: int) -> None:
        self.binding, self.length, config = self.session.io_binding(), 0, self.config
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        self.logits = np.zeros((rows, config.vocabulary), np.float32)
        self.binding.bind_ortvalue_output(self.session.get_outputs()[0].name, wrap(self.logits))
        shape = 2 * config.layers, rows, config.kv_heads, capacity, config.head_size
        self.caches = np.zeros(shape, np.float32)
        for name, cache in zip(cache_names(config.layers), map(wrap, self.caches), strict=True):
            self.binding.bind_ortvalue_input(f"past.{name}", cache)
            self.binding.bind_ortvalue_output(f"present.{name}", cache)

    def step(self, tokens: list[int]) -> Any:
        self.length += len(tokens)
        given = {"ids": np.array([tokens]), "last": np.array([self.length - 1], np.int32)}
        given["length"] = np.array(self.length, np.int32)
        for name, array in given.items():
            self.binding.bind_cpu_input(name, array)
        self.session.run_with_iobinding(self.binding)
        return self.logits


def enter(folder: Path, path: Path, threads: int) -> Entry:
    decoder = OnnxRuntime(path / "model.onnx", read_config(folder), threads)
    return peer_entry(decoder, folder, f"ONNX Runtime {onnxruntime.__version__}")
