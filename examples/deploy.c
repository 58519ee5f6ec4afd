/* Continues a prompt with an exported model, on a machine that needs no compiler:
 *
 *     pliant export FOLDER --out model.so
 *     cc deploy.c $(pkg-config --cflags --libs pliant) -o deploy
 *     ./deploy FOLDER model.so "Once upon a time" */
#include <pliant_lm.h>

#include <stdio.h>
#include <string.h>

static void log_message(void *context, pli_log_level level, const char *message) {
    (void)context, (void)level;
    fprintf(stderr, "%s\n", message);
}

static pli_status print_result(void *context, const pli_generation *result) {
    (void)context;
    puts(result->text);
    return PLI_OK;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: %s FOLDER EXPORT PROMPT\n", argv[0]);
        return 2;
    }
    pli_set_log_callback(log_message, NULL);
    pli_host_options host = {.size = sizeof host, .no_subprocesses = true, .no_disk_writes = true};
    pli_generate_options options = {
        .size = sizeof options, .max_tokens = PLI_SET(32), .on_result = print_result};

    pli_model *model = pli_host_set(&host) == PLI_OK ? pli_model_load(argv[1], NULL) : NULL;
    pli_data *prompts = model ? pli_data_new() : NULL;
    bool failed = !prompts || pli_model_use_program(model, pli_program_load(argv[2])) ||
                  pli_data_add_text(prompts, argv[3], strlen(argv[3])) ||
                  pli_generate(model, prompts, &options, NULL);
    if (failed) fprintf(stderr, "%s\n", pli_last_error());
    pli_data_free(prompts);
    pli_model_free(model);
    return failed;
}
