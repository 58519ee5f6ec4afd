/* The names that data sets for classifiers and embedders give their columns. */
#include "lm/data/readers/text_columns.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/data/readers/columns.h"

#include <string.h>
#include <strings.h>

/* In each list the first match is read. */
static const char *const pairs[][2] = {
    {"text", "text_pair"},        {"sentence1", "sentence2"}, {"sentence_1", "sentence_2"},
    {"sentence_a", "sentence_b"}, {"text1", "text2"},         {"text_1", "text_2"},
    {"text_a", "text_b"},         {"premise", "hypothesis"},  {"question1", "question2"},
    {"anchor", "positive"},       {"query", "positive"},      {"query", "passage"},
    {"query", "document"},        {"query", "answer"},        {"question", "sentence"},
    {"question", "passage"},      {"question", "answer"},
};
static const char *const singles[] = {"text", "sentence", "passage", "document", NULL};
static const char *const labels[] = {"label", "labels", "score", NULL};
static const char *const id_lists[] = {"ids", "input_ids", NULL};

/* ---- The user's choice ---- */

static int role_named(const char *name) {
    static const char *const roles[ROLE_COUNT][2] = {[ROLE_TEXT] = {"text", "anchor"},
                                                     [ROLE_PAIR] = {"text_pair", "positive"},
                                                     [ROLE_NEGATIVE] = {"negative", "negatives"},
                                                     [ROLE_LABEL] = {"label", "score"},
                                                     [ROLE_IDS] = {"ids", "input_ids"}};
    for (int role = 0; role < ROLE_COUNT; role++)
        if (column_is(name, roles[role][0]) || column_is(name, roles[role][1])) return role;
    return -1;
}

/* A bare name is a text's by its position, unless it is the usual name of something else. */
static bool choose_one(text_columns *chosen, char *item, int position) {
    char *equals = strchr(item, '='), *name = equals ? equals + 1 : item;
    if (equals) *equals = '\0';
    int role = role_named(item);
    bool by_name = equals || role == ROLE_IDS || (position > 0 && role == ROLE_LABEL) ||
                   (position > 1 && role == ROLE_NEGATIVE);
    if (!by_name) role = position <= ROLE_PAIR ? position : -1;
    if (role < 0 || chosen->of[role] || column_is(name, "")) return false;
    chosen->of[role] = name;
    return true;
}

pli_status text_columns_choose(text_columns *chosen, const char *choice, arena *memory) {
    *chosen = (text_columns){0};
    if (!choice) return PLI_OK;
    char *rest = arena_string(memory, choice);
    if (!rest) return PLI_ERROR_MEMORY;
    bool valid = true;
    for (int position = 0; rest && valid; position++)
        valid = choose_one(chosen, strsep(&rest, ","), position);
    if (valid && !(chosen->of[ROLE_IDS] && (chosen->of[ROLE_TEXT] || chosen->of[ROLE_PAIR])))
        return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "the columns must be TEXT, or TEXT,PAIR, or some of text=NAME, text_pair=NAME, "
                "negative=NAME and label=NAME, or ids=NAME; not \"%s\"",
                choice);
}

static bool chooses_input(const text_columns *chosen) {
    return chosen->of[ROLE_TEXT] || chosen->of[ROLE_PAIR] || chosen->of[ROLE_IDS];
}

bool text_columns_is_negative(const text_columns *chosen, const char *name) {
    static const char stem[] = "negative";
    if (chosen->of[ROLE_NEGATIVE]) return column_is(name, chosen->of[ROLE_NEGATIVE]);
    name += strspn(name, " ");
    if (chooses_input(chosen) || strncasecmp(name, stem, strlen(stem)) != 0) return false;
    const char *end = name + strlen(stem);
    return column_is(end, "s") || !end[strspn(end, "_0123456789 ")];
}

/* ---- Finding them ---- */

typedef struct {
    const char *const *names;
    size_t count;
} name_list;

