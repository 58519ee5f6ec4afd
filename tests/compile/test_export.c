/* Exports: they give a compiled program's bits, and a wrong file is refused before it is loaded. */
#include "support/running.h"

#include "base/file.h"
#include "runtime/device.h"
#include "runtime/library.h"
#include "support/random_graph.h"

#include <dlfcn.h>
#include <elf.h>
#include <math.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define OPTIONS(...) (&(pli_export_options){.size = sizeof(pli_export_options), __VA_ARGS__})
#define SPAWN(...) spawn((const char *[]){__VA_ARGS__, NULL})

static int spawn(const char *const *words) {
    pid_t child;
    int status;
    assert_int_equal(posix_spawnp(&child, words[0], NULL, NULL, (char **)words, environ), 0);
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

static const char *new_path(rig *r, const char *name) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s", testing_folder(), name);
    return arena_string(&r->memory, path);
}

static char *contents_of(rig *r, const char *path, size_t *length) {
    text_buffer file = {0};
    assert_ok(file_read(path, &file));
    char *bytes = arena_copy(&r->memory, text_string(&file), file.length + 1);
    if (length) *length = file.length;
    text_free(&file);
    return bytes;
}

static const char *header_of(rig *r, const char *path) {
    char *header = arena_string(&r->memory, path);
    memcpy(strrchr(header, '.'), ".h", 3);
    return header;
}

static pli_program *use(rig *r, pli_program *program) {
    assert_made(program);
    VEC_PUSH(&r->memory, &r->programs, program);
    return r->program = program;
}

/* Builds exported source as its user would, with the compiler's own defaults. */
static const pli_exported *build_source(rig *r, const char *source, const char *symbol) {
    const char *library = new_path(r, "built.so");
    assert_int_equal(SPAWN("cc", "-O2", "-march=native", "-Wall", "-Wextra", "-Werror", "-shared",
                           "-fPIC", "-x", "c", source, "-o", library, "-lm"),
                     0);
    return dlsym(dlopen(library, RTLD_NOW), symbol);
}

static void run_random(pli_program *program, uint64_t seed, int64_t n, int64_t m,
                       pli_tensor *results) {
    pli_tensor inputs[RANDOM_INPUTS];
    random_graph_inputs(seed, n, m, inputs);
    pli_store *store = random_graph_store(seed);
    pli_runner *runner = pli_runner_new(NULL);
    assert_ok(pli_runner_attach(runner, store));
    assert_ok(pli_run(runner, program, RANDOM_INPUTS, inputs, RANDOM_OUTPUTS, results));
    for (int i = 0; i < RANDOM_STATES; i++)
        assert_ok(pli_store_get(store, random_state_names[i], &results[RANDOM_OUTPUTS + i]));
    for (int i = 0; i < RANDOM_INPUTS; i++) pli_tensor_free(&inputs[i]);
    pli_runner_free(runner);
    pli_store_free(store);
}

RIG_TEST(random_graphs_keep_their_bits) {
    static const int64_t sizes[][2] = {{17, 3}, {0, 5}, {1, 1}, {RANDOM_MAX_N, RANDOM_MAX_M}};
    for (uint64_t seed = 0; seed < 4; seed++) {
        pli_graph *graph = random_graph_new(seed, 10 + (int)seed).graph;
        pli_program *compiled = rig_compile(r, graph);
        const char *path = new_path(r, seed % 2 ? "random.c" : "librandom.so");
        assert_ok(pli_export(graph, path, NULL));
        pli_graph_free(graph);
        use(r, seed % 2 ? pli_program_link(build_source(r, path, "random_program"))
                        : pli_program_load(path));
        for (int call = 0; call < COUNT_OF(sizes); call++) {
            pli_tensor wanted[RANDOM_OUTPUTS + RANDOM_STATES], got[COUNT_OF(wanted)];
            run_random(compiled, seed, sizes[call][0], sizes[call][1], wanted);
            run_random(r->program, seed, sizes[call][0], sizes[call][1], got);
            for (int i = 0; i < COUNT_OF(wanted); i++) {
                assert_true(same_tensors(got[i], wanted[i]));
                pli_tensor_free(&got[i]);
                pli_tensor_free(&wanted[i]);
            }
        }
    }
}

