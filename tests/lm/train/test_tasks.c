/* Training classifiers and embedders. tests/peers compares their losses with other tools'. */
#include "base/memory.h"
#include "support/testing.h"
#include "support/thread_ranks.h"
#include "support/tiny_encoder.h"
#include "support/tiny_model.h"

#include <math.h>
#include <stdlib.h>

#define LABELLED                                                                  \
    "text,label\na b c,sun\nd,rain\ne f g h i j k,fog\nz y,sun\nr s t u v,rain\n" \
    "b,fog\nq p,sun\n"
#define MATCHES "anchor,positive\na b c,b a\nd,k l m n\ne f g h,p\nz y,y z z\nr s t,u\nb,c c\n"
#define SGD(...) TINY_OPTIONS(.optimizer = PLI_SGD, .learning_rate = PLI_SET(0.1), __VA_ARGS__)

static const pli_adapter_options lora = {.size = sizeof lora, .rank = 2, .dropout = 0.1};

/* JSON Lines may have ' for ". */
static pli_data *data_of(const char *text) {
    const char *name = *text == '{' ? "data.jsonl" : "data.csv";
    pli_data *data = pli_data_open(tiny_encoder_put(testing_folder(), name, text), NULL);
    assert_made(data);
    return data;
}

static const char *bert(void) {
    static const char *folder;
    if (!folder) folder = tiny_encoder_write((tiny_encoder){.config = "'num_hidden_layers': 1"});
    return folder;
}

static pli_model *load(const char *folder, pli_quantization quantization) {
    pli_model *model = pli_model_load(
        folder, &(pli_model_options){
                    .size = sizeof(pli_model_options), .quantization = quantization, .threads = 1});
    assert_made(model);
    return model;
}

static tiny_run train(const char *text, pli_train_options options, int stop_after) {
    pli_model *model = load(bert(), options.adapter || options.merge ? PLI_QUANTIZATION_INT8 : 0);
    tiny_run run = tiny_train(model, data_of(text), options, stop_after);
    assert_ok(run.status);
    pli_model_free(model);
    return run;
}

static void assert_same_losses(tiny_run got, tiny_run wanted) {
    assert_int_equal(got.count, wanted.count);
    for (int i = 0; i < got.count; i++)
        assert_float_equal(got.steps[i].loss, wanted.steps[i].loss, 2e-5);
}

TEST(one_program_serves_every_batch_and_dropout_does_not_follow_the_batching) {
    tiny_run whole = train(LABELLED, SGD(.epochs = 2, .batch_size = 4), 0);
    assert_int_equal(whole.compiles, 1);
    assert_int_equal(whole.steps[1].targets, 3);
    assert_same_losses(train(LABELLED, SGD(.epochs = 2, .batch_size = 1, .accumulate = 4), 0),
                       whole);
    tiny_run plain = train(LABELLED, SGD(.batch_size = 4, .dropout = PLI_SET(0)), 0);
    assert_true(fabs(plain.steps[0].loss - whole.steps[0].loss) > 1e-4);
}

/* The resumed run is given no option but its folder. */
static const char *assert_resumes(const char *text, pli_train_options options, const char *file) {
    options.epochs = 2;
    options.batch_size = 3;
    const char *whole = options.folder = testing_folder();
    tiny_run wanted = train(text, options, 0);
    options.folder = testing_folder();
    train(text, options, 1);
    pli_model *model = load(bert(), options.adapter ? PLI_QUANTIZATION_INT8 : 0);
    tiny_run rest =
        tiny_train(model, data_of(text), TINY_OPTIONS(.folder = options.folder, .resume = true), 0);
    assert_ok(rest.status);
    assert_int_equal(rest.compiles, 1);
    assert_int_equal(rest.count, wanted.count - 1);
    for (int i = 0; i < rest.count; i++)
        assert_true(rest.steps[i].loss == wanted.steps[i + 1].loss);
    tiny_assert_same_tensors(options.folder, whole, file, 0);
    pli_model_free(model);
    return whole;
}

static void assert_has_labels(const char *folder) {
    pli_model *model = load(folder, 0);
    assert_string_equal(pli_model_label(model, 0), "fog");
    assert_string_equal(pli_model_label(model, 2), "sun");
    assert_null(pli_model_label(model, 3));
    pli_model_free(model);
}

