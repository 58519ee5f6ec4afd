/* The promises on the CUDA device, and tensors that stay there. */
#include "cuda/gpu.h"
#include "pliant_deploy.h"
#include "runtime/cuda/driver.h"
#include "support/running.h"

#include <string.h>

/* Compiles total += x @ weight, which returns the rows of the new total at `places`. */
static void compile_update(rig *r, pli_graph *g) {
    pli_value *x = pli_input(g, "x", "f32[n,2]"), *places = pli_input(g, "places", "i64[m]");
    pli_value *total = pli_state(g, "total", "f32[n,2]");
    pli_value *next = pli_add(total, pli_matmul(x, pli_state(g, "weight", "f32[2,2]")));
    pli_output(g, "rows", pli_gather(pli_assign(total, next), 0, places));
    rig_compile(r, g);
    rig_set(r, "weight", viewed(F32S(0, 1, 1, 0), SHAPE(2, 2), NULL));
}

static pli_tensor rows_of(rig *r, int64_t count) {
    return rig_counting(r, PLI_F32, SHAPE(count, 2));
}

static stand_in_controls *stand_in_or_skip(void) {
    if (!stand_in()) skip();
    return stand_in();
}

RIG_TEST(a_failed_check_changes_nothing_even_in_a_graph) {
    compile_update(r, g);
    for (int64_t rows = 2; rows <= 20; rows += 18) { /* our own product, and cuBLASLt's */
        rig_set(r, "total", rows_of(r, rows));
        for (int call = 0; call < 3; call++) {
            assert_ok(RUN(r, rows_of(r, rows), I64S(1, 0, 1)));
            pli_tensor before = rig_get(r, "total");
            assert_refused(RUN(r, rows_of(r, rows), I64S(1, -7, 1 << 30)),
                           "-7 (entry 1) is outside [0, ", "nothing was written");
            assert_true(same_tensors(rig_get(r, "total"), before));
        }
        assert_ok(RUN(r, rows_of(r, rows), I64S(1)));
        assert_output(r, 0, "f32[1,2] 14 11");
    }
}

RIG_TEST(a_tensor_beyond_the_gpus_memory_is_refused) {
    pli_value *n = pli_size(g, "n", 0, INT64_MAX);
    pli_value *all = pli_cumsum(pli_arange(pli_int(g, 0), n), 0);
    pli_output(g, "sum", pli_sum(all, 0));
    rig_compile(r, g);
    assert_int_equal(RUN(r, I64((int64_t)1 << 40)), PLI_ERROR_MEMORY);
    assert_error_has("out of memory on the GPU", "8796093022208 more bytes");
    assert_ok(RUN(r, I64(4)));
    assert_output(r, 0, "i64 10");
}

/* Each allocation fails in turn: the device's, and then the host's. */
RIG_TEST(a_lack_of_memory_changes_nothing_and_leaks_nothing) {
    stand_in_controls *gpu_state = stand_in_or_skip();
    int64_t live = gpu_state->live_bytes, refusals = 0;
    compile_update(r, g);
    pli_tensor x = rows_of(r, 20);
    for (int on_host = 0; on_host < 2; on_host++)
        for (int64_t allowed = 0;; allowed++, refusals++) {
            rig_set(r, "total", x);
            pli_runner_free(r->runner);
            r->runner = pli_runner_new(NULL);
            assert_ok(pli_runner_attach(r->runner, r->store));
            gpu_state->allocations_left = on_host ? -1 : allowed;
            mem_fail_after(on_host ? allowed : -1);
            pli_status status = RUN(r, x, I64S(1));
            gpu_state->allocations_left = -1;
            mem_fail_after(-1);
            if (status == PLI_OK) break;
            assert_int_equal(status, PLI_ERROR_MEMORY);
            assert_true(same_tensors(rig_get(r, "total"), x));
            assert_ok(RUN(r, x, I64S(1)));
            assert_output(r, 0, "f32[1,2] 5 5");
        }
    assert_true(refusals > 15);
    pli_runner_free(r->runner);
    pli_store_free(r->store);
    r->runner = NULL;
    r->store = NULL;
    assert_int_equal(gpu_state->live_bytes, live);
}

