/* Checkpoints that wrap a language model in one of images. Pliant reads only their text part. */
#ifndef PLIANT_LM_NETWORK_MULTIMODAL_H
#define PLIANT_LM_NETWORK_MULTIMODAL_H

#include "lm/common/settings.h"

typedef struct {
    const char *model_type, *class_name;
    const char *text_type, *text_class;
    bool tied;               /* if tie_word_embeddings is absent */
    const char *module_base; /* where peft finds the text part; NULL if it loads that alone */
} multimodal_wrapper;

/* If the file describes such a checkpoint, rewrites it as the config.json of the text part alone,
 * and returns the wrapper. Otherwise NULL. */
const multimodal_wrapper *multimodal_unwrap(settings_file *file);

/* Whether a tensor of such a checkpoint, or of its adapter, is no part of the text model. */
bool multimodal_is_other_part(const char *name);

#endif
