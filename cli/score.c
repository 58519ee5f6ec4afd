/* pliant score: how likely the model finds each text. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "summary.h"

#include <math.h>

static pli_status print_totals(void *context, const pli_scores *scores) {
    (void)context;
    double total = 0;
    for (size_t i = 0; i < scores->count; i++) total += scores->logprobs[i];
    printf("tokens %zu  logprob %.4f", scores->count, total);
    if (scores->count) printf("  perplexity %.4f", exp(-total / (double)scores->count));
    putchar('\n');
    return console_flush();
}

static pli_status print_json(void *context, const pli_scores *scores) {
    fputs("{\"logprobs\":[", stdout);
    for (size_t i = 0; i < scores->count; i++) {
        if (i) putchar(',');
        console_print_json_float(scores->logprobs[i]);
    }
    putchar(']');
    inputs_print_place(context, scores->file, scores->line);
    puts("}");
    return console_flush();
}

pli_status command_score(const arguments *given) {
    pli_score_options options = {
        .size = sizeof options,
        .batch_size = (int)given->batch_size.value,
        .chunk = (int)given->chunk.value,
        .context = given->context.value,
        .on_result = given->json ? print_json : print_totals,
        .callback_context = (void *)given,
    };
    pli_throughput work = {.size = sizeof work};
    pli_data *data = inputs_open_data(given);
    pli_model *model = data ? inputs_load_model(given) : NULL;
    pli_status status = model ? pli_score(model, data, &options, &work) : pli_last_status();
    if (status == PLI_OK) status = summary_print_scoring(model, &work, given->json);
    pli_model_free(model);
    pli_data_free(data);
    return status;
}
