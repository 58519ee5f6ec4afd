/* A program's memory use, as formulas and at given sizes. The formulas are recovered from the
 * instructions that a call runs to size its scratch memory. */
#include "compile/explanation.h"

#include "base/memory.h"
#include "base/options.h"

#include <inttypes.h>
#include <string.h>

enum { PART_TERMS = 64, PART_WEIGHT = 1500, MAX_CANDIDATES = 1 << 16 };

/* ---- Formulas ---- */

/* Converts a routine's slots back to syms over the main program's symbols. */
typedef struct {
    compilation *c;
    const routine *code;
    const sym **values; /* by slot; filled in on demand */
} slot_reader;

static slot_reader reader_of(compilation *c, const routine *code) {
    return (slot_reader){c, code,
                         ARENA_NEW(&c->memory, const sym *, formulas_slot_count(&code->formulas))};
}

static const formula_instruction *instruction_at(const slot_reader *r, slot at) {
    const formula_code *formulas = &r->code->formulas;
    return at < formulas->symbol_count ? NULL
                                       : &formulas->instructions.items[at - formulas->symbol_count];
}

static const sym *read_slot(const slot_reader *r, slot at) {
    if (r->values[at]) return r->values[at];
    sym_pool *pool = &r->c->graph->syms;
    const formula_instruction *instruction = instruction_at(r, at);
    if (!instruction || instruction->kind == SYM_CONSTANT)
        return sym_constant(pool, instruction ? instruction->constant : 0);
    const sym *x = sym_combine(pool, instruction->kind, read_slot(r, instruction->a),
                               read_slot(r, instruction->b));
    bool is_long = x->weight > PART_WEIGHT / 2 || x->term_count > PART_TERMS;
    return r->values[at] = is_long ? sym_name(pool, x) : x;
}

static void add_part(compilation *c, byte_formula *formula, const sym *part) {
    for (const sym **known = formula->items; known && known < formula->items + formula->count;
         known++)
        if ((*known)->term_count + part->term_count <= PART_TERMS &&
            (*known)->weight + part->weight <= PART_WEIGHT) {
            *known = sym_add(&c->graph->syms, *known, part);
            return;
        }
    VEC_PUSH(&c->memory, formula, part);
}

static void add_slot(const slot_reader *r, slot at, byte_formula *formula) {
    const formula_instruction *instruction = instruction_at(r, at);
    for (; instruction && instruction->kind == SYM_SUM;
         instruction = instruction_at(r, at = instruction->a))
        add_part(r->c, formula, read_slot(r, instruction->b));
    add_part(r->c, formula, read_slot(r, at));
}

/* Loops at the same depth share one frame, which needs the maximum of their sizes. Where that
 * expression would be too long, their sum is used as an upper bound. */
static void take_maximum(compilation *c, byte_formula *most, const byte_formula *need) {
    if (most->count == 1 && need->count == 1 && most->items[0]->weight <= PART_WEIGHT)
        most->items[0] = sym_max(&c->graph->syms, most->items[0], need->items[0]);
    else
        for (int i = 0; i < need->count; i++) add_part(c, most, need->items[i]);
}

/* A body's sizes are taken at its first and last iterations, since they are assumed to be monotonic
 * in the index. */
static void add_frames(pli_explanation *e, const slot_reader *r, byte_formula *frames) {
    compilation *c = e->compiled;
    sym_pool *pool = &c->graph->syms;
    byte_formula own = {0};
    add_slot(r, r->code->scratch_bytes, &own);
    take_maximum(c, frames, &own);
    e->max_head_size = sym_max(pool, e->max_head_size, read_slot(r, r->code->max_head_size));
    e->packs_patches |= r->code->packs_patches;
    for (int i = 0; i < r->code->thunks.count; i++) {
        if (r->code->thunks.items[i].kind != THUNK_LOOP) continue;
        const plan_loop *loop = r->code->thunks.items[i].loop;
        const sym *zero = sym_constant(pool, 0),
                  *last = sym_max(pool, sym_plus(pool, read_slot(r, loop->bound), -1), zero);
        for (int end = 0; end < 2; end++) {
            slot_reader body = reader_of(c, loop->body);
            body.values[0] = end ? last : zero;
            for (int j = 0; j < loop->sizes.count; j++)
                body.values[loop->sizes.items[j].inner] = read_slot(r, loop->sizes.items[j].outer);
            add_frames(e, &body, frames + 1);
        }
    }
}

