/* pliant merge: saves a whole model, with an adapter added to its weights. */
#include "commands.h"
#include "console.h"
#include "inputs.h"

pli_status command_merge(const arguments *given) {
    pli_model_options options = inputs_model_options(given);
    char *source = inputs_find_model(given);
    if (!source) return pli_last_status();
    pli_status status = pli_merge(source, given->adapter, given->out, &options);
    pli_text_free(source);
    if (status == PLI_OK) console_say("wrote %s", given->out);
    return status;
}
