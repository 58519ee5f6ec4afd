/* Finding the model that an adapter names. */
#ifndef PLIANT_LM_LOAD_RESOLVE_H
#define PLIANT_LM_LOAD_RESOLVE_H

#include "lm/common/paths.h"
#include "pliant_lm.h"

/* As pli_hub_resolve, but a repository that has an adapter too gives its model. */
pli_status hub_resolve_base(const char *name, const pli_hub_options *options,
                            char path[static PATH_MAX]);

#endif
