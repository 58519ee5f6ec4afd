/* Reading config.json as transformers does, and refusing what Pliant would compute differently. */
#include "lm/models/config.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/common/json_text.h"
#include "lm/fields/fields.h"
#include "lm/models/rope.h"
#include "pliant_nn.h"

#include <fnmatch.h>
#include <math.h>
#include <string.h>

enum { MOST_LAYERS = 4096, QWEN_FULL_LAYERS = 28 };

static const struct {
    const char *name;
    activation_function *function;
} activations[] = {
    {"silu", pli_silu},           {"swish", pli_silu},
    {"relu", pli_relu},           {"gelu", pli_gelu},
    {"gelu_python", pli_gelu},    {"gelu_new", pli_gelu_tanh},
    {"gelu_fast", pli_gelu_tanh}, {"gelu_pytorch_tanh", pli_gelu_tanh},
    {"tanh", pli_tanh},
};

static const model_family *read_family(settings_file *file) {
    const char *model_type = settings_string(file, file->root, "model_type", NULL);
    const model_family *family = family_find(model_type);
    if (family) return family;
    text_buffer known = {0};
    family_list(&known);
    const char *architecture =
        json_string_value(json_array_get(json_object_get(file->root, "architectures"), 0));
    settings_fail(file, PLI_ERROR_UNSUPPORTED,
                  "the architecture %s (model_type \"%s\") is not supported; Pliant runs %s",
                  architecture ? architecture : model_type, model_type, text_string(&known));
    text_free(&known);
    return NULL;
}

void model_config_check_fields(settings_file *file, const char *scope, const json_t *object) {
    pli_status status =
        file->status == PLI_OK ? fields_check(&config_fields, scope, object) : PLI_OK;
    if (status != PLI_OK) settings_fail(file, status, "%s", pli_last_error());
}

/* A body with no head, such as GPT2Model, is a language model too if its embeddings are tied. */
static bool is_language_model(const model_family *family, const char *architecture) {
    static const char *const patterns[] = {"*ForCausalLM", "*LMHead*", "*DoubleHeadsModel"};
    for (int i = 0; i < COUNT_OF(patterns); i++)
        if (fnmatch(patterns[i], architecture, 0) == 0) return true;
    size_t length = strlen(family->model_type);
    return strncasecmp(architecture, family->model_type, length) == 0 &&
           strcmp(architecture + length, "Model") == 0;
}

static void check_architectures(const model_family *family, settings_file *file) {
    const json_t *names = json_object_get(file->root, "architectures");
    const char *name = NULL;
    for (size_t i = 0; i < json_array_size(names); i++) {
        name = json_string_value(json_array_get(names, i));
        if (name && is_language_model(family, name)) return;
    }
    if (name)
        settings_fail(file, PLI_ERROR_UNSUPPORTED,
                      "architectures has %s, which is not implemented; Pliant runs causal language "
                      "models",
                      name);
}

/* transformers takes the usual name of a size in place of a family's own. */
static const char *size_key(const settings_file *file, const char *own, const char *usual) {
    return settings_value(file->root, usual) ? usual : own;
}

/* A size whose absence means the family's default, if any, while null means `derived`. */
static int read_size(settings_file *file, const char *key, int absent, int derived) {
    bool is_absent = !json_object_get(file->root, key);
    return settings_int(file, file->root, key, is_absent && absent ? absent : derived, 1);
}

static void read_sizes(model_config *config, settings_file *file) {
    const model_family *family = config->family;
    const family_keys *keys = family->keys;
    config->vocabulary = read_size(file, "vocab_size", 0, 0);
    config->positions = read_size(file, size_key(file, keys->positions, "max_position_embeddings"),
                                  family->absent.positions, 0);
    config->width = read_size(file, size_key(file, keys->width, "hidden_size"), 0, 0);
    config->layer_count = read_size(file, size_key(file, keys->layers, "num_hidden_layers"), 0, 0);
    config->heads = read_size(file, size_key(file, keys->heads, "num_attention_heads"), 0, 0);
    int64_t mlp_width = (int64_t)family->absent.mlp_ratio * config->width;
    config->mlp_width =
        read_size(file, keys->mlp_width, 0, (int)fmin((double)mlp_width, INT32_MAX));
    config->kv_heads = read_size(file, keys->kv_heads, family->absent.kv_heads, config->heads);
    int head_size = config->width / config->heads;
    config->head_size = keys->head_size
                            ? read_size(file, keys->head_size, family->absent.head_size, head_size)
                            : head_size;
}

static void check_sizes(const model_config *config, settings_file *file) {
    const family_keys *keys = config->family->keys;
    if (config->heads % config->kv_heads != 0)
        settings_fail(file, PLI_ERROR_FORMAT, "%s (%d) is not a multiple of %s (%d)", keys->heads,
                      config->heads, keys->kv_heads, config->kv_heads);
    if (!keys->head_size && config->width % config->heads != 0)
        settings_fail(file, PLI_ERROR_FORMAT, "%s (%d) is not a multiple of %s (%d)", keys->width,
                      config->width, keys->heads, config->heads);
    if (config->layer_count > MOST_LAYERS)
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "%s is %d, and the limit is %d", keys->layers,
                      config->layer_count, MOST_LAYERS);
    if (config->head_size > MOST_HEAD_SIZE)
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "the head size is %d, and the limit is %d",
                      config->head_size, MOST_HEAD_SIZE);
}

