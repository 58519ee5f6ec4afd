/* A seeded random workload: arrivals, cancellations, shared prefixes, a tight cache, adapters and
 * speculation. Every request that finishes must equal its run alone, on a model of its own. */
#include "lm/generate/adapters.h"
#include "lm/generate/serving.h"

enum { REQUESTS = 40, VARIANTS = 3, CHUNK = 24 };

typedef struct {
    token_row prompt;
    pli_request_options options;
    int variant; /* 0 for no adapter */
} plan;

typedef struct {
    const char *folder, *adapters[VARIANTS];
    pli_model *references[VARIANTS];
    int64_t seed, draws, preemptions;
    plan plans[REQUESTS];
    server s;
} workload;

static int draw(workload *w, int count) {
    return (int)int_mod(random_bits(w->seed, w->draws++), count);
}

static pli_status allow_some(void *context, const pli_mask_query *query) {
    (void)context;
    query->mask[0] = (uint32_t)random_bits(query->count ? query->ids[query->count - 1] : -1, 0) | 1;
    return PLI_OK;
}

/* A prompt opens as others do, or is the next turn of an earlier request. */
static void draw_prompt(workload *w, int index) {
    plan *next = &w->plans[index];
    int earlier = index > 0 ? draw(w, index) : 0;
    const token_row *reply = &w->s.outputs[earlier];
    next->variant = draw(w, 2) ? 0 : draw(w, VARIANTS);
    next->prompt = prompt(draw(w, 2), (size_t)draw(w, 3) * 26, index,
                          1 + (size_t)draw(w, draw(w, 3) ? 30 : 70));
    if (!reply->ended || w->plans[earlier].prompt.count + reply->count > 80) return;
    next->variant = w->plans[earlier].variant;
    next->prompt = w->plans[earlier].prompt;
    for (size_t i = 0; i < reply->count; i++)
        next->prompt.ids[next->prompt.count++] = reply->ids[i];
    next->prompt.ids[next->prompt.count++] = draw(w, TINY_VOCABULARY);
}

static pli_request_options draw_options(workload *w) {
    pli_request_options options = *REQUEST(.ignore_eos = true, .has_seed = true);
    options.max_tokens = (pli_optional_int)PLI_SET(draw(w, 2) ? 1 + draw(w, 20) : 70 + draw(w, 50));
    options.seed = (uint64_t)draw(w, 1000);
    options.logprobs = true;
    switch (draw(w, 8)) {
    case 0: return *REQUEST(.max_tokens = PLI_SET(12), .ignore_eos = true, .beams = 2);
    case 1: options.num_return_sequences = 2; /* falls through */
    case 2: options.temperature = (pli_optional_real)PLI_SET(0.3); break;
    case 3: options.prompt_logprobs = true; break;
    case 4: options.token_mask = allow_some; break;
    case 5: options.frequency_penalty = 0.1, options.ignore_eos = false; break;
    default: break;
    }
    return options;
}

static void run(workload *w, pli_generator_options options) {
    pli_model *model = tiny_model_open(w->folder);
    server *s = &w->s;
    *s = serve_with(model, options);
    const pli_adapter *adapters[VARIANTS] = {NULL};
    for (int i = 1; i < VARIANTS; i++)
        assert_made(adapters[i] = pli_generator_load_adapter(s->generator, w->adapters[i]));
    int64_t compiles = pli_compile_count();
    bool cancelled[REQUESTS] = {false};
    for (int next = 0; next < REQUESTS || info_of(s).running + info_of(s).waiting > 0; step(s)) {
        for (; next < REQUESTS && info_of(s).waiting < 2 && draw(w, 2); next++) {
            draw_prompt(w, next);
            pli_request_options request = w->plans[next].options = draw_options(w);
            request.adapter = adapters[w->plans[next].variant];
            submit(s, w->plans[next].prompt, &request);
        }
        int victim = next - 1 - draw(w, 60);
        if (victim >= 0 && draw(w, 4) == 0 && !s->outputs[victim].ended && !cancelled[victim])
            cancelled[victim] = pli_generator_cancel(s->generator, victim) == PLI_OK;
        pli_model_info memory = {.size = sizeof memory};
        assert_ok(pli_model_get_info(model, &memory));
        assert_true(info_of(s).cache_bytes <= options.cache_bytes);
        assert_true(memory.cache_bytes <= options.cache_bytes * 5 / 4 + 2 * PAGE_BYTES);
    }
    assert_int_equal(pli_compile_count(), compiles);
    pli_generator_info info = finish(s);
    pli_model_free(model);

    int finished = 0;
    for (int i = 0; i < REQUESTS; i++) {
        const plan *each = &w->plans[i];
        if (cancelled[i]) continue;
        assert_as_alone(w->references[each->variant], each->prompt, &each->options, &s->outputs[i]);
        finished++;
    }
    assert_in_range(finished, REQUESTS / 2, REQUESTS - 1);
    assert_true(info.evictions > 0 && info.shared_tokens > 0);
    w->preemptions += info.preemptions;
    assert_in_range(info.accepted_tokens, 1, info.draft_tokens - 1);
}

static void assert_load_changes_nothing(const char *folder, int64_t cache_bytes) {
    static workload w;
    w = (workload){.folder = folder, .seed = 1};
    w.adapters[1] = write_adapter(folder, (pli_adapter_options){.rank = 2, .targets = "up_proj"});
    w.adapters[2] = write_adapter(folder, (pli_adapter_options){.rank = 1, .seed = 1});
    w.references[0] = tiny_model_open(folder);
    for (int i = 1; i < VARIANTS; i++) w.references[i] = open_adapted(folder, w.adapters[i]);
    pli_generator_options options =
        SERVING(.batch_size = 6, .chunk = CHUNK, .cache_bytes = cache_bytes, .prompt_lookup = true);
    run(&w, options);
    options.prompt_lookup = false;
    options.draft_model = tiny_model_open(folder);
    run(&w, options);
    assert_true(w.preemptions > 0);
    pli_model_free(options.draft_model);
    for (int i = 0; i < VARIANTS; i++) pli_model_free(w.references[i]);
}

TEST(with_full_attention) {
    assert_load_changes_nothing(tiny_model_write((tiny_model){0}), 13 * PAGE_BYTES / 2);
}

TEST(with_a_sliding_window) {
    tiny_model spec = {
        .family = "qwen3",
        .config =
            "{\"use_sliding_window\": true, \"sliding_window\": 34, \"max_window_layers\": 1}"};
    assert_load_changes_nothing(tiny_model_write(spec), 6 * PAGE_BYTES);
}

TEST(with_recurrent_layers) {
    pli_model *model = recurrent_model(DELTA_NET("full_attention"), PLI_BACKEND_INTERPRETER);
    const char *folder = testing_folder();
    assert_ok(pli_model_save(model, folder));
    pli_model_free(model);
    assert_load_changes_nothing(folder, 9 * PAGE_BYTES / 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(with_full_attention),
                                       cmocka_unit_test(with_a_sliding_window),
                                       cmocka_unit_test(with_recurrent_layers)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
