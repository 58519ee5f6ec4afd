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

/* One way of decoding, on a model of its own. */
typedef struct {
    pli_generator *generator;
    pli_tokens tokens;
    bool ended;
} contestant;

static void step(contestant *c) {
    must(!pli_generator_step(c->generator));
    for (const pli_request_update *news; (news = pli_generator_next_update(c->generator));) {
        must(!news->error || !pli_fail(news->status, "%s", news->error));
        must(!pli_tokens_append(&c->tokens, news->ids, news->count));
        c->ended = news->result;
    }
}

/* The one that is behind takes the next step, so that both meet the same noise of the machine. */
static void race(contestant pair[2], const pli_tokenizer *tokenizer, const char *prompt) {
    pli_data *data = pli_data_new();
    const pli_record *record;
    must(data && !pli_data_set_chat(data, NULL) &&
         !pli_data_add_text(data, prompt, strlen(prompt)));
    must(!pli_data_next(data, tokenizer, &record));
    pli_request_options greedy = {
        .size = sizeof greedy, .max_tokens = PLI_SET(NEW_TOKENS), .temperature = PLI_SET(0)};
    for (int i = 0; i < 2; i++) {
        must(!pli_generator_submit(pair[i].generator, record->ids, record->prompt_count, &greedy,
                                   NULL));
        pair[i].ended = false;
    }
    pli_data_free(data);
    while (!pair[0].ended || !pair[1].ended)
        step(&pair[pair[0].ended ||
                   (!pair[1].ended && pair[1].tokens.count < pair[0].tokens.count)]);
    const pli_tokens *a = &pair[0].tokens, *b = &pair[1].tokens;
    must((a->count == b->count && memcmp(a->ids, b->ids, a->count * sizeof *a->ids) == 0) ||
         !pli_fail(PLI_ERROR_FORMAT, "speculation changed a token"));
}

static void measure(const bench_options *options, pli_model *models[2], int task) {
    series rates = {0};
    pli_generator_info done[2] = {{0}};
    for (int round = 0; round < options->rounds; round++) {
        contestant pair[2] = {{0}};
        for (int i = 0; i < 2; i++) {
            pli_generator_options way = {.size = sizeof way, .prompt_lookup = i};
            must((pair[i].generator = pli_generator_new(models[(i + round) % 2], &way)));
        }
        for (int i = 0; i < PROMPTS; i++)
            race(pair, pli_model_tokenizer(models[0]), tasks[task].prompts[i]);
        for (int i = 0; i < 2; i++) {
            done[i].size = sizeof done[i];
            must(!pli_generator_get_info(pair[i].generator, &done[i]));
            pli_generator_free(pair[i].generator);
            pli_tokens_free(&pair[i].tokens);
        }
        series_add(&rates, (double)done[1].decode_tokens / done[1].decode_seconds,
                   (double)done[0].decode_tokens / done[0].decode_seconds);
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
        pli_model *models[] = {model_load(&source), model_load(&source)};
        report_section("speculate, %s, %s", options->model ? options->model : USUAL_MODEL,
                       kind.name);
        for (int task = 0; task < COUNT_OF(tasks); task++) measure(&own, models, task);
        for (int i = 0; i < 2; i++) pli_model_free(models[i]);
    }
    pli_text_free(folder);
}
