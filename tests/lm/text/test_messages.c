/* Messages in templates: their weights and forms, what a template loses, and long chats. */
#include "base/scalar.h"
#include "lm/record_fixtures.h"
#include "lm/text/chat/token_offsets.h"

#define LOOP(body)                                                                                 \
    "{% for m in messages %}{{ m.role[0] }}:" body "{% endfor %}{{ 'a:' if add_generation_prompt " \
    "}}"
#define PLAIN LOOP("{{ m.content }}<end>")
#define CALLS(arguments)                                                             \
    LOOP("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}" arguments \
         "{% endfor %}<end>")
#define CALL(arguments) "'tool_calls': [{'function': {'name': 'f', 'arguments': " arguments "}}]"
#define PARTS "'content': [{'type': 'text', 'text': 'x'}, {'type': 'text', 'text': 'y'}]"
#define AS_TEXT "'{\\'k\\':1}'"

typedef struct {
    const char *template, *record, *wanted;
} chat_case;

static void assert_chats(const chat_case *cases, int count, reading how) {
    for (int i = 0; i < count; i++) {
        pli_tokenizer *tokenizer = pli_tokenizer_load(folder_with_template(cases[i].template));
        how.tokenizer = tokenizer;
        assert_reads(how, cases[i].record, cases[i].wanted);
        pli_tokenizer_free(tokenizer);
    }
}

#define ASSERT_LEARNS(cases) \
    assert_chats(cases, COUNT_OF(cases), (reading){.purpose = DATA_TO_LEARN})
#define TWO_ANSWERS(mark) CHAT(ASK "," ANSWER_WITH("'content': 'x', " mark) "," ASK "," ANSWER)
#define SECOND_ONLY " u:q<end>a:x<end>u:q<end>a:[a<end>]"
#define MARKED                                                                                 \
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>{% endgeneration %}{% " \
    "else %}{{ m.content }}<end>{% endif %}"

TEST(a_turn_with_no_weight_is_not_learned) {
    static const chat_case cases[] = {
        {PLAIN, TWO_ANSWERS("'weight': 0"), SECOND_ONLY},
        {PLAIN, TWO_ANSWERS("'train': false"), SECOND_ONLY},
        {PLAIN, TWO_ANSWERS("'loss': false"), SECOND_ONLY},
        {PLAIN, TWO_ANSWERS("'masked': true"), SECOND_ONLY},
        {PLAIN, TWO_ANSWERS("'weight': 1.0"), " u:q<end>a:[x<end>]u:q<end>a:[a<end>]"},
        {LOOP(MARKED), TWO_ANSWERS("'weight': 0"), SECOND_ONLY},
        {"{% for i in range(messages | length) %}{% set m = messages[i] %}{{ m.role[0] }}:" MARKED
         "{% endfor %}",
         TWO_ANSWERS("'weight': 0"), SECOND_ONLY},
        {PLAIN,
         "{'prompt': [" ASK "," ANSWER_WITH("'content': 'x'") "," ASK "], 'completion': 'a'}",
         SECOND_ONLY},
        {PLAIN, TWO_ANSWERS("'weight': 0.5"), "!message 2: \"weight\" is 0.5"},
        {PLAIN, CHAT("{'role': 'user', 'content': 'q', 'train': true}," ANSWER),
         "!only the assistant's"},
        {PLAIN, CHAT("{'from': 'alice', 'value': 'q'}"), "!\"from\" is \"alice\""},
    };
    ASSERT_LEARNS(cases);
}

