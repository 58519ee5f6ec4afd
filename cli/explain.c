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
} explain_job;

static pli_status read_symbols(explain_job *job) {
    const string_list *words = &job->given->sizes;
    job->symbols = calloc((size_t)words->count + 1, sizeof *job->symbols);
    for (int i = 0; job->symbols && i < words->count; i++) {
        const char *word = words->items[i], *value = strchr(word, '=');
        char *end = NULL;
        errno = 0;
        if (value) job->symbols[i].value = strtoll(value + 1, &end, 10);
        if (!value || end == value + 1 || *end || errno)
            return pli_fail(PLI_ERROR_ARGUMENT, "--size needs NAME=NUMBER, not \"%s\"", word);
        if (!(job->symbols[job->count++].name = strndup(word, (size_t)(value - word))))
            return pli_fail(PLI_ERROR_MEMORY, "out of memory");
    }
    return job->symbols ? PLI_OK : pli_fail(PLI_ERROR_MEMORY, "out of memory");
}

static pli_status measure_graph(explain_job *job) {
    const arguments *given = job->given;
    if (given->batch_size.set || given->context.set || given->chunk.set)
        return pli_fail(PLI_ERROR_ARGUMENT, "a graph's sizes are given with --size NAME=NUMBER");
    if (given->budget.set != (given->fit != NULL))
        return pli_fail(PLI_ERROR_ARGUMENT, "for a graph, give --budget and --fit SYMBOL together");
    if (read_symbols(job) != PLI_OK) return pli_last_status();
    pli_call_sizes sizes = {sizeof sizes, job->count, job->symbols, (int)given->threads.value};
    if ((job->fitted = given->fit)) {
        if (pli_explanation_largest(job->explanation, &sizes, job->fitted, given->budget.value,
                                    &job->largest) != PLI_OK)
            return pli_last_status();
        job->symbols[sizes.count++] = (pli_symbol_value){job->fitted, job->largest};
    }
    return pli_explanation_memory(job->explanation, &sizes, &job->need);
}

static pli_status measure_model(explain_job *job) {
    const arguments *given = job->given;
    if (given->sizes.count || given->fit)
        return pli_fail(PLI_ERROR_ARGUMENT, "a model's sizes are --batch-size and --context");
    if (given->budget.set && given->batch_size.set && given->context.set)
        return pli_fail(PLI_ERROR_ARGUMENT, "with --budget, leave out --batch-size or --context");
    pli_model_info info = {.size = sizeof info};
    if (pli_model_get_info(job->model, &info) != PLI_OK) return pli_last_status();
    pli_model_sizes sizes = {.size = sizeof sizes,
                             .rows = given->batch_size.set ? given->batch_size.value : 1,
                             .length = given->context.set ? given->context.value : info.context,
                             .chunk = (int)given->chunk.value};
    if (given->budget.set) {
        int64_t *sought = given->context.set ? &sizes.rows : &sizes.length;
        *sought = 0;
        if (pli_model_fit(job->model, given->budget.value, &sizes) != PLI_OK)
            return pli_last_status();
        job->fitted = given->context.set ? "batch-size" : "context";
        job->largest = *sought;
    }
    return pli_model_memory(job->model, &sizes, &job->need);
}

static void print_need(const explain_job *job) {
    const pli_memory_need *need = &job->need;
    const struct {
        const char *name;
        int64_t bytes;
    } parts[] = {{"inputs", need->inputs},       {"state", need->states},
                 {"outputs", need->outputs},     {"scratch", need->scratch},
                 {"workspace", need->workspace}, {"total", need->total}};
    bool json = job->given->json;
    if (json) fputs("{\"summary\":{", stdout);
    if (job->fitted && json) printf("\"largest\":%" PRId64 ",", job->largest);
    if (job->fitted && !json)
        printf("the largest %s that fits in %s is %" PRId64 "\n", job->fitted,
               units_show_bytes(job->given->budget.value).text, job->largest);
    if (!json) puts("memory at these sizes");
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        if (json)
            printf("%s\"%s_bytes\":%" PRId64, i ? "," : "", parts[i].name, parts[i].bytes);
        else
            printf("  %-10s %10s\n", parts[i].name, units_show_bytes(parts[i].bytes).text);
    if (json) puts("}}");
}

static pli_status print(const explain_job *job, pli_explanation_form form) {
    char *text = pli_explanation_print(job->explanation, form);
    if (!text) return pli_last_status();
    fputs(text, stdout);
    pli_text_free(text);
    return PLI_OK;
}

static pli_status answer(explain_job *job, const pli_graph *graph) {
    const arguments *given = job->given;
    if (is(given->show, "graph")) {
        char *text = pli_graph_print(graph);
        if (text) fputs(text, stdout);
        pli_text_free(text);
        return text ? PLI_OK : pli_last_status();
    }
    if (!(job->explanation = pli_explain(graph))) return pli_last_status();
    if (given->show)
        return print(job, is(given->show, "dot") ? PLI_EXPLAIN_DOT : PLI_EXPLAIN_SOURCE);
    if ((job->model ? measure_model(job) : measure_graph(job)) != PLI_OK) return pli_last_status();
    /* A question about a budget wants its answer, and not pages of steps. */
    if (!given->budget.set &&
        print(job, given->json ? PLI_EXPLAIN_JSON : PLI_EXPLAIN_TEXT) != PLI_OK)
        return pli_last_status();
    if (given->json || job->model || job->fitted || job->count) print_need(job);
    return PLI_OK;
}

pli_status command_explain(const arguments *given) {
    explain_job job = {.given = given, .need.size = sizeof job.need};
    pli_graph *graph = NULL;
    if (graph_file_is_named(given->model))
        graph = graph_file_read(given);
    else if ((job.model = inputs_load_model(given)))
        graph = pli_model_graph(job.model);
    pli_status status = graph ? answer(&job, graph) : pli_last_status();
    for (int i = 0; i < job.count; i++) free((char *)job.symbols[i].name);
    free(job.symbols);
    pli_explanation_free(job.explanation);
    pli_graph_free(graph);
    pli_model_free(job.model);
    return status;
}
