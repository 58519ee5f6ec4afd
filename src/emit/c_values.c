/* Emits types, indices and scalar expressions in C. */
#include "emit/emitter.h"

#include "base/scalar.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum { NAME_BYTES = 16 };

void emit_prelude(text_buffer *out, bool reads_quantized) {
    static const unsigned char prelude[] = {
#include "prelude_bytes.inc"
    };
    static const unsigned char quantized[] = {
#include "quantized_bytes.inc"
    };
    text_append(out, prelude, sizeof prelude);
    if (reads_quantized) text_append(out, quantized, sizeof quantized);
}

void begin_line(emitter *e) { text_printf(e->out, "%*s", 2 * e->indent, ""); }

void emit_line(emitter *e, const char *format, ...) {
    begin_line(e);
    va_list arguments;
    va_start(arguments, format);
    text_vprintf(e->out, format, arguments);
    va_end(arguments);
    text_add(e->out, "\n");
}

/* A 16-bit float is carried as its bits, since only casts look inside one. */
const char *value_type(pli_dtype dtype) {
    static const char *const names[] = {
        [PLI_BOOL] = "int32_t", [PLI_I32] = "int32_t",   [PLI_I64] = "int64_t",
        [PLI_F16] = "uint16_t", [PLI_BF16] = "uint16_t", [PLI_F32] = "float",
        [PLI_F64] = "double",   [PLI_I8] = "int8_t",     [PLI_I16] = "int16_t",
        [PLI_U8] = "uint8_t",   [PLI_U16] = "uint16_t",  [PLI_U32] = "uint32_t",
        [PLI_U64] = "uint64_t"};
    return names[dtype];
}

const char *memory_type(pli_dtype dtype) {
    return dtype == PLI_BOOL ? "uint8_t" : value_type(dtype);
}

static void emit_integer(emitter *e, int64_t value) {
    if (value == INT64_MIN)
        text_add(e->out, "INT64_MIN");
    else
        text_printf(e->out, value < 0 ? "(%" PRId64 "L)" : "%" PRId64 "L", value);
}

void emit_scalar(emitter *e, pli_dtype dtype, scalar value) {
    if (dtype == PLI_U64)
        text_printf(e->out, "%" PRIu64 "UL", (uint64_t)value.integer);
    else if (!dtype_is_real(dtype))
        emit_integer(e, value.integer);
    else if (isfinite(value.real))
        print_real(e->out, value.real);
    else
        text_printf(e->out, "f64_from_bits(0x%" PRIx64 "UL)", f64_bits(value.real));
}

/* ---- Indices. Loop-invariant parts are computed once per call, and passed in. ---- */

static void emit_parameter(emitter *e, const sym *x) {
    int index = 0;
    while (index < e->parameters->sizes.count && e->parameters->sizes.items[index] != x) index++;
    if (index == e->parameters->sizes.count)
        VEC_PUSH(e->task_list->memory, &e->parameters->sizes, x);
    text_printf(e->out, "s%d", index);
}

static void emit_binary(emitter *e, const char *opening, const sym *x, const char *between) {
    text_add(e->out, opening);
    emit_sym(e, x->a);
    text_add(e->out, between);
    if (x->b) emit_sym(e, x->b);
    text_add(e->out, ")");
}

static void emit_sum(emitter *e, const sym *x) {
    text_add(e->out, "(");
    for (int i = 0; i < x->term_count; i++) {
        text_add(e->out, i ? " + " : "");
        if (x->terms[i].coefficient != 1) emit_integer(e, x->terms[i].coefficient);
        text_add(e->out, x->terms[i].coefficient != 1 ? " * " : "");
        emit_sym(e, x->terms[i].monomial);
    }
    text_add(e->out, x->constant ? " + " : "");
    if (x->constant) emit_integer(e, x->constant);
    text_add(e->out, ")");
}

static void emit_with_loops(emitter *e, const sym *x) {
    const expr *from_data = x->kind == SYM_LOOP ? e->nest->loops[x->index].value : NULL;
    /* For such operands, C's division equals floor division. */
    bool plain = x->b && x->a->min >= 0 && x->b->min > 0;
    switch (x->kind) {
    case SYM_LOOP:
        text_printf(e->out, from_data ? "v%d" : "i%d", from_data ? from_data->id : x->index);
        break;
    case SYM_PRODUCT: emit_binary(e, "(", x, " * "); break;
    case SYM_FLOOR_DIV:
        emit_binary(e, plain ? "(int64_t)((uint64_t)" : "int_floor_div(", x, plain ? " / " : ", ");
        break;
    case SYM_MOD:
        emit_binary(e, plain ? "(int64_t)((uint64_t)" : "int_mod(", x, plain ? " % " : ", ");
        break;
    case SYM_MIN: emit_binary(e, "int_min(", x, ", "); break;
    case SYM_MAX: emit_binary(e, "int_max(", x, ", "); break;
    case SYM_NONNEGATIVE: emit_binary(e, "(", x, " >= 0"); break;
    case SYM_IS_ZERO: emit_binary(e, "(", x, " == 0"); break;
    default: emit_sum(e, x);
    }
}

void emit_sym(emitter *e, const sym *x) {
    if (sym_is_constant(x))
        emit_integer(e, x->constant);
    else if (!x->loops)
        emit_parameter(e, x);
    else
        emit_with_loops(e, x);
}

