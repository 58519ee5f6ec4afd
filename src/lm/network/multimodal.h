/* Checkpoints that wrap a language model in one of images. Pliant reads only their text part. */
#ifndef PLIANT_LM_NETWORK_MULTIMODAL_H
#define PLIANT_LM_NETWORK_MULTIMODAL_H

#include "lm/common/settings.h"

/* The text part's name in the wrapper's body, and in its classes that have a head. */
#define WRAPPED_TRUNK "language_model."
#define WRAPPED_BASE "model." WRAPPED_TRUNK

/* In a converted model's config.json: the model_type of the wrapper that it came from. */
#define WRAPPER_KEY "pliant_text_part_of"

typedef struct {
    const char *model_type, *class_name;
    const char *text_type, *text_class;
    bool tied;        /* if tie_word_embeddings is absent */
    bool loads_whole; /* AutoModelForCausalLM gives the wrapper, and not the text part alone */
} multimodal_wrapper;

/* If the file describes such a checkpoint, rewrites it as the config.json of the text part alone,
 * and returns the wrapper, as it does for a file with WRAPPER_KEY. Otherwise NULL. */
const multimodal_wrapper *multimodal_unwrap(settings_file *file);

/* Whether a tensor of such a checkpoint, or of its adapter, is no part of the text model. */
bool multimodal_is_other_part(const char *name);

#endif
