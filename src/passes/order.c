/* Reorders tasks by list scheduling. The graph's order is kept, with two exceptions. A task that
 * frees at least as much memory as it allocates runs as soon as it is ready; otherwise a weight's
 * gradient would be put off while everything that it reads stays live. And a task that will
 * overwrite a state waits for the state's other readers, so that no copy is needed. Tasks up to the
 * commit point do not move. */
#include "passes/passes.h"

#include "base/memory.h"

typedef struct {
    double bytes;        /* of scratch, at typical sizes */
    buffer *destination; /* the state or output that it is copied to */
    int readers;         /* tasks that have yet to read it */
    int last_writer, last_reader;
} buffer_info;

typedef struct {
    VEC(buffer *) reads; /* each once */
    VEC(int) successors;
    int pending_predecessors;
} task_info;

typedef struct {
    task_list *list;
    buffer_info *buffers; /* by number */
    task_info *tasks;     /* by the old position */
    VEC(int) ready;
} orderer;

static bool overwrites_state(const task *t) {
    return t->kind == THUNK_COPY && t->targets[0]->kind == BUFFER_STATE;
}

static void describe_buffers(orderer *o) {
    for (int i = 0; i < o->list->buffers.count; i++) {
        buffer *b = o->list->buffers.items[i];
        bool temporary = b->kind == BUFFER_TEMPORARY;
        o->buffers[i] = (buffer_info){temporary ? typical_bytes(o->list, b) : 0,
                                      temporary ? NULL : b, 0, -1, -1};
    }
    for (int position = o->list->tasks.count - 1; position >= 0; position--) {
        const task *t = o->list->tasks.items[position];
        if (t->kind != THUNK_COPY || !o->buffers[t->targets[0]->number].destination) continue;
        buffer_info *source = &o->buffers[t->views->source->number];
        if (!source->destination)
            *source = (buffer_info){0, o->buffers[t->targets[0]->number].destination, 0, -1, -1};
    }
}

static void add_edge_from_writer(orderer *o, const buffer *b, int position) {
    int writer = o->buffers[b->number].last_writer;
    if (writer < 0) return;
    VEC_PUSH(o->list->memory, &o->tasks[writer].successors, position);
    o->tasks[position].pending_predecessors++;
}

static void add_dependencies(orderer *o, int position) {
    const task *t = o->list->tasks.items[position];
    for (int i = 0; i < task_read_count(t); i++) {
        buffer *b = task_read(t, i);
        if (!b || o->buffers[b->number].last_reader == position) continue;
        o->buffers[b->number].last_reader = position;
        o->buffers[b->number].readers++;
        VEC_PUSH(o->list->memory, &o->tasks[position].reads, b);
        add_edge_from_writer(o, b, position);
    }
    for (int i = 0; i < t->target_count; i++) {
        if (!t->targets[i]) continue;
        add_edge_from_writer(o, t->targets[i], position);
        o->buffers[t->targets[i]->number].last_writer = position;
    }
    if (o->tasks[position].pending_predecessors == 0)
        VEC_PUSH(o->list->memory, &o->ready, position);
}

typedef enum { MUST_WAIT, CAN_RUN, SHOULD_RUN } urgency;

static urgency urgency_of(const orderer *o, int position) {
    const task *t = o->list->tasks.items[position];
    const task_info *info = &o->tasks[position];
    double gain = CACHE_LINE;
    for (int i = 0; i < t->target_count; i++) {
        if (!t->targets[i]) continue;
        const buffer_info *target = &o->buffers[t->targets[i]->number];
        gain -= target->bytes;
        int others = target->destination && target->destination->kind == BUFFER_STATE
                         ? o->buffers[target->destination->number].readers
                         : 0;
        for (int j = 0; others && j < info->reads.count; j++)
            others -= info->reads.items[j] == target->destination;
        if (others) return MUST_WAIT;
    }
    for (int i = 0; i < info->reads.count; i++) {
        const buffer_info *source = &o->buffers[info->reads.items[i]->number];
        if (source->readers == 1) gain += source->bytes;
    }
    return gain >= 0 ? SHOULD_RUN : CAN_RUN;
}

static int take_next(orderer *o) {
    int *ready = o->ready.items, best = 0;
    urgency most = urgency_of(o, ready[0]);
    for (int i = 1; i < o->ready.count; i++) {
        urgency own = urgency_of(o, ready[i]);
        if (own < most || (own == most && ready[i] > ready[best])) continue;
        best = i;
        most = own;
    }
    int position = ready[best];
    ready[best] = ready[--o->ready.count];
    const task_info *info = &o->tasks[position];
    for (int i = 0; i < info->reads.count; i++) o->buffers[info->reads.items[i]->number].readers--;
    for (int i = 0; i < info->successors.count; i++)
        if (--o->tasks[info->successors.items[i]].pending_predecessors == 0)
            VEC_PUSH(o->list->memory, &o->ready, info->successors.items[i]);
    return position;
}

void order_tasks(task_list *list) {
    orderer o = {list,
                 ARENA_NEW(list->memory, buffer_info, list->buffers.count),
                 ARENA_NEW(list->memory, task_info, list->tasks.count),
                 {0}};
    int first = find_commit_point(list) + 1, end = list->tasks.count;
    while (end > first && overwrites_state(list->tasks.items[end - 1])) end--;
    describe_buffers(&o);
    for (int position = first; position < end; position++) add_dependencies(&o, position);
    task **ordered =
        arena_copy(list->memory, list->tasks.items, (size_t)list->tasks.count * sizeof(task *));
    for (int position = first; o.ready.count; position++)
        ordered[position] = list->tasks.items[take_next(&o)];
    list->tasks.items = ordered;
    list->tasks.capacity = list->tasks.count;
}
