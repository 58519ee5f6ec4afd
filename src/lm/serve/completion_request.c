/* Reading what /v1/chat/completions and /v1/completions are asked to generate. */
#include "lm/common/json_text.h"
#include "lm/common/settings.h"
#include "lm/serve/completion.h"
#include "lm/text/template/template.h"

#include <inttypes.h>
#include <math.h>
#include <time.h>

enum {
    MOST_SAMPLES = 128,
    MOST_CHOICES = 256,
    MOST_TOP_LOGPROBS = 20,
    MOST_STOPS = 32,
    LONGEST_STOP = 256,
    MOST_BIASES = 4096,
    GREATEST_BIAS = 100,
    LONGEST_IDENTIFIER = 1024,
    PLAIN_MAX_TOKENS = 16, /* the default of /v1/completions */
};

static void read_stops(api_call *call, pli_request_options *request) {
    const json_t *given = settings_value(call->body, "stop");
    if (!given) return;
    size_t count = json_is_array(given) ? json_array_size(given) : 1;
    if (count > MOST_STOPS)
        api_refuse(call, "stop", "it has %zu strings, but the limit is %d", count, MOST_STOPS);
    const char **stops = api_allocate(call, count, sizeof *stops);
    for (size_t i = 0; stops && i < count; i++) {
        const json_t *stop = json_is_array(given) ? json_array_get(given, i) : given;
        size_t length = json_string_length(stop);
        stops[i] = json_string_value(stop);
        if (!length || length > LONGEST_STOP || strlen(stops[i]) < length)
            api_refuse(call, "stop", "each must be a string of 1 to %d bytes, with no NUL",
                       LONGEST_STOP);
    }
    request->stops = stops;
    request->stop_count = (int)count;
}

static void read_logit_bias(api_call *call, pli_request_options *request) {
    json_t *given = api_read(call, "logit_bias", JSON_OBJECT), *value;
    if (json_object_size(given) > MOST_BIASES)
        api_refuse(call, "logit_bias", "it has %zu tokens, but the limit is %d",
                   json_object_size(given), MOST_BIASES);
    pli_logit_bias *biases = api_allocate(call, json_object_size(given), sizeof *biases);
    if (!biases) return;
    const char *key;
    json_object_foreach(given, key, value) {
        bool is_number = *key && !key[strspn(key, "0123456789")] && (*key != '0' || !key[1]);
        long long id = is_number ? strtoll(key, NULL, 10) : -1;
        if (id < 0 || id >= call->service->vocabulary)
            api_refuse(call, "logit_bias", "it has \"%.40s\", but token ids are from 0 to %" PRId64,
                       key, call->service->vocabulary - 1);
        else if (!json_is_number(value) || fabs(json_number_value(value)) > GREATEST_BIAS)
            api_refuse(call, "logit_bias", "a bias must be from -100 to 100, not %s",
                       json_text_describe(value).text);
        else
            biases[request->logit_bias_count++] =
                (pli_logit_bias){(int32_t)id, (float)json_number_value(value)};
    }
    request->logit_bias = biases;
}

/* With top_k always set, the model samples at its own temperature, or else at OpenAI's 1. */
static void read_sampling(api_call *call, pli_request_options *request) {
    request->temperature = api_read_real(call, "temperature", 0, 2);
    request->top_p = api_read_real(call, "top_p", 0, 1);
    request->min_p = api_read_real(call, "min_p", 0, 1);
    pli_optional_int top_k = api_read_int(call, "top_k", -1, INT32_MAX);
    int64_t kept = top_k.set ? top_k.value : call->service->default_top_k;
    request->top_k = (pli_optional_int)PLI_SET(kept < 0 ? 0 : kept);
    request->presence_penalty = api_read_real(call, "presence_penalty", -2, 2).value;
    request->frequency_penalty = api_read_real(call, "frequency_penalty", -2, 2).value;
    request->repetition_penalty = api_read_real(call, "repetition_penalty", 0.01, 100);
    pli_optional_int seed = api_read_int(call, "seed", INT64_MIN, INT64_MAX);
    request->seed = (uint64_t)seed.value;
    request->has_seed = seed.set;
    read_logit_bias(call, request);
}

static void read_streaming(api_call *call, completion *self) {
    call->job.streams = api_read_flag(call, "stream", false);
    const json_t *options = api_read(call, "stream_options", JSON_OBJECT);
    const json_t *usage = settings_value(options, "include_usage");
    api_check_fields(call, options, "stream_options", "stream_options");
    if (usage && !json_is_boolean(usage))
        api_refuse(call, "stream_options", "include_usage must be true or false");
    self->includes_usage = json_is_true(usage);
}

/* Appends a field's name and value, if the body has it. Returns the value. */
static span add_identifier(api_call *call, const char *key, text_buffer *salt) {
    span value = span_of_json(api_read(call, key, JSON_STRING));
    if (value.length > LONGEST_IDENTIFIER)
        api_refuse(call, key, "it has %zu bytes, but the limit is %d", value.length,
                   LONGEST_IDENTIFIER);
    if (!value.bytes || api_call_failed(call)) return value;
    text_add(salt, key);
    json_text_quote(salt, value.bytes, value.length);
    return value;
}

/* A hit in the prefix cache confirms a guess of another's prompt, so requests share prefixes only
 * if nothing says that their clients differ. A cache_salt is a secret that stands for all that. */
