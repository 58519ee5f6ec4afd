/* Attention against plain loops in double, and its promise of the same bits however it is fed. */
#include "attention_case.h"

static const head_shape small_heads = {4, 2, 8, 5};

/* Empty rows, rows without queries or without keys, and more queries than keys. */
static const row_lengths mixed_rows = {7, {3, 0, 1, 14, 2, 0, 9}, {3, 0, 290, 45, 0, 6, 4}};

/* ---- Every form at once ---- */

static array attend(const attention_case *c, cache_form form, int64_t page_size) {
    arguments a = arguments_of(c, form, page_size);
    return run(compile_case(c, form), a.count, a.items);
}

static bool is_dense(const row_lengths *lengths) {
    for (int row = 1; row < lengths->rows; row++)
        if (lengths->queries[row] != lengths->queries[0] || lengths->keys[row] != lengths->keys[0])
            return false;
    return true;
}

static array attend_in_every_form(const attention_case *c) {
    static const struct {
        cache_form form;
        int64_t page_size;
    } others[] = {{DENSE, 0},       {RAGGED, 0},     {PAGED, 32},     {PAGED, 7},
                  {FAST_PAGED, 32}, {FAST_PAGED, 1}, {FAST_PAGED, 45}};
    array result = attend(c, CONTIGUOUS, 0);
    for (int i = !is_dense(&c->lengths); i < LENGTH_OF(others); i++)
        if (!same_bits(attend(c, others[i].form, others[i].page_size), result))
            fail_msg("form %d with pages of %d gives other bits", (int)others[i].form,
                     (int)others[i].page_size);
    return result;
}

static void check(attention_case c) {
    c = with_data(c);
    assert_attention(&c, attend_in_every_form(&c));
    arrays_free();
}

/* ---- Values ---- */

TEST(one_program_serves_every_length) {
    static const int64_t edges[] = {33, 0, 1, 2, 15, 16, 17, 31, 32, 255, 256, 257, 511, 512, 513};
    for (int causal = 0; causal < 2; causal++) {
        attention_case c = {.head = small_heads, .causal = causal};
        for (int i = 0; i < LENGTH_OF(edges); i++) {
            c.lengths = (row_lengths){1, {1}, {edges[i]}};
            check(c);
            c.lengths = (row_lengths){2, {5, 5}, {edges[i], edges[i]}};
            check(c);
            c.lengths = (row_lengths){1, {edges[i]}, {edges[i] < 300 ? edges[i] : 20}};
            check(c);
        }
        c.lengths = mixed_rows;
        check(c);
        c.lengths = (row_lengths){0};
        check(c);
    }
}

TEST(heads_come_in_any_size_and_grouping) {
    static const head_shape shapes[] = {{1, 1, 1, 1},   {3, 3, 7, 33},  {6, 2, 33, 7},
                                        {2, 1, 64, 64}, {50, 1, 4, 3},  {14, 2, 9, 32},
                                        {194, 2, 2, 2}, {2, 1, 257, 3}, {1, 1, 3, 290},
                                        {2, 2, 0, 4},   {2, 1, 4, 0}};
    attention_case c = {.causal = true, .lengths = {3, {8, 1, 3}, {8, 270, 35}}};
    for (int i = 0; i < LENGTH_OF(shapes); i++) {
        c.head = shapes[i];
        check(c);
    }
    c.head = (head_shape){1, 1, 530, 515};
    c.lengths = (row_lengths){1, {50}, {50}};
    check(c);
}

