/* Each integer dtype and the ops on its bits, against arithmetic in 128 bits. */
#include "base/tensor.h"
#include "support/running.h"

#include <math.h>
#include <string.h>

typedef __int128 exact;

static const pli_dtype integers[] = {PLI_I8, PLI_I16, PLI_I32, PLI_I64,
                                     PLI_U8, PLI_U16, PLI_U32, PLI_U64};

static int width_of(pli_dtype dtype) { return 8 * (int)pli_dtype_size(dtype); }
static exact power(int exponent) { return (exact)1 << exponent; }
static exact bits_of(exact x, int width) { return x & (power(width) - 1); }

static exact signed_value(exact x, int width) {
    return bits_of(x + power(width - 1), width) - power(width - 1);
}

static exact wrapped(exact x, pli_dtype dtype) {
    return (pli_dtype_name(dtype)[0] == 'u' ? bits_of : signed_value)(x, width_of(dtype));
}

static exact exact_at(pli_tensor x, int64_t index) {
    uint64_t bits = 0;
    memcpy(&bits, (char *)x.data + index * width_of(x.dtype) / 8, pli_dtype_size(x.dtype));
    return wrapped(bits, x.dtype);
}

static exact floor_quotient(exact a, exact b) {
    return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int bit_length(exact x) { return x ? 1 + bit_length(x / 2) : 0; }
static int ones(exact x) { return x ? (int)(x % 2) + ones(x / 2) : 0; }

/* Each row is an op on the values x and y, and its result from the numbers a and b. */
#define CASES(CASE)                                                                              \
    CASE(pli_neg(x), -a)                                                                         \
    CASE(pli_abs(x), a < 0 ? -a : a)                                                             \
    CASE(pli_sign(x), (a > 0) - (a < 0))                                                         \
    CASE(pli_add(x, y), a + b)                                                                   \
    CASE(pli_sub(x, y), a - b)                                                                   \
    CASE(pli_mul(x, y), (exact)((uint64_t)a * (uint64_t)b))                                      \
    CASE(pli_floor_div(x, y), floor_quotient(a, b))                                              \
    CASE(pli_mod(x, y), b ? a - b *floor_quotient(a, b) : 0)                                     \
    CASE(pli_min(x, y), a < b ? a : b)                                                           \
    CASE(pli_max(x, y), a > b ? a : b)                                                           \
    CASE(pli_lt(x, y), a < b)                                                                    \
    CASE(pli_ge(x, y), a >= b)                                                                   \
    CASE(pli_lt(pli_add(x, y), x), wrapped(a + b, dtype) < a)                                    \
    CASE(pli_not(x), ~a)                                                                         \
    CASE(pli_xor(x, y), a ^ b)                                                                   \
    CASE(pli_shift_left(x, y), (exact)((unsigned __int128)a << count))                           \
    CASE(pli_shift_right_logical(x, y), bits_of(a, width) / power(count))                        \
    CASE(pli_shift_right_arithmetic(x, y), floor_quotient(signed_value(a, width), power(count))) \
    CASE(pli_popcount(x), ones(bits_of(a, width)))                                               \
    CASE(pli_clz(x), width - bit_length(bits_of(a, width)))                                      \
    CASE(pli_cast(x, PLI_I8), signed_value(a, 8))                                                \
    CASE(pli_cast(x, PLI_U64), bits_of(a, 64))                                                   \
    CASE(pli_bitcast(pli_cast(x, PLI_F32), PLI_U32), float_bits((float)a))

static exact float_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

/* The wrapped results of all cases are stacked, as u64. */
static pli_value *every_case(pli_value *x, pli_value *y) {
#define BUILD(value, result) pli_unsqueeze(pli_cast(value, PLI_U64), 0),
    pli_value *results[] = {CASES(BUILD)};
    return pli_concat(0, COUNT_OF(results), results);
}

static void check_pair(pli_tensor got, int64_t index, pli_value *x, exact a, exact b) {
    const pli_dtype dtype = pli_dtype_of(x);
    const int width = width_of(dtype), count = b < 0 || b > width ? width : (int)b;
    pli_value *y = x;
#define CHECK(value, result)                                                          \
    if (exact_at(got, index) != bits_of(wrapped(result, pli_dtype_of(value)), 64))    \
        fail_msg("%s of %s: %lld, %lld", #value, pli_dtype_name(dtype), (long long)a, \
                 (long long)b);                                                       \
    index += got.shape[1];
    CASES(CHECK)
}

RIG_TEST(each_op_agrees_with_exact_arithmetic) {
    static const int64_t edges[] = {0,         1,
                                    -1,        2,
                                    7,         8,
                                    -7,        15,
                                    16,        31,
                                    32,        63,
                                    64,        127,
                                    -128,      32767,
                                    -32768,    INT32_MAX,
                                    INT32_MIN, INT64_MAX,
                                    INT64_MIN, 0x123456789abcdef1};
    enum { EDGES = COUNT_OF(edges), PAIRS = EDGES * EDGES };
    int64_t left[PAIRS], right[PAIRS];
    for (int i = 0; i < PAIRS; i++) {
        left[i] = edges[i / EDGES];
        right[i] = edges[i % EDGES];
    }
    pli_value *x = pli_input(g, "x", "i64[n]"), *y = pli_input(g, "y", "i64[n]");
    for (int i = 0; i < COUNT_OF(integers); i++)
        pli_output(g, pli_dtype_name(integers[i]),
                   every_case(pli_cast(x, integers[i]), pli_cast(y, integers[i])));
    rig_compile(r, g);
    const int64_t shape[] = {PAIRS};
    assert_ok(RUN(r, {left, PLI_I64, 1, shape, NULL}, {right, PLI_I64, 1, shape, NULL}));
    for (int i = 0; i < COUNT_OF(integers); i++)
        for (int j = 0; j < PAIRS; j++)
            check_pair(r->outputs[i], j, pli_cast(x, integers[i]), wrapped(left[j], integers[i]),
                       wrapped(right[j], integers[i]));
}

RIG_TEST(floats_saturate) {
    pli_value *x = pli_input(g, "x", "f32[n]");
    for (int i = 0; i < COUNT_OF(integers); i++)
        pli_output(g, pli_dtype_name(integers[i]), pli_cast(x, integers[i]));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(-1e30F, 1e30F, NAN, -0.9F, 100.9F)));
    for (int i = 0; i < COUNT_OF(integers); i++) {
        const int width = width_of(integers[i]);
        const exact min = wrapped(-1, integers[i]) < 0 ? -power(width - 1) : 0;
        const exact wanted[] = {min, min + power(width) - 1, 0, 0, 100};
        for (int j = 0; j < COUNT_OF(wanted); j++)
            assert_true(exact_at(r->outputs[i], j) == wanted[j]);
    }
}

