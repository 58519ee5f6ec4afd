/* LSTM, GRU and plain recurrent layers, as a loop over the steps. Both directions share the loop,
 * as a batch axis, so that each of two threads keeps one weight in its cache. */
#include "base/options.h"
#include "fronts/backward.h"
#include "graph/graph.h"

enum { MOST_GATES = 4 };

typedef struct {
    pli_graph *g;
    pli_rnn_options o;
    int gates;
    pli_dtype dtype; /* of the arithmetic */
    pli_value *inputs, *weight;
    pli_value *places; /* [steps, directions, rows], in each direction's own order */
    pli_value *steps, *directions, *rows, *width, *out;
} layer;

/* Each is [directions, rows, ...]. Only an LSTM has a memory. */
typedef struct {
    pli_value *hidden, *memory;
} cell_state;

/* ---- Operands ---- */

static bool check_shape(const layer *l, const pli_value *x, const char *name, int rank,
                        pli_value *const *sizes) {
    if (why_unusable(l->g, x)) return graph_reject(l->g, "%s %s", name, why_unusable(l->g, x));
    if (x->rank != rank || !dtype_is_real(x->dtype))
        return graph_reject(l->g, "%s must be floats of rank %d", name, rank);
    for (int axis = 0; axis < rank; axis++)
        if (!graph_require(l->g, x->shape[axis], RELATION_EQ, sizes[axis]->attrs[0], NULL))
            return graph_reject(l->g, "axis %d of %s is %s, and should be %s", axis, name,
                                graph_show(l->g, x->shape[axis]),
                                graph_show(l->g, sizes[axis]->attrs[0]));
    return true;
}

static bool check_shapes(const layer *l) {
    const pli_rnn_options *o = &l->o;
    pli_value *d = l->directions, *all = pli_mul(l->width, pli_int(l->g, l->gates));
    return all && check_shape(l, l->weight, "the weight", PLI_VALUES(d, all, l->out)) &&
           check_shape(l, l->inputs, "the inputs", PLI_VALUES(pli_dim(l->inputs, 0), d, all)) &&
           (!o->bias || check_shape(l, o->bias, "the bias", PLI_VALUES(d, all))) &&
           (!o->projection ||
            check_shape(l, o->projection, "the projection", PLI_VALUES(d, l->out, l->width))) &&
           (!o->hidden || check_shape(l, o->hidden, "hidden", PLI_VALUES(d, l->rows, l->out))) &&
           (!o->memory || check_shape(l, o->memory, "memory", PLI_VALUES(d, l->rows, l->width)));
}

static bool read_layer(pli_value *inputs, pli_value *weight, pli_value *places,
                       const pli_rnn_options *options, layer *l) {
    static const int GATES[] = {4, 3, 1, 1};
    pli_graph *g = inputs->graph;
    *l = (layer){g, .inputs = inputs, .weight = weight};
    if (options_read(&l->o, sizeof l->o, options, "pli_rnn_options") != PLI_OK)
        return graph_reject(g, "%s", pli_last_error());
    if ((unsigned)l->o.cell > PLI_CELL_RELU) return graph_reject(g, "unknown cell %d", l->o.cell);
    if (l->o.cell != PLI_CELL_LSTM && (l->o.projection || l->o.memory))
        return graph_reject(g, "only an LSTM has a projection or a memory");
    if (inputs->rank != 3 || weight->rank != 3 || places->rank != 2 ||
        !dtype_is_integer(places->dtype))
        return graph_reject(g, "expected inputs [tokens, directions, gates * width], a weight "
                               "[directions, gates * width, out] and integer places [steps, rows]");
    if (!graph_require(g, weight->shape[0], RELATION_LE, sym_constant(&g->syms, 2), NULL))
        return graph_reject(g, "there are at most 2 directions");
    l->gates = GATES[l->o.cell];
    l->dtype = inputs->dtype == PLI_F64 || weight->dtype == PLI_F64 ? PLI_F64 : PLI_F32;
    /* With no tokens, no step does anything. */
    l->steps = pli_mul(pli_dim(places, 0), pli_min(pli_dim(inputs, 0), pli_int(g, 1)));
    l->rows = pli_dim(places, 1);
    l->directions = pli_dim(weight, 0);
    l->out = pli_dim(weight, 2);
    l->width = l->o.projection ? pli_dim(l->o.projection, -1) : l->out;
    places = pli_unsqueeze(pli_cast(places, PLI_I64), 1);
    if (graph_failed(g) || !check_shapes(l) ||
        !graph_bound(places, sym_constant(&g->syms, -1), inputs->shape[0], "place"))
        return false;
    places = pli_narrow(places, 0, pli_int(g, 0), l->steps);
    l->places = pli_where(pli_eq(iota_along(g, 3, 1, weight->shape[0]), pli_int(g, 0)), places,
                          pli_slice(places, 0, NULL, NULL, -1));
    return !graph_failed(g);
}

