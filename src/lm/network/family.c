/* The list of model families. */
#include "lm/network/family.h"

#include "base/memory.h"

#include <string.h>

#define FAMILY(name) extern const model_family family_##name;
#include "lm/network/families.def"
#undef FAMILY

static const model_family *const families[] = {
#define FAMILY(name) &family_##name,
#include "lm/network/families.def"
};

const model_family *family_find(const char *model_type) {
    for (int i = 0; i < COUNT_OF(families); i++)
        if (strcmp(families[i]->model_type, model_type) == 0) return families[i];
    return NULL;
}

void family_list(text_buffer *out) {
    for (int i = 0; i < COUNT_OF(families); i++)
        text_printf(out, "%s%s", i ? ", " : "", families[i]->model_type);
}
