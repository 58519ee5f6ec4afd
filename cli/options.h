/* The options that the commands take. */
#ifndef PLIANT_CLI_OPTIONS_H
#define PLIANT_CLI_OPTIONS_H

#include "arguments.h"

typedef enum {
    FLAG,
    STRING,
    STRINGS,
    FILES,
    CHOICE,
    ID_LIST,
    ID_LISTS,
    BUCKET_LIST,
    INTEGER,
    REAL,
    BYTES
} option_kind;

typedef struct {
    const char *name, *value; /* a CHOICE's value lists its words */
    unsigned commands;
    option_kind kind;
    size_t offset; /* of its field in `arguments` */
    double min, max;
    const char *help;
} option;

/* Adds the library's quantizations to the choices of --weights. Call it once, before the others. */
void options_list_weight_choices(void);

/* NULL if the command has no option of that name. */
const option *options_find(unsigned command, const char *name, size_t length);

void options_print_help(unsigned command, FILE *out);

#endif
