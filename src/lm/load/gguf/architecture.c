/* Translating a GGUF file's ARCHITECTURE.* keys, and the tensors that it has, into a
 * config.json. */
#include "lm/load/gguf/architecture.h"

#include "base/error.h"
#include "lm/common/json_text.h"
#include "lm/models/config.h"

#include <float.h>
#include <math.h>

typedef struct {
    const char *model_type, *class_name;
} transformers_model;

static const transformers_model mistral = {"mistral", "MistralForCausalLM"};

enum { GPT2, LLAMA, QWEN2, QWEN3 };

/* GGUF and transformers use the same names for these. Mistral's files say llama. */
static const transformers_model architectures[] = {
    [GPT2] = {"gpt2", "GPT2LMHeadModel"},
    [LLAMA] = {"llama", "LlamaForCausalLM"},
    [QWEN2] = {"qwen2", "Qwen2ForCausalLM"},
    [QWEN3] = {"qwen3", "Qwen3ForCausalLM"},
};

typedef struct {
    const gguf_parts *parts;
    settings_file *metadata;
    int architecture;
    json_t *config;
    json_t *unread; /* the architecture's keys that nothing has asked for */
    char key[128];
} translation;

/* ---- Reading and writing settings ---- */

/* Returns "ARCHITECTURE.ending", valid until the next call, and marks that key as read. */
static const char *key(translation *work, const char *ending) {
    snprintf(work->key, sizeof work->key, "%s.%s", architectures[work->architecture].model_type,
             ending);
    json_object_del(work->unread, work->key);
    return work->key;
}

/* A size is required if `fallback` is negative. Where it is optional, 0 means the fallback. */
static int size(translation *work, const char *ending, int fallback) {
    bool required = fallback < 0;
    int stated = settings_int(work->metadata, work->metadata->root, key(work, ending), 0, required);
    return stated ? stated : fallback;
}

static double real(translation *work, const char *ending, double fallback) {
    return settings_real(work->metadata, work->metadata->root, key(work, ending), fallback, 0);
}

static bool flag(translation *work, const char *ending, bool absent) {
    return settings_flag(work->metadata, work->metadata->root, key(work, ending), absent);
}

static void check_memory(translation *work, bool had_memory) {
    if (!had_memory && work->metadata->status == PLI_OK)
        work->metadata->status = mem_fail(sizeof(json_t));
}

/* Takes ownership of the value. A NULL name means that the family has no such setting. */
static void put(translation *work, const char *name, json_t *value) {
    if (name)
        check_memory(work, json_object_set_new(work->config, name, value) == 0);
    else
        json_decref(value);
}

static bool has_tensor(const translation *work, const char *name) {
    return gguf_parts_find(work->parts, name) != NULL;
}

/* Refuses a size unless it has the one value that Pliant implements. */
static void require_size(translation *work, const char *ending, int value, const char *reason) {
    int stated = size(work, ending, value);
    if (stated != value)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED, "%s is %d, not %d: %s", work->key,
                      stated, value, reason);
}

/* ---- RoPE ---- */

/* Returns RoPE's `count` frequency divisors: `factor` times the file's own, if it has any. */
static json_t *frequency_divisors(translation *work, int count, double factor) {
    const gguf_tensor *tensor = gguf_parts_find(work->parts, GGUF_ROPE_FACTORS);
    if (tensor && (tensor->type.quantization || tensor->type.dtype != PLI_F32 ||
                   tensor->sizes[0] != count || tensor->bytes != (size_t)count * sizeof(float)))
        settings_fail(work->metadata, PLI_ERROR_FORMAT,
                      GGUF_ROPE_FACTORS " must be %d numbers of type F32", count);
    json_t *list = json_array();
    for (int i = 0; i < count && work->metadata->status == PLI_OK; i++) {
        float own = 1;
        if (tensor)
            memcpy(&own, tensor->file->contents.bytes + tensor->begin + i * sizeof own, sizeof own);
        if (own >= FLT_MIN && isfinite(own * factor))
            check_memory(work, json_array_append_new(list, json_real(own * factor)) == 0);
        else
            settings_fail(work->metadata, PLI_ERROR_FORMAT,
                          GGUF_ROPE_FACTORS " has %g, which cannot divide a frequency", own);
    }
    return list;
}

typedef struct {
    double factor, gain;
    int original_positions;
} rope_scaling;

