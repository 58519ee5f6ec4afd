/* Attention on keys and values of i8, on seeded random problems. On each instruction set, it must
 * give the bits that it gives on their products with their scales. */
#include "arrays.h"
#include "kernels/kernels.h"

enum { THREADS = 3, MOST_SIZE = 128, ROWS = 2 };

static cpu_context cpu;

static int64_t below(int64_t limit) { return random_word() % limit; }

typedef struct {
    strided codes, scales, products;
} paged_vectors;

/* Slots from `live` on have NaN scales. `by_key` says which of the last two axes is contiguous. */
static paged_vectors random_pages(const int64_t shape[4], int64_t live, bool by_key) {
    const int64_t slots = shape[1], heads = shape[2], size = shape[3];
    const bool dense_scales = below(4) != 0;
    array codes = array_zeros(PLI_I8, 4, shape), products = array_zeros(PLI_F32, 4, shape),
          scales = array_random(PLI_F32, 3, shape);
    paged_vectors x = {
        {codes.data,
         PLI_I8,
         4,
         {shape[0], slots, heads, size},
         .strides = {heads * slots * size, by_key ? size : 1, slots * size, by_key ? 1 : slots}},
        .scales = {scales.data,
                   PLI_F32,
                   3,
                   {shape[0], slots, heads},
                   .strides = {heads * slots, dense_scales ? 1 : heads, dense_scales ? slots : 1}}};
    x.products = x.codes;
    x.products.data = products.data;
    x.products.dtype = PLI_F32;
    for (int64_t i = 0; i < scales.count; i++) {
        const int64_t key = i / heads, at[] = {key / slots, key % slots, i % heads};
        int64_t first = 0, index = 0;
        for (int axis = 0; axis < 3; axis++) {
            first += at[axis] * x.codes.strides[axis];
            index += at[axis] * x.scales.strides[axis];
        }
        float *scale = (float *)scales.data + index;
        *scale = key < live ? *scale / 100 : NAN;
        for (int64_t d = 0; d < size; d++, first += x.codes.strides[3]) {
            const int8_t code = ((int8_t *)codes.data)[first] = (int8_t)(below(256) - 128);
            ((float *)products.data)[first] = (float)code * *scale;
        }
    }
    return x;
}

static array attend(kernel_problem *problem) {
    const int64_t *shape = problem->operands[ATTENTION_QUERIES].shape;
    array result = array_nans(
        PLI_F32, SHAPE(shape[1], shape[2], problem->operands[ATTENTION_VALUES].shape[3]));
    problem->results[ATTENTION_RESULT] = result.data;
    attention_on_cpu.run(&cpu, problem);
    return result;
}

static void check_trial(int trial) {
    static const int64_t sizes[] = {5, 32, 40, 64, 96, MOST_SIZE},
                         lengths[] = {1, 17, 32, 47, 100, 257, 300};
    const int64_t kv_heads = 1 + below(2), heads = kv_heads * (1 + trial % 3),
                  size = sizes[below(LENGTH_OF(sizes))], keys = lengths[below(LENGTH_OF(lengths))],
                  tokens = 2 + below(trial % 4 ? 6 : 30), slots = below(4) ? 32 : 1 + below(70),
                  pages = ceil_div(keys, slots);
    float scale = 0.2F;
    array q = array_random(PLI_F32, SHAPE(tokens, heads, size)),
          table = array_zeros(PLI_I64, SHAPE(pages)),
          mask = array_zeros(PLI_BOOL, SHAPE(pages * slots));
    for (int64_t i = 0; i < pages; i++) ((int64_t *)table.data)[i] = i;
    /* Half of the masks hide keys with NaN scales, within the row's length. */
    const int64_t live = trial % 8 == 5 ? keys / 2 : keys;
    memset(mask.data, true, (size_t)live);
    kernel_problem scaled = {.attrs = {below(4) != 0, below(4) ? 0 : 1 + below(90)}};
    strided *x = scaled.operands;
    x[ATTENTION_QUERIES] = (strided){
        q.data, PLI_F32, 4, {1, tokens, heads, size}, .strides = {0, heads * size, size, 1}};
    x[ATTENTION_SCALE].data = &scale;
    x[ATTENTION_MASK] =
        (strided){trial % 4 == 1 ? mask.data : NULL, PLI_BOOL, .strides = {0, 0, 0, 1}};
    x[ATTENTION_QUERY_OFFSETS] =
        (strided){INTEGERS(0, 1, tokens).data, PLI_I64, 1, {ROWS + 1}, .strides = {1}};
    x[ATTENTION_KEY_LENGTHS] =
        (strided){INTEGERS(keys, keys - below(keys)).data, PLI_I64, 1, {ROWS}, .strides = {1}};
    x[ATTENTION_PAGE_TABLE] = (strided){table.data, PLI_I64, 2, {ROWS, pages}, .strides = {0, 1}};
    kernel_problem wide = scaled;
    for (int i = ATTENTION_KEYS; i <= ATTENTION_VALUES; i++) {
        const bool are_keys = i == ATTENTION_KEYS, is_usual = below(5) != 0;
        const paged_vectors cache =
            random_pages((int64_t[]){pages, slots, kv_heads,
                                     are_keys || below(2) ? size : sizes[below(LENGTH_OF(sizes))]},
                         live, are_keys != is_usual);
        wide.operands[i] = cache.products;
        x[i] = cache.codes;
        x[ATTENTION_SCALES_OF(i)] = cache.scales;
    }
    const array result = attend(&scaled);
    for (int64_t i = 0; i < result.count; i++) assert_true(isfinite(array_get(&result, i)));
    if (!same_bits(result, attend(&wide))) fail_msg("trial %d has other bits", trial);
}

TEST(codes_and_scales_give_the_bits_of_their_products) {
    for (int trial = 0; trial < 100; trial++) {
        check_trial(trial);
        arrays_free();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(codes_and_scales_give_the_bits_of_their_products)};
    const int64_t floats = attention_workspace_floats(MOST_SIZE);
    const size_t bytes = (size_t)floats * (THREADS + 1) * sizeof(float);
    cpu = (cpu_context){NULL, pool_new(THREADS), memset(malloc(bytes), 0xff, bytes), floats};
    int failures = 0;
    for (const isa *const *set = all_isas; (cpu.isa = *set); set++)
        if (!cpu.isa->supported || cpu.isa->supported())
            failures += cmocka_run_group_tests_name(cpu.isa->name, tests, NULL, NULL);
    pool_free(cpu.pool);
    free(cpu.workspace);
    return failures;
}
