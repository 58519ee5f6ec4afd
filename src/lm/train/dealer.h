/* Dealing the rows of a batch out to the ranks, so that they finish together. Every rank works out
 * the same deal, and keeps its own share. */
#ifndef PLIANT_LM_TRAIN_DEALER_H
#define PLIANT_LM_TRAIN_DEALER_H

#include "lm/train/dataset.h"
#include "lm/train/schedule.h"

typedef struct {
    double cost;
    int64_t rows; /* of the latest batch */
} rank_load;

typedef struct {
    double cost;
    int64_t place; /* in the batch */
    int rank;
} dealt_row;

typedef struct {
    int rank, ranks;
    double token_cost, pair_cost; /* multiply-adds of a token, and of a query with a key */
    rank_load *loads;
    dealt_row *rows;
    int64_t *share;
    size_t row_capacity, share_capacity;
} dealer;

/* Free it even after a failure. */
pli_status dealer_init(dealer *d, const model_config *config, int rank, int ranks);
void dealer_free(dealer *d);

/* Until this is called, each batch makes up for the unevenness of those before. */
void dealer_restart(dealer *d);

/* No rank gets more than `most_rows`. The share is valid until the next deal. */
pli_status dealer_deal(dealer *d, const dataset *set, record_list batch, int64_t most_rows,
                       record_list *share);

#endif
