/* pliant generate: continues each prompt. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "summary.h"

static pli_status stream_text(void *context, int64_t index, const char *text, size_t length) {
    (void)context, (void)index;
    fwrite(text, 1, length, stdout);
    return console_flush();
}

static pli_status end_line(void *context, const pli_generation *result) {
    (void)context;
    if (!result->text) console_print_ids(result->ids, result->count);
    putchar('\n');
    return console_flush();
}

static pli_status print_json(void *context, const pli_generation *result) {
    (void)context;
    fputs("{\"ids\":[", stdout);
    console_print_ids(result->ids, result->count);
    fputs("],\"text\":", stdout);
    pli_status status = console_print_json_string(result->text, result->text_length);
    if (status != PLI_OK) return status;
    printf(",\"stop\":\"%s\"}\n", pli_stop_reason_name(result->stop));
    return console_flush();
}

pli_status command_generate(const arguments *given) {
    pli_generate_options options = {
        .size = sizeof options,
        .batch_size = (int)given->batch_size.value,
        .chunk = (int)given->chunk.value,
        .context = given->context.value,
        .max_tokens = given->max_tokens,
        .repetition_penalty = given->repetition_penalty,
        .temperature = given->temperature,
        .top_k = given->top_k,
        .top_p = given->top_p,
        .stops = given->stops.count ? given->stops.items : NULL,
        .stop_count = given->stops.count,
        .ignore_eos = given->ignore_eos,
        .seed = (uint64_t)given->seed.value,
        .beams = (int)given->beams.value,
        .on_text = given->json ? NULL : stream_text,
        .on_result = given->json ? print_json : end_line,
    };
    if (!given->text && !given->ids && !given->data) return command_converse(given, &options);
    pli_throughput work = {.size = sizeof work};
    pli_data *data = inputs_open_data(given);
    pli_model *model = data ? inputs_load_model(given) : NULL;
    pli_status status = model ? pli_generate(model, data, &options, &work) : pli_last_status();
    if (status == PLI_OK) status = summary_print(model, &work, true, given->json);
    pli_model_free(model);
    pli_data_free(data);
    return status;
}
