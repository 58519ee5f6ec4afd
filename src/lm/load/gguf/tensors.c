/* GGUF's name and shape for each of a model's weights. */
#include "lm/load/gguf/tensors.h"

#include "base/error.h"
#include "lm/load/gguf/architecture.h"

#include <inttypes.h>

enum { NAME_BYTES = 128 };

typedef struct {
    const char *gguf_name;
    const char *name;        /* NULL if the model lacks it */
    int64_t outputs, inputs; /* a norm has no inputs */
    bool bias;
    bool rotated; /* RoPE rotates its outputs */
} module;

typedef struct {
    char gguf[NAME_BYTES], own[NAME_BYTES];
    bool transposed; /* the model declares the matrices here as [inputs, outputs] */
} name_prefix;

typedef struct {
    gguf_parts *parts;
    gguf_matches *matches;
    int interleaved_head;
    map used;
} matcher;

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

static pli_status check_shape(const gguf_tensor *tensor, int64_t outputs, int64_t inputs) {
    int64_t sizes[GGUF_MAX_RANK] = {inputs ? inputs : outputs, inputs ? outputs : 1, 1, 1};
    if (memcmp(tensor->sizes, sizes, sizeof sizes) == 0) return PLI_OK;
    text_buffer shapes = {0};
    print_sizes(&shapes, tensor->rank, tensor->sizes);
    text_add(&shapes, ", but the metadata implies ");
    print_sizes(&shapes, inputs ? 2 : 1, sizes);
    pli_fail(PLI_ERROR_FORMAT, "%s: tensor %s has the shape %s", tensor->file->path, tensor->name,
             text_string(&shapes));
    text_free(&shapes);
    return PLI_ERROR_FORMAT;
}

static pli_status match_tensor(matcher *work, const name_prefix *prefix, const module *owner,
                               bool is_bias) {
    arena *memory = &work->parts->memory;
    const char *kind = is_bias ? "bias" : "weight";
    char name[2 * NAME_BYTES];
    snprintf(name, sizeof name, "%s%s.%s", prefix->gguf, owner->gguf_name, kind);
    const gguf_tensor *tensor = gguf_parts_find(work->parts, name);
    if (!tensor)
        return FAIL(PLI_ERROR_FORMAT, "%s: the model lacks the tensor %s", work->parts->path, name);
    int64_t outputs = owner->outputs, inputs = is_bias ? 0 : owner->inputs;
    TRY(check_type(tensor, inputs != 0));
    TRY(check_shape(tensor, outputs, inputs));
    if (!map_put(&work->used, memory, name, strlen(name), work)) return PLI_ERROR_MEMORY;
    snprintf(name, sizeof name, "%s%s.%s", prefix->own, owner->name, kind);
    bool transposed = inputs && prefix->transposed;
    gguf_weight weight = {.name = arena_string(memory, name),
                          .gguf_name = tensor->name,
                          .path = tensor->file->path,
                          .rank = inputs ? 2 : 1,
                          .shape = {transposed ? inputs : outputs, transposed ? outputs : inputs},
                          .quantization = tensor->type.quantization,
                          .dtype = tensor->type.dtype,
                          .output_axis = transposed,
                          .bytes = tensor->bytes};
    gguf_match match = {weight, tensor, owner->rotated ? work->interleaved_head : 0};
    return weight.name && VEC_PUSH(memory, work->matches, match) ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status match_modules(matcher *work, const name_prefix *prefix, const module *modules,
                                int count) {
    for (const module *each = modules; each < modules + count; each++) {
        if (each->name) TRY(match_tensor(work, prefix, each, false));
        if (each->name && each->bias) TRY(match_tensor(work, prefix, each, true));
    }
    return PLI_OK;
}

static pli_status match_blocks(matcher *work, const model_config *config) {
    const model_family *family = config->family;
    const family_modules *names = family->modules;
    int64_t width = config->width, mlp = config->mlp_width, head = config->head_size;
    int64_t q = config->heads * head, kv = config->kv_heads * head;
    const module modules[] = {
        {"attn_norm", names->mixer_norms.before, width, .bias = config->norm_bias},
        {"attn_qkv", names->qkv, q + 2 * kv, width, .bias = config->qkv_bias},
        {"attn_q", names->q, q, width, config->qkv_bias, .rotated = true},
        {"attn_k", names->k, kv, width, config->qkv_bias, .rotated = true},
        {"attn_v", names->v, kv, width, .bias = config->qkv_bias},
        {"attn_q_norm", names->q_norm, .outputs = head},
        {"attn_k_norm", names->k_norm, .outputs = head},
        {"attn_output", names->attention_out, width, q, .bias = config->out_bias},
        {"ffn_norm", names->mlp_norms.before, width, .bias = config->norm_bias},
        {"ffn_gate", names->gate, mlp, width, .bias = config->mlp_bias},
        {"ffn_up", names->up, mlp, width, .bias = config->mlp_bias},
        {"ffn_down", names->down, width, mlp, .bias = config->mlp_bias},
    };
    name_prefix prefix = {.transposed = family->transposed_linear};
    for (int i = 0; i < config->layer_count; i++) {
        snprintf(prefix.gguf, sizeof prefix.gguf, "blk.%d.", i);
        snprintf(prefix.own, sizeof prefix.own, "%s%s.%d.", names->base, names->blocks, i);
        TRY(match_modules(work, &prefix, modules, COUNT_OF(modules)));
    }
    return PLI_OK;
}

static pli_status refuse_leftovers(const matcher *work, const model_config *config) {
    for (int part = 0; part < work->parts->count; part++) {
        const gguf_file *file = work->parts->files[part];
        for (int i = 0; i < file->tensor_count; i++) {
            const char *name = file->tensors[i].name;
            if (config->ropes.count && strcmp(name, GGUF_ROPE_FACTORS) == 0) continue;
            if (!map_get(&work->used, name, strlen(name)))
                return FAIL(PLI_ERROR_UNSUPPORTED,
                            "%s: the tensor %s has no place in a %s model of %d layers", file->path,
                            name, config->family->model_type, config->layer_count);
        }
    }
    return PLI_OK;
}

pli_status gguf_tensors_match(gguf_matches *matches, gguf_parts *parts, const model_config *config,
                              bool interleaved_rope) {
    matcher work = {parts, matches, .interleaved_head = interleaved_rope ? config->head_size : 0};
    const family_modules *names = config->family->modules;
    int64_t width = config->width;
    const module ends[] = {
        {"token_embd", names->token_embedding, config->vocabulary, .inputs = width},
        {"position_embd", names->position_embedding, config->positions, .inputs = width},
        {"output_norm", names->final_norm, width, .bias = config->norm_bias},
    };
    const module head = {"output", config->tied ? NULL : names->head, config->vocabulary,
                         .inputs = width};
    name_prefix base = {0};
    snprintf(base.own, sizeof base.own, "%s", names->base);
    TRY(match_modules(&work, &base, ends, COUNT_OF(ends)));
    TRY(match_blocks(&work, config));
    TRY(match_modules(&work, &(name_prefix){0}, &head, 1));
    return refuse_leftovers(&work, config);
}
