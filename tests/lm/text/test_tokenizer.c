/* The tokenizer on small files, whose right ids can be worked out by reading them. */
#include "support/testing.h"

#include "base/file.h"
#include "base/memory.h"
#include "pliant_lm.h"

#include <pthread.h>
#include <string.h>
#include <time.h>

#define BYTE_LEVEL TEST_DATA "/tokenizers/byte_level.json"
#define BYTE_FALLBACK TEST_DATA "/tokenizers/byte_fallback.json"
#define BAD "\uFFFD"

/* ---- Making tokenizers. JSON is written with ' for ". ---- */

#define LETTERS "'vocab':{'a':0,'b':1,'c':2,'ab':3,'bc':4,'aa':5,'abc':6,'?':7,' ':8,'-':9,'_':10}"
#define MODEL(rest) "'model':{" LETTERS "," rest "}"
#define WITH(section) "{" section "," MODEL("'merges':[]") "}"
#define SPLIT(regex) "{'type':'Split','behavior':'Isolated','pattern':{'Regex':'" regex "'}}"

static pli_tokenizer *try_json(const char *json) {
    const char *folder = testing_folder();
    char *copy = mem_copy_string(json);
    for (char *quote = copy; (quote = strchr(quote, '\''));) *quote = '"';
    testing_write(folder, "tokenizer.json", copy, strlen(copy));
    mem_free(copy);
    return pli_tokenizer_load(folder);
}

static pli_tokenizer *load(const char *path_or_json) {
    pli_tokenizer *tokenizer =
        path_or_json[0] == '{' ? try_json(path_or_json) : pli_tokenizer_load(path_or_json);
    assert_made(tokenizer);
    return tokenizer;
}

/* ---- Encoding ---- */

static void assert_tokens(const pli_tokens *tokens, const char *expected) {
    text_buffer shown = {0};
    for (size_t i = 0; i < tokens->count; i++)
        text_printf(&shown, i ? " %d" : "%d", tokens->ids[i]);
    assert_string_equal(text_string(&shown), expected);
    text_free(&shown);
}

static void check_ids(const char *source, const char *text, size_t length, const char *expected) {
    pli_tokenizer *tokenizer = load(source);
    pli_tokens tokens = {0};
    assert_ok(pli_tokenizer_encode(tokenizer, text, length, false, &tokens));
    assert_tokens(&tokens, expected);
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
}

#define assert_ids(source, literal, ids) check_ids(source, literal, sizeof(literal) - 1, ids)

TEST(byte_level_text) {
    assert_ids(BYTE_LEVEL, "", "");
    assert_ids(BYTE_LEVEL, "ab ab's 12", "16 17 18 6 4 5");
    assert_ids(BYTE_LEVEL, "a   ab\n", "0 20 17 7");
    assert_ids(BYTE_LEVEL, "A€", "9 10 11 12");
    assert_ids(BYTE_LEVEL, "ée\u0301", "21 21");
    assert_ids(BYTE_LEVEL, "a\0b", "0 8 1");
    assert_ids(BYTE_LEVEL, "a<bos>b<a tool>", "0 24 1 25");
}

TEST(byte_fallback_text) {
    assert_ids(BYTE_FALLBACK, "", "");
    assert_ids(BYTE_FALLBACK, "ab ab", "10 10");
    assert_ids(BYTE_FALLBACK, " ab<s>ab", "6 10 1 10");
    assert_ids(BYTE_FALLBACK, "A€xyb", "6 2 3 4 5 0 8");
    assert_ids(BYTE_FALLBACK, "\0😀", "6 11 12");
}

TEST(truncation_and_padding_are_ignored) {
    assert_ids(WITH("'truncation':{'max_length':2}"), "abc", "0 1 2");
    assert_ids(WITH("'padding':{'strategy':{'Fixed':8}}"), "abc", "0 1 2");
}