static pli_value *first_state(const layer *l, pli_value *given, pli_value *size) {
    return given ? pli_cast(given, l->dtype)
                 : pli_full(pli_int(l->g, 0), l->dtype, PLI_VALUES(l->directions, l->rows, size));
}

/* A bf16 weight asks for a product in bf16. */
static pli_value *multiply(const layer *l, pli_value *a, pli_value *b) {
    return l->weight->dtype == PLI_BF16 && l->dtype == PLI_F32
               ? pli_matmul_bf16(a, b)
               : pli_matmul(pli_cast(a, l->dtype), pli_cast(b, l->dtype));
}

/* ---- Between tokens and steps ---- */

static pli_value *is_live(const layer *l, pli_value *places) {
    return pli_unsqueeze(pli_ge(places, pli_int(l->g, 0)), -1);
}

/* From [tokens, directions, size] to one step's [directions, rows, size], or zeros. */
static pli_value *taken(const layer *l, pli_value *x, pli_value *places) {
    if (!x) return NULL;
    pli_value *zero = pli_int(l->g, 0),
              *entries = pli_gather_nd(x, PLI_VALUES(pli_unsqueeze(pli_max(places, zero), -1),
                                                     iota_along(l->g, 3, 0, x->shape[1]),
                                                     iota_of(l->g, x->shape[2])));
    return pli_where(is_live(l, places), pli_cast(entries, l->dtype), zero);
}

/* From [steps, directions, rows, size] to [tokens, directions, size]. */
static pli_value *by_tokens(const layer *l, pli_value *stack) {
    if (!stack) return NULL;
    pli_value *zero = pli_int(l->g, 0), *none = pli_int(l->g, -1),
              *directions = iota_along(l->g, 3, 1, stack->shape[1]),
              *tokens = pli_dim(l->inputs, 0),
              *slots = reshape_to(iota_of(l->g, count_of(l->places)), 3, l->places->shape);
    /* Rows that take no token write to a spare one, at the end. An empty stack is not read. */
    pli_value *unset = pli_full(none, PLI_I64, PLI_VALUES(pli_sub(tokens, none), l->directions)),
              *targets = pli_where(pli_lt(l->places, zero), tokens, l->places),
              *count = pli_where(pli_gt(pli_mul(l->steps, l->rows), zero), tokens, zero),
              *sources = pli_narrow(pli_scatter_nd(unset, PLI_VALUES(targets, directions), slots),
                                    0, zero, count),
              *entries = pli_gather(pli_flatten(stack, 0, 2), 0, pli_max(sources, zero));
    return pli_pad(pli_where(is_live(l, sources), entries, zero), 0, zero, pli_sub(tokens, count),
                   zero);
}

/* ---- Cells ---- */

static void split_gates(const layer *l, pli_value *x, pli_value **gates) {
    for (int i = 0; i < l->gates; i++)
        gates[i] = pli_narrow(x, -1, pli_mul(l->width, pli_int(l->g, i)), l->width);
}

/* `x` has the gates of the input, and `h` those of the hidden state. */
static cell_state apply_cell(const layer *l, pli_value *const *x, pli_value *const *h,
                             cell_state old) {
    pli_value *first = pli_add(x[0], h[0]), *zero = pli_int(l->g, 0);
    if (l->o.cell == PLI_CELL_TANH) return (cell_state){pli_tanh(first), NULL};
    if (l->o.cell == PLI_CELL_RELU)
        return (cell_state){pli_where(pli_le(first, zero), zero, first), NULL};
    pli_value *keep = pli_sigmoid(pli_add(x[1], h[1]));
    if (l->o.cell == PLI_CELL_GRU) {
        pli_value *fresh = pli_tanh(pli_add(x[2], pli_mul(pli_sigmoid(first), h[2])));
        return (cell_state){pli_add(fresh, pli_mul(keep, pli_sub(old.hidden, fresh))), NULL};
    }
    pli_value *memory = pli_add(pli_mul(keep, old.memory),
                                pli_mul(pli_sigmoid(first), pli_tanh(pli_add(x[2], h[2])))),
              *hidden = pli_mul(pli_sigmoid(pli_add(x[3], h[3])), pli_tanh(memory));
    if (l->o.projection) hidden = multiply(l, hidden, pli_transpose(l->o.projection, 1, 2));
    return (cell_state){hidden, memory};
}

