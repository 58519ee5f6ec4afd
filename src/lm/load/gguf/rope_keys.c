/* Translating the keys and tensors that describe RoPE. */
#include "lm/load/gguf/translation.h"

#include <float.h>
#include <math.h>

#define DIVISORS "rope_freqs.weight"
#define SHORT_DIVISORS "rope_factors_short.weight"
#define LONG_DIVISORS "rope_factors_long.weight"

bool gguf_describes_rope(const char *tensor) {
    return strcmp(tensor, DIVISORS) == 0 || strcmp(tensor, SHORT_DIVISORS) == 0 ||
           strcmp(tensor, LONG_DIVISORS) == 0;
}

typedef struct {
    double factor, gain;
    int original_positions, rotated;
    const char *short_divisors, *long_divisors; /* the tensors' names, or NULL */
} rope_scaling;

/* NULL if memory ran out. */
static json_t *yarn_parameters(gguf_translation *work, rope_scaling scaling) {
    if (scaling.short_divisors)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "YaRN together with %s is not implemented", scaling.short_divisors);
    if (gguf_real(work, "rope.scaling.yarn_ext_factor", 1) != 1)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED, "%s is not implemented", work->key);
    double usual_gain = 1 + 0.1 * log(fmax(scaling.factor, 1));
    double gain = scaling.gain * gguf_real(work, "rope.scaling.yarn_attn_factor", usual_gain);
    double fast = gguf_real(work, "rope.scaling.yarn_beta_fast", 32);
    double slow = gguf_real(work, "rope.scaling.yarn_beta_slow", 1);
    bool truncate = gguf_flag(work, "rope.scaling.yarn_truncate", true);
    return json_pack("{sssfsisfsfsfsb}", "rope_type", "yarn", "factor", scaling.factor,
                     "original_max_position_embeddings", scaling.original_positions,
                     "attention_factor", fmin(gain, FLT_MAX), "beta_fast", fast, "beta_slow", slow,
                     "truncate", truncate);
}

/* A divisor for each frequency: the scaling's factor times the tensor's own, if there is one. */
static json_t *frequency_divisors(gguf_translation *work, rope_scaling scaling, const char *name) {
    const gguf_tensor *tensor = name ? gguf_parts_find(work->parts, name) : NULL;
    int count = scaling.rotated / 2;
    if (name && (!tensor || tensor->type.quantization || tensor->type.dtype != PLI_F32 ||
                 tensor->sizes[0] != count || tensor->bytes != (size_t)count * sizeof(float)))
        settings_fail(work->metadata, PLI_ERROR_FORMAT, "%s must be %d numbers of type F32", name,
                      count);
    json_t *list = json_array();
    for (int i = 0; i < count && work->metadata->status == PLI_OK; i++) {
        float own = 1;
        if (tensor)
            memcpy(&own, tensor->file->contents.bytes + tensor->begin + i * sizeof own, sizeof own);
        double divisor = own * scaling.factor;
        if (own >= FLT_MIN && isfinite(divisor))
            gguf_check_memory(work, json_array_append_new(list, json_real(divisor)) == 0);
        else
            settings_fail(work->metadata, PLI_ERROR_FORMAT,
                          "%s has %g, which cannot divide a frequency", name ? name : DIVISORS,
                          own);
    }
    return list;
}

/* In transformers, the type that takes a divisor for each frequency is longrope. */
static json_t *linear_parameters(gguf_translation *work, rope_scaling scaling) {
    if (scaling.gain == 1 && !scaling.short_divisors)
        return scaling.factor == 1
                   ? json_null()
                   : json_pack("{sssf}", "rope_type", "linear", "factor", scaling.factor);
    json_t *for_short = frequency_divisors(work, scaling, scaling.short_divisors);
    json_t *for_long = frequency_divisors(work, scaling, scaling.long_divisors);
    json_t *parameters = json_pack("{sssfsisfsOsO}", "rope_type", "longrope", "factor", 1.0,
                                   "original_max_position_embeddings", scaling.original_positions,
                                   "attention_factor", scaling.gain, "short_factor", for_short,
                                   "long_factor", for_long);
    json_decref(for_short);
    json_decref(for_long);
    return parameters;
}

static void find_divisors(gguf_translation *work, rope_scaling *scaling, bool is_longrope) {
    bool has_one_list = gguf_has_tensor(work, DIVISORS);
    if (has_one_list) scaling->short_divisors = scaling->long_divisors = DIVISORS;
    if (!gguf_has_tensor(work, SHORT_DIVISORS) && !gguf_has_tensor(work, LONG_DIVISORS)) {
        if (is_longrope)
            settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                          "longrope without the tensor " LONG_DIVISORS " is not implemented");
        return;
    }
    if (has_one_list)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "longrope together with " DIVISORS " is not implemented");
    scaling->short_divisors = SHORT_DIVISORS;
    scaling->long_divisors = LONG_DIVISORS;
}

static int translate_rotated_size(gguf_translation *work, bool may_be_partial) {
    int head_size = work->head_size, rotated = gguf_size(work, "rope.dimension_count", head_size);
    if (!may_be_partial || rotated > head_size) {
        gguf_require_size(work, "rope.dimension_count", head_size,
                          "this architecture's RoPE takes whole heads");
        return head_size;
    }
    double share = head_size ? (double)rotated / head_size : 1;
    if ((int)(head_size * share) < rotated) share = nextafter(share, 1); /* readers round down */
    gguf_put(work, "partial_rotary_factor", json_real(share));
    return rotated;
}

void gguf_translate_rope(gguf_translation *work, bool may_be_partial) {
    rope_scaling scaling = {.rotated = translate_rotated_size(work, may_be_partial)};
    gguf_put(work, "rope_theta", json_real(gguf_real(work, "rope.freq_base", 10000)));
    const char *type = settings_string(work->metadata, work->metadata->root,
                                       gguf_key(work, "rope.scaling.type"), "linear");
    bool is_yarn = strcmp(type, "yarn") == 0, is_none = strcmp(type, "none") == 0;
    bool is_longrope = strcmp(type, "longrope") == 0;
    if (!is_yarn && !is_none && !is_longrope && strcmp(type, "linear") != 0)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "%s is \"%.100s\", which is not implemented; Pliant has linear, longrope and "
                      "yarn",
                      work->key, type);
    find_divisors(work, &scaling, is_longrope);
    double older_factor = gguf_real(work, "rope.scale_linear", 0);
    scaling.factor = gguf_real(work, "rope.scaling.factor", older_factor);
    if (is_none || scaling.factor == 0) scaling.factor = 1;
    scaling.gain = gguf_real(work, "rope.scaling.attn_factor", 1);
    scaling.original_positions =
        gguf_size(work, "rope.scaling.original_context_length", work->positions);
    gguf_put(work, "rope_scaling",
             is_yarn ? yarn_parameters(work, scaling) : linear_parameters(work, scaling));
}
