/* pliant run: one call of a graph or an export, on tensors from files or the command line. */
#include "commands.h"
#include "console.h"
#include "graph_file.h"
#include "outputs.h"
#include "tensor_text.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    const arguments *given;
    pli_program *program;
    pli_program_info info;
    pli_store *inputs, *states;
    pli_runner *runner;
    pli_tensor_file *replaced; /* the input that --save-state names, if any */
    const char **names;        /* of the outputs */
    pli_tensor *tensors;       /* the outputs, then the inputs */
} call;

/* An input or a state, counting through both. */
typedef struct {
    const char *name, *type;
    pli_store *store;
} port;

static int port_count(const call *c) { return c->info.inputs + c->info.states; }

static port port_at(const call *c, int index) {
    port found = {.store = index < c->info.inputs ? c->inputs : c->states};
    if (index < c->info.inputs)
        pli_program_input(c->program, index, &found.name, &found.type);
    else
        pli_program_state(c->program, index - c->info.inputs, &found.name, &found.type);
    return found;
}

static bool ends_with(const char *text, const char *ending) {
    return strlen(text) >= strlen(ending) && is(text + strlen(text) - strlen(ending), ending);
}

/* NumPy has no bf16, so f32 stands for it. Any other mismatch is the call's to refuse. */
static pli_status set_from_word(port p, const char *word) {
    char dtype_name[8];
    snprintf(dtype_name, sizeof dtype_name, "%.*s", (int)strcspn(p.type, "["), p.type);
    pli_dtype dtype = pli_dtype_from_name(dtype_name);
    if (!ends_with(word, ".npy")) return tensor_text_read(p.store, p.name, word, dtype);
    pli_tensor tensor;
    if (pli_npy_read(word, &tensor) != PLI_OK) return pli_last_status();
    bool narrows = dtype == PLI_BF16 && tensor.dtype == PLI_F32;
    pli_status status = pli_store_set(p.store, p.name, &tensor, narrows ? dtype : PLI_NO_DTYPE);
    pli_tensor_free(&tensor);
    return status;
}

static pli_status set_from_file(call *c, const char *path) {
    pli_tensor_file *file = pli_tensor_file_open(path);
    pli_status status = file ? PLI_OK : pli_last_status();
    int used = 0;
    for (int i = 0; status == PLI_OK && i < port_count(c); i++) {
        port p = port_at(c, i);
        pli_tensor view;
        if (!pli_tensor_file_has(file, p.name)) continue;
        status = pli_tensor_file_get(file, p.name, &view);
        if (status == PLI_OK) status = pli_store_set(p.store, p.name, &view, PLI_NO_DTYPE);
        pli_tensor_file_evict(file, p.name);
        used++;
    }
    if (status == PLI_OK && !used) console_say("%s has none of the inputs and states", path);
    if (status != PLI_OK || c->replaced || !outputs_same_file(path, c->given->save_state)) {
        pli_tensor_file_free(file);
        return status;
    }
    c->replaced = file;
    if (used && !pli_tensor_file_has(file, "pliant/checksum")) return PLI_OK;
    return pli_fail(PLI_ERROR_ARGUMENT,
                    "--save-state %s would overwrite the input %s, which %s; choose another file",
                    c->given->save_state, path,
                    used ? "is a checkpoint or a saved cache" : "the program does not use");
}

static pli_status take_word(call *c, const char *word) {
    for (int i = 0; i < port_count(c); i++) {
        port p = port_at(c, i);
        size_t length = strlen(p.name);
        if (strncmp(word, p.name, length) == 0 && word[length] == '=')
            return set_from_word(p, word + length + 1);
    }
    if (strchr(word, '=') && !graph_file_is_named(word))
        return pli_fail(PLI_ERROR_ARGUMENT, "the program has no input or state %.*s",
                        (int)strcspn(word, "="), word);
    if (ends_with(word, ".npy"))
        return pli_fail(PLI_ERROR_ARGUMENT, "say what %s is for, as in NAME=%s", word, word);
    return set_from_file(c, word);
}

static pli_status gather_tensors(call *c) {
    for (int i = 0; i < c->given->files.count; i++)
        if (take_word(c, c->given->files.items[i]) != PLI_OK) return pli_last_status();
    pli_tensor *inputs = c->tensors + c->info.outputs;
    for (int i = 0; i < port_count(c); i++) {
        port p = port_at(c, i);
        if (!pli_store_has(p.store, p.name))
            return pli_fail(PLI_ERROR_ARGUMENT,
                            "%s (%s) has no value; give %s=FILE.npy, or a safetensors file with it",
                            p.name, p.type, p.name);
        if (i < c->info.inputs && pli_store_view(p.store, p.name, &inputs[i]) != PLI_OK)
            return pli_last_status();
    }
    for (int i = 0; i < c->info.outputs; i++) pli_program_output(c->program, i, &c->names[i], NULL);
    return PLI_OK;
}

