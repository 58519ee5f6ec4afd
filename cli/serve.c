/* pliant serve: answers OpenAI's API over HTTP, until a signal asks it to stop. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "interrupts.h"
#include "speculation.h"
#include "summary.h"

#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/resource.h>

enum { CHECK_MILLISECONDS = 50 };

/* Splits NAME=DIR. The folder is not looked for yet. */
static pli_status name_adapter(const char *word, pli_served_adapter *adapter) {
    const char *sign = strchr(word, '=');
    if (!sign) return pli_fail(PLI_ERROR_ARGUMENT, "--lora needs NAME=DIR, not \"%s\"", word);
    adapter->name = strndup(word, (size_t)(sign - word));
    return adapter->name ? PLI_OK : pli_fail(PLI_ERROR_MEMORY, "out of memory");
}

static pli_status find_adapter(const char *word, pli_served_adapter *adapter) {
    pli_hub_options options = {.size = sizeof options, .progress = console_progress};
    adapter->folder = pli_hub_resolve(strchr(word, '=') + 1, &options);
    return adapter->folder ? PLI_OK : pli_fail(pli_last_status(), "--lora: %s", pli_last_error());
}

static pli_status announce(const arguments *given, const pli_server_info *info) {
    console_say("listening at %s", info->url);
    if (given->json) printf("{\"url\":\"%s\"}\n", info->url);
    return console_flush();
}

static pli_status serve(const arguments *given, pli_model *model,
                        const pli_server_options *options) {
    pli_server *server = pli_server_start(model, options);
    if (!server) return pli_last_status();
    interrupts_catch();
    pli_server_info info = {.size = sizeof info};
    pli_status status = pli_server_get_info(server, &info);
    if (status == PLI_OK) status = announce(given, &info);
    while (status == PLI_OK && !interrupts_have_come()) poll(NULL, 0, CHECK_MILLISECONDS);
    if (!pli_server_drain(server, 0))
        console_say("finishing the open requests; another signal ends them");
    pli_server_drain(server, INFINITY);
    if (status == PLI_OK) status = pli_server_get_info(server, &info);
    pli_server_free(server);
    pli_throughput work = {.records = info.finished_requests,
                           .prefill_tokens = info.prefill_tokens,
                           .decode_tokens = info.decode_tokens,
                           .prefill_seconds = info.prefill_seconds,
                           .decode_seconds = info.decode_seconds,
                           .draft_tokens = info.draft_tokens,
                           .accepted_tokens = info.accepted_tokens};
    if (status != PLI_OK) return status;
    return summary_print_generation(model, &work, &(generation_output){.given = given});
}

/* The options are checked before any model is fetched. */
static pli_status load_and_serve(const arguments *given, pli_served_adapter *adapters) {
    const char *key = getenv("PLIANT_API_KEY");
    pli_generator_options generator = {.size = sizeof generator,
                                       .batch_size = (int)given->batch_size.value,
                                       .chunk = (int)given->chunk.value,
                                       .context = given->context.value,
                                       .cache_bytes = given->kv_memory.value};
    pli_server_options options = {.size = sizeof options,
                                  .host = given->host,
                                  .port = given->port,
                                  .api_key = given->api_key ? given->api_key : key,
                                  .name = given->name ? given->name : given->model,
                                  .allowed_hosts = given->allowed_hosts.items,
                                  .allowed_host_count = given->allowed_hosts.count,
                                  .adapters = adapters,
                                  .adapter_count = given->named_adapters.count,
                                  .generator = &generator,
                                  .truncate = given->truncate,
                                  .max_requests = (int)given->max_requests.value,
                                  .idle_seconds = (int)given->idle_seconds.value,
                                  .max_body_bytes = given->max_body.value};
    pli_status status = pli_server_check(&options);
    for (int i = 0; i < options.adapter_count && status == PLI_OK; i++)
        status = find_adapter(given->named_adapters.items[i], &adapters[i]);
    if (status == PLI_OK) status = speculation_read(given, &generator);
    pli_model *model = status == PLI_OK ? inputs_load_model(given) : NULL;
    status = model ? serve(given, model, &options) : pli_last_status();
    pli_model_free(model);
    pli_model_free(generator.draft_model);
    return status;
}

/* The usual limit of 1024 is for programs that use select(), which the server does not. */
static void allow_more_files(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
}

pli_status command_serve(const arguments *given) {
    allow_more_files();
    int count = given->named_adapters.count;
    pli_served_adapter *adapters = calloc((size_t)count + 1, sizeof *adapters);
    if (!adapters) return pli_fail(PLI_ERROR_MEMORY, "out of memory");
    pli_status status = PLI_OK;
    for (int i = 0; i < count && status == PLI_OK; i++)
        status = name_adapter(given->named_adapters.items[i], &adapters[i]);
    if (status == PLI_OK) status = load_and_serve(given, adapters);
    for (int i = 0; i < count; i++) {
        free((char *)adapters[i].name);
        pli_text_free((char *)adapters[i].folder);
    }
    free(adapters);
    return status;
}