TEST(queries_and_caches_take_each_dtype) {
    static const pli_dtype pairs[][2] = {{PLI_F32, PLI_BF16},
                                         {PLI_F32, PLI_F16},
                                         {PLI_BF16, PLI_F32},
                                         {PLI_F16, PLI_F16},
                                         {PLI_BF16, PLI_BF16}};
    /* Values that fill whole panels are read in place, and others are copied. */
    for (int run = 0; run < 2 * LENGTH_OF(pairs); run++) {
        int i = run / 2;
        attention_case c = with_data((attention_case){.head = {4, 2, 35, run % 2 ? 64 : 40},
                                                      .lengths = {3, {30, 1, 0}, {70, 260, 2}},
                                                      .causal = true,
                                                      .query_dtype = pairs[i][0],
                                                      .cache_dtype = pairs[i][1]});
        array result = attend(&c, FAST_PAGED, 32);
        assert_attention(&c, result);
        assert_true(same_bits(attend(&c, FAST_PAGED, 45), result));
        assert_true(same_bits(attend(&c, PAGED, 32), result));
        assert_true(same_bits(attend(&c, PAGED, 7), result));
    }
}

static array cancelling_values(bool widens) {
    pli_graph *g = pli_graph_new();
    pli_value *x[] = {pli_input(g, "q", "bf16[1, 1, 1]"), pli_input(g, "k", "bf16[2, 1, 1]"),
                      pli_input(g, "v", "bf16[2, 1, 1]")};
    for (int i = 0; widens && i < 3; i++) x[i] = pli_cast(x[i], PLI_F32);
    const uint16_t one = 0x3f80, minus_one = 0xbf80, near_minus_e = 0xc02e;
    return run(compile(g, pli_attention(x[0], x[1], x[2], NULL)),
               ARRAYS(array_of(PLI_BF16, &one, SHAPE(1, 1, 1)),
                      array_of(PLI_BF16, (uint16_t[]){0, minus_one}, SHAPE(2, 1, 1)),
                      array_of(PLI_BF16, (uint16_t[]){one, near_minus_e}, SHAPE(2, 1, 1))));
}

/* The values nearly cancel, so the result shows whether the weight 1/e was rounded to 47/128. */
TEST(weights_are_rounded_only_for_bf16_operands_on_a_matrix_unit) {
    for (int widens = 0; widens < 2; widens++) {
        double weight = !widens && pli_has_matrix_unit() ? 47.0 / 128 : exp(-1);
        array result = cancelling_values(widens);
        assert_true(array_is_near(&result, 0, (1 - 2.71875 * weight) / (1 + exp(-1)), 1e-6));
    }
}

TEST(a_window_limits_what_a_query_sees) {
    static const int64_t windows[] = {1, 2, 31, 32, 33, 255, 256, 257, INT64_MAX};
    for (int i = 0; i < 2 * LENGTH_OF(windows); i++)
        check((attention_case){.head = small_heads,
                               .lengths = {4, {40, 1, 30, 6}, {40, 600, 530, 2}},
                               .causal = i % 2,
                               .window = windows[i / 2]});
    check((attention_case){.head = {1, 1, 4, 4}, .lengths = {1, {600}, {600}}, .window = 65});
}

TEST(masks_and_biases_apply_alone_and_together) {
    static const attention_case kinds[] = {
        {.masked = true},
        {.biased = true, .scale = -0.4F},
        {.masked = true, .biased = true, .causal = true, .window = 40},
        {.biased = true, .soft_cap = 0.75F, .table_width = 25}};
    for (int i = 0; i < LENGTH_OF(kinds); i++) {
        attention_case c = kinds[i];
        c.head = small_heads;
        c.lengths = mixed_rows;
        check(c);
        c.lengths = (row_lengths){2, {27, 27}, {259, 259}};
        check(c);
    }
}

TEST(huge_scores_do_not_overflow) {
    check((attention_case){
        .head = small_heads, .lengths = {2, {9, 1}, {700, 520}}, .biased = true, .scale = 60});
}

