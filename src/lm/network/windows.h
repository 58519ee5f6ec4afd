/* Which layers attend within a sliding window. */
#ifndef PLIANT_LM_NETWORK_WINDOWS_H
#define PLIANT_LM_NETWORK_WINDOWS_H

#include "lm/network/config.h"

/* sliding_window, which is the family's default if absent and 0 if null. */
int window_read(const model_config *config, settings_file *file);

/* Whether layer_types gives the layer the type `other` and not "full_attention", or else `absent`.
 * Any third type fails the file. */
bool layer_type_is(const model_config *config, settings_file *file, int layer, const char *other,
                   bool absent);

/* Gives the window to one layer if layer_types says so, or else if `absent` does. Such a layer
 * fails the file if the window is 0. */
void window_set(model_config *config, settings_file *file, int layer, int window, bool absent);

/* Gives the window to the layers that layer_types says, or else to those from `first` on. */
void windows_set_from(model_config *config, settings_file *file, int window, int first);

/* For a family that has no window: see model_config.stray_window. */
void windows_note_stray(model_config *config, const settings_file *file);

#endif
