/* Recurrent layers in a cache: one answer under every lifetime and layout, snapshots, and files. */
#include "base/scalar.h"
#include "nn/kv_fixtures.h"

#include <string.h>

#define VERSION_2 TEST_DATA "/caches/version2.safetensors"

/* Compiles a graph that must update its pools of states with no copy. */
static pli_program *compile_in_place(rig *r, const pli_graph *g) {
    pli_explanation *explanation = pli_explain(g);
    char *text = pli_explanation_print(explanation, PLI_EXPLAIN_TEXT);
    assert_made(text);
    assert_null(strstr(strstr(text, "forced copies of state"), "pliant/kv/states/"));
    pli_text_free(text);
    pli_explanation_free(explanation);
    return rig_compile(r, g);
}

/* A convolution and the gated delta rule, from x [..., tokens] to the same shape. */
static pli_value *mixer(pli_kv *kv, pli_value *x, pli_value *positions) {
    pli_graph *g = pli_graph_of(x);
    pli_value *taps = pli_sin(pli_cast(pli_arange(pli_int(g, 1), pli_int(g, 21)), PLI_F32));
    taps = pli_reshape(taps, PLI_VALUES(pli_int(g, 5), pli_int(g, 4)));
    x = pli_kv_causal_conv(kv, "conv", pli_squeeze(waves(x, positions, 1, 5, 0.2), -2), taps);
    x = pli_sum(x, -1);
    pli_value *gate = pli_sigmoid(pli_unsqueeze(x, -1));
    pli_value *k = pli_mul(waves(x, positions, 2, 3, 0.7), pli_float(g, 0.5));
    pli_value *y = pli_kv_linear_attention(
        kv, "scan", waves(x, positions, 2, 3, 0.3), k, waves(x, positions, 4, 5, 0.11),
        SIZED(pli_linear_attention_options, .log_decay = pli_mul(gate, pli_float(g, -0.1)),
              .beta = gate));
    return pli_sum(pli_sum(y, -1), -1);
}

static pli_value *advance_and_mix(pli_kv *kv, pli_value *x, const pli_kv_advance_options *rows) {
    return mixer(kv, x, pli_kv_advance(kv, x, -1, rows));
}

static pli_program *ragged_program(rig *r, pli_kv_lifetime lifetime, int64_t window) {
    pli_graph *g = rig_graph(r);
    pli_value *x = pli_input(g, "x", "f32[tokens]"), *offsets = pli_input(g, "offsets", "i64[m]");
    pli_kv *kv = pli_kv_new(g, lifetime, NULL);
    pli_value *y = advance_and_mix(kv, x, ADVANCE(.offsets = offsets));
    pli_output(g, "y", window ? probe(kv, "probe", y, window) : y);
    return compile_in_place(r, g);
}

