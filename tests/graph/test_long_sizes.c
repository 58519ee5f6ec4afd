/* Chains of slices and joins, whose sizes would double in length with each round. */
#include "base/file.h"
#include "pliant_explain.h"
#include "support/running.h"

#include <stdio.h>
#include <string.h>

enum { ROUNDS = 24, LONGEST = 512, END = INT32_MAX };

/* A round is concat(x[a:b:c], x[d:e:f]). */
typedef struct {
    int64_t start, stop, step;
} bounds;

static const bounds rounds[][2] = {
    {{0, END, 1}, {-1, END, 1}},
    {{0, 3, 1}, {0, END, 1}},
    {{0, END, 2}, {1, END, 2}},
    {{1, END, 1}, {0, 1, 1}},
};

static pli_value *repeat(pli_value *x, const bounds *round, int count) {
    pli_graph *g = pli_graph_of(x);
    for (int i = 0; i < count; i++) {
        pli_value *parts[2];
        for (int j = 0; j < 2; j++)
            parts[j] =
                pli_slice(x, 0, pli_int(g, round[j].start),
                          round[j].stop == END ? NULL : pli_int(g, round[j].stop), round[j].step);
        x = pli_concat(0, 2, parts);
    }
    return x;
}

/* Applies the same rounds to 0, 1, ..., n - 1 in plain C, and returns the length. */
static int64_t repeat_by_hand(int64_t n, const bounds *round, int count, int64_t *x) {
    for (int64_t i = 0; i < n; i++) x[i] = i;
    for (int i = 0; i < count; i++) {
        int64_t next[LONGEST], length = 0;
        for (const bounds *b = round; b < round + 2; b++)
            for (int64_t at = b->start < 0 ? n + b->start : b->start; at < n && at < b->stop;
                 at += b->step)
                if (at >= 0) next[length++] = x[at];
        n = length;
        memcpy(x, next, (size_t)n * sizeof *x);
    }
    return n;
}

static void assert_repeats(rig *r, const bounds *round) {
    for (int64_t n = 0; n < 8; n++) {
        int64_t wanted[LONGEST], length = repeat_by_hand(n, round, ROUNDS, wanted);
        assert_ok(RUN(r, rig_counting(r, PLI_I64, SHAPE(n))));
        assert_true(same_tensors(r->outputs[0], (pli_tensor){wanted, PLI_I64, 1, &length, NULL}));
    }
}

RIG_TEST(chains_run_at_every_length) {
    for (int i = 0; i < COUNT_OF(rounds); i++) {
        g = rig_graph(r);
        pli_output(g, "y", repeat(pli_input(g, "x", "i64[n]"), rounds[i], ROUNDS));
        rig_compile(r, g);
        assert_repeats(r, rounds[i]);
    }
}

static size_t text_length(rig *r, int count) {
    pli_graph *g = rig_graph(r);
    pli_output(g, "y", repeat(pli_input(g, "x", "i64[n]"), rounds[0], count));
    char *text = pli_graph_print(g);
    assert_non_null(text);
    size_t length = strlen(text);
    pli_text_free(text);
    return length;
}

RIG_TEST(the_text_grows_linearly) {
    assert_in_range(text_length(r, 4 * ROUNDS), 0, 5 * text_length(r, ROUNDS));
}

RIG_TEST(names_are_printed_and_read_back) {
    pli_output(g, "y", repeat(pli_input(g, "x", "i64[n]"), rounds[0], ROUNDS));
    char *text = pli_graph_print(g);
    assert_text_has(text, "pliant graph 2\n", "\n$0 = ");
    pli_graph *read = pli_graph_parse(text, strlen(text));
    pli_text_free(text);
    assert_non_null(read);
    assert_true(VEC_PUSH(&r->memory, &r->graphs, read));
    rig_compile(r, read);
    assert_repeats(r, rounds[0]);

    pli_explanation *explanation = pli_explain(read);
    assert_non_null(explanation);
    text = pli_explanation_print(explanation, PLI_EXPLAIN_TEXT);
    assert_text_has(text, "  $0 = ");
    pli_text_free(text);
    pli_explanation_free(explanation);
}

RIG_TEST(version_2_stays_readable) {
    text_buffer text = {0};
    assert_ok(file_read(TEST_DATA "/graphs/version2.txt", &text));
    pli_graph *read = pli_graph_parse(text.bytes, text.length);
    text_free(&text);
    assert_non_null(read);
    assert_true(VEC_PUSH(&r->memory, &r->graphs, read));
    rig_compile(r, read);
    assert_ok(RUN(r, rig_counting(r, PLI_I64, SHAPE(7))));
    assert_output(r, 0, "i64[3] 3 4 5");
}

RIG_TEST(a_loop_takes_and_makes_named_sizes) {
    pli_value *x = repeat(pli_input(g, "x", "i64[n]"), rounds[0], ROUNDS / 2);
    pli_loop_begin(pli_int(g, 1), NULL);
    pli_variable *stacked = pli_collect(repeat(x, rounds[0], ROUNDS / 2));
    pli_loop_end(g);
    pli_output(g, "y", pli_reshape(pli_read(stacked), PLI_VALUES(pli_int(g, -1))));
    rig_compile(r, g);
    assert_repeats(r, rounds[0]);
}

RIG_TEST(parts_of_hundreds_of_lengths_are_joined) {
    enum { PARTS = 200 };
    pli_value *parts[PARTS];
    pli_tensor inputs[PARTS];
    int64_t wanted[2 * PARTS], length = 0;
    for (int i = 0; i < PARTS; i++) {
        char name[16], type[32];
        snprintf(name, sizeof name, "x%d", i);
        snprintf(type, sizeof type, "i64[n%d]", i);
        parts[i] = pli_input(g, name, type);
        inputs[i] = rig_noise(r, i, PLI_I64, SHAPE(i % 3));
        for (int j = 0; j < i % 3; j++) wanted[length++] = (int64_t)number_at(inputs[i], j);
    }
    pli_output(g, "y", pli_concat(0, PARTS, parts));
    rig_compile(r, g);
    assert_ok(rig_run(r, PARTS, inputs));
    assert_true(same_tensors(r->outputs[0], (pli_tensor){wanted, PLI_I64, 1, &length, NULL}));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_BACKEND(chains_run_at_every_length),
        ON(REFERENCE, the_text_grows_linearly),
        ON(NATIVE, names_are_printed_and_read_back),
        ON(INTERPRETER, version_2_stays_readable),
        ON(INTERPRETER, a_loop_takes_and_makes_named_sizes),
        ON(INTERPRETER, parts_of_hundreds_of_lengths_are_joined),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
