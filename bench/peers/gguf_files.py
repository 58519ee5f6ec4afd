"""A model folder's weights as GGUF files. Quantised ones are made by llama.cpp's own quantiser."""

import ctypes
import re
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np

from .models import Config, gguf_path, make_once, read_config, read_weights

FLOAT_TYPES = ("F32", "BF16")
LOG_ERROR = 4
ARCHITECTURES = {name: name for name in ("gpt2", "llama", "qwen3", "lfm2")}
ARCHITECTURES |= {"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}
EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")
TAPS = ("shortconv.conv.weight", "ssm_conv1d.weight")
ALWAYS_F32 = ("position_embd.weight", "ffn_gate_inp.weight", *TAPS)


def log_errors(level: int, text: bytes, _context: Any) -> None:
    if level == LOG_ERROR:
        print(text.decode(errors="replace"), end="", file=sys.stderr)


LOGGER = llama.llama_log_callback(log_errors)


def start_llama_cpp() -> None:
    llama.llama_log_set(LOGGER, ctypes.c_void_p())
    llama.llama_backend_init()


def describe_experts(writer: Any, keys: dict[str, Any]) -> None:
    writer.add_expert_count(keys["num_experts"])
    writer.add_expert_used_count(keys["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(keys["moe_intermediate_size"])


def describe_delta_rule(writer: Any, config: Config) -> None:
    keys, heads = config.keys, config.keys["linear_num_value_heads"]
    if keys["linear_num_key_heads"] != heads:
        sys.exit("GGUF reorders the value heads that share a key head, which is not done here")
    writer.add_ssm_conv_kernel(keys["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(keys["linear_key_head_dim"])
    writer.add_ssm_group_count(heads)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * keys["linear_value_head_dim"])
    writer.add_rope_dimension_count(config.head_size // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])


def describe(writer: Any, config: Config) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocabulary)
    writer.add_context_length(config.positions)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.mlp)
    writer.add_head_count(config.heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    if config.family == "gpt2":
        writer.add_layer_norm_eps(config.epsilon)
    else:
        writer.add_layer_norm_rms_eps(config.epsilon)
        writer.add_rope_freq_base(config.rope_base)
    if config.family == "lfm2":
        attends = [layer in config.keys["full_attn_idxs"] for layer in range(config.layers)]
        writer.add_head_count_kv([config.kv_heads * flag for flag in attends])
        writer.add_shortconv_l_cache(config.keys["conv_L_cache"])
    else:
        writer.add_head_count_kv(config.kv_heads)
    if config.family == "qwen3_moe":
        describe_experts(writer, config.keys)
    if config.family == "qwen3_5_text":
        describe_delta_rule(writer, config)


def architecture(config: Config) -> str:
    if config.family not in ARCHITECTURES:
        sys.exit(f"GGUF files are made of {', '.join(ARCHITECTURES)}, and not of {config.family}")
    return ARCHITECTURES[config.family]


class Names:
    def __init__(self, config: Config) -> None:
        self.map = gguf.get_tensor_name_map(
            gguf.MODEL_ARCH[architecture(config).upper()], config.layers
        )

    def find(self, source: str) -> tuple[str, int | None]:
        """A weight's tensor, and its place there if that is a stack of experts."""
        expert = EXPERT.search(source)
        source = EXPERT.sub("", source).replace(".dt_bias", ".dt_proj.bias")
        name = self.map.get_name(source, try_suffixes=(".weight", ".bias"))
        return name, int(expert[1]) if expert else None


def convert_layout(config: Config, name: str, array: Any, to_gguf: bool) -> Any:
    """From transformers' layout to llama.cpp's, or back."""
    if config.family == "gpt2" and name.startswith("blk."):
        return np.ascontiguousarray(array.T)
    if config.family == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
        # llama.cpp's RoPE rotates adjacent pairs, and transformers' pairs the halves of a head.
        head = (2, config.head_size // 2) if to_gguf else (config.head_size // 2, 2)
        return array.reshape(-1, *head, config.width).swapaxes(1, 2).reshape(array.shape)
    if name.endswith(TAPS):
        return array[:, 0] if to_gguf else array[:, None]
    if name.endswith("ssm_a"):
        return -np.exp(array) if to_gguf else np.log(-array)
    if config.family == "qwen3_5_text" and name.endswith("norm.weight") and "ssm" not in name:
        return array + (1 if to_gguf else -1)
    return array


def write_floats(path: Path, folder: Path, file_type: str) -> None:
    config, kind = read_config(folder), gguf.GGMLQuantizationType[file_type]
    names, writer = Names(config), gguf.GGUFWriter(path, architecture(config))
    describe(writer, config)
    stacks: dict[str, dict[int, Any]] = defaultdict(dict)
    for source, array in read_weights(folder):
        name, expert = names.find(source)
        array = convert_layout(config, name, array, to_gguf=True)
        if expert is not None:
            stacks[name][expert] = gguf.quantize(array, kind)
        elif array.ndim == 2 and not name.endswith(ALWAYS_F32):
            writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, array)
    for name, experts in stacks.items():
        writer.add_tensor(name, np.stack([experts.pop(i) for i in sorted(experts)]), raw_dtype=kind)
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
    names, weights = Names(config), {}
    for source, _ in read_weights(folder):
        name, expert = names.find(source)
        data = tensors[name].data if expert is None else tensors[name].data[expert]
        array = np.array(gguf.dequantize(data, tensors[name].tensor_type))
        weights[source] = convert_layout(config, name, array, to_gguf=False)
    return weights
