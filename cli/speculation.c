/* Choosing between prompt lookup and a draft model. */
#include "speculation.h"

#include "inputs.h"

pli_status speculation_read(const arguments *given, pli_generator_options *options) {
    if (given->draft_tokens.set && !given->speculate)
        return pli_fail(PLI_ERROR_ARGUMENT, "--draft-tokens needs --speculate");
    options->max_draft_tokens = (int)given->draft_tokens.value;
    options->prompt_lookup = is(given->speculate, "lookup");
    if (!given->speculate || options->prompt_lookup) return PLI_OK;
    const arguments draft = {.model = given->speculate,
                             .weights = given->weights,
                             .compute = given->compute,
                             .kv = given->kv,
                             .threads = given->threads};
    options->draft_model = inputs_load_model(&draft);
    if (options->draft_model) return PLI_OK;
    return pli_fail(pli_last_status(), "--speculate: %s", pli_last_error());
}
