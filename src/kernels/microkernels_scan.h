/* The microkernels that kernels/scan_kernels.h declares. This is part of microkernels.h. */
#include "kernels/kernel_ops.h"
#include "kernels/scan_kernels.h"

/* Four vectors give enough independent sums to hide the latency of a multiply-add. */
enum { SCAN_VECTORS = 4, SCAN_COLUMNS = SCAN_VECTORS * LANES };
_Static_assert(SCAN_MAX_COLUMNS % SCAN_COLUMNS == 0, "a block must fit its scratch");

typedef vec scan_row[SCAN_VECTORS];

INLINE void load_scan_row(scan_row row, const float *data) {
    FOR_UNROLLED (v, SCAN_VECTORS) row[v] = vec_load(data, PLI_F32, v * LANES);
}

INLINE void store_scan_row(float *data, scan_row row) {
    FOR_UNROLLED (v, SCAN_VECTORS) vec_store(data + v * LANES, row[v]);
}

INLINE void add_scan_row(scan_row sums, scan_vector factors, int64_t i, scan_row terms) {
    const vec factor = vec_splat(factors.data[i * factors.stride]);
    FOR_UNROLLED (v, SCAN_VECTORS) sums[v] = vec_mul_add(factor, terms[v], sums[v]);
}

static void scan_project(float *projection, scan_vector key, state_block state, int64_t depth) {
    scan_row sums = {0}, row;
    for (int64_t i = 0; i < depth; i++) {
        load_scan_row(row, state.data + i * state.stride);
        add_scan_row(sums, key, i, row);
    }
    store_scan_row(projection, sums);
}

INLINE void scan_step_with(scan_step s, bool outputs, bool projects, bool streams) {
    scan_row update, output = {0}, projection = {0}, row;
    const vec decay = vec_splat(s.decay);
    load_scan_row(update, s.update);
    for (int64_t i = 0; i < s.depth; i++) {
        load_scan_row(row, s.from.data + i * s.from.stride);
        FOR_UNROLLED (v, SCAN_VECTORS) row[v] *= decay;
        add_scan_row(row, s.key, i, update);
        if (outputs) add_scan_row(output, s.query, i, row);
        if (projects) add_scan_row(projection, s.next_key, i, row);
        if (!projects && s.prefetch.data)
            for (size_t at = 0; at < sizeof row; at += CACHE_LINE)
                __builtin_prefetch((char *)(s.prefetch.data + i * s.prefetch.stride) + at, 0, 2);
        if (streams)
            FOR_UNROLLED (v, SCAN_VECTORS)
                vec_stream(s.to.data + i * s.to.stride + v * LANES, row[v]);
        else
            store_scan_row(s.to.data + i * s.to.stride, row);
    }
    if (streams) finish_streams();
    if (s.output) store_scan_row(s.output, output);
    if (s.projection) store_scan_row(s.projection, projection);
}

static void scan_take_step(const scan_step *step) {
    if (!step->projection)
        scan_step_with(*step, true, false, step->streams);
    else if (!step->output)
        scan_step_with(*step, false, true, false);
    else
        scan_step_with(*step, true, true, false);
}

INLINE vec multiply_scan_rows(scan_row a, scan_row b) {
    vec sum = a[0] * b[0];
    FOR_UNROLLED (v, SCAN_VECTORS - 1) sum = vec_mul_add(a[v + 1], b[v + 1], sum);
    return sum;
}

INLINE float vec_total(vec x) {
    quad sum = {x[0], x[1], x[2], x[3]};
    for (int i = 4; i < LANES; i += 4) sum += (quad){x[i], x[i + 1], x[i + 2], x[i + 3]};
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

static float scan_step_back(const scan_backward_step *step) {
    const scan_backward_step s = *step;
    scan_row update, cotangent, recalled, projection = {0}, state, gradient;
    load_scan_row(update, s.update);
    load_scan_row(cotangent, s.cotangent);
    load_scan_row(recalled, s.recalled_gradient);
    const vec decay = vec_splat(s.decay);
    const float overlap = vec_total(multiply_scan_rows(update, cotangent));
    vec decay_gradient = vec_splat(0);
    for (int64_t i = 0; i < s.depth; i++) {
        load_scan_row(state, s.state + i * SCAN_COLUMNS);
        load_scan_row(gradient, s.gradient + i * SCAN_COLUMNS);
        add_scan_row(gradient, s.query, i, cotangent);
        s.query_gradient[i] += s.decay * vec_total(multiply_scan_rows(state, cotangent)) +
                               s.key.data[i * s.key.stride] * overlap;
        s.key_gradient[i] += vec_total(vec_mul_add(decay, multiply_scan_rows(state, recalled),
                                                   multiply_scan_rows(gradient, update)));
        add_scan_row(gradient, s.key, i, recalled);
        decay_gradient += multiply_scan_rows(gradient, state);
        FOR_UNROLLED (v, SCAN_VECTORS) gradient[v] *= decay;
        add_scan_row(projection, s.previous_key, i, gradient);
        store_scan_row(s.gradient + i * SCAN_COLUMNS, gradient);
    }
    store_scan_row(s.projection, projection);
    return vec_total(decay_gradient);
}

static const scan_kernels scan_microkernels = {SCAN_COLUMNS, scan_project, scan_take_step,
                                               scan_step_back};
