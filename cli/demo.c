/* pliant demo: a small transformer learns the lines of some text files byte by byte, and writes a
 * few of its own. Token i is byte i, and a newline begins and ends every line. */
#include "commands.h"
#include "console.h"
#include "progress.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

enum { CONTEXT = 256, DEFAULT_STEPS = 800, SAMPLES = 6, SAMPLE_BYTES = 96 };

static const char config[] =
    "{\"model_type\": \"llama\", \"vocab_size\": 256, \"eos_token_id\": 10,"
    " \"hidden_size\": 96, \"intermediate_size\": 256, \"num_hidden_layers\": 2,"
    " \"num_attention_heads\": 3, \"tie_word_embeddings\": true, \"initializer_range\": 0.05}";

static pli_status fail_on(const char *verb, const char *path) {
    return pli_fail(PLI_ERROR_IO, "cannot %s %s: %s", verb, path, strerror(errno));
}

/* A line that is longer than the context becomes several. */
static pli_status add_lines(pli_data *data, const char *path) {
    FILE *stream = fopen(path, "rb");
    if (!stream) return fail_on("read", path);
    pli_status status = PLI_OK;
    int32_t line[CONTEXT] = {'\n'};
    size_t count = 1;
    for (int byte = 0; byte != EOF && status == PLI_OK;) {
        byte = getc(stream);
        bool ended = byte == EOF || byte == '\n' || byte == '\r';
        line[count++] = ended ? '\n' : byte;
        if (!ended && count < CONTEXT) continue;
        if (count > 2) status = pli_data_add_ids(data, line, count);
        count = 1;
    }
    if (status == PLI_OK && ferror(stream)) status = fail_on("read", path);
    fclose(stream);
    return status;
}

/* A model comes from a folder, which for one from scratch need only hold its configuration. */
static pli_model *new_model(const arguments *given) {
    const char *temporary = getenv("TMPDIR");
    char folder[PATH_MAX / 2], path[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/pliant-demo-XXXXXX",
             temporary && *temporary ? temporary : "/tmp");
    if (!mkdtemp(folder)) {
        fail_on("create", folder);
        return NULL;
    }
    snprintf(path, sizeof path, "%s/config.json", folder);
    FILE *stream = fopen(path, "w");
    if (stream) fputs(config, stream);
    pli_model_options options = {.size = sizeof options,
                                 .threads = (int)given->threads.value,
                                 .from_scratch = true,
                                 .seed = (uint64_t)given->seed.value};
    pli_model *model = NULL;
    if (stream && fclose(stream) == 0)
        model = pli_model_load(folder, &options);
    else
        fail_on("write", path);
    unlink(path);
    rmdir(folder);
    return model;
}

static pli_status show_step(void *meter, const pli_train_progress *step) {
    progress_meter_add(meter, step);
    return PLI_OK;
}

static pli_status print_sample(void *context, const pli_generation *sample) {
    (void)context;
    fputs("  > ", stdout);
    for (size_t i = 0; i < sample->count && sample->ids[i] != '\n'; i++)
        putchar(sample->ids[i] >= ' ' && sample->ids[i] <= '~' ? sample->ids[i] : '?');
    putchar('\n');
    return console_flush();
}

static pli_status write_samples(pli_model *model, uint64_t seed) {
    pli_data *prompts = pli_data_new();
    pli_status status = prompts ? PLI_OK : pli_last_status();
    for (int i = 0; i < SAMPLES && status == PLI_OK; i++)
        status = pli_data_add_ids(prompts, (int32_t[]){'\n'}, 1);
    pli_request_options request = {.size = sizeof request, .seed = seed, .has_seed = true};
    pli_generate_options options = {.size = sizeof options,
                                    .max_tokens = PLI_SET(SAMPLE_BYTES),
                                    .temperature = PLI_SET(0.6),
                                    .request = &request,
                                    .on_result = print_sample};
    if (status == PLI_OK) status = pli_generate(model, prompts, &options, NULL);
    pli_data_free(prompts);
    return status;
}

static pli_status train_and_write(pli_model *model, pli_data *lines, const arguments *given) {
    progress_meter meter = {.interval = 2};
    int64_t steps = given->steps.set ? given->steps.value : DEFAULT_STEPS;
    pli_train_options options = {.size = sizeof options,
                                 .steps = PLI_SET(steps),
                                 .seed = (uint64_t)given->seed.value,
                                 .learning_rate = PLI_SET(4e-3),
                                 .schedule = PLI_SCHEDULE_COSINE,
                                 .warmup = steps / 20,
                                 .on_step = show_step,
                                 .callback_context = &meter};
    pli_train_summary run = {.size = sizeof run};
    console_say("training a byte-level transformer from scratch, with no padding");
    pli_status status = pli_train(model, lines, &options, &run);
    if (status != PLI_OK) return status;
    int64_t to_train = pli_compile_count();
    printf("%" PRId64 " parameters learned from %" PRId64 " lines for %.1f s, and now write:\n\n",
           run.trained_parameters, run.records, run.seconds);
    status = write_samples(model, options.seed);
    if (status != PLI_OK) return status;
    printf("\n%" PRId64 " distinct lengths, %" PRId64 " compile to train, %" PRId64
           " to generate\n",
           run.distinct_lengths, to_train, pli_compile_count() - to_train);
    return PLI_OK;
}

pli_status command_demo(const arguments *given) {
    pli_data *lines = pli_data_new();
    pli_status status = lines ? PLI_OK : pli_last_status();
    for (int i = 0; i < given->files.count && status == PLI_OK; i++)
        status = add_lines(lines, given->files.items[i]);
    pli_model *model = status == PLI_OK ? new_model(given) : NULL;
    status = model ? train_and_write(model, lines, given) : pli_last_status();
    pli_model_free(model);
    pli_data_free(lines);
    return status;
}
