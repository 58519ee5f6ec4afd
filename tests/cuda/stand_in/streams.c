/* Streams, events and graphs. Work runs as late as it may, and only in the stream that is awaited.
 */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

enum { CAPTURE_UNSUPPORTED = 900 };

typedef struct work {
    struct work *next;
    void (*run)(const void *arguments);
    size_t bytes;
    max_align_t arguments[];
} work;

typedef struct {
    work *first, *last;
} work_list;

struct CUstream_st {
    work_list waiting;
    int64_t queued, done;
    CUgraph capture;
};

struct CUevent_st {
    CUstream stream;
    int64_t position;
};

struct CUgraph_st {
    work_list nodes;
};

struct CUgraphExec_st {
    work_list nodes;
    int waiting_launches;
};

static struct CUstream_st legacy_stream;
static _Thread_local CUstream capturing;

bool is_capturing(void) { return capturing; }

static CUstream resolve(CUstream stream) {
    return (uintptr_t)stream <= 1 ? &legacy_stream : stream;
}

static void append(work_list *list, void (*run)(const void *), const void *arguments,
                   size_t bytes) {
    work *added = zeroed(sizeof *added + bytes);
    *added = (work){NULL, run, bytes};
    memcpy(added->arguments, arguments, bytes);
    *(list->first ? &list->last->next : &list->first) = added;
    list->last = added;
}

static work *take_first(work_list *list) {
    work *first = list->first;
    if (first) list->first = first->next;
    return first;
}

void enqueue(CUstream stream, void (*run)(const void *), const void *arguments, size_t bytes) {
    stream = resolve(stream);
    EXPECT(!capturing || capturing == stream);
    append(stream->capture ? &stream->capture->nodes : &stream->waiting, run, arguments, bytes);
    stream->queued += !stream->capture;
}

static void run_until(CUstream stream, int64_t position) {
    while (stream->done < position) {
        work *next = take_first(&stream->waiting);
        stream->done++;
        next->run(next->arguments);
        free(next);
    }
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT();
    EXPECT(flags == CU_STREAM_NON_BLOCKING);
    *stream = zeroed(sizeof **stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    IN_CONTEXT();
    EXPECT(!stream->waiting.first && !stream->capture);
    free(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT();
    stream = resolve(stream);
    EXPECT(!capturing && !stream->capture);
    if (stream->done == stream->queued) return CUDA_SUCCESS;
    expose_device_memory(true);
    run_until(stream, stream->queued);
    expose_device_memory(false);
    return CUDA_SUCCESS;
}

/* ---- Events ---- */

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    IN_CONTEXT();
    EXPECT(flags == CU_EVENT_DISABLE_TIMING);
    *event = zeroed(sizeof **event);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent event) {
    IN_CONTEXT();
    free(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT();
    EXPECT(!capturing);
    *event = (struct CUevent_st){resolve(stream), resolve(stream)->queued};
    return CUDA_SUCCESS;
}

static void await_event(const void *arguments) {
    const struct CUevent_st *event = arguments;
    run_until(event->stream, event->position);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    IN_CONTEXT();
    EXPECT(!capturing && flags == 0 && event->stream);
    enqueue(stream, await_event, event, sizeof *event);
    return CUDA_SUCCESS;
}

/* ---- Graphs, which keep the arguments that their launches had ---- */

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT();
    EXPECT(resolve(stream) != &legacy_stream && !capturing && !stream->capture);
    EXPECT(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    stream->capture = zeroed(sizeof *stream->capture);
    capturing = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    IN_CONTEXT();
    EXPECT(capturing == stream);
    *graph = stream->capture;
    stream->capture = NULL;
    capturing = NULL;
    if (!stand_in.refuses_capture) return CUDA_SUCCESS;
    cuGraphDestroy(*graph);
    *graph = NULL;
    return CAPTURE_UNSUPPORTED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT();
    EXPECT(!capturing && flags == 0);
    *ready = zeroed(sizeof **ready);
    for (const work *node = graph->nodes.first; node; node = node->next)
        append(&(*ready)->nodes, node->run, node->arguments, node->bytes);
    stand_in.graphs++;
    return CUDA_SUCCESS;
}

static void run_graph(const void *arguments) {
    CUgraphExec graph = *(const CUgraphExec *)arguments;
    for (const work *node = graph->nodes.first; node; node = node->next) node->run(node->arguments);
    graph->waiting_launches--;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    IN_CONTEXT();
    EXPECT(!capturing);
    graph->waiting_launches++;
    stand_in.graph_launches++;
    enqueue(stream, run_graph, &graph, sizeof(CUgraphExec));
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    IN_CONTEXT();
    while (graph->nodes.first) free(take_first(&graph->nodes));
    free(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    IN_CONTEXT();
    EXPECT(graph->waiting_launches == 0);
    while (graph->nodes.first) free(take_first(&graph->nodes));
    free(graph);
    return CUDA_SUCCESS;
}
