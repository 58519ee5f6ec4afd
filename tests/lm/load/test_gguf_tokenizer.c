/* The tokenizers and chat templates of GGUF files. tests/peers compares larger ones. */
#include "base/memory.h"
#include "lm/load/gguf/gguf_model.h"
#include "support/gguf_text.h"
#include "support/testing.h"

#include <string.h>

static const char byte_level[] =
    "tokenizer.ggml.model str gpt2\ntokenizer.ggml.pre str gpt-2\n"
    "tokenizer.ggml.tokens str[] 1|2|12|a|Ġ|Ġa|\"|\\|aaa|<|end|>|<think>|[PAD11]|Ã|©\n"
    "tokenizer.ggml.token_type i32[] 1|1|1|1|1|1|1|1|1|3|4|5|1|1\n"
    "tokenizer.ggml.merges str[] 1 2|Ġ a\n"
    "tokenizer.ggml.bos_token_id u32 9\ntokenizer.ggml.eos_token_id u32 9\n";

static const char sentencepiece[] =
    "tokenizer.ggml.model str llama\n"
    "tokenizer.ggml.tokens str[] <unk>|<s>|</s>|<0x0A>|▁|a|b|c|ab|bc|▁▁|▁▁▁\n"
    "tokenizer.ggml.token_type i32[] 2|3|3|6|1|1|1|1|1|1|1|1\n"
    "tokenizer.ggml.scores f32[] 0|0|0|0|-9|-9|-9|-9|-2|-1|-99|-99\n";

static pli_tokenizer *load(const char *base, const char *edits) {
    return pli_tokenizer_load(gguf_text_write(testing_folder(), "x.gguf", base, edits));
}

static void check_ids(const char *base, const char *edits, const char *text, int count,
                      const int32_t *ids) {
    pli_tokenizer *tokenizer = load(base, edits);
    assert_made(tokenizer);
    pli_tokens tokens = {0};
    assert_ok(pli_tokenizer_encode(tokenizer, text, strlen(text), true, &tokens));
    assert_int_equal(tokens.count, count);
    assert_memory_equal(tokens.ids, ids, (size_t)count * sizeof *ids);
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
}
#define assert_ids(base, edits, text, ...) \
    check_ids(base, edits, text, PLI_LIST_OF(int32_t, __VA_ARGS__))

static void check_text(const char *base, const char *wanted, int count, const int32_t *ids) {
    pli_tokenizer *tokenizer = load(base, "");
    pli_detokenizer *stream = pli_detokenizer_new(tokenizer);
    text_buffer text = {0};
    for (int i = 0; i <= count; i++) {
        const char *piece;
        size_t length;
        assert_ok(i < count ? pli_detokenizer_push(stream, ids[i], &piece, &length)
                            : pli_detokenizer_finish(stream, &piece, &length));
        text_append(&text, piece, length);
    }
    assert_string_equal(text_string(&text), wanted);
    text_free(&text);
    pli_detokenizer_free(stream);
    pli_tokenizer_free(tokenizer);
}

TEST(the_pre_tokenizer_is_the_named_one) {
    assert_ids(byte_level, "", "12 a\"\\<think><|end|>", 2, 5, 6, 7, 10, 9);
    assert_ids(byte_level, "tokenizer.ggml.pre str smollm\n", "12 a", 0, 1, 5);
    assert_ids(byte_level, "", "aaa", 3, 3, 3);
    assert_ids(byte_level, "tokenizer.ggml.pre str llama-bpe\n", "aaa1112", 9, 8, 0, 0, 0, 1);
    assert_ids(byte_level, "tokenizer.ggml.pre str qwen2\n", "e\xCC\x81", 12, 13);
    check_text(byte_level, " a<think>é", PLI_LIST_OF(int32_t, 9, 5, 10, 11, 12, 13));
}

TEST(newer_pre_tokenizers) {
    assert_ids(byte_level, "tokenizer.ggml.pre str lfm2\n", "aaa1112", 9, 8, 0, 0, 0, 1);
    /* "Ì" and "±" spell the combining mark U+0331. */
#define MARKED(name)                                                         \
    "tokenizer.ggml.pre str " name                                           \
    "\ntokenizer.ggml.tokens str[] a|Ì|±|aÌ\ntokenizer.ggml.token_type\n" \
    "tokenizer.ggml.merges str[] a Ì\ntokenizer.ggml.bos_token_id\ntokenizer.ggml.eos_token_id\n"
    assert_ids(byte_level, MARKED("qwen2"), "a\u0331", 0, 1, 2);
    assert_ids(byte_level, MARKED("qwen35"), "a\u0331", 3, 2);
}

TEST(the_architecture_implies_what_the_file_leaves_out) {
#define SMAUG "tokenizer.ggml.pre str smaug-bpe\n"
    assert_ids(byte_level, SMAUG, "aaa", 3, 3, 3);
    assert_ids(byte_level, SMAUG "general.architecture str smollm3\n", "aaa", 8);
#define PHI3 "general.architecture str phi3\n"
    assert_ids(sentencepiece, "", " a</s>\nb<s>\nc", 1, 4, 5, 2, 3, 6, 1, 3, 7);
    assert_ids(sentencepiece, PHI3, " a</s>\nb<s>\nc", 1, 10, 5, 2, 4, 6, 1, 4, 3, 7);
}

