/* New adapters, and merging an adapter into the weights. */
#include "lm/adapter/adapter.h"

#include "base/options.h"
#include "lm/initial_weights.h"

#include <math.h>
#include <string.h>

enum { DEFAULT_RANK = 8 };

pli_status adapter_check_vacant(const pli_model *model, const char *function) {
    TRY(model_check_idle(model, function));
    if (!adapter_is_present(model)) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "the model has an adapter already, and cannot take another");
}

lora_settings adapter_settings(int rank, double alpha, bool rank_stabilized) {
    return (lora_settings){rank, alpha, alpha / (rank_stabilized ? sqrt(rank) : rank)};
}

/* A store forgets no name, but an empty tensor takes no room. */
static void remove_adapter(weight_table *table) {
    for (int i = 0; i < table->weights.count; i++) {
        model_weight *weight = table->weights.items[i];
        for (int which = 0; which < LORA_FACTORS && weight->lora.rank; which++) {
            lora_factor factor = weight_lora_factor(table, weight, which);
            if (pli_store_has(table->store, factor.name))
                pli_store_resize(table->store, factor.name, 0);
        }
        weight->lora = (lora_settings){0};
    }
    table->rank_stabilized = false;
    table->peft = (peft_training){0};
}

pli_status adapter_conclude(pli_model *model, pli_status status) {
    if (status == PLI_OK)
        model_forget_program(model);
    else
        remove_adapter(&model->weights);
    return status;
}

bool adapter_names_module(const char *target, size_t length, const char *module) {
    size_t module_length = strlen(module);
    if (length > module_length) return false;
    const char *end = module + module_length - length;
    return memcmp(end, target, length) == 0 && (end == module || end[-1] == '.');
}

/* ---- New adapters ---- */

static pli_status refuse_target(const weight_table *table, const char *target, size_t length) {
    text_buffer known = {0};
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        if (weight_is_adaptable(weight) && weight->spec.layer == 0)
            text_printf(&known, "%s%s", known.length ? ", " : "",
                        strstr(weight->spec.module, ".0.") + strlen(".0."));
    }
    pli_fail(PLI_ERROR_ARGUMENT,
             "the LoRA target \"%.*s\" is no linear layer of a block; those are %s", (int)length,
             target, text_string(&known));
    text_free(&known);
    return PLI_ERROR_ARGUMENT;
}

static pli_status mark_target(weight_table *table, const char *target, size_t length,
                              lora_settings settings) {
    bool all = adapter_names_module(target, length, "all-linear"), found = false;
    for (int i = 0; i < table->weights.count; i++) {
        model_weight *weight = table->weights.items[i];
        if (!weight_is_adaptable(weight) ||
            !(all || adapter_names_module(target, length, weight->spec.module)))
            continue;
        weight->lora = settings;
        found = true;
    }
    return found ? PLI_OK : refuse_target(table, target, length);
}

static pli_status add(weight_table *table, const pli_adapter_options *options) {
    int rank = options->rank ? options->rank : DEFAULT_RANK;
    lora_settings settings = adapter_settings(rank, options->alpha ? options->alpha : rank, false);
    table->peft.dropout = options->dropout;
    const char *target = options->targets ? options->targets : "all-linear";
    do {
        size_t length = strcspn(target, ", ");
        TRY(mark_target(table, target, length, settings));
        target += length + strspn(target + length, ", ");
    } while (*target);
    for (int i = 0; i < table->weights.count; i++)
        if (table->weights.items[i]->lora.rank)
            TRY(initial_weights_adapt(table, table->weights.items[i], options->seed));
    return PLI_OK;
}

pli_status pli_model_add_adapter(pli_model *model, const pli_adapter_options *options) {
    pli_adapter_options ours;
    TRY(options_read(&ours, sizeof ours, options, "pli_adapter_options"));
    TRY(adapter_check_vacant(model, "pli_model_add_adapter"));
    if (ours.rank < 0 || ours.alpha < 0 || !isfinite(ours.alpha))
        return FAIL(PLI_ERROR_ARGUMENT, "an adapter's rank (%d) and alpha (%g) must be above 0",
                    ours.rank, ours.alpha);
    if (!(ours.dropout >= 0 && ours.dropout < 1))
        return FAIL(PLI_ERROR_ARGUMENT, "an adapter's dropout must be from 0 to below 1, not %g",
                    ours.dropout);
    return adapter_conclude(model, add(&model->weights, &ours));
}

/* ---- Merging ---- */

/* sum [rows, columns] += scale * left [rows, rank] * right [rank, columns]. The factors may be
 * stored transposed, and so have a stride for each axis. */
static void add_product(const pli_tensor *sum, float scale, int rank, const float *left,
                        const int64_t left_strides[2], const float *right,
                        const int64_t right_strides[2]) {
    int64_t rows = sum->shape[0], columns = sum->shape[1];
    float *values = sum->data;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++) {
            const float *x = left + row * left_strides[0], *y = right + column * right_strides[1];
            float product = 0;
            for (int k = 0; k < rank; k++)
                product += x[k * left_strides[1]] * y[k * right_strides[0]];
            values[row * columns + column] += scale * product;
        }
}

/* Taking the views is all that can fail, and they last, so a second call cannot. */
static pli_status merge_weight(weight_table *table, const model_weight *weight, bool for_real) {
    pli_tensor sum, a, b;
    TRY(pli_store_view(table->store, weight->spec.name, &sum));
    TRY(pli_store_view(table->store, weight_lora_factor(table, weight, LORA_A).name, &a));
    TRY(pli_store_view(table->store, weight_lora_factor(table, weight, LORA_B).name, &b));
    pli_store_end_view(table->store, weight->spec.name); /* no program runs meanwhile */
    if (!for_real) return PLI_OK;
    int rank = weight->lora.rank;
    float scale = (float)weight->lora.scale;
    int64_t in = a.shape[1];
    if (table->config->family->transposed_linear)
        add_product(&sum, scale, rank, a.data, (int64_t[]){1, in}, b.data, (int64_t[]){1, rank});
    else
        add_product(&sum, scale, rank, b.data, (int64_t[]){rank, 1}, a.data, (int64_t[]){in, 1});
    return PLI_OK;
}

static pli_status merge_weights(weight_table *table, bool for_real) {
    for (int i = 0; i < table->weights.count; i++)
        if (table->weights.items[i]->lora.rank)
            TRY(merge_weight(table, table->weights.items[i], for_real));
    return PLI_OK;
}

pli_status pli_model_merge_adapter(pli_model *model) {
    TRY(model_check_idle(model, "pli_model_merge_adapter"));
    if (!adapter_is_present(model))
        return FAIL(PLI_ERROR_ARGUMENT, "the model has no adapter to merge");
    TRY(model_widen(model));
    TRY(merge_weights(&model->weights, false));
    TRY(merge_weights(&model->weights, true));
    remove_adapter(&model->weights);
    model_forget_program(model);
    return PLI_OK;
}