TEST(merges_go_by_rank_in_either_spelling) {
    assert_ids("{" MODEL("'merges':['b c','a b','a a']") "}", "abcabaaa", "0 4 3 5 0");
    assert_ids("{" MODEL("'merges':[['b','c'],['a','b'],['a','a']]") "}", "abcabaaa", "0 4 3 5 0");
    assert_ids("{" MODEL("'merges':['a b','b c','ab c']") "}", "abc", "6");
    assert_ids("{" MODEL("'merges':['a b'],'ignore_merges':true") "}", "abc", "6");
    assert_ids("{" MODEL("'merges':['a b'],'ignore_merges':true") "}", "abcc", "3 2 2");
}

TEST(unknown_characters) {
    assert_ids("{" MODEL("'merges':['a b']") "}", "axyb", "3");
    assert_ids("{" MODEL("'merges':[],'unk_token':'?'") "}", "axyb", "0 7 7 1");
    assert_ids("{" MODEL("'merges':[],'unk_token':'?','fuse_unk':true") "}", "axybz", "0 7 1 7");

    pli_tokenizer *tokenizer = load("{" MODEL("'merges':[],'unk_token':'<gone>'") "}");
    pli_tokens tokens = {0};
    assert_int_equal(pli_tokenizer_encode(tokenizer, "ax", 2, false, &tokens), PLI_ERROR_FORMAT);
    assert_error_has("U+0078", "<gone>");
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
}

#define ADDED(flags) "'added_tokens':[{'id':11,'content':'cc'," flags "}]"
#define LOWERCASE "'normalizer':{'type':'Lowercase'},"

TEST(added_tokens) {
    assert_ids(WITH(ADDED("'lstrip':true")), "a \u2003 cc b", "0 11 8 1");
    assert_ids(WITH(ADDED("'rstrip':true")), "a cc  b", "0 8 11 1");
    assert_ids(WITH(ADDED("'single_word':true")), "cc-acc cc_", "11 9 0 2 2 8 2 2 10");
    assert_ids(WITH(LOWERCASE ADDED("'normalized':true")), "CCcc", "11 11");
    assert_ids(WITH(LOWERCASE ADDED("'normalized':false")), "CCcc", "2 2 11");
    assert_ids(WITH("'added_tokens':[{'id':3,'content':'ab'},{'id':11,'content':'abca'},"
                    "{'id':12,'content':'bcab'}]"),
               "abcababc", "11 1 3 2");
}

#define NORMALIZER(stage) WITH("'normalizer':{'type':" stage "}")

TEST(normalizers) {
    assert_ids(NORMALIZER("'NFD'"), "áｂ", "0");
    assert_ids(NORMALIZER("'NFKD'"), "áｂ", "0 1");
    assert_ids(NORMALIZER("'NFKC'"), "a\u0301ｂ", "1");
    assert_ids(NORMALIZER("'Strip','strip_left':false,'strip_right':true"), " a  ", "8 0");
    assert_ids(NORMALIZER("'Replace','pattern':{'Regex':'c*'},'content':'-'"), "abcc", "9 0 9 1 9");
}

/* Metaspace then puts "_" (10) before each part, which shows the cuts. */
#define MARKED(stage)                                                 \
    WITH("'pre_tokenizer':{'type':'Sequence','pretokenizers':[" stage \
         ",{'type':'Metaspace','replacement':'_','split':false}]}")
#define AT_DASH(rest) MARKED("{'type':'Split','pattern':{'String':'-'},'behavior':" rest "}")

TEST(splitting) {
    assert_ids(AT_DASH("'Isolated'"), "a--b", "10 0 10 9 10 9 10 1");
    assert_ids(AT_DASH("'Removed'"), "a--b", "10 0 10 1");
    assert_ids(AT_DASH("'Removed','invert':true"), "a--b", "10 9 10 9");
    assert_ids(AT_DASH("'MergedWithPrevious'"), "a--b", "10 0 9 10 9 10 1");
    assert_ids(AT_DASH("'MergedWithNext'"), "a--b", "10 0 10 9 10 9 1");
    assert_ids(AT_DASH("'Contiguous'"), "a--b", "10 0 10 9 9 10 1");
    assert_ids(MARKED("{'type':'Digits'}"), "a1٣b", "10 0 10 10 1");
    assert_ids(MARKED("{'type':'Punctuation'}"), "a-?b", "10 0 10 9 10 7 10 1");
    assert_ids(MARKED("{'type':'Whitespace'}"), "a-? b", "10 0 10 9 7 10 1");
    assert_ids(MARKED("{'type':'WhitespaceSplit'}"), "a-? b", "10 0 9 7 10 1");
}

