/* The loops that cases.def differentiates. */
#ifndef PLIANT_TESTS_GRADIENTS_LOOP_CASES_H
#define PLIANT_TESTS_GRADIENTS_LOOP_CASES_H

#include "pliant.h"

static inline pli_value *int_like(pli_value *x, int64_t value) {
    return pli_int(pli_graph_of(x), value);
}

static inline pli_value *row_at(pli_value *x, pli_value *step) {
    return pli_squeeze(pli_narrow(x, 0, step, int_like(x, 1)), 0);
}

static inline pli_value *joined(pli_value *a, pli_value *b) {
    pli_value *rest = int_like(a, -1);
    return pli_concat(0, PLI_VALUES(pli_reshape(a, 1, &rest), pli_reshape(b, 1, &rest)));
}

static inline pli_value *recurrence(pli_value *inputs, pli_value *weight, pli_value *first) {
    pli_variable *h = pli_variable_new(first);
    pli_value *step = pli_loop_begin(pli_dim(inputs, 0), NULL);
    pli_write(h, pli_tanh(pli_add(pli_matmul(pli_read(h), weight), row_at(inputs, step))));
    pli_variable *all = pli_collect(pli_read(h));
    pli_loop_end(pli_graph_of(first));
    return joined(pli_read(all), pli_read(h));
}

/* Rows grow until they pass a threshold, each in a different iteration. */
static inline pli_value *until_large(pli_value *rows, pli_value *growth, pli_value *bound) {
    pli_variable *x = pli_variable_new(rows),
                 *done = pli_variable_new(pli_lt(pli_sum(rows, 1), int_like(rows, 0)));
    pli_loop_begin(bound, done);
    pli_value *next = pli_add(pli_read(x), pli_mul(growth, pli_tanh(pli_read(x))));
    pli_write_rows(x, next);
    pli_write(done, pli_gt(pli_sum(next, 1), int_like(rows, 3)));
    pli_variable *all = pli_collect(pli_sin(next));
    pli_loop_end(pli_graph_of(rows));
    return joined(pli_read(all), pli_read(x));
}

/* The result reaches each initial value only through the other variable. */
static inline pli_value *swapping(pli_value *a, pli_value *b, pli_value *bound) {
    pli_variable *x = pli_variable_new(a), *y = pli_variable_new(b),
                 *z = pli_variable_new(
                     pli_full(int_like(a, 1), pli_dtype_of(a), 1, (pli_value *[]){pli_dim(a, 0)}));
    pli_loop_begin(bound, NULL);
    pli_value *old = pli_read(x);
    pli_write(x, pli_read(y));
    pli_write(y, pli_read(z));
    pli_write(z, pli_sin(old));
    pli_loop_end(pli_graph_of(a));
    return pli_read(z);
}

static inline pli_value *lookups(pli_value *table, pli_value *ids) {
    pli_variable *product = pli_variable_new(row_at(table, int_like(ids, 0)));
    pli_value *step = pli_loop_begin(pli_dim(ids, 0), NULL);
    pli_write(product, pli_mul(pli_read(product), pli_gather(table, 0, row_at(ids, step))));
    pli_loop_end(pli_graph_of(ids));
    return pli_read(product);
}

/* Each step appends to a cache that starts with one live entry, and attends to all so far. */
static inline pli_value *cached_steps(pli_value *inputs, pli_value *initial) {
    pli_variable *cache = pli_variable_new(initial),
                 *h = pli_variable_new(row_at(initial, int_like(inputs, 0)));
    pli_value *step = pli_loop_begin(pli_dim(inputs, 0), NULL), *one = int_like(inputs, 1);
    pli_value *x = pli_add(pli_read(h), row_at(inputs, step)), *place = pli_add(step, one);
    pli_value *heads = pli_index_copy(pli_unsqueeze(pli_read(cache), 1), 0, place, x);
    pli_write(cache, pli_squeeze(heads, 1));
    pli_value *live = pli_narrow(heads, 0, int_like(x, 0), pli_add(place, one));
    pli_value *query = pli_unsqueeze(pli_unsqueeze(x, 0), 0);
    pli_write(h, pli_flatten(pli_attention(query, live, live, NULL), 0, 2));
    pli_loop_end(pli_graph_of(inputs));
    return joined(pli_read(h), pli_read(cache));
}

/* Each iteration writes twice into a ring buffer, at indices that repeat, and reads it before,
 * between and after. */
static inline pli_value *overwriting(pli_value *ring, pli_value *pair, pli_value *bound) {
    pli_variable *x = pli_variable_new(ring);
    pli_value *step = pli_loop_begin(bound, NULL), *before = pli_read(x);
    pli_value *indices =
        pli_mod(pli_arange(step, pli_add(step, int_like(ring, 2))), pli_dim(ring, 0));
    pli_value *between =
        pli_index_copy(before, 0, indices, pli_mul(pair, pli_cos(pli_sum(before, 0))));
    pli_write(x, pli_index_add(between, 0, int_like(ring, 0), pli_sin(pli_sum(between, 0))));
    pli_variable *all = pli_collect(pli_prod(pli_read(x), 0));
    pli_loop_end(pli_graph_of(ring));
    return joined(pli_read(all), pli_read(x));
}

/* The update's index depends on the state that it updates, so it cannot be undone. */
static inline pli_value *scattering_by_value(pli_value *values, pli_value *factor,
                                             pli_value *bound) {
    pli_variable *x = pli_variable_new(values);
    pli_loop_begin(bound, NULL);
    pli_value *old = pli_read(x);
    pli_write(
        x, pli_index_copy(old, 0, pli_argmax(old, 0), pli_sin(pli_mul(pli_amax(old, 0), factor))));
    pli_loop_end(pli_graph_of(values));
    return pli_read(x);
}

static inline pli_value *triangle(pli_value *rates, pli_value *first) {
    pli_variable *x = pli_variable_new(first);
    pli_value *outer = pli_loop_begin(pli_dim(rates, 0), NULL);
    pli_value *inner = pli_loop_begin(outer, NULL);
    pli_write(x,
              pli_sin(pli_add(pli_mul(pli_read(x), row_at(rates, inner)), row_at(rates, outer))));
    pli_variable *steps = pli_collect(pli_read(x));
    pli_loop_end(pli_graph_of(first));
    pli_variable *sums = pli_collect(pli_sum(pli_read(steps), 0));
    pli_loop_end(pli_graph_of(first));
    return joined(pli_read(sums), pli_read(x));
}

/* The branch that is not taken would give NaN. */
static inline pli_value *branches(pli_value *a, pli_value *positive, pli_value *condition) {
    pli_variable *x = pli_variable_new(a);
    pli_value *signed_by_choice = pli_where(condition, positive, pli_neg(positive));
    pli_if(condition);
    pli_write(x, pli_mul(pli_read(x), pli_sqrt(signed_by_choice)));
    pli_else(pli_graph_of(a));
    pli_write(x, pli_log(pli_neg(signed_by_choice)));
    pli_if_end(pli_graph_of(a));
    return pli_read(x);
}

static inline pli_value *odd_steps_only(pli_value *first, pli_value *factor, pli_value *bound) {
    pli_variable *x = pli_variable_new(first);
    pli_value *step = pli_loop_begin(bound, NULL);
    pli_if(pli_eq(pli_mod(step, int_like(first, 2)), int_like(first, 1)));
    pli_write(x, pli_sin(pli_mul(pli_mul(pli_read(x), factor), step)));
    pli_if_end(pli_graph_of(first));
    pli_loop_end(pli_graph_of(first));
    return pli_read(x);
}

#endif
