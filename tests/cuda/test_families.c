/* A tiny model of each family gives on the CUDA device what it gives on the CPU. Each has a test
 * of its own name, so that they can run at once. */
#include "base/memory.h"
#include "cuda/gpu.h"
#include "lm/encode/encoding.h"

enum { CPU, GPU };

/* Of the families with the same blocks, only one trains. */
typedef struct {
    const char *name;
    const char *config; /* members beyond those of a tiny encoder */
    bool encodes, trains;
} family_case;

#define DECODER "'vocab_size': 32, 'bos_token_id': 2, 'eos_token_id': 3"
#define GROUPED DECODER ", 'num_key_value_heads': 1, 'head_dim': 16"
#define WINDOWED GROUPED ", 'sliding_window': 4"
#define LAYERS(first, second) ", 'layer_types': ['" first "', '" second "']"

static const family_case cases[] = {
    {"bert", .encodes = true, .trains = true},
    {"distilbert", .encodes = true},
    {"modernbert", .encodes = true, .trains = true},
    {"mpnet", .encodes = true, .trains = true},
    {"roberta", .encodes = true},
    {"xlm-roberta", .encodes = true},
    {"gemma2", WINDOWED ", 'attn_logit_softcapping': 0.5", .trains = true},
    {"gemma3_text", WINDOWED LAYERS("sliding_attention", "full_attention"), .trains = false},
    {"gpt2", DECODER, .trains = true},
    {"granite", GROUPED ", 'residual_multiplier': 0.5, 'logits_scaling': 2", .trains = false},
    {"granitemoehybrid",
     GROUPED LAYERS("attention", "attention") ", 'num_local_experts': 0, "
                                              "'shared_intermediate_size': 48",
     .trains = false},
    {"lfm2", GROUPED LAYERS("conv", "full_attention") ", 'block_auto_adjust_ff_dim': false",
     .trains = true},
    {"llama", GROUPED, .trains = false},
    {"mistral", WINDOWED, .trains = false},
    {"mixtral", GROUPED ", 'num_local_experts': 3", .trains = false},
    {"olmo2", GROUPED, .trains = false},
    {"phi3", GROUPED, .trains = false},
    {"qwen2", GROUPED, .trains = false},
    {"qwen3", GROUPED, .trains = false},
    {"qwen3_5_text",
     GROUPED LAYERS("linear_attention",
                    "full_attention") ", 'linear_num_key_heads': 1, "
                                      "'linear_num_value_heads': 2, 'linear_key_head_dim': 8, "
                                      "'linear_value_head_dim': 8",
     .trains = true},
    {"qwen3_moe",
     GROUPED ", 'num_experts': 3, 'num_experts_per_tok': 2, 'moe_intermediate_size': 16",
     .trains = true},
    {"smollm3", GROUPED ", 'no_rope_layer_interval': 2", .trains = false},
};

#define FAMILY(name) FAMILY_##name,
enum {
#include "lm/network/families.def"
    FAMILY_COUNT
};
_Static_assert(COUNT_OF(cases) == FAMILY_COUNT, "each family needs a case");

/* Chunks of four take both a prompt's path and, for a record's last token, a decoding step's. */
static void compare_scores(pli_model *const models[2]) {
    tiny_scores scores[2];
    for (int side = CPU; side <= GPU; side++)
        scores[side] = tiny_score(models[side], tiny_records(TINY_LENGTHS(10, 3)), 2, 4);
    assert_true(scores[CPU].count > 10 && tiny_difference(&scores[GPU], &scores[CPU]) < 1e-4);
}

static void compare_labels(pli_model *const models[2]) {
    encodings found[2];
    for (int side = CPU; side <= GPU; side++) {
        found[side] = run_task(models[side], PLI_TASK_CLASSIFY, NULL,
                               RECORDS("a b c d e f g h", "z"), OPTIONS(0));
        assert_ok(found[side].status);
        assert_true(found[side].records == 2 && found[side].count == 3);
    }
    for (size_t record = 0; record < 2; record++)
        for (size_t i = 0; i < 3; i++)
            assert_true(fabsf(found[GPU].values[record][i] - found[CPU].values[record][i]) < 1e-4F);
}

/* The second step's loss depends on every gradient of the first. */
static void compare_training(pli_model *const models[2], bool encodes) {
    tiny_run runs[2];
    for (int side = CPU; side <= GPU; side++) {
        pli_data *data = encodes ? RECORDS("{'text': 'a b c d e f', 'label': 'no'}",
                                           "{'text': 'z', 'label': 'yes'}")
                                 : tiny_records(TINY_LENGTHS(7, 3));
        runs[side] = tiny_train(models[side], data,
                                TINY_OPTIONS(.steps = PLI_SET(2), .batch_size = 2,
                                             .optimizer = PLI_SGD, .learning_rate = PLI_SET(0.1)),
                                0);
        assert_ok(runs[side].status);
        assert_int_equal(runs[side].count, 2);
    }
    for (int i = 0; i < 2; i++) {
        const pli_train_progress *found = &runs[GPU].steps[i], *wanted = &runs[CPU].steps[i];
        assert_true(fabs(found->loss / wanted->loss - 1) < 1e-4);
        assert_true(fabs(found->gradient_norm / wanted->gradient_norm - 1) < 1e-3);
    }
}

static void follows_the_cpu(void **state) {
    const family_case *own = *state;
    const char *folder =
        tiny_encoder_write(ENCODER(own->name, own->config, .classifier = own->encodes));
    pli_model *models[] = {tiny_model_open(folder), pli_model_load(folder, NULL)};
    assert_made(models[GPU]);
    (own->encodes ? compare_labels : compare_scores)(models);
    if (own->trains) compare_training(models, own->encodes);
    for (int side = CPU; side <= GPU; side++) pli_model_free(models[side]);
}

int main(int argc, char **argv) {
    struct CMUnitTest tests[COUNT_OF(cases)];
    for (int i = 0; i < COUNT_OF(cases); i++)
        tests[i] =
            (struct CMUnitTest){cases[i].name, follows_the_cpu, .initial_state = (void *)&cases[i]};
    return RUN_ON_GPU(tests, argc, argv);
}