TEST(each_template_gets_a_form_that_it_can_write) {
    static const chat_case cases[] = {
        {PLAIN, CHAT(ASK "," ANSWER_WITH(PARTS)), " u:q<end>a:[xy<end>]"},
        {LOOP("{{ m.content if m.content is string }}<end>"), CHAT(ASK "," ANSWER_WITH(PARTS)),
         " u:q<end>a:[xy<end>]"},
        {LOOP("{% for p in m.content %}{{ p.text }};{% endfor %}<end>"),
         CHAT("{'role': 'user', " PARTS "}," ANSWER_WITH(PARTS)), " u:x;y;<end>a:[x;y;<end>]"},
        {PLAIN, CHAT(ASK "," ANSWER_WITH("'content': null")), " u:q<end>a:[<end>]"},
        {LOOP("{{ m.content + '<end>' }}"), CHAT(ASK "," ANSWER_WITH("'content': null")),
         " u:q<end>a:[<end>]"},
        {PLAIN, CHAT(ASK "," ANSWER_WITH("'content': 2.50")), " u:q<end>a:[2.5<end>]"},
        {CALLS("{{ c.function.arguments | tojson }}"),
         CHAT(ASK "," ANSWER_WITH("'content': null, " CALL(AS_TEXT))),
         " u:q<end>a:[f{'k': 1}<end>]"},
        {CALLS("{{ '' + c.function.arguments }}"), CHAT(ASK "," ANSWER_WITH(CALL(AS_TEXT))),
         " u:q<end>a:[f{'k':1}<end>]"},
        {CALLS("{{ c.function.arguments.k }}k"),
         CHAT(ASK "," ANSWER_WITH("'function_call': {'name': 'f', 'arguments': " AS_TEXT
                                  "}") ", {'role': 'function', 'content': 'r'}"),
         " u:q<end>a:[f1k<end>]t:r<end>"},
        {CALLS("{{ c.function.arguments }}"),
         "{'conversations': [{'from': 'human', 'value': 'q'}, {'from': 'function_call', 'value': "
         "'{\\'name\\': \\'f\\', \\'arguments\\': {}}'}, {'from': 'observation', 'value': 'r'}]}",
         " u:q<end>a:[f{}<end>]t:r<end>"},
        {PLAIN, CHAT("{'role': 'user', 'content': [{'type': 'image_url'}]}," ANSWER),
         "!message 1: part 1 of its content is \"image_url\""},
        {PLAIN, CHAT("{'role': 'tool', 'content': [{'type': 'image'}]}," ANSWER), "!is \"image\""},
    };
    ASSERT_LEARNS(cases);
}

#define VARIABLES "{{ tools | tojson }}{{ documents | tojson }}{{ mood }}"
#define ASKED(rest) "{'messages': [" ASK "], " rest "}"

TEST(a_record_has_tools_documents_and_variables) {
    static const chat_case cases[] = {
        {VARIABLES, ASKED("'tools': '[{\\'a\\': 1}]'"), " [{'a': 1}]null"},
        {VARIABLES, ASKED("'tools': [" AS_TEXT "]"), " [{'k': 1}]null"},
        {VARIABLES, ASKED("'tools': [], 'documents': [{'text': 'd'}]"), " null[{'text': 'd'}]"},
        {VARIABLES, ASKED("'functions': [{'name': 'f'}]"),
         " [{'type': 'function', 'function': {'name': 'f'}}]null"},
        {VARIABLES,
         ASKED("'chat_template_kwargs': {'mood': 'm'}")
             ASKED("'chat_template_kwargs': {'mood': null}"),
         " nullnullm| nullnull"},
        {VARIABLES, ASKED("'tools': 'f'"), "!\"tools\" is not valid JSON"},
        {VARIABLES, ASKED("'tools': {'name': 'f'}"), "!\"tools\" must be a list"},
    };
    assert_chats(cases, COUNT_OF(cases), (reading){.purpose = DATA_TO_READ});
}

