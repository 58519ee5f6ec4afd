/* The text form: it round-trips, old files stay readable, and bad text is refused. */
#include "support/running.h"

#include "base/file.h"
#include "base/scalar.h"
#include "graph/graph.h"
#include "pliant_conv.h"
#include "pliant_math.h"
#include "pliant_recurrent.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static char *keep_text(rig *r, char *text) {
    assert_made(text);
    char *kept = arena_string(&r->memory, text);
    pli_text_free(text);
    return kept;
}

static char *printed(rig *r, const pli_graph *g) { return keep_text(r, pli_graph_print(g)); }

static pli_graph *parsed(rig *r, const char *text) {
    pli_graph *g = pli_graph_parse(text, strlen(text));
    assert_made(g);
    assert_true(VEC_PUSH(&r->memory, &r->graphs, g));
    return g;
}

static char *stored(rig *r, const char *path) {
    text_buffer text = {0};
    assert_ok(file_read(path, &text));
    return keep_text(r, text_take(&text));
}

static char *version_1(rig *r) { return stored(r, TEST_DATA "/graphs/version1.txt"); }

static char *version_1_loops(rig *r) { return stored(r, TEST_DATA "/graphs/version1_loops.txt"); }

static void emit(pli_value *x) {
    assert_made(x);
    char name[16];
    snprintf(name, sizeof name, "y%d", x->graph->outputs.count);
    pli_output(x->graph, name, x);
}

/* ---- A graph with every op. x is f32[n,4] and ids i64[n]. ---- */

#define APPLY_1(op, a, b) op(a)
#define APPLY_2(op, a, b) op(a, b)
#define APPLY_3(op, a, b) op(pli_lt(a, b), a, b)

static bool takes_only_integers(map_types types) {
    return types == TYPES_BITS || types == TYPES_INTEGER || types == TYPES_U64;
}

