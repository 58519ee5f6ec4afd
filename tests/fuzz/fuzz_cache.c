/* Saved KV caches: a refused one changes nothing, and an accepted one can be used and saved. The
 * input lists the file's tensors. */
#include "fuzz/fuzzing.h"
#include "nn/kv_fixtures.h"

static pli_program *compile(bool recurrent) {
    pli_graph *g = pli_graph_new();
    pli_value *x = pli_input(g, "x", "f32[rows, n]");
    pli_kv *kv = pli_kv_new(g, PLI_KV_CALLER_OWNED, NULL);
    pli_kv_advance(kv, x, 1, NULL);
    pli_output(g, "y",
               probe(kv, "b", recurrent ? running_sum(kv, "a", x) : probe(kv, "a", x, 0), 4));
    pli_program *program =
        pli_compile(g, SIZED(pli_compile_options, .backend = PLI_BACKEND_INTERPRETER));
    pli_graph_free(g);
    return program;
}

static void append_a_token(pli_kv_cache *cache) {
    static pli_program *programs[2];
    static pli_runner *runner;
    if (!runner) {
        programs[0] = compile(false), programs[1] = compile(true);
        runner = pli_runner_new(SIZED(pli_runner_options, .threads = 1));
        REQUIRE(programs[0] && programs[1] && runner);
    }
    const pli_program *program = programs[info_of(cache).recurrent_layers > 0];
    pli_tensor x = {&(float){1}, PLI_F32, 2, (int64_t[]){1, 1}, NULL}, y;
    int64_t before = pli_kv_cache_length(cache, 0);
    if (!accepted(
            pli_kv_cache_run(cache, CALL(.count = 1, .tokens = 1), runner, program, 1, &x, 1, &y)))
        return;
    REQUIRE(pli_kv_cache_length(cache, 0) == before + 1);
    pli_tensor_free(&y);
}

static void use(pli_kv_cache *cache, const char *path) {
    int rows = pli_kv_cache_rows(cache);
    REQUIRE(info_of(cache).tokens >= 0);
    if (rows > 0) {
        REQUIRE(pli_kv_cache_fork(cache, 0, rows) == PLI_OK);
        REQUIRE(pli_kv_cache_snapshot(cache, 0) == PLI_OK);
        append_a_token(cache);
        REQUIRE(pli_kv_cache_rewind(cache, rows, pli_kv_cache_rewind_limit(cache, rows)) == PLI_OK);
    }
    REQUIRE(pli_kv_cache_trim(cache) == PLI_OK);
    int64_t tokens = info_of(cache).tokens;
    REQUIRE(pli_kv_cache_save(cache, path, NULL) == PLI_OK);
    REQUIRE(pli_kv_cache_load(cache, path, NULL) == PLI_OK);
    REQUIRE(info_of(cache).tokens == tokens);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    const char *path = checksummed_scratch_file(&(checksummed_format){"", "pliant/kv/version", 2},
                                                NULL, (span){(const char *)bytes, length});
    if (!path) return 0;
    pli_kv_cache *cache = CACHE(.rows = 2);
    if (accepted(pli_kv_cache_load(cache, path, NULL)))
        use(cache, path);
    else
        REQUIRE(pli_kv_cache_rows(cache) == 2 && info_of(cache).layers == 0);
    pli_kv_cache_free(cache);
    return 0;
}
