/* Compiling a step request into a program. */
#include "base/error.h"
#include "nn/train/step.h"

static pli_graph *specialize_on_batch(pli_step *step) {
    int most = step->fields.count * PLI_MAX_RANK + 1, count = 0;
    pli_value **sizes = ARENA_NEW(&step->memory, pli_value *, most);
    int64_t *values = ARENA_NEW(&step->memory, int64_t, most);
    if (!sizes || !values) return NULL;
    for (int i = 0; i < step->fields.count; i++) {
        const declared_field *declared = &step->fields.items[i];
        for (int axis = 0; axis < declared->field->tensor.rank; axis++) {
            sizes[count] = pli_dim(declared->value, axis);
            values[count++] = declared->field->tensor.shape[axis];
        }
    }
    return pli_graph_specialize(step->graph, count, sizes, values);
}

static pli_status build_program(pli_step *step, bool specialize,
                                const pli_compile_options *options) {
    compiled_step *compiled = step->compiled;
    TRY(step_build(step));
    pli_graph *graph = specialize ? specialize_on_batch(step) : step->graph;
    compiled->program = graph ? pli_compile(graph, options) : NULL;
    if (specialize) pli_graph_free(graph);
    if (!compiled->program) return pli_last_status();

    pli_program_info info = {.size = sizeof info};
    TRY(pli_program_get_info(compiled->program, &info));
    if (info.inputs != compiled->inputs.count ||
        info.outputs != compiled->statistics.count + RESULT_COUNT)
        return FAIL(PLI_ERROR_ARGUMENT, "the loss function declares inputs or outputs of its own; "
                                        "use pli_step_field and pli_step_statistic");
    compiled->state_copies = info.state_copies;
    return PLI_OK;
}

pli_status step_compile(compiled_step *compiled, const step_request *request, bool specialize,
                        const pli_compile_options *options) {
    *compiled = (compiled_step){0};
    pli_step step = {.request = request, .compiled = compiled, .graph = pli_graph_new()};
    pli_status status = step.graph ? build_program(&step, specialize, options) : PLI_ERROR_MEMORY;
    pli_graph_free(step.graph);
    arena_free(&step.memory);
    if (status != PLI_OK) compiled_step_free(compiled);
    return status;
}

void compiled_step_free(compiled_step *compiled) {
    pli_program_free(compiled->program);
    arena_free(&compiled->memory);
    *compiled = (compiled_step){0};
}