static cell_state advance(const layer *l, pli_value *places, pli_value *const *x,
                          pli_value *const *h, cell_state old) {
    const cell_state next = apply_cell(l, x, h, old);
    pli_value *live = is_live(l, places);
    return (cell_state){pli_where(live, next.hidden, old.hidden),
                        old.memory ? pli_where(live, next.memory, old.memory) : NULL};
}

/* ---- Forward ---- */

static pli_value *read_or_null(pli_variable *variable) {
    return variable ? pli_read(variable) : NULL;
}

static void write_state(pli_variable *hidden, pli_variable *memory, cell_state state) {
    pli_write(hidden, state.hidden);
    if (memory) pli_write(memory, state.memory);
}

static pli_value *forward(pli_value *inputs, pli_value *weight, pli_value *places,
                          const pli_rnn_options *options, pli_rnn_results *results,
                          pli_rnn_history *history) {
    OPERATION(g, "rnn", inputs, weight, places);
    layer l;
    if (!read_layer(inputs, weight, places, options, &l)) return NULL;
    const bool is_lstm = l.o.cell == PLI_CELL_LSTM;
    /* The addition makes a copy. As a view, the weight would be transposed again at each step. */
    pli_value *transposed = pli_add(pli_transpose(weight, 1, 2), pli_int(g, 0)), *x[MOST_GATES],
              *h[MOST_GATES];
    pli_variable *hidden = pli_variable_new(first_state(&l, l.o.hidden, l.out)),
                 *memory = is_lstm ? pli_variable_new(first_state(&l, l.o.memory, l.width)) : NULL;

    pli_value *step = pli_loop_begin(l.steps, NULL), *now = pli_gather(l.places, 0, step);
    const cell_state old = {pli_read(hidden), read_or_null(memory)};
    pli_value *product = multiply(&l, old.hidden, transposed);
    if (l.o.bias) product = pli_add(product, pli_unsqueeze(pli_cast(l.o.bias, l.dtype), 1));
    split_gates(&l, taken(&l, inputs, now), x);
    split_gates(&l, product, h);
    const cell_state next = advance(&l, now, x, h, old);
    write_state(hidden, memory, next);
    pli_variable *outputs = pli_collect(next.hidden), *products = pli_collect(product),
                 *hiddens = pli_collect(old.hidden),
                 *memories = is_lstm ? pli_collect(old.memory) : NULL;
    pli_loop_end(g);

    if (history)
        *history = (pli_rnn_history){pli_read(products), pli_read(hiddens), read_or_null(memories)};
    *results =
        (pli_rnn_results){by_tokens(&l, pli_read(outputs)), pli_read(hidden), read_or_null(memory)};
    return results->outputs;
}

static pli_status status_of(const pli_value *operand) {
    return operand ? pli_graph_status(operand->graph)
                   : FAIL(PLI_ERROR_ARGUMENT, "rnn: an operand is missing");
}

pli_status pli_rnn_forward(pli_value *inputs, pli_value *weight, pli_value *places,
                           const pli_rnn_options *options, pli_rnn_results *results,
                           pli_rnn_history *history) {
    forward(inputs, weight, places, options, results, history);
    return status_of(inputs);
}

pli_value *pli_rnn(pli_value *inputs, pli_value *weight, pli_value *places,
                   const pli_rnn_options *options, pli_value **final_hidden,
                   pli_value **final_memory) {
    pli_rnn_results results = {0};
    forward(inputs, weight, places, options, &results, NULL);
    if (final_hidden) *final_hidden = results.hidden;
    if (final_memory) *final_memory = results.memory;
    return results.outputs;
}

/* ---- Backward, from a history. The weight's gradient is one matmul after the loop, where that of
 * pli_vjp would add a small one at each step. ---- */

/* Values that a step is differentiated by, or their gradients. */
typedef struct {
    pli_value *x[MOST_GATES], *h[MOST_GATES], *projection;
    cell_state old;
} step_operands;

