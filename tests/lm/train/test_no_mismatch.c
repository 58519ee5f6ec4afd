/* A trainer's log-probabilities have the bits of the sampler's, after every update. */
#include "lm/train/trainer_fixtures.h"

#define BF16 .compute = PLI_COMPUTE_BF16

/* Keys that change the tiny Llama's configuration. The weights are drawn. */
static const struct {
    const char *family, *config;
} families[] = {
    {"llama", "{}"},
    {"gpt2", "{}"},
    {"gemma2", "{\"sliding_window\": 3, \"final_logit_softcapping\": 2.0}"},
    {"granite", "{\"logits_scaling\": 0.7, \"residual_multiplier\": 0.3}"},
    {"qwen3_moe", "{\"num_experts\": 4, \"num_experts_per_tok\": 2, \"moe_intermediate_size\": 8}"},
    {"lfm2", "{\"full_attn_idxs\": [1], \"block_auto_adjust_ff_dim\": false}"},
    {"qwen3_5_text",
     "{\"layer_types\": [\"linear_attention\", \"full_attention\"], \"head_dim\": 8, "
     "\"linear_num_key_heads\": 1, \"linear_num_value_heads\": 2, \"linear_key_head_dim\": 4, "
     "\"linear_value_head_dim\": 4}"},
};

static pli_model *draw(int family, pli_model_options options) {
    options.from_scratch = true;
    return load(
        tiny_model_write((tiny_model){families[family].family, .config = families[family].config}),
        options);
}

enum { GROUP = 3 };

/* Samples as records, and the log-probabilities that generation gave all their tokens. */
typedef struct {
    const int32_t *prompt;
    size_t prompt_count;
    float prompt_logprobs[16];
    pli_data *records;
    tiny_scores scores;
} rollouts;

static void append(tiny_scores *scores, const float *values, size_t count) {
    memcpy(scores->logprobs + scores->count, values, count * sizeof *values);
    scores->count += count;
}

static pli_status keep_sample(void *context, const pli_generation *sample) {
    rollouts *all = context;
    int32_t ids[32];
    memcpy(ids, all->prompt, all->prompt_count * sizeof *ids);
    memcpy(ids + all->prompt_count, sample->ids, sample->count * sizeof *ids);
    if (sample->sequence == 0)
        memcpy(all->prompt_logprobs, sample->prompt_logprobs.values,
               (all->prompt_count - 1) * sizeof(float));
    append(&all->scores, all->prompt_logprobs, all->prompt_count - 1);
    append(&all->scores, sample->logprobs.values, sample->logprobs.count);
    return pli_data_add_ids(all->records, ids, all->prompt_count + sample->count);
}

/* Neither the temperature nor a penalty changes a log-probability. */
static rollouts sample_group(pli_model *model, int step) {
    static const int32_t prompt[] = {3, 1, 4, 1, 5, 9, 2, 6, 5, 3};
    rollouts all = {prompt, COUNT_OF(prompt), .records = pli_data_new()};
    pli_request_options request = {.size = sizeof request,
                                   .max_tokens = PLI_SET(5),
                                   .temperature = PLI_SET(0.7),
                                   .repetition_penalty = PLI_SET(1.3),
                                   .seed = (uint64_t)step + 1,
                                   .num_return_sequences = GROUP,
                                   .logprobs = true,
                                   .prompt_logprobs = true};
    pli_generate_options options = {.size = sizeof options,
                                    .batch_size = 1 + step,
                                    .chunk = 4 * step,
                                    .on_result = keep_sample,
                                    .callback_context = &all,
                                    .request = &request};
    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_ids(data, prompt, COUNT_OF(prompt)));
    assert_ok(pli_generate(model, data, &options, NULL));
    pli_data_free(data);
    return all;
}

static void assert_no_mismatch(pli_model *model, int batch_size) {
    pli_trainer *trainer = new_trainer(model, TINY_OPTIONS(.batch_size = batch_size));
    float before = 0;
    for (int step = 0; step < 3; step++) {
        rollouts group = sample_group(model, step);
        assert_same_bits(take_step(trainer, group.records, NULL).scores, group.scores);
        assert_true(group.prompt_logprobs[8] != before);
        before = group.prompt_logprobs[8];
    }
    tiny_scores scores = tiny_score(model, related_records(), 4, 0);
    assert_same_bits(take_step(trainer, related_records(), NULL).scores, scores);
    pli_trainer_free(trainer);
    pli_model_free(model);
}