RIG_TEST(launches_go_one_by_one_if_they_cannot_be_captured) {
    stand_in_controls *gpu_state = stand_in_or_skip(), before = *gpu_state;
    compile_update(r, g);
    rig_set(r, "total", rows_of(r, 2));
    gpu_state->refuses_capture = true;
    for (int call = 0; call < 3; call++) assert_ok(RUN(r, rows_of(r, 2), I64S(1)));
    gpu_state->refuses_capture = false;
    assert_output(r, 0, "f32[1,2] 11 9");
    assert_int_equal(gpu_state->graph_launches, before.graph_launches);
}

RIG_TEST(f32_rows_keep_their_bits_on_tensor_cores) {
    pli_output(g, "y", pli_matmul(pli_input(g, "x", "f32[n,1]"), pli_state(g, "one", "bf16[1,1]")));
    rig_compile(r, g);
    rig_set(r, "one", viewed(VECTOR_OF(uint16_t, PLI_BF16, 0x3f80), SHAPE(1, 1), NULL));
    pli_tensor x = rig_counting(r, PLI_F32, SHAPE(20, 1));
    for (int i = 0; i < 20; i++)
        ((float *)x.data)[i] = i ? 3.1415927F / (float)(i - 10) : 0x1.fffffep127F;
    int64_t before = stand_in() ? stand_in()->tensor_core_products : 0;
    assert_ok(RUN(r, x));
    assert_true(same_tensors(r->outputs[0], x));
    if (stand_in()) assert_int_equal(stand_in()->tensor_core_products, before + 1);
}

RIG_TEST(a_state_follows_its_programs_unless_it_is_viewed) {
    compile_update(r, g);
    pli_program *on_gpu = r->program;
    r->backend = PLI_BACKEND_INTERPRETER;
    pli_program *on_cpu = rig_compile(r, g);
    rig_set(r, "total", rows_of(r, 1));
    for (int call = 0; call < 4; call++) {
        r->program = call % 2 ? on_gpu : on_cpu;
        assert_ok(RUN(r, rows_of(r, 1), I64S(0)));
    }
    assert_ok(pli_store_resize(r->store, "total", 2));
    assert_ok(pli_store_resize(r->store, "total", 3));
    assert_ok(pli_store_copy_entry(r->store, "total", 0, 2));
    assert_state(r, "total", "f32[3,2] 4 1 0 0 4 1");

    pli_tensor view;
    assert_ok(pli_store_view(r->store, "total", &view));
    *(float *)view.data = 10;
    assert_ok(RUN(r, rows_of(r, 3), I64S(0)));
    assert_string_equal(rig_show(r, view), "f32[3,2] 11 1 3 2 9 5");
    int64_t live = stand_in() ? stand_in()->live_bytes : 0;
    pli_store_end_view(r->store, "total");
    assert_ok(pli_prepare(r->runner, on_gpu));
    if (stand_in()) assert_int_equal(stand_in()->live_bytes, live + 6 * sizeof(float));
}

/* ---- The caller's own device memory ---- */

/* Returns a device tensor whose upload is still pending in the caller's stream. */
static pli_tensor sent(pli_tensor x, char *to, CUstream stream) {
    size_t bytes = (size_t)pli_tensor_count(&x) * pli_dtype_size(x.dtype);
    assert_ok(DRIVER(cuMemcpyHtoDAsync_v2, address_of(to), x.data, bytes, stream));
    x.data = to;
    return x;
}

