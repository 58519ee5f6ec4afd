/* The memory plan of random live ranges, against a search of every bin for every buffer. */
#include "base/scalar.h"
#include "passes/passes.h"
#include "support/running.h"

enum { BUFFERS = 150, TASKS = 2 * BUFFERS };

static int affinity(const sym *a, const sym *b) {
    if (a == b) return 3;
    if (sym_is_constant(a) || sym_is_constant(b))
        return sym_is_constant(a) && sym_is_constant(b) ? 2 : 0;
    return a->terms[0].monomial == b->terms[0].monomial ? 2 : 1;
}

/* Each buffer is written by one task, and read by one up to `longest` tasks later. */
static task_list random_tasks(rig *r, pli_graph *g, int seed, int longest) {
    sym_pool *syms = &g->syms;
    const sym *n = sym_symbol(syms, "n", 0, 1000, 1), *m = sym_symbol(syms, "m", 0, 100, 1);
    const sym *growths[] = {sym_constant(syms, 64), n, sym_plus(syms, n, 3), m,
                            sym_mul(syms, n, m)};
    task_list list = {.graph = g, .memory = &r->memory};
    for (int i = 0; i < TASKS; i++) {
        task *t = ARENA_NEW(list.memory, task, 1);
        t->views = ARENA_NEW(list.memory, buffer_view, BUFFERS);
        t->targets = ARENA_NEW(list.memory, buffer *, BUFFERS);
        VEC_PUSH(list.memory, &list.tasks, t);
    }
    for (int i = 0; i < BUFFERS; i++) {
        const uint64_t bits = (uint64_t)random_bits(seed, i);
        const int first = (int)(bits % TASKS), last = first + (int)(bits >> 16 & 0xfff) % longest;
        buffer *b = ARENA_NEW(list.memory, buffer, 1);
        *b = (buffer){.dtype = PLI_F32, .number = i};
        b->count = sym_times(syms, growths[(bits >> 32 & 0xff) % COUNT_OF(growths)],
                             1 + (int64_t)(bits >> 48 & 3));
        task *writer = list.tasks.items[first],
             *reader = list.tasks.items[int_min(last, TASKS - 1)];
        writer->targets[writer->target_count++] = reader->views[reader->view_count++].source = b;
        VEC_PUSH(list.memory, &list.buffers, b);
    }
    return list;
}

static int largest_left(task_list *list, const bool *placed) {
    int best = -1;
    for (int i = BUFFERS - 1; i >= 0; i--) {
        if (placed[i]) continue;
        const buffer *own = list->buffers.items[i],
                     *other = list->buffers.items[best < 0 ? i : best];
        double excess = typical_bytes(list, own) - typical_bytes(list, other);
        if (excess > 0 || (excess == 0 && own->first_write <= other->first_write)) best = i;
    }
    return best;
}

/* The first of the free bins that suit it best, or else a new one. */
static int best_bin(const task_list *list, const bool *placed, const buffer *wanted) {
    int affinities[BUFFERS] = {0}, bins = 0, best = 0;
    bool busy[BUFFERS] = {false};
    for (int i = 0; i < BUFFERS; i++) {
        const buffer *b = list->buffers.items[i];
        if (!placed[i]) continue;
        bins = (int)int_max(bins, b->number + 1);
        busy[b->number] |= b->first_write <= wanted->last_use && wanted->first_write <= b->last_use;
        affinities[b->number] =
            (int)int_max(affinities[b->number], affinity(b->count, wanted->count));
    }
    for (int i = 0; i < bins; i++) {
        if (busy[i]) affinities[i] = 0;
        if (affinities[i] > affinities[best]) best = i;
    }
    return affinities[best] ? best : bins;
}

RIG_TEST(each_buffer_takes_the_first_of_the_best_free_bins) {
    for (int seed = 0; seed < 30; seed++) {
        task_list list = random_tasks(r, rig_graph(r), seed, 10 + seed * seed);
        routine code = {.formulas.symbol_count = 2};
        plan_memory(&list, &(formula_builder){&code.formulas, list.memory, list.memory, {0}},
                    &code);
        bool placed[BUFFERS] = {false};
        for (int next; (next = largest_left(&list, placed)) >= 0; placed[next] = true)
            assert_int_equal(list.buffers.items[next]->number,
                             best_bin(&list, placed, list.buffers.items[next]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(INTERPRETER, each_buffer_takes_the_first_of_the_best_free_bins)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