TEST(the_reference_backend_agrees) {
    static const attention_case kinds[] = {
        {.cache_dtype = PLI_BF16},
        {.causal = true, .scale = 0.7F},
        {.masked = true, .biased = true, .causal = true, .window = 3},
        {.window = 4, .soft_cap = 0.75F, .table_width = 5}};
    static const row_lengths lengths[] = {
        {2, {3, 3}, {5, 5}}, {5, {2, 0, 4, 1, 0}, {6, 3, 2, 0, 0}}, {1, {2}, {0}}, {0}};
    for (int i = 0; i < LENGTH_OF(kinds); i++) {
        for (int j = 0; j < LENGTH_OF(lengths); j++) {
            attention_case c = kinds[i];
            c.head = small_heads;
            c.lengths = lengths[j];
            c.backend = PLI_BACKEND_REFERENCE;
            c = with_data(c);
            for (cache_form form = is_dense(&c.lengths) ? DENSE : RAGGED; form <= FAST_PAGED;
                 form++)
                assert_attention(&c, attend(&c, form, 4));
        }
    }
}

/* ---- What is not seen has no effect ---- */

static void poison_key(const attention_case *c, int64_t key, float poison) {
    for (int i = 0; i < 2; i++) {
        const array *cache = i ? &c->v : &c->k;
        int64_t width = cache->shape[2] * cache->shape[3];
        for (int64_t j = 0; j < width; j++) ((float *)cache->data)[key * width + j] = poison;
    }
}

TEST(masked_keys_may_hold_anything) {
    for (int biased = 0; biased < 2; biased++) {
        attention_case c = with_data((attention_case){.head = {4, 2, 8, 37},
                                                      .lengths = {1, {26}, {600}},
                                                      .masked = !biased,
                                                      .biased = biased,
                                                      .scale = biased ? 0.3F : 0});
        bool hidden[600];
        for (int key = 0; key < 600; key++) hidden[key] = key % 7 == 0 || key / 256 == 1;
        for (int64_t i = 0; i < c.mask.count; i++) ((bool *)c.mask.data)[i] &= !hidden[i % 600];
        for (int64_t i = 0; i < c.bias.count; i++)
            if (hidden[i % 600]) ((float *)c.bias.data)[i] = -INFINITY;
        array clean = attend(&c, DENSE, 0);
        assert_attention(&c, clean);
        for (int key = 0; key < 600; key++)
            if (hidden[key]) poison_key(&c, key, key % 2 ? NAN : INFINITY);
        assert_true(same_bits(attend_in_every_form(&c), clean));
        arrays_free();
    }
}

TEST(a_nan_reaches_just_the_queries_that_see_it) {
    enum { TOKENS = 270, WINDOW = 10, BAD_KEY = 250 };
    attention_case c = with_data((attention_case){
        .head = small_heads, .lengths = {1, {TOKENS}, {TOKENS}}, .causal = true, .window = WINDOW});
    array clean = attend(&c, DENSE, 0);
    poison_key(&c, BAD_KEY, NAN);
    for (cache_form form = DENSE; form <= FAST_PAGED; form++) {
        array result = attend(&c, form, 32);
        for (int64_t i = 0; i < result.count; i++) {
            int64_t distance = i / (result.count / TOKENS) - BAD_KEY;
            assert_true(distance >= 0 && distance < WINDOW
                            ? isnan(array_get(&result, i))
                            : array_get(&result, i) == array_get(&clean, i));
        }
    }
}

/* ---- The same bits, however tokens arrive ---- */

/* Returns queries [first, first + count) of a row that starts at `token`, and the keys that they
 * can see. */
static attention_case chunk_of(const attention_case *whole, int row, int64_t token, int64_t first,
                               int64_t count) {
    attention_case c = *whole;
    head_shape h = c.head;
    int64_t seen = c.lengths.keys[row] - c.lengths.queries[row] + first,
            start = row * c.slots * h.kv_heads;
    c.lengths = (row_lengths){1, {count}, {seen + count}};
    c.tokens = count;
    c.slots = seen + count;
    c.q = array_of(c.q.dtype, array_at(&c.q, (token + first) * h.heads * h.key_size),
                   SHAPE(count, h.heads, h.key_size));
    c.k = array_of(c.k.dtype, array_at(&c.k, start * h.key_size),
                   SHAPE(1, c.slots, h.kv_heads, h.key_size));
    c.v = array_of(c.v.dtype, array_at(&c.v, start * h.value_size),
                   SHAPE(1, c.slots, h.kv_heads, h.value_size));
    return c;
}

