/* The grouped matmul and its gradients, which must have the bits of one matmul for each group, and
 * group_by against plain loops. */
#include "harness.h"

#include "runtime/store.h"
#include "support/quantized.h"

typedef enum { PRODUCT, X_GRADIENT, WEIGHT_GRADIENT } wanted_result;

typedef struct {
    pli_dtype x_dtype, weight_dtype;
    pli_quantization quantization;
    pli_compute compute;
} operand_kind;

typedef struct {
    operand_kind kind;
    int64_t groups, out, in;
    array x, cotangent, offsets;
    array weights; /* or for quantised ones, their blocks, as bool [groups * out, bytes] */
} problem;

static int64_t below(int64_t limit) { return random_word() % limit; }

static array some_rows(array x, int64_t first, int64_t count) {
    return array_of(x.dtype, array_at(&x, first * x.shape[1]), SHAPE(count, x.shape[1]));
}

/* ---- Programs. Every size is symbolic. ---- */

static pli_value *dense_product(pli_value *x, pli_value *w) {
    if (pli_dtype_of(x) == PLI_BF16 && pli_dtype_of(w) == PLI_BF16) return pli_matmul_bf16(x, w);
    return pli_matmul(pli_cast(x, PLI_F32), pli_cast(w, PLI_F32));
}

/* The grouped program reads the state "all", and the dense one reads "one". */
static pli_program *program_of(operand_kind kind, bool grouped, wanted_result wanted,
                               pli_backend backend) {
    pli_graph *g = pli_graph_new();
    pli_value *x = declare(pli_input, g, "x", kind.x_dtype, "[rows, in]"),
              *cotangent = pli_input(g, "cotangent", "f32[rows, out]"),
              *w = declare(pli_state, g, grouped ? "all" : "one", kind.weight_dtype, "[all, in]");
    /* With a widened operand, a gradient is not rounded to 16 bits. */
    const bool is_bf16 = kind.x_dtype == PLI_BF16 && kind.weight_dtype == PLI_BF16;
    pli_value *wide[] = {pli_cast(x, PLI_F32), pli_cast(w, PLI_F32)}, *gradient;
    x = is_bf16 ? pli_cast(wide[0], PLI_BF16) : wide[0];
    w = is_bf16 ? pli_cast(wide[1], PLI_BF16) : wide[1];
    pli_value *y = grouped ? pli_grouped_matmul(x, w, pli_input(g, "offsets", "i64[bounds]"))
                           : dense_product(x, pli_transpose(w, 0, 1));
    if (wanted == PRODUCT) return compile_for(backend, g, y);
    assert_ok(pli_vjp(1, &y, &cotangent, 1, &wide[wanted == WEIGHT_GRADIENT], &gradient));
    return compile_for(backend, g, gradient);
}

/* ---- Weights ---- */

static pli_quantization_info info_of(pli_quantization q) {
    pli_quantization_info info = {.size = sizeof info};
    assert_ok(pli_quantization_get_info(q, &info));
    return info;
}

static bool is_gguf(pli_quantization q) { return q && info_of(q).gguf_type >= 0; }

/* No byte has bit 6, so any two of them are a finite f16 below 2, wherever a type has its scales.
 */
static array random_blocks(pli_quantization q, int64_t rows, int64_t in) {
    const pli_quantization_info info = info_of(q);
    array blocks = array_zeros(PLI_BOOL, SHAPE(rows, in / info.block_weights * info.block_bytes));
    for (int64_t i = 0; i < blocks.count; i++) ((uint8_t *)blocks.data)[i] = random_word() & 0xbf;
    return blocks;
}

static void store_weights(const problem *p, const char *name, int64_t group, int64_t groups) {
    const array part = some_rows(p->weights, group * p->out, groups * p->out);
    const pli_tensor tensor = array_tensor(&part);
    const pli_weight_options options = {sizeof options, p->kind.quantization,
                                        .compute = p->kind.compute, .threads = 1};
    if (!options.quantization)
        assert_ok(pli_store_set(harness.store, name, &tensor, PLI_NO_DTYPE));
    else if (!is_gguf(options.quantization))
        assert_ok(pli_store_quantize(harness.store, name, &tensor, &options));
    else
        assert_ok(pli_store_set_blocks(harness.store, name, (int64_t[]){part.shape[0], p->in},
                                       part.data, (size_t)part.count, &options));
}

