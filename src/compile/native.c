/* The CPU target: emits C for a plan's loop nests, and builds it into a shared library. Nests with
 * equal text share one function, so thirty layers cost the C compiler no more than one. */
#include "compile/compilation.h"

#include "base/memory.h"
#include "compile/toolchain.h"
#include "runtime/library.h"

#include <stdatomic.h>

bool number_kernel(compilation *c, map *known, plan_nest *nest) {
    int *number = map_get(known, c->kernel.bytes, c->kernel.length);
    nest->kernel = number ? *number : ++c->plan->kernel_count;
    if (!number)
        map_put(known, &c->memory, c->kernel.bytes, c->kernel.length,
                arena_copy(&c->memory, &nest->kernel, sizeof(int)));
    return !number;
}

void pass_parameters(compilation *c, unit *u, plan_nest *nest,
                     const kernel_parameters *parameters) {
    slot *sizes = ARENA_NEW(&c->plan->memory, slot, parameters->sizes.count);
    for (int i = 0; i < parameters->sizes.count; i++)
        sizes[i] = formula_of(&u->formulas, parameters->sizes.items[i]);
    nest->sizes = sizes;
    nest->size_count = parameters->sizes.count;
    nest->buffer_count = parameters->buffers.count;
    nest->buffers = arena_copy(&c->plan->memory, parameters->buffers.items,
                               (size_t)parameters->buffers.count * sizeof(int32_t));
}

static pli_status write_kernels(compilation *c, unit *u, map *known) {
    for (int i = 0; i < u->code->thunks.count; i++) {
        plan_nest *nest = &u->code->thunks.items[i].nest;
        if (!nest->context) continue;
        kernel_parameters parameters = {0};
        text_truncate(&c->kernel, 0);
        emit_nest(&c->kernel, &c->scratch, u->task_list, nest->context, &parameters);
        if (c->kernel.failed) return mem_fail(c->kernel.length);
        if (number_kernel(c, known, nest))
            text_printf(&c->code, "\nstatic void kernel%d(const kernel_call *call) {\n%s}\n",
                        nest->kernel, c->kernel.bytes);
        pass_parameters(c, u, nest, &parameters);
    }
    return PLI_OK;
}

static bool may_read_quantized(const compilation *c) {
    for (const unit *u = c->units.items; u < c->units.items + c->units.count; u++)
        for (int i = 0; i < u->task_list->buffers.count; i++)
            if (format_of(u->task_list->buffers.items[i])) return true;
    return false;
}

static pli_status write_code(compilation *c) {
    map known = {0};
    emit_prelude(&c->code, may_read_quantized(c));
    for (int i = 0; i < c->units.count; i++) TRY(write_kernels(c, &c->units.items[i], &known));
    text_add(&c->code, "\nstatic kernel_function *const kernels[] = {");
    for (int i = 1; i <= c->plan->kernel_count; i++) text_printf(&c->code, "kernel%d, ", i);
    text_add(&c->code, "0};\n");
    return c->code.failed ? mem_fail(c->code.length) : PLI_OK;
}

/* ---- The serialised plan, which goes into the same source file ---- */

/* Every byte is escaped in octal, so no name from the graph can end the string or the line. */
static void write_string(text_buffer *out, const text_buffer *bytes) {
    enum { BYTES_IN_A_LINE = 24 };
    for (size_t i = 0; i < bytes->length; i++) {
        unsigned byte = (unsigned char)bytes->bytes[i];
        if (i % BYTES_IN_A_LINE == 0) text_add(out, i ? "\"\n    \"" : "\n    \"");
        text_append(out, (char[]){'\\', '0' + byte / 64, '0' + byte / 8 % 8, '0' + byte % 8}, 4);
    }
    text_add(out, "\"");
}

pli_status write_image(compilation *c) {
    text_buffer *out = &c->code, *image = &c->scratch;
    text_truncate(image, 0);
    image_write(image, c->plan);
    text_printf(out,
                "\nstatic const struct {\n"
                "    uint32_t owner_bytes, bytes, type;\n"
                "    char owner[8], checksum[%d], image[%d];\n"
                "} note __attribute__((section(\".note.pliant\"), aligned(4))) = {\n"
                "    %zu, %zu, %d, \"%s\", {0},",
                LIBRARY_CHECKSUM_BYTES, (int)round_up((int64_t)image->length, 4),
                sizeof LIBRARY_NOTE_OWNER, LIBRARY_CHECKSUM_BYTES + image->length,
                LIBRARY_NOTE_TYPE, LIBRARY_NOTE_OWNER);
    write_string(out, image);
    text_printf(out,
                "};\n\n__attribute__((visibility(\"default\"))) const struct pli_exported {\n"
                "    const char *image;\n"
                "    uint64_t image_bytes;\n"
                "    kernel_function *const *kernels;\n"
                "} %s = {note.image, %zu, kernels};\n",
                c->plan->name, image->length);
    return out->failed || image->failed ? mem_fail(out->length) : PLI_OK;
}

static pli_status fail_to_load(void) {
    if (pli_last_status() == PLI_ERROR_MEMORY) return PLI_ERROR_MEMORY;
    return FAIL(PLI_ERROR_COMPILER, "cannot load the compiled code: %s", pli_last_error());
}

static const char compiler_output[] = "the C compiler's output";

pli_status build_library(compilation *c) {
    TRY(write_image(c));
    TRY(toolchain_build(&c->code, c->plan->isa->compiler_flags, &c->library));
    return library_write_checksum(compiler_output, c->library.bytes, c->library.length)
               ? fail_to_load()
               : PLI_OK;
}

/* With no C compiler on the machine, the loop nests stay interpreted. */
static pli_status build_code(compilation *c) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (c->plan->kernel_count == 0) return PLI_OK;
    pli_status status = build_library(c);
    if (status == PLI_ERROR_UNSUPPORTED) {
        if (!atomic_flag_test_and_set(&warned))
            pli_report(PLI_LOG_WARNING, "loops are interpreted, which is much slower: %s",
                       pli_last_error());
        return PLI_OK;
    }
    TRY(status);
    c->loaded = library_load(compiler_output, c->library.bytes, c->library.length);
    return c->loaded ? PLI_OK : fail_to_load();
}

static void print_identity(text_buffer *out, const isa *set) {
    toolchain_print_flags(out, set->compiler_flags);
    toolchain_print_identity(out);
}

const compile_target cpu_target = {.name = "cpu",
                                   .runtime = &cpu_device,
                                   .emit = write_code,
                                   .build = build_code,
                                   .print_identity = print_identity,
                                   .load = library_load};
