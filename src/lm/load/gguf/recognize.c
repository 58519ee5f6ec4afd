/* Telling a GGUF model from a model's folder. */
#include "lm/load/gguf/gguf_model.h"

#include "lm/common/gguf_names.h"
#include "lm/load/gguf/file.h"

#include <sys/stat.h>

bool gguf_model_recognize(const model_files *origin) {
    for (int i = 0; origin->held && i < origin->held_count; i++)
        if (gguf_name_has_suffix(origin->held[i].name)) return true;
    struct stat about;
    bool exists = !origin->held && stat(origin->folder, &about) == 0;
    if (origin->held || (exists && S_ISDIR(about.st_mode))) return false;
    if (gguf_name_has_suffix(origin->folder)) return true;
    mapping file = {0};
    bool begins_so = exists && S_ISREG(about.st_mode) &&
                     mapping_open(&file, origin->folder) == PLI_OK &&
                     span_starts_with((span){file.bytes, file.length}, span_of(GGUF_MAGIC));
    mapping_close(&file);
    return begins_so;
}
