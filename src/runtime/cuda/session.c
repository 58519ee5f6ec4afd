/* Creates and frees a session, and manages its device memory. */
#include "runtime/cuda/session.h"

#include "base/memory.h"
#include "base/options.h"
#include "pliant_cuda.h"

#include <string.h>

static void free_mirror(mirror *memory) {
    if (memory->host) driver.cuMemFreeHost(memory->host);
    cuda_free(memory->device.start);
}

static void free_on_device(cuda_session *s) {
    for (int i = 0; i < CACHED_GRAPHS; i++)
        if (s->graphs[i].graph) driver.cuGraphExecDestroy(s->graphs[i].graph);
    blas_close(s->blas);
    session_free_outgrown(s);
    for (int i = 0; i < COUNT_OF(s->scratch); i++) cuda_free(s->scratch[i].start);
    cuda_free(s->workspace.start);
    free_mirror(&s->ports);
    free_mirror(&s->submitted_arguments);
    if (s->caller_ready) driver.cuEventDestroy_v2(s->caller_ready);
    if (s->stream) driver.cuStreamDestroy_v2(s->stream);
}

static void close_session(device_session *session) {
    cuda_session *s = (cuda_session *)session;
    if (s->stream && driver.cuCtxPushCurrent_v2(gpu.context) == CUDA_SUCCESS) {
        free_on_device(s);
        cuda_leave();
    }
    void *lists[] = {s->device_results.items, s->outgrown.items,  s->seen.items,    s->places.items,
                     s->launches.items,       s->arguments.items, s->products.items};
    for (int i = 0; i < COUNT_OF(lists); i++) mem_free(lists[i]);
    mem_free(s);
}

pli_status session_of(call_stack *stack, cuda_session **session) {
    if (!stack->session) stack->session = mem_zeroed(1, sizeof(cuda_session));
    if (!stack->session) return PLI_ERROR_MEMORY;
    stack->session->close = close_session;
    *session = (cuda_session *)stack->session;
    return PLI_OK;
}

pli_status pli_runner_set_cuda_options(pli_runner *runner, const pli_cuda_options *options) {
    pli_cuda_options chosen;
    cuda_session *s;
    if (!runner) return FAIL(PLI_ERROR_ARGUMENT, "the runner is NULL");
    TRY(options_read(&chosen, sizeof chosen, options, "pli_cuda_options"));
    if (chosen.result_count < 0 || (chosen.result_count && !chosen.stays_on_device))
        return FAIL(PLI_ERROR_ARGUMENT, "stays_on_device must have a flag for each of %d results",
                    chosen.result_count);
    TRY(session_of(runner_stack(runner), &s));
    size_t count = (size_t)chosen.result_count;
    if (!mem_reserve(&s->device_results.items, &s->device_results.capacity, count, sizeof(bool)))
        return PLI_ERROR_MEMORY;
    if (count) memcpy(s->device_results.items, chosen.stays_on_device, count * sizeof(bool));
    s->device_results.count = count;
    s->caller_stream = chosen.stream;
    s->allocate_result = chosen.allocate;
    s->allocate_context = chosen.allocate_context;
    return PLI_OK;
}

/* ---- Memory ---- */

void session_free_outgrown(cuda_session *s) {
    while (s->outgrown.count) cuda_free(s->outgrown.items[--s->outgrown.count]);
}

pli_status session_reserve(cuda_session *s, region *memory, int64_t bytes) {
    if (memory->start && (size_t)bytes <= memory->bytes) return PLI_OK;
    if (!LIST_RESERVE(s->outgrown, 1)) return PLI_ERROR_MEMORY;
    size_t least = (size_t)int_max(bytes, DEVICE_ALIGNMENT),
           ample = (size_t)int_max((int64_t)least, (int64_t)(memory->bytes + memory->bytes / 2));
    if (s->launches.count && !s->was_submitted)
        s->outgrown.items[s->outgrown.count++] = memory->start;
    else
        cuda_free(memory->start);
    s->whole_call = (XXH128_hash_t){0};
    *memory = (region){cuda_allocate(ample), ample};
    if (!memory->start && ample > least) *memory = (region){cuda_allocate(least), least};
    if (!memory->start) memory->bytes = 0;
    s->base.scratch_bytes = 0;
    for (int i = 0; i < COUNT_OF(s->scratch); i++)
        s->base.scratch_bytes += (int64_t)s->scratch[i].bytes;
    return memory->start ? PLI_OK : pli_last_status();
}

pli_status session_reserve_mirror(cuda_session *s, mirror *memory, int64_t bytes) {
    if (memory->host && (size_t)bytes <= memory->device.bytes) return PLI_OK;
    if (memory->host) driver.cuMemFreeHost(memory->host);
    memory->host = NULL;
    TRY(session_reserve(s, &memory->device, int_max(bytes + bytes / 4, 64 << 10)));
    void *pinned;
    TRY(DRIVER(cuMemAllocHost_v2, &pinned, memory->device.bytes));
    memory->host = pinned;
    return PLI_OK;
}

void *session_workspace(cuda_session *s, int64_t count, size_t item_bytes) {
    int64_t bytes;
    if (__builtin_mul_overflow(count, (int64_t)item_bytes, &bytes) || bytes > INT64_MAX / 8)
        session_fail(s, mem_fail(SIZE_MAX));
    if (s->failure) return s->ports.device.start;
    size_t start = s->workspace_used;
    s->workspace_used += (size_t)round_up(bytes, DEVICE_ALIGNMENT);
    /* The thunk's earlier allocations must stay valid, even if no launch uses them yet. */
    if (start && s->workspace_used > s->workspace.bytes) {
        if (!LIST_RESERVE(s->outgrown, 1)) session_fail(s, PLI_ERROR_MEMORY);
        if (s->failure) return s->ports.device.start;
        s->outgrown.items[s->outgrown.count++] = s->workspace.start;
        s->workspace.start = NULL;
    }
    if (session_fail(s, session_reserve(s, &s->workspace, (int64_t)s->workspace_used)))
        return s->ports.device.start;
    return s->workspace.start + start;
}
