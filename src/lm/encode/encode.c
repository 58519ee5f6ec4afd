/* The three tasks: which head each runs, what it reads, and what it makes of a result. */
#include "base/options.h"
#include "lm/common/unicode.h"
#include "lm/encode/stream.h"
#include "lm/models/ownership.h"

#include <math.h>

/* Enough rows for each thread to use its share of a weight many times, and few enough for the
 * activations to stay in cache. */
enum { LEAST_BATCH_TOKENS = 1024, BATCH_TOKENS_PER_THREAD = 256 };

typedef struct {
    const pli_model *model;
    pli_encoder_task task;
    pli_encode_options options;
    encoder_head head;
    size_t count; /* of each result's values */
    input_rules rules;
} encoding_call;

const char *pli_model_label(const pli_model *model, int64_t index) {
    const sentence_config *sentence = model ? &model->sentence : NULL;
    return sentence && index >= 0 && index < sentence->labels.count ? sentence->labels.items[index]
                                                                    : NULL;
}

static pli_status choose_head(encoding_call *call) {
    const model_config *config = &call->model->config;
    const sentence_config *sentence = &call->model->sentence;
    TRY(held_error_raise(&sentence->unusable));
    bool by_modules = call->task == PLI_TASK_EMBED ||
                      (call->task == PLI_TASK_RERANK && sentence->kind == SAVED_AS_CROSS_ENCODER &&
                       sentence->width);
    call->head = by_modules && sentence->pooling.count ? HEAD_POOLING : HEAD_CLASSIFIER;
    call->count = (size_t)(by_modules ? sentence->width : config->labels);
    if (call->task == PLI_TASK_EMBED && sentence->kind == SAVED_AS_CROSS_ENCODER)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the model is a CrossEncoder, which reranks and does not embed");
    if (call->task == PLI_TASK_RERANK && sentence->kind == SAVED_AS_EMBEDDER)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the model is a SentenceTransformer, which embeds and does not rerank");
    if (by_modules || config->task == TASK_CLASSIFIER) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "the model has no head to %s with: none of config.json's "
                "architectures ends in ForSequenceClassification",
                call->task == PLI_TASK_RERANK ? "rerank" : "classify");
}

static pli_status choose_dimensions(encoding_call *call) {
    int given = call->options.dimensions, usual = call->model->sentence.truncate_dim;
    if (call->task != PLI_TASK_EMBED && (given || call->options.normalize))
        return FAIL(PLI_ERROR_ARGUMENT, "dimensions and normalize are only for embeddings");
    if (given < 0 || (size_t)given > call->count)
        return FAIL(PLI_ERROR_ARGUMENT, "dimensions is %d, but the embedding has %zu", given,
                    call->count);
    size_t kept = (size_t)(given ? given : usual);
    if (call->task == PLI_TASK_EMBED && kept && kept < call->count) call->count = kept;
    return PLI_OK;
}

/* Free the call's rules even after a failure. */
static pli_status start(encoding_call *call, const pli_encode_options *options) {
    TRY(options_read(&call->options, sizeof call->options, options, "pli_encode_options"));
    if (call->options.batch_size < 0 || call->options.batch_tokens < 0)
        return FAIL(PLI_ERROR_ARGUMENT, "batch_size (%d) and batch_tokens (%d) cannot be negative",
                    call->options.batch_size, call->options.batch_tokens);
    TRY(choose_head(call));
    TRY(choose_dimensions(call));
    return input_rules_start(&call->rules, call->model, call->task, &call->options);
}

pli_status pli_model_get_encoder_info(const pli_model *model, pli_encoder_task task,
                                      const pli_encode_options *options, pli_encoder_info *info) {
    if (!model || (unsigned)task > PLI_TASK_CLASSIFY)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_model_get_encoder_info: no model, or an unknown task");
    encoding_call call = {.model = model, .task = task};
    pli_status status = start(&call, options);
    pli_encoder_info ours = {.count = (int64_t)call.count,
                             .max_length = (int64_t)call.rules.max_length};
    input_rules_free(&call.rules);
    return status == PLI_OK ? options_write(info, &ours, sizeof ours, "pli_encoder_info") : status;
}

