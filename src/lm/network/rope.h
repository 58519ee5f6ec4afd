/* RoPE's frequencies, with the scalings that stretch a model's context. */
#ifndef PLIANT_LM_NETWORK_ROPE_H
#define PLIANT_LM_NETWORK_ROPE_H

#include "lm/network/config.h"

/* rope_scaling, or else rope_parameters. NULL if both are empty. */
const json_t *rope_parameters(settings_file *file);

/* The scaling that the parameters name, which may be NULL. */
const char *rope_type(settings_file *file, const json_t *parameters);

/* Adds a table to the configuration. `theta` and `share`, the part of a head that is rotated, hold
 * unless the parameters have their own; with a share of 0 they must not. NULL fails the file. */
const rope_table *rope_read(model_config *config, settings_file *file, const json_t *parameters,
                            double theta, double share);

/* The same on whole heads, for a family whose rope_parameters has an object for each type of layer.
 * If `is_scaled`, the keys of rope_scaling win over that object's. */
const rope_table *rope_read_for_type(model_config *config, settings_file *file,
                                     const char *layer_type, bool is_scaled, double theta);

/* Gives every layer the one table that the file describes, with `share` as above. */
void rope_read_for_all(model_config *config, settings_file *file, double share);

#endif
