/* Reading sliding_window and layer_types. */
#include "lm/network/windows.h"

#include "lm/common/json_text.h"

#include <string.h>

#define SLIDING "sliding_attention"

int window_read(const model_config *config, settings_file *file) {
    int absent = config->family->absent.window;
    const json_t *given = json_object_get(file->root, "sliding_window");
    if (json_is_null(given) || (!given && !absent)) return 0;
    return settings_int(file, file->root, "sliding_window", absent, 1);
}

bool layer_type_is(const model_config *config, settings_file *file, int layer, const char *other,
                   bool absent) {
    const json_t *types = settings_value(file->root, "layer_types");
    if (!types) return absent;
    if (json_array_size(types) != (size_t)config->layer_count)
        settings_fail(file, PLI_ERROR_FORMAT, "layer_types must list %d layers, not %zu",
                      config->layer_count, json_array_size(types));
    if (file->status != PLI_OK) return false;
    const json_t *type = json_array_get(types, (size_t)layer);
    const char *name = json_is_string(type) ? json_string_value(type) : "";
    if (strcmp(name, other) == 0) return true;
    if (strcmp(name, "full_attention") != 0)
        settings_fail(file, PLI_ERROR_UNSUPPORTED, "layer_types has %s, which is not implemented",
                      json_text_describe(type).text);
    return false;
}

void window_set(model_config *config, settings_file *file, int layer, int window, bool absent) {
    if (!layer_type_is(config, file, layer, SLIDING, absent)) return;
    if (!window)
        settings_fail(file, PLI_ERROR_FORMAT,
                      "layer %d has " SLIDING ", but there is no sliding_window", layer);
    config->layers[layer].window = window;
}

void windows_set_from(model_config *config, settings_file *file, int window, int first) {
    for (int i = 0; window && i < config->layer_count; i++)
        window_set(config, file, i, window, i >= first);
}

void windows_note_stray(model_config *config, const settings_file *file) {
    const json_t *types = settings_value(file->root, "layer_types");
    bool slides = !types;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *name = json_string_value(json_array_get(types, i));
        slides |= name && strcmp(name, SLIDING) == 0;
    }
    int32_t window;
    bool is_given = json_text_int32(json_object_get(file->root, "sliding_window"), &window);
    config->stray_window = slides && is_given && window > 0 ? window : 0;
}
