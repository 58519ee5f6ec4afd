/* WordPiece, Unigram, the precompiled normalizer and pairs, on files small enough to work out by
 * hand. tests/peers compares large ones with `tokenizers`. */
#include "support/testing.h"

#include "base/memory.h"
#include "base/text.h"
#include "pliant_lm.h"
#include "support/tiny_model.h"

#include <nettle/base64.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* ---- Making tokenizers. JSON is written with ' for ". ---- */

static void put(const char *folder, const char *name, const char *json) {
    if (!json) return;
    char *copy = mem_copy_string(json);
    for (char *quote = copy; (quote = strchr(quote, '\''));) *quote = '"';
    testing_write(folder, name, copy, strlen(copy));
    mem_free(copy);
}

/* `file` is a tokenizer.json if it starts with a brace, and otherwise a vocab.txt. */
static const char *folder_with(const char *file, const char *settings) {
    const char *folder = testing_folder();
    put(folder, file[0] == '{' ? "tokenizer.json" : "vocab.txt", file);
    put(folder, "tokenizer_config.json", settings);
    return folder;
}

static pli_tokenizer *load(const char *file, const char *settings) {
    pli_tokenizer *tokenizer = pli_tokenizer_load(folder_with(file, settings));
    assert_made(tokenizer);
    return tokenizer;
}

static void assert_refused(const char *file, const char *settings, const char *cause) {
    assert_null(pli_tokenizer_load(folder_with(file, settings)));
    assert_error_has(cause);
}

static void assert_tokens(const pli_tokens *tokens, const char *expected) {
    text_buffer shown = {0};
    for (size_t i = 0; i < tokens->count; i++)
        text_printf(&shown, i ? " %d" : "%d", tokens->ids[i]);
    assert_string_equal(text_string(&shown), expected);
    text_free(&shown);
}

static void assert_ids(const char *file, const char *settings, const char *text, const char *ids) {
    pli_tokenizer *tokenizer = load(file, settings);
    pli_tokens tokens = {0};
    assert_ok(pli_tokenizer_encode(tokenizer, text, strlen(text), false, &tokens));
    assert_tokens(&tokens, ids);
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
}

/* ---- WordPiece ---- */

/* The ids are 0 to 4, then a 5, b 6, ab 7, ##a 8, ##b 9, ##ba 10, A 11, é 12, e 13, 中 14, . 15. */
static const char lines[] = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"
                            "a\r\nb \nab\n##a\n##b\n##ba\nA\né\ne\n中\n.";

TEST(wordpiece_takes_the_longest_token_or_gives_up_the_word) {
    assert_ids(lines, NULL, "abba aab\tb", "7 10 5 8 9 6");
    assert_ids(lines, NULL, "abx ab", "1 7");
    assert_ids(lines, NULL, "a.b$[MASK]a", "5 15 6 1 4 5");
    assert_ids(lines, NULL, "a\x01\u200Bb\u00A0b\uFFFD", "7 6");
#define LIMITED(rest)                                                           \
    "{'model':{'vocab':{'?':0,'é':1,'+é':2},'continuing_subword_prefix':'+'," \
    "'max_input_chars_per_word':2," rest "}}"
    assert_ids(LIMITED("'unk_token':'?'"), NULL, "éé", "1 2");
    assert_ids(LIMITED("'unk_token':'?'"), NULL, "ééé", "0");

    pli_tokenizer *tokenizer = load(LIMITED("'unk_token':'<gone>'"), NULL);
    pli_tokens tokens = {0};
    assert_int_equal(pli_tokenizer_encode(tokenizer, "éx", 3, false, &tokens), PLI_ERROR_FORMAT);
    assert_error_has("\"éx\"", "<gone>");
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
}

TEST(the_settings_choose_the_normalizer) {
    assert_ids(lines, NULL, "A É a中", "5 13 5 14");
    assert_ids(lines, "{'do_lower_case':false}", "A é", "11 12");
    assert_ids(lines, "{'do_lower_case':false,'strip_accents':true}", "A é", "11 13");
    assert_ids(lines, "{'strip_accents':false,'tokenize_chinese_chars':false}", "É a中", "12 1");
    assert_refused(lines, "{'tokenizer_class':'BertJapaneseTokenizer'}", "BertJapaneseTokenizer");
    assert_refused(lines, "{'sep_token':null}", "sep_token is empty");
    assert_refused(lines, "{'truncation_side':'middle'}", "truncation_side");
    assert_refused("a\n\xFF", NULL, "vocab.txt: invalid UTF-8 at byte 2");
}

