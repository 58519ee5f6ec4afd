/* What a checkpoint records of its run, so that resuming can go on as the run would have, and can
 * tell whether it is the same one. */
#ifndef PLIANT_LM_TRAIN_RUN_NOTE_H
#define PLIANT_LM_TRAIN_RUN_NOTE_H

#include "lm/train/dataset.h"

/* How a run reads its model's files and its records. A resumed run keeps those that it began with.
 * The first rules have no dropout but the option's, freeze no factor of an adapter, and give the
 * tokens of model_text_first_tokenizer and the targets of data_set_rules. */
typedef enum { RUN_RULES_FIRST = 1, RUN_RULES_LATEST } run_rules;

typedef struct {
    const pli_model *model;
    const dataset *data, *held_out; /* NULL for a pli_trainer; else the second may be empty */
    const pli_train_options *options;
    run_rules rules;
    int64_t date; /* the template_date on which the run began */
} run_facts;

/* A checkpoint's note, read. Starts as {0}, which stands for a new run. */
typedef struct {
    const char *path;
    json_t *root;
    run_rules rules;
    int64_t date;                /* as in run_facts */
    pli_train_options options;   /* the stored ones, and `compute` */
    pli_adapter_options adapter; /* rank 0 means none; the modules are not filled in */
    int64_t *buckets;
} saved_note;

/* `checkpoint_path` must outlive the note. Free it even after a failure. */
pli_status saved_note_read(saved_note *saved, const char *checkpoint_path);
pli_status saved_note_parse(saved_note *saved, const char *checkpoint_path, const char *text,
                            size_t length);
void saved_note_free(saved_note *saved);

/* Appends the note, which is JSON. */
pli_status run_note_write(text_buffer *note, const run_facts *run);

/* Refuses a checkpoint of another model, of other data, or of another order of the data. Warns of
 * other hyperparameters. */
pli_status run_note_compare(const run_facts *run, const saved_note *saved);

/* Collective: refuses ranks that differ in any of that, or in anything else that they must share.
 */
pli_status run_note_compare_ranks(const run_facts *run);

#endif