RIG_TEST(a_bit_cast_keeps_the_bits) {
    pli_value *x = pli_input(g, "x", "f32[n]"), *half = pli_cast(x, PLI_F16);
    pli_output(g, "f32", pli_bitcast(x, PLI_I32));
    pli_output(g, "f16", pli_bitcast(half, PLI_U16));
    pli_output(g, "bf16", pli_bitcast(half, PLI_BF16));
    pli_value *bits = pli_bitcast(pli_cast(x, PLI_F64), PLI_U64);
    pli_output(g, "doubled", pli_bitcast(pli_add(bits, pli_int(g, 1LL << 52)), PLI_F64));
    rig_compile(r, g);
    assert_ok(RUN(r, F32S(2, -2)));
    assert_true(exact_at(r->outputs[0], 0) == 0x40000000 &&
                exact_at(r->outputs[0], 1) == -0x40000000);
    assert_output(r, 1, "u16[2] 16384 49152");
    assert_output(r, 2, "bf16[2] 2 -2");
    assert_output(r, 3, "f64[2] 4 -4");
    assert_null(pli_bitcast(x, PLI_I64));
    assert_refused(pli_graph_status(g), "the bits of f32 cannot be read as i64");
}

RIG_TEST(unsigned_integers_are_reduced_sorted_and_index) {
    pli_value *x = pli_input(g, "x", "u64[n]"), *bytes = pli_cast(x, PLI_U8);
    pli_value *at = pli_input(g, "at", "u64[m]");
    pli_output(g, "least", pli_amin(x, 0));
    pli_output(g, "greatest", pli_argmax(x, 0));
    pli_output(g, "order", pli_argsort(x, 0, false));
    pli_output(g, "sum", pli_sum(bytes, 0));
    pli_output(g, "running", pli_cast(pli_cumsum(x, 0), PLI_I64));
    pli_output(g, "added", pli_index_add(bytes, 0, at, pli_int(g, 100)));
    pli_output(g, "of none", pli_amin(pli_slice(bytes, 0, pli_dim(x, 0), NULL, 1), 0));
    rig_compile(r, g);
    const pli_tensor words = VECTOR_OF(uint64_t, PLI_U64, 200, UINT64_MAX, 3);
    assert_ok(RUN(r, words, VECTOR_OF(uint64_t, PLI_U64, 0, 2, 2)));
    assert_output(r, 0, "u64 3");
    assert_output(r, 1, "i64 1");
    assert_output(r, 2, "i64[3] 2 0 1");
    assert_output(r, 3, "i64 458");
    assert_output(r, 4, "i64[3] 200 199 202");
    assert_output(r, 5, "u8[3] 44 255 203");
    assert_output(r, 6, "u8 255");
    assert_refused(RUN(r, words, VECTOR_OF(uint64_t, PLI_U64, UINT64_MAX)), "index");
}