static void assert_framed(const pli_tokenizer *tokenizer, const char *ids) {
    assert_made(tokenizer);
    pli_tokens tokens = {0};
    assert_ok(pli_tokenizer_encode(tokenizer, "a", 1, true, &tokens));
    assert_tokens(&tokens, ids);
    pli_tokens_free(&tokens);
}

TEST(a_model_saves_its_vocab_txt_and_an_adapter_may_replace_it) {
    const char *folder = tiny_model_write((tiny_model){0}), *saved = testing_folder();
    assert_int_equal(unlink(tiny_path(folder, "tokenizer.json")), 0);
    put(folder, "vocab.txt", lines);
    put(folder, "tokenizer_config.json", "{'tokenizer_class':'BertTokenizer'}");
    pli_model *model = tiny_model_open(folder);
    assert_framed(pli_model_tokenizer(model), "2 5 3");
    assert_ok(pli_model_save(model, saved));
    pli_model_free(model);

    const char *adapter = folder_with("a\n[SEP]\n[CLS]", "{'tokenizer_class':'BertTokenizer'}");
    put(adapter, "adapter_config.json", "{}");
    for (int adapted = 0; adapted < 2; adapted++) {
        pli_tokenizer *tokenizer = pli_tokenizer_load_adapted(saved, adapted ? adapter : NULL);
        assert_framed(tokenizer, adapted ? "2 0 1" : "2 5 3");
        pli_tokenizer_free(tokenizer);
    }
}

static void assert_decoded(const char *file, const char *settings, const char *expected, int count,
                           const int32_t *ids) {
    pli_tokenizer *tokenizer = load(file, settings);
    pli_detokenizer *stream = pli_detokenizer_new(tokenizer);
    text_buffer shown = {0};
    for (int i = 0; i <= count; i++) {
        const char *text;
        size_t length;
        assert_ok(i < count ? pli_detokenizer_push(stream, ids[i], &text, &length)
                            : pli_detokenizer_finish(stream, &text, &length));
        text_printf(&shown, "%s|", text);
    }
    assert_string_equal(text_string(&shown), expected);
    text_free(&shown);
    pli_detokenizer_free(stream);
    pli_tokenizer_free(tokenizer);
}

TEST(decoding_joins_words_and_cleans_up) {
    assert_decoded(lines, NULL, "|##a|ba| b|.||", PLI_LIST_OF(int32_t, 2, 8, 10, 6, 15));
    const char *quoted = "{'model':{'vocab':[['it',0],['\\u0027',0],['s',0]]}}";
    assert_decoded(quoted, NULL, "it| '| s| '||", PLI_LIST_OF(int32_t, 0, 1, 2, 1));
    assert_decoded(quoted, "{'clean_up_tokenization_spaces':true}", "it||'s|| '|",
                   PLI_LIST_OF(int32_t, 0, 1, 2, 1));
}

/* ---- Unigram ---- */

#define PIECES                                                                       \
    "'vocab':[['?',0],['a',-2],['b',-2.0],['c',-20e-1],['ab',-3.5],['bc',-0.25E+1]," \
    "['aa',-4],['<0xC3>',0],['<0xA9>',0]]"
#define UNIGRAM(rest) "{'model':{" PIECES rest "}}"

TEST(unigram_finds_the_best_cut) {
    assert_ids(UNIGRAM(""), NULL, "abcab", "1 5 4");
    assert_ids(UNIGRAM(""), NULL, "aaa", "1 6");
    assert_ids(UNIGRAM(",'unk_id':0"), NULL, "xéaé?b", "0 1 0 2");
    assert_ids(UNIGRAM(",'unk_id':0,'byte_fallback':true"), NULL, "ééaéx", "7 8 7 8 1 0");

    pli_tokenizer *tokenizer = load(UNIGRAM(""), NULL);
    pli_tokens tokens = {0};
    assert_int_equal(pli_tokenizer_encode(tokenizer, "ax", 2, false, &tokens), PLI_ERROR_FORMAT);
    assert_error_has("U+0078", "unk_id");
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
}

