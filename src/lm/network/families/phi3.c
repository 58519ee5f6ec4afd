/* Phi-3 and Phi-4: Llama with fused projections, and RoPE that may take only part of a head. */
#include "lm/common/json_text.h"
#include "lm/network/families/llama.h"

#include "base/memory.h"

#include <float.h>
#include <fnmatch.h>
#include <string.h>

#define ORIGINAL_POSITIONS "original_max_position_embeddings"

static const family_modules modules = {LLAMA_ENDS,
                                       LLAMA_NORMS,
                                       .qkv = "self_attn.qkv_proj",
                                       .attention_out = "self_attn.o_proj",
                                       .gate_up = "mlp.gate_up_proj",
                                       .down = "mlp.down_proj"};

/* "su" and "yarn" are earlier names of longrope here. The original context is that of the file's
 * top level, even where that is only the default. */
static const rope_table *read_rope(model_config *config, settings_file *file) {
    const json_t *given = rope_parameters(file);
    const char *type = rope_type(file, given);
    if (strcmp(type, "su") == 0 || strcmp(type, "yarn") == 0) type = "longrope";
    json_t *parameters = json_pack("{sssi}", "rope_type", type, ORIGINAL_POSITIONS, 4096);
    if ((!parameters || (given && json_object_update_missing(parameters, (json_t *)given) != 0)) &&
        file->status == PLI_OK)
        file->status = mem_fail(sizeof(json_t));
    double theta = settings_real(file, file->root, "rope_theta", 10000, FLT_MIN);
    const rope_table *table = rope_read(config, file, parameters, theta, 1);
    json_decref(parameters);
    return table;
}

/* The published folders carry a copy of transformers' own classes, which it then does not run. */
static void check_own_code(settings_file *file) {
    const char *key;
    json_t *value;
    json_object_foreach(settings_value(file->root, "auto_map"), key, value) {
        const char *name = json_is_string(value) ? json_string_value(value) : "";
        if (strcmp(key, "AutoTokenizer") != 0 && fnmatch("*_phi3.Phi3*", name, 0) != 0)
            settings_fail(file, PLI_ERROR_UNSUPPORTED,
                          "auto_map has %s, which is not implemented (the model's own Python code)",
                          json_text_describe(value).text);
    }
}

static void configure(model_config *config, settings_file *file) {
    check_own_code(file);
    config->dropout[DROP_ATTENTION].key = "attention_dropout";
    config->dropout[DROP_MIXER].key = config->dropout[DROP_MLP].key = "resid_pdrop";
    const rope_table *rope = read_rope(config, file);
    int window = window_read(config, file);
    for (int i = 0; i < config->layer_count; i++) {
        config->layers[i].rope = rope;
        config->layers[i].window = window;
    }
}

const model_family family_phi3 = {
    .model_type = "phi3",
    .modules = &modules,
    .configure = configure,
    LIKE_LLAMA,
    .absent.vocabulary = 32064,
    .absent.width = 3072,
    .absent.mlp_width = 8192,
    .absent.layers = 32,
    .absent.heads = 32,
    .absent.epsilon = 1e-5,
    .absent.positions = 4096,
    .absent.eos = 32000,
    .absent.has_padding_id = true,
    .absent.padding_id = 32000,
};
