/* An adapter's settings, written for peft. */
#include "lm/adapter/adapter.h"
#include "lm/adapter/files.h"

#include <math.h>
#include <string.h>

/* Takes the value. */
static bool put(json_t *object, const char *key, json_t *value) {
    return json_object_set_new(object, key, value) == 0;
}

/* The last part of the name, if every module that ends so is adapted, and else all of it. */
static const char *target_name(const weight_table *table, const model_weight *weight) {
    const char *last = strrchr(weight->spec.module, '.') + 1;
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *other = table->weights.items[i];
        if (weight_is_adaptable(other) && !other->lora.rank &&
            adapter_names_module(last, strlen(last), other->spec.module))
            return weight->spec.module;
    }
    return last;
}

static bool add_target(json_t *targets, const char *name) {
    for (size_t i = 0; i < json_array_size(targets); i++)
        if (strcmp(json_string_value(json_array_get(targets, i)), name) == 0) return true;
    return json_array_append_new(targets, json_string(name)) == 0;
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

json_t *adapter_describe(const pli_model *model) {
    const weight_table *table = &model->weights;
    json_t *config =
        json_pack("{ss ss sb sb s[] s{} s{}}", "peft_type", "LORA", "task_type", "CAUSAL_LM",
                  "fan_in_fan_out", model->config.family->transposed_linear, "use_rslora",
                  table->rank_stabilized, "target_modules", "rank_pattern", "alpha_pattern");
    bool whole = config && base_model_describe(&model->base, config);
    if (whole && table->peft.dropout)
        whole = put(config, "lora_dropout", json_real(table->peft.dropout));
    if (whole && table->peft.freezes_b)
        whole = put(config, "init_lora_weights", json_string("mica"));
    for (int i = 0; whole && i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        const char *module = weight->spec.module;
        whole =
            !weight->lora.rank ||
            (add_target(json_object_get(config, "target_modules"), target_name(table, weight)) &&
             add_setting(config, "r", "rank_pattern", module, weight->lora.rank) &&
             add_setting(config, "lora_alpha", "alpha_pattern", module, weight->lora.alpha));
    }
    if (whole) return config;
    json_decref(config);
    return NULL;
}
