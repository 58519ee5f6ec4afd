/* The options --speculate and --draft-tokens. */
#ifndef PLIANT_CLI_SPECULATION_H
#define PLIANT_CLI_SPECULATION_H

#include "arguments.h"

/* Sets the fields for speculation, and loads any draft model, which the caller frees. */
pli_status speculation_read(const arguments *given, pli_generator_options *options);

#endif
