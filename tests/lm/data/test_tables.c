/* Headers, quoting, and telling a file's format. */
#include "base/memory.h"
#include "support/entries.h"
#include "support/testing.h"

#include <string.h>

typedef struct {
    const char *name, *text;
    const char *wanted; /* all the rows or, if it has a "!", part of the refusal */
    pli_data_format format;
} example;

static void check(const example *examples, int count) {
    for (const example *each = examples; each < examples + count; each++) {
        const char *entries = entries_of(each->name, each->text, strlen(each->text),
                                         (pli_data_options){.format = each->format});
        if (strchr(each->wanted, '!'))
            assert_text_has(entries, each->wanted);
        else
            assert_string_equal(entries, each->wanted);
    }
}

#define CHECK(...) check((example[]){__VA_ARGS__}, COUNT_OF(((example[]){__VA_ARGS__})))
#define CASE(name, text, wanted) \
    { name, text, wanted, PLI_DATA_DEFAULT }

TEST(stray_quotes_never_join_rows) {
    static const char stray[] = "id\ttext\n1\t\"a\n2\tb\n3\t6\"\n";
    CHECK(
        CASE("a.tsv", stray, "!a.tsv:2: the quotes are ambiguous: these 3 lines"),
        CASE("a", stray, "!a:2: the quotes are ambiguous"),
        {"a.tsv", stray, "!a.tsv:2: the quotes are ambiguous", PLI_DATA_TSV},
        {"a.tsv", stray,
         "2:{'id':'1','text':'\\'a'} 3:{'id':'2','text':'b'} 4:{'id':'3','text':'6\\''} ",
         PLI_DATA_UNQUOTED},
        {"a.tsv", stray, "2:{'id':'1','text':'a\\n2\\tb\\n3\\t6'} ", PLI_DATA_CSV},
        CASE("a.tsv", "text\tn\n\"a\t1\n\nb\nc\"\t2", "!a.tsv:2: the quotes are ambiguous"),
        CASE("a.tsv", "text\n\"a\nb\"\n", "!a.tsv:2: the quotes are ambiguous"),
        CASE("a.csv", "id|text\n1|\"a\n2|b\"\n", "!a.csv:2: the quotes are ambiguous"),
        CASE("a.tsv", "id\ttext\n1\t\"a\n2\t\"\"\n3\tb\"\n", "!a.tsv:2: the quotes are ambiguous"),
        /* These can be read in one way only. */
        CASE("a.tsv", "id\ttext\n1\t\"a\nb\"\n", "2:{'id':'1','text':'a\\nb'} "),
        CASE("a.tsv", "id\ttext\n1\t\"\"\"a\n\tb\"\n", "2:{'id':'1','text':'\\'a\\n\\tb'} "),
        CASE("a.csv", "id,text\n1,\"a\nb,c\"\n", "2:{'id':'1','text':'a\\nb,c'} "));
    assert_text_has(entries_of("a.tsv", "text\n\"a\" b", 10, (pli_data_options){0}),
                    "--format unquoted");
}

TEST(a_title_is_not_the_header) {
    CHECK(
        CASE("a.csv", "Text,,\nid,text,label\n1,a,b\n", "3:{'id':'1','text':'a','label':'b'} "),
        CASE("a.csv", ",Text,\n,,\nid,text,label\n1,a,b\n", "4:{'id':'1','text':'a','label':'b'} "),
        CASE("a.csv", "Prompt;\nMay;\nid;text\n1;a\n", "4:{'id':'1','text':'a'} "),
        CASE("a.csv", "Text,2024,\nid,text,label\n1,a,b\n", "3:{'id':'1','text':'a','label':'b'} "),
        CASE("a", "Text\t\nid\ttext\n1\ta\n", "3:{'id':'1','text':'a'} "),
        CASE("a.csv", "Text\ntext\na\n", "3:{'Text':'a'} "),
        CASE("a.csv", "Notes\ntext\na\n", "3:{'text':'a'} "),
        CASE("a.csv", "Text,,\nid,body,label\n1,a,b\n", "!a.csv:2: the header is ambiguous"),
        CASE("a.csv", "Text\nid,body\n1,a\n", "!a.csv:1: the header is ambiguous"),
        CASE("a.csv", "Text\nMay\nid,text\n1,a\n", "!a.csv:1: the header is ambiguous"),
        CASE("a.csv", "Prompt\ntext\na\n", "!a.csv:1: the header is ambiguous"),
        CASE("a.csv", "Input,Output\nprompt,completion\nq,a\n",
             "!a.csv:1: the header is ambiguous"),
        CASE("a.csv", "text,May,final\nid,text,label\n1,a,b\n",
             "!a.csv:1: the header is ambiguous"),
        CASE("a.csv", "My notes\nFrom May\ntext\na\n", "4:{'text':'a'} "),
        CASE("a.csv", "May\ntext\na\nJune\ntext\nb\n", "!a.csv:5: the header is repeated here"),
        CASE("a.csv", "Text,Report\nid,text\n1,a\n", "!a.csv:1: the header is ambiguous"));
}

