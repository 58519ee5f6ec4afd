/* Writing a program as a shared library or as C source, with a header. */
#include "compile/compilation.h"

#include "base/file.h"
#include "base/host.h"
#include "base/memory.h"
#include "base/options.h"
#include "compile/toolchain.h"

#include <string.h>

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"
#define DIGITS "0123456789"

typedef struct {
    const char *path;
    pli_export_options options;
    bool as_source;
    const isa *set;
    text_buffer symbol, header_path, header, source;
} export_job;

static bool is_name_character(char c) { return c && strchr(LETTERS DIGITS, c); }

static pli_status choose_symbol(export_job *job, const char *stem, const char *stem_end) {
    const char *name = job->options.name;
    if (name && (!strspn(name, LETTERS) || name[strspn(name, LETTERS DIGITS)]))
        return FAIL(PLI_ERROR_ARGUMENT, "the export's name \"%s\" is not an identifier in C", name);
    if (name) {
        text_add(&job->symbol, name);
    } else {
        if (stem_end - stem > 3 && strncmp(stem, "lib", 3) == 0 && !job->as_source) stem += 3;
        if (strchr(DIGITS, *stem)) text_add(&job->symbol, "p");
        for (; stem < stem_end; stem++)
            text_append(&job->symbol, is_name_character(*stem) ? stem : "_", 1);
    }
    text_add(&job->symbol, "_program");
    return PLI_OK;
}

static pli_status choose_names(export_job *job) {
    const char *slash = strrchr(job->path, '/'), *stem = slash ? slash + 1 : job->path;
    const char *dot = strrchr(stem, '.'), *ending = dot ? dot : stem + strlen(stem);
    if (ending == stem || strcmp(ending, ".h") == 0)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "cannot export to \"%s\": name a file such as model.so or "
                    "model.c",
                    job->path);
    job->as_source = strcmp(ending, ".c") == 0;
    text_append(&job->header_path, job->path, (size_t)(ending - job->path));
    text_add(&job->header_path, ".h");
    TRY(choose_symbol(job, stem, ending));
    return job->symbol.failed || job->header_path.failed ? mem_fail(strlen(job->path)) : PLI_OK;
}

/* This CPU need not support the instruction set, since nothing runs here. */
static pli_status choose_isa(export_job *job) {
    if (!job->options.isa || (job->set = plan_find_isa(job->options.isa))) return PLI_OK;
    text_buffer choices = {0};
    for (const isa *const *set = all_isas; *set; set++)
        text_printf(&choices, "%s%s", choices.length ? ", " : "", (*set)->name);
    pli_fail(PLI_ERROR_UNSUPPORTED, "cannot export for \"%s\": this build offers %s",
             job->options.isa, text_string(&choices));
    text_free(&choices);
    return PLI_ERROR_UNSUPPORTED;
}

/* ---- Text ---- */

/* Escapes whatever could end the comment or the line, or form a trigraph. */
static void add_to_comment(text_buffer *out, const char *text) {
    for (const char *c = text; *c; c++) {
        bool marks_comment = (c[0] == '*' && c[1] == '/') || (c[0] == '/' && c[1] == '*');
        if (*c < ' ' || *c > '~' || *c == '\\' || *c == '?' || marks_comment)
            text_printf(out, "\\x%02x", (unsigned char)*c);
        else
            text_append(out, c, 1);
    }
}

static void list_ports(text_buffer *out, const char *title, const plan_port *ports, int count) {
    if (count) text_printf(out, " *\n * %s:\n", title);
    for (int i = 0; i < count; i++) {
        text_add(out, " *   ");
        add_to_comment(out, ports[i].name);
        text_add(out, ": ");
        add_to_comment(out, ports[i].type);
        text_add(out, ports[i].assigned ? ", assigned\n" : "\n");
    }
}

static const char header_opening[] = "/* A program exported by Pliant";

static void write_header(text_buffer *out, const pli_program *plan) {
    const routine *code = &plan->main;
    text_printf(out, "%s %s, for the instruction set %s.\n *\n", header_opening, PLI_VERSION,
                plan->isa->name);
    text_printf(out, " *   pli_program *program = pli_program_link(&%s);\n", plan->name);
    list_ports(out, "Inputs", code->inputs.items, code->inputs.count);
    list_ports(out, "Outputs", code->outputs.items, code->outputs.count);
    list_ports(out, "States", code->states.items, code->states.count);
    text_printf(out,
                " */\n#pragma once\n\n#include <pliant_deploy.h>\n\n"
                "#ifdef __cplusplus\nextern \"C\" const pli_exported %s;\n"
                "#else\nextern const pli_exported %s;\n#endif\n",
                plan->name, plan->name);
}