enum { MOST_STEP_OPERANDS = 2 * MOST_GATES + 3 };

/* Replaces each operand by its gradient. */
static void differentiate_step(layer l, pli_value *places, step_operands *s, cell_state cotangent) {
    pli_value **fields[MOST_STEP_OPERANDS] = {&s->old.hidden}, *values[MOST_STEP_OPERANDS],
              *gradients[MOST_STEP_OPERANDS] = {NULL};
    int count = 1;
    if (s->old.memory) fields[count++] = &s->old.memory;
    if (s->projection) fields[count++] = &s->projection;
    for (int i = 0; i < l.gates; i++) {
        fields[count++] = &s->x[i];
        fields[count++] = &s->h[i];
    }
    for (int i = 0; i < count; i++) values[i] = *fields[i] = pli_distinct(*fields[i]);
    l.o.projection = s->projection;
    const cell_state next = advance(&l, places, s->x, s->h, s->old);
    pli_vjp(next.memory ? 2 : 1, (pli_value *[]){next.hidden, next.memory},
            (pli_value *[]){cotangent.hidden, cotangent.memory}, count, values, gradients);
    for (int i = 0; i < count; i++) *fields[i] = gradients[i];
}

static pli_value *reversed(pli_value *stack) { return pli_slice(stack, 0, NULL, NULL, -1); }

static pli_value *backward(pli_value *inputs, pli_value *weight, pli_value *places,
                           const pli_rnn_options *options, const pli_rnn_history *history,
                           const pli_rnn_results *cotangents, pli_rnn_gradients *gradients) {
    OPERATION(g, "rnn", inputs, weight, places, history->products, history->hiddens,
              cotangents->outputs);
    layer l;
    if (!read_layer(inputs, weight, places, options, &l)) return NULL;
    const bool is_lstm = l.o.cell == PLI_CELL_LSTM, is_gru = l.o.cell == PLI_CELL_GRU;
    pli_value *projection = pli_cast(l.o.projection, l.dtype);
    pli_variable *hidden = pli_variable_new(first_state(&l, cotangents->hidden, l.out)),
                 *memory = is_lstm ? pli_variable_new(first_state(&l, cotangents->memory, l.width))
                                   : NULL,
                 *projected = projection ? pli_variable_new(zeros_like(projection)) : NULL;

    pli_value *back = pli_loop_begin(l.steps, NULL),
              *step = pli_sub(pli_sub(l.steps, pli_int(g, 1)), back),
              *now = pli_gather(l.places, 0, step);
    step_operands s = {.projection = projection,
                       .old = {pli_gather(history->hiddens, 0, step),
                               is_lstm ? pli_gather(history->memories, 0, step) : NULL}};
    split_gates(&l, taken(&l, inputs, now), s.x);
    split_gates(&l, pli_gather(history->products, 0, step), s.h);
    differentiate_step(l, now, &s,
                       (cell_state){pli_add(pli_read(hidden), taken(&l, cotangents->outputs, now)),
                                    read_or_null(memory)});
    pli_value *of_product = pli_concat(-1, l.gates, s.h);
    s.old.hidden = pli_add(s.old.hidden, multiply(&l, of_product, weight));
    write_state(hidden, memory, s.old);
    if (projected) pli_write(projected, pli_add(pli_read(projected), s.projection));
    /* Other cells use only the sum of the input and the product. */
    pli_variable *products = pli_collect(of_product),
                 *gates = is_gru ? pli_collect(pli_concat(-1, l.gates, s.x)) : products;
    pli_loop_end(g);

    pli_value *of_products = by_tokens(&l, reversed(pli_read(products)));
    *gradients = (pli_rnn_gradients){by_tokens(&l, reversed(pli_read(gates))),
                                     multiply(&l, pli_permute(of_products, PLI_AXES(1, 2, 0)),
                                              pli_transpose(by_tokens(&l, history->hiddens), 0, 1)),
                                     pli_sum(of_products, 0),
                                     read_or_null(projected),
                                     pli_read(hidden),
                                     read_or_null(memory)};
    return gradients->inputs;
}

pli_status pli_rnn_backward(pli_value *inputs, pli_value *weight, pli_value *places,
                            const pli_rnn_options *options, const pli_rnn_history *history,
                            const pli_rnn_results *cotangents, pli_rnn_gradients *gradients) {
    backward(inputs, weight, places, options, history, cotangents, gradients);
    return status_of(inputs);
}
