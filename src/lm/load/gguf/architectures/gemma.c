/* GGUF's gemma2 and gemma3. */
#include "lm/load/gguf/architecture.h"

#define PATTERN "attention.sliding_window_pattern"

/* The file lacks the scale of the scores. llama.cpp takes it from the head size, but in the 27B
 * model, which it knows by the number of layers. */
static void translate_scale(gguf_translation *work, int layers_of_27b) {
    int size = work->layers == layers_of_27b ? work->width / work->heads : work->head_size;
    gguf_put(work, "query_pre_attn_scalar", json_integer(size));
}

/* The pattern is a flag for each layer, or the period of the layers that have no window. */
static void translate_window(gguf_translation *work, int absent, int period) {
    int window = gguf_size(work, GGUF_WINDOW, absent);
    gguf_array listed = gguf_layer_list(work, PATTERN);
    if (!listed.count)
        period =
            settings_int(work->metadata, work->metadata->root, gguf_key(work, PATTERN), period, 0);
    if (window) gguf_put(work, "sliding_window", json_integer(window));
    gguf_put_pattern(work, "layer_types", listed, period,
                     json_string(window ? "sliding_attention" : "full_attention"),
                     json_string("full_attention"));
}

static void translate_cap(gguf_translation *work, const char *name, double absent) {
    double cap = gguf_real(work, name, absent);
    gguf_put(work, name, cap ? json_real(cap) : json_null());
}

static void translate_gemma2(gguf_translation *work) {
    gguf_translate_like_llama(work, "gemma2", "Gemma2ForCausalLM");
    translate_scale(work, 46);
    translate_window(work, 4096, 2);
    translate_cap(work, "attn_logit_softcapping", 50);
    translate_cap(work, "final_logit_softcapping", 30);
}

static void translate_gemma3(gguf_translation *work) {
    gguf_translate_like_llama(work, "gemma3_text", "Gemma3ForCausalLM");
    translate_scale(work, 62);
    translate_window(work, 0, 6);
    translate_cap(work, "final_logit_softcapping", 0);
    gguf_put(work, "rope_local_base_freq", json_real(gguf_real(work, "rope.freq_base_swa", 10000)));
}

const gguf_architecture gguf_gemma2 = {.name = "gemma2", .translate = translate_gemma2};
const gguf_architecture gguf_gemma3 = {.name = "gemma3", .translate = translate_gemma3};
