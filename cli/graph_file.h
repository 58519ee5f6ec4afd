/* Files that hold a graph in text form, or an export. */
#ifndef PLIANT_CLI_GRAPH_FILE_H
#define PLIANT_CLI_GRAPH_FILE_H

#include "pliant.h"

/* Whether a word names such a file, and not a model. "-" is standard input. */
bool graph_file_is_named(const char *word);

/* Refuses an export. */
pli_graph *graph_file_read(const char *path);

/* Compiles a graph, or loads an export. */
pli_program *graph_file_program(const char *path);

#endif
