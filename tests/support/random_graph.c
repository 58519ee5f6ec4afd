/* Values stay small, so that one tolerance fits all. An op that jumps, such as a comparison, gets
 * only values that are exact, so that rounding cannot flip it. */
#include "support/random_graph.h"

#include "base/memory.h"
#include "graph/graph.h"
#include "support/testing.h"
#include "sym/intern.h"

enum { MAX_VALUES = 256, MAX_ELEMENTS = 40000, WIDTH = 48, ROWS = 40 };

const char *const random_state_names[RANDOM_STATES] = {"weight", "cache", "running"};

typedef struct {
    pli_value *value;
    bool exact;
} tracked;

typedef struct {
    pli_graph *g;
    uint64_t seed;
    int64_t draws;
    tracked values[MAX_VALUES];
    int count;
    pli_value *n, *m, *weight;
} generator;

static int below(generator *r, int limit) {
    return (int)((uint64_t)random_bits((int64_t)r->seed, r->draws++) % (uint64_t)limit);
}

static int64_t most_elements(const pli_value *x) {
    bool overflow = false;
    return sym_evaluate(count_of(x), (int64_t[]){RANDOM_MAX_N, RANDOM_MAX_M}, NULL, &overflow);
}

/* Recent values are likelier, which makes chains. */
static tracked pick(generator *r) {
    return r->values[r->count - 1 - below(r, below(r, 2) && r->count > 3 ? 3 : r->count)];
}

static pli_value *real(pli_value *x) { return pli_cast(x, PLI_F32); }

static pli_value *any_size(generator *r) {
    static const int constants[] = {1, 2, 3, 8, 17, 32};
    int choice = below(r, COUNT_OF(constants) + 2);
    return choice == 0 ? r->n : choice == 1 ? r->m : pli_int(r->g, constants[choice - 2]);
}

static pli_value *range(generator *r, pli_value *length) {
    return pli_arange(pli_int(r->g, 0), length);
}

/* Some earlier value, cut, padded and reshaped to the given shape. */
static tracked shaped(generator *r, int rank, pli_value *const *sizes) {
    tracked x = pick(r);
    pli_value *zero = pli_int(r->g, 0), *count = pli_int(r->g, 1);
    for (int axis = 0; axis < rank; axis++) count = pli_mul(count, sizes[axis]);
    pli_value *flat = pli_reshape(x.value, PLI_VALUES(pli_int(r->g, -1)));
    pli_value *missing = pli_max(pli_sub(count, pli_dim(flat, 0)), zero);
    if (missing != zero) flat = pli_pad(flat, 0, zero, missing, pli_int(r->g, 1));
    return (tracked){pli_reshape(pli_narrow(flat, 0, zero, count), rank, sizes), x.exact};
}