static void emit_table_ops(pli_value *x, pli_value *ids) {
    pli_value *reals = pli_abs(x), *other_reals = pli_add(x, pli_float(x->graph, 0.1));
    pli_value *words = pli_bitcast(ids, PLI_U64);
#define MAP(name, arity, types, ...)                                                          \
    emit(takes_only_integers(TYPES_##types) ? APPLY_##arity(pli_##name, words, pli_dim(x, 0)) \
                                            : APPLY_##arity(pli_##name, reals, other_reals));
#define REDUCTION(name, combine, ...) \
    emit(takes_only_integers(op_##combine.types) ? pli_##name(words, 0) : pli_##name(x, 1));
#include "graph/ops.def"
}

static void emit_attention(pli_graph *g, pli_value *x) {
    pli_value *n = pli_dim(x, 0), *two = pli_int(g, 2), *one = pli_int(g, 1);
    pli_value *q = pli_unflatten(x, 1, PLI_VALUES(two, two)), *column = pli_sum(x, 1);
    pli_attention_options o = {sizeof o, .causal = true, .window = pli_add(n, one),
                               .mask = pli_lt(column, two), .bias = column};
    emit(pli_attention(q, q, q, &o));
    pli_value *offsets = pli_mul(pli_arange(pli_int(g, 0), two), n);
    emit(pli_attention(q, q, q, &(pli_attention_options){sizeof o, .query_offsets = offsets}));
    pli_value *pages = pli_unsqueeze(q, 1);
    o = (pli_attention_options){sizeof o, .query_offsets = offsets,
                                .key_lengths = pli_unsqueeze(n, 0),
                                .page_table = pli_unsqueeze(pli_arange(pli_int(g, 0), n), 0)};
    emit(pli_attention(q, pages, pages, &o));
    pli_value *table = pli_expand(pli_sum(column, 0), PLI_VALUES(two, pli_int(g, 3))), *gradient;
    o = (pli_attention_options){sizeof o, .window = two, .soft_cap = two, .position_bias = table};
    assert_ok(pli_vjp(1, (pli_value *[]){pli_attention(q, q, q, &o)}, &q, 1, &table, &gradient));
    emit(gradient);
}

static void emit_gradient(pli_value *x, pli_value *weight, pli_value *ids) {
    pli_value *heads = pli_unsqueeze(x, 1), *gradient;
    pli_value *block = pli_recompute(pli_attention(heads, heads, heads, NULL), PLI_VALUES(x));
    pli_value *hidden = pli_mul(pli_squeeze(block, 1), pli_stop_gradient(x));
    pli_value *loss = pli_linear_cross_entropy(hidden, weight, NULL, ids, NULL);
    assert_ok(pli_gradients(loss, PLI_VALUES(x), &gradient));
    emit(gradient);
}

static void emit_linear_attention(pli_value *x) {
    pli_value *heads = pli_unsqueeze(x, 1), *gradient;
    pli_value *y = pli_linear_attention(heads, heads, heads, NULL, NULL);
    assert_ok(pli_gradients(pli_sum(pli_mul(y, y), PLI_ALL_AXES), PLI_VALUES(x), &gradient));
    emit(gradient);
}

static void emit_groups(pli_value *x, pli_value *weight, pli_value *ids) {
    pli_value *three = pli_int(x->graph, 3), *order, *offsets, *gradients[2];
    assert_ok(pli_group_by(pli_mod(ids, three), three, &order, &offsets, NULL));
    pli_value *y = pli_grouped_matmul(pli_gather(x, 0, order), weight, offsets);
    assert_ok(pli_vjp(1, &y, &y, PLI_VALUES(x, weight), gradients));
    emit(gradients[0]);
    emit(gradients[1]);
}

static void emit_loop(pli_graph *g, pli_value *x, pli_value *weight) {
    pli_variable *sum = pli_variable_new(x), *large = pli_variable_new(pli_lt(x, x));
    pli_value *step = pli_loop_begin(pli_dim(x, 0), large), *gradient;
    pli_if(pli_ne(step, pli_int(g, 1)));
    pli_write_rows(sum, pli_add(pli_read(sum), pli_sum(weight, 0)));
    pli_if_end(g);
    pli_write(large, pli_lt(pli_int(g, 9), pli_abs(pli_read(sum))));
    pli_variable *orders = pli_collect(pli_argsort(pli_read(sum), 0, true));
    emit(pli_loop_end(g));
    emit(pli_read(orders));
    assert_ok(pli_gradients(pli_prod(pli_read(sum), PLI_ALL_AXES), PLI_VALUES(x), &gradient));
    emit(gradient);
}

static void build_every_op(pli_graph *g) {
    pli_value *x = pli_input(g, "x", "f32[n,4]"), *shift = pli_size(g, "shift", -9, 9);
    pli_value *ids = pli_input(g, "ids", "i64[n]"), *s = pli_state(g, "s", "bf16[3,4]");
    pli_value *n = pli_dim(x, 0), *three = pli_int(g, 3);
    pli_require(pli_ne(shift, three), "not three");
    emit_table_ops(x, ids);
    emit_attention(g, x);
    emit_gradient(x, s, ids);
    emit_groups(x, s, ids);
    emit_loop(g, x, s);
    emit_linear_attention(x);
    emit(pli_lt(pli_mod(shift, three), pli_floor_div(n, three)));
    emit(pli_cumsum(pli_slice(x, 0, shift, NULL, -2), 0));
    emit(pli_pad(pli_matmul(x, pli_transpose(s, 0, 1)), 1, n, three, pli_float(g, -INFINITY)));
    emit(pli_reshape(x, PLI_VALUES(pli_int(g, -1), pli_max(n, three))));
    emit(pli_gather(s, 0, pli_argmax(pli_narrow(x, 1, pli_int(g, 1), three), 1)));
    emit(pli_logcumsumexp(pli_cumprod(pli_cummax(pli_cummin(x, 0), 1), 1), 0));
    pli_value *at[] = {pli_mod(ids, three)},
              *products = pli_scatter_mul_nd(pli_arange(three, pli_int(g, 6)), 1, at, ids);
    emit(pli_scatter_max_nd(pli_scatter_min_nd(products, 1, at, ids), 1, at, n));
    emit(pli_top_k(x, 1, three, true));
    emit(pli_sample(x, shift, &(pli_sample_options){sizeof(pli_sample_options), .top_k = three}));
    emit(pli_log_probs(x, ids));
    pli_value *kernel = pli_unsqueeze(pli_cast(s, PLI_F32), 2), *of_kernel,
              *convolved = pli_convolution(pli_unsqueeze(x, 0), kernel, NULL, NULL);
    assert_ok(pli_vjp(1, &convolved, &convolved, 1, &kernel, &of_kernel));
    emit(of_kernel);
    emit(pli_index_add(s, 0, ids, x));
    assert_ok(pli_exchange(1, &x, &x));
    emit(pli_assign(s, pli_index_copy(s, 0, ids, x)));
}

static void assert_has_every_op(const char *text) {
    for (int op = 0; op < OP_COUNT; op++) {
        char call[32];
        snprintf(call, sizeof call, " = %s(", op_table[op]->name);
        assert_text_has(text, call);
    }
}

RIG_TEST(every_op_survives_printing_and_parsing) {
    build_every_op(g);
    const char *text = printed(r, g);
    assert_has_every_op(text);
    pli_graph *copy = parsed(r, text);
    assert_string_equal(printed(r, copy), text);

    pli_program *programs[] = {rig_compile(r, g), rig_compile(r, copy)};
    pli_tensor x = rig_noise(r, 1, PLI_F32, SHAPE(4, 4)), first[RIG_MOST_OUTPUTS];
    for (int i = 0; i < COUNT_OF(programs); i++) {
        r->program = programs[i];
        rig_set(r, "s", rig_noise(r, 2, PLI_BF16, SHAPE(3, 4)));
        assert_refused(RUN(r, x, I64(3), I64S(2, 0, 2, 1)), "not three");
        assert_refused(RUN(r, x, I64(-2), I64S(2, 0, 3, 1)), "target 3 (entry 2)");
        assert_refused(RUN(r, x, I64(-2), I64S(2, 0, -1, 1)), "index_add(s): index -1");
        assert_ok(RUN(r, x, I64(-2), I64S(2, 0, 2, 1)));
        for (int j = 0; j < g->outputs.count; j++) {
            if (i == 0) first[j] = rig_copy(r, r->outputs[j]);
            assert_true(same_tensors(r->outputs[j], first[j]));
        }
        assert_true(same_tensors(rig_get(r, "s"), first[g->outputs.count - 1]));
    }
}

RIG_TEST(the_order_of_building_and_unused_values_leave_no_trace) {
    pli_value *x = pli_input(g, "x", "f32"), *sine = pli_sin(x);
    pli_output(g, "y", pli_add(sine, pli_cos(x)));
    pli_graph *other = rig_graph(r);
    x = pli_input(other, "x", "f32");
    pli_value *cosine = pli_cos(x);
    pli_exp(x);
    pli_output(other, "y", pli_add(pli_sin(x), cosine));
    assert_string_equal(printed(r, g), printed(r, other));
}

RIG_TEST(literals_keep_their_bits) {
    static const double values[] = {0.0,       -0.0, 0.1, -3, 5e-324, 1.7976931348623157e308,
                                    -INFINITY, NAN,  -NAN};
    for (int i = 0; i < COUNT_OF(values); i++) emit(pli_float(g, values[i]));
    rig_compile(r, parsed(r, printed(r, g)));
    assert_ok(rig_run(r, 0, NULL));
    for (int i = 0; i < COUNT_OF(values); i++)
        assert_memory_equal(r->outputs[i].data, &values[i], sizeof(double));
}

RIG_TEST(odd_names_stay_text) {
    static const char *const names[] = {"a\"b\\22", "two\nend\r\n", "# %0 \t", "*/ %s%n ?\?/",
                                        "é 語 \xff\x7f"};
    static const char *const words[] = {"min",     "max", "if", "_",          "end",
                                        "divisor", "f32", "i0", "multiple_of"};
    for (int i = 0; i < COUNT_OF(words); i++) {
        pli_value *size = pli_size(g, words[i], 0, 9);
        pli_require(pli_ne(pli_min(size, pli_int(g, 7)), pli_int(g, 5)),
                    names[i % COUNT_OF(names)]);
    }
    for (int i = 0; i < COUNT_OF(names); i++) {
        pli_value *state = pli_state(g, names[i], "i64[min]");
        pli_output(g, names[i], pli_name(pli_neg(state), names[i]));
        rig_set(r, names[i], I64S(7));
    }
    pli_graph *copy = parsed(r, printed(r, g));
    assert_string_equal(printed(r, copy), printed(r, g));
    rig_compile(r, copy);
    int64_t size = 1;
    pli_tensor sizes[COUNT_OF(words)];
    for (int i = 0; i < COUNT_OF(words); i++)
        sizes[i] = (pli_tensor){.data = &size, .dtype = PLI_I64};
    assert_ok(rig_run(r, COUNT_OF(sizes), sizes));
    for (int i = 0; i < COUNT_OF(names); i++) {
        assert_string_equal(copy->outputs.items[i]->name, names[i]);
        assert_output(r, i, "i64[1] -7");
    }
}

RIG_TEST(a_version_1_file_still_runs) {
    rig_compile(r, parsed(r, version_1(r)));
    rig_set(r, "table", rig_counting(r, PLI_BF16, SHAPE(3, 2)));
    rig_set(r, "cache", F32S(9, 9, 9, 9));
    assert_refused(RUN(r, I64S(2, 0, 1), I64(2)), "index_copy(cache): seen + n <= 4");
    assert_refused(RUN(r, I64S(2, 0, 3), I64(1)), "gather(table): index 3");
    assert_ok(RUN(r, I64S(2, 0, 1), I64(1)));
    assert_output(r, 0, "i64 4");
    assert_output(r, 1, "f32[3,3] 5 23 41 1 3 5 3 13 23");
    assert_output(r, 2, "f32[3,1,2] 4 5 2 3 1 2");
    assert_output(r, 3, "i64[6] 1 1 3 5 5 6");
    assert_state(r, "cache", "f32[4] 9 4.5 0.5 2.5");
}

RIG_TEST(a_version_1_loop_still_runs) {
    rig_compile(r, parsed(r, version_1_loops(r)));
    rig_set(r, "total", F32(10));
    assert_ok(RUN(r, F32S(1, 4, -2, 8)));
    assert_output(r, 0, "i64 3");
    assert_output(r, 1, "f32[4] 11 15 13 0");
    assert_output(r, 2, "i64[1,4] 1 2 0 3");
    assert_state(r, "total", "f32 13");
}

RIG_TEST(editors_and_people_may_lay_text_out_their_own_way) {
    const char *loose = "\xef\xbb\xbfpliant graph 1\r\n\r\nsymbol n min 0 # rows\r"
                        "\t%x=input():f32[ n ] \"x\"\r\n%half = literal( 0.5 ) : f64\n"
                        "output %half \"y\"  \nend";
    assert_string_equal(printed(r, parsed(r, loose)),
                        "pliant graph 1\nsymbol n min 0\n%0 = input() : f32[n] \"x\"\n"
                        "%1 = literal(0x1p-1) : f64\noutput %1 \"y\"\nend\n");
}

RIG_TEST(text_cannot_leave_out_a_check) {
    rig_compile(r, parsed(r, "pliant graph 1\nsymbol n min 0\n%x = input() : f32[n] \"x\"\n"
                             "%i = input() : i64 \"i\"\n%y = gather(%x, %i) : f32\n"
                             "%z = slice(%x; 0, 0, 1, 2) : f32[2]\n"
                             "output %y \"y\"\noutput %z \"z\"\nend\n"));
    assert_refused(RUN(r, F32S(1, 2), I64(2)), "index 2");
    assert_refused(RUN(r, F32S(1), I64(0)), "2 <= n does not hold");
}

/* ---- Bad text ---- */

static void assert_unread(const char *text, size_t length, pli_status status, const char *message) {
    assert_null(pli_graph_parse(text, length));
    assert_error_has(message);
    assert_int_equal(pli_last_status(), status);
}

TEST(a_damaged_line_is_refused_by_number) {
    static const char *const lines[][2] = {
        {"%y = frobnicate(%x) : f32[n]", "expected an op"},
        {"%y = neg(%z) : f32[n]", "%z is not defined"},
        {"%y = neg(%y) : f32[n]", "%y is not defined"},
        {"%x = neg(%x) : f32[n]", "%x is defined twice"},
        {"%y = neg(%x) : f64[n]", "does not have the stated type"},
        {"%y = neg(%x) : f32[n + 1]", "does not have the stated type"},
        {"%y = neg(%x) : f32[m]", "unknown symbol"},
        {"%y = neg(%x, %x) : f32[n]", "cannot take 2 operands"},
        {"%y = neg(_) : f32[n]", "operand 1 of neg is missing"},
        {"%y = sum(%x; 1) : f32", "axis 1 is out of range"},
        {"%y = size(n) : f32", "a size is an i64"},
        {"%y = literal(0,5) : f64", "expected )"},
        {"%y = input(3) : f32 \"y\"", "expected )"},
        {"%y = input() : f32", "needs a name"},
        {"symbol m min n", "expected a number"},
        {"argument m", "m is not a symbol"},
        {"require n + 1 <= 0 \"r\"", "can never hold"},
        {"check %x in [0, 4) \"c\"", "only integers"},
        {"assign %x = %x", "only a value from pli_state"},
        {"output %x \"y", "expected \" at the end"},
        {"output %x \"\\00\"", "two hexadecimal digits"},
        {"output %x \"y\" 語語語語語語語", "the end of the line at \"語語語語語語\""},
    };
    for (int i = 0; i < COUNT_OF(lines); i++) {
        char text[256];
        snprintf(text, sizeof text,
                 "pliant graph 1\r\n\nsymbol n min 0\n%%x = input() : f32[n] \"x\"\n%s\nend\n",
                 lines[i][0]);
        assert_unread(text, strlen(text), PLI_ERROR_FORMAT, lines[i][1]);
        assert_error_has("line 5: ");
    }
}

TEST(a_loop_must_fit_its_body) {
    static const char *const cases[][3] = {
        {"", "loop(_, %x; n, 0, -1)", "has 2 operands, and its body 3"},
        {"", "loop(_, %x, %x; n, 0, -1)", "m must be a size"},
        {"", "loop(%x, %n, %x; n, 0, -1)", "the count must be i64"},
        {"", "loop(_, %n, %n; n, 0, -1)", "must be f32 of rank 1"},
        {"", "loop(_, %n, %x; 11, 0, -1)", "i leaves the range"},
        {"", "loop(_, %n, %x; n, 2, -1)", "is 0 or 1"},
        {"", "loop(_, %n, %x; n, 0, 0)", "flags are an assigned bool state"},
        {"", "loop(_, %n, %x; n, 0, 1)", "flags are an assigned bool state"},
        {"", "neg(%x)", "a loop must follow a body"},
        {"symbol k\n", "loop(_, %n, %x; n, 0, -1)", "each symbol of a body is an argument"},
        {"%r = iota(i) : i64[i]\noutput %r \"r\"\n", "loop(_, %n, %x; n, 0, -1)",
         "cannot depend on i"},
        {"%y = neg(%x) : f32[m]\n", "", "%x is not defined"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        char text[512];
        snprintf(
            text, sizeof text,
            "pliant graph 1\nsymbol n min 0\n%%x = input() : f32[n] \"x\"\n%%n = size(n) : i64\n"
            "body\nsymbol i min 0 max 9\nsymbol m min 0\nargument i\nargument m\n"
            "%%s = state() : f32[m] \"s\"\n%send\n%%t = %s : f32\nend\n",
            cases[i][0], cases[i][1]);
        assert_unread(text, strlen(text), PLI_ERROR_FORMAT, cases[i][2]);
    }
}

TEST(a_tuple_is_read_only_through_its_results) {
    static const char *const uses[] = {"output %t \"y\"", "assign %s = %t", "%y = neg(%t) : f32"};
    for (int i = 0; i < COUNT_OF(uses); i++) {
        char text[512];
        snprintf(
            text, sizeof text,
            "pliant graph 1\n%%q = input() : f32[1,1,1,1] \"q\"\n%%s = state() : f32 \"s\"\n"
            "%%t = attention(%%q, %%q, %%q, %%s, _, _, _, _, _, _, _, _; 0, 0) : f32\n%s\nend\n",
            uses[i]);
        assert_unread(text, strlen(text), PLI_ERROR_FORMAT, "line 5: ");
    }
}

#define LITERAL(text) text, sizeof(text) - 1

TEST(other_versions_and_other_files_are_refused) {
    assert_unread(LITERAL("pliant graph 3\nnovelty\nend\n"), PLI_ERROR_UNSUPPORTED,
                  "line 1: this is version 3 of the format");
    assert_unread(LITERAL("{}"), PLI_ERROR_FORMAT, "line 1: expected \"pliant graph\"");
    assert_unread(LITERAL("pliant graph 1\nend\nend\n"), PLI_ERROR_FORMAT,
                  "line 3: expected nothing");
    assert_unread(LITERAL("pliant graph 1\r\ne\0n\0d\0"), PLI_ERROR_FORMAT, "line 2: a NUL byte");
    assert_unread(NULL, 0, PLI_ERROR_ARGUMENT, "NULL");
}

RIG_TEST(every_truncation_is_refused_at_its_last_line) {
    const char *text = version_1(r);
    for (size_t length = 0, line = 1; length < strlen(text) - 1; length++) {
        line += length > 1 && text[length - 2] == '\n';
        char place[32];
        snprintf(place, sizeof place, "line %zu: ", line);
        assert_unread(text, length, PLI_ERROR_FORMAT, place);
    }
}

/* Mostly swaps one word or number for another, so that much of the result gets past the syntax. */
static void mutate(text_buffer *out, const char *text, int seed) {
    static const char *const words[] = {"0",
                                        "1",
                                        "2",
                                        "-1",
                                        "9",
                                        "n",
                                        "width",
                                        "n - 1",
                                        "n // seen",
                                        "9223372036854775807",
                                        "-9223372036854775808",
                                        "4294967296",
                                        "i64",
                                        "bool",
                                        "f64",
                                        "_",
                                        ""};
    uint64_t bits = (uint64_t)random_bits(7, seed), choice = bits >> 40;
    size_t start = (uint32_t)bits % strlen(text);
    start += strcspn(text + start, "abcdefghijklmnopqrstuvwxyz0123456789");
    size_t length = strspn(text + start, "abcdefghijklmnopqrstuvwxyz0123456789_");
    text_append(out, text, start);
    if (seed % 8 == 0)
        text_printf(out, "%c", (int)(choice % 255 + 1));
    else if (text[start + length] == '(')
        text_add(out, op_table[choice % OP_COUNT]->name);
    else if (start && text[start - 1] == '%')
        text_printf(out, "%d", (int)(choice % 35));
    else
        text_add(out, words[choice % COUNT_OF(words)]);
    text_add(out, text + start + length);
}

/* What still parses is a sound graph: it prints stably, and compiles or says why not. */
static void check_mutant(rig *r, const pli_graph *mutant) {
    const char *text = printed(r, mutant);
    assert_string_equal(printed(r, parsed(r, text)), text);
    pli_program *program = pli_compile(
        mutant, &(pli_compile_options){sizeof(pli_compile_options), .backend = r->backend});
    if (!program) assert_int_equal(pli_last_status(), PLI_ERROR_ARGUMENT);
    pli_program_free(program);
}

static void check_mutants(rig *r, const char *original) {
    int accepted = 0;
    for (int seed = 0; seed < 4000; seed++) {
        text_buffer text = {0};
        mutate(&text, original, seed);
        pli_graph *mutant = pli_graph_parse(text.bytes, text.length);
        text_free(&text);
        if (mutant)
            check_mutant(r, mutant);
        else
            assert_error_has("graph text, line ");
        accepted += mutant != NULL;
        pli_graph_free(mutant);
    }
    assert_in_range(accepted, 200, 2000);
}

RIG_TEST(mutated_text_is_refused_or_sound) {
    check_mutants(r, version_1(r));
    check_mutants(r, version_1_loops(r));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(a_version_1_loop_still_runs),
        ON(REFERENCE, every_op_survives_printing_and_parsing),
        ON(INTERPRETER, every_op_survives_printing_and_parsing),
        ON(REFERENCE, the_order_of_building_and_unused_values_leave_no_trace),
        ON_EACH_BACKEND(literals_keep_their_bits),
        ON_EACH_BACKEND(odd_names_stay_text),
        ON_EACH_BACKEND(a_version_1_file_still_runs),
        ON(REFERENCE, editors_and_people_may_lay_text_out_their_own_way),
        ON(INTERPRETER, text_cannot_leave_out_a_check),
        cmocka_unit_test(a_damaged_line_is_refused_by_number),
        cmocka_unit_test(a_loop_must_fit_its_body),
        cmocka_unit_test(a_tuple_is_read_only_through_its_results),
        cmocka_unit_test(other_versions_and_other_files_are_refused),
        ON(REFERENCE, every_truncation_is_refused_at_its_last_line),
        ON(INTERPRETER, mutated_text_is_refused_or_sound),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
