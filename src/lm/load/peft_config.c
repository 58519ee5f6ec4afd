/* Reading an adapter's settings as peft does. */
#include "lm/load/peft_config.h"

#include "base/memory.h"
#include "lm/common/json_text.h"
#include "lm/fields/fields.h"
#include "lm/models/adapter.h"
#include "lm/text/tokenizer/pattern.h"

#include <float.h>
#include <string.h>
#include <strings.h>

enum { PEFT_RANK = 8, PEFT_ALPHA = 8 };

static bool is_off(const json_t *value) {
    return !value || json_is_null(value) || json_is_false(value) ||
           (json_is_array(value) && json_array_size(value) == 0) ||
           (json_is_object(value) && json_object_size(value) == 0);
}

/* Whether the whole of a module's name matches three regular expressions, one after the other. */
static bool matches(settings_file *file, const char *key, const char *prefix, const char *regex,
                    const char *suffix, const char *module) {
    text_buffer source = {0};
    pattern compiled = {0};
    pattern_scratch scratch = {0};
    pattern_match match = {0};
    text_printf(&source, "\\A%s(?:%s)%s\\z", prefix, regex, suffix);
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

typedef bool name_test(const char *entry, size_t length, const char *module);

static bool is_whole_name(const char *entry, size_t length, const char *module) {
    return length == strlen(module) && memcmp(entry, module, length) == 0;
}

/* The opposite question to adapter_names_module's: whether the entry ends with the name. */
static bool is_last_part(const char *entry, size_t length, const char *name) {
    (void)length;
    return adapter_names_module(name, strlen(name), entry);
}

/* Whether any name in a list passes the test. */
static bool lists(settings_file *file, const char *key, name_test *test, const char *module) {
    const json_t *list = settings_value(file->root, key);
    bool valid = !list || json_is_array(list), found = false;
    for (size_t i = 0; valid && i < json_array_size(list); i++) {
        const char *entry = json_string_value(json_array_get(list, i));
        valid = entry != NULL;
        found |= valid && test(entry, strlen(entry), module);
    }
    if (!valid)
        settings_fail(file, PLI_ERROR_FORMAT, "%s must be a list of names, not %s", key,
                      json_text_describe(list).text);
    return found;
}

/* A string is a regular expression, in place of a list. */
static bool selects(settings_file *file, const char *key, name_test *test, const char *module) {
    const char *regex = json_string_value(json_object_get(file->root, key));
    return regex ? matches(file, key, "", regex, "", module) : lists(file, key, test, module);
}

/* Whether the word before a block's number is one of layers_pattern, if that has any. */
static bool fits_layers_pattern(settings_file *file, const char *module) {
    static const char key[] = "layers_pattern";
    const json_t *words = json_object_get(file->root, key);
    bool is_list = json_is_array(words);
    if (is_list ? json_array_size(words) == 0 : json_string_length(words) == 0) return true;
    for (size_t i = 0; i < (is_list ? json_array_size(words) : 1); i++) {
        const char *word = json_string_value(is_list ? json_array_get(words, i) : words);
        if (word && matches(file, key, "(?:.*\\.)?", word, "\\.\\d+\\..*", module)) return true;
    }
    return false;
}

static bool selects_layer(settings_file *file, const weight_spec *spec) {
    const json_t *layers = json_object_get(file->root, "layers_to_transform");
    if (is_off(layers)) return true;
    if (spec->layer == NO_LAYER || !fits_layers_pattern(file, spec->module)) return false;
    if (json_is_number(layers)) return json_number_value(layers) == spec->layer;
    for (size_t i = 0; i < json_array_size(layers); i++)
        if (json_number_value(json_array_get(layers, i)) == spec->layer) return true;
    return false;
}

/* With no target_modules, peft adapts the layers that make the queries and the values. */
static bool is_usual_target(const family_modules *modules, const char *module) {
    const char *names[] = {modules->qkv, modules->q, modules->v};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (names[i] && adapter_names_module(names[i], strlen(names[i]), module)) return true;
    return false;
}

static bool is_target(const weight_table *table, settings_file *file, const model_weight *weight) {
    static const char key[] = "target_modules";
    const char *module = weight->spec.module;
    const json_t *targets = settings_value(file->root, key);
    if (selects(file, "exclude_modules", adapter_names_module, module)) return false;
    /* A module that is listed by its whole name is a target in any layer. */
    if (json_is_array(targets) && lists(file, key, is_whole_name, module)) return true;
    if (!selects_layer(file, &weight->spec)) return false;
    if (!targets) return is_usual_target(table->config->family->modules, module);
    if (json_is_string(targets) && strcasecmp(json_string_value(targets), "all-linear") == 0)
        return weight_is_linear(weight);
    return selects(file, key, adapter_names_module, module);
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
        if (matches(file, patterns, "(?:.*\\.)?", regex, "", module))
            return (setting_place){object, regex};
    }
    return (setting_place){file->root, usual};
}