TEST(in_every_kind_of_family) {
    for (int i = 0; i < COUNT_OF(families); i++) {
        assert_no_mismatch(draw(i, WITH(0)), 10);
        assert_no_mismatch(draw(i, WITH(BF16, .threads = 2)), 3);
        assert_no_mismatch(with_adapter(draw(i, WITH(.threads = 3)), LORA(0)), 1);
        assert_no_mismatch(with_adapter(draw(i, WITH(.weights = PLI_BF16, BF16)), LORA(0)), 4);
    }
}

TEST(whatever_the_weights_and_the_cache_are_held_in) {
    assert_no_mismatch(draw(0, WITH(.weights = PLI_BF16)), 8);
    assert_no_mismatch(draw(0, WITH(.kv = PLI_F16)), 8);
    assert_no_mismatch(draw(0, WITH(.kv = PLI_I8)), 8);
    assert_no_mismatch(draw(0, WITH(BF16, .kv = PLI_F32)), 8);
    assert_no_mismatch(draw(0, WITH(BF16, .kv = PLI_I8)), 8);
    assert_no_mismatch(with_adapter(draw(0, WITH(.weights = PLI_F16)), LORA(0)), 8);
    assert_no_mismatch(with_adapter(draw(0, WITH(INT4)), LORA(.targets = "q_proj,lm_head")), 8);
}

TEST(on_every_instruction_set) {
    for (int place = 0; next_isa(&place);) {
        assert_no_mismatch(draw(0, WITH(.weights = PLI_BF16, .compute = PLI_COMPUTE_F32)), 8);
        assert_no_mismatch(with_adapter(draw(0, WITH(.weights = PLI_BF16)), LORA(0)), 8);
    }
}

/* Takes a generator's steps until a request has `count` tokens in all. */
static void decode(pli_generator *generator, pli_tokens *row, float *logprobs, size_t count) {
    while (row->count < count) {
        assert_ok(pli_generator_step(generator));
        for (const pli_request_update *news; (news = pli_generator_next_update(generator));) {
            assert_ok(news->status);
            for (size_t i = 0; i < news->count; i++)
                logprobs[row->count + i - 1] = news->logprobs.values[i];
            assert_ok(pli_tokens_append(row, news->ids, news->count));
        }
    }
}

/* The first update comes in the middle of a request, and the second once its prompt is cached. */
TEST(an_open_generator_keeps_nothing_from_before_an_update) {
    enum { PROMPT = 70, BEFORE = PROMPT + 2, END = PROMPT + 5 };
    int32_t prompt[PROMPT];
    for (int i = 0; i < PROMPT; i++) prompt[i] = i * i % TINY_EOS;
    pli_request_options options = {.size = sizeof options,
                                   .max_tokens = PLI_SET(END - PROMPT),
                                   .ignore_eos = true,
                                   .logprobs = true};
    for (int family = 0; family < COUNT_OF(families); family += COUNT_OF(families) - 1) {
        pli_model *model = draw(family, WITH(0));
        pli_trainer *trainer = new_trainer(model, TINY_OPTIONS(0));
        pli_generator *generator = pli_generator_new(model, NULL);
        for (int request = 0; request < 2; request++) {
            pli_tokens row = {0};
            float logprobs[END];
            size_t fresh = request ? PROMPT : BEFORE;
            assert_ok(pli_tokens_append(&row, prompt, PROMPT));
            assert_ok(pli_generator_submit(generator, prompt, PROMPT, &options, NULL));
            decode(generator, &row, logprobs, fresh);
            take_step(trainer, related_records(), NULL);
            decode(generator, &row, logprobs, END);
            pli_data *data = pli_data_new();
            assert_ok(pli_data_add_ids(data, row.ids, row.count));
            tiny_scores wanted = logprobs_of(trainer, data, PLI_POLICY_CURRENT);
            assert_memory_equal(logprobs + fresh - 1, wanted.logprobs + fresh - 1,
                                (END - fresh) * sizeof(float));
            pli_tokens_free(&row);
        }
        pli_generator_free(generator);
        pli_trainer_free(trainer);
        pli_model_free(model);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(in_every_kind_of_family),
        cmocka_unit_test(whatever_the_weights_and_the_cache_are_held_in),
        cmocka_unit_test(on_every_instruction_set),
        cmocka_unit_test(an_open_generator_keeps_nothing_from_before_an_update),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
