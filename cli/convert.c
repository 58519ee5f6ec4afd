/* pliant convert: saves a model with the weights that --weights asks for. */
#include "commands.h"
#include "console.h"
#include "inputs.h"

pli_status command_convert(const arguments *given) {
    pli_model_options options = inputs_model_options(given);
    char *source = inputs_find_model(given);
    pli_status status = source ? pli_convert(source, given->out, &options) : pli_last_status();
    pli_text_free(source);
    if (status == PLI_OK) console_say("wrote %s", given->out);
    return status;
}