TEST(patterns_mean_what_they_do_in_oniguruma) {
    assert_ids(MARKED(SPLIT("\\\\s")), "a\u180Eb", "10 0 1");
    assert_ids(MARKED(SPLIT("[a[bc]]+")), "abc-", "10 0 1 2 10 9");
    assert_ids(MARKED(SPLIT("^b")), "ab\nba", "10 0 1 10 1 10 0");
    assert_ids(MARKED(SPLIT("\\\\p{Han}")), "a、b", "10 0 1");
    assert_ids(MARKED(SPLIT("\\\\u0061{,2}")), "aaa", "10 0 0 10 0");
}

#define METASPACE(scheme) \
    "'pre_tokenizer':{'type':'Metaspace','replacement':'_','prepend_scheme':'" scheme "'},"

TEST(metaspace_prefixes) {
    assert_ids(WITH(METASPACE("always") ADDED("'special':true")), "accb a", "10 0 11 10 1 10 0");
    assert_ids(WITH(METASPACE("first") ADDED("'special':true")), "accb a", "10 0 11 1 10 0");
    assert_ids(WITH(METASPACE("first") ADDED("'special':true")), " a", "10 0");
    assert_ids(WITH(METASPACE("never") ADDED("'special':true")), "accb a", "0 11 1 10 0");
    assert_ids(WITH(METASPACE("first") "'normalizer':{'type':'Strip'}"), " a", "0");
}

TEST(post_processing_appends_around_the_text) {
    pli_tokenizer *with_bos = load(BYTE_LEVEL);
    pli_tokenizer *with_both =
        load(WITH("'post_processor':{'type':'RobertaProcessing','cls':['-',9],'sep':['_',10]}"));
    pli_tokens tokens = {0};
    assert_ok(pli_tokenizer_encode(with_bos, "ab", 2, true, &tokens));
    assert_ok(pli_tokenizer_encode(with_bos, NULL, 0, true, &tokens));
    assert_ok(pli_tokenizer_encode(with_both, "c", 1, true, &tokens));
    assert_tokens(&tokens, "24 16 24 9 2 10");
    assert_ok(pli_tokens_append(&tokens, tokens.ids, tokens.count));
    assert_tokens(&tokens, "24 16 24 9 2 10 24 16 24 9 2 10");
    pli_tokens_free(&tokens);
    pli_tokenizer_free(with_bos);
    pli_tokenizer_free(with_both);
}

TEST(invalid_utf8_is_refused_with_its_offset) {
    static const char *const texts[] = {
        "aé\xFF",         "aé\x80",         "aé\xC0\x80",        "aé\xE2\x82",
        "aé\xED\xA0\x80", "aé\xE0\x9F\xBF", "aé\xF4\x90\x80\x80"};
    pli_tokenizer *tokenizer = load(BYTE_LEVEL);
    pli_tokens tokens = {0};
    for (int i = 0; i < COUNT_OF(texts); i++) {
        assert_int_equal(pli_tokenizer_encode(tokenizer, texts[i], strlen(texts[i]), true, &tokens),
                         PLI_ERROR_FORMAT);
        assert_error_has("invalid UTF-8 at byte 3");
        assert_int_equal(tokens.count, 0);
    }
    pli_tokenizer_free(tokenizer);
}

/* ---- Long texts, and threads ---- */

/* Encodes 2^18 repeats. Quadratic work would take minutes. */
static void check_long_text(const char *source, const char *unit, size_t expected_count) {
    pli_tokenizer *tokenizer = load(source);
    text_buffer text = {0};
    for (int i = 0; i < 1 << 18; i++) text_add(&text, unit);
    pli_tokens tokens = {0};
    clock_t start = clock();
    assert_ok(pli_tokenizer_encode(tokenizer, text.bytes, text.length, false, &tokens));
    assert_true(clock() - start < 10 * CLOCKS_PER_SEC);
    assert_int_equal(tokens.count, expected_count);
    pli_tokens_free(&tokens);
    text_free(&text);
    pli_tokenizer_free(tokenizer);
}

