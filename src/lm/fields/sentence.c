/* The fields of sentence-transformers' files. A scope is the type of the module whose settings have
 * the field, or "model" for config_sentence_transformers.json, or "modules" for the types that
 * modules.json may list. */
#include "lm/fields/fields.h"

#define LATE_INTERACTION "a setting of models that give a vector for each token"
#define ONE_STREAM "a module that reads or writes something else than the text's one vector"

static const pli_file_field rows[] = {
    HONOURED("Transformer", "the model itself, which comes first", .scope = "modules"),
    HONOURED("Pooling", "from the tokens' vectors to one; it comes second", .scope = "modules"),
    HONOURED("LogitScore", "a language model's score; it comes second", .scope = "modules"),
    HONOURED("Dense", "a linear layer and an activation", .scope = "modules"),
    HONOURED("LayerNorm", "of the text's vector", .scope = "modules"),
    HONOURED("Normalize", "to a length of 1", .scope = "modules"),
    HONOURED("Dropout", "in training only", .scope = "modules"),
    REFUSED("*", "any other type of module", .scope = "modules"),

    HONOURED("model_type", "SentenceTransformer or CrossEncoder", .scope = "model"),
    HONOURED("prompts", "texts to put before each input, by name", .scope = "model"),
    HONOURED("default_prompt_name", "the prompt to use if none is asked for", .scope = "model"),
    HONOURED("truncate_dim", "how many of an embedding's values to keep", .scope = "model"),
    HONOURED("activation_fn", "what a CrossEncoder applies to its logits", .scope = "model"),
    NO_EFFECT("similarity_fn_name", "it says how to compare embeddings", .scope = "model"),
    NO_EFFECT("keep_in_fp32_modules", "results are always summed in f32", .scope = "model"),
    NO_EFFECT("*", "sentence-transformers ignores other keys too", .scope = "model"),

    HONOURED("max_seq_length", "the most tokens of a text", .scope = "Transformer"),
    HONOURED("do_lower_case", "lowers the text before it is tokenized", .scope = "Transformer"),
    HONOURED("transformer_task", "feature-extraction, sequence-classification or text-generation",
             .scope = "Transformer"),
    HONOURED("modality_config", "whether a text is put in the chat template",
             .scope = "Transformer"),
    HONOURED("module_output_name", "the usual one for that task", .scope = "Transformer"),
    NO_EFFECT("unpad_inputs", "nothing is ever padded", .scope = "Transformer"),
    NO_EFFECT("backend", "loading replaces it", .scope = "Transformer"),
    REFUSED("query_*", LATE_INTERACTION, .scope = "Transformer"),
    REFUSED("document_length", LATE_INTERACTION, .scope = "Transformer"),
    REFUSED("*_*args", "arguments for the model or its tokenizer", .scope = "Transformer"),
    REFUSED("tokenizer_name_or_path", "a tokenizer from elsewhere", .scope = "Transformer"),

    HONOURED("pooling_mode",
             "cls, max, mean, mean_sqrt_len_tokens, weightedmean or lasttoken, "
             "or a list of them",
             .scope = "Pooling"),
    HONOURED("pooling_mode_cls_token", "an older form", .scope = "Pooling"),
    HONOURED("pooling_mode_max_tokens", "an older form", .scope = "Pooling"),
    HONOURED("pooling_mode_mean_tokens", "an older form", .scope = "Pooling"),
    HONOURED("pooling_mode_mean_sqrt_len_tokens", "an older form", .scope = "Pooling"),
    HONOURED("pooling_mode_weightedmean_tokens", "an older form", .scope = "Pooling"),
    HONOURED("pooling_mode_lasttoken", "an older form", .scope = "Pooling"),
    HONOURED("include_prompt", "false leaves the prompt's tokens out", .scope = "Pooling"),
    NO_EFFECT("*embedding_dimension", "the model's width decides", .scope = "Pooling"),

    HONOURED("in_features", "the width of the vector before it", .scope = "Dense"),
    HONOURED("out_features", "the width of its result", .scope = "Dense"),
    HONOURED("bias", "whether the layer has one", .scope = "Dense"),
    HONOURED("activation_function", "Identity, Tanh, Sigmoid, ReLU, GELU or SiLU",
             .scope = "Dense"),
    HONOURED("use_residual", "adds the input to the result", .scope = "Dense"),
    REFUSED("module_input_name", ONE_STREAM, .scope = "Dense Normalize",
            .harmless = "sentence_embedding"),
    REFUSED("module_output_name", ONE_STREAM, .scope = "Dense",
            .harmless = "sentence_embedding scores"),
    REFUSED("module_output_name", ONE_STREAM, .scope = "Normalize",
            .harmless = "sentence_embedding"),
    NO_EFFECT("*", "sentence-transformers ignores other keys too", .scope = "Dense Normalize"),

    HONOURED("true_token_id", "the token whose logit is the score", .scope = "LogitScore"),
    HONOURED("false_token_id", "the token whose logit is subtracted", .scope = "LogitScore"),
    REFUSED("module_input_name", "other logits than the model's", .scope = "LogitScore",
            .harmless = "causal_logits"),

    HONOURED("dimension", "the width of the vector", .scope = "LayerNorm"),
    HONOURED("dropout", "its rate", .scope = "Dropout"),

    REFUSED("*", "an unknown setting, which sentence-transformers refuses too"),
};

const field_table sentence_fields = FIELD_TABLE("sentence", rows);