TEST(the_additional_template_is_for_chats_with_tools) {
    pli_tokenizer *tokenizer = pli_tokenizer_load(RECORDS);
    assert_reads((reading){.tokenizer = tokenizer}, ASKED("'tools': [{}]") ASKED("'tools': []"),
                 "<s>[{}]user=q<end>|<s>U:q<end>\n");
    pli_tokenizer_free(tokenizer);

    /* A broken one matters only to the chats that need it. */
    const char *folder = folder_with_template(NULL);
    put_text(folder, "tokenizer_config.json",
             "{\"chat_template\": [{\"name\": \"tool_use\", \"template\": \"{% x %}\"},"
             "{\"name\": \"default\", \"template\": \"d\"}]}");
    tokenizer = pli_tokenizer_load(folder);
    assert_reads((reading){.tokenizer = tokenizer}, CHAT(ASK), " d");
    assert_reads((reading){.tokenizer = tokenizer}, ASKED("'tools': [{}]"), "!the tag \"x\"");
    pli_tokenizer_free(tokenizer);
}

#define FORGETFUL LOOP("{{ m.content.split('</think>')[-1] }}<end>")
#define THINKS ANSWER_WITH("'content': '<think>T</think>A'")

TEST(a_template_may_not_lose_targets_unless_that_is_meant) {
    static const chat_case cases[] = {
        {FORGETFUL, CHAT(ASK "," THINKS), "!leaves out the reasoning of message 2"},
        {LOOP("{{ m.content }}"), CHAT(ASK "," ANSWER), "!no end-of-turn token"},
        {PLAIN, CHAT(ASK "," ANSWER_WITH("'content': '4', 'reasoning': '4'")), "!the reasoning of"},
        {PLAIN, CHAT(ASK "," ANSWER_WITH(CALL("{}"))), "!leaves out the tool calls"},
        {CALLS(""), CHAT(ASK "," ANSWER_WITH(CALL("{'k': 1}"))), "!leaves out the tool calls"},
        {LOOP("{{ m.content[:1] }}<end>"), CHAT(ASK "," ANSWER_WITH("'content': 'xy'")),
         "!the text of"},
        {LOOP("{% generation %}{{ m.content }}{% endgeneration %}<end>"), CHAT(ASK "," ANSWER),
         "!no end-of-turn"},
        {"{% for m in messages %}<s>{{ m.content }}\n{% endfor %}", CHAT(ASK "," ANSWER),
         "!no end-of-turn"},
        /* These lose nothing that is to be learned. */
        {FORGETFUL,
         CHAT(ASK "," ANSWER_WITH("'content': '<think>T</think>x', 'weight': 0") "," ASK
                                                                                 "," ANSWER),
         SECOND_ONLY},
        {FORGETFUL, CHAT(ASK "," ANSWER_WITH("'content': '<think>\\n</think>A'")),
         " u:q<end>a:[A<end>]"},
        {LOOP("{{ m.content | replace('<think>', '( ') | replace('</think>', ' )') }}<end>"),
         CHAT(ASK "," THINKS), " u:q<end>a:[( T )A<end>]"},
        {LOOP("{{ m.content }}") "{{ eos_token if not add_generation_prompt }}",
         CHAT(ASK "," ANSWER), " u:qa:[a</s>]"},
    };
    ASSERT_LEARNS(cases);
    const chat_case meant[] = {{cases[0].template, cases[0].record, " u:q<end>a:[A<end>]"},
                               {cases[1].template, cases[1].record, " u:qa:[a]"}};
    assert_chats(meant, COUNT_OF(meant), (reading){.purpose = DATA_TO_LEARN, .as_is = true});
}

#define SYSTEM(text) "{'role': 'system', 'content': '" text "'}"
#define RESULT(text) "{'role': 'tool', 'content': '" text "'}"
#define ONLY_IF(condition) \
    "{% for m in messages if " condition " %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"

