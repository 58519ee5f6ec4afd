/* All-reducing gradients over the ranks, overlapped with the backward pass.
 *
 * Gradients are put in groups, like the buckets of PyTorch's DDP. Transfers go in rounds, which are
 * the same on every rank whatever its program. Round k reduce-scatters group k and all-gathers the
 * sums of group k - 1. It begins once this rank has computed all of group k. */
#include "nn/train/replica.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "base/tensor.h"

#include <string.h>

enum { GROUP_BYTES = 2 << 20, BLOCK = 2048, LANES = 8 };

typedef struct {
    const parameter *item;
    char *data;  /* NULL until it is offered */
    char *terms; /* the other ranks' contributions to this rank's part, rank after rank */
} exchanged_gradient;

struct replica {
    const pli_train_state *state;

    /* These depend only on the parameters. */
    arena memory;
    int planned;  /* how many parameters the state had */
    bool checked; /* the ranks' values have been found equal */
    VEC(exchanged_gradient) gradients;
    VEC(int) group_ends;
    char **stored;                 /* by parameter: its data, if the ranks will share it */
    double (*totals)[TOTAL_COUNT]; /* by rank */

    /* These describe the call in progress. */
    uint64_t values; /* a hash of the parameters, until they are checked */
    int64_t steps;   /* the count of steps before the call */
    bool ends_step, voted, agreed, in_flight;
    int round;
    double squares;
    double *local_totals[TOTAL_COUNT];
};

replica *replica_new(void) { return mem_zeroed(1, sizeof(replica)); }

void replica_free(replica *r) {
    if (r) arena_free(&r->memory);
    mem_free(r);
}

static int own_rank(const pli_train_state *state) {
    return pli_communicator_rank(state->communicator);
}

static int rank_count(const pli_train_state *state) {
    return pli_communicator_ranks(state->communicator);
}

element_range part_of_rank(const pli_train_state *state, const parameter *item, int rank) {
    int64_t share = item->elements / rank_count(state), extra = item->elements % rank_count(state);
    return (element_range){rank * share + int_min(rank, extra), share + (rank < extra)};
}

element_range updated_part(const pli_train_state *state, const parameter *item) {
    return state->sharded ? part_of_rank(state, item, own_rank(state))
                          : (element_range){0, item->elements};
}

static size_t bytes_in(const parameter *item, int64_t elements) {
    return (size_t)elements * pli_dtype_size(item->dtype);
}

/* ---- Planning ---- */

static size_t own_bytes(const replica *r, const parameter *item) {
    return bytes_in(item, part_of_rank(r->state, item, own_rank(r->state)).count);
}

static size_t terms_bytes(const replica *r, const parameter *item) {
    int64_t bytes = (int64_t)own_bytes(r, item) * (rank_count(r->state) - 1);
    return (size_t)round_up(bytes, CACHE_LINE);
}

static int group_begin(const replica *r, int group) {
    return group ? r->group_ends.items[group - 1] : 0;
}

#define EACH_IN_GROUP(gradient, r, group)                                             \
    for (exchanged_gradient *gradient = (r)->gradients.items + group_begin(r, group); \
         gradient < (r)->gradients.items + (r)->group_ends.items[group]; gradient++)

static pli_status form_groups(replica *r) {
    size_t bytes = 0;
    for (int i = r->state->parameters.count - 1; i >= 0; i--) {
        const parameter *item = &r->state->parameters.items[i];
        if (item->role != PLI_TRAINED) continue;
        if (bytes >= GROUP_BYTES) {
            if (!VEC_PUSH(&r->memory, &r->group_ends, r->gradients.count)) return PLI_ERROR_MEMORY;
            bytes = 0;
        }
        if (!VEC_PUSH(&r->memory, &r->gradients, (exchanged_gradient){.item = item}))
            return PLI_ERROR_MEMORY;
        bytes += bytes_in(item, item->elements);
    }
    return VEC_PUSH(&r->memory, &r->group_ends, r->gradients.count) ? PLI_OK : PLI_ERROR_MEMORY;
}

