/* GGUF's qwen35, which is the text model of Qwen3.5. */
#include "lm/load/gguf/architecture.h"
#include "lm/network/recurrent_blocks.h"

#include <math.h>

/* transformers keeps together the value heads that share a key head. A file has the first of each
 * such group, then the second of each, and so on. */
static int64_t value_head(const model_config *config, int64_t head) {
    const recurrent_settings *own = config->own;
    int group = own->value_heads / own->key_heads;
    return head % group * own->key_heads + head / group;
}

static int64_t value_element(const model_config *config, int64_t index) {
    int size = ((const recurrent_settings *)config->own)->value_size;
    return value_head(config, index / size) * size + index % size;
}

/* The values follow the queries and the keys. */
static int64_t channel(const model_config *config, int64_t index) {
    const recurrent_settings *own = config->own;
    int64_t first = 2 * (int64_t)own->key_heads * own->key_size;
    return index < first ? index : first + value_element(config, index - first);
}

static int64_t qkv_and_gate_rows(const model_config *config) {
    const recurrent_settings *own = config->own;
    return 2 *
           ((int64_t)own->key_heads * own->key_size + (int64_t)own->value_heads * own->value_size);
}

static int64_t beta_and_alpha_rows(const model_config *config) {
    return 2 * (int64_t)((const recurrent_settings *)config->own)->value_heads;
}

static double log_of_negation(double stored) { return log(-stored); }

static const gguf_module modules[] = {
    {"post_attention_layernorm", .gguf_name = "post_attention_norm"},
    {"linear_attn.in_proj_qkv",
     "attn_qkv",
     {.row = channel},
     {"attn_qkv_gate", qkv_and_gate_rows, false}},
    {"linear_attn.in_proj_z",
     "attn_gate",
     {.row = value_element},
     {"attn_qkv_gate", qkv_and_gate_rows, true}},
    {"linear_attn.in_proj_a",
     "ssm_alpha",
     {.row = value_head},
     {"ssm_beta_alpha", beta_and_alpha_rows, true}},
    {"linear_attn.in_proj_b",
     "ssm_beta",
     {.row = value_head},
     {"ssm_beta_alpha", beta_and_alpha_rows, false}},
    {"linear_attn.conv1d", "ssm_conv1d", .fixup = {.row = channel}},
    {"linear_attn.dt_bias", "ssm_dt.bias", .fixup = {.row = value_head}},
    {"linear_attn.A_log", "ssm_a", .fixup = {.row = value_head, .value = log_of_negation}},
    {"linear_attn.norm", .gguf_name = "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out", .fixup = {.column = value_element}},
    {0},
};

static void translate_delta_sizes(gguf_translation *work) {
    int heads = gguf_size(work, "ssm.time_step_rank", -1);
    int values = gguf_size(work, "ssm.inner_size", -1);
    if (values % heads != 0)
        settings_fail(work->metadata, PLI_ERROR_FORMAT, "%s (%d) is not a multiple of %d heads",
                      work->key, values, heads);
    gguf_put(work, "linear_num_value_heads", json_integer(heads));
    gguf_put(work, "linear_value_head_dim", json_integer(values / heads));
    gguf_put(work, "linear_num_key_heads", json_integer(gguf_size(work, "ssm.group_count", -1)));
    gguf_put(work, "linear_key_head_dim", json_integer(gguf_size(work, "ssm.state_size", -1)));
    gguf_put(work, "linear_conv_kernel_dim", json_integer(gguf_size(work, "ssm.conv_kernel", -1)));
}

static void translate(gguf_translation *work) {
    gguf_translate_sizes(work, "qwen3_5_text", "Qwen3_5ForCausalLM");
    gguf_translate_rope(work, true);
    gguf_key(work, "rope.dimension_sections"); /* a token of text has one position in them all */
    translate_delta_sizes(work);
    int interval = gguf_size(work, "full_attention_interval", 4);
    gguf_put_pattern(work, "layer_types", gguf_layer_list(work, "attention.recurrent_layers"),
                     interval, json_string("linear_attention"), json_string("full_attention"));
}

const gguf_architecture gguf_qwen35 = {
    .name = "qwen35", .translate = translate, .modules = modules};