TEST(damaged_models_name_the_cause) {
    assert_refused(UNIGRAM(",'unk_id':9"), NULL, "only 9 tokens");
    assert_refused(UNIGRAM(",'type':'BPE'"), NULL, "an object of tokens");
    assert_refused(UNIGRAM("," PIECES), NULL, "vocab: it appears twice");
    assert_refused("{'model':{'type':'Unigram','vocab':{'a':0}}}", NULL, "their scores");
    assert_refused("{'model':{'vocab':[['a']]}}", NULL, "a token and its score");
    assert_refused("{'model':{'vocab':[['a',1.]]}}", NULL, "expected a score");
    assert_refused("{'model':{'vocab':[['a',-1e400]]}}", NULL, "out of range");
    assert_refused("{'model':{'type':'WordPiece','vocab':{'a':0}}}", NULL, "max_input_chars");
    text_buffer file = {0};
    text_printf(&file, "a\n%04097d", 0);
    assert_refused(file.bytes, NULL, "token 1 is longer than 4096 bytes");
    text_free(&file);
}

static void assert_long_word(const char *file, const char *unit, size_t expected_count) {
    pli_tokenizer *tokenizer = load(file, NULL);
    text_buffer text = {0};
    while (text.length < 1 << 20) text_add(&text, unit);
    pli_tokens tokens = {0};
    assert_ok(pli_tokenizer_encode(tokenizer, text.bytes, text.length, false, &tokens));
    assert_int_equal(tokens.count, expected_count);
    pli_tokens_free(&tokens);
    text_free(&text);
    pli_tokenizer_free(tokenizer);
}

TEST(a_megabyte_in_one_word) {
    assert_long_word(lines, "a", 1);
    assert_long_word("{'model':{'vocab':{'a':0},'unk_token':'a','continuing_subword_prefix':'',"
                     "'max_input_chars_per_word':9999999}}",
                     "a", 1 << 20);
    assert_long_word(UNIGRAM(""), "a", 1 << 19);
    assert_long_word(UNIGRAM(",'unk_id':0"), "x", 1);
}

/* ---- The precompiled normalizer ---- */

enum { BLOCK = 256, BLOCKS = 8, HAS_VALUE = 1 << 8, OFFSET_SHIFT = 10 };

/* Each node has a block of its own for its children. The tests run on little-endian machines. */
typedef struct {
    uint32_t trie_bytes, units[BLOCKS * BLOCK];
    char replacements[8];
} test_charsmap;

static test_charsmap make_charsmap(void) {
    static const struct {
        const char *from;
        uint32_t to;
    } rules[] = {{"A", 0}, {"\x01", 1}, {"c\u0301", 2}};
    test_charsmap map = {sizeof map.units, {BLOCK << OFFSET_SHIFT}, "a\0bé"};
    uint32_t used = 2;
    for (int i = 0; i < COUNT_OF(rules); i++) {
        uint32_t children = BLOCK;
        for (const char *byte = rules[i].from; *byte; byte++) {
            uint32_t position = children ^ (uint8_t)*byte;
            children = BLOCK * used++;
            map.units[position] =
                (position ^ children) << OFFSET_SHIFT | (byte[1] ? 0 : HAS_VALUE) | (uint8_t)*byte;
        }
        map.units[children] = 1U << 31 | rules[i].to;
    }
    return map;
}

/* The file is valid until the next call. */
static const char *with_charsmap(const test_charsmap *map, size_t bytes) {
    static char base64[BASE64_ENCODE_RAW_LENGTH(sizeof *map)], file[sizeof base64 + 512];
    base64_encode_raw(base64, bytes, (const uint8_t *)map);
    snprintf(file, sizeof file,
             "{'normalizer':{'type':'Precompiled','precompiled_charsmap':'%.*s'},"
             "'model':{" PIECES ",'unk_id':0,'byte_fallback':true}}",
             (int)BASE64_ENCODE_RAW_LENGTH(bytes), base64);
    return file;
}

