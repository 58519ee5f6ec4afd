/* GGUF's qwen2, whose biases are optional. */
#include "lm/load/gguf/architecture.h"

static void translate(gguf_translation *work) {
    if (gguf_has_tensor(work, "blk.0.attn_q.bias"))
        gguf_translate_like_llama(work, "qwen2", "Qwen2ForCausalLM");
    else
        gguf_translate_like_llama(work, "llama", "LlamaForCausalLM");
}

const gguf_architecture gguf_qwen2 = {.name = "qwen2", .translate = translate};