TEST(a_megabyte_in_one_word) {
    check_long_text(BYTE_LEVEL, "aaaa", 1 << 18);
    check_long_text(BYTE_LEVEL, "    ", 2 << 18);
    check_long_text(BYTE_LEVEL, "1212", 4 << 18);
    check_long_text(BYTE_FALLBACK, "abab", 2 << 18);
    check_long_text(NORMALIZER("'NFC'"), "\u0301\u0323", 0);
    check_long_text(MARKED(SPLIT("(?:a|bc?)+")), "abca", (4 << 18) + 1);
    check_long_text(WITH("'added_tokens':[{'id':8,'content':' ','lstrip':true,'rstrip':true}]"),
                    "    ", 1);
}

TEST(exponential_backtracking_is_cut_short) {
    pli_tokenizer *tokenizer = load(MARKED(SPLIT("(?:a|aa)+$")));
    char text[100] = {[99] = 'b'};
    memset(text, 'a', 99);
    pli_tokens tokens = {0};
    assert_int_equal(pli_tokenizer_encode(tokenizer, text, sizeof text, false, &tokens),
                     PLI_ERROR_UNSUPPORTED);
    assert_error_has("pattern", "limit");
    pli_tokenizer_free(tokenizer);
}

typedef struct {
    pthread_t thread;
    const pli_tokenizer *tokenizer;
    pli_tokens tokens;
} worker;

static void *encode_repeatedly(void *argument) {
    worker *self = argument;
    for (int i = 0; i < 500; i++)
        pli_tokenizer_encode(self->tokenizer, "ab é1", 6, true, &self->tokens);
    return NULL;
}

TEST(threads_share_a_tokenizer) {
    static const int32_t expected[] = {24, 16, 6, 21, 4};
    pli_tokenizer *tokenizer = load(BYTE_LEVEL);
    worker workers[4] = {0};
    for (int i = 0; i < COUNT_OF(workers); i++) {
        workers[i].tokenizer = tokenizer;
        assert_int_equal(pthread_create(&workers[i].thread, NULL, encode_repeatedly, &workers[i]),
                         0);
    }
    for (int i = 0; i < COUNT_OF(workers); i++) {
        pthread_join(workers[i].thread, NULL);
        assert_int_equal(workers[i].tokens.count, 500 * 5);
        for (size_t k = 0; k < 500; k++)
            assert_memory_equal(workers[i].tokens.ids + 5 * k, expected, sizeof expected);
        pli_tokens_free(&workers[i].tokens);
    }
    pli_tokenizer_free(tokenizer);
}

/* ---- Decoding ---- */

enum { FINISH = -1 };

static pli_status decode_step(pli_detokenizer *stream, int32_t id, text_buffer *shown) {
    const char *text;
    size_t length;
    pli_status status = id == FINISH ? pli_detokenizer_finish(stream, &text, &length)
                                     : pli_detokenizer_push(stream, id, &text, &length);
    if (status != PLI_OK) return status;
    assert_int_equal(strlen(text), length);
    text_printf(shown, "%s|", text);
    return PLI_OK;
}

/* `expected` has a bar after the text of each call. */
static void check_stream(const char *source, const char *expected, const int32_t *ids, int count) {
    pli_tokenizer *tokenizer = load(source);
    pli_detokenizer *stream = pli_detokenizer_new(tokenizer);
    text_buffer shown = {0};
    for (int i = 0; i < count; i++) assert_ok(decode_step(stream, ids[i], &shown));
    assert_string_equal(text_string(&shown), expected);
    text_free(&shown);
    pli_detokenizer_free(stream);
    pli_tokenizer_free(tokenizer);
}

#define assert_stream(source, expected, ...) \
    check_stream(source, expected, (int32_t[]){__VA_ARGS__}, COUNT_OF(((int32_t[]){__VA_ARGS__})))

