/* Reading config.json as transformers does, and refusing what Pliant would compute differently. */
#include "lm/network/config.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/common/json_text.h"
#include "lm/common/words.h"
#include "lm/fields/fields.h"
#include "lm/network/blocks.h"
#include "pliant_nn.h"

#include <ctype.h>
#include <fnmatch.h>
#include <math.h>
#include <string.h>

enum { MOST_LAYERS = 4096 };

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

void *model_config_allocate(model_config *config, settings_file *file, size_t bytes) {
    void *block = ARENA_NEW(config->memory, max_align_t, bytes / sizeof(max_align_t) + 1);
    if (!block && file->status == PLI_OK) file->status = PLI_ERROR_MEMORY;
    return block;
}

/* ---- The task ---- */

/* Whether a class is the family's body with no head, as GPT2Model and XLMRobertaModel are. */
static bool is_body(const model_family *family, const char *architecture) {
    for (const char *letter = family->model_type; *letter; letter++) {
        while (*architecture == '_') architecture++;
        if (isalnum(*letter) && tolower((unsigned char)*architecture++) != *letter) return false;
    }
    return strcmp(architecture, "Model") == 0;
}

/* A decoder's body is a language model too if its embeddings are tied. An encoder's other heads
 * are left out, as sentence-transformers leaves them out. */
static bool find_task(const model_family *family, const char *architecture, model_task *task) {
    static const char *const language_models[] = {"*ForCausalLM", "*LMHead*", "*DoubleHeadsModel"};
    static const char *const encoders[] = {"*ForMaskedLM", "*ForPreTraining",
                                           "*ForTokenClassification", "*ForQuestionAnswering"};
    if (fnmatch("*ForSequenceClassification", architecture, 0) == 0) {
        *task = TASK_CLASSIFIER;
        return true;
    }
    *task = family->encoder ? TASK_TRUNK : TASK_LANGUAGE_MODEL;
    if (is_body(family, architecture)) return true;
    return family->encoder ? matches_any(architecture, encoders, COUNT_OF(encoders))
                           : matches_any(architecture, language_models, COUNT_OF(language_models));
}

static void read_task(model_config *config, settings_file *file) {
    const json_t *names = json_object_get(file->root, "architectures");
    const char *name = NULL;
    config->task = config->family->encoder ? TASK_TRUNK : TASK_LANGUAGE_MODEL;
    for (size_t i = 0; i < json_array_size(names); i++) {
        name = json_string_value(json_array_get(names, i));
        if (name && find_task(config->family, name, &config->task)) {
            config->may_lack_head = is_body(config->family, name);
            return;
        }
    }
    if (name)
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "architectures has %s, which is not implemented",
                      name);
}

static int read_labels(settings_file *file) {
    size_t named = json_object_size(settings_value(file->root, "id2label"));
    return settings_int(file, file->root, "num_labels", named ? (int)named : 2, 1);
}

/* ---- Sizes ---- */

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
    config->vocabulary = read_size(file, "vocab_size", family->absent.vocabulary, 0);
    config->positions = read_size(file, size_key(file, keys->positions, "max_position_embeddings"),
                                  family->absent.positions, 0);
    config->width =
        read_size(file, size_key(file, keys->width, "hidden_size"), family->absent.width, 0);
    config->layer_count = read_size(file, size_key(file, keys->layers, "num_hidden_layers"),
                                    family->absent.layers, 0);
    config->heads = read_size(file, size_key(file, keys->heads, "num_attention_heads"),
                              family->absent.heads, 0);
    int64_t mlp_width = (int64_t)family->absent.mlp_ratio * config->width;
    config->mlp_width = read_size(file, keys->mlp_width, family->absent.mlp_width,
                                  (int)fmin((double)mlp_width, INT32_MAX));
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

/* ---- The rest ---- */

activation_function *model_config_activation(settings_file *file, const char *key,
                                             const char *absent) {
    const char *name = settings_string(file, file->root, key, absent);
    for (int i = 0; i < COUNT_OF(activations); i++)
        if (strcmp(activations[i].name, name) == 0) return activations[i].function;
    settings_fail(file, PLI_ERROR_UNSUPPORTED, "%s \"%s\" is not implemented", key, name);
    return NULL;
}

/* As an index in Python, a negative id counts from the end. */
static int read_padding_id(const model_config *config, const settings_file *file) {
    const model_family *family = config->family;
    const json_t *given = json_object_get(file->root, "pad_token_id");
    int32_t id = family->absent.padding_id;
    if (!family->padding_row ||
        !(given ? json_text_int32(given, &id) : family->absent.has_padding_id))
        return -1;
    if (id < 0) id += config->vocabulary;
    return id >= 0 && id < config->vocabulary ? id : -1;
}

pli_status model_config_read(model_config *config, settings_file *file, arena *memory) {
    const multimodal_wrapper *wrapper = multimodal_unwrap(file);
    const model_family *family = read_family(file);
    *config = (model_config){.family = family,
                             .wrapper = wrapper,
                             .generates_wrapped = wrapper && wrapper->loads_whole,
                             .memory = memory,
                             .embedding_scale = 1,
                             .residual_scale = 1,
                             .logit_scale = 1};
    if (!family) return file->status;
    model_config_check_fields(file, family->model_type, file->root);
    read_task(config, file);
    read_sizes(config, file);
    check_sizes(config, file);
    TRY(file->status);

    const family_keys *keys = family->keys;
    config->epsilon = settings_real(file, file->root, keys->epsilon, family->absent.epsilon, 0);
    config->padding_id = read_padding_id(config, file);
    config->activation = model_config_activation(file, keys->activation, family->absent.activation);
    if (config->task == TASK_CLASSIFIER) config->labels = read_labels(file);
    if (!json_text_int32(json_object_get(file->root, "pad_token_id"), &config->unclassified_id))
        config->unclassified_id = config->padding_id;
    if (config->task == TASK_LANGUAGE_MODEL)
        config->tied = settings_flag(file, file->root, "tie_word_embeddings", family->absent.tied);

    config->layers = ARENA_NEW(memory, layer_config, config->layer_count);
    if (!config->layers) return PLI_ERROR_MEMORY;
    for (int i = 0; i < config->layer_count; i++)
        config->layers[i] =
            (layer_config){attention_block, mlp_block, .scale = 1 / sqrt(config->head_size)};
    family->configure(config, file);
    return file->status;
}

static int32_t first_listed(const json_t *root) {
    const json_t *value = json_object_get(root, "eos_token_id");
    int32_t id;
    return json_text_int32(json_is_array(value) ? json_array_get(value, 0) : value, &id) ? id : -1;
}

int32_t eos_configured(const json_t *config, const json_t *generation) {
    int32_t id = first_listed(config);
    if (id < 0) id = first_listed(json_object_get(config, "text_config"));
    if (id < 0) id = first_listed(generation);
    const char *type = json_string_value(json_object_get(config, "model_type"));
    const model_family *family = type ? family_find(type) : NULL;
    return id >= 0 ? id : family && family->absent.eos ? family->absent.eos : -1;
}