TEST(bos_and_eos_are_added_as_the_file_says) {
    assert_ids(byte_level, "tokenizer.ggml.add_bos_token bool 1\n", "a", 9, 3);
    assert_ids(byte_level, "tokenizer.ggml.add_eos_token bool 1\n", "a", 3, 9);
    assert_ids(sentencepiece, "", "a", 1, 4, 5);
    assert_ids(sentencepiece, "tokenizer.ggml.add_bos_token bool 0\n", "a", 4, 5);
}

TEST(sentencepiece_merges_by_score) {
    assert_ids(sentencepiece, "", "abc\nxy</s>a", 1, 4, 5, 9, 3, 0, 2, 5);
    assert_ids(sentencepiece, "", "a    b", 1, 4, 5, 11, 4, 6);
    assert_ids(sentencepiece, "tokenizer.ggml.add_space_prefix bool 0\n", "a", 1, 5);
    assert_ids(sentencepiece, "tokenizer.ggml.scores f32[] 7|7|7|7|7|7|7|7|7|7|7|7\n", "abc", 1, 4,
               8, 7);
    check_text(sentencepiece, "ab\n c", PLI_LIST_OF(int32_t, 1, 4, 8, 3, 4, 7, 2));
}

TEST(the_chat_template_gets_the_special_tokens) {
    pli_tokenizer *tokenizer =
        load(sentencepiece,
             "tokenizer.chat_template str {{ bos_token }}\"{{ messages[0].content + eos_token }}\n"
             "tokenizer.chat_template.tool_use str {{ tools[0] }}\n");
    assert_made(tokenizer);
#define MESSAGES "\"messages\": [{\"role\": \"user\", \"content\": \"hi\"}]"
    const char *const chats[][2] = {{"{" MESSAGES "}", "<s>\"hi</s>"},
                                    {"{" MESSAGES ", \"tools\": [\"saw\"]}", "saw"}};
    for (int i = 0; i < COUNT_OF(chats); i++) {
        char *text = pli_tokenizer_render_chat(tokenizer, chats[i][0], false, NULL);
        assert_made(text);
        assert_string_equal(text, chats[i][1]);
        pli_text_free(text);
    }
    pli_tokenizer_free(tokenizer);
}

/* The model still opens, for ids. */
TEST(a_tokenizer_that_cannot_be_run_is_refused_by_name) {
    static const char *const cases[][2] = {
        {"tokenizer.ggml.model\n", "has no tokenizer"},
        {"tokenizer.ggml.model str no_vocab\n", "has no tokenizer"},
        {"tokenizer.ggml.model str t5\n", "the tokenizer \"t5\""},
        {"tokenizer.ggml.model str gpt2\ntokenizer.ggml.pre str viking\n",
         "\"viking\" is not implemented; Pliant has gpt-2, "},
        {"tokenizer.ggml.model str gpt2\n", "tokenizer.ggml.merges is missing"},
        {"tokenizer.ggml.model str gpt2\ntokenizer.ggml.merges str[] a b|ab\n", "merge 2"},
        {"tokenizer.ggml.model str gpt2\ntokenizer.ggml.add_bos_token bool 1\n", "no id"},
        {"tokenizer.ggml.remove_extra_whitespaces bool 1\n", "remove_extra_whitespaces"},
        {"tokenizer.ggml.scores f32[] 1|2\n", "2 entries for 12 tokens"},
        {"tokenizer.ggml.tokens str[] a|\xFF\ntokenizer.ggml.token_type\n", "token 1 is not UTF-8"},
        {"tokenizer.chat_template str \xFF\n", "tokenizer.chat_template is not UTF-8"},
    };
    text_buffer base = {0};
    text_printf(&base, "%s%s", gguf_text_llama, sentencepiece);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *path = gguf_text_write(testing_folder(), "x.gguf", base.bytes, cases[i][0]);
        assert_null(pli_tokenizer_load(path));
        assert_error_has(path, cases[i][1]);
        gguf_model *model = gguf_model_open(&(model_files){.folder = path});
        assert_made(model);
        assert_int_equal(gguf_model_files(model)->held_count, 2);
        assert_int_not_equal(gguf_model_check_tokenizer(model), PLI_OK);
        assert_error_has(path, cases[i][1]);
        gguf_model_free(model);
    }
    text_free(&base);
}

/* A run of one letter can be cut anywhere, so the merges' bytes grow as the cube of the longest. */
TEST(a_vocabulary_cannot_imply_endless_merges) {
    text_buffer text = {0};
    char run[512];
    memset(run, 'a', sizeof run);
    text_add(&text, "tokenizer.ggml.model str llama\ntokenizer.ggml.tokens str[] b");
    for (int i = 1; i <= COUNT_OF(run); i++) text_printf(&text, "|%.*s", i, run);
    assert_null(load(text.bytes, ""));
    assert_error_has("limit of 16 MiB of merges");
    text_free(&text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_pre_tokenizer_is_the_named_one),
        cmocka_unit_test(newer_pre_tokenizers),
        cmocka_unit_test(the_architecture_implies_what_the_file_leaves_out),
        cmocka_unit_test(bos_and_eos_are_added_as_the_file_says),
        cmocka_unit_test(sentencepiece_merges_by_score),
        cmocka_unit_test(the_chat_template_gets_the_special_tokens),
        cmocka_unit_test(a_tokenizer_that_cannot_be_run_is_refused_by_name),
        cmocka_unit_test(a_vocabulary_cannot_imply_endless_merges),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