/* One step of SGD on sum((w * x)^2) / 2. */
static void build_training_step(pli_graph *g, const char *input, double rate) {
    pli_value *w = pli_state(g, "w", "f32"), *y = pli_mul(w, pli_input(g, input, "f32[n]"));
    pli_value *loss = pli_div(pli_sum(pli_mul(y, y), 0), pli_float(g, 2)), *gradient = NULL;
    pli_gradients(loss, 1, &w, &gradient);
    pli_assign(w, pli_sub(w, pli_mul(gradient, pli_float(g, rate))));
    pli_output(g, "loss", loss);
}

static void assert_trains(rig *r, const char *next_w) {
    rig_set(r, "w", F32(2));
    assert_ok(RUN(r, F32S(1, 1)));
    assert_output(r, 0, "f32 4");
    assert_state(r, "w", next_w);
}

RIG_TEST(a_training_step_survives_strip_and_being_replaced) {
    const char *path = new_path(r, "step.so"), *name, *type;
    build_training_step(g, "x", 0.25);
    assert_ok(pli_export(g, path, OPTIONS(.label = "first", .isa = "portable")));
    assert_int_equal(SPAWN("strip", path), 0);
    pli_program *first = use(r, pli_program_load(path));
    assert_string_equal(pli_program_label(first), "first");
    assert_ok(pli_program_input(first, 0, &name, &type));
    assert_string_equal(type, "f32[n]");
    assert_ok(pli_program_output(first, 0, &name, &type));
    assert_string_equal(name, "loss");
    assert_refused(pli_program_output(first, 1, &name, &type), "no output number 1");

    build_training_step(g = rig_graph(r), "x", 0.5);
    assert_ok(pli_export(g, path, NULL));
    use(r, pli_program_load(path));
    assert_int_equal(truncate(path, 0), 0);
    assert_trains(r, "f32 0");
    r->program = first;
    assert_trains(r, "f32 1");
}

RIG_TEST(names_stay_text) {
    static const char odd[] = "x\" */ ?\?/\n#error \\\xff /* %s";
    const char *path = new_path(r, "3 odd-names.c"), *name;
    build_training_step(g, odd, 0.25);
    assert_ok(pli_export(g, path, OPTIONS(.label = odd)));
    use(r, pli_program_link(build_source(r, path, "p3_odd_names_program")));
    assert_trains(r, "f32 1");
    assert_ok(pli_program_input(r->program, 0, &name, NULL));
    assert_string_equal(name, odd);
    assert_string_equal(pli_program_label(r->program), odd);
    assert_int_equal(SPAWN("cc", "-std=c11", "-Wall", "-Werror", "-fsyntax-only", "-I",
                           (TEST_DATA "/../../include"), "-include", header_of(r, path), "-x", "c",
                           "/dev/null"),
                     0);
}

static void assert_not_loaded(const char *bytes, size_t length, pli_status status,
                              const char *message) {
    assert_null(pli_program_load_bytes(bytes, length));
    assert_error_has(message);
    assert_int_equal(pli_last_status(), status);
}

static char *image_in(char *bytes, size_t length) {
    char *owner = memmem(bytes, length, LIBRARY_NOTE_OWNER, sizeof LIBRARY_NOTE_OWNER);
    assert_non_null(owner);
    return owner + 8 + LIBRARY_CHECKSUM_BYTES;
}

RIG_TEST(a_damaged_foreign_or_newer_file_is_told_apart) {
    const char *path = new_path(r, "step.so");
    build_training_step(g, "x", 0.25);
    assert_ok(pli_export(g, path, OPTIONS(.isa = "portable")));
    size_t length;
    char *bytes = contents_of(r, path, &length);
    assert_not_loaded(bytes, 0, PLI_ERROR_FORMAT, "is damaged: it ends too soon");
    assert_not_loaded(bytes, length / 2, PLI_ERROR_FORMAT, "is damaged: it ends too soon");
    assert_not_loaded("pliant graph 1", 14, PLI_ERROR_FORMAT, "is not an exported program");
    assert_null(pli_program_load("/proc/self/exe"));
    assert_error_has("/proc/self/exe is not an exported program");

    char *image = image_in(bytes, length);
    *image = 2 * (IMAGE_VERSION + 1);
    assert_not_loaded(bytes, length, PLI_ERROR_FORMAT, "is damaged: its checksum");
    assert_ok(library_write_checksum("", bytes, length));
    assert_not_loaded(bytes, length, PLI_ERROR_UNSUPPORTED, "from a newer release");

    *image = 2 * IMAGE_VERSION;
    *(char *)memmem(image, 32, "portable", 8) = 's';
    assert_ok(library_write_checksum("", bytes, length));
    assert_not_loaded(bytes, length, PLI_ERROR_UNSUPPORTED, "sortable, which this CPU lacks");

    bytes[offsetof(Elf64_Ehdr, e_machine)] = EM_S390;
    assert_ok(library_write_checksum("", bytes, length));
    assert_not_loaded(bytes, length, PLI_ERROR_UNSUPPORTED, "was built for another processor");
}