/* NULL if memory ran out. */
static json_t *yarn_parameters(translation *work, rope_scaling scaling) {
    if (has_tensor(work, GGUF_ROPE_FACTORS))
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "YaRN together with " GGUF_ROPE_FACTORS " is not implemented");
    if (real(work, "rope.scaling.yarn_ext_factor", 1) != 1)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED, "%s is not implemented", work->key);
    double usual_gain = 1 + 0.1 * log(fmax(scaling.factor, 1));
    double gain = scaling.gain * real(work, "rope.scaling.yarn_attn_factor", usual_gain);
    double fast = real(work, "rope.scaling.yarn_beta_fast", 32);
    double slow = real(work, "rope.scaling.yarn_beta_slow", 1);
    bool truncate = flag(work, "rope.scaling.yarn_truncate", true);
    return json_pack("{sssfsisfsfsfsb}", "rope_type", "yarn", "factor", scaling.factor,
                     "original_max_position_embeddings", scaling.original_positions,
                     "attention_factor", fmin(gain, FLT_MAX), "beta_fast", fast, "beta_slow", slow,
                     "truncate", truncate);
}

/* In transformers, the type that takes a divisor for each frequency is longrope. */
static json_t *linear_parameters(translation *work, rope_scaling scaling, int head_size) {
    if (scaling.gain == 1 && !has_tensor(work, GGUF_ROPE_FACTORS))
        return scaling.factor == 1
                   ? json_null()
                   : json_pack("{sssf}", "rope_type", "linear", "factor", scaling.factor);
    json_t *divisors = frequency_divisors(work, head_size / 2, scaling.factor);
    json_t *parameters = json_pack("{sssfsisfsOsO}", "rope_type", "longrope", "factor", 1.0,
                                   "original_max_position_embeddings", scaling.original_positions,
                                   "attention_factor", scaling.gain, "short_factor", divisors,
                                   "long_factor", divisors);
    json_decref(divisors);
    return parameters;
}

static void translate_rope(translation *work, int head_size, int positions) {
    require_size(work, "rope.dimension_count", head_size,
                 "RoPE on part of a head is not implemented");
    put(work, "rope_theta", json_real(real(work, "rope.freq_base", 10000)));
    const char *type = settings_string(work->metadata, work->metadata->root,
                                       key(work, "rope.scaling.type"), "linear");
    bool is_yarn = strcmp(type, "yarn") == 0, is_none = strcmp(type, "none") == 0;
    if (!is_yarn && !is_none && strcmp(type, "linear") != 0)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "%s is \"%.100s\", which is not implemented; Pliant has linear and yarn",
                      work->key, type);
    double older_factor = real(work, "rope.scale_linear", 0);
    rope_scaling scaling = {.factor = real(work, "rope.scaling.factor", older_factor)};
    if (is_none || scaling.factor == 0) scaling.factor = 1;
    scaling.gain = real(work, "rope.scaling.attn_factor", 1);
    scaling.original_positions = size(work, "rope.scaling.original_context_length", positions);
    put(work, "rope_scaling",
        is_yarn ? yarn_parameters(work, scaling) : linear_parameters(work, scaling, head_size));
}

/* ---- The model ---- */

/* GGUF's llama stands for several of transformers' models, whose tensors have the same names. */
static const transformers_model *choose_model(translation *work, int positions) {
    int window = size(work, "attention.sliding_window", positions);
    if (window < positions && work->architecture == LLAMA) {
        put(work, "sliding_window", json_integer(window));
        return &mistral;
    }
    if (window < positions)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "%s is not implemented, as the file does not say which layers have it",
                      work->key);
    bool qkv_bias = has_tensor(work, "blk.0.attn_q.bias");
    if (work->architecture == LLAMA && qkv_bias && !has_tensor(work, "blk.0.attn_output.bias"))
        return &architectures[QWEN2];
    if (work->architecture == QWEN2 && !qkv_bias) return &architectures[LLAMA];
    return &architectures[work->architecture];
}

static int vocabulary_size(translation *work) {
    const gguf_tensor *embedding = gguf_parts_find(work->parts, "token_embd.weight");
    if (embedding)
        return size(work, "vocab_size", (int)fmin((double)embedding->sizes[1], INT32_MAX));
    settings_fail(work->metadata, PLI_ERROR_FORMAT, "the model lacks the tensor token_embd.weight");
    return 1;
}

static void translate_heads(translation *work, const model_family *family, int width,
                            int positions) {
    int heads = size(work, "attention.head_count", -1), head_size = width / heads;
    put(work, family->keys->heads, json_integer(heads));
    if (family->keys->head_size) {
        head_size = size(work, "attention.key_length", head_size);
        put(work, family->keys->head_size, json_integer(head_size));
        put(work, family->keys->kv_heads,
            json_integer(size(work, "attention.head_count_kv", heads)));
    } else {
        const char *reason = "this architecture has no other";
        require_size(work, "attention.key_length", head_size, reason);
        require_size(work, "attention.head_count_kv", heads, reason);
    }
    require_size(work, "attention.value_length", head_size,
                 "values of another size than keys are not implemented");
    if (head_size > MOST_HEAD_SIZE)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "the head size is %d, and the limit is %d", head_size, MOST_HEAD_SIZE);
    if (!family->modules->position_embedding) translate_rope(work, head_size, positions);
}

