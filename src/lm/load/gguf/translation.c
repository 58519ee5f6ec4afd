/* Reading an architecture's keys, and translating those that all architectures share. */
#include "lm/load/gguf/translation.h"

#include "base/error.h"

#include <math.h>

/* ---- Reading and writing settings ---- */

const char *gguf_key_name(gguf_translation *work, const char *ending) {
    snprintf(work->key, sizeof work->key, "%s.%s", work->prefix, ending);
    return work->key;
}

const char *gguf_key(gguf_translation *work, const char *ending) {
    json_object_del(work->unread, gguf_key_name(work, ending));
    return work->key;
}

int gguf_size(gguf_translation *work, const char *ending, int fallback) {
    bool required = fallback < 0;
    int stated =
        settings_int(work->metadata, work->metadata->root, gguf_key(work, ending), 0, required);
    return stated ? stated : fallback;
}

double gguf_real(gguf_translation *work, const char *ending, double fallback) {
    return settings_real(work->metadata, work->metadata->root, gguf_key(work, ending), fallback, 0);
}

bool gguf_flag(gguf_translation *work, const char *ending, bool absent) {
    return settings_flag(work->metadata, work->metadata->root, gguf_key(work, ending), absent);
}

void gguf_check_memory(gguf_translation *work, bool had_memory) {
    if (!had_memory && work->metadata->status == PLI_OK)
        work->metadata->status = mem_fail(sizeof(json_t));
}

void gguf_put(gguf_translation *work, const char *name, json_t *value) {
    if (name)
        gguf_check_memory(work, json_object_set_new(work->config, name, value) == 0);
    else
        json_decref(value);
}

bool gguf_has_tensor(const gguf_translation *work, const char *name) {
    return gguf_parts_find(work->parts, name) != NULL;
}

void gguf_require_size(gguf_translation *work, const char *ending, int value, const char *reason) {
    int stated = gguf_size(work, ending, value);
    if (stated != value)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED, "%s is %d, not %d: %s", work->key,
                      stated, value, reason);
}

/* ---- Settings for each layer ---- */

gguf_array gguf_layer_list(gguf_translation *work, const char *ending) {
    if (!json_is_array(json_object_get(work->metadata->root, gguf_key_name(work, ending))))
        return (gguf_array){0};
    gguf_array list = gguf_file_array(work->parts->files[0], gguf_key(work, ending), false);
    int blocks = work->layers + work->draft_layers;
    if (list.count == (size_t)blocks) return list;
    settings_fail(work->metadata, PLI_ERROR_FORMAT, "%s must list %d layers, not %zu", work->key,
                  blocks, list.count);
    return (gguf_array){0};
}

void gguf_put_pattern(gguf_translation *work, const char *name, gguf_array list, int period,
                      json_t *if_set, json_t *if_zero) {
    json_t *pattern = json_array();
    for (int i = 0; i < work->layers && work->metadata->status == PLI_OK; i++) {
        bool is_set = list.count ? gguf_array_number(list, (size_t)i) != 0
                                 : period == 0 || (i + 1) % period != 0;
        gguf_check_memory(work, json_array_append(pattern, is_set ? if_set : if_zero) == 0);
    }
    json_decref(if_set);
    json_decref(if_zero);
    gguf_put(work, name, pattern);
}

/* A size that may be listed for each layer, with 0 for a layer that lacks the part. */
static int size_in_layers(gguf_translation *work, const char *ending, int fallback) {
    gguf_array list = gguf_layer_list(work, ending);
    if (!list.count) return gguf_size(work, ending, fallback);
    double found = 0;
    for (size_t i = 0; i < list.count; i++) {
        double size = gguf_array_number(list, i);
        if (!(size >= 0 && size <= INT32_MAX && size == floor(size)))
            settings_fail(work->metadata, PLI_ERROR_FORMAT, "%s must list whole numbers",
                          work->key);
        else if (size && found && size != found)
            settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                          "%s has %g and %g: layers of different sizes are not implemented",
                          work->key, found, size);
        else if (size)
            found = size;
    }
    return found ? (int)found : fallback;
}

/* ---- The model ---- */

