/* What all adapters share, and making a new one. */
#include "lm/models/adapter.h"

#include "base/memory.h"
#include "base/options.h"
#include "lm/models/initial_weights.h"

#include <math.h>
#include <string.h>

enum { DEFAULT_RANK = 8 };

pli_status adapter_check_absent(const pli_model *model, const char *function) {
    TRY(model_check_idle(model, function));
    if (!adapter_is_present(model)) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "the model has an adapter already, and cannot take another");
}

lora_settings adapter_settings(int rank, double alpha, bool rank_stabilized) {
    return (lora_settings){rank, alpha, alpha / (rank_stabilized ? sqrt(rank) : rank)};
}

/* A store cannot remove a name, so the tensors are emptied instead. */
void adapter_remove(pli_model *model) {
    weight_table *table = &model->weights;
    adapter_tensor tensor;
    for (int place = 0; weight_table_next_adapter_tensor(table, &place, &tensor);)
        if (pli_store_has(table->store, tensor.stored.text))
            pli_store_resize(table->store, tensor.stored.text, 0);
    for (int i = 0; i < table->uses.count; i++) {
        table->uses.items[i]->lora = (lora_settings){0};
        table->uses.items[i]->copy = COPY_NONE;
    }
    table->peft = (peft_settings){0};
    model->config.vocabulary = (int)weight_table_embedding(table)->spec.shape[0];
}

pli_status adapter_keep_or_remove(pli_model *model, pli_status status) {
    if (status == PLI_OK)
        model_forget_program(model);
    else
        adapter_remove(model);
    return status;
}

static bool ends_name(const char *target, size_t length, const char *name, size_t name_length) {
    if (length > name_length) return false;
    const char *start = name + name_length - length;
    return memcmp(start, target, length) == 0 && (start == name || start[-1] == '.');
}

bool adapter_names_module(const char *target, size_t length, const char *module) {
    return ends_name(target, length, module, strlen(module));
}

bool adapter_names_ancestor(const char *target, size_t length, const char *module) {
    for (const char *dot = module; (dot = strchr(dot, '.')); dot++)
        if (ends_name(target, length, module, (size_t)(dot - module))) return true;
    return adapter_names_module(target, length, module);
}

const char *adapter_classifier_layer(const char *module) {
    static const char *const layers[] = {"classifier", "pre_classifier", "score"};
    for (int i = 0; i < COUNT_OF(layers); i++)
        if (adapter_names_ancestor(layers[i], strlen(layers[i]), module)) return layers[i];
    return NULL;
}

void adapter_tie(weight_table *table) {
    model_weight *embedding = weight_table_embedding(table), *head = weight_table_head(table);
    if (!table->config->tied) return;
    if (embedding->copy == COPY_TRAINED || head->copy == COPY_TRAINED) {
        embedding->copy = head->copy = COPY_TRAINED;
        embedding->lora = head->lora = (lora_settings){0};
        table->peft.head_shares_copy = true;
    } else if (embedding->lora.rank || head->lora.rank) {
        if (!embedding->lora.rank) embedding->lora = head->lora;
        if (!head->lora.rank) head->lora = embedding->lora;
        table->peft.head_shares_factors = true;
    }
}

pli_status adapter_copy_base(pli_model *model, const adapter_tensor *copy) {
    return model_copy_tensor(model, weight_base_name(&model->weights, copy->weight),
                             copy->stored.text, PLI_NO_DTYPE);
}

pli_status adapter_widen(pli_model *model) {
    adapter_tensor tensor;
    for (int place = 0; weight_table_next_adapter_tensor(&model->weights, &place, &tensor);)
        if (tensor.part == ADAPTER_COPY && tensor.weight->copy == COPY_TRAINED)
            TRY(model_widen_tensor(model, tensor.stored.text));
    return PLI_OK;
}

/* ---- New adapters ---- */

/* The message lists the modules of one block and those outside the blocks. */
static pli_status refuse_name(const weight_table *table, const char *what, const char *name,
                              size_t length, bool for_lora) {
    const char *base = network_module_base(table->config);
    text_buffer known = {0};
    for (int i = 0; i < table->uses.count; i++) {
        const weight_spec *spec = &table->uses.items[i]->spec;
        if (spec->layer > 0 || spec->role == WEIGHT_BIAS) continue;
        if (for_lora && !weight_takes_lora(table->uses.items[i])) continue;
        const char *end = spec->module;
        if (strncmp(end, base, strlen(base)) == 0) end += strlen(base);
        if (spec->layer == 0) end = strstr(end, ".0.") + strlen(".0.");
        text_printf(&known, "%s%s", known.length ? ", " : "", end);
    }
    pli_fail(PLI_ERROR_ARGUMENT, "the %s \"%.*s\" is none of this model's, which are %s", what,
             (int)length, name, text_string(&known));
    text_free(&known);
    return PLI_ERROR_ARGUMENT;
}

