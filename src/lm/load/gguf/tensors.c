/* GGUF's name and shape for each of a model's weights. */
#include "lm/load/gguf/tensors.h"

#include "base/error.h"
#include "lm/load/gguf/layout.h"
#include "lm/models/weight_table.h"

#include <inttypes.h>
#include <stdlib.h>

enum { NAME_BYTES = 2 * WEIGHT_NAME_BYTES };

typedef struct {
    gguf_parts *parts;
    gguf_matches *matches;
    const model_config *config;
    const gguf_settings *settings;
    map used;
} matcher;

/* ---- Names ---- */

/* What follows `module` in a weight's name: ".weight", ".bias" or nothing. NULL if it is another
 * module's. */
static const char *ending_after(const char *name, const char *module) {
    if (!module || strncmp(name, module, strlen(module)) != 0) return NULL;
    const char *ending = name + strlen(module);
    return !*ending || strcmp(ending, ".weight") == 0 || strcmp(ending, ".bias") == 0 ? ending
                                                                                      : NULL;
}

/* A weight's name without the prefixes of the model and the layer. */
static const char *local_name(const family_modules *names, const weight_spec *spec) {
    char prefix[NAME_BYTES];
    int length = spec->layer < 0 ? snprintf(prefix, sizeof prefix, "%s", names->base)
                                 : snprintf(prefix, sizeof prefix, "%s%s.%d.", names->base,
                                            names->blocks, spec->layer);
    return spec->name + (strncmp(spec->name, prefix, (size_t)length) == 0 ? length : 0);
}

/* A module with no name if the weight is in none of family_modules. */
static gguf_module usual_module(const family_modules *names, const char *name, bool is_stack) {
    const gguf_module stacks[] = {
        {names->experts.gate, .gguf_name = "ffn_gate_exps"},
        {names->experts.up, .gguf_name = "ffn_up_exps"},
        {names->experts.down, .gguf_name = "ffn_down_exps"},
    };
    const gguf_module others[] = {
        {names->token_embedding, .gguf_name = "token_embd"},
        {names->position_embedding, .gguf_name = "position_embd"},
        {names->final_norm, .gguf_name = "output_norm"},
        {names->head, .gguf_name = "output"},
        {names->mixer_norms.before, .gguf_name = "attn_norm"},
        {names->mixer_norms.after, .gguf_name = "post_attention_norm"},
        {names->mlp_norms.before, .gguf_name = "ffn_norm"},
        {names->mlp_norms.after, .gguf_name = "post_ffw_norm"},
        {names->qkv, .gguf_name = "attn_qkv"},
        {names->q, .gguf_name = "attn_q"},
        {names->k, .gguf_name = "attn_k"},
        {names->v, .gguf_name = "attn_v"},
        {names->q_norm, .gguf_name = "attn_q_norm"},
        {names->k_norm, .gguf_name = "attn_k_norm"},
        {names->attention_out, .gguf_name = "attn_output"},
        {names->gate_up, .gguf_name = "ffn_up"},
        {names->gate, .gguf_name = "ffn_gate"},
        {names->up, .gguf_name = "ffn_up"},
        {names->down, .gguf_name = "ffn_down"},
        {names->experts.router, .gguf_name = "ffn_gate_inp"},
    };
    const gguf_module *modules = is_stack ? stacks : others;
    for (int i = 0; i < (is_stack ? COUNT_OF(stacks) : COUNT_OF(others)); i++)
        if (ending_after(name, modules[i].name)) return modules[i];
    return (gguf_module){0};
}

static double minus_one(double stored) { return stored - 1; }

static void name_in_file(char full[NAME_BYTES], int layer, const char *module, const char *ending) {
    int length = layer < 0 ? 0 : snprintf(full, NAME_BYTES, "blk.%d.", layer);
    snprintf(full + length, NAME_BYTES - (size_t)length, "%s%s", module, ending);
}

