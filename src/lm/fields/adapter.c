/* The fields of adapter_config.json, which are those of peft's LoraConfig. */
#include "lm/fields/fields.h"

#define ONLY_DRAWS "it only says how the first values were drawn"

static const pli_file_field rows[] = {
    HONOURED("peft_type", "it must be LORA"),
    HONOURED("base_model_name_or_path", "the model that the adapter's folder loads"),
    HONOURED("revision", "of that model"),
    HONOURED("r", "the rank"),
    HONOURED("lora_alpha", "the scale is alpha over the rank"),
    HONOURED("use_rslora", "the scale is alpha over the rank's root"),
    HONOURED("rank_pattern", "the ranks of some modules"),
    HONOURED("alpha_pattern", "the alphas of some modules"),
    HONOURED("target_modules", "the linear layers, embeddings and head that have LoRA"),
    HONOURED("exclude_modules", "modules that are no targets"),
    HONOURED("layers_to_transform", "the blocks that have targets"),
    HONOURED("layers_pattern", "the name of the list of blocks"),
    HONOURED("modules_to_save", "modules of which the adapter trains a whole copy"),
    HONOURED("bias", "the biases of which it trains a copy"),
    HONOURED("ensure_weight_tying", "a tied embedding and head share their copy or factors"),
    HONOURED("lora_dropout", "in training, on the input of each linear layer's adapter"),

    REFUSED("task_type", "only language models, sequence classifiers and embedders are run",
            .harmless = "CAUSAL_LM SEQ_CLS FEATURE_EXTRACTION"),
    REFUSED("init_lora_weights",
            "starts such as PiSSA, OLoRA and LoftQ also change the model's own weights",
            .harmless = "true false gaussian eva orthogonal nora mica"),
    REFUSED("use_dora", "DoRA rescales each output"),
    REFUSED("lora_bias", "a bias on lora_B"),
    REFUSED("trainable_token_indices",
            "it trains single rows; modules_to_save trains the whole embedding"),
    REFUSED("target_parameters", "LoRA on bare parameters, such as experts"),
    REFUSED("layer_replication", "it repeats blocks"),
    REFUSED("alora_invocation_tokens", "aLoRA applies only after these tokens"),
    REFUSED("use_qalora", "QA-LoRA pools the adapter's inputs"),
    REFUSED("use_bdlora", "block-diagonal factors"),
    REFUSED("arrow_config", "Arrow routes among adapters"),
    REFUSED("kasa_config", "KaSA changes the model's own weights"),
    REFUSED("monteclora_config", "MonteCLoRA samples its factors"),
    REFUSED("velora_config", "VeLoRA approximates the gradients"),
    REFUSED("megatron_config", "Megatron's parallel layers"),

    NO_EFFECT("fan_in_fan_out", "peft corrects it to fit each layer"),
    NO_EFFECT("inference_mode", "the command says whether an adapter is trained"),
    NO_EFFECT("auto_mapping", "it names a Python class"),
    NO_EFFECT("peft_version", "of the writer"),
    NO_EFFECT("runtime_config", "peft ignores it in a file"),
    NO_EFFECT("megatron_core", "it needs megatron_config"),
    NO_EFFECT("qalora_group_size", "it needs use_qalora"),
    NO_EFFECT("eva_config", ONLY_DRAWS),
    NO_EFFECT("loftq_config", ONLY_DRAWS),
    NO_EFFECT("corda_config", ONLY_DRAWS),
    NO_EFFECT("astra_config", ONLY_DRAWS),
    NO_EFFECT("lora_ga_config", ONLY_DRAWS),
    NO_EFFECT("merge_weights", "early versions of peft merged for speed"),

    REFUSED("*", "an unknown setting may change the result; remove it if it does not",
            .harmless = "false 0 none"),
};

const field_table adapter_fields = FIELD_TABLE("adapter", rows);
