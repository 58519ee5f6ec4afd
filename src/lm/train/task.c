/* The rules of each task that come before its first step. */
#include "lm/train/task.h"

#include "base/scalar.h"
#include "lm/data/data.h"
#include "lm/load/new_task.h"
#include "lm/models/adapter.h"
#include "lm/train/text_dataset.h"

#include <inttypes.h>

enum { DEFAULT_SCALE = 20 };

/* ---- Choosing ---- */

/* Data sets for language models often have a label beside their text, so there it asks for nothing.
 * A record with no text is left for a classifier's reader to explain. */
static pli_status infer(pli_train_task *task, const pli_model *model, pli_data *data) {
    bool generates = model->config.task == TASK_LANGUAGE_MODEL;
    record_outline first;
    TRY(data_peek(data, generates, &first));
    bool has_head = model->config.task == TASK_CLASSIFIER;
    bool matches = first.has_positive
                       ? !(has_head && first.has_label)
                       : first.has_pair && !first.has_label && !generates && !has_head;
    if (matches)
        *task = PLI_TRAIN_EMBEDDER;
    else if (generates)
        *task = PLI_TRAIN_LANGUAGE_MODEL;
    else if (first.has_label || !first.has_text || has_head)
        *task = PLI_TRAIN_CLASSIFIER;
    else
        return FAIL(PLI_ERROR_ARGUMENT,
                    "%s: this %s model cannot predict tokens, so its records need a \"label\", or "
                    "an \"anchor\" and a \"positive\"; name other columns with --columns",
                    data_name(data), model->config.family->model_type);
    return PLI_OK;
}

static pli_status check_options(const pli_train_options *options) {
    const char *fault = NULL;
    if (options->problem_type && options->task != PLI_TRAIN_CLASSIFIER)
        fault = "a problem type is for a classifier";
    if ((options->scale || options->query_prompt || options->document_prompt) &&
        options->task != PLI_TRAIN_EMBEDDER)
        fault = "a scale and prompts are for an embedder";
    if (options->batching == PLI_BATCHING_BUCKETS && options->task != PLI_TRAIN_LANGUAGE_MODEL)
        fault = "buckets are for a language model; other batches are always ragged";
    return fault ? FAIL(PLI_ERROR_ARGUMENT, "%s", fault) : PLI_OK;
}

static pli_status check_model(const pli_model *model, pli_train_task task) {
    const sentence_config *sentence = &model->sentence;
    if (task == PLI_TRAIN_LANGUAGE_MODEL) return model_check_language_model(model);
    bool has_head = model->config.task == TASK_CLASSIFIER;
    bool scores = sentence->kind == SAVED_AS_CROSS_ENCODER;
    if (has_head || task == PLI_TRAIN_EMBEDDER) TRY(held_error_raise(&sentence->unusable));
    if (scores && sentence->pooling.count)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "training is not implemented for a CrossEncoder that scores by pooling");
    if (task == PLI_TRAIN_EMBEDDER && (has_head || scores))
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the model is a classifier, so it learns from labels and not as an embedder; "
                    "give each record a \"label\", or train its base model");
    return PLI_OK;
}

pli_status train_task_choose(pli_train_options *options, const pli_model *model, pli_data *data) {
    if (!options->task) TRY(infer(&options->task, model, data));
    TRY(check_options(options));
    if (options->task == PLI_TRAIN_EMBEDDER && !options->scale) options->scale = DEFAULT_SCALE;
    return check_model(model, options->task);
}

/* ---- Reading ---- */

typedef struct {
    pli_train_options *options;
    pli_model *model;
    pli_data *data;
    dataset *set, *held_out;
    input_rules rules[2];
    label_scheme scheme;
} task_reader;

static pli_status start_rules(const task_reader *reader, input_rules *rules, pli_encoder_task task,
                              const char *prompt) {
    pli_encode_options options = {.max_length = reader->options->max_length,
                                  .truncate = reader->options->truncate,
                                  .prompt = prompt};
    return input_rules_start(rules, reader->model, task, &options);
}

