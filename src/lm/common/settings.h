/* Typed values from the JSON files of a model folder. */
#ifndef PLIANT_LM_COMMON_SETTINGS_H
#define PLIANT_LM_COMMON_SETTINGS_H

#include "base/arena.h"

#include <jansson.h>

enum { SETTINGS_LIMIT_MIB = 64 };

/* Only the first mistake is reported, and reads after it give harmless values: read everything,
 * then check `status` once. */
typedef struct {
    json_t *root;
    const char *path;
    pli_status status;
} settings_file;

/* FOLDER/NAME, or NULL if memory ran out. */
const char *folder_path(arena *memory, const char *folder, const char *name);

/* Also true for a link whose target is gone, so that reading it says what is wrong. */
bool path_exists(const char *path);
bool folder_holds(const char *folder, const char *name);

/* `path` must outlive the file. */
pli_status settings_open(settings_file *file, const char *path);
pli_status settings_parse(settings_file *file, const char *path, const char *bytes, size_t length);
void settings_close(settings_file *file);

void settings_fail(settings_file *file, pli_status status, const char *format, ...)
    PLI_PRINTF(3, 4);

/* The value of a key, or NULL if it is absent or null. */
json_t *settings_value(const json_t *object, const char *key);

/* Each gives `fallback` for a key that is absent or null. A fallback out of range makes the key
 * required. */
int settings_int(settings_file *file, const json_t *object, const char *key, int fallback, int min);
double settings_real(settings_file *file, const json_t *object, const char *key, double fallback,
                     double min);
const char *settings_string(settings_file *file, const json_t *object, const char *key,
                            const char *fallback);

/* Null is false, as it is to Python. */
bool settings_flag(settings_file *file, const json_t *object, const char *key, bool absent);

#endif
