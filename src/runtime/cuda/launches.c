/* Records launches and submits them: one by one the first time, and as a CUDA graph whenever the
 * same sequence recurs. Sizes and addresses are uploaded beforehand in one copy, so they may differ
 * between replays. */
#include "base/memory.h"
#include "base/tensor.h"
#include "runtime/cuda/session.h"

#include <string.h>

enum {
    THREADS_PER_PROCESSOR = 4096, /* twice what an SM holds at once */
    MIN_GRAPH_LAUNCHES = 2,
    MAX_LAUNCHES = (1 << (64 - ORDER_SHIFT)) - 1,
    NEARBY_BYTES = 32 << 10, /* copying this many extra bytes is faster than a second copy */
};

launch_shape shape_for(int64_t work, int threads) {
    int64_t max_blocks = (int64_t)gpu.processors * THREADS_PER_PROCESSOR / threads;
    return (launch_shape){(uint32_t)int_min(next_power_of_two(ceil_div(work, threads)), max_blocks),
                          1, (uint32_t)threads, 0};
}

/* ---- Recording ---- */

void discard_launches(cuda_session *s) {
    s->launches.count = s->arguments.count = s->products.count = 0;
    s->was_submitted = false;
    s->whole_call = (XXH128_hash_t){0};
    s->failure = PLI_OK;
}

static bool add_launch(cuda_session *s, CUfunction function, launch_shape shape) {
    if (s->failure) return false;
    if (s->was_submitted) discard_launches(s);
    if (s->launches.count == MAX_LAUNCHES || !LIST_RESERVE(s->launches, 1))
        return !session_fail(s, mem_fail(s->launches.count * sizeof(launch)));
    s->launches.items[s->launches.count++] =
        (launch){function, shape, function ? s->arguments.count : s->products.count};
    return true;
}

void record_more(cuda_session *s, const void *arguments, size_t bytes) {
    if (!s->failure && !LIST_RESERVE(s->arguments, bytes + ARGUMENT_ALIGNMENT))
        session_fail(s, PLI_ERROR_MEMORY);
    if (s->failure) return;
    memcpy(s->arguments.items + s->arguments.count, arguments, bytes);
    s->arguments.count += bytes;
}

void record_launch(cuda_session *s, CUfunction function, launch_shape shape, const void *arguments,
                   size_t bytes) {
    if (!function) session_fail(s, FAIL(PLI_ERROR_DEVICE, "the program's cubin lacks a kernel"));
    for (; s->arguments.count % ARGUMENT_ALIGNMENT; s->arguments.count++)
        s->arguments.items[s->arguments.count] = 0;
    if (!add_launch(s, function, shape)) return;
    uint64_t order = (uint64_t)(s->launches.count - 1) << ORDER_SHIFT;
    record_more(s, &order, sizeof order);
    record_more(s, (const char *)arguments + sizeof order, bytes - sizeof order);
}

void record_product(cuda_session *s, const blas_product *product) {
    if (!add_launch(s, NULL, (launch_shape){0})) return;
    if (!LIST_RESERVE(s->products, 1)) session_fail(s, PLI_ERROR_MEMORY);
    if (s->failure) return;
    blas_product *added = &s->products.items[s->products.count++];
    *added = *product;
    session_fail(s, blas_choose_algorithm(s, added));
}

/* ---- Submitting ---- */

static pli_status launch_each(cuda_session *s) {
    for (size_t i = 0; i < s->launches.count; i++) {
        const launch *l = &s->launches.items[i];
        if (!l->function) {
            TRY(blas_launch(s, &s->products.items[l->arguments]));
            continue;
        }
        CUdeviceptr arguments = address_of(s->submitted_arguments.device.start) + l->arguments,
                    status = address_of(s->ports.device.start);
        TRY(DRIVER(cuLaunchKernel, l->function, l->shape.blocks, l->shape.blocks_y, 1,
                   l->shape.threads, 1, 1, l->shape.shared_bytes, s->stream,
                   (void *[]){&arguments, &status}, NULL));
    }
    return PLI_OK;
}

