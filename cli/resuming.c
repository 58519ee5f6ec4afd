/* Writing and reading the command's note, which is a JSON object with a text for each option that
 * was given. */
#include "resuming.h"

#include <stdlib.h>

typedef enum { FLAG, TEXT, SEED } option_kind;

static const struct {
    const char *name;
    option_kind kind;
    size_t offset;
} kept[] = {
    {"revision", TEXT, offsetof(arguments, revision)},
    {"weights", TEXT, offsetof(arguments, weights)},
    {"from-scratch", FLAG, offsetof(arguments, from_scratch)},
    {"seed", SEED, offsetof(arguments, seed)},
    {"format", TEXT, offsetof(arguments, format)},
    {"encoding", TEXT, offsetof(arguments, encoding)},
    {"columns", TEXT, offsetof(arguments, columns)},
    {"chat", FLAG, offsetof(arguments, chat)},
    {"system", TEXT, offsetof(arguments, system)},
    {"chat-variables", TEXT, offsetof(arguments, chat_variables)},
    {"template-as-is", FLAG, offsetof(arguments, template_as_is)},
};

pli_status resuming_restore(arguments *given, json_t **saved, bool *has_adapter) {
    char *note = pli_train_note(given->out, has_adapter);
    if (!note) return pli_last_status();
    *saved = json_loads(note, 0, NULL); /* another program's note has none of these */
    pli_text_free(note);
    for (size_t i = 0; i < sizeof kept / sizeof *kept; i++) {
        const char *text = json_string_value(json_object_get(*saved, kept[i].name));
        void *field = (char *)given + kept[i].offset;
        if (!text) continue;
        if (kept[i].kind == FLAG) *(bool *)field = true;
        if (kept[i].kind == TEXT && !*(const char **)field) *(const char **)field = text;
        if (kept[i].kind == SEED && !given->seed.set)
            given->seed = (pli_optional_int)PLI_SET(strtoll(text, NULL, 10));
    }
    return PLI_OK;
}

char *resuming_note(const arguments *given) {
    char seed[24];
    snprintf(seed, sizeof seed, "%lld", (long long)given->seed.value);
    json_t *note = json_object();
    for (size_t i = 0; i < sizeof kept / sizeof *kept; i++) {
        const void *field = (const char *)given + kept[i].offset;
        const char *text = kept[i].kind == TEXT   ? *(const char *const *)field
                           : kept[i].kind == FLAG ? (*(const bool *)field ? "" : NULL)
                                                  : (given->from_scratch ? seed : NULL);
        if (!text || json_object_set_new(note, kept[i].name, json_string(text)) == 0) continue;
        pli_fail(PLI_ERROR_ARGUMENT, "--%s is not UTF-8", kept[i].name);
        json_decref(note);
        return NULL;
    }
    char *printed = json_dumps(note, JSON_COMPACT);
    json_decref(note);
    if (!printed) pli_fail(PLI_ERROR_MEMORY, "out of memory");
    return printed;
}
