/* Tiny encoders' folders, and what it takes to run them in a test. */
#ifndef PLIANT_TESTS_TINY_ENCODER_H
#define PLIANT_TESTS_TINY_ENCODER_H

#include "pliant_lm.h"

/* Every encoder has 2 layers of width 32 with 2 heads, and 40 positions. Its tokens are [UNK],
 * [PAD], [CLS], [SEP] and then the letters a to z, each a word. */
enum { TINY_ENCODER_WIDTH = 32, TINY_CLS = 2, TINY_SEP = 3, TINY_A = 4 };

/* All zeros is a plain BERT with no head. JSON here may have ' for ". */
typedef struct {
    const char *family;
    const char *config;  /* members to add or replace, as in "'num_labels': 1" */
    bool classifier;     /* with the labels "no", "maybe" and "yes", unless `config` has others */
    const char *modules; /* the types that follow the Transformer, as in "Pooling Dense" */
    const char *files[6][2]; /* more files, such as {"1_Pooling/config.json", "{}"} */
} tiny_encoder;

/* These return the folder, valid until the program ends. The first has no weights, and the second
 * has random ones, which depend on their names alone. */
const char *tiny_encoder_settings(tiny_encoder spec);
const char *tiny_encoder_write(tiny_encoder spec);

/* Writes a file within a folder, with " for each '. */
const char *tiny_encoder_put(const char *folder, const char *name, const char *json);

#endif