/* Nothing runs during a capture, so if it fails the kernels can still be launched one by one. */
static CUgraphExec capture(cuda_session *s) {
    CUgraph graph = NULL;
    CUgraphExec ready = NULL;
    if (DRIVER(cuStreamBeginCapture_v2, s->stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        return NULL;
    pli_status launched = launch_each(s), ended = DRIVER(cuStreamEndCapture, s->stream, &graph);
    if (launched || ended || DRIVER(cuGraphInstantiateWithFlags, &ready, graph, 0)) ready = NULL;
    if (graph) driver.cuGraphDestroy(graph);
    return ready;
}

/* Hashes all that a graph would hold. That includes the plan's identity, since a later program may
 * reuse a function's handle. */
static XXH128_hash_t hash_launches(const cuda_session *s) {
    XXH128_hash_t parts[] = {
        XXH3_128bits(s->launches.items, s->launches.count * sizeof(launch)),
        XXH3_128bits(s->products.items, s->products.count * sizeof(blas_product)),
        {address_of(s->submitted_arguments.device.start), address_of(s->ports.device.start)},
        {s->plan->identity, 0}};
    return XXH3_128bits(parts, sizeof parts);
}

static CUgraphExec graph_for_launches(cuda_session *s) {
    XXH128_hash_t hash = hash_launches(s);
    cached_graph *oldest = s->graphs;
    for (cached_graph *cached = s->graphs; cached < s->graphs + CACHED_GRAPHS; cached++) {
        if (cached->last_use < oldest->last_use) oldest = cached;
        if (!XXH128_isEqual(cached->launches, hash)) continue;
        cached->last_use = ++s->submissions;
        if (!cached->graph && !cached->cannot_be_captured && !(cached->graph = capture(s))) {
            cached->cannot_be_captured = true;
            pli_report(PLI_LOG_WARNING, "kernels are launched one by one, and not as a graph: %s",
                       pli_last_error());
        }
        return cached->graph;
    }
    if (oldest->graph) driver.cuGraphExecDestroy(oldest->graph);
    *oldest = (cached_graph){.launches = hash, .last_use = ++s->submissions};
    return NULL;
}

static pli_status send_arguments(cuda_session *s) {
    mirror *sent = &s->submitted_arguments;
    size_t bytes = s->arguments.count;
    TRY(session_reserve_mirror(s, sent,
                               (int64_t)bytes + (PREFETCHED_LINES + 1) * ARGUMENT_ALIGNMENT));
    memcpy(sent->host, s->arguments.items, bytes);
    return DRIVER(cuMemcpyHtoDAsync_v2, address_of(sent->device.start), sent->host, bytes,
                  s->stream);
}

pli_status submit_launches(cuda_session *s, bool again) {
    TRY(s->failure);
    if (s->launches.count == 0 || (s->was_submitted && !again)) return PLI_OK;
    if (!again) TRY(send_arguments(s));
    s->was_submitted = true;
    CUgraphExec graph = s->launches.count >= MIN_GRAPH_LAUNCHES ? graph_for_launches(s) : NULL;
    return graph ? DRIVER(cuGraphLaunch, graph, s->stream) : launch_each(s);
}

/* ---- Waiting ---- */

/* Reports a failed check. No later kernel has run, so the bad element is still as the check saw
 * it. */
static pli_status refuse(cuda_session *s, uint64_t word, bool writes_state) {
    struct {
        check_arguments check;
        const char *what;
    } failed;
    memcpy(&failed, s->arguments.items + s->launches.items[word >> ORDER_SHIFT].arguments,
           sizeof failed);
    pli_dtype dtype = (pli_dtype)failed.check.dtype;
    int64_t position = (int64_t)(word - failed.check.order), entry;
    TRY(cuda_store_copy(&entry, element_at(failed.check.values, dtype, position),
                        pli_dtype_size(dtype)));
    return plan_refuse_value(failed.what, scalar_load(&entry, dtype, 0).integer, position,
                             failed.check.min, failed.check.limit, writes_state);
}

static pli_status download(cuda_session *s, size_t begin, size_t end) {
    return DRIVER(cuMemcpyDtoHAsync_v2, s->ports.host + begin,
                  address_of(s->ports.device.start) + begin, end - begin, s->stream);
}

pli_status await_launches(cuda_session *s, size_t begin, size_t end, bool writes_state) {
    uint64_t word;
    bool together = begin < end && begin <= NEARBY_BYTES;
    TRY(download(s, 0, together ? end : sizeof word));
    if (begin < end && !together) TRY(download(s, begin, end));
    TRY(DRIVER(cuStreamSynchronize, s->stream));
    memcpy(&word, s->ports.host, sizeof word);
    TRY(word == UINT64_MAX ? PLI_OK : refuse(s, word, writes_state));
    session_free_outgrown(s);
    return PLI_OK;
}
