/* pliant train: fine-tunes a model or an adapter, and saves it. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "interrupts.h"
#include "progress.h"
#include "resuming.h"
#include "summary.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    bool json;
    progress_meter meter;
} train_display;

static bool was_interrupted(void *context) {
    (void)context;
    return interrupts_ask_to_stop();
}

static pli_status print_step(const pli_train_progress *step) {
    if (isatty(STDOUT_FILENO)) console_clear_status();
    printf("{\"step\":%" PRId64 ",\"loss\":", step->step);
    console_print_json_float((float)step->loss);
    printf(",\"tokens\":%" PRId64 ",\"lr\":%.15g,\"gradient_norm\":", step->tokens,
           step->learning_rate);
    console_print_json_float((float)step->gradient_norm);
    printf(",\"applied\":%s}\n", step->outcome == PLI_STEP_APPLIED ? "true" : "false");
    return console_flush();
}

static pli_status show_step(void *context, const pli_train_progress *step) {
    train_display *display = context;
    if (display->meter.steps == 0) interrupts_catch(); /* until now there was nothing to lose */
    pli_status status = display->json ? print_step(step) : PLI_OK;
    progress_meter_add(&display->meter, step);
    return status;
}

static pli_status show_evaluation(void *context, int64_t step, double loss) {
    (void)context;
    console_say("held-out loss at step %" PRId64 ": %.4f", step, loss);
    return PLI_OK;
}

static pli_status show_accuracy(void *context, int64_t step, double accuracy) {
    (void)context;
    console_say("held-out accuracy at step %" PRId64 ": %.4f", step, accuracy);
    return PLI_OK;
}

static unsigned given_flags(const arguments *given) {
    return (given->seed.set ? PLI_GIVEN_SEED : 0) | (given->optimizer ? PLI_GIVEN_OPTIMIZER : 0) |
           (given->weight_decay.set ? PLI_GIVEN_WEIGHT_DECAY : 0) |
           (given->schedule ? PLI_GIVEN_SCHEDULE : 0) | (given->warmup.set ? PLI_GIVEN_WARMUP : 0) |
           (given->batching ? PLI_GIVEN_BATCHING : 0) | (given->buckets ? PLI_GIVEN_BUCKETS : 0) |
           (given->lora_dropout.set ? PLI_GIVEN_ADAPTER_DROPOUT : 0);
}

static bool asks_for_lora(const arguments *given) {
    return given->lora.set || given->lora_alpha.set || given->lora_dropout.set ||
           given->lora_targets || given->modules_to_save || given->ensure_weight_tying;
}

static pli_train_options options_of(const arguments *given) {
    pli_optimizer sgd = given->momentum.value > 0 ? PLI_SGD_MOMENTUM : PLI_SGD;
    bool bucketed = given->buckets || is(given->batching, "buckets");
    return (pli_train_options){
        .size = sizeof(pli_train_options),
        .steps = given->steps,
        .epochs = (int)given->epochs.value,
        .batch_size = (int)given->batch_size.value,
        .accumulate = (int)given->accumulate.value,
        .keep_order = given->no_shuffle,
        .seed = (uint64_t)given->seed.value,
        .optimizer = is(given->optimizer, "sgd") ? sgd : PLI_ADAMW,
        .learning_rate = given->learning_rate,
        .clip_norm = given->clip,
        .momentum = given->momentum,
        .weight_decay = given->weight_decay.value,
        .schedule = is(given->schedule, "linear")   ? PLI_SCHEDULE_LINEAR
                    : is(given->schedule, "cosine") ? PLI_SCHEDULE_COSINE
                                                    : PLI_SCHEDULE_CONSTANT,
        .warmup = given->warmup.value,
        .dropout = given->dropout,
        .recompute = given->recompute,
        .batching = bucketed ? PLI_BATCHING_BUCKETS : PLI_BATCHING_RAGGED,
        .max_length = given->max_length.value,
        .truncate = given->truncate,
        .folder = given->out,
        .save_every = given->save_every.value,
        .resume = given->resume,
        .merge = given->merge,
        .communicator = given->ranks,
        .shard_optimizer = given->shard_optimizer,
        .on_step = show_step,
        .on_evaluation = show_evaluation,
        .should_stop = was_interrupted,
        .given = given_flags(given),
        .task = is(given->task, "lm")         ? PLI_TRAIN_LANGUAGE_MODEL
                : is(given->task, "classify") ? PLI_TRAIN_CLASSIFIER
                : is(given->task, "embed")    ? PLI_TRAIN_EMBEDDER
                                              : PLI_TRAIN_AUTO,
        .problem_type = is(given->problem_type, "single-label")  ? PLI_PROBLEM_SINGLE_LABEL
                        : is(given->problem_type, "multi-label") ? PLI_PROBLEM_MULTI_LABEL
                        : is(given->problem_type, "regression")  ? PLI_PROBLEM_REGRESSION
                                                                 : PLI_PROBLEM_AUTO,
        .scale = given->scale.value,
        .query_prompt = given->query_prompt,
        .document_prompt = given->document_prompt,
        .on_accuracy = show_accuracy,
    };
}

