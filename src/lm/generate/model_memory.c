/* The memory that generating needs, from the formulas of the model's program. */
#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "base/scalar.h"
#include "lm/generate/prefix_cache.h"

#include <inttypes.h>

typedef struct {
    pli_model *model;
    pli_explanation *explanation;
    pli_model_sizes sizes;
} estimate;

/* An encoder has no cache, and runs all its rows whole in one step. */
static pli_status measure_encoder(const estimate *e, pli_memory_need *need) {
    const pli_symbol_value symbols[] = {{"tokens", e->sizes.rows * e->sizes.length},
                                        {"rows", e->sizes.rows}};
    pli_call_sizes call = {sizeof call, COUNT_OF(symbols), symbols,
                           pli_runner_threads(e->model->runner)};
    TRY(pli_explanation_memory(e->explanation, &call, need));
    int64_t states = pli_store_bytes(e->model->weights.store);
    need->total += states - need->states;
    need->states = states;
    return PLI_OK;
}

/* Measures the batch's largest step: a full budget of prefill tokens, plus rows that decode. */
static pli_status measure(const estimate *e, pli_memory_need *need) {
    *need = (pli_memory_need){.size = sizeof *need};
    if (e->model->config.task != TASK_LANGUAGE_MODEL) return measure_encoder(e, need);
    int64_t rows = e->sizes.rows, chunk = e->sizes.chunk;
    int64_t tokens = int_min(rows * int_min(e->sizes.length, chunk),
                             (int64_t)batch_prompt_tokens(e->sizes.chunk) + rows - 1);
    const pli_symbol_value symbols[] = {
        {"tokens", tokens}, {"offsets", rows + 1}, {"wanted", rows}, {"kv_rows", rows}};
    pli_call_sizes call = {sizeof call, COUNT_OF(symbols), symbols,
                           pli_runner_threads(e->model->runner)};
    TRY(pli_explanation_memory(e->explanation, &call, need));
    pli_kv_sizes held = {sizeof held, rows, e->sizes.length, chunk, PREFIX_SNAPSHOTS};
    int64_t states;
    TRY(pli_kv_cache_bytes(e->explanation, &held, &states));
    states += pli_store_bytes(e->model->weights.store);
    need->total += states - need->states;
    need->states = states;
    return PLI_OK;
}

static pli_status begin(estimate *e, const pli_model_sizes *sizes, int unknowns) {
    if (!e->model) return FAIL(PLI_ERROR_ARGUMENT, "the model is NULL");
    pli_model_sizes *own = &e->sizes;
    TRY(options_read(own, sizeof *own, sizes, "pli_model_sizes"));
    if (own->rows < 0 || own->rows > INT32_MAX || !own->rows + !own->length != unknowns)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "pli_model_sizes: of rows (%" PRId64 ") and length (%" PRId64 "), %s",
                    own->rows, own->length,
                    unknowns ? "one must be 0, and one above" : "both must be above 0");
    batch_limits limits = {.chunk = own->chunk, .context = own->length};
    TRY(batch_limits_resolve(&limits, e->model));
    own->chunk = limits.chunk;
    pli_graph *graph = pli_model_graph(e->model);
    e->explanation = graph ? pli_explain(graph) : NULL;
    pli_graph_free(graph);
    return e->explanation ? PLI_OK : pli_last_status();
}

pli_status pli_model_memory(pli_model *model, const pli_model_sizes *sizes, pli_memory_need *need) {
    estimate e = {.model = model};
    pli_memory_need found;
    pli_status status = begin(&e, sizes, 0);
    if (status == PLI_OK) status = measure(&e, &found);
    pli_explanation_free(e.explanation);
    TRY(status);
    return options_write(need, &found, sizeof found, "pli_memory_need");
}

static pli_status search(estimate *e, int64_t budget) {
    bool seeks_length = e->sizes.length == 0;
    int64_t *size = seeks_length ? &e->sizes.length : &e->sizes.rows;
    int64_t low = 0, high = seeks_length ? e->model->config.positions : INT32_MAX;
    pli_memory_need need = {0};
    while (low < high) {
        *size = high - (high - low) / 2;
        TRY(measure(e, &need));
        if (need.total <= budget)
            low = *size;
        else
            high = *size - 1;
    }
    *size = low;
    if (low > 0) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "nothing fits in %" PRId64 " bytes: %s needs %" PRId64, budget,
                seeks_length ? "a length of 1" : "one row", need.total);
}

pli_status pli_model_fit(pli_model *model, int64_t budget, pli_model_sizes *sizes) {
    estimate e = {.model = model};
    pli_status status = begin(&e, sizes, 1);
    if (status == PLI_OK) status = search(&e, budget);
    pli_explanation_free(e.explanation);
    TRY(status);
    return options_write(sizes, &e.sizes, sizeof e.sizes, "pli_model_sizes");
}