static void translate_model(translation *work) {
    require_size(work, "expert_count", 0, "mixtures of experts are not implemented");
    if (!flag(work, "attention.causal", true))
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED, "%s = false is not implemented",
                      work->key);
    int positions = size(work, "context_length", -1), width = size(work, "embedding_length", -1);
    const transformers_model *model = choose_model(work, positions);
    const model_family *family = family_find(model->model_type);
    const family_keys *keys = family->keys;
    put(work, "model_type", json_string(model->model_type));
    put(work, "architectures", json_pack("[s]", model->class_name));
    put(work, keys->positions, json_integer(positions));
    put(work, keys->width, json_integer(width));
    put(work, keys->layers, json_integer(size(work, "block_count", -1)));
    put(work, keys->mlp_width, json_integer(size(work, "feed_forward_length", -1)));
    const char *epsilon = family->norm == NORM_LAYER ? "attention.layer_norm_epsilon"
                                                     : "attention.layer_norm_rms_epsilon";
    put(work, keys->epsilon, json_real(real(work, epsilon, -1)));
    translate_heads(work, family, width, positions);
    put(work, "vocab_size", json_integer(vocabulary_size(work)));
    put(work, "tie_word_embeddings", json_boolean(!has_tensor(work, "output.weight")));
    if (work->architecture != GPT2)
        put(work, "attention_bias", json_boolean(has_tensor(work, "blk.0.attn_q.bias")));
    if (work->architecture != GPT2)
        put(work, "mlp_bias", json_boolean(has_tensor(work, "blk.0.ffn_up.bias")));
}

/* ---- What is left ---- */

/* Keys under "prism." describe a rotation of the weights, whatever the architecture. */
static void list_settings(translation *work) {
    span own = span_of(key(work, ""));
    const char *name;
    json_t *value;
    json_object_foreach(work->metadata->root, name, value) {
        if (span_starts_with(span_of(name), own) ||
            span_starts_with(span_of(name), span_of("prism.")))
            check_memory(work, json_object_set(work->unread, name, value) == 0);
    }
}

/* A setting that nothing has read might change the result, unless it is zero or false. */
static void refuse_unread(translation *work) {
    static const char *const without_effect[] = {
        "attention.layer_norm_epsilon",
        "attention.layer_norm_rms_epsilon",
        "pooling_type",
        "rope.scaling.finetuned",
        "tensor_data_layout",
        "use_parallel_residual",
    };
    for (int i = 0; i < COUNT_OF(without_effect); i++) key(work, without_effect[i]);
    const char *name;
    json_t *value;
    json_object_foreach(work->unread, name, value) {
        if (!json_is_false(value) && !(json_is_number(value) && json_number_value(value) == 0))
            settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                          "the setting %s (%s) is not implemented", name,
                          json_text_describe(value).text);
    }
}

static pli_status find_architecture(settings_file *metadata, int *architecture) {
    const char *type = settings_string(metadata, metadata->root, "general.type", "model");
    if (strcmp(type, "adapter") == 0)
        settings_fail(
            metadata, PLI_ERROR_UNSUPPORTED,
            "this is a LoRA adapter, not a model; Pliant reads adapters in PEFT's format");
    else if (strcmp(type, "model") != 0)
        settings_fail(metadata, PLI_ERROR_UNSUPPORTED,
                      "this is not a language model: general.type is \"%.100s\"", type);
    const char *name = settings_string(metadata, metadata->root, "general.architecture", NULL);
    for (*architecture = 0; *architecture < COUNT_OF(architectures); ++*architecture)
        if (strcmp(architectures[*architecture].model_type, name) == 0) return metadata->status;
    text_buffer known = {0};
    for (int i = 0; i < COUNT_OF(architectures); i++)
        text_printf(&known, "%s%s", i ? ", " : "", architectures[i].model_type);
    settings_fail(metadata, PLI_ERROR_UNSUPPORTED,
                  "the architecture \"%.100s\"%s is not supported; Pliant runs %s", name,
                  strcmp(name, "clip") == 0 ? " (an mmproj file)" : "", text_string(&known));
    text_free(&known);
    return metadata->status;
}

pli_status gguf_architecture_read(gguf_architecture *result, gguf_parts *parts) {
    *result = (gguf_architecture){0};
    translation work = {.parts = parts, .metadata = &parts->files[0]->metadata};
    TRY(find_architecture(work.metadata, &work.architecture));
    work.config = json_object();
    work.unread = json_object();
    list_settings(&work);
    translate_model(&work);
    refuse_unread(&work);
    json_decref(work.unread);
    *result = (gguf_architecture){work.config, work.architecture == LLAMA};
    return work.metadata->status;
}
