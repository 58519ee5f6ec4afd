/* First and second derivatives of every op, against central differences in f64. */
#include "gradients/harness.h"
#include "pliant_math.h"

#include "gradients/loop_cases.h"
#include "pliant_conv.h"
#include "pliant_nn.h"
#include "pliant_recurrent.h"

enum { MOST_OPERANDS = 4, SIZE_INPUTS = 2 };

typedef struct {
    const char *name;
    bool is_smooth;
    const char *operands[MOST_OPERANDS];
} gradient_case;

#define KINK(name, expression, ...) {#name, false, {__VA_ARGS__}},
#define CASE(name, expression, ...) {#name, true, {__VA_ARGS__}},
static const gradient_case cases[] = {
#include "gradients/cases.def"
};
#undef KINK
#undef CASE
#define KINK CASE

static const int64_t size_pairs[][SIZE_INPUTS] = {{4, 2}, {0, 3}, {1, 1}, {2, 0}, {0, 0}, {2, 3}};

/* ---- Building a case ---- */

/* `count` indices from 0 to `last`. They are squares, so some repeat and some never come. */
static pli_value *some_indices(pli_value *count, pli_value *last) {
    pli_value *steps = pli_arange(pli_int(count->graph, 0), count);
    return pli_mod(pli_mul(steps, steps), pli_add(last, pli_int(count->graph, 1)));
}

static pli_value *list_of(int count, pli_value **entries) {
    for (int i = 0; i < count; i++) entries[i] = pli_unsqueeze(entries[i], 0);
    return pli_concat(0, count, entries);
}

#define INT(value) pli_int(n->graph, value)
#define REAL(value) pli_float(n->graph, value)
#define INDICES some_indices
#define LIST(...) list_of(PLI_VALUES(__VA_ARGS__))
#define CONVOLVE(x, kernel, ...) \
    pli_convolution(x, kernel, NULL, &(pli_window_options){sizeof(pli_window_options), __VA_ARGS__})
#define ATTEND(q, k, v, ...) \
    pli_attention(q, k, v, &(pli_attention_options){sizeof(pli_attention_options), __VA_ARGS__})

