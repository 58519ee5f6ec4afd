/* Longest-processing-time-first balancing: rows go in order of cost, each to the rank with the
 * least work. With few rows per rank that can be far from the best, so the busiest rank then swaps
 * rows for as long as that lowers its load. */
#include "lm/train/load_balancer.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>

enum { FEW_ROWS = 16 };

/* Multiply-adds for each token: one for each weight that it meets. */
static double token_cost(const weight_table *table) {
    double cost = 0;
    for (int i = 0; i < table->uses.count; i++) {
        const model_weight *weight = table->uses.items[i];
        double share =
            weight->spec.stacked ? (double)table->config->experts.active / weight->spec.stacked : 1;
        if (weight->spec.rank == 2 && !weight_is_looked_up(weight))
            cost += share * (double)weight_elements(weight);
    }
    return fmax(cost, 1);
}

/* Multiply-adds for each pair of a query and a key. */
static double pair_cost(const model_config *config) {
    double cost = 0;
    for (int i = 0; i < config->layer_count; i++)
        if (!config->layers[i].is_recurrent) cost += 2.0 * config->heads * config->head_size;
    return cost;
}

pli_status load_balancer_init(load_balancer *self, const weight_table *table, int rank, int ranks) {
    *self = (load_balancer){rank, ranks, token_cost(table), pair_cost(table->config),
                            .loads = mem_zeroed((size_t)ranks, sizeof *self->loads)};
    return self->loads ? PLI_OK : PLI_ERROR_MEMORY;
}

void load_balancer_free(load_balancer *self) {
    mem_free(self->loads);
    mem_free(self->rows);
    mem_free(self->share);
    *self = (load_balancer){0};
}

void load_balancer_restart(load_balancer *self) {
    for (int rank = 0; rank < self->ranks; rank++) self->loads[rank].cost = 0;
}

static double cost_of(const load_balancer *self, const dataset_record *record) {
    double tokens = record->targets ? record->length - 1 : 0;
    return tokens * (self->token_cost + self->pair_cost * (tokens + 1) / 2);
}

static int in_batch_order(const void *left, const void *right) {
    const assigned_row *a = left, *b = right;
    return (a->place > b->place) - (a->place < b->place);
}

static int costliest_first(const void *left, const void *right) {
    const assigned_row *a = left, *b = right;
    return a->cost == b->cost ? in_batch_order(a, b) : a->cost < b->cost ? 1 : -1;
}

static void give(load_balancer *self, assigned_row *row, int rank) {
    row->rank = rank;
    self->loads[rank].cost += row->cost;
    self->loads[rank].rows++;
}

static void move(load_balancer *self, assigned_row *row, int rank) {
    self->loads[row->rank].cost -= row->cost;
    self->loads[row->rank].rows--;
    give(self, row, rank);
}

static int idlest_with_room(const load_balancer *self, int64_t most_rows) {
    int idlest = -1;
    for (int rank = 0; rank < self->ranks; rank++)
        if (self->loads[rank].rows < most_rows &&
            (idlest < 0 || self->loads[rank].cost < self->loads[idlest].cost))
            idlest = rank;
    return idlest;
}

/* Makes the swap that most lowers the greater load of its two ranks. False if none does. */
static bool swap_once(load_balancer *self, int64_t count) {
    int busiest = 0;
    for (int rank = 1; rank < self->ranks; rank++)
        if (self->loads[rank].cost > self->loads[busiest].cost) busiest = rank;
    double most = self->loads[busiest].cost, best = most;
    assigned_row *given = NULL, *taken = NULL;
    for (assigned_row *a = self->rows; a < self->rows + count; a++)
        for (assigned_row *b = a + 1; a->rank == busiest && b < self->rows + count; b++) {
            double shift = a->cost - b->cost;
            double greater = fmax(most - shift, self->loads[b->rank].cost + shift);
            if (greater >= best) continue;
            best = greater;
            given = a;
            taken = b;
        }
    if (!given) return false;
    move(self, given, taken->rank);
    move(self, taken, busiest);
    return true;
}

pli_status load_balancer_assign(load_balancer *self, const dataset *set, record_list batch,
                                int64_t most_rows, record_list *share) {
    *share = batch;
    if (self->ranks == 1 || batch.count == 0) return PLI_OK;
    size_t count = (size_t)batch.count;
    if (!mem_reserve(&self->rows, &self->row_capacity, count, sizeof *self->rows) ||
        !mem_reserve(&self->share, &self->share_capacity, count, sizeof *self->share))
        return PLI_ERROR_MEMORY;
    for (int64_t i = 0; i < batch.count; i++)
        self->rows[i] = (assigned_row){cost_of(self, &set->records[batch.indices[i]]), i, 0};
    for (int rank = 0; rank < self->ranks; rank++) self->loads[rank].rows = 0;

    qsort(self->rows, count, sizeof *self->rows, costliest_first);
    for (size_t i = 0; i < count; i++)
        give(self, &self->rows[i], idlest_with_room(self, most_rows));
    if (batch.count <= (int64_t)FEW_ROWS * self->ranks)
        for (size_t i = 0; i < count && swap_once(self, batch.count); i++) continue;

    qsort(self->rows, count, sizeof *self->rows, in_batch_order);
    *share = (record_list){self->share, 0};
    for (size_t i = 0; i < count; i++)
        if (self->rows[i].rank == self->rank) self->share[share->count++] = batch.indices[i];
    return PLI_OK;
}
