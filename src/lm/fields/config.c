/* The fields of config.json. A scope is a model_type, or "rope" for the keys within
 * rope_parameters and rope_scaling. */
#include "lm/fields/fields.h"

#define ROTARY                                                                                   \
    "llama mistral qwen2 qwen3 gemma2 gemma3_text granite olmo2 phi3 smollm3 mixtral qwen3_moe " \
    "granitemoehybrid lfm2 qwen3_5_text"
#define QWEN "qwen2 qwen3"
#define WINDOWLESS "gpt2 llama granite olmo2"

static const pli_file_field rows[] = {
#include "lm/fields/config_decoders.def"
#include "lm/fields/config_encoders.def"
#include "lm/fields/config_experts.def"
#include "lm/fields/config_recurrent.def"

    /* Which model it is. */
    HONOURED("model_type", "the family"),
    HONOURED("architectures", "the head: a language model's, a classifier's, or none"),
    HONOURED("transformers_weights", "the safetensors file or index to load"),
    REFUSED("auto_map", "the model's own Python code; remove the key to run it as its model_type"),
    REFUSED("configuration_files", "other settings for some versions of transformers"),
    REFUSED("quantization_config", "use the model's unquantized weights"),
    REFUSED("is_encoder_decoder", "an encoder"),
    REFUSED("add_cross_attention", "attention to an encoder"),
    REFUSED("is_causal", "attention in both directions", .harmless = "true"),
    REFUSED("per_layer_config", "settings for single layers"),
    REFUSED("attention_chunk_size", "attention within chunks"),
    REFUSED("kv_sharing_modes", "layers that share keys and values"),

    /* All families. */
    HONOURED("vocab_size", "the tokens"),
    HONOURED("hidden_size", "the width"),
    HONOURED("num_hidden_layers", "the blocks"),
    HONOURED("num_attention_heads", "the heads"),
    HONOURED("max_position_embeddings", "the context"),
    HONOURED("tie_word_embeddings", "one tensor, unless the files hold two that differ"),
    HONOURED("initializer_range", "of weights that start from scratch"),
    HONOURED("eos_token_id", "ends a text"),

    /* GPT-2, where the usual names of the sizes win over these. */
    HONOURED("n_embd", "the width", .scope = "gpt2"),
    HONOURED("n_layer", "the blocks", .scope = "gpt2"),
    HONOURED("n_head", "the heads", .scope = "gpt2"),
    HONOURED("n_positions", "the context", .scope = "gpt2"),
    HONOURED("n_inner", "the MLP's width", .scope = "gpt2"),
    HONOURED("activation_function", "of the MLP", .scope = "gpt2"),
    HONOURED("layer_norm_epsilon", "of the norms", .scope = "gpt2"),
    HONOURED("scale_attn_weights", "by the head size", .scope = "gpt2"),
    HONOURED("scale_attn_by_inverse_layer_idx", "by the layer's number", .scope = "gpt2"),
    HONOURED("attn_pdrop", "dropout of attention, in training", .scope = "gpt2"),
    HONOURED("embd_pdrop", "dropout of the embeddings, in training", .scope = "gpt2"),
    HONOURED("resid_pdrop", "dropout of what a block adds, in training", .scope = "gpt2"),
    NO_EFFECT("reorder_and_upcast_attn", "scores are always f32", .scope = "gpt2"),
    NO_EFFECT("summary_*", "of the multiple-choice head", .scope = "gpt2"),

    /* The others. */
    HONOURED("intermediate_size", "the MLP's width", .scope = ROTARY),
    HONOURED("num_key_value_heads", "the heads of keys and values", .scope = ROTARY),
    HONOURED("head_dim", "the head size", .scope = ROTARY),
    HONOURED("hidden_act", "of the MLP", .scope = ROTARY),
    HONOURED("rms_norm_eps", "of the norms", .scope = ROTARY),
    HONOURED("attention_dropout", "in training", .scope = ROTARY),
    HONOURED("pad_token_id", "looking it up does not train its embedding", .scope = ROTARY),
    HONOURED("attention_bias", "in the four projections", .scope = "llama qwen3"),
    HONOURED("mlp_bias", "in the three projections", .scope = "llama"),
    HONOURED("sliding_window", "the keys that a query sees", .scope = "mistral " QWEN),
    HONOURED("layer_types", "the layers that have the window", .scope = "mistral " QWEN),
    HONOURED("use_sliding_window", "turns the window on", .scope = QWEN),
    HONOURED("max_window_layers", "the first layer with the window", .scope = QWEN),
    HONOURED("sliding_window", "only transformers' cache has it, so generating past it is refused",
             .scope = WINDOWLESS),
    HONOURED("layer_types", "whether that cache has the window", .scope = WINDOWLESS),
    NO_EFFECT("pretraining_tp", "transformers no longer reads it", .scope = "llama"),

    /* RoPE. */
    HONOURED("rope_parameters", "see the scope rope", .scope = ROTARY),
    HONOURED("rope_scaling", "the older name, which wins", .scope = ROTARY),
    HONOURED("rope_theta", "the base of the frequencies", .scope = ROTARY " rope"),
    HONOURED("original_max_position_embeddings", "before scaling", .scope = ROTARY " rope"),
    REFUSED("partial_rotary_factor", "RoPE on part of a head", .scope = ROTARY, .harmless = "1"),
    HONOURED("partial_rotary_factor", "as at the top level", .scope = "rope"),
    REFUSED("rope_interleaved", "RoPE on neighbouring pairs"),
    HONOURED("rope_type", "default, linear, llama3, yarn or longrope", .scope = "rope"),
    HONOURED("type", "the older name of rope_type", .scope = "rope"),
    HONOURED("factor", "stretches the context", .scope = "rope"),
    HONOURED("attention_factor", "of yarn and longrope", .scope = "rope"),
    HONOURED("low_freq_factor", "of llama3", .scope = "rope"),
    HONOURED("high_freq_factor", "of llama3", .scope = "rope"),
    HONOURED("beta_fast", "of yarn", .scope = "rope"),
    HONOURED("beta_slow", "of yarn", .scope = "rope"),
    HONOURED("mscale", "of yarn", .scope = "rope"),
    HONOURED("mscale_all_dim", "of yarn", .scope = "rope"),
    HONOURED("truncate", "of yarn", .scope = "rope"),
    HONOURED("short_factor", "of longrope", .scope = "rope"),
    HONOURED("long_factor", "of longrope, for records past the original context", .scope = "rope"),
    REFUSED("*_attention", "RoPE by layer type", .scope = "rope"),
    NO_EFFECT("mrope_section", "only models of images read it", .scope = "rope"),

    /* What transformers reads, though not for these models' results. */
    NO_EFFECT("attention_dropout", "GPT-2 has attn_pdrop"),
    NO_EFFECT("head_dim", "GPT-2 derives it"),
    NO_EFFECT("rope_*", "GPT-2 learns its positions"),
    NO_EFFECT("mlp_layer_types", "these families have one kind of MLP"),
    NO_EFFECT("number_of_conv_states", "these families have no convolution"),
    HONOURED("pad_token_id", "a classifier passes over it"),
    NO_EFFECT("bos_token_id", "the tokenizer adds BOS"),
    NO_EFFECT("sep_token_id", "only for a warning"),
    NO_EFFECT("init_std", "initializer_range wins"),
    NO_EFFECT("initializer_factor", "initializer_range wins"),
    NO_EFFECT("dtype", "weights stay as stored, or follow --weights"),
    NO_EFFECT("torch_dtype", "the older name of dtype"),
    HONOURED("id2label", "the names of a classifier's labels"),
    NO_EFFECT("label2id", "of a classifier"),
    HONOURED("num_labels", "how many labels a classifier has"),
    HONOURED("problem_type", "a classifier's loss in training"),
    NO_EFFECT("classifier_dropout", "of a classifier"),
    NO_EFFECT("hidden_dropout", "of a classifier"),
    NO_EFFECT("use_cache", "the same result, computed otherwise"),
    NO_EFFECT("*_implementation", "the same result, computed otherwise"),
    NO_EFFECT("chunk_size_feed_forward", "the same result, computed otherwise"),
    NO_EFFECT("gradient_checkpointing", "the same result, computed otherwise"),
    NO_EFFECT("fusion_config", "the same result, computed otherwise"),
    NO_EFFECT("distributed_config", "the same result, computed otherwise"),
    NO_EFFECT("output_attentions", "what a call in Python returns"),
    NO_EFFECT("output_hidden_states", "what a call in Python returns"),
    NO_EFFECT("return_dict", "what a call in Python returns"),
    NO_EFFECT("transformers_version", "a record of the writer"),
    NO_EFFECT("*name_or_path", "a record of the source"),
    NO_EFFECT("_commit_hash", "a record of the source"),
    NO_EFFECT("*", "transformers does not read it, unless the generation table has it"),
};

const field_table config_fields = FIELD_TABLE("config", rows);
