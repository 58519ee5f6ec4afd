/* The training options that a run's note keeps, each as a named text in one of its sections. */
#ifndef PLIANT_LM_TRAIN_STORED_OPTIONS_H
#define PLIANT_LM_TRAIN_STORED_OPTIONS_H

#include "base/json.h"
#include "pliant_lm.h"

/* On resuming, a change in NOTE_WEIGHTS or NOTE_FIXED is refused, a change in NOTE_FREE gives a
 * warning, and a change in NOTE_OTHER is accepted. */
typedef enum { NOTE_WEIGHTS, NOTE_FIXED, NOTE_FREE, NOTE_OTHER, NOTE_SECTIONS } note_section;

extern const char *const note_section_names[NOTE_SECTIONS];

static inline json_t *note_entries(const json_t *note, note_section section) {
    return json_object_get(note, note_section_names[section]);
}

/* False if memory ran out. */
PLI_PRINTF(4, 5)
bool note_put(json_t *note, note_section section, const char *name, const char *format, ...);

/* Writes as many digits as it takes to read the value back. */
bool note_put_real(json_t *note, note_section section, const char *name, double value);

/* False unless the whole text is a number. */
bool note_read_real(const char *text, size_t length, double *value);

bool stored_options_write(json_t *note, const pli_train_options *options);

/* Options that the note lacks stay as they are. `path` is for messages. */
pli_status stored_options_read(const json_t *note, const char *path, pli_train_options *options);

/* Gives each option that the caller left out the value that it has in `own`. */
void stored_options_restore(pli_train_options *options, const pli_train_options *own);

#endif