static pli_program *sum_program(rig *r) {
    pli_graph *g = rig_graph(r);
    pli_value *x = pli_input(g, "x", "f32[rows, n]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_kv_advance(kv, x, 1, NULL);
    pli_value *sums = running_sum(kv, "sum", x);
    pli_check(pli_cast(sums, PLI_I64), pli_int(g, 0), pli_int(g, 1000), "a sum");
    pli_output(g, "sums", sums);
    return compile_in_place(r, g);
}

/* ---- Lifetimes and layouts ---- */

RIG_TEST(a_call_scoped_cache_equals_one_pass_and_so_do_its_gradients) {
    pli_value *x = pli_input(g, "x", "f32[2, 3, n]"), *one = pli_int(g, 1);
    output_with_gradient(x, advance_and_mix(cache_for(g, PLI_KV_UNCACHED, 0), x, NULL), "y", "dx");

    pli_kv *kv = cache_for(g, PLI_KV_CALL_SCOPED, 64);
    pli_value *first = advance_and_mix(kv, pli_narrow(x, 2, pli_int(g, 0), pli_int(g, 2)), NULL);
    pli_value *step = pli_loop_begin(pli_sub(pli_dim(x, 2), pli_int(g, 2)), NULL);
    pli_value *token = pli_narrow(x, 2, pli_add(step, pli_int(g, 2)), one);
    pli_variable *rest = pli_collect(pli_squeeze(advance_and_mix(kv, token, NULL), 2));
    pli_loop_end(g);
    pli_value *y = pli_concat(2, PLI_VALUES(first, pli_permute(pli_read(rest), PLI_AXES(1, 2, 0))));
    output_with_gradient(x, y, "cached", "cached_dx");
    rig_compile(r, g);
    assert_ok(RUN(r, rig_noise(r, 1, PLI_F32, SHAPE(2, 3, 9))));
    assert_true(same_tensors(r->outputs[0], r->outputs[2]));
    assert_close(r->outputs[3], r->outputs[1], 1e-5);
}

/* Two padded calls, the second of which advances twice, give what one ragged pass does. */
RIG_TEST(padding_reaches_no_state) {
    pli_value *x = pli_input(g, "x", "f32[rows, n]"), *counts = pli_input(g, "counts", "i64[rows]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_output(g, "first", advance_and_mix(kv, x, ADVANCE(.counts = counts)));
    pli_value *reversed = pli_slice(counts, 0, NULL, NULL, -1);
    pli_output(g, "second", advance_and_mix(kv, x, ADVANCE(.counts = reversed)));
    pli_program *padded = compile_in_place(r, g);
    ragged_program(r, PLI_KV_UNCACHED, 0);
    assert_ok(RUN(r, F32S(1, 2, 1, 2, 3, 3, 3, 3, 4, 5, 4, 5), I64S(0, 4, 8, 12)));
    const float *y = rig_copy(r, r->outputs[0]).data;

    r->program = padded;
    pli_kv_cache *cache = CACHE(.rows = 3);
    for (int call = 0; call < 2; call++) {
        pli_tensor tokens = viewed(F32S(1, 2, NAN, 3, NAN, NAN, 4, 5, NAN), SHAPE(3, 3), NULL);
        assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 2), tokens, I64S(2, 1, 0)));
        const float *at = y + 2 * call;
        float first[] = {at[0], at[1], 0, at[4], 0, 0, 0, 0, 0};
        float second[] = {0, 0, 0, at[5], 0, 0, at[8], at[9], 0};
        assert_memory_equal(r->outputs[0].data, first, sizeof first);
        assert_memory_equal(r->outputs[1].data, second, sizeof second);
    }
    pli_kv_cache_free(cache);
}

RIG_TEST(a_row_that_has_finished_keeps_its_state) {
    pli_value *steps = pli_input(g, "steps", "i64[rows]");
    pli_value *ones =
        pli_full(pli_int(g, 1), PLI_F32, PLI_VALUES(pli_dim(steps, 0), pli_int(g, 1)));
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_variable *finished = pli_variable_new(pli_le(steps, pli_int(g, 0)));
    pli_value *step = pli_loop_begin(pli_int(g, 5), finished);
    pli_kv_advance(kv, ones, 1, NULL);
    running_sum(kv, "sum", ones);
    pli_write(finished, pli_le(steps, pli_add(step, pli_int(g, 1))));
    pli_output(g, "iterations", pli_loop_end(g));
    compile_in_place(r, g);
    pli_kv_cache *cache = CACHE(.rows = 3);
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 5), I64S(1, 4, 0)));
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 5), I64S(0, 2, 3)));
    sum_program(r);
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 1), viewed(F32S(0, 0, 0), SHAPE(3, 1), NULL)));
    assert_output(r, 0, "f32[3,1] 1 6 3");
    pli_kv_cache_free(cache);
}

/* ---- Between calls ---- */

static void assert_sum(rig *r, pli_kv_cache *cache, int row, float added, float sum) {
    assert_ok(feed(r, cache, row, F32S(added)));
    assert_true(number_at(r->outputs[0], 0) == sum);
}

RIG_TEST(a_refused_call_leaves_the_states_as_they_were) {
    sum_program(r);
    pli_kv_cache *cache = CACHE(.rows = 1);
    assert_sum(r, cache, 0, 5, 5);
    assert_refused(feed(r, cache, 0, F32S(1, 2000)), "a sum", "2006");
    assert_int_equal(pli_kv_cache_length(cache, 0), 1);
    assert_int_equal(info_of(cache).live_bytes, sizeof(float));
    assert_sum(r, cache, 0, 1, 6);
    pli_kv_cache_free(cache);
}