static pli_status train(pli_model *model, pli_data *data, pli_data *held_out,
                        const arguments *given, const char *note) {
    const char *list = given->buckets ? given->buckets : "";
    int64_t *buckets = calloc(strlen(list) + 1, sizeof *buckets);
    if (!buckets)
        return pli_communicator_agree(given->ranks, pli_fail(PLI_ERROR_MEMORY, "out of memory"));
    bool prints = pli_communicator_rank(given->ranks) == 0;
    train_display display = {.json = given->json && prints,
                             .meter.interval = isatty(STDERR_FILENO) ? 0.5 : 5};
    pli_train_options options = options_of(given);
    for (long long length; arguments_next_id(&list, &length);)
        buckets[options.bucket_count++] = length;
    options.buckets = buckets;
    pli_adapter_options adapter = {.size = sizeof adapter,
                                   .rank = (int)given->lora.value,
                                   .alpha = given->lora_alpha.value,
                                   .targets = given->lora_targets,
                                   .dropout = given->lora_dropout.value,
                                   .modules_to_save = given->modules_to_save,
                                   .ensure_weight_tying = given->ensure_weight_tying,
                                   .seed = (uint64_t)given->seed.value};
    options.adapter = asks_for_lora(given) ? &adapter : NULL;
    options.note = note;
    options.held_out = held_out;
    options.callback_context = &display;

    pli_train_summary summary = {.size = sizeof summary};
    pli_status status = pli_train(model, data, &options, &summary);
    free(buckets);
    if (status != PLI_OK) return status;
    if (prints) summary_print_training(&summary, held_out != NULL, given->json);
    if (!summary.stopped) return PLI_OK;
    return pli_fail(PLI_ERROR_IO,
                    "interrupted after step %" PRId64 ", and saved in %s; add --resume to go on",
                    summary.steps, given->out);
}

/* A name that cannot be resolved is left for loading to explain. */
static bool names_an_adapter(const arguments *given) {
    char *folder = inputs_find_model(given);
    bool found = folder && arguments_has_adapter(folder);
    pli_text_free(folder);
    return found;
}

static void choose_weights(arguments *given, bool resumes_adapter) {
    if (given->lora.set || is(given->weights, "f32")) return;
    bool is_frozen = given->adapter || resumes_adapter;
    if (!given->weights) {
        if (!is_frozen || (!given->adapter && names_an_adapter(given))) given->weights = "f32";
    } else if (!is_frozen && !names_an_adapter(given)) {
        pli_report(PLI_LOG_WARNING, "--weights is for frozen weights; trained ones are f32");
        given->weights = "f32";
    }
}

/* Completes the arguments, and gives the run's note. NULL on failure. */
static char *settle(arguments *given, json_t **saved) {
    bool resumes_adapter = false;
    if (given->resume && resuming_restore(given, saved, &resumes_adapter) != PLI_OK) return NULL;
    if (!given->threads.set) given->threads.value = pli_communicator_threads(given->ranks);
    choose_weights(given, resumes_adapter);
    return resuming_note(given);
}

pli_status command_train(const arguments *given) {
    arguments all = *given;
    json_t *saved = NULL;
    char *note = settle(&all, &saved);
    pli_data *data = note ? inputs_open_data(&all) : NULL;
    pli_data *held_out = data && all.eval ? inputs_open_files(&all, &all.eval_files) : NULL;
    pli_model *model = data && (held_out || !all.eval) ? inputs_load_model(&all) : NULL;
    pli_status status = model ? train(model, data, held_out, &all, note)
                              : pli_communicator_agree(all.ranks, pli_last_status());
    pli_model_free(model);
    pli_data_free(held_out);
    pli_data_free(data);
    free(note);
    json_decref(saved);
    return status;
}