static activation_function *read_activation(const model_family *family, settings_file *file) {
    const char *key = family->keys->activation;
    const char *name = settings_string(file, file->root, key, family->absent.activation);
    for (int i = 0; i < COUNT_OF(activations); i++)
        if (strcmp(activations[i].name, name) == 0) return activations[i].function;
    settings_fail(file, PLI_ERROR_UNSUPPORTED, "%s \"%s\" is not implemented", key, name);
    return NULL;
}

static bool read_bias(settings_file *file, bias_rule rule, const char *key) {
    if (rule == BIAS_IF_CONFIGURED) return settings_flag(file, file->root, key, false);
    return rule == BIAS_ALWAYS;
}

static bool layer_type_slides(settings_file *file, const json_t *type) {
    const char *name = json_is_string(type) ? json_string_value(type) : "";
    if (strcmp(name, "sliding_attention") == 0) return true;
    if (strcmp(name, "full_attention") != 0)
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "layer_types has %s, which is not implemented",
                      json_text_describe(type).text);
    return false;
}

static int read_stray_window(const settings_file *file) {
    const json_t *types = settings_value(file->root, "layer_types");
    bool slides = !types;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *name = json_string_value(json_array_get(types, i));
        slides |= name && strcmp(name, "sliding_attention") == 0;
    }
    int32_t window;
    bool is_given = json_text_int32(json_object_get(file->root, "sliding_window"), &window);
    return slides && is_given && window > 0 ? window : 0;
}

static void read_windows(model_config *config, settings_file *file) {
    const json_t *root = file->root;
    window_rule rule = config->family->window;
    bool gated = rule == WINDOW_IF_ENABLED;
    if (rule == WINDOW_NEVER) config->stray_window = read_stray_window(file);
    if (rule == WINDOW_NEVER || json_is_null(json_object_get(root, "sliding_window")) ||
        (gated && !settings_flag(file, root, "use_sliding_window", false)))
        return;
    int window = settings_int(file, root, "sliding_window", config->family->absent.window, 1);
    int first = gated ? settings_int(file, root, "max_window_layers", QWEN_FULL_LAYERS, 0) : 0;
    const json_t *types = settings_value(root, "layer_types");
    if (types && json_array_size(types) != (size_t)config->layer_count) {
        settings_fail(file, PLI_ERROR_FORMAT, "layer_types must list %d layers, not %zu",
                      config->layer_count, json_array_size(types));
        return;
    }
    for (int i = 0; i < config->layer_count; i++)
        if (types ? layer_type_slides(file, json_array_get(types, (size_t)i)) : i >= first)
            config->layers[i].window = window;
}

static void read_scales(model_config *config, settings_file *file, double rope_gain) {
    const family_keys *keys = config->family->keys;
    double scale = rope_gain * rope_gain; /* it multiplies both q and k */
    if (settings_flag(file, file->root, keys->scale_by_head_size, true))
        scale /= sqrt(config->head_size);
    bool by_layer = settings_flag(file, file->root, keys->scale_by_layer, false);
    for (int i = 0; i < config->layer_count; i++)
        config->layers[i].scale = by_layer ? scale / (i + 1) : scale;
}

/* As an index in Python, a negative id counts from the end. */
static int read_padding_id(const model_config *config, const settings_file *file) {
    int32_t id;
    if (!config->family->padding_row ||
        !json_text_int32(json_object_get(file->root, "pad_token_id"), &id))
        return -1;
    if (id < 0) id += config->vocabulary;
    return id >= 0 && id < config->vocabulary ? id : -1;
}

pli_status model_config_read(model_config *config, settings_file *file, arena *memory) {
    const model_family *family = read_family(file);
    *config = (model_config){.family = family};
    if (!family) return file->status;
    model_config_check_fields(file, family->model_type, file->root);
    check_architectures(family, file);
    read_sizes(config, file);
    check_sizes(config, file);
    TRY(file->status);

    config->epsilon =
        settings_real(file, file->root, family->keys->epsilon, family->absent.epsilon, 0);
    config->padding_id = read_padding_id(config, file);
    config->activation = read_activation(family, file);
    config->tied = settings_flag(file, file->root, "tie_word_embeddings", family->absent.tied);
    config->qkv_bias = read_bias(file, family->qkv_bias, "attention_bias");
    config->out_bias = read_bias(file, family->out_bias, "attention_bias");
    config->mlp_bias = read_bias(file, family->mlp_bias, "mlp_bias");

    double rope_gain = 1;
    if (!family->modules->position_embedding) {
        config->frequencies = ARENA_NEW(memory, float, config->head_size / 2 + 1);
        if (!config->frequencies) return PLI_ERROR_MEMORY;
        rope_gain = rope_settings_read(file, config);
    }
    config->layers = ARENA_NEW(memory, layer_config, config->layer_count);
    if (!config->layers) return PLI_ERROR_MEMORY;
    read_windows(config, file);
    read_scales(config, file, rope_gain);
    return file->status;
}

static int32_t first_listed(const json_t *root) {
    const json_t *value = json_object_get(root, "eos_token_id");
    int32_t id;
    return json_text_int32(json_is_array(value) ? json_array_get(value, 0) : value, &id) ? id : -1;
}

int32_t eos_configured(const json_t *config, const json_t *generation) {
    int32_t id = first_listed(config);
    if (id < 0) id = first_listed(generation);
    const char *type = json_string_value(json_object_get(config, "model_type"));
    const model_family *family = type ? family_find(type) : NULL;
    return id >= 0 ? id : family && family->absent.eos ? family->absent.eos : -1;
}
