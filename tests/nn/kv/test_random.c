/* Random sequences of every operation on a caller-owned cache, against a plain list of tokens for
 * each row. Results must have the bits of one pass over that list with no cache, and a probe
 * layer's must be the list's mean. Some operations meet a failed allocation, and must then change
 * nothing. */
#include "base/scalar.h"
#include "nn/kv_fixtures.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { MOST_ROWS = 6, CAPACITY = 700, MARGIN = 3, PROBE_WINDOW = 70 };

typedef struct {
    int64_t length, rewindable; /* down to which a rewind is promised */
    float tokens[CAPACITY];
} token_list;

typedef struct {
    int count;
    token_list rows[MOST_ROWS];
} token_lists;

typedef struct {
    rig *r;
    pli_program *cached, *uncached;
    pli_kv_cache *cache;
    token_lists now, saved;
    char path[256];
    int64_t seed, draws;
    int overflows, lost_rewinds, failed_allocations, long_rows;
} trial;

static int draw(trial *t, int64_t limit) {
    return (int)int_mod(random_bits(t->seed, t->draws++), limit);
}

static pli_program *model(rig *r, pli_kv_lifetime lifetime, pli_dtype dtype) {
    pli_graph *g = rig_graph(r);
    pli_value *x = pli_input(g, "x", "f32[tokens]"), *offsets = pli_input(g, "offsets", "i64[m]");
    pli_kv *kv = pli_kv_new(g, lifetime, SIZED(pli_kv_options, .dtype = dtype));
    pli_value *positions = pli_kv_advance(kv, x, 0, ADVANCE(.offsets = offsets));
    pli_output(g, "means", probe(kv, "probe", x, PROBE_WINDOW));
    x = wave_layer(kv, "narrow", x, positions, ATTENTION(.window = pli_int(g, 5)));
    x = wave_layer(kv, "wide", x, positions, ATTENTION(.window = pli_int(g, PROBE_WINDOW)));
    pli_output(g, "y", wave_layer(kv, "full", x, positions, NULL));
    return rig_compile(r, g);
}

/* Wraps a call of the cache. False if it failed for lack of memory. */
#define ATTEMPT(t, call) (starve_sometimes(t), survived(t, call))

static void starve_sometimes(trial *t) {
    mem_fail_after(draw(t, 8) ? -1 : draw(t, 1 << draw(t, 6)));
}

static bool survived(trial *t, pli_status status) {
    mem_fail_after(-1);
    if (status != PLI_ERROR_MEMORY) assert_ok(status);
    t->failed_allocations += status != PLI_OK;
    return status == PLI_OK;
}

static void check_new_tokens(trial *t, const token_list *row, int64_t count, const float *means,
                             const float *y) {
    pli_tensor all = {(void *)row->tokens, PLI_F32, 1, &row->length, NULL};
    t->r->program = t->uncached;
    assert_ok(RUN(t->r, all, I64S(0, row->length)));
    int64_t start = row->length - count;
    assert_memory_equal(y, (float *)t->r->outputs[1].data + start, (size_t)count * sizeof *y);
    for (int64_t position = start; position < row->length; position++) {
        int64_t first = int_max(position + 1 - PROBE_WINDOW, 0);
        double sum = 0;
        for (int64_t i = first; i <= position; i++) sum += row->tokens[i];
        assert_true(fabs(means[position - start] - sum / (double)(position + 1 - first)) < 1e-4);
    }
}

static void append(trial *t) {
    static float tokens[MOST_ROWS * CAPACITY];
    int rows[MOST_ROWS], count = 0, shift = draw(t, MOST_ROWS);
    int64_t offsets[MOST_ROWS + 1] = {0}, reserved[MOST_ROWS];
    bool overflows = false;
    for (int i = 0; i < t->now.count; i++) {
        if (draw(t, 3) == 0) continue;
        int added = draw(t, draw(t, 4) ? 4 : 200);
        rows[count] = (i + shift) % t->now.count;
        reserved[count] = added + (draw(t, 4) ? 0 : draw(t, 50));
        overflows |= t->now.rows[rows[count]].length + reserved[count] > CAPACITY;
        offsets[count + 1] = offsets[count] + added;
        count++;
    }
    for (int64_t i = 0; i < offsets[count]; i++) tokens[i] = (float)draw(t, 100);
    const pli_kv_call *call = CALL(.count = count, .rows = rows, .row_tokens = reserved);
    pli_tensor in[] = {{tokens, PLI_F32, 1, &offsets[count], NULL},
                       {offsets, PLI_I64, 1, &(int64_t){count + 1}, NULL}};
    pli_tensor out[2];
    if (overflows) {
        assert_refused(pli_kv_cache_run(t->cache, call, t->r->runner, t->cached, 2, in, 2, out),
                       "capacity is 700");
        t->overflows++;
        return;
    }
    if (!ATTEMPT(t, pli_kv_cache_run(t->cache, call, t->r->runner, t->cached, 2, in, 2, out)))
        return;
    for (int i = 0; i < count; i++) {
        token_list *row = &t->now.rows[rows[i]];
        int64_t added = offsets[i + 1] - offsets[i];
        if (added == 0) continue;
        memcpy(row->tokens + row->length, tokens + offsets[i], (size_t)added * sizeof *tokens);
        row->rewindable = int_max(row->rewindable, row->length + int_min(added - MARGIN, 0));
        row->length += added;
        t->long_rows += row->length > 512 + PROBE_WINDOW;
        check_new_tokens(t, row, added, (float *)out[0].data + offsets[i],
                         (float *)out[1].data + offsets[i]);
    }
    pli_tensor_free(&out[0]);
    pli_tensor_free(&out[1]);
}