TEST(markdown_around_a_table_is_no_row) {
    CHECK(CASE("a.csv", "```csv\ntext\na\n```\n", "3:{'text':'a'} "),
          CASE("a", "```csv\ntext\na\n```", "3:{'text':'a'} "),
          CASE("a.csv", "Here:\n\n```\nid,text\n1,a\n```\n\n", "5:{'id':'1','text':'a'} "),
          CASE("a.csv", "```\ntext\n``a\n\"```\"\n```\n", "3:{'text':'``a'} 4:{'text':'```'} "),
          CASE("a.csv", "text\n```\n", "2:{'text':'```'} "),
          CASE("a.md", "```\n{\"a\"}\n```\n", "1:'```' 2:'{\\'a\\'}' 3:'```' "),
          CASE("a.csv", "```\ntext\na\n```\nEnjoy\n", "!a.csv:5: text follows the Markdown fence"),
          CASE("a", "```json\n{\"text\": \"a\"}\n```\n", "2:{'text':'a'} "),
          CASE("a.json", "```\n[\"a\"]\n```\nEnjoy", "!a.json:4: not valid JSON"),
          CASE("a", "| id | text |\n|---|:-:|\n| 1 | a |\n", "!a:2: this is a Markdown table"));
}

TEST(a_row_of_data_is_not_the_header) {
    CHECK(CASE("a.csv", "id,kind,body\n1,text,a\n2,image,b\n", "!a.csv:1: the header"),
          CASE("a.csv", "By: me\n# May\ntext\na\n", "4:{'text':'a'} "),
          CASE("a.csv", "word\nprose\ntext\nverse\n", "!a.csv:1: the header"),
          CASE("a.csv", ",text\n0,text\n1,b\n", "2:{'':'0','text':'text'} 3:{'':'1','text':'b'} "),
          CASE("a.csv", "text,kind\na,text\n", "2:{'text':'a','kind':'text'} "),
          CASE("a.csv", "text\na\nb, text\n", "2:{'text':'a'} 3:{'text':'b, text'} "),
          CASE("a.csv", "text\na,b\nc,d\n", "2:{'text':'a,b'} 3:{'text':'c,d'} "));
}

TEST(rows_keep_their_lines) {
    CHECK(CASE("a.csv", "id,text\n\n1,\"a\nb\"\n,\nid,text\n2,c\n",
               "3:{'id':'1','text':'a\\nb'} 7:{'id':'2','text':'c'} "));
    assert_text_has(entries_warnings(), "skipped 1 row repeating the header, on line 6");
    CHECK(CASE("a.json", "[\n\"a\",\n\n\"b\"]", "2:'a' 4:'b' "),
          CASE("a.txt", "\na\r\r\nb", "2:'a' 4:'b' "));
}

TEST(a_format_is_plain_to_see_or_the_file_is_refused) {
    CHECK(CASE("a", "Well, well\nNo, no\n", "1:'Well, well' 2:'No, no' "));
    assert_string_equal(entries_warnings(), "");
    CHECK(
        CASE("a", "One\nWords, text, and so on\nTwo\n",
             "1:'One' 2:'Words, text, and so on' 3:'Two' "),
        CASE("a.txt", "id,text\n1,a\n", "2:{'id':'1','text':'a'} "),
        CASE("a.txt", "Words, text\na, b\n", "1:'Words, text' 2:'a, b' "),
        CASE("a.jsonl", "[\"q\", \"a\"]\n[\"r\", \"b\"]\n", "!a.jsonl:2: several lists of strings"),
        CASE("a", "left,right\na,b\n", "!a:1: this looks like a table"),
        CASE("a.txt", "left side\tright\na\tb\n", "!a.txt:1: this looks like a table"),
        {"a", "left,right\na,b\n", "1:'left,right' 2:'a,b' ", PLI_DATA_TEXT},
        CASE("a", "{'text': 'a'}\n", "!a:1: not valid JSON"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stray_quotes_never_join_rows),
        cmocka_unit_test(a_title_is_not_the_header),
        cmocka_unit_test(markdown_around_a_table_is_no_row),
        cmocka_unit_test(a_row_of_data_is_not_the_header),
        cmocka_unit_test(rows_keep_their_lines),
        cmocka_unit_test(a_format_is_plain_to_see_or_the_file_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