/* Describes a weight's rows of a merged matrix as a tensor of their own, if the file has one. */
static pli_status find_in_merged(const matcher *work, const weight_spec *spec, gguf_merged merged,
                                 const gguf_tensor **found) {
    char name[NAME_BYTES];
    name_in_file(name, spec->layer, merged.gguf_name, ".weight");
    const gguf_tensor *whole = gguf_parts_find(work->parts, name);
    if (!whole) return PLI_OK;
    int64_t rows = merged.rows(work->config);
    if (whole->sizes[1] != rows)
        return FAIL(PLI_ERROR_FORMAT,
                    "%s: tensor %s has %" PRId64 " rows, but the metadata implies %" PRId64,
                    whole->file->path, name, whole->sizes[1], rows);
    gguf_tensor part = *whole;
    part.sizes[1] = spec->shape[0];
    part.bytes = whole->bytes / (size_t)rows * (size_t)spec->shape[0];
    if (merged.is_lower) part.begin += whole->bytes - part.bytes;
    *found = arena_copy(&work->parts->memory, &part, sizeof part);
    return *found ? PLI_OK : PLI_ERROR_MEMORY;
}

/* Finds the weight's tensor, and how that differs from it. */
static pli_status find_tensor(const matcher *work, const weight_spec *spec, gguf_match *match) {
    const model_family *family = work->config->family;
    const char *name =
        spec->stacked ? spec->name + spec->number_at : local_name(family->modules, spec);
    gguf_module module = usual_module(family->modules, name, spec->stacked);
    for (const gguf_module *own = work->settings->architecture->modules; own && own->name; own++) {
        if (!ending_after(name, own->name)) continue;
        match->fixup = own->fixup;
        if (own->gguf_name) module = *own;
    }
    if (!module.name)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s: the architecture has no tensor for the weight %s",
                    work->parts->path, spec->name);
    if (spec->role == WEIGHT_GAIN && family->norm == NORM_RMS_FROM_ONE && !match->fixup.value)
        match->fixup.value = minus_one;
    char full[NAME_BYTES];
    name_in_file(full, spec->layer, module.gguf_name, ending_after(name, module.name));
    if (module.merged.gguf_name) TRY(find_in_merged(work, spec, module.merged, &match->tensor));
    if (!match->tensor) match->tensor = gguf_parts_find(work->parts, full);
    if (match->tensor) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "%s: the model lacks the tensor %s", work->parts->path, full);
}

/* ---- Types and shapes ---- */

static pli_status check_type(const gguf_tensor *tensor, bool is_matrix) {
    if (tensor->type.quantization && !is_matrix)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s: tensor %s is %s, but only a matrix may be quantised", tensor->file->path,
                    tensor->name, tensor->type.name);
    if (tensor->type.dtype) return PLI_OK;
    text_buffer known = {0};
    gguf_tensor_type_list(&known);
    pli_fail(PLI_ERROR_UNSUPPORTED, "%s: tensor %s has the type %s, and Pliant reads only %s",
             tensor->file->path, tensor->name, tensor->type.name, text_string(&known));
    text_free(&known);
    return PLI_ERROR_UNSUPPORTED;
}

/* Prints the sizes innermost first, as GGUF's tools do. */
static void print_sizes(text_buffer *out, int rank, const int64_t *sizes) {
    text_add(out, "[");
    for (int i = 0; i < rank; i++) text_printf(out, "%s%" PRId64, i ? ", " : "", sizes[i]);
    text_add(out, "]");
}

/* Gives the sizes that the weight's tensor has, and returns their number. GGUF leaves out the one
 * input channel of a convolution's taps. */
static int sizes_in_file(const weight_spec *spec, bool is_transposed, int64_t *sizes) {
    int rank = 0;
    for (int i = 0; i < spec->rank; i++) {
        int axis = is_transposed ? i : spec->rank - 1 - i;
        if (spec->rank != 3 || axis != 1 || spec->shape[1] != 1) sizes[rank++] = spec->shape[axis];
    }
    if (!spec->stacked) return rank;
    sizes[rank - 1] /= spec->stacked;
    sizes[rank] = spec->stacked;
    return rank + 1;
}