#if defined(__x86_64__)
RIG_TEST(an_export_for_amx_needs_only_avx512) {
    const char *path = new_path(r, "step.so");
    pli_output(g, "y", pli_neg(pli_input(g, "x", "f32[n]")));
    assert_ok(pli_export(g, path, OPTIONS(.isa = "amx")));
    pli_program *loaded = pli_program_load(path);
    assert_int_equal(loaded != NULL, cpu_has_avx512());
    if (!loaded) assert_error_has("needs the instruction set avx512");
    pli_program_free(loaded);
}
#endif

/* Padding and tables for tools are never loaded. Any other change is noticed. */
RIG_TEST(no_changed_byte_gives_a_wrong_answer) {
    const char *path = new_path(r, "step.so");
    build_training_step(g, "x", 0.25);
    assert_ok(pli_export(g, path, NULL));
    size_t length, refused = 0;
    char *bytes = contents_of(r, path, &length);
    for (size_t at = 0; at < length; at += at < 2048 ? 1 : 29) {
        bytes[at] ^= 0x41;
        r->program = pli_program_load_bytes(bytes, length);
        if (r->program) assert_trains(r, "f32 1");
        refused += !r->program;
        pli_program_free(r->program);
        bytes[at] ^= 0x41;
    }
    assert_true(refused > 1000);
}

RIG_TEST(an_image_that_is_cut_short_is_refused) {
    build_training_step(g, "x", 0.25);
    text_buffer image = {0};
    image_write(&image, rig_compile(r, g));
    for (size_t length = 0; length < image.length; length++) {
        char *exact = mem_alloc(length);
        assert_null(image_read("it", &cpu_device, memcpy(exact, image.bytes, length), length));
        assert_error_has("it is damaged");
        mem_free(exact);
    }
    use(r, image_read("it", &cpu_device, image.bytes, image.length));
    text_free(&image);
}

RIG_TEST(a_refused_export_writes_nothing) {
    const char *path = new_path(r, "model.so");
    build_training_step(g, "x", 0.25);
    assert_refused(pli_export(g, path, OPTIONS(.name = "a; b")), "not an identifier");
    assert_refused(pli_export(g, header_of(r, path), NULL), "name a file such as");
    assert_int_equal(pli_export(g, path, OPTIONS(.isa = "mmx")), PLI_ERROR_UNSUPPORTED);
    assert_error_has("mmx", "portable");
    setenv("PLIANT_CC", "pliant-no-such-compiler", 1);
    assert_int_equal(pli_export(g, path, NULL), PLI_ERROR_UNSUPPORTED);
    assert_error_has("no C compiler was found");
    assert_ok(pli_export(g, new_path(r, "source.c"), NULL));
    unsetenv("PLIANT_CC");
    assert_int_not_equal(access(header_of(r, path), F_OK), 0);

    char *folder = arena_string(&r->memory, path);
    *strrchr(folder, '/') = '\0';
    const char *own = testing_write(folder, "model.h", "int mine;", 9);
    assert_int_equal(pli_export(g, path, NULL), PLI_ERROR_IO);
    assert_error_has("model.h, which Pliant did not write");
    assert_string_equal(contents_of(r, own, NULL), "int mine;");
    assert_int_not_equal(access(path, F_OK), 0);
}

