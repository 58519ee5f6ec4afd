/* GGUF's qwen3moe, which has experts in every layer. */
#include "lm/load/gguf/architecture.h"

static void translate(gguf_translation *work) {
    gguf_translate_like_llama(work, "qwen3_moe", "Qwen3MoeForCausalLM");
    int active = gguf_size(work, "expert_used_count", -1);
    int width = gguf_size(work, "expert_feed_forward_length", work->mlp_width / active);
    gguf_put(work, "num_experts", json_integer(gguf_size(work, "expert_count", -1)));
    gguf_put(work, "num_experts_per_tok", json_integer(active));
    gguf_put(work, "moe_intermediate_size", json_integer(width));
    gguf_put(work, "norm_topk_prob", json_true());
}

const gguf_architecture gguf_qwen3moe = {.name = "qwen3moe", .translate = translate};