TEST(prefill_chunks_decoding_and_batches_give_the_same_bits) {
    static const int64_t chunks[] = {1, 1, 29, 1, 1, 1, 5, 215, 1, 1, 1, 100, 150, 9, 1, 1};
    for (int64_t window = 0; window <= 300; window += 300) {
        attention_case c = with_data((attention_case){.head = {3, 1, 20, 33},
                                                      .lengths = {3, {37, 1, 520}, {37, 300, 520}},
                                                      .causal = true,
                                                      .window = window,
                                                      .soft_cap = window ? 2 : 0,
                                                      .table_width = window ? 77 : 0,
                                                      .cache_dtype = PLI_BF16});
        array batched = attend(&c, RAGGED, 0);
        assert_attention(&c, batched);
        int64_t width = c.head.heads * c.head.value_size;
        for (int64_t row = 0, token = 0; row < c.lengths.rows; token += c.lengths.queries[row++]) {
            int64_t tokens = c.lengths.queries[row];
            attention_case whole_row = chunk_of(&c, (int)row, token, 0, tokens);
            array alone = attend(&whole_row, DENSE, 0);
            assert_true(array_is_part_of(&alone, &batched, token * width));
            for (int64_t i = 0, first = 0; first < tokens;
                 first += chunks[i++ % LENGTH_OF(chunks)]) {
                int64_t count = chunks[i % LENGTH_OF(chunks)];
                attention_case chunk = chunk_of(&c, (int)row, token, first,
                                                count < tokens - first ? count : tokens - first);
                array part = attend(&chunk, FAST_PAGED, 32);
                assert_true(array_is_part_of(&part, &batched, (token + first) * width));
            }
        }
        arrays_free();
    }
}

/* ---- Probes: with q = k = 0 and v[p] = p, a query gives the mean position that it sees ---- */

static array probe_values(int64_t count) {
    array values = array_zeros(PLI_F32, SHAPE(count, 1, 1));
    for (int64_t i = 0; i < count; i++) ((float *)values.data)[i] = (float)i;
    return values;
}

static attention_case probe(int64_t tokens, int64_t window) {
    attention_case c = with_data((attention_case){.head = {1, 1, 1, 1},
                                                  .lengths = {1, {tokens}, {tokens}},
                                                  .causal = true,
                                                  .window = window});
    c.q = array_zeros(PLI_F32, SHAPE(tokens, 1, 1));
    c.k = array_zeros(PLI_F32, SHAPE(1, tokens, 1, 1));
    c.v = array_reshaped(probe_values(tokens), SHAPE(1, tokens, 1, 1));
    return c;
}

static void assert_values(array result, int64_t count, const double *expected) {
    assert_int_equal(result.count, count);
    for (int64_t i = 0; i < count; i++)
        if (array_get(&result, i) != expected[i])
            fail_msg("element %d is %.9g, not %g", (int)i, array_get(&result, i), expected[i]);
}

TEST(a_probe_sees_its_window_in_any_chunks) {
    static const int64_t chunkings[][8] = {
        {8}, {2, 6}, {3, 3, 2}, {5, 1, 2}, {1, 1, 1, 1, 1, 1, 1, 1}};
    static const double means[] = {0, 0.5, 1, 2, 3, 4, 5, 6};
    attention_case c = probe(8, 3);
    for (int i = 0; i < LENGTH_OF(chunkings); i++)
        for (int64_t j = 0, first = 0; first < 8; first += chunkings[i][j++]) {
            attention_case chunk = chunk_of(&c, 0, 0, first, chunkings[i][j]);
            assert_values(attend_in_every_form(&chunk), chunk.tokens, means + first);
        }
}

