/* A checkpoint's tensors as a model's state. The graph asks for each weight that it needs, which
 * checks it against the file; copying waits until all of them are known to be right. */
#ifndef PLIANT_LM_WEIGHTS_H
#define PLIANT_LM_WEIGHTS_H

#include "lm/checkpoint.h"
#include "lm/held_error.h"
#include "lm/transformer.h"

typedef struct {
    checkpoint *source;
    const family_modules *modules;
    pli_dtype wanted; /* PLI_NO_DTYPE for each as it is stored */
    int64_t parameters;
    held_error error; /* of the first weight that was missing or wrong */
} weight_loader;

/* Corrects config->tied for files that hold a head of their own, or nothing but the head. */
pli_status weights_check_tying(weight_loader *loader, model_config *config);

/* The dtype that the token embedding will have, which stands for that of the model. */
pli_dtype weights_main_dtype(const weight_loader *loader);

weight_source weights_source(weight_loader *loader);

/* Copies every weight that was asked for into the store, and warns of tensors left over. */
pli_status weights_load(const weight_loader *loader, pli_store *store);

#endif
