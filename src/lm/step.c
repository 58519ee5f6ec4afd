/* Building the inference graph, and laying rows out as its flat arguments. */
#include "lm/step.h"

#include "base/memory.h"

#include <string.h>

enum { IDS, POSITIONS, PAGES, SLOTS, LENGTHS, OFFSETS, TABLE, WANTED, SCORED, TARGETS, INPUTS };

static const struct {
    const char *name, *type;
} inputs[INPUTS] = {
    [IDS] = {"ids", "i32[tokens]"},
    [POSITIONS] = {"positions", "i32[tokens]"},
    [PAGES] = {"token_pages", "i32[tokens]"},
    [SLOTS] = {"token_slots", "i32[tokens]"},
    [LENGTHS] = {"lengths", "i32[rows]"},
    [OFFSETS] = {"offsets", "i32[rows + 1]"},
    [TABLE] = {"page_table", "i32[rows, row_pages]"},
    [WANTED] = {"logit_tokens", "i32[wanted]"},
    [SCORED] = {"scored_tokens", "i32[scored]"},
    [TARGETS] = {"targets", "i32[scored]"},
};

void step_build_graph(pli_graph *graph, weight_source weights, const kv_pages *cache) {
    pli_value *in[INPUTS];
    for (int i = 0; i < INPUTS; i++) in[i] = pli_input(graph, inputs[i].name, inputs[i].type);
    kv_placement placement = {.cache = cache,
                              .pages = in[PAGES],
                              .slots = in[SLOTS],
                              .offsets = in[OFFSETS],
                              .lengths = in[LENGTHS],
                              .page_table = in[TABLE]};
    transformer net = {.graph = graph,
                       .config = cache->config,
                       .weights = weights,
                       .attention = kv_pages_attention(&placement)};
    pli_value *hidden = transformer_trunk(&net, in[IDS], in[POSITIONS]);
    pli_output(graph, "logits", transformer_logits(&net, pli_gather(hidden, 0, in[WANTED])));

    pli_value *scored = transformer_logits(&net, pli_gather(hidden, 0, in[SCORED]));
    pli_value *targets = pli_unsqueeze(in[TARGETS], 1);
    pli_output(graph, "logprobs",
               pli_squeeze(pli_gather_along(pli_log_softmax(scored, 1), 1, targets), 1));
}

/* The arguments while they are filled, all in one block of memory. */
typedef struct {
    int32_t *block, *items[INPUTS];
    int64_t shapes[INPUTS][2];
    size_t row_pages;
} step_arguments;

static bool allocate(step_arguments *call, const step_row *rows, size_t row_count) {
    size_t tokens = 0;
    for (size_t r = 0; r < row_count; r++) {
        tokens += rows[r].count;
        if (rows[r].pages->count > call->row_pages) call->row_pages = rows[r].pages->count;
    }
    size_t room = tokens + row_count + 1; /* enough for any argument but the table */
    call->block = mem_zeroed(INPUTS * room + row_count * call->row_pages, sizeof(int32_t));
    if (!call->block) return false;
    for (size_t i = 0; i < INPUTS; i++) call->items[i] = call->block + i * room;
    call->items[TABLE] = call->block + INPUTS * room;
    call->shapes[TABLE][1] = (int64_t)call->row_pages;
    return true;
}

static void push(step_arguments *call, int input, int64_t value) {
    call->items[input][call->shapes[input][0]++] = (int32_t)value;
}

static void add_row(step_arguments *call, const step_row *row) {
    const int64_t *tokens = &call->shapes[IDS][0];
    size_t end = row->start + row->count;
    for (size_t position = row->start; position < end; position++) {
        if (row->wants_logprobs) {
            push(call, SCORED, *tokens);
            push(call, TARGETS, row->ids[position + 1]);
        }
        push(call, IDS, row->ids[position]);
        push(call, POSITIONS, (int64_t)position);
        push(call, PAGES, row->pages->pages[position / KV_PAGE_TOKENS]);
        push(call, SLOTS, (int64_t)(position % KV_PAGE_TOKENS));
    }
    if (row->wants_logits) push(call, WANTED, *tokens - 1);
    push(call, LENGTHS, (int64_t)end);
    push(call, OFFSETS, *tokens);
    /* The rest of the table's row stays 0, which names a page, as it must. */
    int32_t *table_row = call->items[TABLE] + (size_t)call->shapes[TABLE][0]++ * call->row_pages;
    memcpy(table_row, row->pages->pages, row->pages->count * sizeof *table_row);
}

pli_status step_run(pli_runner *runner, const pli_program *program, const step_row *rows,
                    size_t row_count, step_results *results) {
    step_arguments call = {0};
    if (!allocate(&call, rows, row_count)) return PLI_ERROR_MEMORY;
    push(&call, OFFSETS, 0);
    for (size_t r = 0; r < row_count; r++) add_row(&call, &rows[r]);

    pli_tensor in[INPUTS], out[2];
    for (int i = 0; i < INPUTS; i++)
        in[i] = (pli_tensor){.data = call.items[i],
                             .dtype = PLI_I32,
                             .rank = i == TABLE ? 2 : 1,
                             .shape = call.shapes[i]};
    pli_status status = pli_run(runner, program, INPUTS, in, COUNT_OF(out), out);
    if (status == PLI_OK) *results = (step_results){.logits = out[0], .logprobs = out[1]};
    mem_free(call.block);
    return status;
}
