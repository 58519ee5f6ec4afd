/* GGUF's granite. */
#include "lm/load/gguf/architecture.h"

#include <math.h>

/* To llama.cpp, a scale of 0 is one that is not set. */
static void translate_scale(gguf_translation *work, const char *ending, const char *name,
                            double unset) {
    double scale = gguf_real(work, ending, 0);
    gguf_put(work, name, json_real(scale ? scale : unset));
}

/* Granite 4's models of attention alone have the sizes of its hybrid ones, and no use for them. */
static void skip_hybrid_sizes(gguf_translation *work) {
    static const char *const unused[] = {"expert_shared_feed_forward_length",
                                         "ssm.conv_kernel",
                                         "ssm.group_count",
                                         "ssm.inner_size",
                                         "ssm.state_size",
                                         "ssm.time_step_rank"};
    for (int i = 0; i < COUNT_OF(unused); i++) gguf_key(work, unused[i]);
}

static void translate(gguf_translation *work) {
    skip_hybrid_sizes(work);
    gguf_translate_like_llama(work, "granite", "GraniteForCausalLM");
    translate_scale(work, "embedding_scale", "embedding_multiplier", 1);
    translate_scale(work, "residual_scale", "residual_multiplier", 1);
    translate_scale(work, "attention.scale", "attention_multiplier",
                    1 / sqrt(fmax(work->head_size, 1)));
    gguf_put(work, "logits_scaling", json_real(gguf_real(work, "logit_scale", -1)));
    if (!gguf_flag(work, "rope.scaling.finetuned", true))
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "%s = false, which turns RoPE off, is not implemented", work->key);
}

const gguf_architecture gguf_granite = {
    .name = "granite", .translate = translate, .modules = gguf_interleaved_heads};