static problem problem_of(operand_kind kind, int64_t out, int64_t in, array offsets,
                          int64_t spare_rows) {
    const int64_t groups = offsets.count - 1, rows = ((int64_t *)offsets.data)[groups] + spare_rows;
    const bool has_blocks = is_gguf(kind.quantization);
    if (has_blocks) in = round_up(in, info_of(kind.quantization).block_weights);
    problem p = {kind,
                 groups,
                 out,
                 in,
                 array_random(kind.x_dtype, SHAPE(rows, in)),
                 array_random(PLI_F32, SHAPE(rows, out)),
                 offsets,
                 has_blocks ? random_blocks(kind.quantization, groups * out, in)
                            : array_random(kind.weight_dtype, SHAPE(groups * out, in))};
    store_weights(&p, "all", 0, groups);
    return p;
}

static problem random_problem(operand_kind kind) {
    static const int64_t outs[] = {1, 7, 32, 33, 64, 75}, ins[] = {1, 31, 64, 100, 300},
                         sizes[] = {0, 0, 1, 1, 2, 3, 4, 5, 17, 50};
    array offsets = array_zeros(PLI_I64, SHAPE(2 + below(5)));
    int64_t *ends = offsets.data;
    for (int64_t i = 1; i < offsets.count; i++)
        ends[i] = ends[i - 1] + sizes[below(LENGTH_OF(sizes))];
    return problem_of(kind, outs[below(LENGTH_OF(outs))], ins[below(LENGTH_OF(ins))], offsets,
                      below(3));
}

/* ---- The same bits as matmul ---- */

static array grouped_result(const problem *p, wanted_result wanted, pli_backend backend) {
    return run(program_of(p->kind, true, wanted, backend), ARRAYS(p->x, p->cotangent, p->offsets));
}

static void check_result(const problem *p, wanted_result wanted) {
    const array result = grouped_result(p, wanted, PLI_BACKEND_INTERPRETER);
    const pli_program *dense = program_of(p->kind, false, wanted, PLI_BACKEND_INTERPRETER);
    const int64_t *offsets = p->offsets.data, width = wanted == PRODUCT ? p->out : p->in;
    array expected = array_zeros(
        PLI_F32, SHAPE(wanted == WEIGHT_GRADIENT ? p->groups * p->out : p->x.shape[0], width));
    for (int64_t group = 0; group < p->groups; group++) {
        const int64_t first = offsets[group], rows = offsets[group + 1] - first;
        if (rows == 0) continue;
        store_weights(p, "one", group, 1);
        array part = {0};
        assert_ok(
            try_run(1, dense, &part,
                    ARRAYS(some_rows(p->x, first, rows), some_rows(p->cotangent, first, rows))));
        array_copy(&expected, (wanted == WEIGHT_GRADIENT ? group * p->out : first) * width, &part,
                   0, part.count);
    }
    if (!same_bits(result, expected))
        fail_msg("result %d of %d groups of %d x %d in %s has other bits", (int)wanted,
                 (int)p->groups, (int)p->out, (int)p->in,
                 p->kind.quantization ? pli_quantization_name(p->kind.quantization)
                                      : pli_dtype_name(p->kind.weight_dtype));
}

static void check(problem p) {
    check_result(&p, PRODUCT);
    check_result(&p, X_GRADIENT);
    const stored_tensor *stored = store_find(harness.store, "all");
    assert_true(!stored->format == !p.kind.quantization);
    assert_true(stored->panel_axis == 0 || p.groups * p.out < PANEL);
    if (!p.kind.quantization) check_result(&p, WEIGHT_GRADIENT);
    arrays_free();
}

static const operand_kind float_kinds[] = {{.x_dtype = PLI_F32, PLI_F32},
                                           {.x_dtype = PLI_F32, PLI_BF16},
                                           {.x_dtype = PLI_BF16, PLI_BF16},
                                           {.x_dtype = PLI_F16, PLI_F16}};

