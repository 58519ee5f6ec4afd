/* Recognising attention that a front has spelled out as two matmuls and a softmax.
 *
 * attention_match.c finds the ops, under any views. attention_scores.c works out what happens to
 * the scores before the softmax, attention_masks.c takes the masks apart, and attention_rewrite.c
 * builds the attention op. docs/reference/graphs.md says what is recognised. */
#ifndef PLIANT_PASSES_ATTENTION_H
#define PLIANT_PASSES_ATTENTION_H

#include "passes/factors.h"

enum { MOST_SCORE_STEPS = 48, MOST_MATCHED_NODES = 192, MOST_SCORE_TERMS = 12 };

/* An op between the first matmul and the softmax, and its operand that carries the scores. */
typedef struct {
    placement at;
    int scores;
} score_step;

/* A scalar that the queries or the keys were multiplied or divided by. */
typedef struct {
    pli_value *value;
    bool divides;
} early_scale;

/* The factors of the space are the axes of the softmax, and last the depth of a head. */
typedef struct {
    placement softmax, queries, keys, values, result;
    const sym *key_depth, *value_depth;
    int key;
    factor_set query;    /* empty if there is only one query */
    bool rounds_weights; /* to bf16 */

    int scale_count;
    early_scale scales[2];

    int step_count;
    score_step steps[MOST_SCORE_STEPS]; /* from the softmax back */

    /* The nodes that the attention op makes needless. */
    int node_count;
    const pli_value *nodes[MOST_MATCHED_NODES];
} attention_match;

/* Whether `product` is a matmul of softmax weights by values. */
bool match_attention(pli_value *product, attention_match *m);

/* Of the scores, what the masks leave and what replaces the rest. All values here are spread. */
typedef struct {
    pli_value *mask, *bias; /* either may be NULL */
    double fill;            /* where the mask is false */
    bool replaces;          /* the fill replaces a score, and is not added to it */
} score_term;

typedef struct {
    pli_value *scale;
    double soft_cap; /* 0 for none */
    int term_count;
    score_term terms[MOST_SCORE_TERMS];
} score_form;

/* False if the scores are not a scaled product, perhaps capped, plus terms. */
bool read_scores(const attention_match *m, score_form *form);

/* A fill at or below the first is taken to lose to every score, and one at or below the second to
 * be unchanged when a score is added to it. */
#define BELOW_ANY_SCORE (-6e4)
#define ABSORBS_ANY_SCORE (-1e9)

static inline bool is_additive(const score_term *term) {
    return !term->replaces || term->fill <= ABSORBS_ANY_SCORE;
}

/* The term as a number to add. */
pli_value *term_as_bias(const score_term *term);

/* ---- attention_masks.c ---- */

/* Formulas are explored as trees. Once the fuel is spent, nothing more is found out about them. */
typedef struct {
    const attention_match *match;
    int fuel;
} mask_reader;

mask_reader mask_reader_for(const attention_match *m);

const sym *query_count(const attention_match *m);
const sym *key_count(const attention_match *m);
const sym *distance_count(const attention_match *m); /* the width of a position bias */
bool depends_on_pairs(const attention_match *m, const pli_value *x); /* of a query and a key */
pli_value *without_expands(pli_value *x);

bool constant_value(mask_reader *r, const pli_value *x, scalar *value);

/* A value that is one of two constants, as a condition chooses. */
typedef struct {
    pli_value *condition; /* NULL if the value is not known to be such */
    scalar values[2];     /* where it is false, and true */
} two_values;

two_values as_two_values(mask_reader *r, pli_value *x);
pli_value *negated(pli_value *condition);

/* The conditions that a mask is the conjunction of, by what they depend on. Each may be NULL. */
typedef struct {
    pli_value *of_keys, *of_queries, *of_pairs;
    pli_value *of_distances; /* as by_distance gives it */
    bool causal;
    const sym *window;
} mask_parts;

void split_mask(mask_reader *r, pli_value *mask, mask_parts *parts);

/* If x depends on a query and a key only through their distance, returns it as attention's position
 * bias takes it, with the distances in the place of the keys. Otherwise returns NULL. */
pli_value *by_distance(mask_reader *r, pli_value *x);

#endif
