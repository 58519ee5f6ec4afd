/* Assigning the rows of a batch to the ranks, so that they finish together. Every rank works out
 * the same assignment, and keeps its own share. */
#ifndef PLIANT_LM_TRAIN_LOAD_BALANCER_H
#define PLIANT_LM_TRAIN_LOAD_BALANCER_H

#include "lm/train/dataset.h"
#include "lm/train/epoch_order.h"

typedef struct {
    double cost;
    int64_t rows; /* of the latest batch */
} rank_load;

typedef struct {
    double cost;
    int64_t place; /* in the batch */
    int rank;
} assigned_row;

typedef struct {
    int rank, ranks;
    double token_cost, pair_cost; /* multiply-adds of a token, and of a query with a key */
    rank_load *loads;
    assigned_row *rows;
    int64_t *share;
    size_t row_capacity, share_capacity;
} load_balancer;

/* Free it even after a failure. */
pli_status load_balancer_init(load_balancer *self, const weight_table *table, int rank, int ranks);
void load_balancer_free(load_balancer *self);

/* Until this is called, each batch makes up for the unevenness of those before. */
void load_balancer_restart(load_balancer *self);

/* No rank gets more than `most_rows`. The share is valid until the next call. */
pli_status load_balancer_assign(load_balancer *self, const dataset *set, record_list batch,
                                int64_t most_rows, record_list *share);

#endif