/* Aliases of one buffer keep separate names, so that aliasing does not change the text. */
static void emit_buffer(emitter *e, buffer *b) {
    int number = 0;
    while (number < e->buffers.count && e->buffers.items[number] != b) number++;
    if (number == e->buffers.count) {
        VEC_PUSH(e->task_list->memory, &e->buffers, b);
        VEC_PUSH(e->task_list->memory, &e->parameters->buffers, resolve_alias(b)->number);
    }
    text_printf(e->out, "b%d", number);
}

void emit_element(emitter *e, buffer *b, const sym *index) {
    if (format_of(b) && !e->assumes_floats) {
        emit_sym(e, format_of(b));
        text_add(e->out,
                 b->panels.plain_floats ? " ? quantized_in_rows(" : " ? quantized_in_panels(");
        emit_buffer(e, b);
        text_add(e->out, ", ");
        emit_sym(e, format_of(b));
        text_add(e->out, ", ");
        emit_sym(e, quantized_stride(b));
        text_add(e->out, ", ");
        emit_sym(e, index);
        text_add(e->out, ") : ");
    }
    emit_buffer(e, b);
    text_add(e->out, "[");
    emit_sym(e, index);
    text_add(e->out, "]");
}

/* ---- Values ---- */

void emit_cast(emitter *e, pli_dtype from, pli_dtype to, const char *value) {
    bool widen = dtype_is_half(from) && from != to;
    if (from == to)
        text_add(e->out, "(");
    else if (to == PLI_BOOL)
        text_add(e->out, "0 != (");
    else if (dtype_is_half(to))
        text_printf(e->out, "f32_to_%s((float)", pli_dtype_name(to));
    else if (dtype_is_real(from) && !dtype_is_real(to))
        text_printf(e->out, "real_to_%s(", pli_dtype_name(to));
    else
        text_printf(e->out, "(%s)(", value_type(to));
    text_printf(e->out, "%s%s(%s))", widen ? pli_dtype_name(from) : "", widen ? "_to_f32" : "",
                value);
}

static void emit_bitcast(emitter *e, pli_dtype from, pli_dtype to, const char *value) {
    if (from == PLI_F32 || from == PLI_F64)
        text_printf(e->out, "%s_bits(%s)", pli_dtype_name(from), value);
    else if (to == PLI_F32 || to == PLI_F64)
        text_printf(e->out, "%s_from_bits(%s)", pli_dtype_name(to), value);
    else
        text_add(e->out, value);
}

void emit_map(emitter *e, op_id op, pli_dtype dtype, const char *result,
              const char *const *operands) {
    const op_def *def = op_table[op];
    begin_line(e);
    text_add(e->out, "{ ");
    if (dtype_is_integer(dtype))
        text_printf(e->out, "enum { width = %zu, is_u64 = %d }; ", 8 * pli_dtype_size(dtype),
                    dtype == PLI_U64);
    for (int i = 0; operands[i]; i++)
        text_printf(e->out, "const %s %c = %s; ",
                    value_type(op == OP_where && i == 0 ? PLI_BOOL : dtype), 'a' + i, operands[i]);
    text_printf(e->out, "%s = %s; }\n", result,
                dtype_is_real(dtype) ? def->on_reals : def->on_integers);
}

/* Whether a constant looks like a hash or a seed. It is passed in, since knowing it would not help
 * the compiler, and nests that differ only in such constants then share a function. */
static bool is_arbitrary(const sym *x) {
    const uint64_t changes = (uint64_t)x->constant ^ (uint64_t)x->constant >> 1;
    return sym_is_constant(x) && int_max(x->constant, ~x->constant) > 1 << 20 &&
           count_ones(changes, 64) > 6;
}

void emit_declaration(emitter *e, const expr *x) {
    char own[NAME_BYTES], names[3][NAME_BYTES] = {""};
    snprintf(own, sizeof own, "v%d", x->id);
    pli_dtype operand_dtype = x->dtype; /* the last operand's, which is never a condition */
    for (int i = 0; i < 3 && x->args[i]; i++) {
        snprintf(names[i], sizeof names[i], "v%d", x->args[i]->id);
        operand_dtype = x->args[i]->dtype;
    }
    if (x->kind == EXPR_MAP && x->op != OP_cast && x->op != OP_bitcast) {
        emit_line(e, "%s %s;", value_type(x->dtype), own);
        emit_map(e, x->op, operand_dtype, own,
                 (const char *[]){names[0], x->args[1] ? names[1] : NULL,
                                  x->args[2] ? names[2] : NULL, NULL});
        return;
    }
    begin_line(e);
    text_printf(e->out, "const %s %s = ", value_type(x->dtype), own);
    switch (x->kind) {
    case EXPR_INDEX: (is_arbitrary(x->index) ? emit_parameter : emit_sym)(e, x->index); break;
    case EXPR_LITERAL: emit_scalar(e, x->dtype, (scalar){.real = x->literal}); break;
    case EXPR_LOAD: emit_element(e, x->source, x->index); break;
    case EXPR_PRODUCT: text_printf(e->out, "product[i%d - first_column]", e->nest->column); break;
    default: (x->op == OP_bitcast ? emit_bitcast : emit_cast)(e, operand_dtype, x->dtype, names[0]);
    }
    text_add(e->out, x->kind == EXPR_LOAD && x->dtype == PLI_BOOL ? " != 0;\n" : ";\n");
}
