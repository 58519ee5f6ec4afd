/* Where a model comes from, a folder or a GGUF file, seen as the files of a folder. */
#ifndef PLIANT_LM_LOAD_ORIGIN_H
#define PLIANT_LM_LOAD_ORIGIN_H

#include "lm/load/gguf/gguf_model.h"

typedef struct {
    model_files files;
    gguf_model *gguf; /* NULL for a folder */
} model_origin;

/* Close it even after a failure. */
static inline pli_status origin_open(model_origin *origin, const model_files *given) {
    *origin = (model_origin){.files = *given};
    if (!gguf_model_recognize(given)) return PLI_OK;
    origin->gguf = gguf_model_open(given);
    if (!origin->gguf) return pli_last_status();
    origin->files = *gguf_model_files(origin->gguf);
    return PLI_OK;
}

static inline void origin_close(model_origin *origin) { gguf_model_free(origin->gguf); }

#endif