TEST(bytes_wait_for_a_whole_character) {
    assert_stream(BYTE_LEVEL, "A|||€||", 9, 10, 11, 12, FINISH);
    assert_stream(BYTE_FALLBACK, "A|||€||", 2, 3, 4, 5, FINISH);
}

TEST(broken_characters_become_replacements) {
    assert_stream(BYTE_LEVEL, "||" BAD "A|" BAD "||" BAD "|", 10, 11, 9, 12, 10, FINISH);
    assert_stream(BYTE_FALLBACK, "||" BAD BAD "a||" BAD "|", 3, 4, 7, 3, FINISH);
}

TEST(special_and_unknown_ids_give_no_text) {
    assert_stream(BYTE_LEVEL, "||||€|<a tool>|", 10, 24, 11, INT32_MAX, 12, 25);
}

#define DECODER(stages) WITH("'decoder':{'type':'Sequence','decoders':[" stages "]}")

TEST(decoders) {
    assert_stream(BYTE_FALLBACK, "|ab| ab||ab|", 1, 10, 10, FINISH, 10);
    assert_stream(WITH("'decoder':null"), "a| bc|", 0, 4);
    assert_stream(DECODER("{'type':'Metaspace','replacement':'a'}"), "b| b|", 3, 3);
    assert_stream(DECODER("{'type':'Strip','content':'a','start':1,'stop':0}"), "a|b|", 5, 3);
    assert_stream(DECODER("{'type':'Fuse'},{'type':'Strip','content':'a','start':1,'stop':1}"),
                  "b||ab|a||", 3, 0, 1, 5, FINISH);
}

TEST(a_nul_is_decoded_and_a_negative_id_is_refused) {
    pli_tokenizer *tokenizer = load(BYTE_LEVEL);
    pli_detokenizer *stream = pli_detokenizer_new(tokenizer);
    const char *text;
    size_t length;
    assert_ok(pli_detokenizer_push(stream, 8, &text, &length));
    assert_int_equal(length, 1);
    assert_memory_equal(text, "\0", 2);
    assert_int_equal(pli_detokenizer_push(stream, -7, &text, &length), PLI_ERROR_ARGUMENT);
    assert_error_has("-7");
    pli_detokenizer_free(stream);
    pli_tokenizer_free(tokenizer);
}

/* ---- Bad files ---- */

static void check_refused(pli_status status, const char *json, const char *cause) {
    assert_null(try_json(json));
    assert_error_has("tokenizer.json: ", cause);
    assert_int_equal(pli_last_status(), status);
}

#define assert_damaged(json, cause) check_refused(PLI_ERROR_FORMAT, json, cause)
#define assert_unsupported(json, cause) check_refused(PLI_ERROR_UNSUPPORTED, json, cause)

TEST(damaged_files_name_the_cause) {
    assert_null(pli_tokenizer_load(testing_folder()));
    assert_error_has("tokenizer.json", "No such file");
    assert_damaged("", "empty");
    assert_damaged("[]", "a JSON object");
    assert_damaged("{}", "model: it is missing");
    assert_damaged("{\xFF}", "invalid UTF-8 at byte 1");
    assert_damaged("{'model':{'vocab':{\n'a':0,\n'b':1}\n oops", "line 4: invalid JSON");
    assert_damaged("{'model':{'vocab':{\n'a':0,\n'b", "line 3: expected the end of a string, but");
    assert_damaged("{'model':{'vocab':{'\\ud83d':0},'merges':[]}}", "a valid escape");
    assert_damaged("{'model':{'vocab':{'a':-1},'merges':[]}}", "a token id");
    assert_damaged("{'model':{'vocab':{'a':0,'b':0},'merges':[]}}", "both have id 0");
    assert_damaged("{'model':{'vocab':[],'merges':[]}}", "\"vocab\" must be an object");
    assert_damaged("{" MODEL("'merges':['a b','c a']") "}", "merge 2: \"ca\" is not in");
    assert_damaged("{" MODEL("'merges':['ab']") "}", "two tokens");
    assert_damaged("{" MODEL("'merges':[['a','b','c']]") "}", "a pair");
    assert_damaged(WITH(ADDED("'lstrip':1")), "entry 1: \"lstrip\" must be true or false");
    assert_damaged(NORMALIZER("'Prepend'"), "normalizer: Prepend: \"prepend\" is missing");
    assert_damaged(WITH("'normalizer':7"), "normalizer: \"type\" is missing");
    assert_damaged(DECODER("{'type':'Metaspace','replacement':''}"), "one character");
    assert_damaged(WITH("'post_processor':{'type':'TemplateProcessing',"
                        "'single':[{'SpecialToken':{'id':'<s>'}}]}"),
                   "\"<s>\" is not in");
}

