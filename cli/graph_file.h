/* Files that hold a graph in text form, or an export. */
#ifndef PLIANT_CLI_GRAPH_FILE_H
#define PLIANT_CLI_GRAPH_FILE_H

#include "arguments.h"

/* Whether a word names such a file, and not a model. "-" is standard input. */
bool graph_file_is_named(const char *word);

/* Reads the graph that was given in place of a model. Refuses an export, and options that only a
 * model has. */
pli_graph *graph_file_read(const arguments *given);

/* Compiles a graph, or loads an export. */
pli_program *graph_file_program(const char *path);

#endif