RIG_TEST(a_row_rewinds_to_its_snapshots_alone) {
    sum_program(r);
    pli_kv_cache *cache = CACHE(.rows = 1);
    assert_ok(feed(r, cache, 0, F32S(1, 2)));
    assert_ok(pli_kv_cache_snapshot(cache, 0));
    assert_ok(pli_kv_cache_fork(cache, 0, 1));
    pli_kv_cache_info info = info_of(cache);
    assert_true(info.layers == 1 && info.recurrent_layers == 1);
    assert_true(info.live_bytes == 4 && info.state_bytes == 4);
    assert_ok(feed(r, cache, 0, F32S(4, 8, 16)));
    assert_ok(pli_kv_cache_snapshot(cache, 0));
    assert_sum(r, cache, 0, 32, 63);
    assert_int_equal(info_of(cache).live_bytes, 3 * 4);

    static const int64_t points[] = {0, 0, 2, 2, 2, 5, 6, 6};
    for (int most = 0; most < COUNT_OF(points); most++)
        assert_int_equal(pli_kv_cache_rewind_point(cache, 0, most), points[most]);
    assert_int_equal(pli_kv_cache_rewind_limit(cache, 0), 2);
    assert_int_equal(pli_kv_cache_rewind_point(cache, 2, 0), -1);
    assert_refused(pli_kv_cache_rewind(cache, 0, 4), "to 4 tokens", "snapshot", "below is 2");
    assert_ok(pli_kv_cache_drop_snapshot(cache, 0, 2));
    assert_refused(pli_kv_cache_rewind(cache, 0, 2), "below is 0");
    for (int again = 0; again < 2; again++) {
        assert_ok(pli_kv_cache_rewind(cache, 0, 5));
        assert_sum(r, cache, 0, 100, 131);
        assert_sum(r, cache, 1, 100, 103);
        assert_ok(pli_kv_cache_rewind(cache, 1, 2));
    }
    assert_ok(pli_kv_cache_rewind(cache, 0, 0));
    assert_sum(r, cache, 0, 7, 7);
    assert_ok(pli_kv_cache_reset(cache, PLI_ALL_ROWS));
    assert_ok(pli_kv_cache_trim(cache));
    assert_true(info_of(cache).live_bytes == 0 && info_of(cache).bytes == 4);
    pli_kv_cache_free(cache);
}

/* The file has sum_program's rows [1, 2, 4], with snapshots at 1 and 3; []; and [9]. */
RIG_TEST(version_2_still_loads) {
    sum_program(r);
    pli_kv_cache *cache = CACHE(.rows = 3);
    assert_ok(pli_kv_cache_load(cache, VERSION_2, NULL));
    assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 1), viewed(F32S(1, 1, 1), SHAPE(3, 1), NULL)));
    assert_output(r, 0, "f32[3,1] 8 1 10");
    assert_ok(pli_kv_cache_rewind(cache, 0, 3));
    assert_ok(pli_kv_cache_rewind(cache, 0, 1));
    assert_sum(r, cache, 0, 10, 11);
    pli_kv_cache_free(cache);

    ragged_program(r, PLI_KV_CALLER_OWNED, 0);
    cache = CACHE(.rows = 1);
    assert_ok(pli_kv_cache_prepare(cache, r->runner, r->program));
    assert_refused(pli_kv_cache_load(cache, VERSION_2, NULL), "no recurrent layer \"sum\"");
    pli_kv_cache_free(cache);
}