TEST(a_probe_ignores_keys_beyond_a_shortened_length) {
    attention_case c = probe(10, 4);
    c.lengths = (row_lengths){1, {1}, {8}};
    c.q = array_zeros(PLI_F32, SHAPE(1, 1, 1));
    assert_values(attend(&c, CONTIGUOUS, 0), 1, (double[]){5.5});
}

TEST(a_probe_stays_within_its_packed_row) {
    pli_graph *g = pli_graph_new();
    pli_value *zeros = pli_input(g, "zeros", "f32[t, 1, 1]"),
              *v = pli_input(g, "v", "f32[t, 1, 1]");
    pli_attention_options options = {
        .size = sizeof options, .causal = true, .query_offsets = pli_input(g, "offsets", "i32[r]")};
    pli_program *program = compile(g, pli_attention(zeros, zeros, v, &options));
    array offsets = array_of(PLI_I32, (int32_t[]){0, 3, 5}, SHAPE(3));
    assert_values(
        run(program, ARRAYS(array_zeros(PLI_F32, SHAPE(5, 1, 1)), probe_values(5), offsets)), 5,
        (double[]){0, 0.5, 1, 3, 3.5});
}

TEST(a_masked_nan_is_ignored_and_a_fully_masked_query_gives_zero) {
    attention_case c = probe(3, 0);
    c.causal = false;
    c.masked = true;
    c.lengths.queries[0] = c.tokens = 2;
    c.q = array_zeros(PLI_F32, SHAPE(2, 1, 1));
    c.v = array_of(PLI_F32, (float[]){2, 4, NAN}, SHAPE(1, 3, 1, 1));
    c.mask = array_of(PLI_BOOL, (bool[]){1, 1, 0, 0, 0, 0}, SHAPE(1, 2, 3));
    assert_values(attend_in_every_form(&c), 2, (double[]){3, 0});
    c.backend = PLI_BACKEND_REFERENCE;
    assert_values(attend_in_every_form(&c), 2, (double[]){3, 0});
}

/* ---- Refusals ---- */

static void assert_refused(const attention_case *c, cache_form form, int which, array replacement,
                           const char *message) {
    array before = attend(c, form, 4), ignored;
    arguments a = arguments_of(c, form, 4);
    a.items[which] = replacement;
    assert_int_equal(try_run(1, compile_case(c, form), &ignored, a.count, a.items),
                     PLI_ERROR_ARGUMENT);
    assert_error_has(message);
    assert_true(same_bits(attend(c, form, 4), before));
}

static void check_refusals(pli_backend backend) {
    attention_case c = with_data((attention_case){.head = small_heads,
                                                  .lengths = {3, {2, 1, 2}, {6, 3, 2}},
                                                  .causal = true,
                                                  .window = 4,
                                                  .backend = backend});
    assert_refused(&c, RAGGED, QUERY_OFFSETS, INTEGERS(1, 2, 3, 5), "first offset 1");
    assert_refused(&c, RAGGED, QUERY_OFFSETS, INTEGERS(0, 2, 3, 4), "last offset 4");
    assert_refused(&c, RAGGED, QUERY_OFFSETS, INTEGERS(0, 3, 2, 5), "row length -1");
    assert_refused(&c, RAGGED, QUERY_OFFSETS, INTEGERS(0, -7, 3, 5), "offset -7");
    assert_refused(&c, RAGGED, QUERY_OFFSETS, INTEGERS(0, 2, 5), "bounds");
    assert_refused(&c, RAGGED, QUERY_OFFSETS, array_zeros(PLI_I64, SHAPE(0)), "bounds");
    assert_refused(&c, RAGGED, KEY_OFFSETS, INTEGERS(0, 6, 9, 12), "offset 12");
    assert_refused(&c, RAGGED, KEY_OFFSETS, INTEGERS(0, 9, 6, 11), "row length -3");
    assert_refused(&c, CONTIGUOUS, KEY_LENGTHS, INTEGERS(6, 7, 2), "key length 7");
    assert_refused(&c, CONTIGUOUS, KEY_LENGTHS, INTEGERS(6, 3, -1), "key length -1");
    assert_refused(&c, CONTIGUOUS, KEY_LENGTHS + 1, integer_scalar(0), "window");
    assert_refused(&c, CONTIGUOUS, 0, array_zeros(PLI_F32, SHAPE(5, 3, 8)), "h = 3");
    assert_refused(&c, PAGED, KEY_LENGTHS, INTEGERS(9, 3, 2), "key length 9");
    assert_refused(&c, PAGED, PAGE_TABLE, array_reshaped(INTEGERS(2, 7, 3, 0, 4, 0), SHAPE(3, 2)),
                   "page 7");
    assert_refused(&c, PAGED, PAGE_TABLE, array_reshaped(INTEGERS(2, 1, -1, 0, 4, 0), SHAPE(3, 2)),
                   "page -1");
}

