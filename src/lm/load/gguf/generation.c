/* Which tokens end a generation, and how the file says to sample. */
#include "lm/load/gguf/generation.h"

#include "base/error.h"
#include "lm/common/json_text.h"

#include <float.h>
#include <math.h>

/* A file names one EOS where the original model may list several. llama.cpp knows the others by
 * their text. */
static bool ends_generation(const gguf_vocabulary *vocabulary, int id) {
    static const char *const endings[] = {
        "<|endoftext|>", "<|end_of_text|>", "</s>",    "<|eot_id|>",
        "<|eom_id|>",    "<|im_end|>",      "<|end|>", "<end_of_turn>",
    };
    const gguf_token *token = &vocabulary->tokens[id];
    for (int i = 0; token->type == TOKEN_CONTROL && i < COUNT_OF(endings); i++)
        if (span_is(token->text, endings[i])) return true;
    return false;
}

static void write_ends(const gguf_vocabulary *vocabulary, text_buffer *out) {
    int eos = vocabulary->eos, eot = vocabulary->eot, eom = vocabulary->eom, count = 0;
    const int named[] = {eos, eot == eos ? -1 : eot, eom == eos || eom == eot ? -1 : eom};
    text_add(out, "\"eos_token_id\": ");
    for (int i = 0; i < COUNT_OF(named); i++)
        if (named[i] >= 0) text_printf(out, "%s%d", count++ ? ", " : "[", named[i]);
    for (int id = 0; id < vocabulary->count; id++)
        if (id != eos && id != eot && id != eom && ends_generation(vocabulary, id))
            text_printf(out, "%s%d", count++ ? ", " : "[", id);
    text_add(out, count ? "]" : "null");
}

/* Settings that Pliant lacks are written too, so that generation refuses them where they matter. */
static void write_sampling(gguf_file *file, text_buffer *out) {
    static const struct {
        const char *key, *name;
    } settings[] = {
        {"general.sampling.temp", "temperature"},
        {"general.sampling.top_k", "top_k"},
        {"general.sampling.top_p", "top_p"},
        {"general.sampling.min_p", "min_p"},
        {"general.sampling.penalty_repeat", "repetition_penalty"},
        {"general.sampling.xtc_probability", "xtc_probability"},
        {"general.sampling.mirostat", "mirostat"},
    };
    settings_file *metadata = &file->metadata;
    for (int i = 0; i < COUNT_OF(settings); i++) {
        if (!json_object_get(metadata->root, settings[i].key)) continue;
        double value = settings_real(metadata, metadata->root, settings[i].key, 0, -1);
        json_t *number = json_real(value > 0 ? value : 0); /* -1 turns a setting off, as 0 does */
        text_printf(out, ", \"%s\": ", settings[i].name);
        if (value == (double)(int32_t)fmin(value, INT32_MAX))
            text_printf(out, "%d", (int32_t)json_real_value(number));
        else
            json_text_print(out, number, JSON_ENCODE_ANY | JSON_REAL_PRECISION(FLT_DIG));
        json_decref(number);
    }
    if (json_number_value(json_object_get(metadata->root, "general.sampling.temp")) > 0)
        text_add(out, ", \"do_sample\": true");
    gguf_array suppressed = gguf_file_array(file, TOKENIZER_KEY("suppress_tokens"), false);
    for (size_t i = 0; i < suppressed.count; i++)
        text_printf(out, "%s%d", i ? ", " : ", \"suppress_tokens\": [",
                    (int32_t)fmin(fmax(gguf_array_number(suppressed, i), -1), INT32_MAX));
    if (suppressed.count) text_add(out, "]");
}

static json_t *id_or_null(int id) { return id >= 0 ? json_integer(id) : json_null(); }

pli_status gguf_generation_write(const gguf_vocabulary *vocabulary, json_t *config,
                                 text_buffer *out) {
    text_add(out, "{");
    write_ends(vocabulary, out);
    write_sampling(vocabulary->file, out);
    text_add(out, "}\n");
    TRY(vocabulary->file->metadata.status);
    if (json_object_set_new(config, "bos_token_id", id_or_null(vocabulary->bos)) != 0 ||
        json_object_set_new(config, "eos_token_id", id_or_null(vocabulary->eos)) != 0)
        return mem_fail(sizeof(json_t));
    return buffer_status(out);
}
