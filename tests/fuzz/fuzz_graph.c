/* Graph text: what is accepted prints as text that is accepted, compiles, and runs if it is small.
 */
#include "fuzz/fuzzing.h"
#include "graph/loop.h"

enum { MOST_WORK = 4096, MOST_SYMBOLS = 16, MOST_PORTS = 16 };

typedef struct {
    int64_t symbols[MOST_SYMBOLS];
    arena memory;
} example;

/* Anything above the limit if it is negative, large or overflows. */
static int64_t size_in(const example *call, const sym *size) {
    bool overflow = false;
    int64_t value = sym_evaluate(size, call->symbols, NULL, &overflow);
    return overflow || value < 0 || value > MOST_WORK ? MOST_WORK + 1 : value;
}

/* A body's sizes change from step to step, so there they may only be symbols and constants. */
static bool is_small(const example *call, const sym *size, bool in_body, int64_t *work) {
    if (in_body && size->kind > SYM_CONSTANT && size->kind != SYM_SYMBOL) return false;
    *work *= 1 + (in_body && size->kind == SYM_SYMBOL ? 4 : size_in(call, size));
    return *work <= MOST_WORK;
}

static bool has_little_work(example *call, const pli_graph *graph, bool is_body) {
    graph_order order;
    REQUIRE(graph_walk(graph, &call->memory, &order));
    for (int i = 0; i < order.nodes.count; i++) {
        const pli_value *node = order.nodes.items[i];
        int64_t work = 1;
        for (int axis = 0; axis < node->rank; axis++)
            if (!is_small(call, node->shape[axis], is_body, &work)) return false;
        if (!node->body) continue;
        if (is_body || size_in(call, node->attrs[LOOP_BOUND]) > 4) return false;
        for (int arg = 1; arg < node->arg_count; arg++) {
            const pli_value *size = node->args[arg];
            if (body_port(node->body, arg)->symbol &&
                (size->op != OP_size || size_in(call, size->attrs[0]) > 4))
                return false;
        }
        if (!has_little_work(call, node->body, true)) return false;
    }
    return true;
}

static pli_tensor zeros_for(example *call, const graph_port *port) {
    int64_t *shape = ARENA_NEW(&call->memory, int64_t, PLI_MAX_RANK);
    pli_tensor tensor = {NULL, port->value->dtype, port->value->rank, shape, NULL};
    for (int axis = 0; axis < tensor.rank; axis++)
        shape[axis] = size_in(call, port->value->shape[axis]);
    tensor.data = port->symbol ? &call->symbols[port->symbol->index]
                               : arena_alloc(&call->memory, (size_t)pli_tensor_count(&tensor),
                                             pli_dtype_size(tensor.dtype));
    return tensor;
}

static void run(example *call, const pli_graph *graph, const pli_program *program) {
    pli_tensor inputs[MOST_PORTS], outputs[MOST_PORTS];
    pli_store *store = pli_store_new();
    pli_runner *runner = pli_runner_new(&(pli_runner_options){sizeof(pli_runner_options), 1});
    REQUIRE(pli_runner_attach(runner, store) == PLI_OK);
    for (int i = 0; i < graph->inputs.count; i++)
        inputs[i] = zeros_for(call, graph->inputs.items[i]);
    for (int i = 0; i < graph->states.count; i++) {
        pli_tensor zeros = zeros_for(call, graph->states.items[i]);
        accepted(pli_store_set(store, graph->states.items[i]->name, &zeros, PLI_NO_DTYPE));
    }
    if (accepted(
            pli_run(runner, program, graph->inputs.count, inputs, graph->outputs.count, outputs)))
        for (int i = 0; i < graph->outputs.count; i++) {
            read_all(&outputs[i]);
            pli_tensor_free(&outputs[i]);
        }
    pli_runner_free(runner);
    pli_store_free(store);
}

static void run_if_small(const pli_graph *graph, const pli_program *program, int64_t size) {
    if (graph->syms.symbols.count > MOST_SYMBOLS || graph->inputs.count > MOST_PORTS ||
        graph->outputs.count > MOST_PORTS)
        return;
    example call = {0};
    for (int i = 0; i < graph->syms.symbols.count; i++) {
        const sym *symbol = graph->syms.symbols.items[i];
        call.symbols[i] = size < symbol->min   ? symbol->min
                          : size > symbol->max ? symbol->max
                                               : size;
    }
    if (has_little_work(&call, graph, false)) run(&call, graph, program);
    arena_free(&call.memory);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    pli_graph *graph = pli_graph_parse((const char *)bytes, length);
    if (!made(graph)) return 0;
    char *text = pli_graph_print(graph);
    REQUIRE(text);
    pli_graph *again = pli_graph_parse(text, strlen(text));
    REQUIRE(again);
    pli_compile_options options = {.size = sizeof options, .backend = PLI_BACKEND_INTERPRETER};
    pli_program *program = pli_compile(graph, &options);
    if (made(program))
        for (int64_t size = 0; size <= 2; size += 2) run_if_small(graph, program, size);
    pli_program_free(program);
    pli_graph_free(again);
    pli_text_free(text);
    pli_graph_free(graph);
    return 0;
}