RIG_TEST(a_check_sees_the_value_of_any_integer) {
    pli_check(pli_input(g, "word", "u64[n]"), pli_int(g, -5), pli_int(g, 5), "word");
    pli_check(pli_input(g, "byte", "i8[n]"), pli_int(g, -5), pli_int(g, 5), "byte");
    rig_compile(r, g);
    const pli_tensor word = VECTOR_OF(uint64_t, PLI_U64, 4), byte = VECTOR_OF(int8_t, PLI_I8, -5);
    assert_ok(RUN(r, word, byte));
    assert_refused(RUN(r, VECTOR_OF(uint64_t, PLI_U64, UINT64_MAX), byte), "word");
    assert_refused(RUN(r, word, VECTOR_OF(int8_t, PLI_I8, -6)), "byte", "-6");
}

RIG_TEST(mixed_dtypes_promote_to_one_that_holds_both) {
    static const pli_dtype rows[][3] = {
        {PLI_U8, PLI_I8, PLI_I16},   {PLI_U8, PLI_I32, PLI_I32},  {PLI_U16, PLI_I8, PLI_I32},
        {PLI_U32, PLI_I32, PLI_I64}, {PLI_U32, PLI_U8, PLI_U32},  {PLI_U64, PLI_I8, PLI_F64},
        {PLI_BOOL, PLI_U8, PLI_U8},  {PLI_U64, PLI_F16, PLI_F16}, {PLI_I8, PLI_I64, PLI_I64}};
    pli_value *x = pli_input(g, "x", "i64[n]");
    for (int i = 0; i < COUNT_OF(rows); i++) {
        pli_value *a = pli_cast(x, rows[i][0]), *b = pli_cast(x, rows[i][1]);
        assert_int_equal(pli_dtype_of(pli_add(a, b)), rows[i][2]);
        assert_int_equal(pli_dtype_of(pli_add(b, a)), rows[i][2]);
    }
}

/* The known answers that Threefry's authors publish. */
RIG_TEST(threefry_gives_the_published_answers) {
    pli_value *key = pli_input(g, "key", "u64[n]");
    pli_output(g, "y", pli_threefry(key, pli_input(g, "counter", "u64[n]")));
    rig_compile(r, g);
    assert_ok(RUN(r, VECTOR_OF(uint64_t, PLI_U64, 0, UINT64_MAX, 0x13198a2e03707344),
                  VECTOR_OF(uint64_t, PLI_U64, 0, UINT64_MAX, 0x243f6a8885a308d3)));
    assert_true(same_tensors(r->outputs[0], VECTOR_OF(uint64_t, PLI_U64, 0x6b20015999ba4efe,
                                                      0x1cb996fcbb002be7, 0xc4923a9c483df7a0)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(each_op_agrees_with_exact_arithmetic),
        ON_EACH_BACKEND(floats_saturate),
        ON_EACH_BACKEND(a_bit_cast_keeps_the_bits),
        ON_EACH_BACKEND(unsigned_integers_are_reduced_sorted_and_index),
        ON_EACH_BACKEND(a_check_sees_the_value_of_any_integer),
        ON(REFERENCE, mixed_dtypes_promote_to_one_that_holds_both),
        ON_EACH_BACKEND(threefry_gives_the_published_answers)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
