/* Reading an adapter's settings as peft does, and refusing what Pliant would compute differently.
 */
#include "lm/adapter/peft_config.h"

#include "lm/adapter/adapter.h"
#include "lm/json_text.h"
#include "lm/tokenizer/pattern.h"

#include <float.h>
#include <fnmatch.h>

enum { PEFT_RANK = 8, PEFT_ALPHA = 8 };

/* Those that are read below, and those that change no result of a trained adapter. */
static const char *const accepted_keys[] = {"peft_type",
                                            "r",
                                            "lora_alpha",
                                            "use_rslora",
                                            "rank_pattern",
                                            "alpha_pattern",
                                            "target_modules",
                                            "exclude_modules",
                                            "layers_to_transform",
                                            "bias",
                                            "init_lora_weights",
                                            "auto_mapping",
                                            "base_model_name_or_path",
                                            "revision",
                                            "task_type",
                                            "inference_mode",
                                            "peft_version",
                                            "lora_dropout",
                                            "fan_in_fan_out",
                                            "layers_pattern",
                                            "megatron_core",
                                            "qalora_group_size",
                                            "eva_config",
                                            "runtime_config",
                                            "ensure_weight_tying",
                                            NULL};

/* These must be off. The wildcards follow peft's habits, so as to catch newer variants too. Other
 * keys only get a warning, as in peft, since other programs add their own. */
static const char *const variant_keys[] = {"use_*",
                                           "*_config",
                                           "lora_bias",
                                           "modules_to_save",
                                           "layer_replication",
                                           "target_parameters",
                                           "trainable_token_indices",
                                           "alora_*",
                                           NULL};

/* The others, such as PiSSA, OLoRA and LoftQ, also change the model's own weights. */
static const char *const accepted_starts[] = {"gaussian", "eva",  "orthogonal",
                                              "nora",     "mica", NULL};

static bool is_among(const char *word, const char *const *words) {
    while (*words && fnmatch(*words, word, 0) != 0) words++;
    return *words != NULL;
}

static bool is_off(const json_t *value) {
    return !value || json_is_null(value) || json_is_false(value) ||
           (json_is_array(value) && json_array_size(value) == 0) ||
           (json_is_object(value) && json_object_size(value) == 0);
}

static void refuse(settings_file *file, const char *key) {
    settings_fail(file, PLI_ERROR_UNSUPPORTED, "%s is %s, which is not implemented", key,
                  json_text_describe(json_object_get(file->root, key)).text);
}

static void refuse_unimplemented(settings_file *file) {
    json_t *root = file->root, *value;
    if (strcmp(settings_string(file, root, "peft_type", NULL), "LORA") != 0)
        refuse(file, "peft_type");
    if (strcmp(settings_string(file, root, "bias", "none"), "none") != 0) refuse(file, "bias");
    const char *start = json_string_value(json_object_get(root, "init_lora_weights"));
    if (start && !is_among(start, accepted_starts)) refuse(file, "init_lora_weights");
    const char *key;
    json_object_foreach(root, key, value) {
        if (is_off(value) || is_among(key, accepted_keys)) continue;
        if (is_among(key, variant_keys))
            refuse(file, key);
        else if (file->status == PLI_OK)
            pli_report(PLI_LOG_WARNING, "%s: the unknown setting %s is ignored", file->path, key);
    }
}

/* Whether the whole of a module's name matches two regular expressions, one after the other. */
static bool matches(settings_file *file, const char *key, const char *prefix, const char *regex,
                    const char *module) {
    text_buffer source = {0};
    pattern compiled = {0};
    pattern_scratch scratch = {0};
    pattern_match match = {0};
    text_printf(&source, "\\A%s(?:%s)\\z", prefix, regex);
    pli_status status = buffer_status(&source);
    if (status == PLI_OK) status = pattern_from_pcre2(&compiled, text_string(&source));
    if (status == PLI_OK) status = pattern_next(&compiled, span_of(module), &scratch, &match);
    if (status != PLI_OK)
        settings_fail(file, status, "%s has \"%s\": %s", key, regex, pli_last_error());
    pattern_scratch_free(&scratch);
    pattern_free(&compiled);
    text_free(&source);
    return status == PLI_OK && match.found;
}

/* A string is a regular expression, and a list has the ends of names. */
static bool selects(settings_file *file, const char *key, const char *module) {
    const json_t *value = settings_value(file->root, key);
    if (!value) return false;
    const char *regex = json_string_value(value);
    if (regex) return strcmp(regex, "all-linear") == 0 || matches(file, key, "", regex, module);
    bool valid = json_is_array(value), found = false;
    for (size_t i = 0; valid && i < json_array_size(value); i++) {
        const char *target = json_string_value(json_array_get(value, i));
        valid = target != NULL;
        found |= valid && adapter_names_module(target, strlen(target), module);
    }
    if (!valid) settings_fail(file, PLI_ERROR_FORMAT, "%s must be a string or a list of them", key);
    return found;
}

static bool selects_layer(const settings_file *file, int layer) {
    const json_t *layers = json_object_get(file->root, "layers_to_transform");
    if (is_off(layers)) return true;
    if (json_is_number(layers)) return json_number_value(layers) == layer;
    for (size_t i = 0; i < json_array_size(layers); i++)
        if (json_number_value(json_array_get(layers, i)) == layer) return true;
    return false;
}

typedef struct {
    const json_t *object;
    const char *key;
} setting_place;

/* Where a module's value is: under the first of the patterns that ends its name, else at `usual`.
 */
static setting_place place_of(settings_file *file, const char *patterns, const char *usual,
                              const char *module) {
    json_t *object = settings_value(file->root, patterns), *value;
    if (!is_off(object) && !json_is_object(object))
        settings_fail(file, PLI_ERROR_FORMAT, "%s must be an object", patterns);
    const char *regex;
    json_object_foreach(object, regex, value) {
        if (matches(file, patterns, "(?:.*\\.)?", regex, module))
            return (setting_place){object, regex};
    }
    return (setting_place){file->root, usual};
}

static void read_weight(const weight_table *table, settings_file *file, model_weight *weight) {
    const char *module = weight->spec.module;
    if (!selects(file, "target_modules", module) || selects(file, "exclude_modules", module) ||
        !selects_layer(file, weight->spec.layer))
        return;
    setting_place at = place_of(file, "rank_pattern", "r", module);
    int rank = settings_int(file, at.object, at.key, PEFT_RANK, 1);
    at = place_of(file, "alpha_pattern", "lora_alpha", module);
    double alpha = settings_real(file, at.object, at.key, PEFT_ALPHA, -FLT_MAX);
    weight->lora = adapter_settings(rank, alpha, table->rank_stabilized);
}

pli_status peft_config_read(weight_table *table, settings_file *file) {
    refuse_unimplemented(file);
    table->rank_stabilized = settings_flag(file, file->root, "use_rslora", false);
    const char *start = json_string_value(json_object_get(file->root, "init_lora_weights"));
    table->peft = (peft_training){settings_real(file, file->root, "lora_dropout", 0, 0),
                                  .freezes_b = start && strcmp(start, "mica") == 0};
    for (int i = 0; i < table->weights.count && file->status == PLI_OK; i++)
        if (weight_is_adaptable(table->weights.items[i]))
            read_weight(table, file, table->weights.items[i]);
    if (weight_table_adapter_parameters(table) == 0)
        settings_fail(file, PLI_ERROR_FORMAT,
                      "target_modules selects no linear layer in the blocks of this %s model",
                      table->config->family->model_type);
    return file->status;
}
