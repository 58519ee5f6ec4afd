/* Reading the records of a classifier or an embedder, whose texts are each one row. */
#ifndef PLIANT_LM_TRAIN_TEXT_DATASET_H
#define PLIANT_LM_TRAIN_TEXT_DATASET_H

#include "lm/encode/input_rules.h"
#include "lm/train/labels.h"

/* A text or a pair, with its label. An empty scheme is first made from these records. */
pli_status dataset_read_labelled(dataset *set, pli_data *data, const input_rules *rules,
                                 pli_problem_type problem, label_scheme *scheme);

/* An anchor, its positive and any negatives. The last two are documents. */
pli_status dataset_read_matches(dataset *set, pli_data *data, const input_rules *for_anchors,
                                const input_rules *for_documents);

#endif
