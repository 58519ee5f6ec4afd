/* Reading the fields of a request, and saying which one is wrong. */
#include "lm/serve/api_call.h"

#include "lm/common/json_text.h"
#include "lm/common/settings.h"

#include <inttypes.h>
#include <math.h>
#include <sys/random.h>

/* ---- Errors ---- */

void api_error_set(api_error *error, int http_status, const char *code, const char *param,
                   const char *format, ...) {
    if (error->http_status) return;
    error->http_status = http_status;
    error->code = code;
    snprintf(error->param, sizeof error->param, "%s", param ? param : "");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
}

static void write_or_null(text_buffer *out, const char *key, const char *text) {
    text_printf(out, ",\"%s\":", key);
    if (text && *text)
        json_text_quote(out, text, strlen(text));
    else
        text_add(out, "null");
}

void api_error_write(const api_error *error, text_buffer *out) {
    text_printf(out, "{\"error\":{\"type\":\"%s\"",
                error->http_status >= 500   ? "server_error"
                : error->http_status == 429 ? "rate_limit_error"
                                            : "invalid_request_error");
    write_or_null(out, "message", error->message);
    write_or_null(out, "param", error->param);
    write_or_null(out, "code", error->code);
    text_add(out, "}}");
}

void api_refuse(api_call *call, const char *param, const char *format, ...) {
    char reason[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    api_error_set(&call->error, 400, NULL, param, "%s%s%s", param ? param : "", param ? ": " : "",
                  reason);
}

bool api_check(api_call *call, const char *param, pli_status status) {
    if (status == PLI_ERROR_ARGUMENT || status == PLI_ERROR_FORMAT ||
        status == PLI_ERROR_UNSUPPORTED)
        api_refuse(call, param, "%s", pli_last_error());
    else if (status != PLI_OK)
        api_error_set(&call->error, status == PLI_ERROR_MEMORY ? 503 : 500, NULL, NULL, "%s",
                      pli_last_error());
    return status == PLI_OK;
}

void *api_allocate(api_call *call, size_t count, size_t item_bytes) {
    if (api_call_failed(call)) return NULL;
    void *items = arena_alloc(&call->memory, count ? count : 1, item_bytes);
    api_check(call, NULL, items ? PLI_OK : PLI_ERROR_MEMORY);
    return items;
}

/* ---- Fields ---- */

/* Even an empty value of an unknown field may ask for something, as {} does in web_search_options.
 */
static pli_status check_field(const char *scope, const char *key, json_t *value) {
    const pli_file_field *row =
        json_is_null(value) ? NULL : fields_find(&request_fields, scope, key);
    if (!row && !json_is_null(value))
        return FAIL(PLI_ERROR_UNSUPPORTED, "the field \"%.100s\" is unknown, or not implemented",
                    key);
    if (!row || row->use != PLI_FIELD_REFUSED) return PLI_OK;
    json_t *alone = json_pack("{sO}", key, value);
    pli_status status = alone ? fields_check(&request_fields, scope, alone) : mem_fail(1);
    json_decref(alone);
    return status;
}

void api_check_fields(api_call *call, const json_t *object, const char *scope, const char *parent) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)object, key, value) {
        pli_status status = check_field(scope, key, value);
        if (status == PLI_ERROR_UNSUPPORTED && !parent)
            api_error_set(&call->error, 400, "unsupported_parameter", key, "%s", pli_last_error());
        if (!api_check(call, parent, status)) return;
    }
}

json_t *api_read(api_call *call, const char *key, json_type type) {
    json_t *value = settings_value(call->body, key);
    if (!value || (json_typeof(value) == type && !json_text_exact_number(value))) return value;
    api_refuse(call, key, "it must be %s, not %s",
               type == JSON_OBJECT  ? "an object"
               : type == JSON_ARRAY ? "a list"
                                    : "a string",
               json_text_describe(value).text);
    return NULL;
}

bool api_read_flag(api_call *call, const char *key, bool absent) {
    const json_t *value = settings_value(call->body, key);
    if (value && !json_is_boolean(value))
        api_refuse(call, key, "it must be true or false, not %s", json_text_describe(value).text);
    return value ? json_is_true(value) : absent;
}

pli_optional_int api_read_int(api_call *call, const char *key, int64_t min, int64_t max) {
    const json_t *value = settings_value(call->body, key);
    if (!value) return (pli_optional_int){0};
    int32_t whole = 0;
    bool is_whole = json_is_integer(value) || json_text_int32(value, &whole);
    int64_t number = json_is_integer(value) ? json_integer_value(value) : whole;
    if (is_whole && number >= min && number <= max) return (pli_optional_int)PLI_SET(number);
    api_refuse(call, key, "it must be a whole number from %" PRId64 " to %" PRId64 ", not %s", min,
               max, json_text_describe(value).text);
    return (pli_optional_int){0};
}

