/* Which columns an encoder reads: a text or two, negatives and a label, or token ids. */
#ifndef PLIANT_LM_DATA_READERS_TEXT_COLUMNS_H
#define PLIANT_LM_DATA_READERS_TEXT_COLUMNS_H

#include "base/arena.h"

#include <jansson.h>

/* For an embedder's training, the text is the anchor and its pair is the positive. */
typedef enum { ROLE_TEXT, ROLE_PAIR, ROLE_NEGATIVE, ROLE_LABEL, ROLE_IDS, ROLE_COUNT } text_role;

/* The name of each role's column, or NULL. */
typedef struct text_columns {
    const char *of[ROLE_COUNT];
} text_columns;

/* `choice` is pli_data_options.columns, and may be NULL. */
pli_status text_columns_choose(text_columns *chosen, const char *choice, arena *memory);

/* Finds each role's column among `names`, and fails if they make no record. `subject` begins the
 * message. `found` is filled even if the failure is that two columns have one name. */
pli_status text_columns_find(const text_columns *chosen, const char *const *names, size_t count,
                             const char *subject, text_columns *found);

static inline bool text_columns_make_record(const text_columns *found) {
    return found->of[ROLE_TEXT] || found->of[ROLE_IDS];
}

/* Whether the usual names of an anchor and of a positive are among these. */
bool text_columns_are_matches(const char *const *names, size_t count);

/* Whether a column holds negatives. A record may have several: negative_1, negative_2 and so on. */
bool text_columns_is_negative(const text_columns *chosen, const char *name);

/* The names of an object's fields that are not null, for mem_free. NULL if memory runs out. */
const char **text_columns_of_record(json_t *object, size_t *count);

#endif
