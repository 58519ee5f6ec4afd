/* A model's folder, or a GGUF file presented as the files that its folder would have. */
#ifndef PLIANT_LM_LOAD_FOLDER_VIEW_H
#define PLIANT_LM_LOAD_FOLDER_VIEW_H

#include "lm/load/gguf/gguf_model.h"

typedef struct {
    model_files files;
    gguf_model *gguf; /* NULL for a folder */
} folder_view;

/* Close it even after a failure. */
static inline pli_status folder_view_open(folder_view *view, const model_files *given) {
    *view = (folder_view){.files = *given};
    if (!gguf_model_recognize(given)) return PLI_OK;
    view->gguf = gguf_model_open(given);
    if (!view->gguf) return pli_last_status();
    view->files = *gguf_model_files(view->gguf);
    return PLI_OK;
}

static inline void folder_view_close(folder_view *view) { gguf_model_free(view->gguf); }

#endif
