/* pliant merge: saves a whole model, with an adapter added to its weights. */
#include "commands.h"
#include "console.h"
#include "inputs.h"
#include "outputs.h"

pli_status command_merge(const arguments *given) {
    pli_model_options options = inputs_model_options(given);
    char *source = inputs_find_model(given);
    if (!source) return pli_last_status();
    char *adapter = given->adapter ? inputs_find_adapter(given, false) : NULL;
    const char *other = outputs_same_file(source, adapter) ? NULL : adapter;
    pli_status status = adapter || !given->adapter ? pli_merge(source, other, given->out, &options)
                                                   : pli_last_status();
    pli_text_free(adapter);
    pli_text_free(source);
    if (status == PLI_OK) console_say("wrote %s", given->out);
    return status;
}
