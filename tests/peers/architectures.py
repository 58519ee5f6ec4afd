"""Runs every causal and masked language model of transformers' through pliant.torch.optimize, on a
tiny configuration, and compares it with the model itself.

    python tests/peers/architectures.py RESULTS.jsonl [causal:llama masked:bert ...]

Each result is added to the file, and a second run goes on where the first stopped. The exit status
is 1 if any model was wrong, which is to say different with no warning.
"""

import collections
import copy
import gc
import json
import multiprocessing
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import pliant.torch

CLASSES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
VOCABULARY, PADDING, MOST_PARAMETERS, TOLERANCE = 96, 1, 3_000_000, 1e-3
LENGTHS, NEW_TOKENS = (23, 4, 17, 1), 6  # longer than the windows, and than optimize's own check

# Each of these settings is given to the configurations that have it.
TINY = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
    "decoder_vocab_size shape_vocab_size pronunciation_vocab_size entity_vocab_size "
    "unpadded_vocab_size",
    64: "max_position_embeddings n_positions max_seq_len max_target_positions mamba_d_ssm",
    48: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim hidden_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    32: "hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim "
    "intra_bottleneck_size true_hidden_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank "
    "shape_embed_dim pronunciation_embed_dim hidden_size_per_layer_input",
    8: "head_dim kv_channels v_head_dim global_head_dim swa_head_dim local_attention "
    "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_d_state mamba_chunk_size "
    "chunk_size state_size ssm_state_size linear_key_head_dim linear_value_head_dim",
    5: "sliding_window",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "qk_rope_head_dim qk_nope_head_dim rotary_dim zero_expert_num linear_num_key_heads "
    "linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "n_shared_experts n_groups n_group topk_group first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers",
}
SETTINGS = {name: size for size, names in TINY.items() for name in names.split()}
SETTINGS |= {"pad_token_id": PADDING, "bos_token_id": 2, "eos_token_id": 3}
SETTINGS |= {"forced_eos_token_id": None, "decoder_start_token_id": 2, "default_language": "en_XX"}
SETTINGS |= {"suppress_tokens": None, "begin_suppress_tokens": None, "mask_token_id": 4}