static int vocabulary_size(gguf_translation *work) {
    const gguf_tensor *embedding = gguf_parts_find(work->parts, "token_embd.weight");
    if (embedding)
        return gguf_size(work, "vocab_size", (int)fmin((double)embedding->sizes[1], INT32_MAX));
    settings_fail(work->metadata, PLI_ERROR_FORMAT, "the model lacks the tensor token_embd.weight");
    return 1;
}

/* Listing the model's weights takes time for each layer, which the file must be large enough to
 * justify. */
static void read_layers(gguf_translation *work) {
    int blocks = gguf_size(work, "block_count", -1), tensors = 0;
    for (int i = 0; i < work->parts->count; i++) tensors += work->parts->files[i]->tensor_count;
    if (blocks > tensors)
        settings_fail(work->metadata, PLI_ERROR_FORMAT, "%s is %d, but there are only %d tensors",
                      work->key, blocks, tensors);
    int drafts = gguf_size(work, "nextn_predict_layers", 0);
    if (drafts >= blocks)
        settings_fail(work->metadata, PLI_ERROR_FORMAT, "%s is %d, which leaves no layers",
                      work->key, drafts);
    if (work->metadata->status != PLI_OK) return;
    work->layers = blocks - drafts;
    work->draft_layers = drafts;
}

static void translate_heads(gguf_translation *work, const family_keys *keys) {
    int heads = work->heads = gguf_size(work, "attention.head_count", -1);
    int head_size = work->width / heads;
    const char *reason = "this architecture has no other";
    if (keys->head_size)
        head_size = gguf_size(work, "attention.key_length", head_size);
    else
        gguf_require_size(work, "attention.key_length", head_size, reason);
    if (keys->kv_heads)
        gguf_put(work, keys->kv_heads,
                 json_integer(size_in_layers(work, "attention.head_count_kv", heads)));
    else
        gguf_require_size(work, "attention.head_count_kv", heads, reason);
    gguf_require_size(work, "attention.value_length", head_size,
                      "values of another size than keys are not implemented");
    if (head_size > MOST_HEAD_SIZE)
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED,
                      "the head size is %d, and the limit is %d", head_size, MOST_HEAD_SIZE);
    gguf_put(work, keys->heads, json_integer(heads));
    gguf_put(work, keys->head_size, json_integer(head_size));
    work->head_size = head_size;
}

void gguf_translate_sizes(gguf_translation *work, const char *model_type, const char *class_name) {
    const model_family *family = family_find(model_type);
    const family_keys *keys = family->keys;
    if (!gguf_flag(work, "attention.causal", true))
        settings_fail(work->metadata, PLI_ERROR_UNSUPPORTED, "%s = false is not implemented",
                      work->key);
    int vocabulary = vocabulary_size(work);
    work->positions = gguf_size(work, "context_length", -1);
    work->width = gguf_size(work, "embedding_length", -1);
    read_layers(work);
    work->mlp_width = size_in_layers(work, "feed_forward_length", -1);
    gguf_put(work, "model_type", json_string(model_type));
    gguf_put(work, "architectures", json_pack("[s]", class_name));
    gguf_put(work, keys->positions, json_integer(work->positions));
    gguf_put(work, keys->width, json_integer(work->width));
    gguf_put(work, keys->layers, json_integer(work->layers));
    gguf_put(work, keys->mlp_width, json_integer(work->mlp_width));
    const char *epsilon = family->norm == NORM_LAYER ? "attention.layer_norm_epsilon"
                                                     : "attention.layer_norm_rms_epsilon";
    gguf_put(work, keys->epsilon, json_real(gguf_real(work, epsilon, -1)));
    translate_heads(work, keys);
    gguf_put(work, "vocab_size", json_integer(vocabulary));
    /* transformers refuses a family's usual padding token if the vocabulary lacks it. */
    if (family->absent.padding_id >= vocabulary) gguf_put(work, "pad_token_id", json_null());
    gguf_put(work, "tie_word_embeddings", json_boolean(!gguf_has_tensor(work, "output.weight")));
}

void gguf_translate_like_llama(gguf_translation *work, const char *model_type,
                               const char *class_name) {
    gguf_translate_sizes(work, model_type, class_name);
    gguf_translate_rope(work, false);
    gguf_put(work, "attention_bias", json_boolean(gguf_has_tensor(work, "blk.0.attn_q.bias")));
    gguf_put(work, "mlp_bias", json_boolean(gguf_has_tensor(work, "blk.0.ffn_up.bias")));
}