RIG_TEST(the_estimate_is_what_a_cache_takes) {
    pli_value *x = pli_input(g, "x", "f32[rows, n]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_output(g, "y", probe(kv, "probe", advance_and_mix(kv, x, NULL), 0));
    rig_compile(r, g);
    pli_kv_cache *cache = CACHE(.rows = 2);
    for (int call = 0; call < 3; call++) {
        assert_ok(RUN_CACHED(r, cache, CALL(.tokens = 20), rig_noise(r, 1, PLI_F32, SHAPE(2, 20))));
        for (int row = 0; row < 2 && call == 0; row++) assert_ok(pli_kv_cache_snapshot(cache, row));
    }
    pli_explanation *explanation = pli_explain(g);
    int64_t bytes;
    assert_ok(pli_kv_cache_bytes(
        explanation, SIZED(pli_kv_sizes, .rows = 2, .length = 60, .snapshots = 1), &bytes));
    assert_int_equal(bytes, info_of(cache).bytes);
    assert_int_equal(info_of(cache).state_bytes, (3 * 5 + 4 * 3 * 5) * sizeof(float));
    pli_explanation_free(explanation);
    pli_kv_cache_free(cache);
}

/* ---- Random operations, against a plain list of tokens for each row ---- */

enum { ROWS = 4, MOST_TOKENS = 200, WINDOW = 40 };

typedef struct {
    int64_t length;
    float tokens[MOST_TOKENS];
    bool has_snapshot[MOST_TOKENS + 1];
} token_list;

typedef struct {
    rig *r;
    pli_program *cached, *uncached;
    pli_kv_cache *cache;
    const char *path;
    token_list rows[ROWS];
    int64_t draws;
    int rewinds, passed_snapshots, failed_allocations;
} trial;

static int draw(trial *t, int64_t limit) { return (int)int_mod(random_bits(5, t->draws++), limit); }

/* Wraps a call of the cache, which may meet a failed allocation and must then change nothing. */
#define ATTEMPT(t, call) (mem_fail_after(draw(t, 6) ? -1 : draw(t, 12)), survived(t, call))

static bool survived(trial *t, pli_status status) {
    mem_fail_after(-1);
    if (status != PLI_ERROR_MEMORY) assert_ok(status);
    t->failed_allocations += status != PLI_OK;
    return status == PLI_OK;
}

static void append(trial *t) {
    float tokens[ROWS * MOST_TOKENS];
    int64_t offsets[ROWS + 1] = {0};
    for (int i = 0; i < ROWS; i++)
        offsets[i + 1] =
            offsets[i] + int_min(draw(t, draw(t, 4) ? 3 : 40), MOST_TOKENS - t->rows[i].length);
    for (int64_t i = 0; i < offsets[ROWS]; i++) tokens[i] = (float)draw(t, 100);
    pli_tensor y, in[] = {{tokens, PLI_F32, 1, &offsets[ROWS], NULL},
                          {offsets, PLI_I64, 1, &(int64_t){ROWS + 1}, NULL}};
    if (!ATTEMPT(t, pli_kv_cache_run(t->cache, CALL(.tokens = 40), t->r->runner, t->cached, 2, in,
                                     1, &y)))
        return;
    t->r->program = t->uncached;
    for (int i = 0; i < ROWS; i++) {
        token_list *row = &t->rows[i];
        int64_t start = row->length;
        size_t bytes = (size_t)(offsets[i + 1] - offsets[i]) * sizeof *tokens;
        if (bytes == 0) continue;
        memcpy(row->tokens + start, tokens + offsets[i], bytes);
        row->length += offsets[i + 1] - offsets[i];
        assert_ok(RUN(t->r, {row->tokens, PLI_F32, 1, &row->length, NULL}, I64S(0, row->length)));
        assert_memory_equal((float *)y.data + offsets[i], (float *)t->r->outputs[0].data + start,
                            bytes);
    }
    pli_tensor_free(&y);
}

static void rewind_row(trial *t, int index) {
    token_list *row = &t->rows[index];
    int64_t most = draw(t, row->length + 1), wanted = most;
    while (wanted > 0 && wanted < row->length && !row->has_snapshot[wanted]) wanted--;
    int64_t point = pli_kv_cache_rewind_point(t->cache, index, most);
    if (point != wanted) { /* the window has freed its first page */
        assert_true(point == 0 && info_of(t->cache).layers == 3);
        t->passed_snapshots++;
    }
    if (point != most) assert_refused(pli_kv_cache_rewind(t->cache, index, most), "snapshot");
    if (point == 0 && row->length < MOST_TOKENS) return;
    assert_ok(pli_kv_cache_rewind(t->cache, index, point));
    t->rewinds += point > 0 && point < row->length;
    while (row->length > point) row->has_snapshot[row->length--] = false;
}

static void reorder(trial *t) {
    int sources[ROWS];
    token_list rows[ROWS];
    for (int i = 0; i < ROWS; i++) rows[i] = t->rows[sources[i] = draw(t, ROWS)];
    if (ATTEMPT(t, pli_kv_cache_reorder(t->cache, ROWS, sources)))
        memcpy(t->rows, rows, sizeof rows);
}

static void take_a_step(trial *t) {
    int index = draw(t, ROWS), other = draw(t, ROWS);
    token_list *row = &t->rows[index];
    switch (draw(t, 16)) {
    case 0: reorder(t); break;
    case 1:
        if (ATTEMPT(t, pli_kv_cache_fork(t->cache, other, index))) *row = t->rows[other];
        break;
    case 2: (void)ATTEMPT(t, pli_kv_cache_trim(t->cache)); break;
    case 3:
        assert_ok(pli_kv_cache_save(t->cache, t->path, NULL));
        (void)ATTEMPT(t, pli_kv_cache_load(t->cache, t->path, NULL));
        break;
    case 4:
    case 5:
    case 6:
        if (ATTEMPT(t, pli_kv_cache_snapshot(t->cache, index)))
            row->has_snapshot[row->length] = true;
        break;
    case 7:
    case 8:
    case 9: rewind_row(t, index); break;
    default: append(t);
    }
    for (int i = 0; i < ROWS; i++)
        assert_int_equal(pli_kv_cache_length(t->cache, i), t->rows[i].length);
}

RIG_TEST(random_operations_give_the_bits_of_one_pass) {
    for (int64_t window = 0; window <= WINDOW; window += WINDOW) {
        trial t = {r, .uncached = ragged_program(r, PLI_KV_UNCACHED, window),
                   .cache = CACHE(.rows = ROWS),
                   .path = testing_write(testing_folder(), "cache", "", 0)};
        t.cached = ragged_program(r, PLI_KV_CALLER_OWNED, window);
        for (int step = 0; step < 600; step++) take_a_step(&t);
        assert_true(t.rewinds > 5 && t.failed_allocations > 5);
        assert_int_equal(t.passed_snapshots > 0, window > 0);
        assert_ok(pli_kv_cache_reset(t.cache, PLI_ALL_ROWS));
        assert_int_equal(info_of(t.cache).live_bytes, 0);
        pli_kv_cache_free(t.cache);
    }
}

/* ---- Mistakes ---- */

RIG_TEST(mistakes_are_named) {
    pli_value *x;
    pli_kv *kv = advanced(r, PLI_KV_CALLER_OWNED, "f32[rows, n]", &x);
    assert_refused(pli_kv_set_state(kv, "a", x), "pli_kv_set_state(a)", "pli_kv_state first");
    kv = advanced(r, PLI_KV_CALLER_OWNED, "f32[rows, n]", &x);
    assert_fails(pli_kv_state(kv, "a", PLI_F32, PLI_VALUES(pli_dim(x, 1))), "constant size");
    kv = advanced(r, PLI_KV_UNCACHED, "f32[rows, n]", &x);
    assert_made(pli_kv_state(kv, "a", PLI_F32, 0, NULL));
    assert_refused(pli_kv_set_state(kv, "a", x), "dtype and the shape");
    kv = advanced(r, PLI_KV_CALL_SCOPED, "f32[rows, n]", &x);
    assert_made(running_sum(kv, "a", x));
    assert_made(pli_kv_advance(kv, x, -1, NULL));
    assert_fails(pli_kv_state(kv, "a", PLI_I64, 0, NULL), "keep its dtype");
    kv = advanced(r, PLI_KV_CALL_SCOPED, "f32[rows, n]", &x);
    assert_made(running_sum(kv, "a", x));
    assert_made(pli_kv_advance(kv, x, -1, NULL));
    assert_fails(probe(kv, "a", x, 0), "not both");
    kv = advanced(r, PLI_KV_CALL_SCOPED, "f32[rows, n]", &x);
    assert_fails(
        pli_kv_linear_attention(kv, "a", x, x, x, SIZED(pli_linear_attention_options, .states = x)),
        "the cache sets");

    /* A state that is read and never set keeps the rows from growing past it. */
    kv = advanced(r, PLI_KV_CALLER_OWNED, "f32[rows, n]", &x);
    pli_output(pli_graph_of(x), "y", running_sum(kv, "a", x));
    pli_output(pli_graph_of(x), "unset", pli_kv_state(kv, "b", PLI_F32, 0, NULL));
    rig_compile(r, pli_graph_of(x));
    pli_kv_cache *cache = CACHE(.rows = 1);
    assert_ok(feed(r, cache, 0, F32S(1)));
    assert_int_equal(pli_kv_cache_length(cache, 0), 0);
    pli_kv_cache_free(cache);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(INTERPRETER, a_call_scoped_cache_equals_one_pass_and_so_do_its_gradients),
        ON_EACH_BACKEND(padding_reaches_no_state),
        ON(INTERPRETER, a_row_that_has_finished_keeps_its_state),
        ON(INTERPRETER, a_refused_call_leaves_the_states_as_they_were),
        ON(INTERPRETER, a_row_rewinds_to_its_snapshots_alone),
        ON(INTERPRETER, version_2_still_loads),
        ON(INTERPRETER, the_estimate_is_what_a_cache_takes),
        ON(NATIVE, random_operations_give_the_bits_of_one_pass),
        ON(INTERPRETER, mistakes_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