TEST(unimplemented_settings_are_refused_by_name) {
    assert_unsupported("{'model':{'type':'WordLevel','vocab':{'a':0}}}", "WordLevel");
    assert_unsupported("{'model':{'vocab':{'a':99999999999},'merges':[]}}", "above 4194303");
    assert_unsupported("{" MODEL("'merges':[],'dropout':0.1") "}", "dropout");
    assert_unsupported("{" MODEL("'merges':[],'end_of_word_suffix':'</w>'") "}", "end_of_word");
    assert_unsupported(NORMALIZER("'Nmt'"), "normalizer: type \"Nmt\"");
    assert_unsupported(MARKED("{'type':'UnicodeScripts'}"), "UnicodeScripts");
    assert_unsupported(AT_DASH("'Sideways'"), "behavior \"Sideways\"");
    assert_unsupported(MARKED(SPLIT("a{1,3}+")), "{1,3}+ is not supported");
    assert_unsupported(MARKED(SPLIT("[a&&b]")), "&& is not supported");
    assert_unsupported(MARKED(SPLIT("\\\\h")), "\\h is not supported");
    assert_unsupported(MARKED(SPLIT("(a")), "pattern \"(a\": cannot compile");
    assert_unsupported(DECODER("{'type':'CTC'}"), "CTC");
    assert_unsupported(DECODER("{'type':'Fuse'},{'type':'ByteLevel'}"), "joins tokens");
}

/* Each byte in turn ends the file, or is swapped for punctuation. */
static void damage_every_byte(const char *source) {
    static const char swaps[] = "\"\\{}[],:0 ";
    text_buffer file = {0};
    assert_ok(file_read(source, &file));
    const char *folder = testing_folder();
    for (size_t i = 0; file.bytes[i + 1]; i++) {
        assert_null(pli_tokenizer_load(testing_write(folder, "cut.json", file.bytes, i)));
        assert_error_has("cut.json: ");
        char original = file.bytes[i];
        file.bytes[i] = swaps[i % (sizeof swaps - 1)];
        const char *path = testing_write(folder, "swapped.json", file.bytes, file.length);
        file.bytes[i] = original;
        pli_tokenizer *tokenizer = pli_tokenizer_load(path);
        if (!tokenizer) assert_error_has("swapped.json: ");
        pli_tokenizer_free(tokenizer);
    }
    text_free(&file);
}

TEST(damage_anywhere_is_survived) {
    damage_every_byte(BYTE_LEVEL);
    damage_every_byte(BYTE_FALLBACK);
}

/* ---- Running out of memory ---- */

/* Checks that a call failed if and only if its allocation did, and says whether it did. */
static bool ran_out(bool succeeded) {
    bool allocation_failed = mem_fail_after(-1) < 0;
    assert_true(succeeded != allocation_failed);
    if (allocation_failed) assert_int_equal(pli_last_status(), PLI_ERROR_MEMORY);
    return allocation_failed;
}

/* Gives the text's pieces as `check_stream` shows them, with each call's nth allocation failing. */
static void decode_despite_failure(const pli_tokenizer *tokenizer, const pli_tokens *tokens,
                                   int64_t nth, const char *expected) {
    pli_detokenizer *stream = pli_detokenizer_new(tokenizer);
    text_buffer shown = {0};
    text_printf(&shown, "%100s", ""); /* room, so that only the library allocates below */
    text_truncate(&shown, 0);
    for (size_t i = 0; i < tokens->count; i++) {
        mem_fail_after(nth);
        if (ran_out(decode_step(stream, tokens->ids[i], &shown) == PLI_OK))
            assert_ok(decode_step(stream, tokens->ids[i], &shown));
    }
    assert_string_equal(text_string(&shown), expected);
    text_free(&shown);
    pli_detokenizer_free(stream);
}

