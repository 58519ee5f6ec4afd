/* Serialises and deserialises plans. One traversal does both, so they cannot disagree. An image is
 * a version, then varints and strings in the order below. A field that is added after a release
 * needs a new IMAGE_VERSION, and is visited only `if (io->version >= that)`. */
#include "runtime/image.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "runtime/device.h"

#include <string.h>

typedef struct {
    text_buffer *out; /* NULL when reading */
    const unsigned char *next, *end;
    arena *memory; /* its allocations never return NULL */
    int64_t version;
    bool has_grids;
    int depth;
    bool damaged; /* once this is set, everything reads as zero */
} image_io;

/* ---- Values ---- */

/* A zigzag varint: seven bits a byte, the low ones first, with the sign in bit 0. */
static int64_t integer(image_io *io, int64_t value) {
    uint64_t bits = 0;
    if (io->out) {
        bits = ((uint64_t)value << 1) ^ (value < 0 ? UINT64_MAX : 0);
        for (; bits >= 0x80; bits >>= 7) text_append(io->out, &(uint8_t){bits | 0x80}, 1);
        text_append(io->out, &(uint8_t){bits}, 1);
        return value;
    }
    for (int shift = 0; !io->damaged && io->next < io->end && shift < 64; shift += 7) {
        bits |= (uint64_t)(*io->next & 0x7f) << shift;
        if (*io->next++ < 0x80) return (int64_t)((bits >> 1) ^ (0 - (bits & 1)));
    }
    io->damaged = true;
    return 0;
}

static int within(image_io *io, int64_t value, int64_t most) {
    value = integer(io, value);
    io->damaged |= !io->out && (value < 0 || value > most);
    return io->damaged ? 0 : (int)value;
}

/* Each item takes at least a byte, so a valid count is at most the number of bytes left. */
static int length(image_io *io, int64_t count) {
    return within(io, count, io->out ? 0 : int_min(io->end - io->next - 1, INT32_MAX));
}

static void string(image_io *io, const char **text) {
    int with_nul = within(io, *text ? (int64_t)strlen(*text) + 1 : 0, INT32_MAX);
    if (with_nul == 0) return;
    if (io->out) {
        text_add(io->out, *text);
    } else if (with_nul - 1 <= io->end - io->next) {
        *text = memcpy(ARENA_NEW(io->memory, char, with_nul), io->next, (size_t)with_nul - 1);
        io->next += with_nul - 1;
    } else {
        io->damaged = true;
    }
}

/* Returns the array that `*pointer` points to. When reading, it is allocated first. */
static void *items(image_io *io, void *pointer, int count, size_t item_bytes) {
    void *found;
    memcpy(&found, pointer, sizeof found);
    if (!io->out) found = arena_alloc(io->memory, (size_t)count, item_bytes);
    return *(void **)memcpy(pointer, &found, sizeof found);
}

#define FIELD(field) ((field) = (__typeof__(field))integer(io, (int64_t)(field)))
#define ITEMS(pointer, count) items(io, &(pointer), count, sizeof *(pointer))