static void report_labels(const label_scheme *scheme) {
    text_buffer names = {0};
    for (int i = 0; i < scheme->names.count && names.length < 200; i++)
        text_printf(&names, "%s%s", i ? ", " : "", scheme->names.items[i]);
    if (scheme->problem == PLI_PROBLEM_REGRESSION)
        pli_report(PLI_LOG_INFO, "the model gets a new head for regression");
    else
        pli_report(PLI_LOG_INFO, "the model gets a new head for %s of %d labels: %.200s",
                   scheme->problem == PLI_PROBLEM_SINGLE_LABEL ? "one" : "any", scheme->names.count,
                   text_string(&names));
    text_free(&names);
}

static pli_status read_for_classifier(task_reader *reader) {
    pli_train_options *options = reader->options;
    pli_model *model = reader->model;
    label_scheme *scheme = &reader->scheme;
    bool has_head = model->config.task == TASK_CLASSIFIER;
    if (!has_head) TRY(new_task_drop_heads(model));
    bool reranks = model->sentence.kind == SAVED_AS_CROSS_ENCODER;
    TRY(start_rules(reader, reader->rules, reranks ? PLI_TASK_RERANK : PLI_TASK_CLASSIFY, NULL));
    TRY(dataset_read_labelled(reader->set, reader->data, reader->rules, options->problem_type,
                              scheme));
    options->problem_type = scheme->problem;
    if (options->held_out)
        TRY(dataset_read_labelled(reader->held_out, options->held_out, reader->rules,
                                  scheme->problem, scheme));
    if (has_head) return new_task_set_labels(model, NULL, scheme->problem);
    TRY(new_task_add_classifier(model, scheme->names.count, options->seed));
    if (!options->resume) report_labels(scheme);
    return new_task_set_labels(model, scheme->names.items, scheme->problem);
}

/* The first of the folder's prompts with one of these names. NULL asks for its default prompt. */
static const char *prompt_named(const sentence_config *sentence, const char *const *names) {
    for (; *names; names++)
        for (int i = 0; i < sentence->prompts.count; i++) {
            const named_prompt *prompt = &sentence->prompts.items[i];
            if (strcmp(prompt->name, *names) == 0 && *prompt->text) return prompt->text;
        }
    return NULL;
}

/* With one candidate for each anchor, the loss is zero and nothing is learned. */
static pli_status check_negatives(const pli_train_options *options, const dataset *set) {
    int ranks = pli_communicator_ranks(options->communicator);
    int64_t batch = int_min(options->batch_size, (int64_t)set->count);
    if (batch > ranks || set->row_count > 2 * set->count) return PLI_OK;
    return FAIL(
        PLI_ERROR_ARGUMENT,
        "an anchor's negatives are the other records of its batch%s, and a batch of %" PRId64
        " has none; raise the batch size, or give each record a \"negative\"",
        ranks > 1 ? " on its rank" : "", batch);
}

static pli_status read_for_embedder(task_reader *reader) {
    static const char *const names[2][4] = {{"query"}, {"document", "passage", "corpus"}};
    const pli_train_options *options = reader->options;
    const char *given[2] = {options->query_prompt, options->document_prompt};
    pli_model *model = reader->model;
    input_rules *rules = reader->rules;
    for (int i = 0; i < 2; i++)
        TRY(start_rules(reader, &rules[i], PLI_TASK_EMBED,
                        given[i] ? given[i] : prompt_named(&model->sentence, names[i])));
    TRY(dataset_read_matches(reader->set, reader->data, &rules[0], &rules[1]));
    if (options->held_out)
        TRY(dataset_read_matches(reader->held_out, options->held_out, &rules[0], &rules[1]));
    TRY(check_negatives(options, reader->set));
    if (adapter_is_present(model)) TRY(new_task_keep_trunk(model));
    pli_encoder_info usual = {.size = sizeof usual};
    TRY(pli_model_get_encoder_info(model, PLI_TASK_EMBED, NULL, &usual));
    return new_task_become_embedder(model, (int)usual.max_length);
}

pli_status train_task_read_texts(pli_train_options *options, pli_model *model, pli_data *data,
                                 dataset *set, dataset *held_out) {
    task_reader reader = {options, model, data, set, .held_out = held_out};
    pli_status status = options->task == PLI_TRAIN_CLASSIFIER ? read_for_classifier(&reader)
                                                              : read_for_embedder(&reader);
    for (int i = 0; i < COUNT_OF(reader.rules); i++) input_rules_free(&reader.rules[i]);
    label_scheme_free(&reader.scheme);
    return status;
}