TEST(rules_apply_to_grapheme_clusters) {
    test_charsmap map = make_charsmap();
    const char *file = with_charsmap(&map, sizeof map);
    assert_ids(file, NULL, "cA\x01\x62", "3 4");
    assert_ids(file, NULL, "cc\u0301c", "3 2 7 8 3");
    /* A rule for a short cluster's start drops its marks, and a long cluster keeps them. */
    assert_ids(file, NULL, "A\u0301\u0301c", "1 3");
    assert_ids(file, NULL, "A\u0301\u0301\u0301c", "1 0 3");
    assert_long_word(file, "\u0301", 1);
}

TEST(a_damaged_charsmap_is_refused) {
    const test_charsmap sound = make_charsmap();
    test_charsmap map = sound;
    assert_refused(with_charsmap(&map, 3), NULL, "3 bytes do not hold a trie");
    assert_refused(with_charsmap(&map, sizeof map.units), NULL, "do not hold a trie");
    map.replacements[4] = 'x';
    assert_refused(with_charsmap(&map, sizeof map), NULL, "not UTF-8");
    const uint32_t bad_values[] = {4, sizeof map.replacements + 1}; /* inside é; past the end */
    for (int i = 0; i < COUNT_OF(bad_values); i++) {
        map = sound;
        map.units[2 * BLOCK] = 1U << 31 | bad_values[i];
        assert_refused(with_charsmap(&map, sizeof map), NULL, "points to no replacement");
    }
    map = sound;
    map.units[BLOCK + 'A'] |= 1U << 30;
    assert_refused(with_charsmap(&map, sizeof map), NULL, "node 321 of its trie");
    assert_refused("{'normalizer':{'type':'Precompiled','precompiled_charsmap':'*'},"
                   "'model':{" PIECES "}}",
                   NULL, "precompiled_charsmap: it is not Base64");
}

/* ---- Pairs ---- */

static pli_status encode_pair(const pli_tokenizer *tokenizer, const char *first, const char *second,
                              pli_pair_options options, pli_tokens lists[2], size_t *full_length) {
    options.size = sizeof options;
    return pli_tokenizer_encode_pair(tokenizer, first, strlen(first), second,
                                     second ? strlen(second) : 0, &options, &lists[0], &lists[1],
                                     full_length);
}

TEST(pairs_are_cut_longest_first) {
    static const struct {
        const char *settings, *first, *second;
        pli_pair_options options;
        const char *ids, *types;
        size_t full_length;
    } cases[] = {
        {NULL, "a", "b", {0}, "2 5 3 6 3", "0 0 0 1 1", 5},
        {NULL, "", "", {0}, "2 3 3", "0 0 1", 3},
        {NULL, "a b e", NULL, {.max_length = 4}, "2 5 6 3", "0 0 0 0", 5},
        {NULL, "a b e e", "b", {.max_length = 6}, "2 5 6 3 6 3", "0 0 0 0 1 1", 8},
        {NULL, "a b e", "b a", {.max_length = 6}, "2 5 6 3 6 3", "0 0 0 0 1 1", 8},
        {NULL, "a b", "b a", {.max_length = 6}, "2 5 3 6 5 3", "0 0 0 1 1 1", 7},
        {NULL, "a", "b", {.max_length = 3}, "2 3 3", "0 0 1", 5},
        {NULL, "a b", "b a", {.max_length = 2, .no_post_process = true}, "5 6", "0 1", 4},
        {"{'truncation_side':'left'}",
         "a b",
         "b e",
         {.max_length = 5},
         "2 6 3 13 3",
         "0 0 0 1 1",
         7},
        {"{'model_input_names':['input_ids']}", "a", "b", {0}, "2 5 3 6 3", "0 0 0 0 0", 5},
        {"{'do_lower_case':false}", "A[MASK]", NULL, {.lowercase = true}, "2 5 4 3", "0 0 0 0", 4},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        pli_tokenizer *tokenizer = load(lines, cases[i].settings);
        pli_tokens lists[2] = {0};
        size_t full_length;
        assert_ok(encode_pair(tokenizer, cases[i].first, cases[i].second, cases[i].options, lists,
                              &full_length));
        assert_tokens(&lists[0], cases[i].ids);
        assert_tokens(&lists[1], cases[i].types);
        assert_int_equal(full_length, cases[i].full_length);
        pli_tokens_free(&lists[0]);
        pli_tokens_free(&lists[1]);
        pli_tokenizer_free(tokenizer);
    }
}