static void rewind_row(trial *t, int index) {
    token_list *row = &t->now.rows[index];
    int64_t length = row->length - draw(t, 1 + int_min(row->length, draw(t, 2) ? 5 : CAPACITY));
    int64_t limit = pli_kv_cache_rewind_limit(t->cache, index);
    assert_true(limit <= row->rewindable);
    if (length > 0 && length < limit) {
        assert_refused(pli_kv_cache_rewind(t->cache, index, length), "window");
        t->lost_rewinds++;
        return;
    }
    assert_ok(pli_kv_cache_rewind(t->cache, index, length));
    row->length = length;
    row->rewindable = int_min(row->rewindable, length);
}

static void reset(trial *t, int row) {
    assert_ok(pli_kv_cache_reset(t->cache, row));
    for (int i = 0; i < t->now.count; i++)
        if (i == row || row == PLI_ALL_ROWS) t->now.rows[i] = (token_list){0};
}

static void fork_row(trial *t, int row) {
    int into = draw(t, int_min(t->now.count + 1, MOST_ROWS));
    if (!ATTEMPT(t, pli_kv_cache_fork(t->cache, row, into))) return;
    memmove(&t->now.rows[into], &t->now.rows[row], sizeof(token_list));
    t->now.count += into == t->now.count;
}

static void reorder(trial *t) {
    static token_lists next;
    int sources[MOST_ROWS];
    next.count = draw(t, MOST_ROWS + 1);
    for (int i = 0; i < next.count; i++) {
        sources[i] = draw(t, t->now.count);
        next.rows[i] = t->now.rows[sources[i]];
    }
    if (ATTEMPT(t, pli_kv_cache_reorder(t->cache, next.count, sources))) t->now = next;
}

static void drop(trial *t, int row) {
    assert_ok(pli_kv_cache_drop_row(t->cache, row));
    t->now.count--;
    memmove(&t->now.rows[row], &t->now.rows[row + 1],
            (size_t)(t->now.count - row) * sizeof(token_list));
}

static void add(trial *t) {
    int count = draw(t, MOST_ROWS - t->now.count + 1);
    if (!ATTEMPT(t, pli_kv_cache_add_rows(t->cache, count))) return;
    while (count-- > 0) t->now.rows[t->now.count++] = (token_list){0};
}

static void take_a_step(trial *t) {
    int row = t->now.count ? draw(t, t->now.count) : 0;
    switch (t->now.count ? draw(t, 24) : 0) {
    case 0: add(t); break;
    case 1: drop(t, row); break;
    case 2: reset(t, draw(t, 8) ? row : PLI_ALL_ROWS); break;
    case 3:
    case 4: fork_row(t, row); break;
    case 5: reorder(t); break;
    case 6:
    case 7:
    case 8: rewind_row(t, row); break;
    case 9: (void)ATTEMPT(t, pli_kv_cache_trim(t->cache)); break;
    case 10:
        if (draw(t, 2) && ATTEMPT(t, pli_kv_cache_save(t->cache, t->path, NULL)))
            t->saved = t->now;
        else if (ATTEMPT(t, pli_kv_cache_load(t->cache, t->path, NULL)))
            t->now = t->saved;
        break;
    default: append(t);
    }
    assert_int_equal(pli_kv_cache_rows(t->cache), t->now.count);
    for (int i = 0; i < t->now.count; i++)
        assert_int_equal(pli_kv_cache_length(t->cache, i), t->now.rows[i].length);
}

static const trial *run_trial(rig *r, pli_dtype dtype, int steps) {
    static trial t;
    t = (trial){r, model(r, PLI_KV_CALLER_OWNED, dtype), model(r, PLI_KV_UNCACHED, dtype),
                CACHE(.capacity = CAPACITY, .rewind_margin = MARGIN), .seed = dtype};
    snprintf(t.path, sizeof t.path, "%s/cache.safetensors", testing_folder());
    assert_ok(pli_kv_cache_save(t.cache, t.path, NULL));
    int64_t compiles = pli_compile_count();
    for (int step = 0; step < steps; step++) take_a_step(&t);
    assert_int_equal(pli_compile_count(), compiles);
    reset(&t, PLI_ALL_ROWS);
    assert_int_equal(info_of(t.cache).live_bytes, 0);
    pli_kv_cache_free(t.cache);
    return &t;
}

RIG_TEST(in_f32) {
    const trial *t = run_trial(r, PLI_F32, 700);
    assert_true(t->overflows && t->lost_rewinds && t->failed_allocations && t->long_rows);
}

RIG_TEST(in_bf16) { run_trial(r, PLI_BF16, 150); }
RIG_TEST(in_f16) { run_trial(r, PLI_F16, 150); }
RIG_TEST(in_i8) { run_trial(r, PLI_I8, 250); }

int main(void) {
    const struct CMUnitTest tests[] = {ON(NATIVE, in_f32), ON(NATIVE, in_bf16), ON(NATIVE, in_f16),
                                       ON(NATIVE, in_i8)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
