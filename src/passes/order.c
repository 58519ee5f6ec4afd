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
    int last_writer, last_reader;
    int readers;          /* tasks that have yet to read it */
    int reader_positions; /* their XOR, which names the last one that is left */
    VEC(int) overwriters; /* of a state: the tasks that compute its new value */
} buffer_info;

typedef struct {
    VEC(buffer *) reads; /* each once */
    VEC(int) successors;
    int pending_predecessors;
    int busy_states; /* those that it would overwrite while another task has yet to read them */
    double gain;     /* the bytes that running it now would free, less those it would allocate */
    bool placed;
} task_info;

typedef enum { NOT_READY, MUST_WAIT, CAN_RUN, SHOULD_RUN } urgency;

typedef struct {
    task_list *list;
    buffer_info *buffers; /* by number */
    task_info *tasks;     /* by the old position */
    /* A tournament tree: leaf `leaves + position` is that task's urgency, and node i is the greater
     * of nodes 2i and 2i + 1. */
    urgency *tree;
    int leaves;
} orderer;

static bool overwrites_state(const task *t) {
    return t->kind == THUNK_COPY && t->targets[0]->kind == BUFFER_STATE;
}

static void describe_buffers(orderer *o) {
    for (int i = 0; i < o->list->buffers.count; i++) {
        buffer *b = o->list->buffers.items[i];
        bool temporary = b->kind == BUFFER_TEMPORARY;
        o->buffers[i] = (buffer_info){temporary ? typical_bytes(o->list, b) : 0,
                                      temporary ? NULL : b, .last_writer = -1, .last_reader = -1};
    }
    for (int position = o->list->tasks.count - 1; position >= 0; position--) {
        const task *t = o->list->tasks.items[position];
        if (t->kind != THUNK_COPY || !o->buffers[t->targets[0]->number].destination) continue;
        buffer_info *source = &o->buffers[t->views->source->number];
        if (source->destination) continue;
        source->bytes = 0;
        source->destination = o->buffers[t->targets[0]->number].destination;
    }
}

static void add_edge_from_writer(orderer *o, const buffer *b, int position) {
    int writer = o->buffers[b->number].last_writer;
    if (writer < 0) return;
    VEC_PUSH(o->list->memory, &o->tasks[writer].successors, position);
    o->tasks[position].pending_predecessors++;
}

static void describe_task(orderer *o, int position) {
    const task *t = o->list->tasks.items[position];
    task_info *info = &o->tasks[position];
    for (int i = 0; i < task_read_count(t); i++) {
        buffer *b = task_read(t, i);
        if (!b || o->buffers[b->number].last_reader == position) continue;
        o->buffers[b->number].last_reader = position;
        o->buffers[b->number].readers++;
        o->buffers[b->number].reader_positions ^= position;
        VEC_PUSH(o->list->memory, &info->reads, b);
        add_edge_from_writer(o, b, position);
    }
    info->gain = CACHE_LINE;
    for (int i = 0; i < t->target_count; i++) {
        if (!t->targets[i]) continue;
        add_edge_from_writer(o, t->targets[i], position);
        buffer_info *target = &o->buffers[t->targets[i]->number];
        target->last_writer = position;
        info->gain -= target->bytes;
        if (!target->destination || target->destination->kind != BUFFER_STATE) continue;
        VEC_PUSH(o->list->memory, &o->buffers[target->destination->number].overwriters, position);
        info->busy_states++;
    }
}

static void update_urgency(orderer *o, int position) {
    const task_info *info = &o->tasks[position];
    int node = o->leaves + position;
    o->tree[node] = info->placed || info->pending_predecessors ? NOT_READY
                    : info->busy_states                        ? MUST_WAIT
                    : info->gain < 0                           ? CAN_RUN
                                                               : SHOULD_RUN;
    for (; node > 1; node /= 2)
        o->tree[node / 2] = o->tree[node] > o->tree[node ^ 1] ? o->tree[node] : o->tree[node ^ 1];
}

/* Called with each count that a buffer's readers reach. The last reader frees the buffer, and may
 * overwrite it. After that, any task may. */
static void note_readers(orderer *o, const buffer_info *b) {
    if (b->readers > 1) return;
    if (b->readers == 1) {
        o->tasks[b->reader_positions].gain += b->bytes;
        update_urgency(o, b->reader_positions);
    }
    for (int i = 0; i < b->overwriters.count; i++) {
        int position = b->overwriters.items[i];
        if (b->readers == 1 && position != b->reader_positions) continue;
        o->tasks[position].busy_states--;
        update_urgency(o, position);
    }
}

/* Takes the first of the most urgent tasks. */
static int take_next(orderer *o) {
    int node = 1;
    while (node < o->leaves) node = 2 * node + (o->tree[2 * node] < o->tree[node]);
    int position = node - o->leaves;
    task_info *info = &o->tasks[position];
    info->placed = true;
    update_urgency(o, position);
    for (int i = 0; i < info->reads.count; i++) {
        buffer_info *source = &o->buffers[info->reads.items[i]->number];
        source->readers--;
        source->reader_positions ^= position;
        note_readers(o, source);
    }
    for (int i = 0; i < info->successors.count; i++)
        if (--o->tasks[info->successors.items[i]].pending_predecessors == 0)
            update_urgency(o, info->successors.items[i]);
    return position;
}

void order_tasks(task_list *list) {
    orderer o = {list, ARENA_NEW(list->memory, buffer_info, list->buffers.count),
                 ARENA_NEW(list->memory, task_info, list->tasks.count), .leaves = 1};
    while (o.leaves < list->tasks.count) o.leaves *= 2;
    o.tree = ARENA_NEW(list->memory, urgency, 2 * o.leaves);
    int first = find_commit_point(list) + 1, end = list->tasks.count;
    while (end > first && overwrites_state(list->tasks.items[end - 1])) end--;
    describe_buffers(&o);
    for (int position = first; position < end; position++) describe_task(&o, position);
    for (int i = 0; i < list->buffers.count; i++) note_readers(&o, &o.buffers[i]);
    for (int position = first; position < end; position++) update_urgency(&o, position);
    task **ordered =
        arena_copy(list->memory, list->tasks.items, (size_t)list->tasks.count * sizeof(task *));
    for (int position = first; position < end; position++)
        ordered[position] = list->tasks.items[take_next(&o)];
    list->tasks.items = ordered;
    list->tasks.capacity = list->tasks.count;
}
