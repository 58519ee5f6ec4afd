/* Comparing the files that a command writes with those that it reads. Pipes and devices lose
 * nothing by being written, so only regular files count. */
#include "outputs.h"

#include "inputs.h"

#include <fts.h>
#include <libgen.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct {
    const char *option, *path;
    struct stat file;
    bool exists;
} output;

static bool are_same(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

bool outputs_same_file(const char *a, const char *b) {
    struct stat x, y;
    return a && b && stat(a, &x) == 0 && stat(b, &y) == 0 && are_same(&x, &y);
}

/* The file need not exist yet. */
static bool is_same_place(const char *a, const char *b) {
    char copies[4][PATH_MAX];
    for (int i = 0; i < 4; i++) snprintf(copies[i], PATH_MAX, "%s", i % 2 ? b : a);
    return outputs_same_file(a, b) || (is(basename(copies[0]), basename(copies[1])) &&
                                       outputs_same_file(dirname(copies[2]), dirname(copies[3])));
}

static pli_status refuse(const output *out, const char *role, const char *name) {
    return pli_fail(PLI_ERROR_ARGUMENT, "--%s %s would overwrite %s %s; choose another file",
                    out->option, out->path, role, name);
}

/* An input is a file, a folder of them, or "-" for standard input. */
static pli_status check_input(const output *out, const char *input) {
    if (!input || !*input || !out->exists) return PLI_OK;
    struct stat stream;
    if (is(input, "-"))
        return fstat(STDIN_FILENO, &stream) == 0 && are_same(&stream, &out->file)
                   ? refuse(out, "the file on", "standard input")
                   : PLI_OK;
    FTS *walk = fts_open((char *[]){(char *)input, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!walk) return pli_fail(PLI_ERROR_MEMORY, "out of memory");
    pli_status status = PLI_OK;
    for (const FTSENT *entry; status == PLI_OK && (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F && are_same(entry->fts_statp, &out->file))
            status = refuse(out, "the input", entry->fts_path);
    fts_close(walk);
    return status;
}

static pli_status check_inputs(const output *out, const file_list *inputs) {
    pli_status status = PLI_OK;
    for (int i = 0; i < inputs->count && status == PLI_OK; i++)
        status = check_input(out, inputs->paths[i]);
    return status;
}

/* A word is a safetensors file, or NAME=FILE.npy, where either may have an equals sign. The states
 * may replace the file that they came from, which `run` checks once it knows what that holds. */
static pli_status check_run_word(const output *out, const char *word) {
    pli_status status = is(out->option, "save-state") ? PLI_OK : check_input(out, word);
    if (!is(strrchr(word, '.'), ".npy")) return status;
    for (const char *sign = word; status == PLI_OK && (sign = strchr(sign, '=')); sign++)
        status = check_input(out, sign + 1);
    return status;
}

/* Only a file that exists can be among those of a model in the hub's cache. */
static pli_status check_model(const output *out, const arguments *given, bool is_adapter) {
    const char *name = is_adapter ? given->adapter : given->model;
    if (!name) return PLI_OK;
    bool is_on_hub = out->exists && access(name, F_OK) != 0;
    char *found = !is_on_hub   ? NULL
                  : is_adapter ? inputs_find_adapter(given, false)
                               : inputs_find_model(given);
    if (is_on_hub && !found) return pli_last_status();
    bool clashes = pli_model_has_file(found ? found : name, out->path, !is_adapter);
    pli_text_free(found);
    return clashes ? refuse(out, is_adapter ? "a file of the adapter" : "a file of the model", name)
                   : PLI_OK;
}

static pli_status check_output(output *out, const arguments *given, unsigned command) {
    out->exists = stat(out->path, &out->file) == 0;
    if (out->exists && !S_ISREG(out->file.st_mode)) return PLI_OK;
    struct stat model;
    bool is_file = stat(given->model, &model) == 0 && !S_ISDIR(model.st_mode);
    bool is_piped = is(given->model, "-");
    if (((is_file || is_piped) && check_input(out, given->model)) ||
        check_input(out, given->program) || check_inputs(out, &given->data_files) ||
        check_inputs(out, &given->eval_files))
        return pli_last_status();
    for (int i = 0; i < given->files.count; i++)
        if (check_run_word(out, given->files.items[i])) return pli_last_status();
    if (command == RUN || is_piped) return PLI_OK;
    if (command == TRAIN && pli_model_has_file(given->out, out->path, false))
        return refuse(out, "a file of the run in", given->out);
    return check_model(out, given, false) ? pli_last_status() : check_model(out, given, true);
}

pli_status outputs_check(const arguments *given, unsigned command) {
    output outputs[] = {{.option = "out", .path = given->out},
                        {.option = "save-state", .path = given->save_state},
                        {.option = "trace", .path = given->trace}};
    for (output *out = outputs; out < outputs + sizeof outputs / sizeof *outputs; out++) {
        /* Where --out is a folder, saving checks what it holds. */
        if (!out->path || (out == outputs && !(command & (RUN | EXPORT | ENCODING)))) continue;
        if (check_output(out, given, command) != PLI_OK) return pli_last_status();
        if (out->exists && !S_ISREG(out->file.st_mode)) continue;
        for (const output *other = outputs; other < out; other++)
            if (other->path && is_same_place(out->path, other->path))
                return pli_fail(PLI_ERROR_ARGUMENT, "--%s and --%s both name %s", other->option,
                                out->option, out->path);
    }
    return PLI_OK;
}
