/* Putting a loaded model to another task, as training and adapters do: giving it a
 * classifier's head, or making a model an embedder. */
#ifndef PLIANT_LM_LOAD_NEW_TASK_H
#define PLIANT_LM_LOAD_NEW_TASK_H

#include "lm/models/model.h"

/* All that the functions below change. Take one first, and restore it if any of them fails. */
typedef struct {
    model_config config;
    sentence_config sentence;
    weight_table weights;
    retasked_settings retasked;
} task_snapshot;

task_snapshot task_snapshot_take(const pli_model *model);
void task_snapshot_restore(pli_model *model, const task_snapshot *snapshot);

/* Names a multimodal language model's modules as its wrapper does, or as the text part alone. */
void new_task_name_modules(pli_model *model, bool wrapped);

/* What begins the names of the family's classes in transformers, or NULL if none classifies. */
const char *new_task_class_stem(const model_family *family);

/* Drops what a new head replaces: any lm_head, and the pooling, prompts and later modules. It
 * refuses a family that has no classifier. */
pli_status new_task_drop_heads(pli_model *model);

/* Then adds the head. Its weights come from the model's files where those have them, as they may
 * have BERT's pooler, and are else drawn. An adapter gets a copy of each, to train. */
pli_status new_task_add_classifier(pli_model *model, int labels, uint64_t seed);

/* Sets what a classifier's labels are called and how they are learned, to be saved with it. The
 * names are copied, and NULL keeps the present ones. */
pli_status new_task_set_labels(pli_model *model, const char *const *names,
                               pli_problem_type problem);

/* What the model's settings say, or PLI_PROBLEM_AUTO if they do not. */
pli_status classifier_problem_type(const pli_model *model, pli_problem_type *problem);

/* Adds id2label, label2id and problem_type to a classifier's settings. False if memory ran out. */
bool classifier_describe(const pli_model *model, json_t *settings);

/* Reads those from an adapter's file. */
pli_status classifier_read_labels(pli_model *model, settings_file *file);

/* Names a decoder's modules as its body alone has them, which is what an embedder's adapter goes
 * on. The model can then only embed. */
pli_status new_task_keep_trunk(pli_model *model);

/* Gives a plain model the files of sentence-transformers that say how it embeds now. */
pli_status new_task_become_embedder(pli_model *model, int max_length);

#endif
