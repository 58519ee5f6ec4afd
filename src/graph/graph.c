/* Creates and frees graphs, and words their errors with the user's names for scopes and values. */
#include "graph/graph.h"

#include "base/memory.h"

#include <stdio.h>
#include <string.h>

pli_graph *pli_graph_new(void) {
    pli_graph *graph = mem_zeroed(1, sizeof *graph);
    if (graph) graph->syms.memory = &graph->memory;
    return graph;
}

void pli_graph_free(pli_graph *graph) {
    if (!graph) return;
    for (int i = 0; i < graph->bodies.count; i++) pli_graph_free(graph->bodies.items[i]);
    arena_free(&graph->memory);
    mem_free(graph);
}

pli_status pli_graph_status(const pli_graph *graph) {
    if (!graph) return FAIL(PLI_ERROR_ARGUMENT, "the graph is NULL");
    return graph->status == PLI_OK ? PLI_OK : FAIL(graph->status, "%s", graph->error);
}

pli_status graph_check_whole(const pli_graph *graph) {
    TRY(pli_graph_status(graph));
    return graph->block ? FAIL(PLI_ERROR_ARGUMENT, "the graph has a loop or an if with no end")
                        : PLI_OK;
}

const char *why_unusable(const pli_graph *graph, const pli_value *x) {
    if (!x) return "is NULL";
    if (x->graph != graph) return "belongs to another graph";
    return block_is_open(graph, x->block)
               ? NULL
               : "was made in a block that has ended; pass it out in a variable, or collect it";
}

bool graph_out_of_memory(pli_graph *graph) {
    if (graph->status != PLI_OK) return false;
    snprintf(graph->error, sizeof graph->error, "out of memory while building a graph");
    graph->status = FAIL(PLI_ERROR_MEMORY, "%s", graph->error);
    return false;
}

void *pli_graph_allocate(pli_graph *graph, size_t bytes) {
    void *block = graph ? arena_alloc(&graph->memory, 1, bytes ? bytes : 1) : NULL;
    if (graph && !block) graph_out_of_memory(graph);
    return block;
}

bool graph_failed(pli_graph *graph) {
    if (graph->syms.status != PLI_OK)
        graph_reject(graph, "an expression of sizes overflows 64 bits or is too long");
    return graph->status != PLI_OK;
}

void print_type_with(text_buffer *out, const pli_value *x, sym_printer *print_size) {
    text_add(out, pli_dtype_name(x->dtype));
    for (int axis = 0; axis < x->rank; axis++) {
        text_add(out, axis ? "," : "[");
        print_size(out, x->shape[axis]);
    }
    text_add(out, x->rank ? "]" : "");
}

static void print_scopes(text_buffer *out, const pli_graph *graph) {
    int shown = graph->scope_count < MAX_SCOPES ? graph->scope_count : MAX_SCOPES;
    for (int i = 0; i < shown; i++)
        text_printf(out, "%s%s", graph->scopes[i], i + 1 < shown ? "/" : ": ");
}

/* A view of a named value, such as a transposed weight, goes by that name. */
static const char *name_of(const pli_value *x) {
    while (!x->name && (def_of(x)->kind == CLASS_VIEW || x->op == OP_cast)) x = x->args[0];
    return x->name ? x->name : def_of(x)->name;
}

static void print_operands(text_buffer *out, const pli_graph *graph) {
    size_t width = 0;
    for (int i = 0; i < MAX_NAMED_OPERANDS && graph->operands[i]; i++)
        if (strlen(name_of(graph->operands[i])) > width)
            width = strlen(name_of(graph->operands[i]));
    for (int i = 0; i < MAX_NAMED_OPERANDS && graph->operands[i]; i++) {
        text_printf(out, "\n  %-*s  ", (int)width, name_of(graph->operands[i]));
        print_type(out, graph->operands[i]);
    }
}