TEST(floats_give_the_bits_of_a_matmul_for_each_group) {
    for (int trial = 0; trial < 6 * LENGTH_OF(float_kinds); trial++)
        check(random_problem(float_kinds[trial % LENGTH_OF(float_kinds)]));
}

TEST(quantised_weights_do_too_and_stay_packed) {
    FOR_EACH_QUANTIZATION (q)
        for (int trial = 0; trial < 3; trial++)
            check(random_problem(
                (operand_kind){PLI_F32, PLI_F32, q, trial ? PLI_COMPUTE_AUTO : PLI_COMPUTE_F32}));
}

TEST(large_groups_are_cut_by_rows_and_columns) {
    const operand_kind q4_k = {PLI_F32, PLI_F32, .quantization = PLI_QUANTIZATION_Q4_K};
    check(problem_of(q4_k, 139, 768, INTEGERS(0, 1, 1, 20), 0));
    check(problem_of(float_kinds[2], 203, 330, INTEGERS(0, 2, 19), 1));
    check(problem_of(float_kinds[0], 45, 40, INTEGERS(0, 3, 600), 0));
}

TEST(any_size_may_be_zero) {
    check(problem_of(float_kinds[0], 40, 5, INTEGERS(0, 0, 0), 0));
    check(problem_of(float_kinds[0], 40, 5, INTEGERS(0, 0), 3));
    check(problem_of(float_kinds[0], 0, 5, INTEGERS(0, 2, 3), 1));
    check(problem_of(float_kinds[0], 5, 0, INTEGERS(0, 2, 3), 1));
}

/* ---- Groups are apart, even within a panel ---- */

TEST(a_nan_stays_within_its_group) {
    enum { OUT = 21, IN = 35 };
    for (int native = 0; native < 2; native++)
        for (wanted_result wanted = PRODUCT; wanted <= WEIGHT_GRADIENT; wanted++) {
            const pli_backend backend = native ? PLI_BACKEND_INTERPRETER : PLI_BACKEND_REFERENCE;
            problem p = problem_of(float_kinds[0], OUT, IN, INTEGERS(0, 2, 2, 7), 1);
            const array clean = grouped_result(&p, wanted, backend),
                        nans = array_nans(PLI_F32, SHAPE(OUT * IN));
            array_copy(&p.weights, OUT * IN, &nans, 0, OUT * IN);
            array_copy(&p.x, 7 * IN, &nans, 0, IN);
            array_copy(&p.cotangent, 7 * OUT, &nans, 0, OUT);
            store_weights(&p, "all", 0, p.groups);
            assert_true(same_bits(grouped_result(&p, wanted, backend), clean));
        }
}

TEST(weights_quantised_along_the_other_axis_are_widened) {
    problem p = problem_of(float_kinds[0], 21, 70, INTEGERS(0, 2, 2, 7), 0);
    store_random_weights(
        harness.store, "all", p.weights.shape,
        (pli_weight_options){.quantization = PLI_QUANTIZATION_INT4, .output_axis = 1}, -1);
    layout_read(store_find(harness.store, "all"), p.weights.data);
    check_result(&p, PRODUCT);
    check_result(&p, X_GRADIENT);
}

TEST(bad_offsets_are_refused) {
    const problem p = problem_of(float_kinds[0], 3, 4, INTEGERS(0, 2, 5), 0);
    const pli_program *program = program_of(p.kind, true, PRODUCT, PLI_BACKEND_INTERPRETER);
    const struct {
        array offsets;
        const char *message;
    } cases[] = {{INTEGERS(1, 2, 5), "first offset 1"},
                 {INTEGERS(0, 4, 3), "group size -1"},
                 {INTEGERS(0, 2, 6), "offset 6"},
                 {INTEGERS(0, 1, 2, 3, 4), "all = 6"},
                 {INTEGERS(0), "bounds"}};
    for (int i = 0; i < LENGTH_OF(cases); i++) {
        array ignored;
        assert_int_equal(try_run(1, program, &ignored, ARRAYS(p.x, p.cotangent, cases[i].offsets)),
                         PLI_ERROR_ARGUMENT);
        assert_error_has(cases[i].message);
    }
}

