/* The modelled instructions: what AMX's refuse, what they compute, and that hardware agrees. */
#include "kernels/harness.h"
#include "model/include/tiles.h"
#include "runtime/plan.h"

#include "kernels/amx_tiles.h"

#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static uint8_t memory[TILE_HEIGHT * TILE_ROW_BYTES];

static void configure_three(int rows, int bytes, int right_rows) {
    tiles_configure(&(tile_config){.palette = 1,
                                   .row_bytes = {8, (uint16_t)bytes, 8},
                                   .rows = {2, (uint8_t)rows, (uint8_t)right_rows}});
}

static void *zero_a_tile(void *unused) {
    _tile_zero(0);
    return unused;
}

enum { MISTAKES = 10 };

static void make_mistake(int which) {
    pthread_t other;
    configure_three(which == 0   ? 3
                    : which == 1 ? 17
                                 : 2,
                    which == 2   ? 68
                    : which == 3 ? 13
                                 : 12,
                    which == 4 ? 4 : 3);
    if (which == 5) tiles_release();
    if (which == 6) _tile_zero(3);
    if (which == 7) _tile_dpbssd(0, 0, 2);
    if (which == 8) tiles_configure(&(tile_config){.palette = 1, .reserved = {1}});
    if (which == 9 && pthread_create(&other, NULL, zero_a_tile, NULL) == 0)
        pthread_join(other, NULL);
    TILE_LOAD(1, memory, TILE_ROW_BYTES);
    _tile_dpbf16ps(0, 1, 2);
}

TEST(the_model_faults_where_the_hardware_would) {
    for (int which = 0; which <= MISTAKES; which++) {
        pid_t child = fork();
        if (child == 0) {
            setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
            signal(SIGILL, SIG_DFL);
            close(STDERR_FILENO);
            make_mistake(which);
            _exit(0);
        }
        int status = 0;
        assert_int_equal(waitpid(child, &status, 0), child);
        assert_int_equal(WIFSIGNALED(status) ? WTERMSIG(status) : status,
                         which < MISTAKES ? SIGILL : 0);
    }
}

TEST(bytes_are_signed_as_the_instruction_says) {
    const uint8_t left[2][12] = {{0xff, 2, 0, 0, 3}, {[11] = 0x80}},
                  right[3][8] = {{0xfe, 5, 0, 0, 1}, {[4] = 7}, {[3] = 0x80, [7] = 1}};
    const int32_t expected[4][4] = {{2 + 10, -1 + 21, 16384, -128},
                                    {-254 + 10, -1 + 21, -16384, -128},
                                    {-510 + 10, 255 + 21, -16384, 128},
                                    {64770 + 10, 255 + 21, 16384, 128}};
    for (int i = 0; i < 4; i++) {
        int32_t sums[4];
        configure_three(2, 12, 3);
        TILE_LOAD(1, left, sizeof *left);
        TILE_LOAD(2, right, sizeof *right);
        if (i == 0) _tile_dpbssd(0, 1, 2);
        if (i == 1) _tile_dpbsud(0, 1, 2);
        if (i == 2) _tile_dpbusd(0, 1, 2);
        if (i == 3) _tile_dpbuud(0, 1, 2);
        TILE_STORE(0, sums, 8);
        assert_memory_equal(sums, expected[i], sizeof sums);
    }
}

/* A product, attention, and the gradients through both, as one vector. */
static array results_under(const char *set, pli_dtype dtype, const array x[3]) {
    setenv("PLIANT_ISA", set, 1);
    pli_graph *g = pli_graph_new();
    pli_value *in[] = {declare(pli_input, g, "q", dtype, "[t, 4, d]"),
                       declare(pli_input, g, "k", dtype, "[t, 2, d]"),
                       declare(pli_input, g, "w", dtype, "[d, d]")},
              *all[4];
    pli_attention_options options = {.size = sizeof options, .causal = true};
    all[3] = pli_attention(in[0], in[1], pli_matmul(in[1], in[2]), &options);
    assert_ok(pli_vjp(1, &all[3], &in[0], 3, in, all));
    for (int i = 0; i < 4; i++) all[i] = pli_flatten(all[i], 0, -1);
    pli_output(g, "results", pli_concat(0, 4, all));
    pli_program *program = pli_compile(
        g, &(pli_compile_options){.size = sizeof(pli_compile_options), PLI_BACKEND_INTERPRETER});
    assert_made(program);
    array results;
    assert_ok(try_run(2, program, &results, 3, x));
    pli_program_free(program);
    pli_graph_free(g);
    return results;
}

/* Compares each of these sets that the CPU has with its model. The f32 kernels sum in one order,
 * however wide their vectors, so every CPU that runs the model has at least one. */
TEST(hardware_gives_the_bits_of_the_model) {
    static const struct {
        const char *set, *model;
        pli_dtype dtype;
    } pairs[] = {{"avx2", "amx-model", PLI_F32},
                 {"avx512", "amx-model", PLI_F32},
                 {"avx512-bf16", "avx512-bf16-model", PLI_BF16},
                 {"amx", "amx-model", PLI_BF16}};
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++) {
        if (!plan_find_isa(pairs[i].set)->supported()) continue;
        const pli_dtype dtype = pairs[i].dtype;
        const array x[] = {array_random(dtype, SHAPE(270, 4, 40)),
                           array_random(dtype, SHAPE(270, 2, 40)),
                           array_random(dtype, SHAPE(40, 40))};
        if (!same_bits(results_under(pairs[i].set, dtype, x),
                       results_under(pairs[i].model, dtype, x)))
            fail_msg("%s differs from its model", pairs[i].set);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_model_faults_where_the_hardware_would),
        cmocka_unit_test(bytes_are_signed_as_the_instruction_says),
        cmocka_unit_test(hardware_gives_the_bits_of_the_model),
    };
    return isa_avx2.supported() ? cmocka_run_group_tests(tests, harness_start, harness_stop) : 0;
}
