/* One request to the model and its reply, apart from HTTP. */
#ifndef PLIANT_LM_SERVE_API_CALL_H
#define PLIANT_LM_SERVE_API_CALL_H

#include "lm/fields/fields.h"
#include "lm/serve/engine.h"
#include "lm/serve/service.h"

extern const field_table request_fields;

/* OpenAI's error object. Starts as {0}, which is no error. */
typedef struct {
    int http_status;
    const char *code; /* may be NULL */
    char param[64];   /* the field at fault, if there is one */
    char message[ERROR_MESSAGE_BYTES];
} api_error;

/* Does nothing if there is an error already. */
void api_error_set(api_error *error, int http_status, const char *code, const char *param,
                   const char *format, ...) PLI_PRINTF(5, 6);
void api_error_write(const api_error *error, text_buffer *out);

typedef struct api_call api_call;

typedef struct {
    const char *scope; /* in request_fields */

    /* Fills in the job from the body, or sets the error. */
    void (*read)(api_call *call);

    /* Appends the reply, or the events that are new if the job streams. */
    void (*write)(api_call *call, bool is_done, text_buffer *out);

    void (*release)(api_call *call); /* may be NULL */
} api_endpoint;

extern const api_endpoint chat_endpoint, completions_endpoint, embeddings_endpoint, rerank_endpoint;

/* The caller sets the first three fields, and the others start as {0}. */
struct api_call {
    const service *service;
    const api_endpoint *endpoint;
    text_buffer client; /* where the request came from, as JSON strings */
    json_t *body;
    const served_model *model;
    char id[33]; /* random, in hexadecimal */
    arena memory;
    void *state; /* the endpoint's, in `memory` */
    engine_job job;
    api_error error;
};

/* Only the first mistake is reported, and reads after it give harmless values. */
static inline bool api_call_failed(const api_call *call) { return call->error.http_status != 0; }

void api_call_read(api_call *call, span body);

/* Closes the job too. It may be called again. */
void api_call_free(api_call *call);

/* ---- For the endpoints ---- */

/* Each sets the error, and names the field `param` in it. The second takes the thread's message,
 * and returns whether the status was PLI_OK. */
void api_refuse(api_call *call, const char *param, const char *format, ...) PLI_PRINTF(3, 4);
bool api_check(api_call *call, const char *param, pli_status status);

/* Zeroed memory that lasts as long as the call. NULL if the call has failed. */
void *api_allocate(api_call *call, size_t count, size_t item_bytes);

/* Refuses the keys of an object that request_fields does not allow in this scope. `parent` is the
 * body's field that holds the object, or NULL for the body. */
void api_check_fields(api_call *call, const json_t *object, const char *scope, const char *parent);

/* These read a field of the body, where null counts as absent. The first gives NULL for that. */
json_t *api_read(api_call *call, const char *key, json_type type);
bool api_read_flag(api_call *call, const char *key, bool absent);
pli_optional_int api_read_int(api_call *call, const char *key, int64_t min, int64_t max);
pli_optional_real api_read_real(api_call *call, const char *key, double min, double max);

/* Reads a text, a list of ids, or a list of up to `most` of either, as the job's inputs. */
void api_read_inputs(api_call *call, const char *key, size_t most);

/* Appends `"model":NAME`. */
void api_write_model(const api_call *call, text_buffer *out);

#endif
