/* pliant embed, rerank and classify: one result for each whole text. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "interrupts.h"
#include "progress.h"
#include "summary.h"

#include <inttypes.h>
#include <unistd.h>

typedef struct {
    const arguments *given;
    pli_encoder_task task;
    pli_npy_writer *npy;
    progress_bar bar;
    bool shows_bar;
    int64_t truncated;
} encoding_output;

static void print_values(const pli_encoding *result, char separator) {
    for (size_t i = 0; i < result->count; i++) {
        if (i) putchar(separator);
        console_print_json_float(result->values[i]);
    }
}

static void print_json(const encoding_output *output, const pli_encoding *result) {
    static const char *const keys[] = {"embedding", "score", "logits"};
    bool is_list = output->task != PLI_TASK_RERANK || result->count > 1;
    putchar('{');
    if (result->label) {
        fputs("\"label\":", stdout);
        console_print_json_name(result->label);
        putchar(',');
    }
    printf("\"%s\":%s", keys[output->task], is_list ? "[" : "");
    print_values(result, ',');
    if (is_list) putchar(']');
    if (result->truncated) fputs(",\"truncated\":true", stdout);
    inputs_print_place(output->given, result->file, result->line);
    puts("}");
}

static void print_line(const pli_encoding *result) {
    if (result->label) {
        console_print_plain(result->label);
        putchar('\t');
    }
    print_values(result, ' ');
    putchar('\n');
}

/* Ctrl-C also ends the writer of a pipe, and that must not pass for the end of the data. */
static pli_status check_uninterrupted(const encoding_output *output) {
    if (!output->npy || !interrupts_ask_to_stop()) return PLI_OK;
    return pli_fail(PLI_ERROR_IO, "interrupted; %s was not written", output->given->out);
}

static pli_status take_result(void *context, const pli_encoding *result) {
    encoding_output *output = context;
    output->truncated += result->truncated;
    if (output->shows_bar) progress_bar_add(&output->bar, (int64_t)result->tokens);
    if (check_uninterrupted(output) != PLI_OK) return pli_last_status();
    if (output->npy) return pli_npy_writer_add(output->npy, result->values);
    if (output->given->json)
        print_json(output, result);
    else
        print_line(result);
    return console_flush();
}

/* The file is opened before any work, so that a wrong path costs nothing. */
static pli_status open_npy(encoding_output *output, const pli_model *model,
                           const pli_encode_options *options) {
    pli_encoder_info info = {.size = sizeof info};
    if (pli_model_get_encoder_info(model, output->task, options, &info) != PLI_OK)
        return pli_last_status();
    interrupts_catch();
    output->npy = pli_npy_writer_open(output->given->out, info.count);
    return output->npy ? PLI_OK : pli_last_status();
}

static pli_status encode(encoding_output *output, pli_model *model, pli_data *data) {
    const arguments *given = output->given;
    pli_encode_options options = {
        .size = sizeof options,
        .batch_size = (int)given->batch_size.value,
        .batch_tokens = (int)given->batch_tokens.value,
        .max_length = given->max_length.value,
        .truncate = given->truncate,
        .prompt = given->prompt,
        .prompt_name = given->prompt_name,
        .dimensions = (int)given->dimensions.value,
        .normalize = given->normalize,
        .on_result = take_result,
        .callback_context = output,
    };
    if (given->out && open_npy(output, model, &options) != PLI_OK) return pli_last_status();
    /* Results on the terminal show the progress themselves. */
    output->shows_bar = given->out || !isatty(STDOUT_FILENO);
    output->bar = progress_bar_start(data);
    pli_throughput work = {.size = sizeof work};
    const char *query = given->query;
    pli_status status =
        output->task == PLI_TASK_RERANK
            ? pli_rerank(model, query, query ? strlen(query) : 0, data, &options, &work)
            : (output->task == PLI_TASK_EMBED ? pli_embed : pli_classify)(model, data, &options,
                                                                          &work);
    console_clear_status();
    if (status == PLI_OK) status = check_uninterrupted(output);
    if (status == PLI_OK && output->npy) status = pli_npy_writer_commit(output->npy);
    if (status != PLI_OK) return status;
    if (output->truncated)
        console_say("cut %" PRId64 " of %" PRId64 " records", output->truncated, work.records);
    return summary_print_encoding(model, &work, given->json);
}

static pli_status run_task(const arguments *given, pli_encoder_task task) {
    encoding_output output = {.given = given, .task = task};
    pli_data *data = inputs_open_data(given);
    pli_model *model = data ? inputs_load_model(given) : NULL;
    pli_status status = model ? encode(&output, model, data) : pli_last_status();
    pli_npy_writer_free(output.npy);
    pli_model_free(model);
    pli_data_free(data);
    return status;
}

pli_status command_embed(const arguments *given) { return run_task(given, PLI_TASK_EMBED); }
pli_status command_rerank(const arguments *given) { return run_task(given, PLI_TASK_RERANK); }
pli_status command_classify(const arguments *given) { return run_task(given, PLI_TASK_CLASSIFY); }