/* A graph with each kind of thunk, each kernel, and weights in panels. */
static void build_every_thunk(pli_graph *g) {
    pli_value *ids = pli_input(g, "ids", "i64[n]"), *w = pli_state(g, "w", "f32[40,8]");
    pli_value *x = pli_mul(pli_gather(w, 0, ids), pli_float(g, 0.125)), *gradient = NULL;
    pli_value *heads = pli_unsqueeze(x, 1), *seen = pli_state(g, "seen", "i64[3]");
    pli_attention_options causal = {.size = sizeof causal, .causal = true, .window = pli_int(g, 2)};
    pli_value *mixed = pli_squeeze(pli_attention(heads, heads, heads, &causal), 1);
    pli_value *head = pli_state(g, "head", "f32[40,8]");
    pli_gradients(pli_linear_cross_entropy(mixed, head, NULL, ids, NULL), 1, &x, &gradient);
    pli_variable *logits = pli_variable_new(pli_matmul(x, pli_transpose(w, 0, 1)));
    pli_loop_begin(pli_size(g, "steps", 0, 9), NULL);
    pli_write(logits, pli_sub(pli_matmul(mixed, pli_transpose(w, 0, 1)), pli_read(logits)));
    pli_loop_end(g);
    pli_require(pli_le(pli_dim(ids, 0), pli_int(g, 5)), "room");
    pli_assign(seen, pli_slice(seen, 0, NULL, NULL, -1));
    pli_output(g, "gradient", gradient);
    pli_output(g, "logits", pli_read(logits));
    pli_output(g, "order", pli_argsort(ids, 0, true));
}

static void check_version_1(rig *r, pli_program *exported, pli_program *reference,
                            pli_quantization kept) {
    rig_set(r, "seen", I64S(1, 2, 3));
    r->program = exported;
    assert_refused(RUN(r, I64S(1, 40), I64(0)), "index 40");
    assert_refused(RUN(r, I64S(0, 0, 0, 0, 0, 0), I64(0)), "room: n <= 5");
    assert_ok(RUN(r, I64S(7, 39, 0, 33), I64(3)));
    assert_output(r, 2, "i64[4] 1 3 0 2");
    assert_state(r, "seen", "i64[3] 3 2 1");
    pli_weight_info info = {.size = sizeof info};
    assert_ok(pli_store_get_weight_info(r->store, "w", &info));
    assert_int_equal(info.quantization, kept);
    pli_tensor got[] = {rig_copy(r, r->outputs[0]), rig_copy(r, r->outputs[1])};
    r->program = reference;
    assert_ok(RUN(r, I64S(7, 39, 0, 33), I64(3)));
    for (int i = 0; i < COUNT_OF(got); i++)
        for (int64_t j = 0; j < pli_tensor_count(&r->outputs[i]); j++)
            assert_true(fabs(number_at(got[i], j) - number_at(r->outputs[i], j)) < 1e-4);
}

/* If this fails, the change has broken exports that users hold: give it a new IMAGE_VERSION, and
 * keep the old one working. NEW_EXPORT=versionN.c writes the file for a new version. */
RIG_TEST(version_1_still_runs) {
    build_every_thunk(g);
    if (getenv("NEW_EXPORT"))
        assert_ok(pli_export(g, getenv("NEW_EXPORT"), OPTIONS(.isa = "portable")));
    pli_program *reference = rig_compile(r, g);
    use(r,
        pli_program_link(build_source(r, TEST_DATA "/exports/version1.txt", "version1_program")));
    pli_program *exported = r->program;
    pli_tensor w = rig_noise(r, 1, PLI_F32, SHAPE(40, 8));
    rig_set(r, "w", w);
    rig_set(r, "head", rig_noise(r, 2, PLI_F32, SHAPE(40, 8)));
    check_version_1(r, exported, reference, PLI_QUANTIZATION_NONE);
    assert_ok(pli_store_set_int8(r->store, "w", &w, 0));
    check_version_1(r, exported, reference, PLI_QUANTIZATION_INT8);

    /* Version 1 would read any other format as int8, so such weights are dequantised for it. */
    pli_weight_options int4 = {.size = sizeof int4, .quantization = PLI_QUANTIZATION_INT4};
    assert_ok(pli_store_quantize(r->store, "w", &w, &int4));
    check_version_1(r, exported, reference, PLI_QUANTIZATION_INT4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON(NATIVE, random_graphs_keep_their_bits),
        ON(NATIVE, a_training_step_survives_strip_and_being_replaced),
        ON(NATIVE, names_stay_text),
#if defined(__x86_64__)
        ON(NATIVE, an_export_for_amx_needs_only_avx512),
#endif
        ON(NATIVE, a_damaged_foreign_or_newer_file_is_told_apart),
        ON(NATIVE, no_changed_byte_gives_a_wrong_answer),
        ON(NATIVE, an_image_that_is_cut_short_is_refused),
        ON(NATIVE, a_refused_export_writes_nothing),
        ON(REFERENCE, version_1_still_runs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
