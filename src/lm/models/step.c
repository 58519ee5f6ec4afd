/* Building the inference graph, and laying rows out as its flat arguments. */
#include "lm/models/step.h"

#include "base/memory.h"
#include "lm/network/heads.h"

enum { IDS, OFFSETS, WANTED, SCORED, TARGETS, LENGTHS, INPUTS };

static const struct {
    const char *name, *type;
} inputs[INPUTS] = {
    [IDS] = {"ids", "i64[tokens]"},
    [OFFSETS] = {"offsets", "i64[offsets]"},
    [WANTED] = {"logit_tokens", "i64[wanted]"},
    [SCORED] = {"scored_tokens", "i64[scored]"},
    [TARGETS] = {"targets", "i64[scored]"},
    [LENGTHS] = {"record_lengths", "i64[tokens]"},
};

static int input_count(const pli_model *model) {
    return model->config.long_after ? INPUTS : LENGTHS;
}

void step_build_graph(pli_graph *graph, pli_model *model) {
    pli_value *in[INPUTS] = {0};
    pli_symbol(graph, "offsets", 1, INT64_MAX, 1);
    for (int i = 0; i < input_count(model); i++)
        in[i] = pli_input(graph, inputs[i].name, inputs[i].type);
    network net = model_network(model, graph);
    network_start(&net, PLI_KV_CALLER_OWNED, in[IDS], in[OFFSETS]);
    net.lengths = in[LENGTHS];
    pli_value *hidden = trunk_layers(&net, pli_concat(0, PLI_VALUES(in[WANTED], in[SCORED])));
    pli_value *wanted = pli_dim(in[WANTED], 0);
    pli_output(graph, "logits",
               head_logits(&net, pli_narrow(hidden, 0, pli_int(graph, 0), wanted)));
    pli_value *scored = pli_narrow(hidden, 0, wanted, pli_dim(in[SCORED], 0));
    pli_output(graph, "logprobs", head_log_probs(&net, scored, in[TARGETS]));
}

size_t step_max_logit_tokens(const pli_model *model) {
    enum { MAX_LOGITS = 16 << 20 };
    return (size_t)(MAX_LOGITS / model->config.vocabulary) + 1;
}

/* The fused loss bounds its own memory. A head with LoRA or a soft cap holds the logits of every
 * scored token, and so may an export, since older ones do. */
size_t step_max_scored_tokens(const pli_model *model) {
    bool holds_logits = model->config.logit_soft_cap ||
                        weight_table_head(&model->weights)->lora.rank ||
                        *pli_program_label(model->program);
    return holds_logits ? step_max_logit_tokens(model) : SIZE_MAX;
}

/* The arguments of one call. They share one block of memory, which starts at `row_tokens`. */
typedef struct {
    int64_t *row_tokens;
    int *cache_rows;
    int64_t *items[INPUTS];
    int64_t sizes[INPUTS];
} step_arguments;

static bool allocate(step_arguments *call, const step_row *rows, size_t row_count) {
    size_t room = row_count + 1; /* enough for any argument */
    for (size_t r = 0; r < row_count; r++) room += rows[r].count;
    call->row_tokens = mem_resize(NULL, room, (1 + INPUTS) * sizeof(int64_t) + sizeof(int));
    if (!call->row_tokens) return false;
    for (size_t i = 0; i < INPUTS; i++) call->items[i] = call->row_tokens + (1 + i) * room;
    call->cache_rows = (int *)(call->row_tokens + (1 + INPUTS) * room);
    return true;
}

static void push(step_arguments *call, int input, int64_t value) {
    call->items[input][call->sizes[input]++] = value;
}

static void add_row(step_arguments *call, const step_row *row) {
    const int64_t *tokens = &call->sizes[IDS];
    for (size_t i = 0; i < row->count; i++) {
        if (row->wants_logprobs) {
            push(call, SCORED, *tokens);
            push(call, TARGETS, row->ids[i + 1]);
        }
        if (i + row->logit_count >= row->count) push(call, WANTED, *tokens);
        push(call, IDS, row->ids[i]);
        push(call, LENGTHS, (int64_t)row->record_length);
    }
    push(call, OFFSETS, *tokens);
}

static pli_status run_on(pli_runner *runner, const pli_model *model, const step_row *rows,
                         size_t row_count, step_results *results) {
    step_arguments call = {0};
    if (!allocate(&call, rows, row_count)) return PLI_ERROR_MEMORY;
    push(&call, OFFSETS, 0);
    for (size_t r = 0; r < row_count; r++) {
        call.cache_rows[r] = rows[r].cache_row;
        call.row_tokens[r] = (int64_t)rows[r].count;
        add_row(&call, &rows[r]);
    }

    pli_tensor in[INPUTS], out[2];
    for (int i = 0; i < INPUTS; i++)
        in[i] = (pli_tensor){call.items[i], PLI_I64, 1, &call.sizes[i], NULL};
    pli_kv_call cached = {.size = sizeof cached,
                          .count = (int)row_count,
                          .rows = call.cache_rows,
                          .row_tokens = call.row_tokens};
    pli_status status = pli_kv_cache_run(model->cache, &cached, runner, model->program,
                                         input_count(model), in, COUNT_OF(out), out);
    if (status == PLI_OK) *results = (step_results){.logits = out[0], .logprobs = out[1]};
    mem_free(call.row_tokens);
    return status;
}

pli_status step_run(const pli_model *model, const step_row *rows, size_t row_count,
                    step_results *results) {
    return run_on(model->runner, model, rows, row_count, results);
}

pli_status step_run_hosted(const pli_model *model, pli_store *store, const pli_model *host,
                           const step_row *rows, size_t row_count, step_results *results) {
    TRY(pli_runner_attach(host->runner, store));
    /* Stores are searched in order, so the host's moves to the end. That needs no memory. */
    pli_runner_detach(host->runner, host->weights.store);
    pli_status status = pli_runner_attach(host->runner, host->weights.store);
    if (status == PLI_OK) status = run_on(host->runner, model, rows, row_count, results);
    pli_runner_detach(host->runner, store);
    return status;
}

void step_results_free(step_results *results) {
    pli_tensor_free(&results->logits);
    pli_tensor_free(&results->logprobs);
}
