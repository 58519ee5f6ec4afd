/* GGUF's smollm3. */
#include "lm/load/gguf/architecture.h"

/* A file that does not list the layers with RoPE has none in every fourth. */
static void translate(gguf_translation *work) {
    gguf_translate_like_llama(work, "smollm3", "SmolLM3ForCausalLM");
    gguf_put_pattern(work, "no_rope_layers", gguf_layer_list(work, "attention.rope_pattern"), 4,
                     json_integer(1), json_integer(0));
}

const gguf_architecture gguf_smollm3 = {
    .name = "smollm3", .translate = translate, .modules = gguf_interleaved_heads};