static void reject(pli_graph *graph, const char *format, va_list arguments) {
    if (graph->syms.status == PLI_ERROR_MEMORY) graph_out_of_memory(graph);
    if (graph->status != PLI_OK) return;
    text_buffer message = {0};
    print_scopes(&message, graph);
    if (graph->operation_depth) text_printf(&message, "%s: ", graph->operation);
    if (graph->syms.status == PLI_OK)
        text_vprintf(&message, format, arguments);
    else
        text_add(&message, "an expression of sizes overflows 64 bits or is too long");
    if (graph->operation_depth) print_operands(&message, graph);
    snprintf(graph->error, sizeof graph->error, "%s", text_string(&message));
    graph->status = FAIL(PLI_ERROR_ARGUMENT, "%s", graph->error);
    text_free(&message);
}

bool graph_reject(pli_graph *graph, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    reject(graph, format, arguments);
    va_end(arguments);
    return false;
}

pli_value *pli_graph_fail(pli_graph *graph, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (graph) reject(graph, format, arguments);
    va_end(arguments);
    return NULL;
}

static const char *keep(pli_graph *graph, text_buffer *written) {
    const char *kept = written->failed ? NULL : arena_string(&graph->memory, text_string(written));
    text_free(written);
    if (!kept) graph_out_of_memory(graph);
    return kept ? kept : "";
}

const char *graph_show(pli_graph *graph, const sym *x) {
    text_buffer out = {0};
    sym_print(&out, x);
    return keep(graph, &out);
}

const char *graph_context(pli_graph *graph) {
    text_buffer out = {0};
    print_scopes(&out, graph);
    text_add(&out, graph->operation_depth ? graph->operation : "graph");
    if (graph->operation_depth && graph->operands[0] && graph->operands[0]->name)
        text_printf(&out, "(%s)", graph->operands[0]->name);
    return keep(graph, &out);
}

void pli_scope_push(pli_graph *graph, const char *format, ...) {
    if (!graph || graph->scope_count++ >= MAX_SCOPES) return;
    text_buffer out = {0};
    va_list arguments;
    va_start(arguments, format);
    text_vprintf(&out, format, arguments);
    va_end(arguments);
    graph->scopes[graph->scope_count - 1] = keep(graph, &out);
}

void pli_scope_pop(pli_graph *graph) {
    if (graph && graph->scope_count) graph->scope_count--;
}

pli_value *pli_name(pli_value *x, const char *name) {
    if (!x || !name || def_of(x)->kind == CLASS_STORED) return x;
    x->name = arena_string(&x->graph->memory, name);
    return x->name || graph_out_of_memory(x->graph) ? x : NULL;
}

pli_graph *operation_begin(const char *name, int count, pli_value *const *operands) {
    pli_graph *graph = NULL;
    for (int i = 0; operands && i < count && !graph; i++) graph = pli_graph_of(operands[i]);
    if (!graph || graph_failed(graph)) return NULL;
    for (int i = 0; i < count; i++)
        if (why_unusable(graph, operands[i])) {
            graph_reject(graph, "%s: operand %d %s", name, i + 1, why_unusable(graph, operands[i]));
            return NULL;
        }
    if (graph->operation_depth++ == 0) {
        graph->operation = name;
        for (int i = 0; i < MAX_NAMED_OPERANDS; i++)
            graph->operands[i] =
                i < count && (i < 2 || operands[i] != operands[i - 1]) ? operands[i] : NULL;
    }
    return graph;
}

void operation_end(pli_graph *const *graph) {
    if (!*graph) return;
    graph_failed(*graph);
    (*graph)->operation_depth--;
}

pli_graph *pli_graph_of(const pli_value *x) { return x ? x->graph : NULL; }

pli_dtype pli_dtype_of(const pli_value *x) { return x ? x->dtype : PLI_NO_DTYPE; }

int pli_rank(const pli_value *x) { return x ? x->rank : 0; }
