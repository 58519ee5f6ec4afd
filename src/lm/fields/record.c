/* The fields of a data record. A scope says when a field is checked: see check_fields in
 * layouts/layout.c. The scope "kwargs" is for the keys of a record's chat_template_kwargs. */
#include "lm/fields/fields.h"

#define NAME_COLUMNS "; to leave it out, name the columns to read with --columns"
#define PREFERENCES \
    "training on preferences; to learn the chosen answers, use --columns prompt,chosen"
#define OTHER_MASK \
    "an unknown mask; if 1 marks a target, use --columns ids=input_ids,loss_mask=NAME"
#define BY_POSITION "targets chosen by position; use labels or completion_mask"
#define ARGUMENT "an argument of apply_chat_template, and no variable of the template"

static const pli_file_field rows[] = {
    HONOURED("messages", "a chat"),
    HONOURED("prompt", "a text or a list of messages, which is not learned"),
    HONOURED("completion", "what follows the prompt: a text, a number or a list of messages"),
    HONOURED("text", "a text"),
    HONOURED("ids", "token ids"),
    HONOURED("input_ids", "token ids, which replace any text beside them"),

    HONOURED("text_pair", "the second text for an encoder; other usual names are read too"),
    HONOURED("anchor", "a text to train an embedder on"),
    HONOURED("positive", "a text that matches the anchor"),
    HONOURED("negative*", "texts that do not"),

    HONOURED("conversations", "ShareGPT's messages"),
    HONOURED("conversation", "messages, if it is a list"),
    HONOURED("instruction", "Alpaca's turn of the user"),
    HONOURED("input", "follows the instruction on a new line"),
    HONOURED("context", "Dolly's name for the input"),
    HONOURED("output", "the answer to the instruction"),
    HONOURED("response", "Dolly's name for the output"),
    HONOURED("history", "the pairs of turns before the instruction"),
    HONOURED("system", "the first message of a chat that has no system message"),
    HONOURED("system_prompt", "another name for system"),
    HONOURED("tools", "given to the template"),
    HONOURED("functions", "OpenAI's older form of tools"),
    HONOURED("documents", "given to the template"),
    HONOURED("chat_template_kwargs", "variables for the template"),

    HONOURED("labels", "-100 marks an id that is no target; any other label must equal its id"),
    HONOURED("label_ids", "another name for labels"),
    HONOURED("completion_mask", "0 marks an id that is no target"),
    HONOURED("assistant_masks", "0 marks an id that is no target"),
    HONOURED("assistant_mask", "another name for assistant_masks"),
    HONOURED("assistant_tokens_mask", "another name for assistant_masks"),
    HONOURED("attention_mask", "0 marks padding, which is removed"),
    HONOURED("seq_lengths", "the sequences of a packed record, each of which becomes a record"),
    HONOURED("position_ids", "each 0 starts a sequence of a packed record"),
    HONOURED("response_mask", "another name for loss_mask"),
    REFUSED("loss_mask", "a mask beside messages; give each message a \"weight\"",
            .scope = "turns"),
    HONOURED("loss_mask", "0 marks an id that is no target"),
    REFUSED("shift_labels", "targets other than the ids; use labels", .scope = "ids"),
    REFUSED("weights", "a weight for each token", .scope = "ids"),
    REFUSED("loss_weight*", "a weight for each token", .scope = "ids turns", .harmless = "1"),
    REFUSED("loss_scale", "a weight for each token", .scope = "ids turns", .harmless = "1"),
    REFUSED("cu_seq*", "packing by offsets; use seq_lengths or position_ids", .scope = "ids"),
    REFUSED("pixel_values*", "images", .scope = "ids"),
    NO_EFFECT("special_tokens_mask", "only masked language models use it"),
    REFUSED("*mask*", OTHER_MASK, .scope = "unmasked_ids"),
    REFUSED("prompt_len*", BY_POSITION, .scope = "unmasked_ids", .harmless = "0"),
    REFUSED("answer_start*", BY_POSITION, .scope = "unmasked_ids", .harmless = "0"),
    HONOURED("token_type_ids", "which text of a pair each id is from, for an encoder"),
    NO_EFFECT("parallel_tool_calls", "it tells OpenAI's servers what to allow"),

    REFUSED("chosen", PREFERENCES, .scope = "ranked"),
    REFUSED("rejected", PREFERENCES, .scope = "ranked"),
    REFUSED("completions", "a completion in graded steps", .scope = "ranked"),
    REFUSED("label", "an answer to learn to avoid; remove such records", .scope = "unpaired",
            .harmless = "true"),
    REFUSED("image", "images" NAME_COLUMNS, .scope = "media"),
    REFUSED("images", "images" NAME_COLUMNS, .scope = "media"),
    REFUSED("video", "video" NAME_COLUMNS, .scope = "media"),
    REFUSED("videos", "video" NAME_COLUMNS, .scope = "media"),
    REFUSED("audio", "sound" NAME_COLUMNS, .scope = "media"),
    REFUSED("audios", "sound" NAME_COLUMNS, .scope = "media"),

    REFUSED("chat_template", ARGUMENT, .scope = "kwargs"),
    REFUSED("add_generation_prompt", ARGUMENT, .scope = "kwargs"),
    REFUSED("continue_final_message", ARGUMENT, .scope = "kwargs"),
    REFUSED("tokenize", ARGUMENT, .scope = "kwargs", .harmless = "true"),
    REFUSED("sanitize_control_tokens", ARGUMENT, .scope = "kwargs"),
    REFUSED("padding", ARGUMENT, .scope = "kwargs"),
    REFUSED("truncation", ARGUMENT, .scope = "kwargs"),
    REFUSED("tokenizer_kwargs", ARGUMENT, .scope = "kwargs"),
    NO_EFFECT("max_length", "it needs padding or truncation", .scope = "kwargs"),
    NO_EFFECT("return_*", "it changes the form of transformers' result", .scope = "kwargs"),
    HONOURED("*", "a variable of the template", .scope = "kwargs"),

    NO_EFFECT("*", "TRL ignores other columns too"),
};

const field_table record_fields = FIELD_TABLE("record", rows);
