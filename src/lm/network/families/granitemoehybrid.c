/* Granite 4's dense models of attention alone: Granite with a fused MLP. */
#include "lm/network/families/llama.h"

#include <string.h>

static const family_modules modules = {LLAMA_ENDS, LLAMA_NORMS, LLAMA_ATTENTION,
                                       .gate_up = "shared_mlp.input_linear",
                                       .down = "shared_mlp.output_linear"};

/* Absent keys mean Mamba layers and eight experts. */
static void refuse_other_blocks(const model_config *config, settings_file *file) {
    if (!settings_value(file->root, "layer_types"))
        settings_fail(file, PLI_ERROR_UNSUPPORTED,
                      "without layer_types every layer is Mamba, which is not implemented");
    for (int i = 0; i < config->layer_count; i++) layer_type_is(config, file, i, "attention", true);
    int experts = settings_int(file, file->root, "num_local_experts", 8, 0);
    if (experts)
        settings_fail(file, PLI_ERROR_UNSUPPORTED,
                      "num_local_experts is %d, and Granite's experts are not implemented",
                      experts);
}

static void configure(model_config *config, settings_file *file) {
    refuse_other_blocks(config, file);
    granite_configure_multipliers(config, file);
    llama_configure_bias(config, file);
    config->dropout[DROP_ATTENTION].key = "attention_dropout";
    config->mlp_width = settings_int(file, file->root, "shared_intermediate_size", 1024, 1);
    if (strcmp(settings_string(file, file->root, "position_embedding_type", ""), "rope") == 0)
        rope_read_for_all(config, file, 0);
}

const model_family family_granitemoehybrid = {
    .model_type = "granitemoehybrid",
    .modules = &modules,
    .configure = configure,
    LIKE_GRANITE,
};
