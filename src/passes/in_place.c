/* Lifetimes, and removing copies: where the two sides of a copy are never both needed, they become
 * one piece of memory. This is what makes a pure graph update its state in place. */
#include "passes/passes.h"

#include <limits.h>

static void note_write(buffer *b, int position) {
    if (b->first_write > position) b->first_write = position;
    b->last_write = position;
    if (b->kind == BUFFER_TEMPORARY) b->last_use = position; /* a state's uses read its old value */
}

void find_lifetimes(schedule *s) {
    for (int i = 0; i < s->buffers.count; i++) {
        buffer *b = s->buffers.items[i];
        b->first_write = INT_MAX;
        b->last_write = b->last_use = -1;
    }
    for (int index = 0, position = 0; index < s->tasks.count; index++) {
        const task *t = s->tasks.items[index];
        /* Joined matmuls run at once, so they all have the position of the first. */
        if (index > position + s->tasks.items[position]->joined) position = index;
        for (int i = 0; i < task_read_count(t); i++)
            if (task_read(t, i)) home_of(task_read(t, i))->last_use = position;
        for (int i = 0; i < t->target_count; i++)
            if (t->targets[i]) note_write(home_of(t->targets[i]), position);
    }
}

/* Whether the task can write its target over `old`: it reads each element only to replace it. */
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

static bool can_live_in_state(const schedule *s, const buffer *value, const buffer *state,
                              int commit) {
    return (value->first_write > commit || state->early_writes) &&
           (state->last_use < value->first_write ||
            (state->last_use == value->first_write &&
             can_overwrite(s->tasks.items[value->first_write], state)));
}

/* Handles the copies into buffers of one kind. */
static void coalesce(schedule *s, buffer_kind kind, int commit) {
    for (int position = 0; position < s->tasks.count; position++) {
        const task *t = s->tasks.items[position];
        if (t->kind != THUNK_COPY || t->targets[0]->kind != kind) continue;
        buffer *from = home_of(t->views->source), *to = t->targets[0];
        if (from->kind != BUFFER_TEMPORARY) continue;
        if (kind == BUFFER_TEMPORARY && from->last_use == position) {
            to->home = from;
            from->last_use = to->last_use;
            from->last_write = to->last_write;
        } else if (kind == BUFFER_STATE ? can_live_in_state(s, from, to, commit)
                                        : kind == BUFFER_OUTPUT && from->last_write < position) {
            from->home = to;
        } else {
            s->state_copies += kind == BUFFER_STATE;
        }
    }
}

void place_in_place(schedule *s) {
    int commit = s->is_body ? -1 : schedule_commit_point(s);
    find_lifetimes(s);
    coalesce(s, BUFFER_TEMPORARY, commit);
    coalesce(s, BUFFER_STATE, commit);
    coalesce(s, BUFFER_OUTPUT, commit);

    int kept = 0;
    for (int position = 0; position < s->tasks.count; position++) {
        task *t = s->tasks.items[position];
        if (t->kind != THUNK_COPY || home_of(t->views->source) != home_of(t->targets[0]))
            s->tasks.items[kept++] = t;
    }
    s->tasks.count = kept;
}