static pli_status mark_saved(weight_table *table, const char *name, size_t length,
                             const pli_adapter_options *options) {
    (void)options;
    bool found = false;
    for (int i = 0; i < table->uses.count; i++) {
        model_weight *weight = table->uses.items[i];
        if (!adapter_names_ancestor(name, length, weight->spec.module)) continue;
        if (weight->spec.role == WEIGHT_EXPERTS || weight->spec.role == WEIGHT_ROUTER)
            return FAIL(PLI_ERROR_UNSUPPORTED,
                        "the module to save \"%.*s\" has experts or their router, which an adapter "
                        "cannot hold; train the whole model",
                        (int)length, name);
        weight->copy = COPY_TRAINED;
        found = true;
    }
    return found ? PLI_OK : refuse_name(table, "module to save", name, length, false);
}

static pli_status mark_target(weight_table *table, const char *name, size_t length,
                              const pli_adapter_options *options) {
    int rank = options->rank ? options->rank : DEFAULT_RANK, named = 0, marked = 0;
    bool all = adapter_names_module(name, length, "all-linear");
    for (int i = 0; i < table->uses.count; i++) {
        model_weight *weight = table->uses.items[i];
        bool is_named = all ? weight_is_linear(weight)
                            : adapter_names_module(name, length, weight->spec.module);
        if (!is_named || !weight_takes_lora(weight)) continue;
        named++;
        if (weight->copy) continue;
        weight->lora = adapter_settings(rank, options->alpha ? options->alpha : rank, false);
        marked++;
    }
    if (!named) return refuse_name(table, "LoRA target", name, length, true);
    if (marked) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "the LoRA target \"%.*s\" is a module to save, and a module cannot be both",
                (int)length, name);
}

typedef pli_status mark_function(weight_table *table, const char *name, size_t length,
                                 const pli_adapter_options *options);

static pli_status mark_each(weight_table *table, const char *names, mark_function *mark,
                            const pli_adapter_options *options) {
    do {
        size_t length = strcspn(names, ", ");
        TRY(mark(table, names, length, options));
        names += length + strspn(names + length, ", ");
    } while (*names);
    return PLI_OK;
}

static pli_status add(pli_model *model, const pli_adapter_options *options) {
    weight_table *table = &model->weights;
    table->peft.dropout = options->dropout;
    for (int i = 0; model->config.task == TASK_CLASSIFIER && i < table->uses.count; i++) {
        model_weight *weight = table->uses.items[i];
        if (weight->is_drawn || adapter_classifier_layer(weight->spec.module))
            weight->copy = COPY_TRAINED;
    }
    if (options->modules_to_save && *options->modules_to_save)
        TRY(mark_each(table, options->modules_to_save, mark_saved, options));
    /* The copies are tied first, so that LoRA on one of two modules that share a copy is refused.
     */
    if (options->ensure_weight_tying) adapter_tie(table);
    TRY(mark_each(table, options->targets ? options->targets : "all-linear", mark_target, options));
    if (options->ensure_weight_tying) adapter_tie(table);
    adapter_tensor tensor;
    for (int place = 0; weight_table_next_adapter_tensor(table, &place, &tensor);)
        if (!tensor.shared)
            TRY(tensor.part == ADAPTER_COPY
                    ? adapter_copy_base(model, &tensor)
                    : initial_weights_factor(table, &tensor, options->seed));
    return PLI_OK;
}

pli_status pli_model_add_adapter(pli_model *model, const pli_adapter_options *options) {
    pli_adapter_options ours;
    TRY(options_read(&ours, sizeof ours, options, "pli_adapter_options"));
    TRY(adapter_check_absent(model, "pli_model_add_adapter"));
    if (ours.rank < 0 || ours.alpha < 0 || !isfinite(ours.alpha))
        return FAIL(PLI_ERROR_ARGUMENT, "an adapter's rank (%d) and alpha (%g) must be above 0",
                    ours.rank, ours.alpha);
    if (!(ours.dropout >= 0 && ours.dropout < 1))
        return FAIL(PLI_ERROR_ARGUMENT, "an adapter's dropout must be from 0 to below 1, not %g",
                    ours.dropout);
    return adapter_keep_or_remove(model, add(model, &ours));
}
