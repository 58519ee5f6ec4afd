/* The speculate workload: prompt lookup against plain decoding. What can be guessed depends on what
 * a model writes, so this needs a real one. */
#include "bench.h"

#include "base/memory.h"

#include <string.h>

#define USUAL_MODEL "HuggingFaceTB/SmolLM2-135M-Instruct"

enum { NEW_TOKENS = 96, PROMPTS = 2 };

static const struct {
    const char *name, *prompts[PROMPTS];
    double target; /* as a share of plain decoding's rate */
} tasks[] = {
    {"copying from the prompt",
     {"Correct the spelling in this text, and change nothing else.\n\n"
      "The ferry leaves the northern harbour at seven each morning, unless fog has setled over the "
      "strait. Passengers with bicycles board first, and must tie them to the rail beside the "
      "engine room. The crossing takes fifty minutes. On the island, a bus waits for those who are "
      "going to the lighthouse, and everyone else can walk to the vilage along the beach. The last "
      "boat returns at dusk.",
      "Rewrite this function with the variable total renamed to amount.\n\n"
      "def invoice(items, tax_rate, discount):\n    total = 0\n    for item in items:\n"
      "        if item.quantity > 0:\n            total += item.price * item.quantity\n"
      "    if total > 100:\n        total -= discount\n    return round(total * (1 + tax_rate), "
      "2)"},
     1.8},
    {"writing something new",
     {"Write a short story about a fox who finds a telescope.",
      "Why do the seasons change during the year?"},
     0.97},
};

/* Hashes the results, to check that both ways give the same. */
static pli_status add_to_hash(void *context, const pli_generation *result) {
    uint64_t *hash = context;
    for (size_t i = 0; i < result->count; i++) *hash = *hash * 1000003 + (uint64_t)result->ids[i];
    return PLI_OK;
}

static pli_throughput decode(pli_model *model, const char *const *prompts, bool lookup,
                             uint64_t *hash) {
    pli_data *data = pli_data_new();
    must(data && !pli_data_set_chat(data, NULL));
    for (int i = 0; i < PROMPTS; i++)
        must(!pli_data_add_text(data, prompts[i], strlen(prompts[i])));
    pli_generate_options options = {.size = sizeof options,
                                    .batch_size = 1,
                                    .max_tokens = PLI_SET(NEW_TOKENS),
                                    .temperature = PLI_SET(0),
                                    .on_result = add_to_hash,
                                    .callback_context = hash,
                                    .prompt_lookup = lookup};
    pli_throughput done = {.size = sizeof done};
    *hash = 0;
    must(!pli_generate(model, data, &options, &done));
    pli_data_free(data);
    return done;
}

static void measure(const bench_options *options, pli_model *model, int task) {
    series rates = {0};
    pli_throughput done[2] = {{0}};
    uint64_t hashes[2];
    for (int round = 0; round < options->rounds; round++) {
        for (int turn = 0; turn < 2; turn++) {
            int lookup = (turn + round) % 2;
            done[lookup] = decode(model, tasks[task].prompts, lookup, &hashes[lookup]);
        }
        must(hashes[0] == hashes[1] || !pli_fail(PLI_ERROR_FORMAT, "speculation changed a token"));
        series_add(&rates, decode_rate(done[1]), decode_rate(done[0]));
    }
    report_rate(tasks[task].name, &rates, "tokens/s", "plain decoding", tasks[task].target);
    report_cost("  draft tokens", (double)done[1].draft_tokens, "", 0);
    report_cost("  accepted", (double)done[1].accepted_tokens, "", 0);
    report_cost("  decoded", (double)done[1].decode_tokens, "", 0);
}

void bench_speculate(const bench_options *options) {
    must(!options->shape || !pli_fail(PLI_ERROR_ARGUMENT, "speculate needs a model, not a shape"));
    bench_options own = *options;
    char *folder = pli_hub_resolve(own.model ? own.model : USUAL_MODEL, NULL);
    must(folder);
    own.model = folder;
    const char *list = options->weights ? options->weights : "bf16,int4";
    for (precision kind; precision_next(&list, &kind);) {
        model_source source = model_prepare(&own, NULL, 1, &kind);
        pli_model *model = model_load(&source);
        report_section("speculate, %s, %s", options->model ? options->model : USUAL_MODEL,
                       kind.name);
        for (int task = 0; task < COUNT_OF(tasks); task++) measure(&own, model, task);
        pli_model_free(model);
    }
    pli_text_free(folder);
}
