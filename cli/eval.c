/* pliant eval: the loss and perplexity of a data set's targets. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "summary.h"

#include <inttypes.h>
#include <unistd.h>

static pli_status print_json(void *context, const pli_record_loss *result) {
    printf("{\"targets\":%" PRId64 ",\"loss\":", result->targets);
    console_print_json_float((float)result->loss);
    inputs_print_place(context, result->file, result->line);
    puts("}");
    return console_flush();
}

static pli_status show_progress(void *context, const pli_record_loss *result) {
    (void)context;
    if (isatty(STDERR_FILENO)) console_status("%" PRId64 " records", result->index + 1);
    return PLI_OK;
}

static pli_status evaluate(pli_model *model, pli_data *data, const arguments *given) {
    pli_evaluate_options options = {
        .size = sizeof options,
        .batch_size = (int)given->batch_size.value,
        .chunk = (int)given->chunk.value,
        .context = given->context.value,
        .truncate = given->truncate,
        .on_result = given->json ? print_json : show_progress,
        .callback_context = (void *)given,
    };
    pli_evaluation total = {.size = sizeof total};
    pli_throughput work = {.size = sizeof work};
    pli_status status = pli_evaluate(model, data, &options, &total, &work);
    console_clear_status();
    if (status != PLI_OK) return status;
    if (total.truncated_records)
        console_say("cut %" PRId64 " of %" PRId64 " records", total.truncated_records,
                    work.records);
    if (!given->json)
        printf("records %" PRId64 "  targets %" PRId64 "  loss %.4f  perplexity %.4f\n",
               work.records, total.targets, total.loss, total.perplexity);
    return summary_print_evaluation(model, &work, &total, given->json);
}

pli_status command_eval(const arguments *given) {
    pli_data *data = inputs_open_data(given);
    pli_model *model = data ? inputs_load_model(given) : NULL;
    pli_status status = model ? evaluate(model, data, given) : pli_last_status();
    pli_model_free(model);
    pli_data_free(data);
    return status;
}
