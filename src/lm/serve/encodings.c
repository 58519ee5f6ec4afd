/* /v1/embeddings as OpenAI has it, and /v1/rerank as Cohere and Jina have it. */
#include "lm/common/json_text.h"
#include "lm/serve/api_call.h"
#include "lm/text/template/template.h"

#include <inttypes.h>
#include <math.h>
#include <nettle/base64.h>

enum {
    MOST_INPUTS = 2048,
    /* The query is tokenized in each turn of the engine, and a long one has a turn for each
     * document. */
    MOST_QUERY_BYTES_IN_ALL = 64 << 20,
};

typedef struct {
    bool in_base64, returns_documents;
    size_t most_results;
} encoding_reply;

static encoding_reply *begin(api_call *call, const held_error *unable) {
    api_check(call, "model", held_error_raise(unable));
    if (call->model->adapter) api_refuse(call, "model", "a named adapter only generates");
    call->job.encoding = (pli_encode_options){.size = sizeof(pli_encode_options),
                                              .truncate = call->service->truncates};
    return call->state = api_allocate(call, 1, sizeof(encoding_reply));
}

/* The library numbers a record within one turn's share of the inputs, which are in `key`. */
static bool check_results(api_call *call, const char *key) {
    const engine_job *job = &call->job;
    const char *cause = job->failure.message;
    if (span_starts_with(span_of(cause), span_of("record ")) && strstr(cause, ": "))
        cause = strstr(cause, ": ") + 2;
    if (job->failure.status != PLI_OK)
        return api_check(call, key,
                         FAIL(job->failure.status, "at index %zu: %s", job->encoded, cause));
    for (size_t i = 0; i < job->input_count * job->width; i++)
        if (!isfinite(job->values[i]))
            api_error_set(&call->error, 500, NULL, NULL,
                          "the model's result at index %zu is not finite", i / job->width);
    return !api_call_failed(call);
}

static void write_end(const api_call *call, text_buffer *out) {
    text_add(out, "],");
    api_write_model(call, out);
    text_printf(out, ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"total_tokens\":%" PRId64 "}}",
                call->job.tokens, call->job.tokens);
}

/* ---- Embeddings ---- */

static void read_embeddings(api_call *call) {
    encoding_reply *reply = begin(call, &call->service->cannot_embed);
    if (!reply) return;
    call->job.task = JOB_EMBEDS;
    pli_optional_int kept = api_read_int(call, "dimensions", 1, call->service->embedding_width);
    call->job.encoding.dimensions = (int)kept.value;
    call->job.encoding.normalize = kept.set && call->service->normalizes;
    const json_t *format = api_read(call, "encoding_format", JSON_STRING);
    reply->in_base64 = format && span_is(span_of_json(format), "base64");
    if (format && !reply->in_base64 && !span_is(span_of_json(format), "float"))
        api_refuse(call, "encoding_format", "it must be float or base64, not %s",
                   json_text_describe(format).text);
    api_read_inputs(call, "input", MOST_INPUTS);
}

static void write_base64(const float *values, size_t count, text_buffer *out) {
    size_t length = BASE64_ENCODE_RAW_LENGTH(count * sizeof *values);
    char *digits = mem_alloc(length);
    out->failed |= !digits;
    if (!digits) return;
    base64_encode_raw(digits, count * sizeof *values, (const uint8_t *)values);
    text_printf(out, "\"%.*s\"", (int)length, digits);
    mem_free(digits);
}

static void write_floats(const float *values, size_t count, text_buffer *out) {
    for (size_t i = 0; i < count; i++) text_printf(out, "%s%.9g", i ? "," : "[", (double)values[i]);
    text_add(out, "]");
}