static void read_lora(const weight_table *table, settings_file *file, model_weight *weight) {
    setting_place at = place_of(file, "rank_pattern", "r", weight->spec.module);
    int rank = settings_int(file, at.object, at.key, PEFT_RANK, 1);
    at = place_of(file, "alpha_pattern", "lora_alpha", weight->spec.module);
    double alpha = settings_real(file, at.object, at.key, PEFT_ALPHA, -FLT_MAX);
    weight->lora = adapter_settings(rank, alpha, table->peft.rank_stabilized);
}

bool peft_config_has_task(const settings_file *file, const char *task_type) {
    const char *given = json_string_value(json_object_get(file->root, "task_type"));
    return given && strcmp(given, task_type) == 0;
}

/* A bias follows its module's other weight in the table. */
static void read_weight(const weight_table *table, settings_file *file, model_weight *weight) {
    const char *bias = weight->spec.role == WEIGHT_BIAS ? table->peft.bias : NULL;
    if (lists(file, "modules_to_save", adapter_names_ancestor, weight->spec.module) ||
        (peft_config_has_task(file, "SEQ_CLS") && adapter_classifier_layer(weight->spec.module)) ||
        (bias && (strcmp(bias, "all") == 0 || weight_table_main(table, weight)->lora.rank)))
        weight->copy = COPY_TRAINED;
    else if (weight_takes_lora(weight) && is_target(table, file, weight))
        read_lora(table, file, weight);
}

/* peft knows the tied modules by these names alone, whatever the model calls them. */
static bool names_tied_module(settings_file *file, const char *key) {
    return selects(file, key, is_last_part, "embed_tokens") ||
           selects(file, key, is_last_part, "lm_head");
}

static void read_tying(weight_table *table, settings_file *file) {
    if (!table->peft.ensures_tying ||
        !(names_tied_module(file, "modules_to_save") || names_tied_module(file, "target_modules")))
        return;
    adapter_tie(table);
    if (!table->peft.head_shares_factors) return;
    read_lora(table, file, weight_table_embedding(table));
    read_lora(table, file, weight_table_head(table));
}

static const char *read_bias(settings_file *file) {
    static const char *const words[] = {"all", "lora_only"};
    const char *bias = settings_string(file, file->root, "bias", "none");
    for (int i = 0; i < COUNT_OF(words); i++)
        if (strcmp(bias, words[i]) == 0) return words[i];
    if (strcmp(bias, "none") != 0)
        settings_fail(file, PLI_ERROR_FORMAT, "bias must be none, all or lora_only, not %s",
                      json_text_describe(json_object_get(file->root, "bias")).text);
    return NULL;
}

static bool has_lora(const weight_table *table) {
    for (int i = 0; i < table->uses.count; i++)
        if (table->uses.items[i]->lora.rank) return true;
    return false;
}

/* The method comes first, since another one has many settings of its own. */
static void check_fields(settings_file *file) {
    const char *method = settings_string(file, file->root, "peft_type", NULL);
    if (file->status != PLI_OK) return;
    if (strcmp(method, "LORA") != 0)
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "peft_type is %s, and only LoRA is implemented",
                      json_text_describe(json_object_get(file->root, "peft_type")).text);
    else if (fields_check(&adapter_fields, NULL, file->root) != PLI_OK)
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "%s", pli_last_error());
}

pli_status peft_config_read(weight_table *table, settings_file *file) {
    check_fields(file);
    const char *start = json_string_value(json_object_get(file->root, "init_lora_weights"));
    peft_settings *peft = &table->peft;
    peft->dropout = settings_real(file, file->root, "lora_dropout", 0, 0);
    peft->rank_stabilized = settings_flag(file, file->root, "use_rslora", false);
    peft->freezes_b = start && strcmp(start, "mica") == 0;
    peft->bias = read_bias(file);
    peft->ensures_tying = settings_flag(file, file->root, "ensure_weight_tying", false);
    for (int i = 0; i < table->uses.count && file->status == PLI_OK; i++)
        read_weight(table, file, table->uses.items[i]);
    read_tying(table, file);
    if (!has_lora(table))
        settings_fail(file, PLI_ERROR_FORMAT,
                      "target_modules selects no linear layer or embedding of this %s model",
                      table->config->family->model_type);
    return file->status;
}
