/* Streams a model's greedy continuation of a prompt:
 *
 *     build/examples/generate openai-community/gpt2 "The capital of France is"
 */
#include "pliant_lm.h"

#include <stdio.h>
#include <string.h>

static pli_status print_text(void *context, int64_t index, const char *text, size_t length) {
    (void)context, (void)index;
    if (fwrite(text, 1, length, stdout) == length && fflush(stdout) == 0) return PLI_OK;
    return pli_fail(PLI_ERROR_IO, "cannot write the text");
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL PROMPT\n", argv[0]);
        return 2;
    }
    pli_generate_options options = {
        .size = sizeof options,
        .max_tokens = PLI_SET(32),
        .temperature = PLI_SET(0),
        .on_text = print_text,
    };
    char *folder = pli_hub_resolve(argv[1], NULL);
    pli_model *model = folder ? pli_model_load(folder, NULL) : NULL;
    pli_data *prompts = model ? pli_data_new() : NULL;
    bool done = prompts && pli_data_add_text(prompts, argv[2], strlen(argv[2])) == PLI_OK &&
                pli_generate(model, prompts, &options, NULL) == PLI_OK;
    if (done)
        putchar('\n');
    else
        fprintf(stderr, "%s\n", pli_last_error());

    pli_data_free(prompts);
    pli_model_free(model);
    pli_text_free(folder);
    return done ? 0 : 1;
}