TEST(a_template_may_not_lose_what_an_answer_depends_on) {
    static const chat_case cases[] = {
        /* As in Mistral's, the system message is written only before a final question. */
        {"{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}"
         "{{ m.content }}<end>{% endfor %}",
         CHAT(SYSTEM("a") "," ASK "," ANSWER), "!leaves out message 1, whose role is \"system\""},
        {ONLY_IF("m.role != 'tool'"), CHAT(ASK "," ANSWER "," RESULT("r") "," ANSWER),
         "!leaves out message 3"},
        {ONLY_IF("m.role != 'user'"), CHAT("{'role': 'user', " PARTS "}," ANSWER),
         "!leaves out message 1"},
        /* As in Gemma 4's, a tool's result is written inside the assistant's turn. */
        {"{% for m in messages %}{% if m.role != 'tool' %}{{ m.content }}{{ loop.nextitem.content "
         "if "
         "loop.nextitem and loop.nextitem.role == 'tool' }}<end>{% endif %}{% endfor %}",
         CHAT(ASK "," ANSWER "," RESULT("r") "," ANSWER), "!cannot tell which text is message 3"},
        /* These messages are escaped, moved, blank or after the last answer. */
        {LOOP("{{ m.content | tojson if m.role == 'tool' else m.content }}<end>"),
         CHAT(RESULT("r\\nr") "," ANSWER), " t:'r\\nr'<end>a:[a<end>]"},
        {"{{ messages[0].content | upper }}" ONLY_IF(
             "m.role != 'system'") "{{ 'a:' if add_generation_prompt }}",
         CHAT(SYSTEM("s") "," ASK "," ANSWER), " Su:q<end>a:[a<end>]"},
        {ONLY_IF("m.role == 'assistant'"), CHAT(SYSTEM(" ") "," ANSWER "," ASK), " [a:a<end>]"},
    };
    ASSERT_LEARNS(cases);
    const chat_case meant[] = {{cases[0].template, cases[0].record, " q<end>[a<end>]"}};
    assert_chats(meant, COUNT_OF(meant), (reading){.purpose = DATA_TO_LEARN, .as_is = true});
}

TEST(a_header_is_told_from_what_only_looks_like_it) {
    static const chat_case cases[] = {
        {LOOP("{{ m.content }}<end>"), CHAT(ASK "," ANSWER_WITH("'content': 'a:'")),
         " u:q<end>a:[a:<end>]"},
        {"{% for m in messages %}{{ 'default\\n' if loop.first }}{{ m.role[0] }}:{{ m.content "
         "}}<end>{% endfor %}"
         "{{ 'a:' if add_generation_prompt }}",
         CHAT(ANSWER), " default\na:[a<end>]"},
        {"{% for m in messages %}{{ m.content }}<end>{% endfor %}{{ '<think>' if "
         "add_generation_prompt }}",
         CHAT(ASK "," ANSWER_WITH("'content': '<t>'")), " q<end>[<t><end>]"},
    };
    ASSERT_LEARNS(cases);
}

/* With runs whose tokens depend on where they began, and no special token to start afresh at. */
static void write_text(text_buffer *out, int pieces) {
    static const char *const choices[] = {" b", "u", "e", "\n", "1", "111", " ", "     ", "x"};
    for (int i = 0; i < pieces; i++)
        text_add(out, choices[int_mod(random_bits(7, i), COUNT_OF(choices))]);
    for (int i = 0; i < 301; i++) text_add(out, "1");
    text_add(out, " blue");
}

