/* An adapter's settings, written for peft. */
#include "lm/load/adapter_files.h"
#include "lm/load/base_model.h"
#include "lm/models/adapter.h"

#include <math.h>
#include <string.h>

/* Takes ownership of the value. */
static bool put(json_t *object, const char *key, json_t *value) {
    return json_object_set_new(object, key, value) == 0;
}

typedef bool weight_test(const model_weight *weight);

static bool has_lora(const model_weight *weight) { return weight->lora.rank > 0; }
static bool is_saved(const model_weight *weight) { return weight->copy == COPY_TRAINED; }

/* The last part of the name, if every module that ends so passes the test, and else all of it. */
static const char *short_name(const weight_table *table, const char *module, weight_test *test) {
    /* peft saves a classifier's layer as one module, and no part of it may be named again. */
    const char *layer = test == is_saved ? adapter_classifier_layer(module) : NULL;
    if (layer) return layer;
    /* The layers of a multimodal model's other parts may have the same names. */
    if (table->config->wrapper) return module;
    const char *dot = strrchr(module, '.'), *last = dot ? dot + 1 : module;
    /* So may an encoder's pooler, which an embedder leaves out. */
    if (table->config->task == TASK_TRUNK && strcmp(last, "dense") == 0) return module;
    for (int i = 0; i < table->uses.count; i++) {
        const model_weight *other = table->uses.items[i];
        if (other->spec.role != WEIGHT_BIAS && !test(other) &&
            adapter_names_module(last, strlen(last), other->spec.module))
            return module;
    }
    return last;
}

static bool add_once(json_t *names, const char *name) {
    for (size_t i = 0; i < json_array_size(names); i++)
        if (strcmp(json_string_value(json_array_get(names, i)), name) == 0) return true;
    return json_array_append_new(names, json_string(name)) == 0;
}

/* Lists the modules that pass the test, if there are any. */
static bool list_modules(json_t *config, const char *key, const weight_table *table,
                         weight_test *test) {
    for (int i = 0; i < table->uses.count; i++) {
        const model_weight *weight = table->uses.items[i];
        if (weight->spec.role == WEIGHT_BIAS || !test(weight)) continue;
        if (!json_object_get(config, key) && !put(config, key, json_array())) return false;
        if (!add_once(json_object_get(config, key), short_name(table, weight->spec.module, test)))
            return false;
    }
    return true;
}

static json_t *number(double value) {
    return value == rint(value) && fabs(value) < INT32_MAX ? json_integer((json_int_t)value)
                                                           : json_real(value);
}

/* The first module sets the usual value, and any that differs gets a pattern. */
static bool add_setting(json_t *config, const char *usual, const char *patterns, const char *module,
                        double value) {
    const json_t *first = json_object_get(config, usual);
    if (!first) return put(config, usual, number(value));
    return json_number_value(first) == value ||
           put(json_object_get(config, patterns), module, number(value));
}

static bool add_sizes(json_t *config, const weight_table *table) {
    for (int i = 0; i < table->uses.count; i++) {
        const model_weight *weight = table->uses.items[i];
        const char *module = weight->spec.module;
        if (has_lora(weight) &&
            !(add_setting(config, "r", "rank_pattern", module, weight->lora.rank) &&
              add_setting(config, "lora_alpha", "alpha_pattern", module, weight->lora.alpha)))
            return false;
    }
    return true;
}

/* Writes only the settings that differ from peft's defaults, since its older versions lack some of
 * them. */
static bool add_training(json_t *config, const weight_table *table) {
    const peft_settings *peft = &table->peft;
    bool ties =
        peft->head_shares_factors || (peft->head_shares_copy && is_saved(weight_table_head(table)));
    return (!peft->dropout || put(config, "lora_dropout", json_real(peft->dropout))) &&
           (!peft->freezes_b || put(config, "init_lora_weights", json_string("mica"))) &&
           (!peft->bias || put(config, "bias", json_string(peft->bias))) &&
           (!ties || put(config, "ensure_weight_tying", json_true()));
}

/* SEQ_CLS says that the adapter has the classifier's layers, so one that lacks them has no type. */
static const char *task_type_of(const weight_table *table) {
    if (table->config->task != TASK_CLASSIFIER)
        return table->config->task == TASK_TRUNK ? "FEATURE_EXTRACTION" : "CAUSAL_LM";
    for (int i = 0; i < table->uses.count; i++)
        if (adapter_classifier_layer(table->uses.items[i]->spec.module) &&
            !is_saved(table->uses.items[i]))
            return NULL;
    return "SEQ_CLS";
}

json_t *adapter_describe(const pli_model *model) {
    const weight_table *table = &model->weights;
    json_t *config =
        json_pack("{ss ss? sb sb s{} s{}}", "peft_type", "LORA", "task_type", task_type_of(table),
                  "fan_in_fan_out", model->config.family->transposed_linear, "use_rslora",
                  table->peft.rank_stabilized, "rank_pattern", "alpha_pattern");
    bool whole = config && base_model_describe(&model->base, config);
    whole = whole && list_modules(config, "target_modules", table, has_lora) &&
            list_modules(config, "modules_to_save", table, is_saved) && add_sizes(config, table) &&
            add_training(config, table);
    if (whole) return config;
    json_decref(config);
    return NULL;
}