pli_optional_real api_read_real(api_call *call, const char *key, double min, double max) {
    const json_t *value = settings_value(call->body, key);
    double number = json_is_number(value) ? json_number_value(value) : NAN;
    if (number >= min && number <= max) return (pli_optional_real)PLI_SET(number);
    if (value)
        api_refuse(call, key, "it must be a number from %g to %g, not %s", min, max,
                   json_text_describe(value).text);
    return (pli_optional_real){0};
}

static void read_input(api_call *call, const char *key, const json_t *value, job_input *input) {
    if (json_is_string(value))
        input->text = (span){json_string_value(value), json_string_length(value)};
    else if (!json_array_size(value))
        api_refuse(call, key, "it must be a text or one or more token ids, or a list of those");
    int64_t vocabulary = call->service->vocabulary;
    for (size_t i = 0; i < json_array_size(value) && !api_call_failed(call); i++) {
        int32_t id;
        if (json_text_int32(json_array_get(value, i), &id) && id >= 0 && id < vocabulary)
            api_check(call, key, pli_tokens_append(&input->ids, &id, 1));
        else
            api_refuse(call, key, "it has %s, but token ids are from 0 to %" PRId64,
                       json_text_describe(json_array_get(value, i)).text, vocabulary - 1);
    }
}

void api_read_inputs(api_call *call, const char *key, size_t most) {
    const json_t *value = settings_value(call->body, key), *first = json_array_get(value, 0);
    bool is_batch = json_is_string(first) || json_is_array(first);
    size_t count = is_batch ? json_array_size(value) : 1;
    if (count > most) api_refuse(call, key, "it has %zu items, but the limit is %zu", count, most);
    engine_job *job = &call->job;
    job->inputs = api_allocate(call, count, sizeof *job->inputs);
    for (size_t i = 0; job->inputs && i < count; i++)
        read_input(call, key, is_batch ? json_array_get(value, i) : value,
                   &job->inputs[job->input_count++]);
}

void api_write_model(const api_call *call, text_buffer *out) {
    text_add(out, "\"model\":");
    json_text_quote(out, call->model->name, strlen(call->model->name));
}

/* ---- The call ---- */

/* A tool's schema may have a bound that needs more than 64 bits. */
static void parse_body(api_call *call, span text) {
    json_error_t error;
    call->body =
        json_parse(text.bytes, text.length, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &error);
    if (!call->body && json_error_code(&error) == json_error_numeric_overflow)
        call->body = json_text_parse_record(text.bytes, text.length, &error);
    if (!call->body && api_check(call, NULL, json_had_memory(&error)))
        api_refuse(call, NULL, "the body is not valid JSON: %s, at byte %d", error.text,
                   error.position);
    if (!json_is_object(call->body)) api_refuse(call, NULL, "the body must be a JSON object");
}

static void choose_model(api_call *call) {
    const json_t *name = api_read(call, "model", JSON_STRING);
    span wanted = {json_string_value(name), json_string_length(name)};
    call->model = name ? service_find(call->service, wanted) : call->service->models;
    if (name && !call->model)
        api_error_set(&call->error, 404, "model_not_found", "model",
                      "there is no model \"%.*s\"; this server has \"%s\"%s", SPAN_SHOWN(wanted),
                      call->service->models->name,
                      call->service->model_count > 1 ? ", and the adapters in /v1/models" : "");
}

void api_call_read(api_call *call, span body) {
    uint64_t bits[2] = {0};
    if (getentropy(bits, sizeof bits) != 0)
        api_check(call, NULL, FAIL(PLI_ERROR_IO, "the system gives no random bytes"));
    snprintf(call->id, sizeof call->id, "%016" PRIx64 "%016" PRIx64, bits[0], bits[1]);
    parse_body(call, body);
    api_check_fields(call, call->body, call->endpoint->scope, NULL);
    choose_model(call);
    if (!api_call_failed(call)) call->endpoint->read(call);
}

void api_call_free(api_call *call) {
    job_close(&call->job);
    if (call->state && call->endpoint->release) call->endpoint->release(call);
    for (size_t i = 0; i < call->job.input_count; i++) pli_tokens_free(&call->job.inputs[i].ids);
    text_free(&call->client);
    json_decref(call->body);
    arena_free(&call->memory);
    call->body = call->state = NULL;
    call->job.input_count = 0;
}
