/* The fields of tokenizer_config.json and special_tokens_map.json. added_tokens.json has only
 * tokens. A refusal leaves a model to run on ids. */
#include "lm/fields/fields.h"

#define PADDING "nothing is padded or cut unless an option asks for it"
#define OVERRIDDEN "transformers takes it from the folder, whatever this says"
#define UNREAD "transformers 5 does not read it"
#define FRAME "beside a tokenizer.json, its post_processor decides, as in transformers 5"

static const pli_file_field rows[] = {
    HONOURED("tokenizer_class",
             "the class's steps and special tokens; see docs/reference/tokenizers.md"),
    HONOURED("add_prefix_space", "a space before the text, in the classes that read it"),
    HONOURED("legacy", "LlamaTokenizer puts a space after special tokens too"),
    HONOURED("fix_mistral_regex", "mends the rule for words of Mistral's larger tokenizers"),
    HONOURED("added_tokens_decoder", "more tokens, and other flags for those of tokenizer.json"),
    HONOURED("split_special_tokens", "the text of a special token is ordinary text"),
    HONOURED("additional_special_tokens", "special tokens, added if they are new"),
    HONOURED("extra_special_tokens", "special tokens, added if they are new"),
    HONOURED("model_specific_special_tokens", "special tokens, added if they are new"),
    HONOURED("extra_ids", "how many sentinel tokens T5Tokenizer has"),
    HONOURED("do_lower_case", "WordPiece's classes put the text in lower case"),
    HONOURED("strip_accents", "WordPiece's classes drop accents; by default, with do_lower_case"),
    HONOURED("tokenize_chinese_chars", "WordPiece's classes make each CJK ideograph a word"),
    HONOURED("model_max_length", "the longest input of an encoder"),
    HONOURED("max_len", "the older name of model_max_length"),
    HONOURED("truncation_side", "the end of a text that is cut when an option asks for it"),
    HONOURED("model_input_names", "token types are all 0 unless it has token_type_ids"),
    HONOURED("clean_up_tokenization_spaces",
             "decoding drops spaces before punctuation, except for BPE"),
    HONOURED("chat_template", "renders chats"),
    NO_EFFECT("add_bos_token", FRAME),
    NO_EFFECT("add_eos_token", FRAME),
    HONOURED("*_token", "a special token, added if it is new, and a variable of the template"),

    REFUSED("auto_map", "a tokenizer with Python code of its own"),
    REFUSED("init_inputs", "arguments of the class's constructor"),
    REFUSED("fast_tokenizer_files", "other files in place of tokenizer.json"),
    REFUSED("post_processor", "it belongs in tokenizer.json"),
    REFUSED("tokenizer_object", "it stands in for tokenizer.json"),
    REFUSED("sanitize_control_tokens", "special tokens in messages as ordinary text"),
    REFUSED("clean_up_tokenization_spaces_for_bpe_*", "dropping spaces before punctuation"),

    NO_EFFECT("chat_control_tokens", "it needs sanitize_control_tokens"),
    NO_EFFECT("use_default_system_prompt", "only a chat template adds a system prompt"),
    NO_EFFECT("response_template", "it parses answers, and changes no token"),
    NO_EFFECT("response_schema", "it parses answers, and changes no token"),
    NO_EFFECT("errors", "bytes that are not UTF-8 always decode as U+FFFD"),
    NO_EFFECT("trim_offsets", "it changes only offsets"),
    NO_EFFECT("max_length", PADDING),
    NO_EFFECT("stride", PADDING),
    NO_EFFECT("*truncation*", PADDING),
    NO_EFFECT("*padding*", PADDING),
    NO_EFFECT("pad_to_multiple_of", PADDING),
    NO_EFFECT("pad_token_type_id", PADDING),
    NO_EFFECT("processor_class", "it is for images and sound"),
    NO_EFFECT("do_basic_tokenize", UNREAD),
    NO_EFFECT("never_split", UNREAD),
    NO_EFFECT("sp_model_kwargs", UNREAD),
    NO_EFFECT("unk_id", "that of the class or of tokenizer.json is used"),
    NO_EFFECT("vocab", "that of tokenizer.json is used"),
    NO_EFFECT("merges", "those of tokenizer.json are used"),
    NO_EFFECT("*_file", OVERRIDDEN),
    NO_EFFECT("name_or_path", OVERRIDDEN),
    NO_EFFECT("is_local", OVERRIDDEN),
    NO_EFFECT("local_files_only", OVERRIDDEN),
    NO_EFFECT("backend", "it says what wrote the file"),
    NO_EFFECT("files_loaded", "it says what wrote the file"),
    NO_EFFECT("verbose", "it is for logging"),
};

const field_table tokenizer_fields = FIELD_TABLE("tokenizer", rows);