TEST(a_classifier_resumes_exactly) {
    assert_has_labels(assert_resumes(LABELLED, SGD(.seed = 3), "model.safetensors"));
    pli_train_options adapting = SGD(.seed = 3, .adapter = &lora);
    assert_has_labels(assert_resumes(LABELLED, adapting, "adapter_model.safetensors"));
    adapting.merge = true;
    assert_has_labels(assert_resumes(LABELLED, adapting, "model.safetensors"));
}

TEST(an_embedder_resumes_with_its_scale_and_prompts) {
    assert_resumes(MATCHES, SGD(.scale = 4, .query_prompt = "q ", .document_prompt = "d "),
                   "model.safetensors");
}

typedef struct {
    const char *text;
    pli_train_options options;
    tiny_run run;
} job;

static void train_rank(pli_communicator *ranks, void *context) {
    job *work = context;
    pli_train_options options = work->options;
    options.communicator = ranks;
    pli_model *model = load(bert(), 0);
    tiny_run run = tiny_train(model, pli_data_open(work->text, NULL), options, 0);
    assert_ok(run.status);
    if (pli_communicator_rank(ranks) == 0) work->run = run;
    pli_model_free(model);
}

static tiny_run on_two_ranks(const char *text, pli_train_options options) {
    job work = {tiny_encoder_put(testing_folder(), "data.csv", text), .options = options};
    thread_ranks_run(2, train_rank, &work);
    return work.run;
}

/* The last batch of each has one record, so that one rank has none. */
TEST(ranks_share_a_classifiers_batch_and_keep_their_own_negatives) {
    assert_same_losses(on_two_ranks(LABELLED, SGD(.epochs = 2, .batch_size = 3)),
                       train(LABELLED, SGD(.epochs = 2, .batch_size = 3), 0));
    const char *seven = MATCHES "g,h i\n";
    assert_same_losses(on_two_ranks(seven, SGD(.epochs = 2, .batch_size = 6)),
                       train(seven, SGD(.epochs = 2, .batch_size = 3, .accumulate = 2), 0));
}

TEST(recomputing_changes_no_loss_and_bf16_changes_it_little) {
    pli_train_options options = SGD(.epochs = 2, .scale = 2);
    tiny_run wanted = train(MATCHES, options, 0);
    options.recompute = true;
    assert_same_losses(train(MATCHES, options, 0), wanted);
    options.compute = PLI_COMPUTE_BF16;
    tiny_run rounded = train(MATCHES, options, 0);
    assert_true(rounded.steps[1].loss != wanted.steps[1].loss);
    assert_float_equal(rounded.steps[1].loss, wanted.steps[1].loss, 0.02);
}

static void assert_refused(pli_model *model, const char *text, pli_train_options options,
                           const char *words) {
    pli_model_info before = {.size = sizeof before}, after = before;
    assert_ok(pli_model_get_info(model, &before));
    const char *label = pli_model_label(model, 0);
    assert_int_not_equal(tiny_train(model, data_of(text), options, 0).status, PLI_OK);
    assert_error_has(words);
    assert_ok(pli_model_get_info(model, &after));
    assert_int_equal(after.parameters, before.parameters);
    assert_int_equal(after.adapter_parameters, before.adapter_parameters);
    assert_ptr_equal(pli_model_label(model, 0), label);
}

