/* pliant generate --chat with no prompt: each line of standard input is a turn. The generator keeps
 * what its last request ran, so a turn computes only what is new. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "speculation.h"
#include "summary.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    const arguments *given;
    const pli_generate_options *options;
    const pli_tokenizer *tokenizer;
    pli_generator *generator;
    json_t *chat; /* the template's variables */
    int64_t turns;
    pli_request_options request; /* of the next turn */
} conversation;

static pli_status add_message(conversation *talk, const char *role, const char *text,
                              size_t length) {
    json_t *message = json_pack("{ss ss%}", "role", role, "content", text, length);
    if (json_array_append_new(json_object_get(talk->chat, "messages"), message) == 0) return PLI_OK;
    return pli_fail(PLI_ERROR_FORMAT, "the %s's text is not valid UTF-8", role);
}

static pli_status render(conversation *talk, pli_tokens *tokens) {
    size_t length;
    char *json = json_dumps(talk->chat, 0);
    if (!json) return pli_fail(PLI_ERROR_MEMORY, "out of memory");
    char *text = pli_tokenizer_render_chat(talk->tokenizer, json, true, &length);
    pli_status status = text ? pli_tokenizer_encode(talk->tokenizer, text, length, false, tokens)
                             : pli_last_status();
    pli_text_free(text);
    free(json);
    return status;
}

static pli_status submit(conversation *talk) {
    pli_tokens tokens = {0};
    pli_status status = render(talk, &tokens);
    if (status == PLI_OK)
        status =
            pli_generator_submit(talk->generator, tokens.ids, tokens.count, &talk->request, NULL);
    pli_tokens_free(&tokens);
    return status;
}

static pli_status take_result(conversation *talk, const pli_generation *result) {
    pli_status status = talk->options->on_result(talk->options->callback_context, result);
    if (result->stop == PLI_STOP_LENGTH && !talk->given->json)
        console_say("the answer was cut short; --max-tokens allows more");
    if (talk->turns == 0 && result->sequence > 0 && result->sequence + 1 == result->sequences)
        console_say("the conversation goes on from the first of each %d answers",
                    result->sequences);
    /* The first answer's seed then repeats the whole conversation. */
    talk->request.seed = result->seed + 1;
    talk->request.has_seed = true;
    if (status != PLI_OK || result->sequence > 0) return status;
    return add_message(talk, "assistant", result->text, result->text_length);
}

static pli_status answer(conversation *talk) {
    const pli_generate_options *options = talk->options;
    pli_status status = submit(talk);
    while (status == PLI_OK) {
        const pli_request_update *update = pli_generator_next_update(talk->generator);
        if (!update) {
            status = pli_generator_step(talk->generator);
            continue;
        }
        if (update->error) return pli_fail(update->status, "%s", update->error);
        if (options->on_text) status = options->on_text(NULL, 0, update->text, update->text_length);
        if (status != PLI_OK || !update->result) continue;
        status = take_result(talk, update->result);
        if (update->sequence + 1 == update->result->sequences) break;
    }
    talk->turns++;
    return status;
}

static pli_status converse(conversation *talk) {
    bool terminal = isatty(STDIN_FILENO);
    if (terminal) console_say("type a message and press Enter; Ctrl-D ends the conversation");
    char *line = NULL;
    size_t room = 0;
    pli_status status = PLI_OK;
    while (status == PLI_OK) {
        if (terminal) fputs("> ", stderr);
        ssize_t length = getline(&line, &room, stdin);
        if (length < 0) break;
        while (length > 0 && strchr("\r\n", line[length - 1])) length--;
        if (strspn(line, " \t") >= (size_t)length) continue;
        status = add_message(talk, "user", line, (size_t)length);
        if (status == PLI_OK) status = answer(talk);
    }
    free(line);
    if (status == PLI_OK && terminal) fputc('\n', stderr);
    if (status != PLI_OK || !ferror(stdin)) return status;
    return pli_fail(PLI_ERROR_IO, "cannot read standard input: %s", strerror(errno));
}

/* Ends with a trial turn, so that a model with no template is refused before anyone types. */
static pli_status begin(conversation *talk) {
    const char *variables = talk->given->chat_variables, *system = talk->given->system;
    if (!talk->tokenizer)
        return pli_fail(PLI_ERROR_ARGUMENT, "a chat needs a model with a tokenizer");
    talk->chat = json_loads(variables ? variables : "{}", 0, NULL);
    if (json_object_set_new(talk->chat, "messages", json_array()) != 0)
        return pli_fail(PLI_ERROR_ARGUMENT, "the chat's variables must be a JSON object");
    pli_tokens tokens = {0};
    pli_status status = system ? add_message(talk, "system", system, strlen(system)) : PLI_OK;
    if (status == PLI_OK) status = add_message(talk, "user", "?", 1);
    if (status == PLI_OK) status = render(talk, &tokens);
    json_array_remove(json_object_get(talk->chat, "messages"), system != NULL);
    pli_tokens_free(&tokens);
    return status;
}

static pli_status summarize(const conversation *talk, const pli_model *model) {
    pli_generator_info info = {.size = sizeof info};
    pli_status status = pli_generator_get_info(talk->generator, &info);
    pli_throughput work = {sizeof work,        talk->turns,          info.prefill_tokens,
                           info.decode_tokens, info.prefill_seconds, info.decode_seconds,
                           info.draft_tokens,  info.accepted_tokens};
    if (status != PLI_OK) return status;
    return summary_print_generation(model, &work, talk->options->callback_context);
}

pli_status command_converse(const arguments *given, const pli_generate_options *options) {
    pli_model *model = inputs_load_model(given);
    if (!model) return pli_last_status();
    conversation talk = {.given = given,
                         .options = options,
                         .tokenizer = pli_model_tokenizer(model),
                         .request = *options->request};
    pli_generator_options limits = {.size = sizeof limits,
                                    .batch_size = options->batch_size,
                                    .chunk = options->chunk,
                                    .context = options->context,
                                    .prefix_cache_bytes = PLI_SET(0)};
    pli_status status = begin(&talk);
    if (status == PLI_OK) status = speculation_read(given, &limits);
    if (status == PLI_OK) talk.generator = pli_generator_new(model, &limits);
    if (status == PLI_OK) status = talk.generator ? converse(&talk) : pli_last_status();
    if (status == PLI_OK) status = summarize(&talk, model);
    pli_generator_free(talk.generator);
    pli_model_free(limits.draft_model);
    json_decref(talk.chat);
    pli_model_free(model);
    return status;
}