TEST(a_refused_pair_leaves_the_lists_alone) {
    pli_tokenizer *bert = load(lines, "{'model_max_length':7}");
    pli_tokenizer *single = load("{'post_processor':{'type':'TemplateProcessing','single':"
                                 "[{'Sequence':{'id':'A'}}]},'model':{" PIECES "}}",
                                 NULL);
    assert_int_equal(pli_tokenizer_max_length(bert), 7);
    assert_int_equal(pli_tokenizer_max_length(single), 0);
    pli_tokens lists[2] = {0};
    pli_pair_options usual = {0}, too_short = {.max_length = 2};
    assert_ok(encode_pair(single, "a", NULL, usual, lists, NULL));
    assert_int_equal(encode_pair(single, "a", "b", usual, lists, NULL), PLI_ERROR_UNSUPPORTED);
    assert_error_has("\"pair\"");
    assert_int_equal(encode_pair(bert, "a", "b", too_short, lists, NULL), PLI_ERROR_ARGUMENT);
    assert_error_has("max_length is 2", "alone are 3");
    assert_int_equal(encode_pair(bert, "a", "b\xFF", usual, lists, NULL), PLI_ERROR_FORMAT);
    assert_error_has("the second text", "byte 1");
    assert_ok(pli_tokenizer_encode_pair(bert, "b", 1, NULL, 0, NULL, &lists[0], NULL, NULL));
    assert_tokens(&lists[0], "1 2 6 3");
    assert_tokens(&lists[1], "0");
    pli_tokens_free(&lists[0]);
    pli_tokens_free(&lists[1]);
    pli_tokenizer_free(bert);
    pli_tokenizer_free(single);
}

/* ---- Running out of memory ---- */

/* Checks that a call failed if and only if its allocation did, and says whether it did. */
static bool ran_out(bool succeeded) {
    bool allocation_failed = mem_fail_after(-1) < 0;
    assert_true(succeeded != allocation_failed);
    if (allocation_failed) assert_int_equal(pli_last_status(), PLI_ERROR_MEMORY);
    return allocation_failed;
}

static void fail_each_allocation(const char *folder, const char *ids) {
    pli_tokenizer *tokenizer;
    int64_t nth = 0;
    do {
        mem_fail_after(nth++);
        tokenizer = pli_tokenizer_load(folder);
    } while (ran_out(tokenizer != NULL));
    pli_tokens lists[2] = {0};
    nth = 0;
    do {
        assert_int_equal(lists[0].count + lists[1].count, 0);
        pli_tokens_free(&lists[0]);
        pli_tokens_free(&lists[1]);
        mem_fail_after(nth++);
    } while (
        ran_out(encode_pair(tokenizer, "Ab", "é", (pli_pair_options){0}, lists, NULL) == PLI_OK));
    assert_tokens(&lists[0], ids);
    pli_tokens_free(&lists[0]);
    pli_tokens_free(&lists[1]);
    pli_tokenizer_free(tokenizer);
}

TEST(each_allocation_may_fail) {
    test_charsmap map = make_charsmap();
    const char *unigram = with_charsmap(&map, sizeof map);
    fail_each_allocation(folder_with(lines, "{'do_lower_case':true}"), "2 7 3 13 3");
    fail_each_allocation(folder_with(unigram, NULL), "4 7 8");
    /* T5's unknown token is number 2, and its </s> is new. */
    fail_each_allocation(folder_with(unigram, "{'tokenizer_class':'T5Tokenizer','extra_ids':2}"),
                         "2 4 9 2 9");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wordpiece_takes_the_longest_token_or_gives_up_the_word),
        cmocka_unit_test(the_settings_choose_the_normalizer),
        cmocka_unit_test(a_model_saves_its_vocab_txt_and_an_adapter_may_replace_it),
        cmocka_unit_test(decoding_joins_words_and_cleans_up),
        cmocka_unit_test(unigram_finds_the_best_cut),
        cmocka_unit_test(damaged_models_name_the_cause),
        cmocka_unit_test(a_megabyte_in_one_word),
        cmocka_unit_test(rules_apply_to_grapheme_clusters),
        cmocka_unit_test(a_damaged_charsmap_is_refused),
        cmocka_unit_test(pairs_are_cut_longest_first),
        cmocka_unit_test(a_refused_pair_leaves_the_lists_alone),
        cmocka_unit_test(each_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
