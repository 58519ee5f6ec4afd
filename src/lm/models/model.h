/* A loaded model, as the rest of this library sees it. */
#ifndef PLIANT_LM_MODELS_MODEL_H
#define PLIANT_LM_MODELS_MODEL_H

#include "lm/common/held_error.h"
#include "lm/models/provenance.h"
#include "lm/models/weight_table.h"
#include "lm/network/sentence.h"
#include "pliant_lm.h"

#include <pthread.h>
#include <sys/stat.h>

/* Identifies one version of a file: writing to the file or replacing it changes its stamp. */
typedef struct {
    int64_t device, inode, size, seconds, nanoseconds;
} file_stamp;

/* What gives one result for a whole row. Every model has the first. */
typedef enum { HEAD_POOLING, HEAD_CLASSIFIER, ENCODER_HEADS } encoder_head;

/* Whether the head is no longer the one that config.json describes: see load/new_task.h. */
typedef struct {
    bool changed;
    pli_problem_type problem_type;
} retasked_settings;

struct pli_model {
    arena memory;
    const char *folder; /* the absolute path of its folder or GGUF file; NULL if from memory */
    model_config config;
    sentence_config sentence;
    retasked_settings retasked;
    settings_file config_file;
    settings_file generation_file; /* has no root if the folder has no generation_config.json */
    pli_tokenizer *tokenizer;
    held_error no_tokenizer;             /* why, if there is none */
    VEC(pli_tokenizer *) old_tokenizers; /* replaced ones, which a caller may still hold */
    aux_files adapter_files; /* used in place of the folder's; empty if no adapter brought any */

    base_model base;            /* where the weights are stored as they are now */
    VEC(file_stamp) own_files;  /* the files that saving wrote, and so may replace */
    struct stat adapter_folder; /* where the adapter came from, and may be saved again */
    /* Where the run under way has saved. It may replace its result there whatever the stamps say,
     * since a resumed run has none, and some network file systems change them. */
    struct stat run_folder;

    weight_table weights;
    struct {
        pli_dtype given, usual, for_f32; /* the caller's, or the defaults: see arithmetic.h */
    } kv;
    pli_dtype cache_dtype; /* what `cache` was made for */
    pli_kv_cache *cache;   /* has no rows unless the model is busy */
    pli_compile_options compile;
    pli_program *program;                         /* NULL until it is needed */
    pli_program *encoder_programs[ENCODER_HEADS]; /* likewise */
    pli_runner *runner;
    VEC(pli_runner *) thread_runners; /* of one thread each, for steps that run side by side */

    uint64_t weights_version; /* counts updates: keys and values from before one are stale */
    uint64_t layout_version;  /* counts the calls of model_forget_program */

    bool changed;            /* the weights are no longer those of `folder` */
    bool has_new_end_tokens; /* generation_file has some that the files lack */
    bool busy;               /* running records, so a callback must not begin to run others */
    bool training;           /* in pli_train, so a callback must not add or remove weights */

    bool is_served;          /* see ownership.h */
    pthread_t server_thread; /* if it is */
};

/* Refuses a dtype, a quantization or an arithmetic that no model can have. */
pli_status model_check_formats(const pli_model_options *options);

/* Refuses a model that is NULL, or that a callback has reached in the middle of another call. */
pli_status model_check_idle(const pli_model *model, const char *function);

/* Refuses a model that has no head for the next token. */
pli_status model_check_language_model(const pli_model *model);

/* A network over the model's weights as they are now, for inference. It is yet to be started. */
network model_network(pli_model *model, pli_graph *graph);

/* Call it after weights are added or removed, or change their dtypes. */
void model_forget_program(pli_model *model);

/* Call it before the weights are trained or merged with an adapter. */
void model_note_change(pli_model *model);

/* Copies one tensor of the store over another, decoded if it is quantised, and converted to `dtype`
 * unless that is PLI_NO_DTYPE. */
pli_status model_copy_tensor(pli_model *model, const char *from, const char *to, pli_dtype dtype);

/* Makes one tensor of the store f32, decoding it if it is quantised. */
pli_status model_widen_tensor(pli_model *model, const char *name);

/* Makes every weight f32, decoding the quantised ones, so that they can be changed. */
pli_status model_widen(pli_model *model);

pli_status model_check_ids(const pli_model *model, const int32_t *ids, size_t count);

#endif
