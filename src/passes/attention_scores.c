/* Reads the ops between attention's first matmul and its softmax as a scale, a soft cap, and terms
 * that mask the scores or add to them. See attention.h. */
#include "passes/attention.h"

#include <math.h>

static pli_value *f32_literal(pli_graph *g, double value) {
    return pli_cast(pli_float(g, value), PLI_F32);
}

pli_value *term_as_bias(const score_term *term) {
    if (!term->mask) return term->bias;
    pli_graph *g = term->mask->graph;
    return pli_where(term->mask, term->bias ? term->bias : f32_literal(g, 0),
                     f32_literal(g, term->fill));
}

static bool add_term(score_form *form, score_term term) {
    if (form->term_count == MOST_SCORE_TERMS || !(term.mask || term.bias)) return false;
    form->terms[form->term_count++] = term;
    return true;
}

/* Splits a bias into terms, so that one for keys and one for distances need no sum. */
static bool add_bias(mask_reader *r, score_form *form, pli_value *bias) {
    if (!bias) return false;
    const two_values two = as_two_values(r, bias);
    for (int kept = 0; two.condition && kept < 2; kept++)
        if (two.values[kept].real == 0 && two.values[!kept].real < 0)
            return add_term(form, (score_term){kept ? two.condition : negated(two.condition),
                                               .fill = two.values[!kept].real});
    pli_value *sum = without_expands(bias);
    while (sum->op == OP_cast && dtype_is_real(sum->args[0]->dtype))
        sum = without_expands(sum->args[0]);
    if (sum->op == OP_add && sum->dtype == PLI_F32 && depends_on_pairs(r->match, sum) &&
        r->fuel-- > 0 && !by_distance(r, sum))
        return add_bias(r, form, sum->args[0]) && add_bias(r, form, sum->args[1]);
    return add_term(form, (score_term){.bias = without_expands(bias)});
}

/* Leaves at most one term, which is a bias. */
static bool sum_terms(score_form *form) {
    pli_value *sum = NULL;
    for (int i = 0; i < form->term_count; i++) {
        if (!is_additive(&form->terms[i])) return false;
        sum = sum ? pli_add(sum, term_as_bias(&form->terms[i])) : term_as_bias(&form->terms[i]);
    }
    form->terms[0] = (score_term){.bias = sum};
    form->term_count = sum != NULL;
    return true;
}

/* A finite fill replaces the earlier terms too, so they become one with it. */
static bool add_mask(score_form *form, pli_value *mask, double fill) {
    score_term term = {mask, .fill = fill, .replaces = true}, *first = form->terms;
    if (!mask || !(fill < 0)) return false;
    if (!isfinite(fill)) return add_term(form, term);
    if (form->term_count == 1 && first->replaces && first->fill == fill)
        term.mask = pli_and(first->mask, mask);
    else if (!sum_terms(form))
        return false;
    term.bias = first->bias;
    form->term_count = 0;
    return add_term(form, term);
}

/* Two finite fills may add up to minus infinity, which scaling them apart would prevent. */
static bool may_overflow(const score_form *form) {
    int finite = 0;
    for (int i = 0; i < form->term_count; i++)
        finite += form->terms[i].mask && isfinite(form->terms[i].fill);
    return finite > 1;
}

static void round_fills(score_form *form, pli_dtype dtype) {
    for (int i = 0; i < form->term_count; i++)
        form->terms[i].fill =
            scalar_cast((scalar){.real = form->terms[i].fill}, PLI_F64, dtype).real;
}

/* A factor after a mask or a cap must be a known positive number. */
static bool multiply(mask_reader *r, score_form *form, pli_value *operand, bool divides) {
    if (pli_rank(operand) != 0 || !operand) return false;
    pli_value *(*apply)(pli_value *, pli_value *) = divides ? pli_div : pli_mul;
    form->scale = apply(form->scale, operand);
    if (form->term_count == 0 && form->soft_cap == 0) return true;
    scalar number;
    if (!constant_value(r, operand, &number) || !(number.real > 0) || !isnormal((float)number.real))
        return false;
    if (may_overflow(form) && !sum_terms(form)) return false;
    const double factor = divides ? 1 / number.real : number.real;
    form->soft_cap *= factor;
    for (score_term *term = form->terms; term < form->terms + form->term_count; term++) {
        term->fill *= factor;
        if (term->bias) term->bias = apply(term->bias, operand);
    }
    round_fills(form, PLI_F32);
    return true;
}

static pli_value *side_operand(const score_step *step, int which) {
    placement p = step->at;
    p.node = p.node->args[which];
    return spread_formula(p);
}

/* The dtype that a step's result is rounded to at once. */
static pli_dtype rounded_dtype(const attention_match *m, const score_step *step) {
    const pli_value *next = step > m->steps ? step[-1].at.node : NULL;
    return next && next->op == OP_cast ? next->dtype : PLI_F32;
}

static bool read_step(mask_reader *r, const score_step *step, score_form *form) {
    const pli_value *node = step->at.node;
    scalar fill;
    switch (node->op) {
    case OP_cast: round_fills(form, node->dtype); return true;
    case OP_tanh:
        if (form->term_count > 0 || form->soft_cap != 0) return false;
        form->soft_cap = 1;
        return true;
    case OP_where:
        if (!constant_value(r, node->args[3 - step->scores], &fill)) return false;
        fill = scalar_cast(fill, PLI_F32, rounded_dtype(r->match, step));
        return add_mask(form,
                        step->scores == 1 ? side_operand(step, 0) : negated(side_operand(step, 0)),
                        fill.real);
    case OP_add: return add_bias(r, form, side_operand(step, 1 - step->scores));
    case OP_sub: return add_bias(r, form, pli_neg(side_operand(step, 1)));
    default: return multiply(r, form, side_operand(step, 1 - step->scores), node->op == OP_div);
    }
}

bool read_scores(const attention_match *m, score_form *form) {
    pli_graph *g = m->softmax.node->graph;
    *form = (score_form){.scale = f32_literal(g, 1)};
    for (int i = 0; i < m->scale_count; i++)
        form->scale = (m->scales[i].divides ? pli_div : pli_mul)(form->scale, m->scales[i].value);
    for (int i = m->step_count - 1; i >= 0; i--) {
        mask_reader r = mask_reader_for(m);
        if (!read_step(&r, &m->steps[i], form) || graph_failed(g)) return false;
    }
    return true;
}