void find_memory_formulas(pli_explanation *e) {
    compilation *c = e->compiled;
    sym_pool *pool = &c->graph->syms;
    for (int i = 0; i < first_temporary(&c->plan->main); i++) {
        const buffer *b = c->task_list.buffers.items[i];
        memory_need need = b->kind == BUFFER_INPUT   ? NEED_INPUTS
                           : b->kind == BUFFER_STATE ? NEED_STATES
                                                     : NEED_OUTPUTS;
        add_part(c, &e->needs[need], sym_times(pool, b->count, (int64_t)pli_dtype_size(b->dtype)));
    }
    slot_reader top = reader_of(c, &c->plan->main);
    for (int i = 0; i < top.code->formulas.symbol_count; i++)
        top.values[i] = pool->symbols.items[i];
    byte_formula frames[PLI_MAX_NESTING + 1] = {0};
    e->max_head_size = sym_constant(pool, 0);
    add_frames(e, &top, frames);
    for (int depth = 0; depth < COUNT_OF(frames); depth++)
        for (int i = 0; i < frames[depth].count; i++)
            add_part(c, &e->needs[NEED_SCRATCH], frames[depth].items[i]);
}

/* ---- Numbers ---- */

typedef struct {
    const pli_explanation *e;
    int64_t *values; /* of the symbols */
    int threads;
} call;

static pli_status find_symbol(const call *at, const char *name, const sym **symbol) {
    *symbol = name ? sym_find(&at->e->compiled->graph->syms, name, strlen(name)) : NULL;
    return *symbol ? PLI_OK
                   : FAIL(PLI_ERROR_ARGUMENT, "the program has no symbol %s", name ? name : "NULL");
}

static pli_status set_symbol(call *at, pli_symbol_value given) {
    const sym *symbol;
    TRY(find_symbol(at, given.name, &symbol));
    at->values[symbol->index] = given.value;
    if (given.value < symbol->min || given.value > symbol->max)
        return FAIL(PLI_ERROR_ARGUMENT, "%s = %" PRId64 " is outside %" PRId64 " to %" PRId64,
                    given.name, given.value, symbol->min, symbol->max);
    return PLI_OK;
}

/* The caller frees at->values, even after a failure. */
static pli_status describe_call(call *at, const pli_call_sizes *given) {
    pli_call_sizes sizes;
    if (!at->e) return FAIL(PLI_ERROR_ARGUMENT, "the explanation is NULL");
    TRY(options_read(&sizes, sizeof sizes, given, "pli_call_sizes"));
    if (sizes.count > 0 && !sizes.symbols) return FAIL(PLI_ERROR_ARGUMENT, "the symbols are NULL");
    const sym_pool *pool = &at->e->compiled->graph->syms;
    at->values = mem_zeroed((size_t)pool->symbols.count, sizeof(int64_t));
    if (!at->values) return PLI_ERROR_MEMORY;
    pli_runner *runner = pli_runner_new(
        &(pli_runner_options){.size = sizeof(pli_runner_options), .threads = sizes.threads});
    if (!runner) return pli_last_status();
    at->threads = pli_runner_threads(runner);
    pli_runner_free(runner);
    for (int i = 0; i < pool->symbols.count; i++)
        at->values[i] =
            int_max(pool->symbols.items[i]->min, int_min(0, pool->symbols.items[i]->max));
    for (int i = 0; i < sizes.count; i++) TRY(set_symbol(at, sizes.symbols[i]));
    return PLI_OK;
}

/* Evaluates the formulas at the call's sizes. Returns false on overflow. */
static bool measure(const call *at, pli_memory_need *need) {
    bool overflow = false;
    int64_t *parts[NEEDS] = {&need->inputs, &need->states, &need->outputs, &need->scratch};
    int64_t head = sym_evaluate(at->e->max_head_size, at->values, NULL, &overflow);
    overflow |= head > INT32_MAX;
    *need = (pli_memory_need){.workspace =
                                  overflow ? 0
                                           : frame_workspace_floats(head, at->e->packs_patches) *
                                                 (int64_t)sizeof(float) * (at->threads + 1)};
    need->total = need->workspace;
    for (int kind = 0; kind < NEEDS; kind++) {
        for (int i = 0; i < at->e->needs[kind].count; i++) {
            int64_t bytes = sym_evaluate(at->e->needs[kind].items[i], at->values, NULL, &overflow);
            *parts[kind] = sym_apply(SYM_SUM, *parts[kind], bytes, &overflow);
        }
        need->total = sym_apply(SYM_SUM, need->total, *parts[kind], &overflow);
    }
    return !overflow;
}