/* ---- group_by ---- */

/* The result is the order, the offsets and the inverse, one after another. */
static pli_program *grouping_program(pli_backend backend) {
    pli_graph *g = pli_graph_new();
    pli_value *indices = pli_input(g, "indices", "i64[tokens, k]"), *parts[3];
    assert_ok(pli_group_by(indices, pli_size(g, "groups", 0, 1000), parts, parts + 1, parts + 2));
    assert_ptr_equal(pli_dim(parts[2], 1), pli_dim(indices, 1));
    parts[2] = pli_flatten(parts[2], 0, 1);
    return compile_for(backend, g, pli_concat(0, 3, parts));
}

TEST(group_by_sorts_entries_and_keeps_their_order) {
    for (int trial = 0; trial < 40; trial++) {
        const int64_t groups = trial / 2 % 10, tokens = groups ? below(12) : 0, k = below(4),
                      entries = tokens * k;
        array indices = array_zeros(PLI_I64, SHAPE(tokens, k)),
              expected = array_zeros(PLI_I64, SHAPE(2 * entries + groups + 1));
        int64_t *list = indices.data, *order = expected.data, *offsets = order + entries,
                *inverse = offsets + groups + 1, place = 0;
        for (int64_t i = 0; i < entries; i++) list[i] = below(groups);
        for (int64_t group = 0; group < groups; offsets[++group] = place)
            for (int64_t i = 0; i < entries; i++)
                if (list[i] == group) order[inverse[i] = place++] = i;
        const pli_program *program =
            grouping_program(trial % 2 ? PLI_BACKEND_REFERENCE : PLI_BACKEND_INTERPRETER);
        assert_true(same_bits(run(program, ARRAYS(indices, integer_scalar(groups))), expected));
    }
    array ignored, indices = array_reshaped(INTEGERS(0, 3), SHAPE(1, 2));
    assert_int_equal(try_run(1, grouping_program(PLI_BACKEND_INTERPRETER), &ignored,
                             ARRAYS(indices, integer_scalar(3))),
                     PLI_ERROR_ARGUMENT);
    assert_error_has("index 3");
}

/* A check of values after a state's update would cost a copy of the state. */
TEST(routing_by_top_k_needs_no_check_of_values) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[tokens, 8]"), *w = pli_state(g, "w", "f32[40, 8]"),
              *k = pli_int(g, 3), *order, *offsets, *inverse, *gradients[2];
    assert_ok(pli_group_by(pli_top_k(x, 1, k, true), pli_int(g, 8), &order, &offsets, &inverse));
    pli_value *y = pli_grouped_matmul(pli_gather(x, 0, pli_floor_div(order, k)), w, offsets);
    y = pli_sum(pli_gather(y, 0, inverse), 1);
    assert_ok(pli_vjp(1, &y, &y, PLI_VALUES(x, w), gradients));
    pli_output(g, "dx", gradients[0]);
    pli_output(g, "dw", gradients[1]);
    char *text = pli_graph_print(g);
    assert_made(text);
    assert_null(strstr(text, "check"));
    pli_text_free(text);
    pli_graph_free(g);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(floats_give_the_bits_of_a_matmul_for_each_group),
        cmocka_unit_test(quantised_weights_do_too_and_stay_packed),
        cmocka_unit_test(large_groups_are_cut_by_rows_and_columns),
        cmocka_unit_test(any_size_may_be_zero),
        cmocka_unit_test(a_nan_stays_within_its_group),
        cmocka_unit_test(weights_quantised_along_the_other_axis_are_widened),
        cmocka_unit_test(bad_offsets_are_refused),
        cmocka_unit_test(group_by_sorts_entries_and_keeps_their_order),
        cmocka_unit_test(routing_by_top_k_needs_no_check_of_values),
    };
    return run_under_each_isa(tests, LENGTH_OF(tests));
}