static const char *read_cache_salt(api_call *call) {
    static const char *const identifiers[] = {"user", "safety_identifier", "prompt_cache_key"};
    text_buffer given = {0}, implied = {0};
    span_append(&implied, buffer_span(&call->client));
    for (int i = 0; i < COUNT_OF(identifiers); i++) add_identifier(call, identifiers[i], &implied);
    span secret = add_identifier(call, "cache_salt", &given);
    if (secret.bytes && !secret.length) api_refuse(call, "cache_salt", "it is empty");
    const text_buffer *chosen = secret.bytes ? &given : &implied;
    api_check(call, NULL, buffer_status(chosen));
    char *salt = api_allocate(call, chosen->length + 1, 1);
    if (salt) memcpy(salt, text_string(chosen), chosen->length);
    text_free(&given);
    text_free(&implied);
    return salt;
}

/* Reads all that the two endpoints share. NULL if the call has failed. */
static completion *begin(api_call *call) {
    api_check(call, "model", held_error_raise(&call->service->cannot_generate));
    completion *self = call->state = api_allocate(call, 1, sizeof *self);
    if (!self) return NULL;
    self->created = time(NULL);
    self->gives_ids = api_read_flag(call, "return_token_ids", !call->model->tokenizer);
    read_streaming(call, self);
    api_check_fields(call, api_read(call, "response_format", JSON_OBJECT), "response_format",
                     "response_format");
    pli_optional_int samples = api_read_int(call, "n", 1, MOST_SAMPLES);
    call->job.samples = samples.set ? (size_t)samples.value : 1;
    pli_request_options *request = &call->job.request;
    *request = (pli_request_options){.size = sizeof *request,
                                     .beams = 1,
                                     .num_return_sequences = 1,
                                     .adapter = call->model->adapter};
    request->max_tokens = api_read_int(call, "max_tokens", 0, INT64_MAX);
    request->min_tokens = api_read_int(call, "min_tokens", 0, INT32_MAX);
    request->ignore_eos = api_read_flag(call, "ignore_eos", false);
    request->cache_salt = read_cache_salt(call);
    read_stops(call, request);
    read_sampling(call, request);
    return api_call_failed(call) ? NULL : self;
}

/* Checks the prompts, which came from the field `key`. */
static void end(api_call *call, completion *self, const char *key, int64_t usual_max_tokens) {
    engine_job *job = &call->job;
    int64_t context = call->service->context;
    int64_t most = job->request.max_tokens.set ? job->request.max_tokens.value : usual_max_tokens;
    job->request.max_tokens = (pli_optional_int)PLI_SET(most < context ? most : context);
    /* The reply's writer must know how many alternatives the generator really gives. */
    if (job->request.top_logprobs > call->service->vocabulary)
        job->request.top_logprobs = (int)call->service->vocabulary;
    for (size_t i = 0; i < job->input_count; i++) {
        size_t count = job->inputs[i].ids.count;
        if (count == 0) api_refuse(call, key, "the prompt has no tokens");
        if ((int64_t)count + (most > 0) > context)
            api_error_set(
                &call->error, 400, "context_length_exceeded", key,
                "%s: the prompt has %zu tokens, but the maximum context length is %" PRId64
                ", new tokens included",
                key, count, context);
    }
    self->choices = api_allocate(call, job_choice_count(job), sizeof *self->choices);
}

static void read_chat(api_call *call) {
    completion *self = begin(call);
    if (!self) return;
    self->is_chat = true;
    pli_request_options *request = &call->job.request;
    pli_optional_int most = api_read_int(call, "max_completion_tokens", 0, INT64_MAX);
    if (most.set) request->max_tokens = most;
    request->logprobs = api_read_flag(call, "logprobs", false);
    request->top_logprobs = (int)api_read_int(call, "top_logprobs", 0, MOST_TOP_LOGPROBS).value;
    if (request->top_logprobs && !request->logprobs)
        api_refuse(call, "top_logprobs", "it needs logprobs to be true");
    request->shown_tokens = &call->model->tags;
    chat_request_read(call, &self->format);
    end(call, self, "messages", INT64_MAX);
}

static void read_prompts(api_call *call) {
    engine_job *job = &call->job;
    api_read_inputs(call, "prompt", MOST_CHOICES);
    if (job_choice_count(job) > MOST_CHOICES)
        api_refuse(call, "n", "%zu choices for each of %zu prompts are more than the limit of %d",
                   job->samples, job->input_count, MOST_CHOICES);
    for (size_t i = 0; i < job->input_count && !api_call_failed(call); i++) {
        job_input *input = &job->inputs[i];
        if (input->text.bytes && !call->model->tokenizer)
            api_refuse(call, "prompt", "the model has no tokenizer, so give token ids");
        else if (input->text.bytes)
            api_check(call, "prompt",
                      pli_tokenizer_encode(call->model->tokenizer, input->text.bytes,
                                           input->text.length, true, &input->ids));
    }
}

static void read_plain(api_call *call) {
    completion *self = begin(call);
    if (!self) return;
    pli_request_options *request = &call->job.request;
    pli_optional_int top = api_read_int(call, "logprobs", 0, MOST_TOP_LOGPROBS);
    self->echoes = api_read_flag(call, "echo", false);
    request->logprobs = top.set;
    request->prompt_logprobs = top.set && self->echoes;
    request->top_logprobs = (int)top.value;
    pli_optional_int best_of = api_read_int(call, "best_of", 1, MOST_SAMPLES);
    if ((size_t)best_of.value > call->job.samples)
        api_refuse(call, "best_of", "more than n is not implemented");
    if (json_string_length(api_read(call, "suffix", JSON_STRING)))
        api_refuse(call, "suffix", "infilling is not implemented");
    read_prompts(call);
    end(call, self, "prompt", PLAIN_MAX_TOKENS);
}

const api_endpoint chat_endpoint = {"chat", read_chat, completion_write, completion_release};
const api_endpoint completions_endpoint = {"completions", read_plain, completion_write,
                                           completion_release};
