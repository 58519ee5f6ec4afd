/* GGUF's phi3. */
#include "lm/load/gguf/architecture.h"
#include "lm/network/rope.h"

static void translate(gguf_translation *work) {
    gguf_translate_sizes(work, "phi3", "Phi3ForCausalLM");
    gguf_translate_rope(work, true);
    const char *type = rope_type(work->metadata, settings_value(work->config, "rope_scaling"));
    if (strcmp(type, "default") != 0 && strcmp(type, "longrope") != 0)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "%s scaling of RoPE is not implemented for phi3", type);
    gguf_put(
        work, "original_max_position_embeddings",
        json_integer(gguf_size(work, "rope.scaling.original_context_length", work->positions)));
    int window = gguf_size(work, GGUF_WINDOW, 0);
    gguf_put(work, "sliding_window", window ? json_integer(window) : json_null());
}

const gguf_architecture gguf_phi3 = {.name = "phi3", .translate = translate};
