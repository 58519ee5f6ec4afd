"""A model folder's weights as GGUF files. Quantised ones are made by llama.cpp's own quantiser."""

import ctypes
import sys
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np

from .models import Config, gguf_path, make_once, read_config, read_weights

FLOAT_TYPES = ("F32", "BF16")
LOG_ERROR = 4


def log_errors(level: int, text: bytes, _context: Any) -> None:
    if level == LOG_ERROR:
        print(text.decode(errors="replace"), end="", file=sys.stderr)


LOGGER = llama.llama_log_callback(log_errors)


def start_llama_cpp() -> None:
    llama.llama_log_set(LOGGER, ctypes.c_void_p())
    llama.llama_backend_init()


def describe(writer: Any, config: Config) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocabulary)
    writer.add_context_length(config.positions)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    if config.family == "gpt2":
        writer.add_layer_norm_eps(config.epsilon)
    else:
        writer.add_layer_norm_rms_eps(config.epsilon)
        writer.add_rope_freq_base(config.rope_base)


def gguf_names(config: Config) -> Any:
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.family.upper()], config.layers)


def convert_layout(config: Config, name: str, array: Any, to_gguf: bool) -> Any:
    """From transformers' layout to llama.cpp's, or back."""
    if config.family == "gpt2" and name.startswith("blk."):
        return np.ascontiguousarray(array.T)
    if config.family == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
        # llama.cpp's RoPE rotates adjacent pairs, and transformers' pairs the halves of a head.
        head = (2, config.head_size // 2) if to_gguf else (config.head_size // 2, 2)
        return array.reshape(-1, *head, config.width).swapaxes(1, 2).reshape(array.shape)
    return array


def write_floats(path: Path, folder: Path, file_type: str) -> None:
    config, kind = read_config(folder), gguf.GGMLQuantizationType[file_type]
    names, writer = gguf_names(config), gguf.GGUFWriter(path, config.family)
    describe(writer, config)
    for source, array in read_weights(folder):
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        array = convert_layout(config, name, array, to_gguf=True)
        if array.ndim == 2 and name != "position_embd.weight":
            writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(path: Path, folder: Path, file_type: str) -> None:
    if file_type in FLOAT_TYPES:
        return write_floats(path, folder, file_type)
    source = make_once(gguf_path(folder, "BF16"), lambda path: write_floats(path, folder, "BF16"))
    start_llama_cpp()
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    if llama.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        sys.exit(f"llama.cpp cannot quantise {source} to {file_type}")


def decoded_weights(path: Path, folder: Path) -> dict[str, Any]:
    """In f32, under the names and in the layouts of the folder's weights."""
    config, tensors = read_config(folder), {t.name: t for t in gguf.GGUFReader(path).tensors}
    names, weights = gguf_names(config), {}
    for source, _ in read_weights(folder):
        tensor = tensors[names.get_name(source, try_suffixes=(".weight", ".bias"))]
        array = np.array(gguf.dequantize(tensor.data, tensor.tensor_type))
        weights[source] = convert_layout(config, tensor.name, array, to_gguf=False)
    return weights