/* Visits a count, then each item. */
#define EACH(type, item, pointer, count)                                            \
    for (type *item = ((count) = length(io, count), (type *)ITEMS(pointer, count)), \
              *item##_end = (count) ? item + (count) : item;                        \
         item < item##_end; item++)
#define EACH_OF(type, item, vec) EACH(type, item, (vec).items, (vec).count)

/* The count is stored too, so that the array can grow between releases. */
static void array(image_io *io, int32_t *values, int used, int capacity) {
    for (int i = 0, count = within(io, used, capacity); i < count; i++) FIELD(values[i]);
}

/* ---- Plans ---- */

static void visit_routine(image_io *io, routine *code);

static void visit_port(image_io *io, plan_port *port) {
    string(io, &port->name);
    string(io, &port->type);
    FIELD(port->dtype);
    port->rank = within(io, port->rank, PLI_MAX_RANK);
    for (int axis = 0; axis < port->rank; axis++) FIELD(port->shape[axis]);
    FIELD(port->binding_axes);
    FIELD(port->symbol);
    FIELD(port->panels.axis);
    if (io->version >= 2) {
        FIELD(port->panels.either_axis);
        FIELD(port->panels.plain_floats);
    } else {
        port->panels.only_int8 = true;
    }
    FIELD(port->layout);
    FIELD(port->assigned);
}

static void visit_requirement(image_io *io, plan_requirement *rule) {
    FIELD(rule->kind);
    FIELD(rule->left);
    FIELD(rule->right);
    FIELD(rule->count);
    string(io, &rule->what);
    string(io, &rule->left_text);
    string(io, &rule->right_text);
    EACH_OF(slot, symbol, rule->symbols) FIELD(*symbol);
}

static void visit_view(image_io *io, plan_view *view) {
    if (FIELD(view->buffer) == NO_BUFFER) return;
    FIELD(view->dtype);
    FIELD(view->offset);
    view->rank = within(io, view->rank, PLI_MAX_RANK);
    for (int axis = 0; axis < view->rank; axis++) {
        FIELD(view->shape[axis]);
        FIELD(view->strides[axis]);
    }
    if (io->version >= 2) {
        FIELD(view->panel_stride);
        FIELD(view->panels_cross_rows);
        FIELD(view->format);
    } else {
        view->panel_stride = view->panels_cross_rows = view->format = NO_SLOT;
    }
}

static void visit_nest(image_io *io, plan_nest *nest) {
    if (FIELD(nest->kernel) == NO_KERNEL) return;
    EACH(int32_t, number, nest->buffers, nest->buffer_count) FIELD(*number);
    EACH(int32_t, size, nest->sizes, nest->size_count) FIELD(*size);
    FIELD(nest->rows);
    FIELD(nest->columns);
    FIELD(nest->work);
    FIELD(nest->row_group);
    FIELD(nest->splits_columns);
    FIELD(nest->element_bytes);
    if (!io->has_grids) return;
    FIELD(nest->grid.division);
    FIELD(nest->grid.reductions);
    FIELD(nest->grid.any_reduction);
    FIELD(nest->grid.down_columns);
    FIELD(nest->grid.reduced);
}

static void visit_loop(image_io *io, plan_loop *loop) {
    routine *body = ITEMS(loop->body, 1);
    io->damaged |= ++io->depth > PLI_MAX_NESTING;
    visit_routine(io, body);
    io->depth--;
    port_link *ports = ITEMS(loop->ports, first_temporary(body));
    for (int i = 0; i < first_temporary(body); i++) {
        FIELD(ports[i].buffer);
        FIELD(ports[i].stride_bytes);
    }
    EACH_OF(size_link, link, loop->sizes) {
        FIELD(link->inner);
        FIELD(link->outer);
    }
    FIELD(loop->bound);
    FIELD(loop->flag_count);
    FIELD(loop->count);
    FIELD(loop->flags);
    FIELD(loop->iterations);
    FIELD(loop->reversed);
}

static void visit_matmul(image_io *io, plan_thunk *thunk) {
    io->damaged |= thunk->view_count != 2;
    if (io->version >= 2) {
        thunk->joined = within(io, thunk->joined, MATMUL_MAX_JOINED - 1);
    } else if (!io->damaged) {
        plan_view *right = (plan_view *)&thunk->views[1];
        FIELD(right->panel_stride);
        FIELD(right->format);
    }
}

/* An earlier release's attention has fewer operands, and its backward kernel one result fewer. */
static void extend_attention(image_io *io, plan_thunk *thunk) {
    const int count = kernel_signatures[thunk->kernel.id].operands;
    if (thunk->view_count != count - ATTENTION_LATER_OPERANDS) return;
    plan_view *views = ARENA_NEW(io->memory, plan_view, count);
    for (int i = 0; i < count; i++)
        views[i] = i < ATTENTION_SOFT_CAP   ? thunk->views[i]
                   : i < ATTENTION_OPERANDS ? (plan_view){.buffer = NO_BUFFER}
                                            : thunk->views[i - ATTENTION_LATER_OPERANDS];
    thunk->views = views;
    thunk->view_count = count;
    thunk->kernel.results[ATTENTION_POSITION_GRADIENT] = NO_BUFFER;
}

static void visit_kernel(image_io *io, plan_thunk *thunk) {
    const kernel_id id = thunk->kernel.id = within(io, thunk->kernel.id, KERNEL_COUNT - 1);
    array(io, thunk->kernel.attrs, kernel_signatures[id].attrs, KERNEL_MAX_ATTRS);
    array(io, thunk->kernel.results, kernel_signatures[id].results, KERNEL_MAX_RESULTS);
    FIELD(thunk->kernel.scratch);
    if (id == KERNEL_attention || id == KERNEL_attention_backward) extend_attention(io, thunk);
}

static void visit_thunk(image_io *io, plan_thunk *thunk) {
    FIELD(thunk->kind);
    EACH(plan_view, view, thunk->views, thunk->view_count) visit_view(io, view);
    visit_nest(io, &thunk->nest);
    switch (thunk->kind) {
    case THUNK_NEST:
        if (io->version >= 2) thunk->joined = within(io, thunk->joined, MAX_JOINED_NESTS - 1);
        return;
    case THUNK_MATMUL: visit_matmul(io, thunk); return;
    case THUNK_KERNEL: visit_kernel(io, thunk); return;
    case THUNK_COPY:
        FIELD(thunk->copy.from);
        FIELD(thunk->copy.to);
        FIELD(thunk->copy.bytes);
        return;
    case THUNK_CHECK:
        FIELD(thunk->check.min);
        FIELD(thunk->check.limit);
        string(io, &thunk->check.what);
        return;
    case THUNK_LOOP: visit_loop(io, ITEMS(thunk->loop, 1)); return;
    case THUNK_EXCHANGE: FIELD(thunk->event); return;
    case THUNK_CALL: break; /* only the reference backend makes these */
    }
    io->damaged = true;
}

static void visit_routine(image_io *io, routine *code) {
    EACH_OF(plan_symbol, symbol, code->symbols) {
        string(io, &symbol->name);
        FIELD(symbol->min);
        FIELD(symbol->max);
        FIELD(symbol->divisor);
    }
    FIELD(code->formulas.symbol_count);
    EACH_OF(formula_instruction, formula, code->formulas.instructions) {
        if (FIELD(formula->kind) == SYM_CONSTANT) {
            FIELD(formula->constant);
        } else {
            FIELD(formula->a);
            FIELD(formula->b);
        }
    }
    EACH_OF(plan_requirement, rule, code->requirements) visit_requirement(io, rule);
    EACH_OF(plan_port, port, code->inputs) visit_port(io, port);
    EACH_OF(plan_port, port, code->states) visit_port(io, port);
    EACH_OF(plan_port, port, code->outputs) visit_port(io, port);
    EACH_OF(slot, offset, code->temporary_offsets) FIELD(*offset);
    FIELD(code->scratch_bytes);
    FIELD(code->max_head_size);
    if (io->version >= 2) FIELD(code->packs_patches);
    EACH_OF(plan_thunk, thunk, code->thunks) visit_thunk(io, thunk);
}

static void visit_program(image_io *io, pli_program *plan, const char **isa_name) {
    io->has_grids = plan->device->id != PLI_DEVICE_CPU;
    string(io, isa_name);
    string(io, &plan->name);
    string(io, &plan->label);
    FIELD(plan->thunk_count);
    FIELD(plan->kernel_count);
    FIELD(plan->state_copies);
    FIELD(plan->writes_state);
    visit_routine(io, &plan->main);
}

void image_write(text_buffer *out, const pli_program *plan) {
    image_io io = {.out = out};
    io.version = integer(&io, IMAGE_VERSION);
    visit_program(&io, (pli_program *)plan, &(const char *){plan->isa->name});
}

/* ---- Loading ---- */

static pli_status choose_isa(const char *origin, pli_program *plan, const char *name) {
    plan->isa = plan_find_isa(name);
    while (plan->isa && plan->isa->without_unit && !plan->isa->supported()) {
        plan->isa = plan->isa->without_unit;
        name = plan->isa->name;
    }
    if (plan->isa && (!plan->isa->supported || plan->isa->supported())) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "%s needs the instruction set %s, which this CPU lacks; export it for another, "
                "such as portable",
                origin, name);
}