/* ---- Results ---- */

static void normalize(float *values, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++) squares += (double)values[i] * values[i];
    double length = fmax(sqrt(squares), 1e-12);
    for (size_t i = 0; i < count; i++) values[i] = (float)(values[i] / length);
}

static int64_t first_greatest(const float *values, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        if (values[i] > values[best]) best = i;
    return (int64_t)best;
}

static pli_status deliver(void *context, pli_encoding *result, float *values) {
    const encoding_call *call = context;
    result->count = call->count;
    if (call->options.normalize) normalize(values, call->count);
    if (call->task == PLI_TASK_CLASSIFY)
        result->label = pli_model_label(call->model, first_greatest(values, call->count));
    if (!call->options.on_result) return PLI_OK;
    return call->options.on_result(call->options.callback_context, result);
}

static pli_status run(encoding_call *call, pli_model *model, const span *query, pli_data *data,
                      pli_throughput *work) {
    if (query) TRY(input_rules_set_query(&call->rules, query));
    const pli_encode_options *options = &call->options;
    int threads = pli_runner_threads(model->runner);
    int usual_tokens = BATCH_TOKENS_PER_THREAD * threads;
    if (usual_tokens < LEAST_BATCH_TOKENS) usual_tokens = LEAST_BATCH_TOKENS;
    stream_plan plan = {
        .rules = &call->rules,
        .shape = call->task == PLI_TASK_CLASSIFY         ? TEXTS_ONE_OR_PAIR
                 : call->task == PLI_TASK_EMBED || query ? TEXTS_ONE
                                                         : TEXTS_PAIR,
        .head = call->head,
        .wants_scores = call->task == PLI_TASK_RERANK,
        .batch_size = options->batch_size ? (size_t)options->batch_size : SIZE_MAX,
        .batch_tokens = (size_t)(options->batch_tokens ? options->batch_tokens : usual_tokens),
        .thread_tokens = (size_t)(options->batch_tokens ? options->batch_tokens / threads
                                                        : BATCH_TOKENS_PER_THREAD),
        .deliver = deliver,
        .context = call};
    return stream_run(model, data, &plan, work);
}

static pli_status report(const pli_throughput *work, pli_throughput *throughput) {
    return throughput ? options_write(throughput, work, sizeof *work, "pli_throughput") : PLI_OK;
}

static pli_status encode(pli_model *model, pli_encoder_task task, const span *query, pli_data *data,
                         const pli_encode_options *options, pli_throughput *throughput) {
    static const char *const names[] = {"pli_embed", "pli_rerank", "pli_classify"};
    if (!model || !data)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: the model or data is NULL", names[task]);
    TRY(model_check_owner(model, names[task]));
    if (model->busy)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: the model is in the middle of another call",
                    names[task]);
    pli_throughput work = {0};
    TRY(report(&work, throughput));
    encoding_call call = {.model = model, .task = task};
    pli_status status = start(&call, options);
    if (status == PLI_OK) status = run(&call, model, query, data, &work);
    input_rules_free(&call.rules);
    TRY(report(&work, throughput));
    return status;
}

pli_status pli_embed(pli_model *model, pli_data *data, const pli_encode_options *options,
                     pli_throughput *throughput) {
    return encode(model, PLI_TASK_EMBED, NULL, data, options, throughput);
}

pli_status pli_rerank(pli_model *model, const char *query, size_t query_length, pli_data *data,
                      const pli_encode_options *options, pli_throughput *throughput) {
    span text = {query, query_length};
    if (query && utf8_valid_length(text) < query_length)
        return FAIL(PLI_ERROR_FORMAT, "the query is not valid UTF-8");
    return encode(model, PLI_TASK_RERANK, query ? &text : NULL, data, options, throughput);
}

pli_status pli_classify(pli_model *model, pli_data *data, const pli_encode_options *options,
                        pli_throughput *throughput) {
    return encode(model, PLI_TASK_CLASSIFY, NULL, data, options, throughput);
}
