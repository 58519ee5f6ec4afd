/* pliant explain: what the compiler makes of a model or a graph, and the memory that it needs. */
#include "commands.h"
#include "graph_file.h"
#include "inputs.h"
#include "units.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    const arguments *given;
    pli_model *model; /* NULL for a graph */
    pli_explanation *explanation;
    pli_symbol_value *symbols; /* those given, and room for the one to fit */
    int count;

    pli_memory_need need;
    const char *fitted; /* the size that a budget decided, or NULL */
    int64_t largest;
} inquiry;

static pli_status read_symbols(inquiry *q) {
    const string_list *words = &q->given->sizes;
    q->symbols = calloc((size_t)words->count + 1, sizeof *q->symbols);
    for (int i = 0; q->symbols && i < words->count; i++) {
        const char *word = words->items[i], *value = strchr(word, '=');
        char *end = NULL;
        errno = 0;
        if (value) q->symbols[i].value = strtoll(value + 1, &end, 10);
        if (!value || end == value + 1 || *end || errno)
            return pli_fail(PLI_ERROR_ARGUMENT, "--size needs NAME=NUMBER, not \"%s\"", word);
        if (!(q->symbols[q->count++].name = strndup(word, (size_t)(value - word))))
            return pli_fail(PLI_ERROR_MEMORY, "out of memory");
    }
    return q->symbols ? PLI_OK : pli_fail(PLI_ERROR_MEMORY, "out of memory");
}

static pli_status measure_graph(inquiry *q) {
    const arguments *given = q->given;
    if (given->batch_size.set || given->context.set || given->chunk.set)
        return pli_fail(PLI_ERROR_ARGUMENT, "a graph's sizes are given with --size NAME=NUMBER");
    if (given->budget.set != (given->fit != NULL))
        return pli_fail(PLI_ERROR_ARGUMENT, "for a graph, give --budget and --fit SYMBOL together");
    if (read_symbols(q) != PLI_OK) return pli_last_status();
    pli_call_sizes sizes = {sizeof sizes, q->count, q->symbols, (int)given->threads.value};
    if ((q->fitted = given->fit)) {
        if (pli_explanation_largest(q->explanation, &sizes, q->fitted, given->budget.value,
                                    &q->largest) != PLI_OK)
            return pli_last_status();
        q->symbols[sizes.count++] = (pli_symbol_value){q->fitted, q->largest};
    }
    return pli_explanation_memory(q->explanation, &sizes, &q->need);
}

static pli_status measure_model(inquiry *q) {
    const arguments *given = q->given;
    if (given->sizes.count || given->fit)
        return pli_fail(PLI_ERROR_ARGUMENT, "a model's sizes are --batch-size and --context");
    if (given->budget.set && given->batch_size.set && given->context.set)
        return pli_fail(PLI_ERROR_ARGUMENT, "with --budget, leave out --batch-size or --context");
    pli_model_info info = {.size = sizeof info};
    if (pli_model_get_info(q->model, &info) != PLI_OK) return pli_last_status();
    pli_model_sizes sizes = {.size = sizeof sizes,
                             .rows = given->batch_size.set ? given->batch_size.value : 1,
                             .length = given->context.set ? given->context.value : info.context,
                             .chunk = (int)given->chunk.value};
    if (given->budget.set) {
        int64_t *sought = given->context.set ? &sizes.rows : &sizes.length;
        *sought = 0;
        if (pli_model_fit(q->model, given->budget.value, &sizes) != PLI_OK)
            return pli_last_status();
        q->fitted = given->context.set ? "batch-size" : "context";
        q->largest = *sought;
    }
    return pli_model_memory(q->model, &sizes, &q->need);
}

static void print_need(const inquiry *q) {
    const pli_memory_need *need = &q->need;
    const struct {
        const char *name;
        int64_t bytes;
    } parts[] = {{"inputs", need->inputs},       {"state", need->states},
                 {"outputs", need->outputs},     {"scratch", need->scratch},
                 {"workspace", need->workspace}, {"total", need->total}};
    bool json = q->given->json;
    if (json) fputs("{\"summary\":{", stdout);
    if (q->fitted && json) printf("\"largest\":%" PRId64 ",", q->largest);
    if (q->fitted && !json)
        printf("the largest %s that fits in %s is %" PRId64 "\n", q->fitted,
               units_show_bytes(q->given->budget.value).text, q->largest);
    if (!json) puts("memory at these sizes");
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        if (json)
            printf("%s\"%s_bytes\":%" PRId64, i ? "," : "", parts[i].name, parts[i].bytes);
        else
            printf("  %-10s %10s\n", parts[i].name, units_show_bytes(parts[i].bytes).text);
    if (json) puts("}}");
}

static pli_status print(const inquiry *q, pli_explanation_form form) {
    char *text = pli_explanation_print(q->explanation, form);
    if (!text) return pli_last_status();
    fputs(text, stdout);
    pli_text_free(text);
    return PLI_OK;
}

static pli_status answer(inquiry *q, const pli_graph *graph) {
    const arguments *given = q->given;
    if (is(given->show, "graph")) {
        char *text = pli_graph_print(graph);
        if (text) fputs(text, stdout);
        pli_text_free(text);
        return text ? PLI_OK : pli_last_status();
    }
    if (!(q->explanation = pli_explain(graph))) return pli_last_status();
    if (given->show) return print(q, is(given->show, "dot") ? PLI_EXPLAIN_DOT : PLI_EXPLAIN_SOURCE);
    if ((q->model ? measure_model(q) : measure_graph(q)) != PLI_OK) return pli_last_status();
    /* A question about a budget wants its answer, and not pages of steps. */
    if (!given->budget.set && print(q, given->json ? PLI_EXPLAIN_JSON : PLI_EXPLAIN_TEXT) != PLI_OK)
        return pli_last_status();
    if (given->json || q->model || q->fitted || q->count) print_need(q);
    return PLI_OK;
}

pli_status command_explain(const arguments *given) {
    inquiry q = {.given = given, .need.size = sizeof q.need};
    pli_graph *graph = NULL;
    if (graph_file_is_named(given->model))
        graph = graph_file_read(given);
    else if ((q.model = inputs_load_model(given)))
        graph = pli_model_graph(q.model);
    pli_status status = graph ? answer(&q, graph) : pli_last_status();
    for (int i = 0; i < q.count; i++) free((char *)q.symbols[i].name);
    free(q.symbols);
    pli_explanation_free(q.explanation);
    pli_graph_free(graph);
    pli_model_free(q.model);
    return status;
}
