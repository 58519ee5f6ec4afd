/* Records spelled out as text, with the Llama 2 style tokenizer in tests/data/records. */
#ifndef PLIANT_TESTS_RECORD_FIXTURES_H
#define PLIANT_TESTS_RECORD_FIXTURES_H

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"
#include "lm/data/data.h"
#include "support/testing.h"

#include <string.h>

#define RECORDS TEST_DATA "/records"

/* JSON is written here with ' for ". */
#define ASK "{'role': 'user', 'content': 'q'}"
#define ANSWER "{'role': 'assistant', 'content': 'a'}"
#define ANSWER_WITH(fields) "{'role': 'assistant', " fields "}"
#define CHAT(messages) "{'messages': [" messages "]}"

typedef struct {
    const char *record, *wanted;
} record_case;

typedef struct {
    const pli_tokenizer *tokenizer;
    data_purpose purpose;
    const char *file, *columns; /* The file's name gives its format. */
    bool chat, as_is;
} reading;

static inline void put_text(const char *folder, const char *name, const char *text) {
    testing_write(folder, name, text, strlen(text));
}

/* A folder with that tokenizer. `template` may be NULL. */
static inline const char *folder_with_template(const char *template) {
    static const char *const names[] = {RECORDS "/tokenizer.json",
                                        RECORDS "/tokenizer_config.json"};
    const char *folder = testing_folder();
    for (int i = 0; i < COUNT_OF(names); i++) {
        text_buffer file = {0};
        assert_ok(file_read_within(names[i], 1, &file));
        put_text(folder, strrchr(names[i], '/') + 1, file.bytes);
        text_free(&file);
    }
    if (template) put_text(folder, "chat_template.jinja", template);
    return folder;
}

static inline pli_data *open_records(reading how, const char *records) {
    text_buffer text = {0};
    for (const char *at = records; *at; at++) text_append(&text, *at == '\'' ? "\"" : at, 1);
    const char *path =
        testing_write(testing_folder(), how.file ? how.file : "a.jsonl", text.bytes, text.length);
    text_free(&text);
    pli_data *data = pli_data_open(
        path, &(pli_data_options){.size = sizeof(pli_data_options), .columns = how.columns});
    assert_made(data);
    if (how.chat) assert_ok(pli_data_set_chat(data, NULL));
    if (how.as_is) assert_ok(pli_data_take_template_as_is(data));
    return data;
}

static inline void spell(const pli_tokenizer *tokenizer, const pli_record *record,
                         text_buffer *out) {
    pli_detokenizer *decoder = pli_detokenizer_new(tokenizer);
    pli_detokenizer_keep_special(decoder);
    for (size_t i = 0; i < record->count; i++) {
        bool target = record->targets && record->targets[i];
        const char *text;
        size_t length;
        assert_ok(pli_detokenizer_push(decoder, record->ids[i], &text, &length));
        if (target && (i == 0 || !record->targets[i - 1])) text_add(out, "[");
        for (; *text; text++) text_append(out, *text == '"' ? "'" : text, 1);
        if (target && (i + 1 == record->count || !record->targets[i + 1])) text_add(out, "]");
    }
    pli_detokenizer_free(decoder);
}

/* Targets are in brackets, and "|" parts records. After "!" comes some of a refusal. */
static inline void assert_reads(reading how, const char *records, const char *wanted) {
    pli_data *data = open_records(how, records);
    text_buffer out = {0};
    const pli_record *record;
    pli_status status;
    while ((status = data_next(data, how.purpose, how.tokenizer, "", &record)) == PLI_OK &&
           record) {
        if (record->index) text_add(&out, "|");
        spell(how.tokenizer, record, &out);
    }
    if (*wanted == '!' && status != PLI_OK) {
        assert_error_has(wanted + 1);
    } else {
        assert_ok(status);
        assert_string_equal(text_string(&out), wanted);
    }
    text_free(&out);
    pli_data_free(data);
}

#define ASSERT_CASES(how, cases)              \
    for (int i = 0; i < COUNT_OF(cases); i++) \
    assert_reads(how, (cases)[i].record, (cases)[i].wanted)

#endif