static void write_embeddings(api_call *call, bool is_done, text_buffer *out) {
    (void)is_done;
    const encoding_reply *reply = call->state;
    const engine_job *job = &call->job;
    if (!check_results(call, "input")) return;
    text_add(out, "{\"object\":\"list\",\"data\":[");
    for (size_t i = 0; i < job->input_count; i++) {
        text_printf(out, "%s{\"object\":\"embedding\",\"index\":%zu,\"embedding\":", i ? "," : "",
                    i);
        (reply->in_base64 ? write_base64 : write_floats)(job->values + i * job->width, job->width,
                                                         out);
        text_add(out, "}");
    }
    write_end(call, out);
}

const api_endpoint embeddings_endpoint = {"embeddings", read_embeddings, write_embeddings, NULL};

/* ---- Reranking ---- */

static void read_documents(api_call *call) {
    const json_t *documents = api_read(call, "documents", JSON_ARRAY);
    size_t count = json_array_size(documents);
    if (count < 1 || count > MOST_INPUTS)
        api_refuse(call, "documents", "give 1 to %d, not %zu", MOST_INPUTS, count);
    engine_job *job = &call->job;
    job->inputs = api_allocate(call, count, sizeof *job->inputs);
    for (size_t i = 0; job->inputs && i < count; i++) {
        const json_t *text = json_array_get(documents, i);
        if (json_is_object(text) && !json_object_get(text, "image"))
            text = json_object_get(text, "text");
        if (!json_is_string(text))
            api_refuse(call, "documents", "the one at index %zu must be a text, or {\"text\": ...}",
                       i);
        job->inputs[job->input_count++].text = span_of_json(text);
    }
}

static void read_rerank(api_call *call) {
    encoding_reply *reply = begin(call, &call->service->cannot_rerank);
    if (!reply) return;
    call->job.task = JOB_RERANKS;
    call->job.query = span_of_json(api_read(call, "query", JSON_STRING));
    if (!call->job.query.bytes) api_refuse(call, "query", "it is missing");
    call->job.encoding.truncate = api_read_flag(call, "truncation", call->service->truncates);
    reply->returns_documents = api_read_flag(call, "return_documents", false);
    pli_optional_int most = api_read_int(call, "top_n", 1, INT64_MAX);
    reply->most_results = most.set ? (size_t)most.value : SIZE_MAX;
    read_documents(call);
    if (call->job.query.length * call->job.input_count > MOST_QUERY_BYTES_IN_ALL)
        api_refuse(call, "query",
                   "%zu bytes for each of %zu documents are more than the limit of %d",
                   call->job.query.length, call->job.input_count, MOST_QUERY_BYTES_IN_ALL);
}

/* The best comes first, and of equals the earlier. */
static int compare_scores(const void *left, const void *right) {
    const float *a = *(const float *const *)left, *b = *(const float *const *)right;
    return *a != *b ? (*a < *b) - (*a > *b) : (a > b) - (a < b);
}

static void write_rerank(api_call *call, bool is_done, text_buffer *out) {
    (void)is_done;
    const encoding_reply *reply = call->state;
    const engine_job *job = &call->job;
    check_results(call, "documents");
    const float **ranked = api_allocate(call, job->input_count, sizeof *ranked);
    if (!ranked) return;
    for (size_t i = 0; i < job->input_count; i++) ranked[i] = &job->values[i];
    qsort(ranked, job->input_count, sizeof *ranked, compare_scores);
    text_printf(out, "{\"id\":\"rerank-%s\",\"object\":\"list\",\"results\":[", call->id);
    for (size_t i = 0; i < job->input_count && i < reply->most_results; i++) {
        size_t index = (size_t)(ranked[i] - job->values);
        text_printf(out, "%s{\"index\":%zu,\"relevance_score\":%.9g", i ? "," : "", index,
                    (double)*ranked[i]);
        if (reply->returns_documents) {
            text_add(out, ",\"document\":{\"text\":");
            json_text_quote(out, job->inputs[index].text.bytes, job->inputs[index].text.length);
            text_add(out, "}");
        }
        text_add(out, "}");
    }
    write_end(call, out);
}

const api_endpoint rerank_endpoint = {"rerank", read_rerank, write_rerank, NULL};
