/* Lowers a loop to one task, with a separate task list for its body. The body's ports are buffers
 * of the enclosing list, so starting an iteration moves no data. */
#include "graph/loop.h"
#include "passes/fuser.h"

/* The body may accept a weight packed in panels. If the enclosing list cannot keep it packed, the
 * body is given row-major strides. */
static void request_operand(fuser *f, buffer_view *view, const pli_value *x, const buffer *port) {
    x = request_row_major(f, view, x);
    const int axis = port->panels.axis;
    if (axis == NO_AXIS) return;
    const sym *strides[] = {x->shape[1], sym_constant(f->syms, 1)};
    view->strides[0] = strides[1 - axis];
    view->strides[1] = strides[axis];
    view->panel_stride = sym_times(f->syms, view->strides[1], PANEL);
    node_state *state = &f->nodes[x->id];
    state->requests.items[state->requests.count - 1] = (view_request){view, port->panels, axis};
}

static void add_unread_results(fuser *f, const pli_value *loop, buffer **results) {
    const pli_graph *body = loop->body;
    for (int i = 0; i < result_count_of(loop); i++) {
        bool is_state = i != LOOP_ITERATIONS && i < stack_result(body, 0);
        if (results[i] || (is_state && !body->states.items[i - 1]->next)) continue;
        pli_value type = {.graph = loop->graph};
        def_of(loop)->result_type(loop, i, &type);
        results[i] = buffer_new(f, BUFFER_TEMPORARY, &type);
    }
}

void lower_loop(fuser *f, const pli_value *loop) {
    task *t = task_new(f, THUNK_LOOP, loop->arg_count, NULL);
    t->node = loop;
    t->target_count = result_count_of(loop);
    t->targets = f->nodes[loop->id].results;
    add_unread_results(f, loop, t->targets);
    t->body = ARENA_NEW(f->memory, task_list, 1);
    *t->body = (task_list){.graph = loop->body, .memory = f->memory, .is_body = true};
    fuse(t->body);

    if (loop->args[LOOP_COUNT]) request_row_major(f, &t->views[LOOP_COUNT], loop->args[LOOP_COUNT]);
    for (int i = 1; i < loop->arg_count; i++) {
        const graph_port *port = body_port(loop->body, i);
        if (port->next)
            lower_initial_value(f, loop->args[i], t->targets[final_result(loop->body, i)]);
        else if (!port->symbol)
            request_operand(f, &t->views[i], loop->args[i], t->body->buffers.items[i]);
    }
}
