/* Which folders a model may be saved in: those in which it destroys nothing but its own work. */
#ifndef PLIANT_LM_SAVE_SAVE_FOLDER_H
#define PLIANT_LM_SAVE_SAVE_FOLDER_H

#include "lm/models/model.h"

/* Whether a file of this name is one that saving would replace, or is part of a model too. */
bool save_uses_name(const char *name);

/* Makes the folder if it is missing. Refuses the model's source, and the hub's cache. */
pli_status save_make_folder(const pli_model *model, const char *folder);

/* Refuses to save an adapter, or else a whole model, in a folder that holds any part of another.
 * That refusal is the only PLI_ERROR_ARGUMENT. */
pli_status save_check_folder(const pli_model *model, const char *folder, bool as_adapter);

/* Remembers that the model has written a file. Reserve the note before writing, or a lack of memory
 * would leave a file that the model may not replace. */
pli_status save_reserve_note(pli_model *model);
void save_note_file(pli_model *model, const char *path);

/* Removes the files that the save under way does not write, and that a loader would read with it:
 * those that the model wrote earlier, or with `foreign_too` anyone's. */
pli_status save_remove_stale(const pli_model *model, const char *folder, const aux_files *written,
                             bool foreign_too);

#endif
