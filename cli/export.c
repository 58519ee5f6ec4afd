/* pliant export: writes the program of a model or of a graph. */
#include "commands.h"
#include "console.h"
#include "graph_file.h"
#include "inputs.h"

pli_status command_export(const arguments *given) {
    pli_export_options options = {.size = sizeof options, .name = given->name, .isa = given->isa};
    pli_status status;
    if (graph_file_is_named(given->model)) {
        pli_graph *graph = graph_file_read(given);
        status = graph ? pli_export(graph, given->out, &options) : pli_last_status();
        pli_graph_free(graph);
    } else {
        pli_model *model = inputs_load_model(given);
        status = model ? pli_model_export(model, given->out, &options) : pli_last_status();
        pli_model_free(model);
    }
    if (status == PLI_OK)
        console_say("wrote %s and its header, for %s", given->out,
                    given->isa ? given->isa : pli_isa());
    return status;
}
