/* Running a loop nest without a C compiler, one element at a time. */
#include "compile/compilation.h"

#include "base/scalar.h"

#include <string.h>

typedef struct {
    const kernel_call *call;
    const loop_nest *nest;
    int64_t row;
    int64_t variables[SYM_MAX_LOOPS];

    /* A value is reused until a loop that it depends on advances, which mirrors the hoisting of
     * loop invariants in generated C. */
    int64_t clock, moved_at[SYM_MAX_LOOPS];
    int64_t computed_at[NEST_MAX_EXPRS];
    scalar values[NEST_MAX_EXPRS];
} interpreter;

static scalar value_of(interpreter *in, const expr *x);

static void move(interpreter *in, int loop, int64_t value) {
    in->variables[loop] = value;
    in->moved_at[loop] = ++in->clock;
}

static int64_t index_of(interpreter *in, const sym *index) {
    bool overflow = false; /* the entry checks have ruled it out */
    for (uint64_t rest = index->loops; rest; rest &= rest - 1) {
        const expr *from_data = in->nest->loops[__builtin_ctzll(rest)].value;
        if (from_data) in->variables[__builtin_ctzll(rest)] = value_of(in, from_data).integer;
    }
    return sym_evaluate(index, in->call->slots, in->variables, &overflow);
}

static void *memory_of(const interpreter *in, buffer *b) {
    return in->call->addresses[resolve_alias(b)->number];
}

static scalar rounded(scalar value, pli_dtype dtype) {
    return scalar_cast(value, dtype_is_real(dtype) ? PLI_F64 : PLI_I64, dtype);
}

static scalar reduce(interpreter *in, const expr *x) {
    scalar total = reduction_identity(x->op, x->dtype);
    for (int64_t i = 0, extent = index_of(in, in->nest->loops[x->loop].extent); i < extent; i++) {
        move(in, x->loop, i);
        total = map_apply(op_table[x->op]->combine, x->dtype,
                          (scalar[]){total, value_of(in, x->args[0])});
    }
    return rounded(total, x->dtype);
}

static scalar apply(interpreter *in, const expr *x) {
    scalar operands[3];
    int arity = op_table[x->op]->arity;
    for (int i = 0; i < arity; i++) operands[i] = value_of(in, x->args[i]);
    return map_result(x->op, x->args[arity - 1]->dtype, x->dtype, operands);
}

static scalar load(interpreter *in, const expr *x) {
    const weight_format format = format_of(x->source) ? index_of(in, format_of(x->source)) : 0;
    if (format)
        return (scalar){
            .real = (x->source->panels.plain_floats ? quantized_in_rows : quantized_in_panels)(
                memory_of(in, x->source), format, index_of(in, quantized_stride(x->source)),
                index_of(in, x->index))};
    return scalar_load(memory_of(in, x->source), x->dtype, index_of(in, x->index));
}

static scalar compute(interpreter *in, const expr *x) {
    const kernel_call *call = in->call;
    switch (x->kind) {
    case EXPR_INDEX: return (scalar){.integer = index_of(in, x->index)};
    case EXPR_LITERAL: return (scalar){.real = x->literal};
    case EXPR_LOAD: return load(in, x);
    case EXPR_MAP: return apply(in, x);
    case EXPR_REDUCE: return reduce(in, x);
    default:
        return (scalar){.real = call->block[(in->row - call->row_begin) * call->block_stride +
                                            in->variables[in->nest->column] - call->column_begin]};
    }
}

static scalar value_of(interpreter *in, const expr *x) {
    bool fresh = in->computed_at[x->id] > 0;
    for (uint64_t rest = x->loops; rest && fresh; rest &= rest - 1)
        fresh = in->moved_at[__builtin_ctzll(rest)] <= in->computed_at[x->id];
    if (!fresh) {
        in->values[x->id] = compute(in, x);
        in->computed_at[x->id] = in->clock;
    }
    return in->values[x->id];
}

static void run_row(interpreter *in) {
    const loop_nest *nest = in->nest;
    pli_dtype dtype = nest->target->dtype;
    scalar total = reduction_identity(nest->op, dtype);
    for (int64_t column = in->call->column_begin; column < in->call->column_end; column++) {
        move(in, nest->column, column);
        scalar value = value_of(in, nest->value);
        int64_t address = index_of(in, nest->address);
        if (nest->mode == STORE_COMBINE)
            total = scalar_load(memory_of(in, nest->target), dtype, address);
        total = nest->mode == STORE_SET
                    ? value
                    : map_apply(op_table[nest->op]->combine, dtype, (scalar[]){total, value});
        scalar_store(memory_of(in, nest->target), dtype, address, total);
    }
}

void interpret_nest(const kernel_call *call) {
    interpreter in;
    in.call = call;
    in.nest = call->context;
    in.clock = 0;
    memset(in.moved_at, 0, sizeof in.moved_at);
    memset(in.computed_at, 0, (size_t)in.nest->exprs.count * sizeof(int64_t));
    for (in.row = call->row_begin; in.row < call->row_end; in.row++) {
        int64_t rest = in.row;
        for (int i = in.nest->outer.count - 1; i >= 0; i--) {
            int loop = in.nest->outer.items[i];
            int64_t extent = index_of(&in, in.nest->loops[loop].extent);
            move(&in, loop, rest % extent);
            rest /= extent;
        }
        run_row(&in);
    }
}