pli_status pli_explanation_memory(const pli_explanation *explanation, const pli_call_sizes *sizes,
                                  pli_memory_need *need) {
    call at = {.e = explanation};
    pli_memory_need found;
    pli_status status = describe_call(&at, sizes);
    if (status == PLI_OK && !measure(&at, &found))
        status = FAIL(PLI_ERROR_ARGUMENT, "the memory at these sizes overflows 64 bits");
    mem_free(at.values);
    TRY(status);
    return options_write(need, &found, sizeof found, "pli_memory_need");
}

/* ---- The largest value of a symbol that fits a budget ---- */

static bool holds(const call *at, const graph_requirement *rule, double *slack) {
    bool overflow = false;
    int64_t left = sym_evaluate(rule->left, at->values, NULL, &overflow),
            right = sym_evaluate(rule->right, at->values, NULL, &overflow);
    *slack = overflow ? -0x1p64 : (double)right - (double)left;
    return sym_evaluate(rule->count, at->values, NULL, &overflow) == 0 ||
           (!overflow && relation_holds(rule->kind, left, right));
}

/* Whether `value` and all larger values are ruled out: memory is over the budget, or an entry check
 * fails by more than it does at `least`. */
static bool is_too_large(const call *at, const sym *symbol, int64_t least, int64_t value,
                         int64_t budget) {
    const graph_rules *rules = &at->e->compiled->graph->rules;
    for (int i = 0; i < rules->requirements.count; i++) {
        const graph_requirement *rule = &rules->requirements.items[i];
        double slack_at_least, slack;
        at->values[symbol->index] = least;
        holds(at, rule, &slack_at_least);
        at->values[symbol->index] = value;
        if (holds(at, rule, &slack)) continue;
        if (rule->kind == RELATION_LE && slack < slack_at_least) return true;
        if (rule->kind == RELATION_EQ &&
            (slack < 0 ? slack < slack_at_least : slack > slack_at_least))
            return true;
    }
    pli_memory_need need;
    at->values[symbol->index] = value;
    return !measure(at, &need) || need.total > budget;
}

static const graph_requirement *first_failure(const call *at) {
    const graph_rules *rules = &at->e->compiled->graph->rules;
    for (int i = 0; i < rules->requirements.count; i++)
        if (!holds(at, &rules->requirements.items[i], &(double){0}))
            return &rules->requirements.items[i];
    return NULL;
}

static pli_status search(call *at, const char *name, int64_t budget, int64_t *largest) {
    const sym *symbol;
    TRY(find_symbol(at, name, &symbol));
    int64_t least = int_max(symbol->min, int_min(0, symbol->max)), low = least;
    if (is_too_large(at, symbol, least, least, budget)) {
        pli_memory_need need;
        measure(at, &need);
        return FAIL(PLI_ERROR_ARGUMENT,
                    "nothing fits in %" PRId64 " bytes: %s = %" PRId64 " needs %" PRId64, budget,
                    name, least, need.total);
    }
    for (int64_t high = symbol->max; low < high;) {
        int64_t middle = high - (high - low) / 2;
        if (is_too_large(at, symbol, least, middle, budget))
            high = middle - 1;
        else
            low = middle;
    }
    const graph_requirement *failed = NULL;
    *largest = low - int_mod(low, symbol->divisor);
    for (int tried = 0; tried < MAX_CANDIDATES && *largest >= least; tried++) {
        at->values[symbol->index] = *largest;
        if (!(failed = first_failure(at))) return PLI_OK;
        *largest -= symbol->divisor;
    }
    return FAIL(PLI_ERROR_ARGUMENT, "no %s that fits in %" PRId64 " bytes passes the check \"%s\"",
                name, budget, failed ? failed->what : "of its divisor");
}

pli_status pli_explanation_largest(const pli_explanation *explanation, const pli_call_sizes *sizes,
                                   const char *symbol, int64_t budget, int64_t *largest) {
    call at = {.e = explanation};
    int64_t found = 0;
    pli_status status = describe_call(&at, sizes);
    if (status == PLI_OK) status = search(&at, symbol, budget, &found);
    mem_free(at.values);
    if (status == PLI_OK && largest) *largest = found;
    return status;
}
