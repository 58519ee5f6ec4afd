/* Reading a file once, since it may be a pipe, and telling a graph from an export. */
#include "graph_file.h"

#include "pliant_deploy.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct {
    char *bytes;
    size_t length;
} contents;

static bool is_gguf(const char *path) {
    const char *ending = strrchr(path, '.');
    if (is(ending, ".gguf")) return true;
    char magic[4];
    FILE *file = fopen(path, "rbe");
    bool begins_so = file && fread(magic, sizeof magic, 1, file) == 1 &&
                     memcmp(magic, "GGUF", sizeof magic) == 0;
    if (file) fclose(file);
    return begins_so;
}

bool graph_file_is_named(const char *word) {
    struct stat status;
    if (strcmp(word, "-") == 0) return true;
    if (stat(word, &status) != 0 || S_ISDIR(status.st_mode)) return false;
    return !S_ISREG(status.st_mode) || !is_gguf(word); /* a pipe can be read only once */
}

static bool read_all(const char *path, contents *file) {
    FILE *in = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    FILE *copy = in ? open_memstream(&file->bytes, &file->length) : NULL;
    char block[16 << 10];
    for (size_t got; copy && !ferror(copy) && (got = fread(block, 1, sizeof block, in)) > 0;)
        fwrite(block, 1, got, copy);
    bool whole = copy && !ferror(in) && !ferror(copy);
    if (copy && fclose(copy) != 0) whole = false;
    if (!whole) pli_fail(PLI_ERROR_IO, "cannot read %s: %s", path, strerror(errno));
    if (in && in != stdin) fclose(in);
    return whole;
}

static bool is_library(const contents *file) { return strncmp(file->bytes, "\177ELF", 4) == 0; }

static pli_graph *parse(const char *path, const contents *file) {
    if (is_library(file)) {
        pli_fail(PLI_ERROR_FORMAT, "%s is a library; give a graph in text form, or a model", path);
        return NULL;
    }
    pli_graph *graph = pli_graph_parse(file->bytes, file->length);
    if (!graph) pli_fail(pli_last_status(), "%s: %s", path, pli_last_error());
    return graph;
}

pli_graph *graph_file_read(const arguments *given) {
    const char *path = given->model, *option = given->weights    ? "weights"
                                               : given->compute  ? "compute"
                                               : given->kv       ? "kv"
                                               : given->adapter  ? "adapter"
                                               : given->revision ? "revision"
                                                                 : NULL;
    if (option) {
        pli_fail(PLI_ERROR_ARGUMENT, "--%s is for a model, and %s is a file", option, path);
        return NULL;
    }
    contents file = {0};
    pli_graph *graph = read_all(path, &file) ? parse(path, &file) : NULL;
    free(file.bytes);
    return graph;
}

static pli_program *make_program(const char *path, const contents *file) {
    if (is_library(file)) {
        pli_program *program = pli_program_load_bytes(file->bytes, file->length);
        if (!program) pli_fail(pli_last_status(), "%s: %s", path, pli_last_error());
        return program;
    }
    pli_graph *graph = parse(path, file);
    pli_program *program = graph ? pli_compile(graph, NULL) : NULL;
    pli_graph_free(graph);
    return program;
}

pli_program *graph_file_program(const char *path) {
    contents file = {0};
    pli_program *program = read_all(path, &file) ? make_program(path, &file) : NULL;
    free(file.bytes);
    return program;
}