static pli_status read_program(const char *origin, image_io *io, pli_program *plan) {
    io->version = integer(io, 0);
    if (io->version > IMAGE_VERSION)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s is from a newer release: its format is version %lld, and Pliant %s reads "
                    "up to version %d",
                    origin, (long long)io->version, PLI_VERSION, IMAGE_VERSION);
    const char *isa_name = NULL;
    io->damaged |= io->version < 1;
    visit_program(io, plan, &isa_name);
    if (io->damaged || io->next != io->end || !isa_name || !plan->name)
        return FAIL(PLI_ERROR_FORMAT, "%s is damaged: its plan cannot be read", origin);
    return choose_isa(origin, plan, isa_name);
}

static pli_status read_with_escape(const char *origin, image_io *io, pli_program *plan) {
    jmp_buf escape;
    plan->memory.escape = &escape;
    if (setjmp(escape)) return PLI_ERROR_MEMORY;
    pli_status status = read_program(origin, io, plan);
    plan->memory.escape = NULL;
    return status;
}

pli_program *image_read(const char *origin, const device *on, const void *image, size_t bytes) {
    pli_program *plan = plan_new();
    if (!plan) return NULL;
    plan->device = on;
    const unsigned char *start = image;
    image_io io = {.next = start, .end = start + bytes, .memory = &plan->memory};
    if (read_with_escape(origin, &io, plan) == PLI_OK) return plan;
    pli_program_free(plan);
    return NULL;
}

static void link_routine(const routine *code, kernel_function *const *kernels) {
    for (int i = 0; i < code->thunks.count; i++) {
        plan_thunk *thunk = &code->thunks.items[i];
        if (thunk->nest.kernel != NO_KERNEL) thunk->nest.function = kernels[thunk->nest.kernel - 1];
        if (thunk->kind == THUNK_LOOP) link_routine(thunk->loop->body, kernels);
    }
}

void image_link(pli_program *plan, kernel_function *const *kernels) {
    link_routine(&plan->main, kernels);
}

pli_program *pli_program_link(const pli_exported *exported) {
    if (!exported) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_program_link: the export is NULL");
        return NULL;
    }
    double start = clock_seconds();
    pli_program *plan =
        image_read("the linked export", &cpu_device, exported->image, exported->image_bytes);
    if (plan) image_link(plan, exported->kernels);
    return plan_count(plan, start);
}