static size_t count_named(name_list list, const char *wanted, const char **found) {
    size_t matches = 0;
    for (size_t i = 0; i < list.count; i++)
        if (column_is(list.names[i], wanted) && matches++ == 0) *found = list.names[i];
    return matches;
}

static const char *find_name(name_list list, const char *wanted) {
    const char *found = NULL;
    count_named(list, wanted, &found);
    return found;
}

static const char *find_any(name_list list, const char *const *wanted) {
    const char *found = NULL;
    for (; *wanted && !found; wanted++) found = find_name(list, *wanted);
    return found;
}

/* A "text" stands alone, unless it has a "text_pair". */
static void find_usual_texts(name_list list, text_columns *found) {
    int candidates = find_name(list, "text") ? 1 : COUNT_OF(pairs);
    for (int i = 0; i < candidates && !found->of[ROLE_PAIR]; i++)
        if ((found->of[ROLE_TEXT] = find_name(list, pairs[i][0])))
            found->of[ROLE_PAIR] = find_name(list, pairs[i][1]);
    if (!found->of[ROLE_PAIR]) found->of[ROLE_TEXT] = find_any(list, singles);
}

bool text_columns_are_matches(const char *const *names, size_t count) {
    text_columns found = {0};
    find_usual_texts((name_list){names, count}, &found);
    return found.of[ROLE_PAIR] && column_is(found.of[ROLE_PAIR], "positive");
}

static pli_status refuse(const text_columns *chosen, name_list list, const char *subject) {
    text_buffer wanted = {0}, present = {0};
    for (int role = 0; role < ROLE_COUNT; role++)
        if (chosen->of[role])
            text_printf(&wanted, "%s\"%s\"", wanted.length ? " and " : "", chosen->of[role]);
    if (!chosen->of[ROLE_TEXT] && !chosen->of[ROLE_IDS])
        text_printf(&wanted, "%s\"text\" or \"ids\"", wanted.length ? ", and " : "");
    for (size_t i = 0; i < list.count; i++)
        text_printf(&present, "%s\"%s\"", i ? ", " : "", list.names[i]);
    pli_fail(PLI_ERROR_FORMAT, "%s needs %s, but has %.300s; name the columns to read (--columns)",
             subject, text_string(&wanted), list.count ? text_string(&present) : "nothing");
    text_free(&wanted);
    text_free(&present);
    return PLI_ERROR_FORMAT;
}

pli_status text_columns_find(const text_columns *chosen, const char *const *names, size_t count,
                             const char *subject, text_columns *found) {
    name_list list = {names, count};
    *found = (text_columns){0};
    if (!chooses_input(chosen)) {
        find_usual_texts(list, found);
        found->of[ROLE_IDS] = find_any(list, id_lists);
    } else if (!chosen->of[ROLE_TEXT] && !chosen->of[ROLE_IDS]) {
        found->of[ROLE_TEXT] = find_any(list, singles);
    }
    found->of[ROLE_LABEL] = find_any(list, labels);
    bool complete = true;
    for (int role = 0; role < ROLE_COUNT; role++)
        if (chosen->of[role])
            complete &= (found->of[role] = find_name(list, chosen->of[role])) != 0;
    if (!complete || !text_columns_make_record(found)) {
        *found = (text_columns){0};
        return refuse(chosen, list, subject);
    }
    for (int role = 0; role < ROLE_COUNT; role++)
        if (found->of[role] && count_named(list, found->of[role], &found->of[role]) > 1)
            return FAIL(PLI_ERROR_FORMAT, "%s has two columns named \"%s\"", subject,
                        found->of[role]);
    return PLI_OK;
}

const char **text_columns_of_record(json_t *object, size_t *count) {
    const char **names = mem_zeroed(json_object_size(object) + 1, sizeof *names), *name;
    if (!names) return NULL;
    *count = 0;
    json_t *value;
    json_object_foreach(object, name, value) {
        if (!json_is_null(value)) names[(*count)++] = name;
    }
    return names;
}