static pli_value *expression_of(const gradient_case *row, pli_value *n, pli_value *m,
                                pli_value *const *operands) {
    pli_value *a = operands[0], *b = operands[1], *c = operands[2], *d = operands[3];
#define CASE(case_name, expression, ...) \
    if (strcmp(row->name, #case_name) == 0) return expression;
#include "gradients/cases.def"
    return NULL;
}

static int operand_count(const gradient_case *row) {
    int count = 0;
    while (count < MOST_OPERANDS && row->operands[count]) count++;
    return count;
}

/* A scalar that depends on each element of y in its own way, and not linearly. */
static pli_value *probe(pli_value *y) {
    assert_made(y);
    pli_value *flat = pli_reshape(y, PLI_VALUES(pli_int(y->graph, -1)));
    return total(pli_sin(pli_add(flat, pli_arange(pli_int(y->graph, 0), pli_dim(flat, 0)))));
}

typedef struct {
    pli_graph *graph;
    pli_value *n, *m;
    pli_value *operands[MOST_OPERANDS], *loss; /* of the latest case */
} case_graph;

static case_graph case_graph_new(void) {
    case_graph built = {.graph = pli_graph_new()};
    built.n = pli_size(built.graph, "n", 0, 1000);
    built.m = pli_size(built.graph, "m", 0, 1000);
    return built;
}

/* For the second order, the loss is made of the first gradients. */
static void add_case(case_graph *built, const gradient_case *row, pli_dtype dtype, int order) {
    int count = operand_count(row);
    for (int i = 0; i < count; i++) {
        const char *spec = row->operands[i] + (row->operands[i][0] == '+');
        char shape[32];
        snprintf(shape, sizeof shape, "%.*s", (int)strcspn(spec, " "), spec);
        built->operands[i] = typed_input(built->graph, dtype, shape);
    }
    built->loss = probe(expression_of(row, built->n, built->m, built->operands));
    if (order == 1) return;
    pli_value *gradients[MOST_OPERANDS];
    assert_ok(pli_gradients(built->loss, count, built->operands, gradients));
    for (int i = 0; i < count; i++)
        built->loss = i ? pli_add(built->loss, probe(gradients[i])) : probe(gradients[i]);
}

static void fill_operands(const gradient_case *row, const pli_tensor *operands) {
    for (int i = 0; i < operand_count(row); i++) {
        char *listed = strchr(row->operands[i], '=');
        for (int64_t j = 0; j < pli_tensor_count(&operands[i]); j++) {
            double value = listed ? strtod(listed + 1, &listed) : arbitrary(i, j);
            set(&operands[i], j, row->operands[i][0] == '+' ? fabs(value) : value);
        }
    }
}

static tensors case_arguments(const gradient_case *row, const pli_graph *g, const int64_t *sizes) {
    tensors arguments = arguments_for(g, sizes);
    fill_operands(row, arguments.items + SIZE_INPUTS);
    return arguments;
}

static pli_graph *gradient_graph(const gradient_case *row, pli_dtype dtype, int order) {
    case_graph built = case_graph_new();
    add_case(&built, row, dtype, order);
    output_gradients(built.loss, operand_count(row), built.operands);
    return built.graph;
}

/* ---- Checking it ---- */

static double loss_with(pli_runner *runner, const pli_program *program, tensors arguments,
                        double *element, double step) {
    double original = *element;
    *element += step;
    tensors results = run(runner, program, arguments);
    double loss = get(results.items, 0);
    *element = original;
    tensors_free(results);
    return loss;
}

static tensors finite_differences(const gradient_case *row, int order, const int64_t *sizes) {
    const double step = 1e-7;
    case_graph built = case_graph_new();
    add_case(&built, row, PLI_F64, order);
    output_all(1, &built.loss);
    pli_program *program = compile_for(built.graph, PLI_BACKEND_REFERENCE);
    pli_runner *runner = runner_with(1);
    tensors arguments = case_arguments(row, built.graph, sizes),
            gradients = zeros_shaped_like(operand_count(row), arguments.items + SIZE_INPUTS);
    for (int i = 0; i < gradients.count; i++)
        for (int64_t j = 0; j < pli_tensor_count(&gradients.items[i]); j++) {
            double *element = (double *)arguments.items[SIZE_INPUTS + i].data + j;
            set(&gradients.items[i], j,
                (loss_with(runner, program, arguments, element, step) -
                 loss_with(runner, program, arguments, element, -step)) /
                    (2 * step));
        }
    tensors_free(arguments);
    pli_runner_free(runner);
    pli_program_free(program);
    pli_graph_free(built.graph);
    return gradients;
}

static void assert_gives(const gradient_case *row, const pli_graph *g, pli_backend backend,
                         const int64_t *sizes, tensors expected) {
    tensors arguments = case_arguments(row, g, sizes), results = run_once(g, backend, arguments);
    for (int i = 0; i < expected.count; i++) {
        const pli_tensor *operand = &arguments.items[SIZE_INPUTS + i], *found = &results.items[i];
        char what[96];
        snprintf(what, sizeof what, "%s, operand %c, backend %d, n = %d, m = %d",
                 pli_dtype_name(operand->dtype), 'a' + i, backend, (int)sizes[0], (int)sizes[1]);
        assert_int_equal(found->dtype, operand->dtype);
        assert_int_equal(found->rank, operand->rank);
        assert_memory_equal(found->shape, operand->shape, (size_t)found->rank * sizeof(int64_t));
        assert_close(found, expected.items[i].data, found->dtype == PLI_F64 ? 2e-6 : 2e-4, what);
    }
    tensors_free(arguments);
    tensors_free(results);
}

static pli_graph *specialized(pli_graph *g, const int64_t *sizes) {
    pli_value *symbols[SIZE_INPUTS];
    for (int i = 0; i < SIZE_INPUTS; i++) symbols[i] = size_value(g, g->syms.symbols.items[i]);
    pli_graph *copy = pli_graph_specialize(g, SIZE_INPUTS, symbols, sizes);
    assert_made(copy);
    return copy;
}

static pli_graph *printed_and_parsed(pli_graph *g) {
    char *text = pli_graph_print(g);
    assert_made(text);
    pli_graph *copy = pli_graph_parse(text, strlen(text));
    assert_made(copy);
    pli_text_free(text);
    return copy;
}

/* Only f32 reaches the matmul op and the kernels, so it is held to the same differences. */
static void check_order(const gradient_case *row, int order, int size_count) {
    pli_graph *wide = gradient_graph(row, PLI_F64, order),
              *narrow = gradient_graph(row, PLI_F32, order), *parsed = printed_and_parsed(narrow);
    for (int i = 0; i < size_count; i++) {
        const int64_t *sizes = size_pairs[i];
        tensors expected = finite_differences(row, order, sizes);
        pli_graph *fixed = specialized(narrow, sizes);
        assert_gives(row, wide, PLI_BACKEND_REFERENCE, sizes, expected);
        assert_gives(row, wide, PLI_BACKEND_INTERPRETER, sizes, expected);
        assert_gives(row, narrow, PLI_BACKEND_INTERPRETER, sizes, expected);
        assert_gives(row, parsed, PLI_BACKEND_REFERENCE, sizes, expected);
        assert_gives(row, fixed, PLI_BACKEND_INTERPRETER, sizes, expected);
        pli_graph_free(fixed);
        tensors_free(expected);
    }
    pli_graph_free(wide);
    pli_graph_free(narrow);
    pli_graph_free(parsed);
}

static void matches_differences(void **state) {
    const gradient_case *row = *state;
    check_order(row, 1, COUNT_OF(size_pairs));
    if (row->is_smooth) check_order(row, 2, 2);
}

/* ---- The table as a whole ---- */

TEST(native_code_agrees_with_the_reference) {
    case_graph built = case_graph_new();
    for (int i = 0; i < COUNT_OF(cases); i++) {
        add_case(&built, &cases[i], PLI_F32, 1);
        output_gradients(built.loss, operand_count(&cases[i]), built.operands);
    }
    pli_program *program = compile_for(built.graph, PLI_BACKEND_NATIVE);
    pli_runner *runner = runner_with(2);
    for (int pair = 0; pair < COUNT_OF(size_pairs); pair++) {
        tensors arguments = arguments_for(built.graph, size_pairs[pair]);
        for (int i = 0, first = SIZE_INPUTS; i < COUNT_OF(cases);
             first += operand_count(&cases[i++]))
            fill_operands(&cases[i], arguments.items + first);
        tensors expected = run_once(built.graph, PLI_BACKEND_REFERENCE, arguments),
                results = run(runner, program, arguments);
        assert_all_close(results, expected, 2e-4);
        tensors_free(arguments);
        tensors_free(expected);
        tensors_free(results);
    }
    pli_runner_free(runner);
    pli_program_free(program);
    pli_graph_free(built.graph);
}

/* Marks the ops on a path of reals from an input to the loss. */
static void mark_differentiated(pli_value *loss, bool *reached) {
    arena memory = {0};
    node_list nodes;
    assert_true(graph_walk_from(&memory, 1, &loss, 0, &nodes));
    bool *varies = ARENA_NEW(&memory, bool, loss->graph->node_count),
         *matters = ARENA_NEW(&memory, bool, loss->graph->node_count);
    for (int i = 0; i < nodes.count; i++) {
        const pli_value *node = nodes.items[i];
        bool *own = &varies[node->id];
        *own = node->op == OP_input;
        for (int j = 0; j < node->arg_count; j++)
            *own |= node->args[j] && varies[node->args[j]->id];
        *own &= dtype_is_real(node->dtype) && node->op != OP_stop_gradient;
    }
    matters[loss->id] = true;
    for (int i = nodes.count - 1; i >= 0; i--) {
        const pli_value *node = nodes.items[i];
        if (!matters[node->id] || !varies[node->id]) continue;
        reached[node->op] = true;
        for (int j = 0; j < node->arg_count; j++)
            if (node->args[j]) matters[node->args[j]->id] = true;
    }
    arena_free(&memory);
}

TEST(the_cases_reach_every_op_with_a_gradient) {
    bool reached[OP_COUNT] = {false};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        case_graph built = case_graph_new();
        for (int order = 1; order <= 1 + cases[i].is_smooth; order++) {
            add_case(&built, &cases[i], PLI_F32, order);
            mark_differentiated(built.loss, reached);
        }
        pli_graph_free(built.graph);
    }
    for (int op = 0; op < OP_COUNT; op++) {
        const op_def *def = op_table[op];
        const map_types types =
            (def->kind == CLASS_REDUCTION ? op_table[def->combine] : def)->types;
        bool gives_reals = types != TYPES_COMPARE && computes_in(types, PLI_F32);
        if ((def->gradient || op == OP_loop) && gives_reals && !reached[op])
            fail_msg("no case for %s", def->name);
    }
}

int main(int argc, char **argv) {
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    struct CMUnitTest tests[2 + COUNT_OF(cases)] = {
        cmocka_unit_test(the_cases_reach_every_op_with_a_gradient),
        cmocka_unit_test(native_code_agrees_with_the_reference)};
    for (int i = 0; i < COUNT_OF(cases); i++)
        tests[2 + i] = (struct CMUnitTest){cases[i].name, matches_differences,
                                           .initial_state = (void *)&cases[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