/* Only one group's terms are received at a time, so all groups share one buffer. */
static pli_status make_room_for_terms(replica *r) {
    size_t most = 0;
    for (int group = 0; group < r->group_ends.count; group++) {
        size_t bytes = 0;
        EACH_IN_GROUP(gradient, r, group) bytes += terms_bytes(r, gradient->item);
        if (bytes > most) most = bytes;
    }
    char *room = arena_alloc(&r->memory, most + 1, 1);
    for (int group = 0; room && group < r->group_ends.count; group++) {
        char *next = room;
        EACH_IN_GROUP(gradient, r, group) {
            gradient->terms = next;
            next += terms_bytes(r, gradient->item);
        }
    }
    return room ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status plan(replica *r, const pli_train_state *state) {
    if (r->planned == state->parameters.count && r->state) return PLI_OK;
    arena_free(&r->memory);
    *r = (replica){.state = state, .planned = -1};
    r->stored = ARENA_NEW(&r->memory, char *, state->parameters.count + 1);
    r->totals = arena_alloc(&r->memory, (size_t)rank_count(state), sizeof *r->totals);
    if (!r->stored || !r->totals) return PLI_ERROR_MEMORY;
    TRY(form_groups(r));
    TRY(make_room_for_terms(r));
    r->planned = state->parameters.count;
    return PLI_OK;
}

/* ---- Arithmetic ---- */

static void add_to(pli_dtype dtype, void *sums, const void *terms, int64_t count) {
    if (dtype == PLI_F32) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++) ((float *)sums)[i] += ((const float *)terms)[i];
    } else {
        for (int64_t i = 0; i < count; i++) ((double *)sums)[i] += ((const double *)terms)[i];
    }
}

/* Sums in f64, where the square of a finite f32 cannot overflow. */
static double squares_of(pli_dtype dtype, const void *data, int64_t count) {
    const float *narrow = data;
    const double *wide = data;
    double lanes[LANES] = {0}, sum = 0;
    int64_t i = 0;
    for (; dtype == PLI_F32 && i + LANES <= count; i += LANES) {
#pragma GCC unroll 8
        for (int j = 0; j < LANES; j++) lanes[j] += (double)narrow[i + j] * narrow[i + j];
    }
    for (; i < count; i++)
        sum += dtype == PLI_F32 ? (double)narrow[i] * narrow[i] : wide[i] * wide[i];
    for (int j = 0; j < LANES; j++) sum += lanes[j];
    return sum;
}

/* Works a block at a time, so that the sums are still in cache when they are squared. */
static void add_terms(replica *r, const exchanged_gradient *gradient) {
    const parameter *item = gradient->item;
    element_range own = part_of_rank(r->state, item, own_rank(r->state));
    for (int64_t done = 0; done < own.count; done += BLOCK) {
        int64_t count = int_min(BLOCK, own.count - done);
        char *sums = gradient->data + bytes_in(item, own.first + done);
        for (int i = 0; i < rank_count(r->state) - 1; i++)
            add_to(item->dtype, sums, gradient->terms + bytes_in(item, i * own.count + done),
                   count);
        r->squares += squares_of(item->dtype, sums, count);
    }
}

/* ---- Rounds ---- */

static void begin_reduce_scatter(const replica *r, const exchanged_gradient *gradient) {
    const parameter *item = gradient->item;
    size_t bytes = own_bytes(r, item);
    for (int i = 1; i < rank_count(r->state); i++) {
        int peer = (own_rank(r->state) + i) % rank_count(r->state);
        element_range theirs = part_of_rank(r->state, item, peer);
        ranks_receive(r->state->communicator, peer, gradient->terms + (size_t)(i - 1) * bytes,
                      bytes);
        ranks_send(r->state->communicator, peer, gradient->data + bytes_in(item, theirs.first),
                   bytes_in(item, theirs.count));
    }
}

