/* The costliest row goes first, each to the rank with the least work. With few rows to a rank that
 * can be well off the best deal, so the busiest rank then trades rows while it gains by that. */
#include "lm/train/dealer.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>

enum { FEW_ROWS = 16 };

pli_status dealer_init(dealer *d, const model_config *config, int rank, int ranks) {
    double queries = (double)config->heads * config->head_size;
    double keys = (double)config->kv_heads * config->head_size;
    double mlp = (config->family->modules->gate ? 3.0 : 2.0) * config->mlp_width;
    double layers = config->layer_count * (2 * queries + 2 * keys + mlp);
    *d = (dealer){rank, ranks, .token_cost = config->width * (layers + config->vocabulary),
                  .pair_cost = 2 * queries * config->layer_count,
                  .loads = mem_zeroed((size_t)ranks, sizeof *d->loads)};
    return d->loads ? PLI_OK : PLI_ERROR_MEMORY;
}

void dealer_free(dealer *d) {
    mem_free(d->loads);
    mem_free(d->rows);
    mem_free(d->share);
    *d = (dealer){0};
}

void dealer_restart(dealer *d) {
    for (int rank = 0; rank < d->ranks; rank++) d->loads[rank].cost = 0;
}

static double cost_of(const dealer *d, const dataset_record *record) {
    double tokens = record->targets ? record->length - 1 : 0;
    return tokens * (d->token_cost + d->pair_cost * (tokens + 1) / 2);
}

static int in_batch_order(const void *left, const void *right) {
    const dealt_row *a = left, *b = right;
    return (a->place > b->place) - (a->place < b->place);
}

static int costliest_first(const void *left, const void *right) {
    const dealt_row *a = left, *b = right;
    return a->cost == b->cost ? in_batch_order(a, b) : a->cost < b->cost ? 1 : -1;
}

static void give(dealer *d, dealt_row *row, int rank) {
    row->rank = rank;
    d->loads[rank].cost += row->cost;
    d->loads[rank].rows++;
}

static void move(dealer *d, dealt_row *row, int rank) {
    d->loads[row->rank].cost -= row->cost;
    d->loads[row->rank].rows--;
    give(d, row, rank);
}

static int idlest_with_room(const dealer *d, int64_t most_rows) {
    int idlest = -1;
    for (int rank = 0; rank < d->ranks; rank++)
        if (d->loads[rank].rows < most_rows &&
            (idlest < 0 || d->loads[rank].cost < d->loads[idlest].cost))
            idlest = rank;
    return idlest;
}

/* Makes the swap that most lowers the greater load of its two ranks. False if none does. */
static bool swap_once(dealer *d, int64_t count) {
    int busiest = 0;
    for (int rank = 1; rank < d->ranks; rank++)
        if (d->loads[rank].cost > d->loads[busiest].cost) busiest = rank;
    double most = d->loads[busiest].cost, best = most;
    dealt_row *given = NULL, *taken = NULL;
    for (dealt_row *a = d->rows; a < d->rows + count; a++)
        for (dealt_row *b = a + 1; a->rank == busiest && b < d->rows + count; b++) {
            double shift = a->cost - b->cost;
            double greater = fmax(most - shift, d->loads[b->rank].cost + shift);
            if (greater >= best) continue;
            best = greater;
            given = a;
            taken = b;
        }
    if (!given) return false;
    move(d, given, taken->rank);
    move(d, taken, busiest);
    return true;
}

pli_status dealer_deal(dealer *d, const dataset *set, record_list batch, int64_t most_rows,
                       record_list *share) {
    *share = batch;
    if (d->ranks == 1 || batch.count == 0) return PLI_OK;
    size_t count = (size_t)batch.count;
    if (!mem_reserve(&d->rows, &d->row_capacity, count, sizeof *d->rows) ||
        !mem_reserve(&d->share, &d->share_capacity, count, sizeof *d->share))
        return PLI_ERROR_MEMORY;
    for (int64_t i = 0; i < batch.count; i++)
        d->rows[i] = (dealt_row){cost_of(d, &set->records[batch.indices[i]]), i, 0};
    for (int rank = 0; rank < d->ranks; rank++) d->loads[rank].rows = 0;

    qsort(d->rows, count, sizeof *d->rows, costliest_first);
    for (size_t i = 0; i < count; i++) give(d, &d->rows[i], idlest_with_room(d, most_rows));
    if (batch.count <= (int64_t)FEW_ROWS * d->ranks)
        for (size_t i = 0; i < count && swap_once(d, batch.count); i++) continue;

    qsort(d->rows, count, sizeof *d->rows, in_batch_order);
    *share = (record_list){d->share, 0};
    for (size_t i = 0; i < count; i++)
        if (d->rows[i].rank == d->rank) d->share[share->count++] = batch.indices[i];
    return PLI_OK;
}