/* The user's build system compiles this source, so the source refuses or overrides compiler flags
 * that would change the results' bits. */
static void write_source(text_buffer *out, const compilation *c) {
    const char *const *flags = c->plan->isa->compiler_flags;
    text_printf(out, "%s %s. It runs fastest when built as Pliant builds it:\n *  ", header_opening,
                PLI_VERSION);
    toolchain_print_flags(out, flags);
    text_add(out, " */\n#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__\n"
                  "#error \"fast maths would change this program's results\"\n#endif\n");
    for (; *flags; flags++) {
        if (strncmp(*flags, "-m", 2) != 0 || strchr(*flags, '=')) continue;
        text_add(out, "#ifndef __");
        for (const char *letter = *flags + 2; *letter; letter++)
            text_printf(out, "%c", *letter >= 'a' ? *letter - 'a' + 'A' : *letter);
        text_printf(out, "__\n#error \"build this file with %s\"\n#endif\n", *flags);
    }
    text_add(out, "#ifdef __clang__\n#pragma STDC FP_CONTRACT OFF\n"
                  "#else\n#pragma GCC optimize(\"fp-contract=off\")\n#endif\n");
    static const char *const warnings[] = {"unknown-pragmas", "unused-variable", "unused-parameter",
                                           "overlength-strings"};
    for (int i = 0; i < COUNT_OF(warnings); i++)
        text_printf(out, "#pragma GCC diagnostic ignored \"-W%s\"\n", warnings[i]);
    text_append(out, c->code.bytes, c->code.length);
}

/* ---- Files ---- */

/* The caller did not name the header file, so a header that Pliant did not write must not be
 * overwritten. */
static pli_status check_header_is_ours(const char *path) {
    FILE *stream = fopen(path, "rbe");
    if (!stream) return PLI_OK;
    char start[sizeof header_opening] = {0};
    size_t got = fread(start, 1, sizeof start - 1, stream);
    fclose(stream);
    if (got == 0 || strcmp(start, header_opening) == 0) return PLI_OK;
    return FAIL(PLI_ERROR_IO, "the export's header would replace %s, which Pliant did not write",
                path);
}

static pli_status write_draft(file_draft *file, const char *path, const text_buffer *contents) {
    if (contents->failed) return mem_fail(contents->length);
    TRY(file_draft_open(file, path));
    fwrite(contents->bytes, 1, contents->length, file->stream);
    return PLI_OK;
}

static pli_status write_files(const export_job *job, const text_buffer *program) {
    file_draft files[2] = {0};
    pli_status status = write_draft(&files[0], job->path, program);
    if (status == PLI_OK) status = write_draft(&files[1], job->header_path.bytes, &job->header);
    for (int i = 0; i < COUNT_OF(files); i++) {
        if (status == PLI_OK) status = file_draft_commit(&files[i]);
        file_draft_abandon(&files[i]);
    }
    return status;
}

static pli_status compile_and_write(export_job *job, compilation *c) {
    c->stops_at_source = true;
    c->plan->name = job->symbol.bytes;
    c->plan->label = job->options.label;
    TRY(compilation_run(c));
    TRY(job->as_source ? write_image(c) : build_library(c));
    if (job->as_source) write_source(&job->source, c);
    write_header(&job->header, c->plan);
    return write_files(job, job->as_source ? &job->source : &c->library);
}

static pli_status run_job(export_job *job, const pli_graph *graph) {
    TRY(choose_names(job));
    TRY(choose_isa(job));
    TRY(host_allow_write("write", job->path));
    TRY(check_header_is_ours(job->header_path.bytes));
    compilation *c = compilation_new(graph, NULL, job->set);
    pli_status status = c ? compile_and_write(job, c) : pli_last_status();
    compilation_free(c);
    return status;
}

pli_status pli_export(const pli_graph *graph, const char *path, const pli_export_options *options) {
    export_job job = {.path = path};
    if (!path) return FAIL(PLI_ERROR_ARGUMENT, "pli_export: the path is NULL");
    TRY(options_read(&job.options, sizeof job.options, options, "pli_export_options"));
    pli_status status = run_job(&job, graph);
    text_free(&job.symbol);
    text_free(&job.header_path);
    text_free(&job.header);
    text_free(&job.source);
    return status;
}
