/* GGUF's gpt2. */
#include "lm/load/gguf/architecture.h"

static void translate(gguf_translation *work) {
    gguf_translate_sizes(work, "gpt2", "GPT2LMHeadModel");
}

const gguf_architecture gguf_gpt2 = {.name = "gpt2", .translate = translate};
