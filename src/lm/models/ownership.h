/* A model that is being served belongs to its server's thread, and refuses calls from any other. */
#ifndef PLIANT_LM_MODELS_OWNERSHIP_H
#define PLIANT_LM_MODELS_OWNERSHIP_H

#include "lm/models/model.h"

/* Refuses a model that is NULL, or another thread's. Call it before reading what a step changes. */
static inline pli_status model_check_owner(const pli_model *model, const char *function) {
    if (!model) return FAIL(PLI_ERROR_ARGUMENT, "%s: the model is NULL", function);
    if (!model->is_served || pthread_equal(model->server_thread, pthread_self())) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "%s: the model is being served; free its server first",
                function);
}

#endif
