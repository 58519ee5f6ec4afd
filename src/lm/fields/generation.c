/* The fields of generation_config.json, or of config.json in a folder without one. The scopes are
 * the ways of decoding: greedy, sampling and beams. A refusal leaves scoring and training alone. */
#include "lm/fields/fields.h"

#define SPECULATION "speculative decoding changes the speed alone"

static const pli_file_field rows[] = {
    HONOURED("max_length", "the most tokens, with the prompt"),
    HONOURED("max_new_tokens", "the most new tokens; it overrides max_length"),
    HONOURED("min_length", "no end token until there are this many, with the prompt"),
    HONOURED("min_new_tokens", "no end token until this many are new; it overrides min_length"),
    HONOURED("eos_token_id", "the end tokens; default: those of config.json"),
    HONOURED("stop_strings", "texts that end a result"),
    HONOURED("num_return_sequences", "results for each prompt: samples, or the best beams"),

    HONOURED("repetition_penalty", "discourages the tokens so far"),
    HONOURED("no_repeat_ngram_size", "no run of this many tokens occurs twice"),
    HONOURED("bad_words_ids", "runs of tokens that are never completed"),
    HONOURED("suppress_tokens", "tokens that are never chosen"),
    HONOURED("begin_suppress_tokens", "tokens that are not chosen first"),

    HONOURED("do_sample", "samples, or else is greedy; refused together with beams"),
    HONOURED("temperature", "divides the logits", .scope = "sampling"),
    HONOURED("top_k", "keeps the likeliest tokens", .scope = "sampling"),
    HONOURED("top_p", "keeps the likeliest tokens, up to this share", .scope = "sampling"),
    HONOURED("min_p", "drops tokens below this share of the likeliest", .scope = "sampling"),
    HONOURED("typical_p", "keeps the most typical tokens, up to this share", .scope = "sampling"),

    HONOURED("num_beams", "above 1, a beam search"),
    HONOURED("length_penalty", "the power of the length that divides a score", .scope = "beams"),
    HONOURED("early_stopping", "when a search is over", .scope = "beams"),

    REFUSED("max_time", "a result would depend on the machine's speed"),
    REFUSED("sequence_bias", "biases for runs of tokens"),
    REFUSED("encoder_repetition_penalty", "a reward for the prompt's tokens", .harmless = "1"),
    REFUSED("encoder_no_repeat_ngram_size", "a ban on the prompt's n-grams", .harmless = "0"),
    REFUSED("forced_bos_token_id", "a forced first token"),
    REFUSED("force_bos_token_to_be_generated", "a forced first token"),
    REFUSED("forced_eos_token_id", "a forced last token"),
    REFUSED("exponential_decay_length_penalty", "a growing reward for the end token"),
    REFUSED("guidance_scale", "classifier-free guidance", .harmless = "1"),
    REFUSED("token_healing", "choosing the prompt's last token anew"),
    REFUSED("watermarking_config", "watermarks"),
    REFUSED("constraints", "constrained beam search"),
    REFUSED("force_words_ids", "constrained beam search"),
    REFUSED("is_assistant", "a draft model stops when it is unsure"),
    REFUSED("assistant_ensemble_weight", "speculation that mixes in the draft's probabilities"),
    REFUSED("cache_implementation", "a quantised KV cache",
            .harmless = "dynamic dynamic_full offloaded static offloaded_static sliding_window "
                        "hybrid hybrid_chunked offloaded_hybrid offloaded_hybrid_chunked paged"),
    REFUSED("penalty_alpha", "contrastive search", .scope = "greedy", .harmless = "0"),
    REFUSED("dola_layers", "contrasting layers", .scope = "greedy sampling"),
    REFUSED("top_h", "a limit on the entropy", .scope = "sampling"),
    REFUSED("epsilon_cutoff", "epsilon sampling", .scope = "sampling", .harmless = "0"),
    REFUSED("eta_cutoff", "eta sampling", .scope = "sampling", .harmless = "0"),
    REFUSED("num_beam_groups", "diverse beam search", .scope = "beams", .harmless = "1"),
    REFUSED("renormalize_logits", "scores normalised after the bans", .scope = "beams"),

    /* These two come from GGUF files. */
    REFUSED("xtc_probability", "excluding top choices", .scope = "sampling", .harmless = "0"),
    REFUSED("mirostat", "Mirostat sampling", .scope = "sampling", .harmless = "0"),

    NO_EFFECT("diversity_penalty", "it needs num_beam_groups"),
    NO_EFFECT("remove_invalid_values", "logits that are not finite are an error"),
    NO_EFFECT("pad_token_id", "nothing is padded"),
    NO_EFFECT("bos_token_id", "it stands for an empty prompt, which is an error"),
    NO_EFFECT("decoder_start_token_id", "it is for models with an encoder"),
    NO_EFFECT("output_*", "it adds to what is returned, and changes no token"),
    NO_EFFECT("return_dict_in_generate", "it changes no token"),
    NO_EFFECT("use_cache", "it changes the speed alone"),
    NO_EFFECT("cache_config", "it needs a cache_implementation"),
    NO_EFFECT("max_cache_len", "the cache grows as needed"),
    NO_EFFECT("low_memory", "it changes the memory alone"),
    NO_EFFECT("prefill_chunk_size", "it changes the memory alone"),
    NO_EFFECT("compile_config", "it changes the speed alone"),
    NO_EFFECT("disable_compile", "it changes the speed alone"),
    NO_EFFECT("continuous_batching_config", "it changes the speed alone"),
    NO_EFFECT("use_mtp", SPECULATION),
    NO_EFFECT("speculation_type", SPECULATION),
    NO_EFFECT("num_assistant_tokens", SPECULATION),
    NO_EFFECT("num_assistant_tokens_schedule", SPECULATION),
    NO_EFFECT("assistant_confidence_threshold", SPECULATION),
    NO_EFFECT("assistant_early_exit", SPECULATION),
    NO_EFFECT("assistant_lookbehind", SPECULATION),
    NO_EFFECT("target_lookbehind", SPECULATION),
    NO_EFFECT("prompt_lookup_num_tokens", SPECULATION),
    NO_EFFECT("max_matching_ngram_size", SPECULATION),
    NO_EFFECT("transformers_version", "it says who wrote the file"),
    NO_EFFECT("_from_model_config", "it says where the settings came from"),
    NO_EFFECT("_commit_hash", "it says where the settings came from"),
};

const field_table generation_fields = FIELD_TABLE("generation", rows);
