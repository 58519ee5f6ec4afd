/* Tiny model folders, and what it takes to run them in a test. */
#ifndef PLIANT_TESTS_TINY_MODEL_H
#define PLIANT_TESTS_TINY_MODEL_H

#include "pliant_lm.h"

/* Every model has 2 layers of width 12 with 2 heads, 128 positions and these 32 tokens: the letters
 * a to z, then the three bytes of the euro sign, a space, "END" and the special "<eos>". */
enum { TINY_EURO = 26, TINY_SPACE = 29, TINY_END = 30, TINY_EOS = 31, TINY_VOCABULARY = 32 };

typedef enum { TINY_HEAD_TIED, TINY_HEAD_OWN, TINY_HEAD_COPY, TINY_HEAD_ONLY } tiny_head;

/* All zeros is a Llama with random f32 weights, which depend on their names alone. */
typedef struct {
    const char *family;
    const char *config; /* a JSON object of keys to add or replace, which the weights ignore */
    const char *generation_config;
    const char *omitted; /* the name of a tensor to leave out */
    pli_dtype dtype;
    tiny_head head;
    bool counting;     /* a Llama whose likeliest token after i is i + 1 */
    bool bare_names;   /* without "model." or "transformer." */
    bool mask_buffers; /* GPT-2's */
    bool sharded;      /* into part-0.safetensors and part-1.safetensors */
    bool no_tokenizer;
} tiny_model;

/* Returns the folder, valid until the program ends. */
const char *tiny_model_write(tiny_model spec);

/* Loads a model for the interpreter, which needs no time to compile. NULL if it is refused. */
pli_model *tiny_model_interpret(const char *folder);

/* The same for a folder that must load. */
pli_model *tiny_model_open(const char *folder);

/* One record of each length, with arbitrary ids that depend on its index alone. */
pli_data *tiny_records(int count, const int *lengths);
#define TINY_LENGTHS(...) PLI_LIST_OF(int, __VA_ARGS__)

enum { TINY_MOST_SCORES = 1024 };

typedef struct {
    int records;
    size_t count;
    float logprobs[TINY_MOST_SCORES]; /* of all the records, end to end */
} tiny_scores;

/* Scores and frees the data. */
tiny_scores tiny_score(pli_model *model, pli_data *data, int batch_size, int chunk);

/* Scores that tell one model's weights from another's. */
tiny_scores tiny_probe(pli_model *model);
double tiny_difference(const tiny_scores *a, const tiny_scores *b); /* the largest */

enum { TINY_MOST_STEPS = 32 };

typedef struct {
    pli_status status;
    pli_train_summary summary;
    int64_t compiles;
    int count;
    pli_train_progress steps[TINY_MOST_STEPS];
    int stop_after;
} tiny_run;

/* Trains, and frees the data and the held-out data. Stops after that many steps, unless it is 0. */
tiny_run tiny_train(pli_model *model, pli_data *data, pli_train_options options, int stop_after);
#define TINY_OPTIONS(...) ((pli_train_options){__VA_ARGS__})

/* FOLDER/NAME, valid until the next call. */
const char *tiny_path(const char *folder, const char *name);

/* Each f32 tensor in the file of this name in two folders, relative to its norm. */
void tiny_assert_same_tensors(const char *got, const char *wanted, const char *name,
                              double tolerance);

#endif
