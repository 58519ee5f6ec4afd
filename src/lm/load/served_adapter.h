/* One of several adapters that share a model's weights. Each has its own tensors and program. */
#ifndef PLIANT_LM_LOAD_SERVED_ADAPTER_H
#define PLIANT_LM_LOAD_SERVED_ADAPTER_H

#include "lm/models/model.h"

struct pli_adapter {
    /* A shallow copy of the model, only to be read, and run by step_run_hosted. Of what it points
     * to, it owns its program, its generation_file, and any tokenizer that is not the model's. */
    pli_model model;
    const pli_model *base;
    pli_store *store;
    int number; /* for the caller to set, from 1 */
};

/* The model must be prepared, and is left as it was. It may be busy, between two steps. */
pli_adapter *served_adapter_load(pli_model *model, const char *folder);
void served_adapter_free(pli_adapter *adapter);

/* The model as a request sees it. `adapter` may be NULL. */
static inline const pli_model *served_model(const pli_model *model, const pli_adapter *adapter) {
    return adapter ? &adapter->model : model;
}

static inline int served_adapter_number(const pli_adapter *adapter) {
    return adapter ? adapter->number : 0;
}

#endif