RIG_TEST(device_tensors_pass_with_no_copy_and_in_stream_order) {
    enum { ROWS = 10000, BYTES = ROWS * 2 * sizeof(float) };
    compile_update(r, g);
    const int64_t by_columns[] = {1, ROWS};
    CUstream stream;
    assert_ok(cuda_enter());
    assert_ok(DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    char *memory = cuda_allocate(2 * BYTES + 64);
    pli_cuda_options options = {sizeof options, stream, 1, &(bool){true}, NULL, NULL};
    assert_ok(pli_runner_set_cuda_options(r->runner, &options));
    for (int shift = 0; shift <= 4; shift += 4) { /* aligned for vectors, and not */
        pli_tensor x = sent(rows_of(r, ROWS), memory + shift, stream),
                   total = sent(rows_of(r, ROWS), memory + BYTES + 32 + shift, stream);
        if (shift) x.strides = by_columns;
        assert_ok(pli_store_borrow(r->store, "total", &total));
        int64_t copied = stand_in() ? stand_in()->copied_bytes : 0;
        assert_ok(RUN(r, x, I64S(1)));
        if (stand_in()) assert_true(stand_in()->copied_bytes - copied < BYTES / 8);

        assert_int_equal(cuda_locate(r->outputs[0].data), 0);
        assert_ok(pli_store_borrow(r->store, "result", &r->outputs[0]));
        assert_state(r, "result", shift ? "f32[1,2] 10003 4" : "f32[1,2] 5 5");
        assert_true(number_at(rig_get(r, "total"), 2) == (shift ? 10003 : 5));
    }
    cuda_free(memory);
    assert_ok(DRIVER(cuStreamDestroy_v2, stream));
    cuda_leave();
}

static pli_status give_memory(void *memory, int index, pli_tensor *result) {
    result->data = memory;
    return memory ? PLI_OK : pli_fail(PLI_ERROR_MEMORY, "no room for result %d", index);
}

RIG_TEST(results_lie_in_the_memory_that_the_caller_allocates) {
    compile_update(r, g);
    assert_ok(cuda_enter());
    float on_host[2];
    char *memory = cuda_allocate(sizeof on_host);
    rig_set(r, "total", rows_of(r, 2));
    pli_cuda_options options = {sizeof options, NULL, 1, &(bool){true}, give_memory, NULL};
    void *wrong[] = {NULL, on_host, memory + 4};
    for (int i = 0; i < COUNT_OF(wrong); i++) {
        options.allocate_context = wrong[i];
        assert_ok(pli_runner_set_cuda_options(r->runner, &options));
        assert_int_not_equal(RUN(r, rows_of(r, 2), I64S(1)), PLI_OK);
        assert_non_null(strstr(pli_last_error(), i ? "aligned to 16" : "no room for result 0"));
    }
    options.allocate_context = memory;
    assert_ok(pli_runner_set_cuda_options(r->runner, &options));
    assert_ok(RUN(r, rows_of(r, 2), I64S(1)));
    assert_ptr_equal(r->outputs[0].data, memory);
    pli_tensor_free(&r->outputs[0]);
    assert_ok(cuda_store_copy(on_host, memory, sizeof on_host));
    assert_true(on_host[0] == 5 && on_host[1] == 5);
    cuda_free(memory);
    cuda_leave();
}

RIG_TEST(the_host_refuses_device_memory_and_does_not_touch_it) {
    pli_output(g, "y", pli_add(pli_input(g, "x", "f32[1,2]"), pli_state(g, "w", "f32[1,2]")));
    pli_compile_options options = {.size = sizeof options, .backend = PLI_BACKEND_INTERPRETER};
    pli_program *on_cpu = pli_compile(g, &options);
    assert_ok(cuda_enter());
    pli_tensor here = rows_of(r, 1), there = here, y;
    there.data = cuda_allocate(2 * sizeof(float));
    assert_refused(pli_store_set(r->store, "w", &there, PLI_F32), "w: is in a GPU's memory");
    assert_refused(pli_store_set_int8(r->store, "w", &there, 0), "w: is in a GPU's memory");
    rig_set(r, "w", here);
    assert_refused(pli_run(r->runner, on_cpu, 1, &there, 1, &y), "x: is in a GPU's memory");
    assert_ok(pli_store_borrow(r->store, "w", &there));
    assert_refused(pli_run(r->runner, on_cpu, 1, &here, 1, &y), "w: is in a GPU's memory");
    cuda_free(there.data);
    cuda_leave();
    pli_program_free(on_cpu);
}

/* ---- Choosing the device ---- */

static int64_t cache_hits(void) {
    pli_program_cache_info info = {.size = sizeof info};
    assert_ok(pli_program_cache_get_info(&info));
    return info.hits;
}

static void count_entry(void *count, const pli_cache_entry *entry) {
    *(int *)count +=
        entry->signature && strcmp(entry->signature, "(x: f32[n]) -> (y: f32[n])") == 0;
}

RIG_TEST(each_device_has_its_own_entry_in_the_cache) {
    pli_output(g, "y", pli_neg(pli_input(g, "x", "f32[n]")));
    assert_ok(pli_host_set(
        &(pli_host_options){.size = sizeof(pli_host_options), .cache_folder = testing_folder()}));
    int64_t hits = cache_hits();
    for (int i = 0; i < 4; i++) {
        pli_compile_options options = {.size = sizeof options,
                                       .device = i % 2 ? PLI_DEVICE_CPU : PLI_DEVICE_CUDA};
        assert_made(r->program = pli_compile(g, &options));
        assert_int_equal(r->program->device->id, options.device);
        assert_int_equal(cache_hits(), hits + int_max(i - 1, 0));
        assert_ok(RUN(r, F32S(1, -2)));
        assert_output(r, 0, "f32[2] -1 2");
        pli_program_free(r->program);
    }
    int listed = 0;
    assert_ok(pli_program_cache_list(count_entry, &listed));
    assert_int_equal(listed, 2);
    assert_ok(pli_host_set(NULL));

    assert_null(
        pli_compile(g, &(pli_compile_options){sizeof(pli_compile_options), PLI_BACKEND_REFERENCE,
                                              .device = PLI_DEVICE_CUDA}));
    assert_error_has("only the native backend");
    setenv("PLIANT_DEVICE", "gpu", 1);
    assert_null(pli_compile(g, NULL));
    assert_error_has("PLIANT_DEVICE is \"gpu\", not cpu or cuda");
    setenv("PLIANT_DEVICE", "cuda", 1);
}

static void note_launch(void *kinds, const pli_kernel_profile *launch) {
    text_printf(kinds, "%s ", launch->kind);
}

RIG_TEST(a_profile_sees_each_thunk_once) {
    text_buffer kinds = {0};
    compile_update(r, g);
    rig_set(r, "total", rows_of(r, 2));
    pli_set_profile_callback(note_launch, &kinds);
    assert_ok(RUN(r, rows_of(r, 2), I64S(1)));
    pli_set_profile_callback(NULL, NULL);
    assert_output(r, 0, "f32[1,2] 5 5");
    assert_string_equal(text_string(&kinds), "check matmul fused ");
    text_free(&kinds);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        ON(NATIVE, a_failed_check_changes_nothing_even_in_a_graph),
        ON(NATIVE, a_tensor_beyond_the_gpus_memory_is_refused),
        ON(NATIVE, a_lack_of_memory_changes_nothing_and_leaks_nothing),
        ON(NATIVE, launches_go_one_by_one_if_they_cannot_be_captured),
        ON(NATIVE, f32_rows_keep_their_bits_on_tensor_cores),
        ON(NATIVE, a_state_follows_its_programs_unless_it_is_viewed),
        ON(NATIVE, device_tensors_pass_with_no_copy_and_in_stream_order),
        ON(NATIVE, results_lie_in_the_memory_that_the_caller_allocates),
        ON(NATIVE, the_host_refuses_device_memory_and_does_not_touch_it),
        ON(NATIVE, each_device_has_its_own_entry_in_the_cache),
        ON(NATIVE, a_profile_sees_each_thunk_once)};
    return RUN_ON_GPU(tests, argc, argv);
}
