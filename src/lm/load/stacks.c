/* Gathering the experts' matrices into one. */
#include "lm/load/stacks.h"

#include "base/error.h"
#include "base/pages.h"
#include "lm/models/weight_formats.h"

#include <stdio.h>
#include <string.h>

/* Where one expert's matrix is: the `index`th of that size in a tensor of this shape. */
typedef struct {
    tensor_name name;
    file_tensor *tensor;
    int rank;
    int64_t shape[3], index;
} expert_place;

static bool is_projection(const weight_spec *stack, const char *projection) {
    const char *own = stack->name + stack->number_at;
    return strncmp(own, projection, strlen(projection)) == 0 && own[strlen(projection)] == '.';
}

static expert_place find_expert(const weight_loader *loader, const weight_spec *stack, int expert) {
    int64_t rows = stack->shape[0] / stack->stacked, columns = stack->shape[1];
    expert_place own = {weight_part_name(stack, expert), .rank = 2, .shape = {rows, columns}};
    own.tensor = weights_find(loader, own.name.text);
    if (own.tensor) return own;
    bool is_down = is_projection(stack, loader->modules->experts.down);
    int64_t halves = is_down ? 1 : 2;
    expert_place joint = {.rank = 3,
                          .shape = {stack->stacked, halves * rows, columns},
                          .index =
                              halves * expert + is_projection(stack, loader->modules->experts.up)};
    snprintf(joint.name.text, sizeof joint.name.text, "%.*s%s", stack->number_at, stack->name,
             is_down ? "down_proj" : "gate_up_proj");
    joint.tensor = weights_find(loader, joint.name.text);
    return joint.tensor ? joint : own;
}

static weight_values stack_type(const weight_spec *stack, pli_dtype dtype) {
    return weight_values_of((pli_tensor){NULL, dtype, 2, stack->shape, NULL});
}

pli_status stack_claim(const weight_loader *loader, model_weight *stack, weight_values *values) {
    const weight_spec *spec = &stack->spec;
    pli_dtype dtype = PLI_NO_DTYPE;
    for (int expert = 0; expert < spec->stacked; expert++) {
        expert_place place = find_expert(loader, spec, expert);
        if (!place.tensor)
            return FAIL(PLI_ERROR_FORMAT, "%s: the weights lack the tensor %s",
                        loader->source->folder, place.name.text);
        const char *path = place.tensor->path, *name = place.tensor->name;
        weight_values part;
        TRY(weight_files_describe(loader->source, place.tensor, &part));
        TRY(weights_check_tensor(path, name, &part.tensor, "config.json implies", place.rank,
                                 place.shape));
        if (part.quantization || (dtype && part.tensor.dtype != dtype))
            return FAIL(PLI_ERROR_UNSUPPORTED,
                        "%s: %s must be floats of the same dtype as the other experts", path, name);
        dtype = part.tensor.dtype;
        place.tensor->weight = stack;
    }
    *values = stack_type(spec, dtype);
    return PLI_OK;
}

static pli_status copy_experts(const weight_loader *loader, const weight_spec *stack,
                               const weight_values *values) {
    size_t bytes = values->bytes / (size_t)stack->stacked;
    for (int expert = 0; expert < stack->stacked; expert++) {
        expert_place place = find_expert(loader, stack, expert);
        weight_values part;
        TRY(weight_files_read(loader->source, place.tensor, &part));
        memcpy((char *)values->tensor.data + (size_t)expert * bytes,
               (const char *)part.tensor.data + (size_t)place.index * bytes, bytes);
        weight_files_evict(loader->source, place.tensor);
    }
    return PLI_OK;
}

pli_status stack_fill(const weight_loader *loader, weight_table *table, model_weight *stack) {
    weight_values first;
    TRY(weight_files_describe(loader->source, find_expert(loader, &stack->spec, 0).tensor, &first));
    weight_values values = stack_type(&stack->spec, first.tensor.dtype);
    page_source source = {0}; /* mapped, since malloc might keep the memory once it is freed */
    values.tensor.data = pages_alloc(&source, values.bytes);
    page_source_close(&source);
    if (!values.tensor.data) return PLI_ERROR_MEMORY;
    pli_status status = copy_experts(loader, &stack->spec, &values);
    if (status == PLI_OK) status = weight_formats_fill(table, stack, &values);
    pages_free(values.tensor.data, values.bytes);
    return status;
}
