/* GGUF's lfm2, in which a layer with no heads of keys is a convolution. */
#include "lm/load/gguf/architecture.h"

static const gguf_module modules[] = {
    {"embedding_norm", .gguf_name = "token_embd_norm"},
    {"conv.in_proj", .gguf_name = "shortconv.in_proj"},
    {"conv.conv", .gguf_name = "shortconv.conv"},
    {"conv.out_proj", .gguf_name = "shortconv.out_proj"},
    {0},
};

static void translate(gguf_translation *work) {
    gguf_translate_sizes(work, "lfm2", "Lfm2ForCausalLM");
    gguf_translate_rope(work, false);
    gguf_put_pattern(work, "layer_types", gguf_layer_list(work, "attention.head_count_kv"), 0,
                     json_string("full_attention"), json_string("conv"));
    gguf_put(work, "conv_L_cache", json_integer(gguf_size(work, "shortconv.l_cache", -1)));
    gguf_put(work, "block_auto_adjust_ff_dim", json_false());
}

const gguf_architecture gguf_lfm2 = {.name = "lfm2", .translate = translate, .modules = modules};
