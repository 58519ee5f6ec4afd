/* Live ranges and copy coalescing. Where the source and the destination of a copy are never live at
 * once, one becomes an alias of the other and the copy is removed. This is how a pure graph updates
 * its state in place. */
#include "passes/passes.h"

#include <limits.h>

static void note_write(buffer *b, int position) {
    if (b->first_write > position) b->first_write = position;
    b->last_write = position;
    /* For a state, last_use is the last read of its old value, so a write does not count. */
    if (b->kind == BUFFER_TEMPORARY) b->last_use = position;
}

void find_live_ranges(task_list *list) {
    for (int i = 0; i < list->buffers.count; i++) {
        buffer *b = list->buffers.items[i];
        b->first_write = INT_MAX;
        b->last_write = b->last_use = -1;
    }
    for (int index = 0, position = 0; index < list->tasks.count; index++) {
        const task *t = list->tasks.items[index];
        /* Joined matmuls run at once, so they all have the position of the first. */
        if (index > position + list->tasks.items[position]->joined) position = index;
        for (int i = 0; i < task_read_count(t); i++)
            if (task_read(t, i)) resolve_alias(task_read(t, i))->last_use = position;
        for (int i = 0; i < t->target_count; i++)
            if (t->targets[i]) note_write(resolve_alias(t->targets[i]), position);
    }
}

/* Whether the task can write its target over `old`, because it reads each element of `old` only to
 * compute the one at the same address. */
static bool can_overwrite(const task *t, const buffer *old) {
    if (t->kind == THUNK_COPY) return true;
    for (int i = 0; i < t->view_count; i++)
        if (t->views[i].source == old) return false;
    for (int i = 0; t->nest && i < t->nest->exprs.count; i++) {
        const expr *e = t->nest->exprs.items[i];
        if (e->source == old && e->index != t->nest->address) return false;
    }
    return true;
}

static bool can_alias_state(const task_list *list, const buffer *value, const buffer *state,
                            int commit) {
    return (value->first_write > commit || state->early_writes) &&
           (state->last_use < value->first_write ||
            (state->last_use == value->first_write &&
             can_overwrite(list->tasks.items[value->first_write], state)));
}

/* Coalesces the copies whose destination is a buffer of this kind. */
static void coalesce(task_list *list, buffer_kind kind, int commit) {
    for (int position = 0; position < list->tasks.count; position++) {
        const task *t = list->tasks.items[position];
        if (t->kind != THUNK_COPY || t->targets[0]->kind != kind) continue;
        buffer *from = resolve_alias(t->views->source), *to = t->targets[0];
        if (from->kind != BUFFER_TEMPORARY) continue;
        if (kind == BUFFER_TEMPORARY && from->last_use == position) {
            to->alias_of = from;
            from->last_use = to->last_use;
            from->last_write = to->last_write;
        } else if (kind == BUFFER_STATE ? can_alias_state(list, from, to, commit)
                                        : kind == BUFFER_OUTPUT && from->last_write < position) {
            from->alias_of = to;
        } else {
            list->state_copies += kind == BUFFER_STATE;
        }
    }
}

void coalesce_copies(task_list *list) {
    int commit = list->is_body ? -1 : find_commit_point(list);
    find_live_ranges(list);
    coalesce(list, BUFFER_TEMPORARY, commit);
    coalesce(list, BUFFER_STATE, commit);
    coalesce(list, BUFFER_OUTPUT, commit);

    int kept = 0;
    for (int position = 0; position < list->tasks.count; position++) {
        task *t = list->tasks.items[position];
        if (t->kind != THUNK_COPY ||
            resolve_alias(t->views->source) != resolve_alias(t->targets[0]))
            list->tasks.items[kept++] = t;
    }
    list->tasks.count = kept;
}
