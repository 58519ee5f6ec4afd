/* GGUF's qwen3. */
#include "lm/load/gguf/architecture.h"

static void translate(gguf_translation *work) {
    gguf_translate_like_llama(work, "qwen3", "Qwen3ForCausalLM");
}

const gguf_architecture gguf_qwen3 = {.name = "qwen3", .translate = translate};