static void begin_all_gather(const pli_train_state *state, const parameter *item, char *data) {
    for (int from = 0; from < rank_count(state); from++) {
        element_range part = part_of_rank(state, item, from);
        ranks_broadcast(state->communicator, from, data + bytes_in(item, part.first),
                        bytes_in(item, part.count));
    }
}

static bool is_last_round(const replica *r) { return r->round == r->group_ends.count; }

static bool can_begin_round(const replica *r) {
    if (is_last_round(r)) return r->local_totals[TOTAL_LOSS] && r->local_totals[TOTAL_TARGETS];
    EACH_IN_GROUP(gradient, r, r->round) {
        if (!gradient->data) return false;
    }
    return true;
}

static void begin_round(replica *r) {
    if (r->round > 0 && !r->state->sharded) {
        EACH_IN_GROUP(sum, r, r->round - 1) begin_all_gather(r->state, sum->item, sum->data);
    }
    if (!is_last_round(r)) {
        EACH_IN_GROUP(gradient, r, r->round) begin_reduce_scatter(r, gradient);
        return;
    }
    double *own = r->totals[own_rank(r->state)];
    own[TOTAL_LOSS] = *r->local_totals[TOTAL_LOSS];
    own[TOTAL_TARGETS] = *r->local_totals[TOTAL_TARGETS];
    own[TOTAL_SQUARES] = r->squares;
    ranks_all_gather(r->state->communicator, r->totals, sizeof *r->totals);
}

/* Runs rounds until one must wait for a gradient or a transfer. */
static pli_status advance(replica *r, bool wait) {
    while (r->round <= r->group_ends.count && (r->in_flight || can_begin_round(r))) {
        bool done = false;
        if (!r->in_flight) begin_round(r);
        TRY(ranks_progress(r->state->communicator, wait, &done));
        r->in_flight = !done;
        if (!done) break;
        if (!is_last_round(r)) EACH_IN_GROUP(gradient, r, r->round) add_terms(r, gradient);
        r->round++;
    }
    return PLI_OK;
}

/* ---- The exchange handler: ranks communicate only in a step's last micro-batch ---- */

static pli_status begin(void *context) {
    replica *r = context;
    if (!r->ends_step) return PLI_OK;
    r->voted = true;
    TRY(replica_vote(r->state, CALL_STEP, PLI_OK));
    r->agreed = r->checked = true;
    r->values = 0;
    r->steps = r->state->counters[COUNTER_STEPS]->integer;
    return PLI_OK;
}

static pli_status offer(void *context, int index, const pli_tensor *value) {
    replica *r = context;
    int total = index - r->gradients.count;
    if (total < 0) {
        exchanged_gradient *gradient = &r->gradients.items[index];
        gradient->data = value->data;
        if (!r->ends_step)
            r->squares += squares_of(value->dtype, value->data, gradient->item->elements);
    } else if (total < TOTAL_COUNT) {
        r->local_totals[total] = value->data;
    }
    return r->ends_step ? advance(r, false) : PLI_OK;
}

static pli_status finish(void *context) {
    replica *r = context;
    *r->local_totals[TOTAL_SQUARES] = r->squares;
    if (!r->ends_step) return PLI_OK;
    TRY(advance(r, true));
    for (int which = 0; which < TOTAL_COUNT; which++) {
        double sum = 0;
        for (int rank = 0; rank < rank_count(r->state); rank++) sum += r->totals[rank][which];
        *r->local_totals[which] = sum;
    }
    return PLI_OK;
}

/* ---- Around a call ---- */

pli_status replica_vote(const pli_train_state *state, collective_call call, pli_status status) {
    const int64_t counts[] = {state->counters[COUNTER_STEPS]->integer,
                              state->counters[COUNTER_UPDATES]->integer};
    size_t used = (size_t)state->group_count * sizeof state->hyperparameters[0];
    return ranks_vote(
        state->communicator, call, status,
        INVARIANTS(
            {"their optimizer, or in sharding it", 2 * (uint64_t)state->optimizer + state->sharded},
            {"their parameters' names, types, roles or groups", state->structure.low64},
            {"their parameters' values", call == CALL_STEP ? state->replica->values : 0},
            {"their hyperparameters", XXH3_64bits(state->hyperparameters, used)},
            {"their seed", (uint64_t)state->counters[COUNTER_SEED]->integer},
            {"how many steps they have taken", XXH3_64bits(counts, sizeof counts)}));
}

