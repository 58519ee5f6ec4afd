/* Lowers an exchange (see pli_exchange) to tasks: a begin, an offer of each value to the host, and
 * a finish. Each value gets its own buffer, which the host may write at any time between the offer
 * and the finish, so both of those tasks count as writing it. */
#include "passes/fuser.h"

static task *add_event(fuser *f, const pli_value *exchange, int event, buffer *offered) {
    task *t = task_new(f, THUNK_EXCHANGE, offered != NULL, offered);
    t->node = exchange;
    t->event = event;
    if (offered)
        *t->views = (buffer_view){offered,
                                  offered->dtype,
                                  1,
                                  sym_constant(f->syms, 0),
                                  {offered->count},
                                  .strides = {sym_constant(f->syms, 1)}};
    return t;
}

/* Like a copy to an output, the copy and the offer run as soon as the value is computed. */
static void offer_early(fuser *f, const pli_value *exchange, int index, buffer *offered) {
    task *offer = add_event(f, exchange, index, offered);
    task *copy = task_new(f, THUNK_COPY, 1, offered);
    f->task_list->tasks.count -= 2;
    node_state *source = &f->nodes[request_row_major(f, copy->views, exchange->args[index])->id];
    VEC_PUSH(f->memory, &source->early_tasks, offer);
    VEC_PUSH(f->memory, &source->early_tasks, copy);
}

void lower_exchange(fuser *f, const pli_value *exchange) {
    buffer **results = f->nodes[exchange->id].results;
    task *finish = add_event(f, exchange, EXCHANGE_FINISH, NULL);
    finish->target_count = exchange->arg_count;
    finish->targets = results;
    for (int i = 0; i < exchange->arg_count; i++) {
        if (!results[i]) results[i] = buffer_new(f, BUFFER_TEMPORARY, exchange->args[i]);
        offer_early(f, exchange, i, results[i]);
    }
}

void begin_exchange(fuser *f) {
    task_list *list = f->task_list;
    const pli_value *exchange = NULL;
    int commit = find_commit_point(list), count = list->tasks.count;
    for (int position = 0; position < count; position++) {
        const task *t = list->tasks.items[position];
        if (t->kind != THUNK_EXCHANGE || t->event != EXCHANGE_FINISH) continue;
        if (list->is_body || position < commit || exchange)
            graph_reject(list->graph,
                         "a graph can have one exchange, after all its loops and checks");
        exchange = t->node;
    }
    if (!exchange) return;
    task **before = arena_copy(f->memory, list->tasks.items, (size_t)count * sizeof(task *));
    list->tasks.count = 0;
    for (int i = 0; i <= commit; i++)
        if (before[i]->kind != THUNK_EXCHANGE) VEC_PUSH(f->memory, &list->tasks, before[i]);
    add_event(f, exchange, EXCHANGE_BEGIN, NULL);
    for (int i = 0; i < count; i++)
        if (i > commit || before[i]->kind == THUNK_EXCHANGE)
            VEC_PUSH(f->memory, &list->tasks, before[i]);
}
