/* A classifier's labels: which there are, and what each record has of them. */
#ifndef PLIANT_LM_TRAIN_LABELS_H
#define PLIANT_LM_TRAIN_LABELS_H

#include "lm/data/layouts/texts.h"
#include "lm/train/dataset.h"

/* Starts as {0}. */
typedef struct {
    arena memory;
    pli_problem_type problem;
    bool dense;   /* a record lists a number for every label, and not the labels that it has */
    bool indexed; /* no name is a number, so a whole number is a label's index */
    VEC(const char *) names;
    map places; /* from a name to its place in `names` */
} label_scheme;

/* Follows the model's head if it has one, and else the records. `problem` may be PLI_PROBLEM_AUTO.
 * Free the scheme even after a failure. */
pli_status label_scheme_make(label_scheme *scheme, const pli_model *model, pli_problem_type problem,
                             const pli_data *data, const text_record *records, size_t count);
void label_scheme_free(label_scheme *scheme);

/* Call it on each record first. It refuses one with no label, and parses a list within a cell. */
pli_status label_parse(text_record *record);

/* Appends the record's labels to those of the set. */
pli_status label_scheme_apply(const label_scheme *scheme, const text_record *record, dataset *set);

#endif
