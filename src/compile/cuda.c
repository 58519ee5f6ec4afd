/* The CUDA target: emits CUDA C for a plan's loop nests, and compiles it to a cubin with NVRTC. */
#include "compile/compilation.h"

#include "base/fork.h"
#include "base/memory.h"
#include "runtime/cuda/module.h"
#include "runtime/cuda/nvrtc_builtins.h"

#include <stdio.h>

/* ---- The source ---- */

static pli_status write_kernels(compilation *c, unit *u, map *known, bool *has_epilogue) {
    for (int i = 0; i < u->code->thunks.count; i++) {
        plan_thunk *thunk = &u->code->thunks.items[i];
        plan_nest *nest = &thunk->nest;
        if (thunk->kind == THUNK_EXCHANGE)
            return FAIL(PLI_ERROR_UNSUPPORTED,
                        "the CUDA device has no exchanges, so it cannot train on several ranks");
        if (!nest->context) continue;
        kernel_parameters parameters = {0};
        text_truncate(&c->kernel, 0);
        const sym *reduced = emit_cuda_nest(&c->kernel, &c->scratch, u->task_list, nest->context,
                                            &parameters, &nest->grid);
        if (c->kernel.failed) return mem_fail(c->kernel.length);
        nest->grid.reduced = formula_of(&u->formulas, reduced);
        if (number_kernel(c, known, nest))
            emit_cuda_numbered(&c->code, nest->kernel, c->kernel.bytes);
        has_epilogue[nest->kernel] = thunk->kind == THUNK_MATMUL && !nest->grid.any_reduction;
        pass_parameters(c, u, nest, &parameters);
    }
    return PLI_OK;
}

static pli_status write_cuda_code(compilation *c) {
    map known = {0};
    bool *has_epilogue = ARENA_NEW(&c->memory, bool, c->plan->thunk_count + 1);
    for (int i = 0; i < c->units.count; i++)
        c->library_kernels |= cuda_kernels_for(c->units.items[i].task_list);
    emit_cuda_prelude(&c->code, c->library_kernels);
    for (int i = 0; i < c->units.count; i++)
        TRY(write_kernels(c, &c->units.items[i], &known, has_epilogue));
    emit_cuda_ending(&c->code, c->library_kernels, c->plan->kernel_count, has_epilogue);
    return c->code.failed ? mem_fail(c->code.length) : PLI_OK;
}

/* ---- NVRTC, which is loaded at the first cache miss ---- */

static struct { NVRTC_FUNCTIONS(FUNCTION_POINTER) } nvrtc;

static pli_status open_nvrtc(void) {
    static const char *const names[] = {NVRTC_FUNCTIONS(FUNCTION_NAME)};
    static fork_safe_lock lock;
    static bool is_open;
    lock_to_write(&lock);
    pli_status status =
        is_open ? PLI_OK : cuda_open_library("nvrtc", COUNT_OF(names), names, &nvrtc);
    if (!is_open && status == PLI_OK) open_nvrtc_builtins(*(void **)&nvrtc.nvrtcCompileProgram);
    is_open = status == PLI_OK;
    lock_release(&lock);
    return status;
}

static pli_status refuse(nvrtcProgram program, nvrtcResult result) {
    size_t bytes = 0;
    if (program) nvrtc.nvrtcGetProgramLogSize(program, &bytes);
    char *log = bytes > 1 ? mem_zeroed(bytes, 1) : NULL;
    if (log) nvrtc.nvrtcGetProgramLog(program, log);
    pli_status status =
        pli_fail(result == NVRTC_ERROR_OUT_OF_MEMORY ? PLI_ERROR_MEMORY : PLI_ERROR_COMPILER,
                 "NVRTC failed (%s)%s%.1000s", nvrtc.nvrtcGetErrorString(result), log ? ":\n" : "",
                 log ? log : "");
    mem_free(log);
    return status;
}

/* As on the CPU, multiplies and adds are not contracted, so the source fixes every rounding. The
 * suppressed warnings are about unused variables in generated code. */
static pli_status append_cubin(nvrtcProgram program, text_buffer *out) {
    char architecture[48];
    snprintf(architecture, sizeof architecture, "--gpu-architecture=sm_%d", gpu.architecture);
    const char *const options[] = {architecture, "--std=c++17", "--fmad=false",
                                   "--device-as-default-execution-space",
                                   "--diag-suppress=177,550"};
    size_t bytes = 0;
    nvrtcResult result = nvrtc.nvrtcCompileProgram(program, COUNT_OF(options), options);
    if (result == NVRTC_SUCCESS) result = nvrtc.nvrtcGetCUBINSize(program, &bytes);
    if (result != NVRTC_SUCCESS) return refuse(program, result);
    char *cubin = mem_alloc(bytes);
    if (!cubin) return PLI_ERROR_MEMORY;
    result = nvrtc.nvrtcGetCUBIN(program, cubin);
    text_append(out, cubin, bytes);
    mem_free(cubin);
    if (result != NVRTC_SUCCESS) return refuse(program, result);
    return out->failed ? mem_fail(out->length) : PLI_OK;
}

static pli_status build_cuda_code(compilation *c) {
    TRY(open_nvrtc());
    nvrtcProgram program = NULL;
    nvrtcResult result =
        nvrtc.nvrtcCreateProgram(&program, c->code.bytes, "kernels.cu", cuda_header_count,
                                 cuda_header_texts, cuda_header_names);
    if (result != NVRTC_SUCCESS) return refuse(NULL, result);
    bundle_begin(&c->library, c->plan, c->library_kernels);
    pli_status status = append_cubin(program, &c->library);
    nvrtc.nvrtcDestroyProgram(&program);
    TRY(status);
    c->loaded = bundle_load("NVRTC's output", c->library.bytes, c->library.length);
    return c->loaded ? PLI_OK : pli_last_status();
}

static void print_identity(text_buffer *out, const isa *set) {
    (void)set;
    text_printf(out, " cuda %d sm_%d %s\n", gpu.driver_version, gpu.architecture, gpu.name);
}

const compile_target cuda_target = {.name = "cuda",
                                    .runtime = &cuda_device,
                                    .open = cuda_open,
                                    .has_kernel = cuda_has_kernel,
                                    .emit = write_cuda_code,
                                    .build = build_cuda_code,
                                    .print_identity = print_identity,
                                    .load = bundle_load};