/* A value that broadcasts with x: one that does already, or else one made to. */
static tracked partner(generator *r, pli_value *x) {
    for (int attempt = 0; attempt < 6; attempt++) {
        tracked y = pick(r);
        bool fits = y.value->rank <= x->rank;
        for (int i = 1; fits && i <= y.value->rank; i++)
            fits = y.value->shape[y.value->rank - i] == x->shape[x->rank - i] ||
                   sym_is(y.value->shape[y.value->rank - i], 1);
        if (fits) return y;
    }
    pli_value *sizes[PLI_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        sizes[axis] = below(r, 3) ? pli_dim(x, axis) : pli_int(r->g, 1);
    return shaped(r, x->rank, sizes);
}

/* Valid indices into an axis of `size`, which must not be 0 unless `length` is. */
static pli_value *indices(generator *r, pli_value *length, pli_value *size) {
    pli_value *scrambled = pli_mul(range(r, length), pli_int(r->g, 1 + below(r, 7)));
    return pli_mod(scrambled, pli_max(size, pli_int(r->g, 1)));
}

static tracked smooth_map(generator *r, tracked x) {
    static pli_value *(*const maps[])(pli_value *) = {pli_tanh, pli_sigmoid, pli_sin, pli_erf,
                                                      pli_cos};
    pli_value *y = maps[below(r, COUNT_OF(maps))](real(x.value));
    if (below(r, 3) == 0) y = pli_log(pli_add(pli_exp(y), pli_rsqrt(pli_add(y, pli_int(r->g, 2)))));
    return (tracked){y, false};
}

static tracked binary_map(generator *r, tracked x) {
    static pli_value *(*const maps[])(pli_value *, pli_value *) = {pli_add, pli_sub, pli_mul,
                                                                   pli_min, pli_max};
    tracked y = partner(r, x.value);
    pli_value *a = real(x.value), *b = real(y.value),
              *result = maps[below(r, COUNT_OF(maps))](a, b);
    return (tracked){pli_max(pli_min(result, pli_int(r->g, 3)), pli_int(r->g, -3)),
                     x.exact && y.exact};
}

static tracked jumping_map(generator *r, tracked x) {
    static const pli_dtype dtypes[] = {PLI_BF16, PLI_F16, PLI_I32, PLI_I64, PLI_BOOL, PLI_F64};
    tracked y = partner(r, x.value);
    if (!x.exact) return (tracked){pli_abs(pli_neg(x.value)), false};
    switch (below(r, 4)) {
    case 0: return (tracked){pli_cast(x.value, dtypes[below(r, COUNT_OF(dtypes))]), true};
    case 1:
        return (tracked){
            pli_mod(pli_floor_div(pli_cast(pli_mul(x.value, pli_int(r->g, 9)), PLI_I64),
                                  pli_int(r->g, -2)),
                    pli_int(r->g, 3)),
            true};
    case 2: return (tracked){pli_round(pli_div(real(x.value), pli_float(r->g, 1.5))), true};
    default:
        return (tracked){
            pli_where(pli_lt(x.value, pli_float(r->g, 0.25)), real(x.value), real(y.value)),
            y.exact};
    }
}

static tracked reduction(generator *r, tracked x) {
    int axis = below(r, x.value->rank);
    pli_value *v = real(x.value), *count = pli_max(pli_dim(v, axis), pli_int(r->g, 1)), *result;
    bool exact = false;
    switch (below(r, 6)) {
    case 0: return (tracked){pli_softmax(v, axis), false};
    case 1: return (tracked){pli_div(pli_cumsum(v, axis), count), false};
    case 2: return (tracked){pli_tanh(pli_layer_norm(v, NULL, NULL, 0.5)), false};
    case 3:
        exact = x.exact;
        result = pli_max(pli_amax(v, axis), pli_int(r->g, -3));
        break;
    case 4:
        if (!x.exact) return (tracked){pli_tanh(pli_rms_norm(v, NULL, 0.5)), false};
        exact = true;
        result = pli_mod(
            pli_argmax(pli_pad(v, axis, pli_int(r->g, 1), pli_int(r->g, 0), pli_int(r->g, 0)),
                       axis),
            pli_int(r->g, 4));
        break;
    default: result = pli_div(pli_sum(v, axis), count);
    }
    return (tracked){below(r, 2) ? pli_unsqueeze(result, axis) : result, exact};
}

static pli_value *any_bound(generator *r) {
    int choice = below(r, 4);
    return choice == 0   ? NULL
           : choice == 1 ? pli_sub(r->m, pli_int(r->g, 3))
                         : pli_int(r->g, below(r, 9) - 4);
}

static tracked view(generator *r, tracked x) {
    static const int steps[] = {1, 1, 2, -1, -3};
    pli_value *v = x.value, *sizes[PLI_MAX_RANK];
    int axis = below(r, v->rank), other = below(r, v->rank);
    switch (below(r, 5)) {
    case 0: v = pli_transpose(v, axis, other); break;
    case 1: v = pli_flatten(v, axis < other ? axis : other, axis < other ? other : axis); break;
    case 2: {
        pli_value *start = any_bound(r), *stop = any_bound(r);
        v = pli_slice(v, axis, start, stop, steps[below(r, COUNT_OF(steps))]);
        break;
    }
    case 3: {
        int64_t inner = sym_gcd(v->shape[axis]->divisor, below(r, 2) ? 16 : 6);
        v = pli_unflatten(v, axis, PLI_VALUES(pli_int(r->g, -1), pli_int(r->g, inner)));
        break;
    }
    default:
        v = pli_unsqueeze(v, axis);
        for (int i = 0; i < v->rank; i++) sizes[i] = i == axis ? any_size(r) : pli_dim(v, i);
        v = pli_expand(v, v->rank, sizes);
    }
    return (tracked){v, x.exact};
}

static tracked with_axis(generator *r, pli_value *like, int axis, pli_value *size) {
    pli_value *sizes[PLI_MAX_RANK];
    for (int i = 0; i < like->rank; i++) sizes[i] = i == axis ? size : pli_dim(like, i);
    return shaped(r, like->rank, sizes);
}

static tracked indexing(generator *r, tracked x) {
    int axis = below(r, x.value->rank);
    pli_value *size = pli_dim(x.value, axis),
              *length = pli_min(any_size(r), pli_mul(size, pli_int(r->g, 2)));
    pli_value *places = indices(r, length, size);
    tracked updates = with_axis(r, x.value, axis, length);
    switch (below(r, 4)) {
    case 0: return (tracked){pli_gather(x.value, axis, places), x.exact};
    case 1:
        return (tracked){pli_index_copy(real(x.value), axis, places, updates.value),
                         x.exact && updates.exact};
    case 2:
        return (tracked){pli_tanh(pli_index_add(real(x.value), axis, places, updates.value)),
                         false};
    default:
        return (tracked){pli_concat(axis, PLI_VALUES(real(x.value), real(updates.value))),
                         x.exact && updates.exact};
    }
}

static tracked product(generator *r, tracked x) {
    pli_value *a = real(x.value), *depth = pli_dim(a, -1), *b;
    if (sym_is(a->shape[a->rank - 1], WIDTH) || sym_is(a->shape[a->rank - 1], ROWS)) {
        b = sym_is(a->shape[a->rank - 1], ROWS) ? r->weight : pli_transpose(r->weight, 0, 1);
    } else if (a->rank == 3 && below(r, 2)) {
        b = pli_transpose(a, 1, 2);
    } else {
        pli_value *columns = any_size(r);
        b = real(shaped(r, PLI_VALUES(depth, columns)).value);
    }
    return (tracked){pli_tanh(pli_div(pli_matmul(a, b), pli_max(depth, pli_int(r->g, 1)))), false};
}

static tracked attention(generator *r) {
    pli_value *queries = any_size(r), *keys = any_size(r), *two = pli_int(r->g, 2),
              *size = pli_int(r->g, 4);
    pli_value *q = real(shaped(r, PLI_VALUES(queries, two, size)).value);
    pli_value *k = real(shaped(r, PLI_VALUES(keys, pli_int(r->g, 1), size)).value);
    pli_attention_options options = {.size = sizeof options, .causal = below(r, 2)};
    q = pli_rope(q, range(r, queries), pli_div(range(r, two), two));
    return (tracked){pli_attention(q, k, k, &options), false};
}

static void grow(generator *r);

/* A body of random operations, on a carried value and on any from outside. */
static tracked block(generator *r, tracked x) {
    pli_value *first = real(x.value), *sizes[PLI_MAX_RANK];
    for (int axis = 0; axis < first->rank; axis++) sizes[axis] = pli_dim(first, axis);
    pli_variable *carried = pli_variable_new(first), *stack = NULL;
    bool is_loop = below(r, 3);
    pli_value *step = is_loop ? pli_loop_begin(pli_min(any_size(r), pli_int(r->g, 3)), NULL) : r->n;
    if (!is_loop) pli_if(pli_lt(r->m, r->n));
    int outside = r->count;
    r->values[r->count++] = (tracked){pli_cos(pli_add(pli_read(carried), step)), false};
    r->values[r->count++] = (tracked){pli_read(carried), false};
    for (int i = below(r, 5); i > 0; i--) grow(r);
    pli_value *next = pli_tanh(real(shaped(r, first->rank, sizes).value));
    if (first->rank && below(r, 2)) {
        pli_value *some = pli_floor_div(sizes[0], pli_int(r->g, 2));
        next = pli_index_copy(pli_read(carried), 0, indices(r, some, sizes[0]),
                              pli_narrow(next, 0, pli_int(r->g, 0), some));
    }
    pli_write(carried, next);
    if (is_loop && below(r, 2)) stack = pli_collect(pick(r).value);
    r->count = outside;
    if (is_loop)
        pli_loop_end(r->g);
    else
        pli_if_end(r->g);
    return (tracked){pli_read(stack ? stack : carried), false};
}

static tracked any_operation(generator *r) {
    tracked x = pick(r);
    if (below(r, 12) == 0) return block(r, x);
    switch (below(r, x.value->rank ? 16 : 5)) {
    case 0: return smooth_map(r, x);
    case 1:
    case 2:
    case 3: return binary_map(r, x);
    case 4: return jumping_map(r, x);
    case 5:
    case 6:
    case 7: return reduction(r, x);
    case 8:
    case 9: return indexing(r, x);
    case 10: return product(r, x);
    case 11: return below(r, 3) ? product(r, x) : attention(r);
    default: return view(r, x);
    }
}

/* Whether the nodes made since `first_id` are small enough for the evaluator. */
static bool is_modest(const pli_value *x, int first_id) {
    if (!x || x->id < first_id) return true;
    bool modest = most_elements(x) <= MAX_ELEMENTS && count_of(x)->weight < 100;
    for (int i = 0; modest && i < x->arg_count; i++) modest = is_modest(x->args[i], first_id);
    return modest;
}

static void grow(generator *r) {
    int first_id = r->g->node_count;
    tracked next = any_operation(r);
    assert_ok(pli_graph_status(r->g));
    if (next.value->rank <= 4 && is_modest(next.value, first_id)) r->values[r->count++] = next;
}

random_graph random_graph_new(uint64_t seed, int operations) {
    static const char *const types[RANDOM_INPUTS] = {"f32[n,48]", "f32[n,m]", "bf16[m,2,8]",
                                                     "i64[n]",    "f32[48]",  "f32"};
    generator r = {.g = pli_graph_new(), .seed = seed};
    for (int i = 0; i < RANDOM_INPUTS; i++)
        r.values[r.count++] =
            (tracked){pli_input(r.g, (char[]){(char)('a' + i), 0}, types[i]), true};
    r.n = pli_dim(r.values[0].value, 0);
    r.m = pli_dim(r.values[1].value, 1);
    r.weight = pli_state(r.g, random_state_names[0], "bf16[40,48]");
    pli_value *cache = pli_state(r.g, random_state_names[1], "f32[40,48]"),
              *running = pli_state(r.g, random_state_names[2], "f32[48]");
    r.values[r.count++] = (tracked){running, false};
    r.values[r.count++] = (tracked){pli_gather(r.weight, 0, r.values[3].value), true};
    r.values[r.count++] = (tracked){cache, false};

    for (int i = 0; i < operations / 2; i++) grow(&r);
    pli_value *rows = real(shaped(&r, PLI_VALUES(r.n, pli_int(r.g, WIDTH))).value);
    r.values[r.count++] =
        (tracked){pli_assign(cache, pli_index_copy(cache, 0, r.values[3].value, rows)), false};
    pli_value *term = real(shaped(&r, PLI_VALUES(pli_int(r.g, WIDTH))).value);
    pli_value *old = below(&r, 3) ? running : pli_slice(running, 0, NULL, NULL, -1);
    r.values[r.count++] =
        (tracked){pli_assign(running, pli_mul(pli_add(old, term), pli_float(r.g, 0.5))), false};
    for (int i = 0; i < operations / 2; i++) grow(&r);

    random_graph made = {.graph = r.g};
    for (int i = 0; i < RANDOM_OUTPUTS; i++) {
        tracked output = i < 3 ? r.values[r.count - 1 - i] : r.values[below(&r, r.count)];
        pli_output(r.g, (char[]){(char)('p' + i), 0}, output.value);
        made.exact_outputs[i] = output.exact;
    }
    return made;
}

static pli_tensor random_tensor(uint64_t seed, pli_dtype dtype, int rank, const int64_t *shape) {
    pli_tensor tensor;
    assert_ok(tensor_allocate(&tensor, dtype, rank, shape));
    for (int64_t i = 0; i < pli_tensor_count(&tensor); i++) {
        uint64_t bits = (uint64_t)random_bits((int64_t)seed, i);
        scalar_store(tensor.data, dtype, i,
                     dtype == PLI_I64 ? (scalar){.integer = (int64_t)(bits % 4)}
                                      : (scalar){.real = (double)(bits % 4001) / 1000 - 2});
    }
    return tensor;
}

void random_graph_inputs(uint64_t seed, int64_t n, int64_t m, pli_tensor inputs[RANDOM_INPUTS]) {
    inputs[0] = random_tensor(seed, PLI_F32, 2, (int64_t[]){n, WIDTH});
    inputs[1] = random_tensor(seed + 1, PLI_F32, 2, (int64_t[]){n, m});
    inputs[2] = random_tensor(seed + 2, PLI_BF16, 3, (int64_t[]){m, 2, 8});
    inputs[3] = random_tensor(seed + 3, PLI_I64, 1, (int64_t[]){n});
    inputs[4] = random_tensor(seed + 4, PLI_F32, 1, (int64_t[]){WIDTH});
    inputs[5] = random_tensor(seed + 5, PLI_F32, 0, NULL);
}

pli_store *random_graph_store(uint64_t seed) {
    pli_store *store = pli_store_new();
    for (int i = 0; i < RANDOM_STATES; i++) {
        pli_tensor tensor = random_tensor(seed + (uint64_t)i, i ? PLI_F32 : PLI_BF16, i < 2 ? 2 : 1,
                                          (int64_t[]){i < 2 ? ROWS : WIDTH, WIDTH});
        assert_ok(pli_store_set(store, random_state_names[i], &tensor, PLI_NO_DTYPE));
        pli_tensor_free(&tensor);
    }
    return store;
}
