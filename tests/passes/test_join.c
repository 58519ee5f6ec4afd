/* Matmuls with the same left operand run together, and give the same bits as they do separately. */
#include "pliant_nn.h"
#include "support/quantized.h"
#include "support/running.h"

#include <string.h>

enum { DEPTH = 300, WIDE = 330, NARROW = 70 };

/* Makes outputs of three products, whose left operands are the same value or equal ones. */
typedef void builder(pli_value *x[3], pli_value *w[3]);

static void count_matmuls(void *count, const pli_kernel_profile *step) {
    *(int *)count += strcmp(step->kind, "matmul") == 0;
}

static pli_program *compile_with(rig *r, builder *build, bool shares) {
    pli_graph *g = rig_graph(r);
    pli_value *x[3], *w[] = {pli_state(g, "a", "f32[330,300]"), pli_state(g, "b", "f32[330,300]"),
                             pli_state(g, "c", "f32[70,300]")};
    for (int i = 0; i < 3; i++) x[i] = pli_input(g, (char[]){(char)('x' + i), 0}, "f32[n,300]");
    build(shares ? (pli_value *[]){x[0], x[0], x[0]} : x, w);
    return rig_compile(r, g);
}

static void set_weight(rig *r, const char *name, int64_t outputs, pli_quantization q) {
    store_random_weights(r->store, name, (int64_t[]){outputs, DEPTH},
                         (pli_weight_options){.quantization = q ? q : PLI_QUANTIZATION_INT8}, -1);
    if (!q) rig_set(r, name, rig_get(r, name));
}

static void check(rig *r, builder *build, int expected_launches) {
    static const pli_quantization formats[][3] = {
        {PLI_QUANTIZATION_NONE},
        {PLI_QUANTIZATION_Q4_K, PLI_QUANTIZATION_INT4, PLI_QUANTIZATION_Q4_1},
        {PLI_QUANTIZATION_Q4_0, PLI_QUANTIZATION_Q6_K, PLI_QUANTIZATION_NONE},
        {PLI_QUANTIZATION_IQ4_NL, PLI_QUANTIZATION_INT8, PLI_QUANTIZATION_Q5_0}};
    static const int64_t rows[] = {0, 1, 3, 21, 53};
    pli_program *apart = compile_with(r, build, false), *joined = compile_with(r, build, true);
    for (int i = 0; i < COUNT_OF(formats) * COUNT_OF(rows); i++) {
        const pli_quantization *q = formats[i / COUNT_OF(rows)];
        for (int j = 0; j < 3; j++)
            set_weight(r, (char[]){(char)('a' + j), 0}, j < 2 ? WIDE : NARROW, q[j]);
        pli_tensor x = rig_noise(r, i, PLI_F32, SHAPE(rows[i % COUNT_OF(rows)], DEPTH)),
                   expected[3];
        r->program = apart;
        assert_ok(RUN(r, x, x, x));
        const int outputs = rig_info(r).outputs;
        for (int j = 0; j < outputs; j++) expected[j] = rig_copy(r, r->outputs[j]);
        int launches = 0;
        r->program = joined;
        pli_set_profile_callback(count_matmuls, &launches);
        pli_status status = RUN(r, x, x, x);
        pli_set_profile_callback(NULL, NULL);
        assert_ok(status);
        assert_int_equal(launches, expected_launches);
        for (int j = 0; j < outputs; j++) assert_true(same_tensors(r->outputs[j], expected[j]));
    }
}

static void attention_inputs(pli_value *x[3], pli_value *w[3]) {
    for (int i = 0; i < 3; i++)
        pli_output(pli_graph_of(*x), (char[]){(char)('p' + i), 0},
                   pli_softmax(pli_linear(x[i], w[i], NULL), -1));
}

static void gated(pli_value *x[3], pli_value *w[3]) {
    pli_output(pli_graph_of(*x), "inner",
               pli_mul(pli_silu(pli_linear(x[0], w[0], NULL)), pli_linear(x[1], w[1], NULL)));
}

/* Whichever product comes second reads columns of the other that are not its own. */
static void mirrored(pli_value *x[3], pli_value *w[3]) {
    pli_value *first = pli_slice(pli_linear(x[0], w[0], NULL), 1, NULL, NULL, -1);
    pli_output(pli_graph_of(*x), "sum", pli_add(first, pli_linear(x[1], w[1], NULL)));
}

static void through_another_step(pli_value *x[3], pli_value *w[3]) {
    pli_value *first = pli_cumsum(pli_linear(x[0], w[0], NULL), 1);
    pli_output(pli_graph_of(*x), "sum", pli_add(first, pli_linear(x[1], w[1], NULL)));
}

RIG_TEST(independent_products_are_joined) { check(r, attention_inputs, 1); }

RIG_TEST(a_product_may_read_the_same_element_of_another) { check(r, gated, 1); }

RIG_TEST(a_product_that_needs_more_of_another_waits_for_it) {
    check(r, mirrored, 2);
    check(r, through_another_step, 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(NATIVE, independent_products_are_joined),
        ON(NATIVE, a_product_may_read_the_same_element_of_another),
        ON(NATIVE, a_product_that_needs_more_of_another_waits_for_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
