/* RoPE's frequencies, with the scalings that stretch a model's context. */
#ifndef PLIANT_LM_MODELS_ROPE_H
#define PLIANT_LM_MODELS_ROPE_H

#include "lm/models/config.h"

/* Fills config->frequencies, and returns the factor by which the rotation lengthens a vector. */
double rope_settings_read(settings_file *file, model_config *config);

#endif
