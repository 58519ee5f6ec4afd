/* The table of pre-tokenizers, with the patterns of the original models' tokenizer.json. */
#include "lm/load/gguf/pretokenizers.h"

#include "base/memory.h"

#include <string.h>

#define ENDINGS "'s|'t|'re|'ve|'m|'ll|'d"
#define DIGIT "\\p{N}"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s+(?!\\S)|\\s+"
#define LINE_ENDS "\\s*[\\r\\n]+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"

#define GPT2_WORDS ENDINGS "| ?\\p{L}+| ?\\p{N}+|" SYMBOLS "|" SPACES

#define GPT4_WORDS(number) \
    "(?i:" ENDINGS ")|" LEAD "\\p{L}+|" number "|" SYMBOLS "[\\r\\n]*|" LINE_ENDS "|" SPACES

/* Combining marks stay with their letters. */
#define QWEN35_WORDS                                  \
    "(?i:" ENDINGS ")|" LEAD "[\\p{L}\\p{M}]+|" DIGIT \
    "| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" LINE_ENDS "|" SPACES

/* A capital letter starts a new word. */
#define CASED_WORDS(ending, number)                                                            \
    LEAD UPPER "*" LOWER "+" ending "|" LEAD UPPER "+" LOWER "*" ending "|" number "|" SYMBOLS \
               "[\\r\\n/]*|" LINE_ENDS "|" SPACES

static const gguf_pretokenizer rules[] = {
    {.names = {"gpt-2", "phi-2"}, .patterns = {GPT2_WORDS}},
    {.names = {"olmo", "mpt"}, .patterns = {GPT2_WORDS}, .nfc = true},
    {.names = {"smollm", "starcoder", "refact"}, .patterns = {DIGIT, GPT2_WORDS}},
    {.names = {"llama-bpe", "llama3", "llama-v3", "lfm2"},
     .patterns = {GPT4_WORDS(DIGIT "{1,3}")},
     .ignore_merges = true,
     .add_bos = true},
    {.names = {"dbrx", "smaug-bpe"}, .patterns = {GPT4_WORDS(DIGIT "{1,3}")}},
    {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {GPT4_WORDS(DIGIT)}, .nfc = true},
    {.names = {"qwen35"}, .patterns = {QWEN35_WORDS}, .nfc = true},
    {.names = {"tekken", "pixtral"},
     .patterns = {CASED_WORDS("", DIGIT)},
     .ignore_merges = true,
     .add_bos = true},
    {.names = {"gpt-4o"}, .patterns = {CASED_WORDS("(?i:" ENDINGS ")?", DIGIT "{1,3}")}},
    {.names = {"deepseek-coder"},
     .patterns = {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+",
                  "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+", DIGIT}},
    /* llama.cpp's own rule, for a file that names none. */
    {.names = {"default"},
     .patterns = {"[\\p{P}$+<=>^~|]+", GPT2_WORDS, DIGIT "+", "[0-9][0-9][0-9]"}},
};

const gguf_pretokenizer *gguf_pretokenizer_find(const char *name) {
    for (const gguf_pretokenizer *rule = rules; rule < rules + COUNT_OF(rules); rule++)
        for (int i = 0; i < COUNT_OF(rule->names) && rule->names[i]; i++)
            if (strcmp(rule->names[i], name) == 0) return rule;
    return NULL;
}

void gguf_pretokenizer_list(text_buffer *out) {
    for (const gguf_pretokenizer *rule = rules; rule < rules + COUNT_OF(rules); rule++)
        for (int i = 0; i < COUNT_OF(rule->names) && rule->names[i]; i++)
            text_printf(out, "%s%s", i || rule > rules ? ", " : "", rule->names[i]);
}
