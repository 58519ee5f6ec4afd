/* GGUF's olmo2. */
#include "lm/load/gguf/architecture.h"

static void translate(gguf_translation *work) {
    gguf_translate_like_llama(work, "olmo2", "Olmo2ForCausalLM");
    gguf_require_size(work, GGUF_WINDOW, 0, "OLMo 3 is not implemented");
}

const gguf_architecture gguf_olmo2 = {.name = "olmo2", .translate = translate};