static pli_status check_shape(const gguf_tensor *tensor, const weight_spec *spec,
                              bool is_transposed) {
    int64_t sizes[GGUF_MAX_RANK] = {1, 1, 1, 1};
    int rank = sizes_in_file(spec, is_transposed, sizes);
    if (memcmp(tensor->sizes, sizes, sizeof sizes) == 0) return PLI_OK;
    text_buffer shapes = {0};
    print_sizes(&shapes, tensor->rank, tensor->sizes);
    text_add(&shapes, ", but the metadata implies ");
    print_sizes(&shapes, rank, sizes);
    pli_fail(PLI_ERROR_FORMAT, "%s: tensor %s has the shape %s", tensor->file->path, tensor->name,
             text_string(&shapes));
    text_free(&shapes);
    return PLI_ERROR_FORMAT;
}

/* ---- Matching ---- */

static pli_status match_weight(matcher *work, const model_weight *weight) {
    const weight_spec *spec = &weight->spec;
    arena *memory = &work->parts->memory;
    gguf_match match = {.config = work->config};
    TRY(find_tensor(work, spec, &match));
    const gguf_tensor *tensor = match.tensor;
    bool is_transposed = weight_is_layer_matrix(weight) && work->config->family->transposed_linear;
    TRY(check_type(tensor, spec->rank == 2));
    TRY(check_shape(tensor, spec, is_transposed));
    match.weight = (gguf_weight){.name = arena_string(memory, spec->name),
                                 .gguf_name = tensor->name,
                                 .path = tensor->file->path,
                                 .rank = spec->rank,
                                 .output_axis = is_transposed};
    memcpy(match.weight.shape, spec->shape, sizeof spec->shape);
    gguf_layout_choose_type(&match);
    return match.weight.name &&
                   map_put(&work->used, memory, tensor->name, strlen(tensor->name), work) &&
                   VEC_PUSH(memory, work->matches, match)
               ? PLI_OK
               : PLI_ERROR_MEMORY;
}

static bool is_of_draft_layer(const matcher *work, const char *name) {
    if (strncmp(name, "blk.", strlen("blk.")) != 0) return false;
    long layer = strtol(name + strlen("blk."), NULL, 10), first = work->config->layer_count;
    return layer >= first && layer - first < work->settings->draft_layers;
}

static pli_status refuse_leftovers(const matcher *work) {
    const model_config *config = work->config;
    for (int part = 0; part < work->parts->count; part++) {
        const gguf_file *file = work->parts->files[part];
        for (int i = 0; i < file->tensor_count; i++) {
            const char *name = file->tensors[i].name;
            if (config->ropes.count && gguf_describes_rope(name)) continue;
            if (is_of_draft_layer(work, name)) continue;
            if (!map_get(&work->used, name, strlen(name)))
                return FAIL(PLI_ERROR_UNSUPPORTED,
                            "%s: the tensor %s has no place in a %s model of %d layers", file->path,
                            name, config->family->model_type, config->layer_count);
        }
    }
    return PLI_OK;
}

pli_status gguf_tensors_match(gguf_matches *matches, gguf_parts *parts, const model_config *config,
                              const gguf_settings *settings) {
    matcher work = {parts, matches, config, .settings = settings};
    weight_table table;
    pli_status status = weight_table_init(&table, config, (weight_request){0});
    if (status != PLI_OK && status != PLI_ERROR_MEMORY)
        status = FAIL(PLI_ERROR_FORMAT, "%s: the metadata describes no model: %s", parts->path,
                      pli_last_error());
    for (int i = 0; status == PLI_OK && i < table.weights.count; i++)
        status = match_weight(&work, table.weights.items[i]);
    weight_table_free(&table);
    return status == PLI_OK ? refuse_leftovers(&work) : status;
}
