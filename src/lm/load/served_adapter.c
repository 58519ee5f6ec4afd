/* Loading an adapter into a model as usual, compiling it, and then moving it out again. */
#include "lm/load/served_adapter.h"

#include "base/memory.h"
#include "lm/common/paths.h"
#include "lm/load/adapter_files.h"
#include "lm/load/model_text.h"
#include "lm/load/new_task.h"
#include "lm/load/peft_config.h"
#include "lm/models/adapter.h"

/* Loading such an adapter would drop the model's head. */
static pli_status check_task(const char *folder) {
    static const char *const others[] = {"SEQ_CLS", "FEATURE_EXTRACTION"};
    char path[PATH_MAX];
    TRY(path_print(path, "%s/" ADAPTER_CONFIG, folder));
    settings_file config;
    settings_open(&config, path);
    for (int i = 0; i < COUNT_OF(others); i++)
        if (peft_config_has_task(&config, others[i]))
            settings_fail(&config, PLI_ERROR_UNSUPPORTED,
                          "task_type is \"%s\", so the adapter cannot generate", others[i]);
    settings_close(&config);
    return config.status;
}

static pli_status copy_tensors(const weight_table *table, pli_store *into) {
    adapter_tensor tensor;
    for (int place = 0; weight_table_next_adapter_tensor(table, &place, &tensor);) {
        if (pli_store_has(into, tensor.stored.text)) continue;
        pli_tensor copy;
        TRY(pli_store_get(table->store, tensor.stored.text, &copy));
        pli_status status = pli_store_set(into, tensor.stored.text, &copy, PLI_NO_DTYPE);
        pli_tensor_free(&copy);
        TRY(status);
    }
    return PLI_OK;
}

static pli_status extract(pli_adapter *adapter, pli_model *model, const char *folder) {
    if (model->config.vocabulary != adapter->model.config.vocabulary)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s resizes the vocabulary from %d to %d tokens, so it cannot share the model; "
                    "load it as the model's own adapter",
                    folder, adapter->model.config.vocabulary, model->config.vocabulary);
    TRY(copy_tensors(&model->weights, adapter->store));
    pli_graph *graph = pli_model_graph(model);
    adapter->model.program = graph ? pli_compile(graph, &model->compile) : NULL;
    pli_graph_free(graph);
    return adapter->model.program ? PLI_OK : pli_last_status();
}

static pli_status load(pli_adapter *adapter, pli_model *model, const char *folder) {
    if (adapter_is_present(model))
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the model has an adapter of its own, so it cannot take others; load the base "
                    "model, or merge that adapter");
    TRY(check_task(folder));
    TRY(model_text_for_adapter(model, folder, &adapter->model));
    adapter->store = pli_store_new();
    if (!adapter->store) return pli_last_status();

    pli_program *program = model->program;
    uint64_t layout_version = model->layout_version;
    task_snapshot before = task_snapshot_take(model);
    model->program = NULL;
    pli_status status = adapter_load(model, folder);
    if (status == PLI_OK) {
        status = extract(adapter, model, folder);
        adapter_remove(model);
        task_snapshot_restore(model, &before);
    }
    model->program = program;
    model->layout_version = layout_version; /* so that an open trainer goes on */
    return status;
}

pli_adapter *served_adapter_load(pli_model *model, const char *folder) {
    pli_adapter *adapter = mem_zeroed(1, sizeof *adapter);
    if (!adapter) return NULL;
    adapter->base = model;
    adapter->model = *model;
    adapter->model.program = NULL;
    json_incref(adapter->model.generation_file.root);
    if (load(adapter, model, folder) == PLI_OK) return adapter;
    served_adapter_free(adapter);
    return NULL;
}

void served_adapter_free(pli_adapter *adapter) {
    if (adapter->model.tokenizer != adapter->base->tokenizer)
        pli_tokenizer_free(adapter->model.tokenizer);
    settings_close(&adapter->model.generation_file);
    pli_program_free(adapter->model.program);
    pli_store_free(adapter->store);
    mem_free(adapter);
}

const pli_tokenizer *pli_adapter_tokenizer(const pli_adapter *adapter) {
    if (adapter) return pli_model_tokenizer(&adapter->model);
    pli_fail(PLI_ERROR_ARGUMENT, "pli_adapter_tokenizer: the adapter is NULL");
    return NULL;
}