static pli_status print_output(const call *c, int index) {
    const pli_tensor *tensor = &c->tensors[index];
    bool json = c->given->json;
    fputs(json ? "{\"name\":" : "", stdout);
    (json ? console_print_json_name : console_print_plain)(c->names[index]);
    printf(json ? ",\"dtype\":\"%s\",\"shape\":[" : ": %s[", pli_dtype_name(tensor->dtype));
    for (int axis = 0; axis < tensor->rank; axis++)
        printf("%s%" PRId64, axis ? "," : "", tensor->shape[axis]);
    putchar(']');
    if (!c->given->out) {
        fputs(json ? ",\"values\":" : " = ", stdout);
        if (tensor_text_print(tensor, !json) != PLI_OK) return pli_last_status();
    }
    puts(json ? "}" : "");
    return PLI_OK;
}

/* `names` and `tensors` have room for the states and for all of the replaced file, whose other
 * tensors stay as they were. */
static pli_status write_states(const call *c, const char **names, pli_tensor *tensors) {
    int count = 0;
    for (; count < c->info.states; count++) {
        pli_program_state(c->program, count, &names[count], NULL);
        if (pli_store_view(c->states, names[count], &tensors[count])) return pli_last_status();
    }
    for (int i = 0; c->replaced && i < pli_tensor_file_count(c->replaced); i++) {
        names[count] = pli_tensor_file_name(c->replaced, i);
        if (pli_store_has(c->states, names[count])) continue;
        if (pli_tensor_file_get(c->replaced, names[count], &tensors[count]))
            return pli_last_status();
        count++;
    }
    return pli_tensor_file_write(c->given->save_state, count, names, tensors);
}

static pli_status write_files(const call *c) {
    const char *out = c->given->out;
    if (out && (ends_with(out, ".npy")
                    ? pli_npy_write(out, c->tensors)
                    : pli_tensor_file_write(out, c->info.outputs, c->names, c->tensors)))
        return pli_last_status();
    if (!c->given->save_state) return PLI_OK;
    size_t room = 1 + (size_t)c->info.states;
    if (c->replaced) room += (size_t)pli_tensor_file_count(c->replaced);
    const char **names = calloc(room, sizeof *names);
    pli_tensor *tensors = calloc(room, sizeof *tensors);
    pli_status status = names && tensors ? write_states(c, names, tensors)
                                         : pli_fail(PLI_ERROR_MEMORY, "out of memory");
    free(names);
    free(tensors);
    return status;
}

static pli_status run_and_report(call *c) {
    const pli_program_info *info = &c->info;
    if (c->given->out && ends_with(c->given->out, ".npy") && info->outputs != 1)
        return pli_fail(PLI_ERROR_ARGUMENT,
                        "an npy file holds one tensor, and there are %d outputs; use .safetensors",
                        info->outputs);
    if (gather_tensors(c) || pli_runner_attach(c->runner, c->states) ||
        pli_run(c->runner, c->program, info->inputs, c->tensors + info->outputs, info->outputs,
                c->tensors) ||
        write_files(c))
        return pli_last_status();
    for (int i = 0; i < info->outputs; i++)
        if (print_output(c, i) != PLI_OK) return pli_last_status();
    if (c->given->json)
        printf("{\"summary\":{\"compiles\":%" PRId64
               ",\"compile_seconds\":%.6f,\"state_bytes\":%" PRId64 ",\"scratch_bytes\":%" PRId64
               "}}\n",
               pli_compile_count(), pli_compile_seconds(), pli_store_bytes(c->states),
               pli_runner_scratch_bytes(c->runner));
    return PLI_OK;
}

static pli_status prepare(call *c) {
    pli_runner_options options = {.size = sizeof options, .threads = (int)c->given->threads.value};
    if (!(c->program = graph_file_program(c->given->model)) ||
        pli_program_get_info(c->program, &c->info) || !(c->inputs = pli_store_new()) ||
        !(c->states = pli_store_new()) || !(c->runner = pli_runner_new(&options)))
        return pli_last_status();
    size_t count = (size_t)c->info.outputs + (size_t)c->info.inputs + 1;
    c->names = calloc(count, sizeof *c->names);
    c->tensors = calloc(count, sizeof *c->tensors);
    return c->names && c->tensors ? PLI_OK : pli_fail(PLI_ERROR_MEMORY, "out of memory");
}

pli_status command_run(const arguments *given) {
    call c = {.given = given, .info.size = sizeof c.info};
    pli_status status = prepare(&c);
    if (status == PLI_OK && c.names && c.tensors) status = run_and_report(&c);
    for (int i = 0; c.tensors && i < c.info.outputs; i++) pli_tensor_free(&c.tensors[i]);
    free(c.names);
    free(c.tensors);
    pli_tensor_file_free(c.replaced);
    pli_runner_free(c.runner);
    pli_store_free(c.inputs);
    pli_store_free(c.states);
    pli_program_free(c.program);
    return status;
}
