/* Which folders a model may be saved in: those in which it destroys nothing but its own work. */
#ifndef PLIANT_LM_SAVE_SAVE_FOLDER_H
#define PLIANT_LM_SAVE_SAVE_FOLDER_H

#include "lm/models/model.h"

/* Whether a file of this name is one that saving would replace, or is part of a model too. */
bool save_uses_name(const char *name);

/* Refuses the folder that the model came from and the hub's cache, and makes one that is missing.
 */
pli_status save_make_folder(const pli_model *model, const char *folder);

/* Refuses a folder that holds another model or adapter, or a part of one. */
pli_status save_check_folder(const pli_model *model, const char *folder);

/* Lets the model replace what the folder holds now, which a run that it resumes has saved. */
pli_status save_adopt_folder(pli_model *model, const char *folder);

/* Remembers that the model has written a file. Reserve the note before writing, or a lack of memory
 * would leave a file that the model may not replace. */
pli_status save_reserve_note(pli_model *model);
void save_note_file(pli_model *model, const char *path);

/* Removes the model's earlier files that the save under way does not write, and a loader would
 * read with it. */
pli_status save_remove_stale(const pli_model *model, const char *folder, const aux_files *written);

#endif
