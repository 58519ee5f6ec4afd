"""Writing a transformers model as a GGUF file, with the names and layouts that llama.cpp reads."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

DEVIATION = 0.06

# The types that the package cannot round to. Each has its f16 scales at these bytes of a block, in
# a ratio that centres the weights.
RANDOM_BLOCKS = {
    Type.Q4_K: {0: 1.0, 2: 7.5},
    Type.Q5_K: {0: 1.0, 2: 15.5},
    Type.Q6_K: {208: 1.0},
    Type.IQ4_NL: {0: 1.0},
    Type.IQ4_XS: {0: 1.0},
}
ROUNDED = [Type.F32, Type.F16, Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1]
TYPES = ROUNDED + list(RANDOM_BLOCKS)

ARCHITECTURE_OF = {
    "mistral": "llama",
    "mixtral": "llama",
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
}
INTERLEAVED = ("llama", "granite", "smollm3")
OPTIONAL_KEYS = {
    "attn_logit_softcapping": "add_attn_logit_softcapping",
    "final_logit_softcapping": "add_final_logit_softcapping",
    "attention_multiplier": "add_attention_scale",
    "embedding_multiplier": "add_embedding_scale",
    "residual_multiplier": "add_residual_scale",
    "logits_scaling": "add_logit_scale",
    "num_local_experts": "add_expert_count",
    "num_experts_per_tok": "add_expert_used_count",
    "moe_intermediate_size": "add_expert_feed_forward_length",
}


def encode(shape, kind, rng):
    """A random matrix as a file holds it, a row after another."""
    if kind in ROUNDED:
        return gguf.quantize(rng.normal(0, DEVIATION, shape).astype(np.float32), kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (shape[0] * shape[1] // weights, size), dtype=np.uint8)
    spread = rng.uniform(0.5, 1.5, (len(blocks), 1))

    def scaled(scale):
        for at, ratio in RANDOM_BLOCKS[kind].items():
            blocks[:, at : at + 2] = (scale * ratio * spread).astype(np.float16).view(np.uint8)
        return blocks.reshape(shape[0], -1)

    return scaled(DEVIATION / gguf.dequantize(scaled(1), kind).std())


def interleave(rows, head_size):
    halves = rows.reshape(-1, 2, head_size // 2, *rows.shape[1:])
    return np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(rows.shape)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def head_size_of(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def write_settings(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size_of(config))
    writer.add_value_length(head_size_of(config))
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    for key, method in OPTIONAL_KEYS.items():
        if getattr(config, key, None):
            getattr(writer, method)(getattr(config, key))
    if config.model_type == "smollm3":
        writer.add_array("smollm3.attention.rope_pattern", list(map(bool, config.no_rope_layers)))
    if config.model_type == "gemma3_text":
        writer.add_sliding_window_pattern([kind != "full_attention" for kind in config.layer_types])
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    write_rope(writer, config, config.rope_parameters.get("full_attention", config.rope_parameters))


def write_rope(writer, config, rope):
    rotated = int(head_size_of(config) * rope.get("partial_rotary_factor", 1))
    writer.add_rope_dimension_count(rotated)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -np.arange(0, 1, 2 / rotated)
        factors = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
        writer.add_tensor("rope_freqs.weight", factors.astype(np.float32))
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config)[1])
        for side in ("short", "long"):
            writer.add_tensor(f"rope_factors_{side}.weight", np.float32(rope[f"{side}_factor"]))


def tensors_of(model):
    """Each weight's name, and a view of its values with the outputs before the inputs."""
    for name, weight in model.named_parameters():
        values = weight.detach().numpy()
        if name.endswith("experts.gate_up_proj"):
            for half, part in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                yield name.replace("gate_up", half) + ".weight", part
        elif name.endswith("experts.down_proj"):
            yield name + ".weight", values
        else:
            yield name, values.T if ".c_" in name else values  # GPT-2's are [inputs, outputs]


def write_gguf(path, model, kinds=(), **options):
    """Matrices take the types in turn, and the model's are replaced by what the file holds. With no
    types, the file has the model's own values."""
    config = model.config
    architecture = ARCHITECTURE_OF.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **options)
    write_settings(writer, config)
    layers = config.num_hidden_layers
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)
    rng = np.random.default_rng(0)
    for index, (name, values) in enumerate(tensors_of(model)):
        kind, stored = Type.F32, np.ascontiguousarray(values)
        if kinds and values.ndim > 1:
            kind = kinds[index % len(kinds)]
            stored = encode((values.size // values.shape[-1], values.shape[-1]), kind, rng)
            stored = stored.reshape(*values.shape[:-1], -1)
            values[...] = gguf.dequantize(stored, kind)
        if architecture in INTERLEAVED and ("q_proj" in name or "k_proj" in name):
            stored = interleave(stored, head_size_of(config))
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            stored = stored + 1
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored, raw_dtype=kind)
    finish(writer)
