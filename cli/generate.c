/* pliant generate: continues each prompt. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "speculation.h"
#include "summary.h"

#include <inttypes.h>
#include <stdlib.h>

static pli_status stream_text(void *context, int64_t index, const char *text, size_t length) {
    (void)context, (void)index;
    fwrite(text, 1, length, stdout);
    return console_flush();
}

static bool wants_logprobs(const arguments *given) {
    return given->logprobs || given->top_logprobs.value > 0;
}

static void print_values(const pli_logprobs *logprobs) {
    for (size_t i = 0; i < logprobs->count; i++) {
        if (i > 0) putchar(',');
        console_print_json_float(logprobs->values[i]);
    }
}

static void print_logprobs(const pli_logprobs *logprobs) {
    fputs(",\"logprobs\":[", stdout);
    print_values(logprobs);
    putchar(']');
    if (logprobs->top_count == 0) return;
    fputs(",\"top_logprobs\":[", stdout);
    const pli_top_logprob *top = logprobs->top;
    for (size_t i = 0; i < logprobs->count; i++) {
        fputs(i > 0 ? ",[" : "[", stdout);
        for (int k = 0; k < logprobs->top_count; k++, top++) {
            printf("%s{\"id\":%d,\"logprob\":", k > 0 ? "," : "", top->id);
            console_print_json_float(top->logprob);
            putchar('}');
        }
        putchar(']');
    }
    putchar(']');
}

static pli_status print_json(const arguments *given, const pli_generation *result) {
    fputs("{\"ids\":[", stdout);
    console_print_ids(result->ids, result->count);
    fputs("],\"text\":", stdout);
    pli_status status = console_print_json_string(result->text, result->text_length);
    if (status != PLI_OK) return status;
    printf(",\"stop\":\"%s\"", pli_stop_reason_name(result->stop));
    if (wants_logprobs(given)) print_logprobs(&result->logprobs);
    if (result->sequences > 1) printf(",\"sequence\":%d", result->sequence);
    if (result->sampled) printf(",\"seed\":%" PRIu64, result->seed);
    inputs_print_place(given, result->file, result->line);
    putchar('}');
    return PLI_OK;
}

static pli_status print_result(void *context, const pli_generation *result) {
    generation_output *output = context;
    pli_status status = output->given->json ? print_json(output->given, result) : PLI_OK;
    if (status != PLI_OK) return status;
    if (!output->given->json && !result->text) console_print_ids(result->ids, result->count);
    if (!output->given->json && output->given->logprobs) {
        putchar('\n');
        print_values(&result->logprobs);
    }
    putchar('\n');
    status = console_flush();
    if (result->sampled && !output->sampled) {
        output->sampled = true;
        output->seed = result->seed;
        if (!output->given->seed.set) console_say("sampling with --seed %" PRIu64, result->seed);
    }
    return status;
}

static pli_early_stopping early_stopping_of(const char *word) {
    return !word               ? PLI_EARLY_STOPPING_DEFAULT
           : is(word, "never") ? PLI_EARLY_STOPPING_NEVER
           : is(word, "true")  ? PLI_EARLY_STOPPING_TRUE
                               : PLI_EARLY_STOPPING_FALSE;
}

/* `lists` holds the suppressed tokens, and then the bad words. */
static pli_request_options request_of(const arguments *given, const pli_tokens *lists) {
    return (pli_request_options){
        .size = sizeof(pli_request_options),
        .max_tokens = given->max_tokens,
        .min_tokens = given->min_tokens,
        .repetition_penalty = given->repetition_penalty,
        .no_repeat_ngram_size = given->no_repeat_ngram_size,
        .suppress_tokens = given->suppress_tokens ? lists : NULL,
        .bad_words_ids = given->bad_words.count ? lists + 1 : NULL,
        .bad_word_count = given->bad_words.count,
        .temperature = given->temperature,
        .top_k = given->top_k,
        .top_p = given->top_p,
        .min_p = given->min_p,
        .typical_p = given->typical_p,
        .stops = given->stops.count ? given->stops.items : NULL,
        .stop_count = given->stops.count,
        .ignore_eos = given->ignore_eos,
        .seed = (uint64_t)given->seed.value,
        .has_seed = given->seed.set,
        .beams = (int)given->beams.value,
        .length_penalty = given->length_penalty,
        .early_stopping = early_stopping_of(given->early_stopping),
        .num_return_sequences = (int)given->num_return_sequences.value,
        .presence_penalty = given->presence_penalty.value,
        .frequency_penalty = given->frequency_penalty.value,
        .logprobs = wants_logprobs(given),
        .top_logprobs = (int)given->top_logprobs.value,
    };
}

static pli_status generate(const arguments *given, const pli_tokens *lists) {
    pli_request_options request = request_of(given, lists);
    generation_output output = {.given = given};
    pli_generate_options options = {
        .size = sizeof options,
        .batch_size = (int)given->batch_size.value,
        .chunk = (int)given->chunk.value,
        .context = given->context.value,
        .on_text = given->json ? NULL : stream_text,
        .on_result = print_result,
        .callback_context = &output,
        .request = &request,
    };
    if (!given->text && !given->ids && !given->data) return command_converse(given, &options);
    pli_throughput work = {.size = sizeof work};
    pli_data *data = inputs_open_data(given);
    pli_model *model = data ? inputs_load_model(given) : NULL;
    pli_generator_options speculation = {0};
    pli_status status = model ? speculation_read(given, &speculation) : pli_last_status();
    options.draft_model = speculation.draft_model;
    options.prompt_lookup = speculation.prompt_lookup;
    options.max_draft_tokens = speculation.max_draft_tokens;
    if (status == PLI_OK) status = pli_generate(model, data, &options, &work);
    if (status == PLI_OK) status = summary_print_generation(model, &work, &output);
    pli_model_free(options.draft_model);
    pli_model_free(model);
    pli_data_free(data);
    return status;
}

pli_status command_generate(const arguments *given) {
    if (given->top_logprobs.value > 0 && !given->json)
        return pli_fail(PLI_ERROR_ARGUMENT, "--top-logprobs needs --json");
    int count = 1 + given->bad_words.count;
    pli_tokens *lists = calloc((size_t)count, sizeof *lists);
    if (!lists) return pli_fail(PLI_ERROR_MEMORY, "out of memory");
    pli_status status =
        given->suppress_tokens ? arguments_read_ids(given->suppress_tokens, lists) : PLI_OK;
    for (int i = 1; i < count && status == PLI_OK; i++)
        status = arguments_read_ids(given->bad_words.items[i - 1], &lists[i]);
    if (status == PLI_OK) status = generate(given, lists);
    for (int i = 0; i < count; i++) pli_tokens_free(&lists[i]);
    free(lists);
    return status;
}
