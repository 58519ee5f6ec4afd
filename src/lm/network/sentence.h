/* What sentence-transformers puts around a model: a prompt before each text, and after the trunk a
 * pooling and further modules, which give one vector for each text. */
#ifndef PLIANT_LM_NETWORK_SENTENCE_H
#define PLIANT_LM_NETWORK_SENTENCE_H

#include "lm/common/held_error.h"
#include "lm/network/network.h"
#include "pliant_lm.h"

typedef enum {
    POOL_CLS,
    POOL_MAX,
    POOL_MEAN,
    POOL_MEAN_SQRT_LEN,
    POOL_WEIGHTED_MEAN,
    POOL_LAST_TOKEN,
    POOLING_MODES
} pooling_mode;

typedef enum { MODULE_DENSE, MODULE_LAYER_NORM, MODULE_NORMALIZE, MODULE_DROPOUT } module_kind;

/* Its weights are named by its folder, as in "2_Dense.linear.weight". */
typedef struct {
    module_kind kind;
    const char *folder;
    int width; /* of its result */
    bool biased, residual;
    activation_function *activation; /* NULL for none */
    double dropout;
} sentence_module;

static inline bool sentence_module_has_weights(const sentence_module *module) {
    return module->kind == MODULE_DENSE || module->kind == MODULE_LAYER_NORM;
}

typedef struct {
    const char *name, *text;
} named_prompt;

/* Which class of sentence-transformers saved the folder. A plain folder suits both. */
typedef enum { SAVED_PLAIN, SAVED_AS_EMBEDDER, SAVED_AS_CROSS_ENCODER } sentence_kind;

typedef enum { CHAT_NEVER, CHAT_IF_TEMPLATE, CHAT_FLAT, CHAT_STRUCTURED } chat_use;

typedef struct {
    held_error unusable; /* A decoder may still generate, so only encoding raises this. */
    const char *folder;  /* that it was read from */
    sentence_kind kind;

    int max_length; /* 0 if the tokenizer's applies */
    bool lowercase;
    chat_use chat; /* whether a text is put in the chat template, as the user's message */
    VEC(named_prompt) prompts;
    const char *default_prompt; /* its text, or NULL */

    VEC(pooling_mode) pooling; /* joined end to end; none if the model's head gives the scores */
    bool skips_prompt;
    VEC(sentence_module) modules;
    int width; /* of the last module's result; 0 if none follows the model */
    /* A language model may score by its next token: the logit of one, less that of another. */
    bool scores_by_token;
    int true_token, false_token; /* the second is -1 for none */

    int truncate_dim;                      /* 0 for all */
    activation_function *score_activation; /* a reranker's; NULL for none */
    VEC(const char *) labels;              /* the names of a classifier's */

    VEC(pli_file) files; /* those that all this was read from, to be saved again */
} sentence_config;

/* After network_start: pools the trunk's result and applies the modules, to f32[rows, width].
 * `prompt_lengths` is i64[rows], and may be NULL for zeros. No row may be empty. Dropout modules
 * apply only if the network has row_keys. */
pli_value *sentence_embed(const network *net, const sentence_config *sentence,
                          pli_value *prompt_lengths);

/* The mean of each row's tokens: from [tokens, width] to [rows, width]. */
pli_value *sentence_mean_pool(const network *net, pli_value *hidden);

#endif
