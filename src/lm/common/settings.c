/* Reading JSON settings, with errors that name the file, the key and the value. */
#include "lm/common/settings.h"

#include "base/error.h"
#include "base/file.h"
#include "lm/common/json_text.h"

#include <limits.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>

const char *folder_path(arena *memory, const char *folder, const char *name) {
    size_t length = strlen(folder), bytes = length + strlen(name) + 2;
    char *path = ARENA_NEW(memory, char, bytes);
    const char *separator = length == 0 || folder[length - 1] == '/' ? "" : "/";
    if (path) snprintf(path, bytes, "%s%s%s", folder, separator, name);
    return path;
}

bool path_exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

bool folder_holds(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX && path_exists(path);
}

pli_status settings_parse(settings_file *file, const char *path, const char *bytes, size_t length) {
    json_error_t error;
    *file = (settings_file){.root = json_text_parse(bytes, length, 0, &error), .path = path};
    if (!file->root) file->status = json_had_memory(&error);
    if (!file->root)
        settings_fail(file, PLI_ERROR_FORMAT, "line %d: not valid JSON: %s", error.line,
                      error.text);
    else if (!json_is_object(file->root))
        settings_fail(file, PLI_ERROR_FORMAT, "expected a JSON object");
    return file->status;
}

pli_status settings_open(settings_file *file, const char *path) {
    text_buffer text = {0};
    *file = (settings_file){.path = path};
    file->status = path ? file_read_within(path, SETTINGS_LIMIT_MIB, &text) : PLI_ERROR_MEMORY;
    if (file->status == PLI_OK) settings_parse(file, path, text_string(&text), text.length);
    text_free(&text);
    return file->status;
}

void settings_close(settings_file *file) {
    json_decref(file->root);
    file->root = NULL;
}

void settings_fail(settings_file *file, pli_status status, const char *format, ...) {
    if (file->status != PLI_OK) return;
    char message[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    file->status = FAIL(status, "%s: %s", file->path, message);
}

json_t *settings_value(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static void refuse(settings_file *file, const char *key, const json_t *value, const char *wanted) {
    if (value)
        settings_fail(file, PLI_ERROR_FORMAT, "%s must be %s, not %s", key, wanted,
                      json_text_describe(value).text);
    else
        settings_fail(file, PLI_ERROR_FORMAT, "%s is missing", key);
}

int settings_int(settings_file *file, const json_t *object, const char *key, int fallback,
                 int min) {
    const json_t *value = settings_value(object, key);
    int32_t number = fallback;
    if ((!value || json_text_int32(value, &number)) && number >= min) return number;
    char wanted[64];
    snprintf(wanted, sizeof wanted, "a whole number from %d to %d", min, INT32_MAX);
    refuse(file, key, value, wanted);
    return min;
}

double settings_real(settings_file *file, const json_t *object, const char *key, double fallback,
                     double min) {
    const json_t *value = settings_value(object, key);
    double number = !value ? fallback : json_is_number(value) ? json_number_value(value) : NAN;
    if (number >= min) return number;
    char wanted[64];
    snprintf(wanted, sizeof wanted, "a number of at least %g", min);
    refuse(file, key, value, wanted);
    return min;
}

const char *settings_string(settings_file *file, const json_t *object, const char *key,
                            const char *fallback) {
    const json_t *value = settings_value(object, key);
    const char *string = value ? json_string_value(value) : fallback;
    if (string) return string;
    refuse(file, key, value, "a string");
    return "";
}

bool settings_flag(settings_file *file, const json_t *object, const char *key, bool absent) {
    const json_t *value = json_object_get(object, key);
    if (!value) return absent;
    if (!json_is_boolean(value) && !json_is_null(value)) refuse(file, key, value, "true or false");
    return json_is_true(value);
}
