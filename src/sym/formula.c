/* Compiles syms to straight-line code, sharing common subexpressions, and runs that code. */
#include "sym/formula.h"

static slot append(formula_builder *builder, formula_instruction instruction) {
    slot *known = map_get(&builder->slots, &instruction, sizeof instruction);
    if (known) return *known;
    slot next = formulas_slot_count(builder->result);
    VEC_PUSH(builder->result_memory, &builder->result->instructions, instruction);
    map_put(&builder->slots, builder->memory, &instruction, sizeof instruction,
            arena_copy(builder->memory, &next, sizeof next));
    return next;
}

slot formula_constant(formula_builder *builder, int64_t value) {
    return append(builder, (formula_instruction){.kind = SYM_CONSTANT, .constant = value});
}

slot formula_apply(formula_builder *builder, sym_kind kind, slot a, slot b) {
    if (a == b && (kind == SYM_MIN || kind == SYM_MAX)) return a;
    return append(builder, (formula_instruction){.kind = kind, .a = a, .b = b});
}

static slot term_of(formula_builder *builder, sym_term term) {
    slot monomial = formula_of(builder, term.monomial);
    if (term.coefficient == 1) return monomial;
    return formula_apply(builder, SYM_PRODUCT, formula_constant(builder, term.coefficient),
                         monomial);
}

static slot slot_of_name(formula_builder *builder, const sym *name) {
    slot *known = map_get(&builder->slots, &name, sizeof(sym *));
    if (known) return *known;
    slot found = formula_of(builder, name->a);
    map_put(&builder->slots, builder->memory, &name, sizeof(sym *),
            arena_copy(builder->memory, &found, sizeof found));
    return found;
}

slot formula_of(formula_builder *builder, const sym *x) {
    if (x->kind == SYM_NAME) return slot_of_name(builder, x);
    if (x->kind == SYM_CONSTANT) return formula_constant(builder, x->constant);
    if (x->kind == SYM_SYMBOL) return x->index;
    if (x->kind != SYM_SUM) {
        slot a = formula_of(builder, x->a);
        return formula_apply(builder, x->kind, a, x->b ? formula_of(builder, x->b) : a);
    }
    slot sum = x->constant ? formula_constant(builder, x->constant) : term_of(builder, x->terms[0]);
    for (int i = x->constant ? 0 : 1; i < x->term_count; i++)
        sum = formula_apply(builder, SYM_SUM, sum, term_of(builder, x->terms[i]));
    return sum;
}

bool formulas_run(const formula_code *code, int64_t *slots) {
    bool overflow = false;
    int64_t *next = slots + code->symbol_count;
    for (int i = 0; i < code->instructions.count; i++) {
        const formula_instruction *instruction = &code->instructions.items[i];
        next[i] = instruction->kind == SYM_CONSTANT
                      ? instruction->constant
                      : sym_apply(instruction->kind, slots[instruction->a], slots[instruction->b],
                                  &overflow);
    }
    return !overflow;
}