TEST(records_and_options_that_do_not_fit_are_refused_and_change_nothing) {
    static const struct {
        const char *text, *words;
        pli_train_options options;
    } cases[] = {
        {"text\na\n", "need a \"label\", or an \"anchor\" and a \"positive\"", {0}},
        {"text,label\na,x\nb,\n", "data.csv:3: the record has no \"label\"", {0}},
        {"text,label\na,x\nb,x\n", "only the label \"x\"", {.adapter = &lora}},
        {"text,label\na,0.5\nb,n/a\n", "data.csv:3: the labels look like real numbers", {0}},
        {"text;label\na;1\nb;0,5\n", "but \"0,5\" is not one", {0}},
        {"{'text': 'a', 'label': {}}", "data.jsonl:1: a label must be a name or a", {0}},
        {"{'text': 'a', 'label': [0.5, 2]}", "must be a number from 0 to 1, not 2", {0}},
        {"{'text': 'a', 'label': [0.5, 1]}\n{'text': 'a', 'label': [1]}",
         "data.jsonl:2: the label has 1 values, but the model has 2 outputs",
         {0}},
        {LABELLED, "must be a number for regression", {.problem_type = PLI_PROBLEM_REGRESSION}},
        {LABELLED, "data.csv:4: the record has 9 tokens, but the limit is 8", {.max_length = 8}},
        {LABELLED, "buckets are for a language model", {.batching = PLI_BATCHING_BUCKETS}},
        {LABELLED, "a scale and prompts are for an embedder", {.scale = 1}},
        {LABELLED, "is an encoder", {.task = PLI_TRAIN_LANGUAGE_MODEL}},
        {LABELLED, "give it an \"anchor\" and a \"positive\"", {.task = PLI_TRAIN_EMBEDDER}},
        {MATCHES, "a problem type is for a classifier", {.problem_type = PLI_PROBLEM_REGRESSION}},
        {MATCHES, "a batch of 1 has none", {.batch_size = 1}},
    };
    pli_model *model = load(bert(), 0);
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_refused(model, cases[i].text, cases[i].options, cases[i].words);
    assert_refused(model, LABELLED, TINY_OPTIONS(.held_out = data_of("text,label\na,hail\n")),
                   "data.csv:2: the label \"hail\" is none of the model's 3");
    /* This one is refused after the head has been added. */
    assert_refused(model, LABELLED, TINY_OPTIONS(.folder = bert(), .adapter = &lora), "own folder");
    tiny_run run = tiny_train(model, data_of(LABELLED), SGD(.max_length = 8, .truncate = true), 0);
    assert_ok(run.status);
    assert_int_equal(run.summary.tokens, 34);
    pli_model_free(model);
}

TEST(a_head_keeps_its_labels) {
    pli_model *model = load(tiny_encoder_write((tiny_encoder){.classifier = true}), 0);
    assert_refused(
        model, "text,label\na,yes\nb,perhaps\n", TINY_OPTIONS(0),
        "data.csv:3: the label \"perhaps\" is none of the model's 3, which are \"no\", ");
    assert_refused(model, "text,label\na,3\n", TINY_OPTIONS(0), "the label \"3\" is none");
    assert_refused(model, MATCHES, TINY_OPTIONS(0), "the model is a classifier");
    const char *texts[] = {"query,positive,label\na,d,yes\nb c,e,no\n",
                           "text,text_pair,label\na,d,2\nb c,e,0\n"};
    tiny_run runs[2];
    for (int i = 0; i < 2; i++) {
        runs[i] = tiny_train(model, data_of(texts[i]),
                             TINY_OPTIONS(.steps = PLI_SET(0), .held_out = data_of(texts[i])), 0);
        assert_ok(runs[i].status);
    }
    assert_true(runs[0].summary.eval_loss == runs[1].summary.eval_loss);
    assert_true(runs[0].summary.eval_accuracy == runs[1].summary.eval_accuracy);
    pli_model_free(model);
}

TEST(a_decoder_learns_tokens_whatever_labels_its_records_have) {
    static const char ids[] = "{'ids': [3, 4, 5], 'label': 1}\n{'ids': [6, 7], 'label': 0}\n";
    pli_model *model = tiny_model_open(tiny_model_write((tiny_model){.family = "llama"}));
    tiny_run run = tiny_train(model, data_of(ids), SGD(.epochs = 1), 0);
    assert_ok(run.status);
    assert_int_equal(run.steps[0].targets, 3);
    assert_null(pli_model_label(model, 0));
    /* A table of anchors and positives makes it an embedder, which takes no buckets. */
    assert_refused(model, MATCHES, TINY_OPTIONS(.batching = PLI_BATCHING_BUCKETS), "always ragged");
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest compiled[] = {
        cmocka_unit_test(one_program_serves_every_batch_and_dropout_does_not_follow_the_batching),
    };
    const struct CMUnitTest interpreted[] = {
        cmocka_unit_test(a_classifier_resumes_exactly),
        cmocka_unit_test(an_embedder_resumes_with_its_scale_and_prompts),
        cmocka_unit_test(ranks_share_a_classifiers_batch_and_keep_their_own_negatives),
        cmocka_unit_test(recomputing_changes_no_loss_and_bf16_changes_it_little),
        cmocka_unit_test(records_and_options_that_do_not_fit_are_refused_and_change_nothing),
        cmocka_unit_test(a_head_keeps_its_labels),
        cmocka_unit_test(a_decoder_learns_tokens_whatever_labels_its_records_have),
    };
    int failed = cmocka_run_group_tests(compiled, NULL, NULL);
    /* Interpreting so small a model is quicker than compiling it. */
    setenv("PLIANT_CC", "no-compiler", 1);
    return failed + cmocka_run_group_tests(interpreted, NULL, NULL);
}
