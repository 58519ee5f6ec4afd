/* Syms flattened into straight-line code, which a call runs once to fill its table of sizes.
 * The table starts with the symbols' values, and each instruction fills the next slot. */
#ifndef PLIANT_SYM_FORMULA_H
#define PLIANT_SYM_FORMULA_H

#include "sym/sym.h"

typedef int32_t slot;

typedef struct {
    int64_t constant;
    sym_kind kind;
    slot a, b;
    int32_t unused; /* leaves no padding, since instructions are hashed */
} formula_instruction;

typedef struct {
    int symbol_count;
    VEC(formula_instruction) instructions;
} formula_code;

/* Both arenas must have `escape` set, since these functions do not check for failed allocations. */
typedef struct {
    formula_code *result;
    arena *result_memory, *memory;
    map slots; /* by instruction, and by name */
} formula_builder;

slot formula_constant(formula_builder *builder, int64_t value);
slot formula_apply(formula_builder *builder, sym_kind kind, slot a, slot b);
slot formula_of(formula_builder *builder, const sym *x); /* x has no loop variables */

static inline int formulas_slot_count(const formula_code *code) {
    return code->symbol_count + code->instructions.count;
}

/* False if anything overflowed. */
bool formulas_run(const formula_code *code, int64_t *slots);

#endif
