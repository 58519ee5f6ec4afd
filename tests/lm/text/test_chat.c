/* Chats as records: their tokens, and which of those training learns. */
#include "base/text.h"
#include "lm/data/data.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TALK                                                                                    \
    "{\"messages\": [{\"role\": \"user\", \"content\": \"b\"}, {\"role\": \"assistant\", "      \
    "\"content\": \"c\"}, {\"role\": \"user\", \"content\": \"d\"}, {\"role\": \"assistant\", " \
    "\"content\": \"ef\"}]}"
#define PLAIN                                                                            \
    "{% for m in messages %}{{ m.role[0] }} {{ m.content }}{{ eos_token }} {% endfor %}" \
    "{{ 'a ' if add_generation_prompt }}"

static const char *folder_with(const char *template) {
    static const char settings[] =
        "{\"eos_token\": {\"content\": \"<eos>\"}, \"chat_template\": \"x\"}";
    const char *folder = tiny_model_write((tiny_model){0});
    testing_write(folder, "tokenizer_config.json", settings, strlen(settings));
    testing_write(folder, "chat_template.jinja", template, strlen(template));
    return folder;
}

static pli_data *one_record(const char *json, const pli_chat_options *chat) {
    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_json(data, json, strlen(json)));
    if (chat) assert_ok(pli_data_set_chat(data, chat));
    return data;
}

/* Spells the EOS as "$", and puts "^" before each target. A failure gives its message. */
static void assert_spells(const char *template, pli_data *data, data_purpose purpose,
                          const char *wanted) {
    pli_tokenizer *tokenizer = pli_tokenizer_load(folder_with(template));
    const pli_record *record;
    text_buffer out = {0};
    if (data_next(data, purpose, tokenizer, "", &record) != PLI_OK) assert_error_has(wanted);
    for (size_t i = 0; record && i < record->count; i++)
        text_printf(&out, "%s%c", purpose == DATA_TO_LEARN && record->targets[i] ? "^" : "",
                    "abcdefghijklmnopqrstuvwxyz??? ?$"[record->ids[i]]);
    if (record) assert_string_equal(text_string(&out), wanted);
    text_free(&out);
    pli_data_free(data);
    pli_tokenizer_free(tokenizer);
}

TEST(only_the_assistants_turns_are_targets) {
    static const char *const cases[][2] = {
        {PLAIN, "u b$ a ^c^$^ u d$ a ^e^f^$^ "},
        /* The last turn alone is written with reasoning. */
        {"{% for m in messages %}{{ m.role[0] }} {{ 't' if loop.last and m.role != 'user' }}"
         "{{ m.content }}<eos>{% endfor %}{{ 'a ' if add_generation_prompt }}",
         "u b$a ^c^$u d$a ^t^e^f^$"},
        /* There is no generation prompt. */
        {"{% for m in messages %}{{ 'i' ~ m.content ~ 'i' if m.role == 'user' else ' ' ~ m.content "
         "~ eos_token }}{% endfor %}",
         "ibi^ ^c^$idi^ ^e^f^$"},
        {"{% for m in messages %}{{ m.content }}{% generation %}<eos>{% endgeneration %}{% endfor "
         "%}",
         "b^$c^$d^$ef^$"},
        /* There is no loop over the messages as they are given. */
        {"{{ messages | map(attribute='content') | join('<eos>') }}<eos>", "b$^c^$d$^e^f^$"},
        {"{{ messages | map(attribute='content') | reverse | join }}",
         "cannot tell which text is message 2"},
        /* The header is written even when it is not asked for. */
        {"{% for m in messages %}{{ m.role[0] }} {{ m.content }}<eos>{% endfor %}a ",
         "u b$a ^c^$u d$a ^e^f^$a "},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        assert_spells(cases[i][0], one_record(TALK, NULL), DATA_TO_LEARN, cases[i][1]);
}

TEST(texts_become_turns) {
    const char *pair = "{\"prompt\": \"b\", \"completion\": \"c\"}";
    pli_chat_options chat = {sizeof chat, "z", "{\"eos_token\": \"\"}"},
                     bare = {.size = sizeof bare};
    assert_spells(PLAIN, one_record(pair, &bare), DATA_TO_LEARN, "u b$ a ^c^$^ ");
    assert_spells(PLAIN, one_record(pair, &chat), DATA_TO_CONTINUE, "s z u b a ");
    assert_spells(PLAIN, one_record("\"b\"", &bare), DATA_TO_LEARN, "no \"assistant\" turn");
    assert_spells(PLAIN, one_record(TALK, NULL), DATA_TO_READ, "u b$ a c$ u d$ a ef$ ");
    assert_spells(PLAIN, one_record("{\"messages\": [{\"from\": \"human\"}]}", NULL), DATA_TO_READ,
                  "message 1 needs a \"role\"");
    assert_spells("{% nope %}", one_record(TALK, NULL), DATA_TO_READ,
                  "chat_template.jinja: line 1");
    assert_spells("{% nope %}", one_record("\"ab\"", NULL), DATA_TO_READ, "ab");
}

TEST(a_folder_may_have_links_spaces_and_accents) {
    static const char *const names[] = {"config.json", "model.safetensors", "tokenizer.json",
                                        "tokenizer_config.json", "chat_template.jinja"};
    const char *source = folder_with(PLAIN);
    char folder[512], link[600];
    snprintf(folder, sizeof folder, "%s/mod\xC3\xA8le de test", testing_folder());
    assert_int_equal(mkdir(folder, 0700), 0);
    for (int i = 0; i < 5; i++) {
        snprintf(link, sizeof link, "%s/%s", folder, names[i]);
        assert_int_equal(symlink(tiny_path(source, names[i]), link), 0);
    }
    pli_model *linked = tiny_model_open(folder), *plain = tiny_model_open(source);
    tiny_scores found = tiny_score(linked, one_record(TALK, NULL), 1, 0);
    tiny_scores wanted = tiny_score(plain, one_record(TALK, NULL), 1, 0);
    assert_true(found.count == 20 && tiny_difference(&found, &wanted) == 0);
    pli_model_free(linked);
    pli_model_free(plain);
}

TEST(the_loss_is_that_of_the_targets) {
    static const int targets[] = {7, 8, 9, 17, 18, 19, 20};
    const char *folder = folder_with(PLAIN);
    for (int bucketed = 0; bucketed < 2; bucketed++) {
        pli_model *model = tiny_model_open(folder);
        tiny_scores scores = tiny_score(model, one_record(TALK, NULL), 1, 0);
        double wanted = 0;
        for (int i = 0; i < 7; i++) wanted -= scores.logprobs[targets[i] - 1] / 7;
        pli_batching batching = bucketed ? PLI_BATCHING_BUCKETS : PLI_BATCHING_RAGGED;
        tiny_run run = tiny_train(model, one_record(TALK, NULL),
                                  TINY_OPTIONS(.batching = batching, .batch_size = 1), 0);
        assert_ok(run.status);
        assert_int_equal(run.steps[0].tokens, 7);
        assert_true(fabs(run.steps[0].loss - wanted) < 1e-5);
        pli_model_free(model);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_assistants_turns_are_targets),
        cmocka_unit_test(texts_become_turns),
        cmocka_unit_test(a_folder_may_have_links_spaces_and_accents),
        cmocka_unit_test(the_loss_is_that_of_the_targets),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
