/* A family that a user defines with a function. */
#ifndef PLIANT_LM_NETWORK_CUSTOM_H
#define PLIANT_LM_NETWORK_CUSTOM_H

#include "lm/network/config.h"
#include "pliant_lm.h"

/* Checks and copies the definition, and makes the configuration from it, in `memory`. */
pli_status custom_config_make(model_config *config, const pli_model_definition *given,
                              arena *memory);

/* NULL for any other configuration. */
const pli_model_definition *custom_definition(const model_config *config);

#endif