/* Hashes the parameters, so that the ranks can compare them. A frozen tensor is copied, because a
 * view would unpack it permanently. Model state is left out, since micro-batches may have changed
 * it already. */
static pli_status hash_values(replica *r) {
    r->values = 0;
    for (int i = 0; i < r->state->parameters.count; i++) {
        const parameter *item = &r->state->parameters.items[i];
        if (item->role == PLI_MODEL_STATE) continue;
        pli_tensor tensor;
        bool frozen = item->role == PLI_FROZEN;
        TRY((frozen ? pli_store_get : pli_store_view)(r->state->store, item->name, &tensor));
        size_t bytes = (size_t)pli_tensor_count(&tensor) * pli_dtype_size(tensor.dtype);
        r->values = XXH3_64bits_withSeed(tensor.data, bytes, r->values);
        if (frozen) pli_tensor_free(&tensor);
    }
    return PLI_OK;
}

static pli_status find_stored(replica *r) {
    for (int i = 0; i < r->state->parameters.count; i++) {
        const parameter *item = &r->state->parameters.items[i];
        if (item->role == PLI_FROZEN) continue;
        pli_tensor view;
        TRY(pli_store_view(r->state->store, item->name, &view));
        if (view.dtype != item->dtype || pli_tensor_count(&view) != item->elements)
            return FAIL(PLI_ERROR_ARGUMENT,
                        "%s was added as %s, but the store now holds another type", item->name,
                        item->type);
        r->stored[i] = view.data;
    }
    return PLI_OK;
}

pli_status replica_prepare(const pli_train_state *state, bool ends_step,
                           pli_exchange_handler *handler) {
    replica *r = state->replica;
    TRY(plan(r, state));
    if (ends_step) TRY(find_stored(r));
    if (ends_step && !r->checked) TRY(hash_values(r));
    r->ends_step = ends_step;
    r->in_flight = false;
    r->round = 0;
    r->squares = 0;
    for (int i = 0; i < r->gradients.count; i++) r->gradients.items[i].data = NULL;
    memset(r->local_totals, 0, sizeof r->local_totals);
    *handler = (pli_exchange_handler){sizeof *handler, begin, offer, finish, r};
    return PLI_OK;
}

/* All-gathers sharded weights. Model state cannot be summed, so it is broadcast from the first rank
 * that had targets. */
static pli_status share_parameters(const replica *r, bool applied) {
    const pli_train_state *state = r->state;
    int source = rank_count(state) - 1;
    for (int rank = source - 1; rank >= 0; rank--)
        if (r->totals[rank][TOTAL_TARGETS] > 0) source = rank;
    for (int i = 0; i < state->parameters.count; i++) {
        const parameter *item = &state->parameters.items[i];
        if (item->role == PLI_MODEL_STATE)
            ranks_broadcast(state->communicator, source, r->stored[i],
                            bytes_in(item, item->elements));
        else if (item->role == PLI_TRAINED && state->sharded && applied)
            begin_all_gather(state, item, r->stored[i]);
    }
    return ranks_wait(state->communicator);
}

pli_status replica_conclude(pli_train_state *state, pli_status status, bool applied) {
    replica *r = state->replica;
    bool voted = r->voted, agreed = r->agreed;
    r->voted = r->agreed = false;
    if (!voted) return replica_vote(state, CALL_STEP, status);
    if (status == PLI_OK) return share_parameters(r, applied);
    if (!agreed) return status;
    /* The transport failed before the update, with some gradients summed and some not. */
    pli_train_state_discard_gradients(state);
    state->counters[COUNTER_STEPS]->integer = r->steps;
    return status;
}
