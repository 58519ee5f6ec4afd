/* Checks that the stand-in does stop at the faults that it is meant to find. */
#include "base/file.h"
#include "base/memory.h"
#include "cuda/gpu.h"
#include "emit/emit.h"
#include "runtime/cuda/driver.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 64, BYTES = THREADS * sizeof(float) };

static const char source[] =
    "#include \"common.cuh\"\n"
    "#define BAD(name, body) __global__ void name(float *x, float *host) { int i = threadIdx.x; "
    "body; }\n"
    "BAD(sound, shared_memory[i] = i; __syncthreads(); x[i] = shared_memory[i ^ 32])\n"
    "BAD(race, shared_memory[i] = i; x[i] = shared_memory[i ^ 32])\n"
    "BAD(race_in_warp, shared_memory[i] = i; x[i] = shared_memory[i ^ 1])\n"
    "BAD(beyond_shared, shared_memory[i + 1] = i)\n"
    "BAD(beyond_block, x[i + 1] = i)\n"
    "BAD(on_host, x[i] = *host)\n"
    "BAD(misaligned, four_float v = *(four_float *)(x + i % 2); x[i] = v.at[0])\n"
    "BAD(misaligned_load, x[i] = load_packed(x, OF_BF16, i % 2 * 4).at[0])\n"
    "BAD(lost_lane, if (i) x[i] = __shfl_xor_sync(ALL_LANES, i, 1))\n"
    "BAD(lost_warp, if (i < 32) __syncthreads())\n";

static CUmodule module;
static float *data;

static int set_up(void **state) {
    static const char *const names[] = {NVRTC_FUNCTIONS(FUNCTION_NAME)};
    static char cubin[1 << 20] __attribute__((aligned(16)));
    struct {
        NVRTC_FUNCTIONS(FUNCTION_POINTER)
    } nvrtc;
    nvrtcProgram program;
    size_t bytes;
    return use_gpu(state) || !stand_in() || cuda_enter() ||
           cuda_open_library("nvrtc", COUNT_OF(names), names, &nvrtc) ||
           nvrtc.nvrtcCreateProgram(&program, source, "bad.cu", cuda_header_count,
                                    cuda_header_texts, cuda_header_names) ||
           nvrtc.nvrtcCompileProgram(program, 1, (const char *[]){"--gpu-architecture=sm_90"}) ||
           nvrtc.nvrtcGetCUBINSize(program, &bytes) || bytes > sizeof cubin ||
           nvrtc.nvrtcGetCUBIN(program, cubin) || nvrtc.nvrtcDestroyProgram(&program) ||
           driver.cuModuleLoadData(&module, cubin) || !(data = cuda_allocate(BYTES));
}

static void launch(const char *kernel) {
    CUfunction function;
    float on_host = 0, *host = &on_host;
    driver.cuModuleGetFunction(&function, module, kernel);
    driver.cuLaunchKernel(function, 1, 1, 1, THREADS, 1, 1, BYTES, gpu.transfers,
                          (void *[]){&data, &host}, NULL);
    driver.cuStreamSynchronize(gpu.transfers);
}

static void assert_stops(void (*act)(const char *), const char *argument, int wanted_signal,
                         const char *message) {
    const char *path = testing_write(testing_folder(), "errors", "", 0);
    pid_t child = fork();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        dup2(open(path, O_WRONLY), STDERR_FILENO);
        act(argument);
        _exit(0);
    }
    int status;
    text_buffer said = {0};
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_ok(file_read(path, &said));
    assert_text_has(text_string(&said), message);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == wanted_signal);
    text_free(&said);
}

TEST(a_sound_kernel_runs) {
    float seen[THREADS];
    launch("sound");
    assert_ok(cuda_store_copy(seen, data, BYTES));
    for (int i = 0; i < THREADS; i++) assert_true(seen[i] == (float)(i ^ 32));
}

TEST(faults_in_kernels) {
    static const char *const faults[][2] = {
        {"race", "a race in shared memory"},        {"race_in_warp", "a race in shared memory"},
        {"beyond_shared", "beyond its shared"},     {"beyond_block", "outside the block"},
        {"on_host", "is not device memory"},        {"misaligned", "a misaligned access"},
        {"misaligned_load", "a misaligned access"}, {"lost_lane", "the lanes of its warp"},
        {"lost_warp", "the warps of its block"}};
    for (int i = 0; i < COUNT_OF(faults); i++)
        assert_stops(launch, faults[i][0], SIGABRT, faults[i][1]);
}

static void touch(const char *address) { *(volatile char *)address = 0; }

static void allocate_in_capture(const char *unused) {
    (void)unused;
    driver.cuStreamBeginCapture_v2(gpu.transfers, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    cuda_allocate(1);
}

static void launch_with_no_context(const char *kernel) {
    cuda_leave();
    launch(kernel);
}

static void launch_after_free(const char *kernel) {
    cuda_free(data);
    launch(kernel);
}

TEST(faults_of_the_host) {
    assert_stops(touch, (const char *)data, SIGSEGV, "");
    assert_stops(allocate_in_capture, NULL, SIGABRT, "!is_capturing()");
    assert_stops(launch_with_no_context, "sound", SIGABRT, "no context is current");
    assert_stops(launch_after_free, "sound", SIGABRT, "outside the block");
}

TEST(a_stream_runs_only_when_it_is_awaited) {
    uint32_t word;
    assert_ok(DRIVER(cuMemsetD8Async, address_of(data), 0, BYTES, gpu.transfers));
    assert_ok(DRIVER(cuMemsetD8Async, address_of(data), 1, BYTES, NULL));
    assert_ok(cuda_store_copy(&word, data, sizeof word));
    assert_int_equal(word, 0);
    assert_ok(DRIVER(cuStreamSynchronize, NULL));
    assert_ok(cuda_store_copy(&word, data, sizeof word));
    assert_int_equal(word, 0x01010101);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_sound_kernel_runs),
                                       cmocka_unit_test(faults_in_kernels),
                                       cmocka_unit_test(faults_of_the_host),
                                       cmocka_unit_test(a_stream_runs_only_when_it_is_awaited)};
    return cmocka_run_group_tests(tests, set_up, NULL);
}
