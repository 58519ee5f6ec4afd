/* What sets one compiled step apart from another. Compile options belong to the whole cache. */
#ifndef PLIANT_NN_TRAIN_STEP_KEY_H
#define PLIANT_NN_TRAIN_STEP_KEY_H

#include "base/text.h"
#include "nn/train/step.h"

/* Starts as {0}. */
typedef struct {
    XXH128_hash_t state;
    uint64_t objective;
    pli_step_program kind;
    bool named;         /* the user gave a key, which then stands for the fields too */
    text_buffer fields; /* "mask: bool[_,_], x: f32[_,_,_]" */
    text_buffer shapes; /* the same with sizes, or the user's key; empty for a symbolic program */
} step_key;

/* The first part in which two keys differ, from the broadest. */
typedef enum {
    DIFFERS_IN_STATE,
    DIFFERS_IN_OBJECTIVE,
    DIFFERS_IN_FIELDS,
    DIFFERS_IN_SHAPE,
    SAME_KEY
} key_match;

pli_status step_check_fields(const pli_batch *batch);

/* Checks the fields of the batch too. Free the key even if this fails. */
pli_status step_key_fill(step_key *key, const step_request *request, pli_cache_mode mode);
void step_key_free(step_key *key);

key_match step_key_compare(const step_key *a, const step_key *b);
bool step_key_same_fields(const step_key *a, const step_key *b);
uint64_t step_key_hash(const step_key *key);

#endif