TEST(finding_tokens_by_offset_is_exact_and_linear) {
    pli_tokenizer *tokenizer = pli_tokenizer_load(RECORDS);
    size_t costs[2];
    for (int run = 0; run < 2; run++) {
        text_buffer text = {0};
        pli_tokens all = {0}, prefix = {0};
        write_text(&text, run ? 8000 : 1000);
        assert_ok(pli_tokenizer_encode(tokenizer, text.bytes, text.length, false, &all));
        token_offsets offsets = {.tokenizer = tokenizer, .text = buffer_span(&text), .all = &all};
        for (size_t offset = 0, found; offset <= text.length; offset += 7) {
            assert_ok(tokens_before(&offsets, offset, true, &found));
            if (run) continue;
            size_t same = prefix.count = 0;
            assert_ok(pli_tokenizer_encode(tokenizer, text.bytes, offset, false, &prefix));
            while (same < prefix.count && prefix.ids[same] == all.ids[same]) same++;
            assert_int_equal(found, same + (same < prefix.count));
        }
        costs[run] = offsets.encoded_bytes / text.length;
        token_offsets_free(&offsets);
        pli_tokens_free(&all);
        pli_tokens_free(&prefix);
        text_free(&text);
    }
    assert_true(costs[1] <= costs[0] + 2); /* for each byte */
    pli_tokenizer_free(tokenizer);
}

TEST(a_chat_may_have_thousands_of_messages) {
    text_buffer record = {0}, wanted = {0};
    text_add(&record, "{'messages': [" ASK);
    text_add(&wanted, " u:q<end>");
    for (int i = 0; i < 2500; i++) {
        text_printf(&record, "," ANSWER_WITH("'content': '%d', 'weight': %d") "," ASK, i, i % 2);
        text_printf(&wanted, i % 2 ? "a:[%d<end>]u:q<end>" : "a:%d<end>u:q<end>", i);
    }
    text_add(&record, "]}");
    const chat_case cases[] = {{PLAIN, record.bytes, wanted.bytes}};
    ASSERT_LEARNS(cases);
    text_free(&record);
    text_free(&wanted);
}

TEST(each_failed_allocation_is_an_error) {
    static const char *const records[] = {
        "{'messages': [" ASK
        "," ANSWER_WITH(PARTS ", " CALL(AS_TEXT)) "], 'system': 's', 'documents': '[]'}",
        "{'instruction': 'q', 'output': 1, 'history': [['b', 'c']], 'functions': [" AS_TEXT "]}",
        "{'prompt': 'a', 'completion': 'b'}", "{'ids': [7, 8], 'labels': '[7, 8]'}"};
    pli_tokenizer *tokenizer = pli_tokenizer_load(RECORDS);
    for (int i = 0; i < COUNT_OF(records); i++) {
        text_buffer json = {0}, wanted = {0}, found = {0};
        for (const char *at = records[i]; *at; at++) text_append(&json, *at == '\'' ? "\"" : at, 1);
        for (int64_t count = -1, left = -1; left < 0; count++) {
            pli_data *data = pli_data_new();
            assert_ok(pli_data_add_json(data, json.bytes, json.length));
            const pli_record *record;
            mem_fail_after(count);
            pli_status status = pli_data_next_with_targets(data, tokenizer, &record);
            left = mem_fail_after(-1);
            text_truncate(&found, 0);
            if (status == PLI_OK) spell(tokenizer, record, count < 0 ? &wanted : &found);
            if (status == PLI_OK && count >= 0) assert_string_equal(found.bytes, wanted.bytes);
            assert_true(status == PLI_OK || (status == PLI_ERROR_MEMORY && count >= 0));
            pli_data_free(data);
        }
        text_free(&json);
        text_free(&wanted);
        text_free(&found);
    }
    pli_tokenizer_free(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_turn_with_no_weight_is_not_learned),
        cmocka_unit_test(each_template_gets_a_form_that_it_can_write),
        cmocka_unit_test(a_record_has_tools_documents_and_variables),
        cmocka_unit_test(the_additional_template_is_for_chats_with_tools),
        cmocka_unit_test(a_template_may_not_lose_targets_unless_that_is_meant),
        cmocka_unit_test(a_template_may_not_lose_what_an_answer_depends_on),
        cmocka_unit_test(a_header_is_told_from_what_only_looks_like_it),
        cmocka_unit_test(finding_tokens_by_offset_is_exact_and_linear),
        cmocka_unit_test(a_chat_may_have_thousands_of_messages),
        cmocka_unit_test(each_failed_allocation_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