TEST(bad_soft_caps_and_position_biases_are_refused) {
    static const struct {
        double cap;
        const char *table, *message;
    } cases[] = {{0, "f32[2, 3]", "soft_cap must be finite and above 0, not 0"},
                 {INFINITY, "f32[2, 3]", "not inf"},
                 {1, "f32[2, 4]", "an odd number of entries for a head, not 4"},
                 {1, "f32[3]", "[heads, 2 * reach + 1]"},
                 {1, "f32[3, 3]", "heads of position_bias and q differ (3 and 2)"}};
    for (int i = 0; i < LENGTH_OF(cases); i++) {
        pli_graph *g = pli_graph_new();
        pli_value *x = pli_input(g, "x", "f32[t, 2, 4]");
        pli_attention_options options = {.size = sizeof options,
                                         .soft_cap = pli_float(g, cases[i].cap),
                                         .position_bias = pli_input(g, "table", cases[i].table)};
        assert_null(pli_attention(x, x, x, &options));
        assert_int_equal(pli_graph_status(g), PLI_ERROR_ARGUMENT);
        assert_error_has(cases[i].message);
        pli_graph_free(g);
    }
}

TEST(bad_offsets_lengths_and_pages_are_refused) {
    check_refusals(PLI_BACKEND_NATIVE);
    check_refusals(PLI_BACKEND_REFERENCE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(one_program_serves_every_length),
        cmocka_unit_test(heads_come_in_any_size_and_grouping),
        cmocka_unit_test(queries_and_caches_take_each_dtype),
        cmocka_unit_test(weights_are_rounded_only_for_bf16_operands_on_a_matrix_unit),
        cmocka_unit_test(a_window_limits_what_a_query_sees),
        cmocka_unit_test(masks_and_biases_apply_alone_and_together),
        cmocka_unit_test(huge_scores_do_not_overflow),
        cmocka_unit_test(the_reference_backend_agrees),
        cmocka_unit_test(masked_keys_may_hold_anything),
        cmocka_unit_test(a_nan_reaches_just_the_queries_that_see_it),
        cmocka_unit_test(prefill_chunks_decoding_and_batches_give_the_same_bits),
        cmocka_unit_test(a_probe_sees_its_window_in_any_chunks),
        cmocka_unit_test(a_probe_ignores_keys_beyond_a_shortened_length),
        cmocka_unit_test(a_probe_stays_within_its_packed_row),
        cmocka_unit_test(a_masked_nan_is_ignored_and_a_fully_masked_query_gives_zero),
        cmocka_unit_test(bad_soft_caps_and_position_biases_are_refused),
        cmocka_unit_test(bad_offsets_lengths_and_pages_are_refused),
    };
    return run_under_each_isa(tests, LENGTH_OF(tests));
}