# What some configurations need besides, since their sizes or their layers depend on each other.
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
LINEAR = {"num_experts_per_token": 2, "num_expert_group": 1, "linear_head_dim": 8}
LINEAR |= {"linear_num_heads": 4, "mlp_layer_types": ["dense", "sparse"]}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
OTHER_SETTINGS = {
    "bailing_hybrid": LINEAR | HYBRID,
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [1, 1, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {
        "index_n_heads": 2,
        "index_head_dim": 8,
        "o_groups": 2,
        "o_lora_rank": 16,
        "head_dim": 32,
    },
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "num_hidden_layers": 6,
        "layer_types": ["full_attention", "mlp"] * 3,
    },
    "esmc": {"num_key_value_heads": 4},
    "funnel": {"block_sizes": [1, 1], "d_head": 8, "d_inner": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": LINEAR | HYBRID,
    "kolibri1_1": {
        "head_dim": 16,
        "index_num_heads": 1,
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "mlp_only_intermediate_size": 48,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 4},
    "mamba2": {"num_heads": 8},
    "neomme": {"head_dim": 16},
    "perceiver": {
        "num_latents": 8,
        "d_latents": 32,
        "num_self_attends_per_block": 1,
        "max_position_embeddings": 23,
    },
    "phi4_multimodal": {
        "audio_config": {
            "num_blocks": 1,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_attention_heads": 4,
            "ext_pw_out_channel": 32,
            "depthwise_separable_out_channel": 32,
            "nemo_conv_channels": 32,
        }
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_settings(config, kind):
    present = config.to_dict()
    settings = {name: size for name, size in SETTINGS.items() if name in present}
    if "qk_rope_head_dim" in present:  # latent attention has a key for each head
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop("head_dim", None)
    if kind == "causal" and "is_decoder" in present:
        settings["is_decoder"] = True
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), transformers.PreTrainedConfig):
            settings[name] = tiny_settings(inner, kind) | {"model_type": inner.model_type}
    # One layer of each type, where there are two.
    if len(types := sorted(set(present.get("layer_types") or ()))) == 2:
        settings["layer_types"] = types[::-1]
    return settings


def tiny_model(name):
    """`name` is like "causal:llama". All parameters are random, biases and gains too."""
    kind, model_type = name.split(":")
    model_class = getattr(transformers, CLASSES[kind][model_type])
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(
        **tiny_settings(config_class(), kind) | OTHER_SETTINGS.get(model_type, {})
    )
    if model_class.config_class is not config_class:
        config = config.get_text_config()
    with torch.device("meta"):
        if model_class(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            raise ValueError("the configuration is not tiny")
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1
    return model


def padded_batch(side, lengths=LENGTHS, seed=0):
    random = torch.Generator().manual_seed(seed)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(5, VOCABULARY, mask.shape, generator=random)
    return {
        "input_ids": ids.where(mask, PADDING),
        "attention_mask": mask.long(),
        "labels": ids.where(mask, -100),
    }


def behaviour(model, kind):
    """What is compared, by name."""
    found = {}
    for side in "right", "left":
        batch = padded_batch(side)
        if kind == "causal" and model.config._attn_implementation == "eager":
            # The padding before a row predicts its first label, and there attends to all padding.
            batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
        model.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in model.parameters()]
        found[f"loss, {side}"] = loss.detach()
        found[f"gradients, {side}"] = torch.cat([x.flatten() for x in gradients])
        del batch["labels"]
        with torch.no_grad():
            found[f"logits, {side}"] = model(**batch).logits[batch["attention_mask"] == 1]
    if kind == "causal":
        limits = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": PADDING}
        found["tokens, padded"] = model.generate(**batch, **limits)
        found["tokens, alone"] = model.generate(batch["input_ids"][:1], **limits)
    return found


def is_same(found, wanted):
    if found.shape != wanted.shape or not wanted.is_floating_point():
        return torch.equal(found, wanted)
    differences = (found - wanted).where(found != wanted, 0)
    return bool(differences.norm() <= TOLERANCE * wanted.nan_to_num(neginf=0).norm())


def outcome(name):
    """ "packed" if nothing ran padded, "padded" with the reasons, "wrong", or "untested" if the
    model itself does not run on the tiny configuration."""
    kind = name.split(":")[0]
    try:
        model = tiny_model(name)
        optimized = copy.deepcopy(model)
        wanted = behaviour(model, kind)
        if not all(x.isfinite().all() for key, x in wanted.items() if "logits" not in key):
            raise ValueError("its own results are not finite")
    except Exception as error:
        return "untested", [f"{type(error).__name__}: {error}"[:200]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = behaviour(pliant.torch.optimize(optimized), kind)
    if different := [key for key in wanted if not is_same(found[key], wanted[key])]:
        return "wrong", different
    reasons = [str(x.message) for x in caught if x.category is pliant.torch.FallbackWarning]
    return ("padded" if reasons else "packed"), reasons


def append_outcome(name, path):
    status, notes = outcome(name)
    with path.open("a") as file:
        print(json.dumps({"name": name, "status": status, "notes": notes}), file=file)


def main(path, *chosen):
    path = Path(path)
    path.touch()
    transformers.logging.set_verbosity_error()

    def results():
        return {x["name"]: x for x in map(json.loads, path.read_text().splitlines())}

    # Some model types share a class.
    classes = {cls: f"{kind}:{name}" for kind in CLASSES for name, cls in CLASSES[kind].items()}
    torch.set_num_threads(1)
    outcome("causal:llama")  # imports what each of the processes below would
    gc.freeze()
    names = chosen or sorted(classes.values())
    for name in names:
        if name not in results():  # in a process of its own, which gives its memory back
            child = multiprocessing.get_context("fork").Process(
                target=append_outcome, args=(name, path)
            )
            child.start()
            child.join()
    crashed = {"status": "wrong", "notes": ["its process failed"]}
    final = {name: results().get(name, crashed) for name in names}
    for name, result in final.items():
        print(f"{result['status']:9}{name:34}{'; '.join(result['notes'])}")
    counts = collections.Counter(result["status"] for result in final.values())
    print(", ".join(f"{count} {status}" for status, count in counts.most_common()))
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
