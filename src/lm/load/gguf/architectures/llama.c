/* GGUF's llama, which stands for several of transformers' models. */
#include "lm/load/gguf/architecture.h"

/* llama.cpp's RoPE rotates adjacent pairs in a head, while transformers' pairs its two halves. */
static int64_t interleave(const model_config *config, int64_t row) {
    int64_t within = row % config->head_size, half = config->head_size / 2;
    return row - within + within % half * 2 + within / half;
}

const gguf_module gguf_interleaved_heads[] = {
    {"self_attn.q_proj", .fixup.row = interleave},
    {"self_attn.k_proj", .fixup.row = interleave},
    {0},
};

static void translate_mixtral(gguf_translation *work) {
    gguf_translate_like_llama(work, "mixtral", "MixtralForCausalLM");
    gguf_put(work, "num_local_experts", json_integer(gguf_size(work, "expert_count", -1)));
    gguf_put(work, "num_experts_per_tok", json_integer(gguf_size(work, "expert_used_count", -1)));
}

static void translate(gguf_translation *work) {
    int positions = gguf_size(work, "context_length", -1);
    int window = gguf_size(work, GGUF_WINDOW, positions);
    if (window < positions) gguf_put(work, "sliding_window", json_integer(window));
    if (gguf_size(work, "expert_count", 0))
        translate_mixtral(work);
    else if (window < positions)
        gguf_translate_like_llama(work, "mistral", "MistralForCausalLM");
    else if (gguf_has_tensor(work, "blk.0.attn_q.bias") &&
             !gguf_has_tensor(work, "blk.0.attn_output.bias"))
        gguf_translate_like_llama(work, "qwen2", "Qwen2ForCausalLM");
    else
        gguf_translate_like_llama(work, "llama", "LlamaForCausalLM");
}

const gguf_architecture gguf_llama = {
    .name = "llama", .translate = translate, .modules = gguf_interleaved_heads};