static void fail_each_allocation(const char *path, const char *text, const char *ids,
                                 const char *pieces) {
    pli_tokenizer *tokenizer;
    int64_t nth = 0;
    do {
        mem_fail_after(nth++);
        tokenizer = pli_tokenizer_load(path);
    } while (ran_out(tokenizer != NULL));
    assert_true(nth > 5);

    pli_tokens tokens = {0};
    for (nth = 0;; nth++) {
        mem_fail_after(nth);
        if (!ran_out(pli_tokenizer_encode(tokenizer, text, strlen(text), true, &tokens) == PLI_OK))
            break;
        assert_int_equal(tokens.count, 0);
        pli_tokens_free(&tokens);
    }
    assert_tokens(&tokens, ids);

    mem_fail_after(0);
    assert_true(ran_out(pli_detokenizer_new(tokenizer) != NULL));
    for (nth = 0; nth < 8; nth++) decode_despite_failure(tokenizer, &tokens, nth, pieces);
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
}

/* Long enough to be merged a rank at a time. "aa aa" ranks before the merge that makes "aa". */
TEST(a_long_word_survives_failed_allocations) {
    pli_tokenizer *tokenizer = load("{'model':{'vocab':{'a':0,'aa':1,'aaaa':2,'aaa':3},"
                                    "'merges':['aa aa','a a','aa a']}}");
    char text[4 * 100 + 3];
    memset(text, 'a', sizeof text);
    pli_tokens tokens = {0};
    int64_t nth = 0;
    do {
        pli_tokens_free(&tokens);
        mem_fail_after(nth++);
    } while (ran_out(pli_tokenizer_encode(tokenizer, text, sizeof text, false, &tokens) == PLI_OK));
    assert_int_equal(tokens.count, 101);
    for (size_t i = 0; i < tokens.count; i++) assert_int_equal(tokens.ids[i], i < 100 ? 2 : 3);
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
}

TEST(each_allocation_may_fail) {
    fail_each_allocation(BYTE_LEVEL, "€ ab<a tool>e\u0301", "24 10 11 12 17 25 21",
                         "|||€| ab|<a tool>|é|");
    fail_each_allocation(BYTE_FALLBACK, "ab€ ab", "1 10 3 4 5 10", "|ab|||€| ab|");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(byte_level_text),
        cmocka_unit_test(byte_fallback_text),
        cmocka_unit_test(truncation_and_padding_are_ignored),
        cmocka_unit_test(merges_go_by_rank_in_either_spelling),
        cmocka_unit_test(unknown_characters),
        cmocka_unit_test(added_tokens),
        cmocka_unit_test(normalizers),
        cmocka_unit_test(splitting),
        cmocka_unit_test(patterns_mean_what_they_do_in_oniguruma),
        cmocka_unit_test(metaspace_prefixes),
        cmocka_unit_test(post_processing_appends_around_the_text),
        cmocka_unit_test(invalid_utf8_is_refused_with_its_offset),
        cmocka_unit_test(a_megabyte_in_one_word),
        cmocka_unit_test(exponential_backtracking_is_cut_short),
        cmocka_unit_test(threads_share_a_tokenizer),
        cmocka_unit_test(bytes_wait_for_a_whole_character),
        cmocka_unit_test(broken_characters_become_replacements),
        cmocka_unit_test(special_and_unknown_ids_give_no_text),
        cmocka_unit_test(decoders),
        cmocka_unit_test(a_nul_is_decoded_and_a_negative_id_is_refused),
        cmocka_unit_test(damaged_files_name_the_cause),
        cmocka_unit_test(unimplemented_settings_are_refused_by_name),
        cmocka_unit_test(damage_anywhere_is_survived),
        cmocka_unit_test(a_long_word_survives_failed_allocations),
        cmocka_unit_test(each_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
