/* Training a language model on several ranks, which here are threads, against one process. */
#include "lm/train/load_balancer.h"
#include "support/testing.h"
#include "support/thread_ranks.h"
#include "support/tiny_model.h"

#include <math.h>
#include <unistd.h>

#define RECORDS tiny_records(TINY_LENGTHS(9, 2, 14, 5, 1, 3, 7, 11, 4))

static const char *model_folder;

typedef struct {
    pli_train_options options;
    bool lora;
    const pli_adapter_options *adapter;
    int stop_after; /* on the last rank alone */
    tiny_run run;   /* of rank 0 */
} job;

static void train_rank(pli_communicator *ranks, void *context) {
    job *work = context;
    int rank = pli_communicator_rank(ranks);
    pli_model *model = tiny_model_open(model_folder);
    if (work->lora) assert_ok(pli_model_add_adapter(model, work->adapter));
    pli_train_options options = work->options;
    options.communicator = ranks;
    options.held_out = tiny_records(TINY_LENGTHS(4, 6, 3, 8, 5));
    bool last = rank == pli_communicator_ranks(ranks) - 1;
    tiny_run run = tiny_train(model, RECORDS, options, last ? work->stop_after : 0);
    assert_ok(run.status);
    if (rank == 0) work->run = run;
    pli_model_free(model);
}

static job run_on(int ranks, job work) {
    if (!work.options.folder) work.options.folder = testing_folder();
    thread_ranks_run(ranks, train_rank, &work);
    return work;
}

static void assert_close(double got, double wanted) {
    if (isnan(got) != isnan(wanted) || fabs(got - wanted) > 1e-5 * fabs(wanted))
        fail_msg("%.9g is not %.9g", got, wanted);
}

static void assert_same_weights(const job *got, const job *wanted) {
    const char *name =
        got->lora && !got->options.merge ? "adapter_model.safetensors" : "model.safetensors";
    tiny_assert_same_tensors(got->options.folder, wanted->options.folder, name, 1e-5);
}

static void assert_like_one_process(int ranks, job work) {
    job alone = run_on(1, work), together = run_on(ranks, work);
    assert_int_equal(together.run.count, alone.run.count);
    for (int i = 0; i < alone.run.count; i++) {
        assert_close(together.run.steps[i].loss, alone.run.steps[i].loss);
        assert_int_equal(together.run.steps[i].tokens, alone.run.steps[i].tokens);
    }
    assert_close(together.run.summary.eval_loss, alone.run.summary.eval_loss);
    assert_int_equal(together.run.summary.ranks, ranks);
    assert_same_weights(&together, &alone);
}

#define SGD(...) TINY_OPTIONS(.optimizer = PLI_SGD, .learning_rate = PLI_SET(0.1), __VA_ARGS__)

/* The last batch of four has one row, and with batches of two some rank of three is always idle. */
TEST(ranks_give_the_losses_and_weights_of_one_process) {
    assert_like_one_process(2, (job){.options = SGD(.batch_size = 4, .dropout = PLI_SET(0.2))});
    assert_like_one_process(
        3, (job){.options = SGD(.batch_size = 2, .accumulate = 2, .shard_optimizer = true)});
    assert_like_one_process(
        2, (job){.options = SGD(.batch_size = 5, .batching = PLI_BATCHING_BUCKETS)});
    assert_like_one_process(3, (job){.options = SGD(.batch_size = 4, .merge = true), .lora = true});
    const pli_adapter_options on_head = {.size = sizeof on_head,
                                         .targets = "lm_head,embed_tokens",
                                         .modules_to_save = "norm,mlp",
                                         .dropout = 0.2};
    assert_like_one_process(3, (job){.options = SGD(.batch_size = 2, .shard_optimizer = true),
                                     .lora = true,
                                     .adapter = &on_head});
}

TEST(one_rank_stops_all_and_another_number_resumes) {
    job work = {.options = SGD(.batch_size = 2, .shard_optimizer = true)};
    work.options.optimizer = PLI_SGD_MOMENTUM;
    job alone = run_on(1, work);
    work.stop_after = 2;
    work = run_on(2, work);
    assert_true(work.run.summary.stopped && work.run.summary.steps == 2);
    assert_int_equal(2 * work.run.summary.optimizer_bytes, alone.run.summary.optimizer_bytes);
    work.options.resume = true;
    work.stop_after = 0;
    work = run_on(3, work);
    assert_int_equal(work.run.count, 3);
    assert_same_weights(&work, &alone);
}

static pli_status fail_at_step_2(void *context, const pli_train_progress *progress) {
    (void)context;
    return progress->step == 2 ? pli_fail(PLI_ERROR_IO, "the log is full") : PLI_OK;
}

static void assert_run_fails(pli_model *model, pli_data *data, pli_train_options options,
                             const char *message) {
    options.size = sizeof options;
    assert_int_not_equal(pli_train(model, data, &options, NULL), PLI_OK);
    assert_error_has("rank 1: ", message);
    pli_data_free(data);
}

static void disagree(pli_communicator *ranks, void *folders) {
    bool odd = pli_communicator_rank(ranks) == 1;
    const char *out = ((const char **)folders)[0], *other_model = ((const char **)folders)[1];
    pli_model *model = tiny_model_open(model_folder);
    pli_model *other = tiny_model_open(odd ? other_model : model_folder);
#define ON_RANKS(...) TINY_OPTIONS(.communicator = ranks, .folder = out, __VA_ARGS__)
    assert_run_fails(other, RECORDS, ON_RANKS(), "config.json is fingerprint");
    assert_run_fails(model, tiny_records(TINY_LENGTHS(5, 6 + odd)), ON_RANKS(),
                     "the data is 2 records of 12 tokens");
    assert_run_fails(model, RECORDS, ON_RANKS(.learning_rate = PLI_SET(odd ? 0.5 : 0.25)),
                     "the learning rate is 0.5 here, but 0.25 on rank 0");
    assert_run_fails(model, RECORDS, ON_RANKS(.epochs = 1 + odd), "the last epoch is 2 here");
    assert_run_fails(model, RECORDS, ON_RANKS(.save_every = odd), "the save interval is 1 here");
    assert_run_fails(model, RECORDS, ON_RANKS(.max_length = odd ? 5 : 0), "the maximum length");
    assert_run_fails(model, odd ? NULL : RECORDS, ON_RANKS(), "the data is NULL");
    assert_int_equal(access(out, F_OK), -1);
    assert_run_fails(model, RECORDS,
                     ON_RANKS(.batch_size = 2, .on_step = odd ? fail_at_step_2 : NULL),
                     "the log is full");
    pli_model_free(model);
    pli_model_free(other);
}

TEST(a_disagreement_or_an_error_ends_the_run_on_all_ranks) {
    const char *out = testing_folder();
    const char *folders[] = {out,
                             tiny_model_write((tiny_model){.config = "{\"rms_norm_eps\": 0.1}"})};
    assert_int_equal(rmdir(out), 0);
    thread_ranks_run(3, disagree, folders);
    job rest = {.options = TINY_OPTIONS(.batch_size = 2, .folder = out, .resume = true)};
    assert_int_equal(run_on(1, rest).run.steps[0].step, 3);
}

static void diverge(pli_communicator *ranks, void *out) {
    pli_model *model = tiny_model_open(model_folder);
    pli_train_options options =
        ON_RANKS(.steps = PLI_SET(1), .learning_rate = PLI_SET(1e30), .shard_optimizer = true);
    assert_int_not_equal(tiny_train(model, RECORDS, options, 0).status, PLI_OK);
    assert_error_has("training diverged");
    pli_model_free(model);
}

TEST(all_ranks_see_that_a_run_diverged) {
    const char *out = testing_folder();
    thread_ranks_run(2, diverge, (void *)out);
    assert_int_equal(rmdir(out), 0);
}

typedef struct {
    int failing_rank;
    bool uses_trainer;
} shortage;

static pli_status step_once(pli_model *model, pli_data *data, const pli_train_options *options) {
    pli_trainer *trainer = pli_trainer_new(model, options);
    pli_status status = trainer ? pli_trainer_step(trainer, data, NULL, NULL) : pli_last_status();
    pli_trainer_free(trainer);
    return status;
}

/* The sum would be refused, or never end, if the ranks had left the call at different votes. The
 * steps grow, since most of the thousands of later allocations are the compiler's. */
static void train_short_of_memory(pli_communicator *ranks, void *context) {
    const shortage *plan = context;
    bool fails = pli_communicator_rank(ranks) == plan->failing_rank;
    pli_model *model = tiny_model_open(model_folder);
    for (int64_t allowed = 0;; allowed += 1 + allowed / 16) {
        pli_data *data = tiny_records(TINY_LENGTHS(3, 2));
        pli_train_options options =
            SGD(.size = sizeof options, .communicator = ranks, .batch_size = 2);
        thread_ranks_fail_after(fails ? allowed : -1);
        pli_status status = plan->uses_trainer ? step_once(model, data, &options)
                                               : pli_train(model, data, &options, NULL);
        double counts[] = {thread_ranks_fail_after(-1) >= 0, status != PLI_OK};
        pli_data_free(data);
        assert_ok(pli_communicator_sum(ranks, 2, counts));
        assert_true(counts[1] == 0 || (counts[1] == 2 && status == PLI_ERROR_MEMORY));
        if (counts[0] == 0) continue;
        assert_true(status == PLI_OK && allowed > 20);
        break;
    }
    pli_model_free(model);
}

TEST(an_allocation_of_a_run_may_fail_on_one_rank) {
    thread_ranks_run(2, train_short_of_memory, &(shortage){0, false});
    thread_ranks_run(2, train_short_of_memory, &(shortage){1, true});
}

/* The tokens that each rank of two gets, if attention costs nothing. */
static void assert_balanced(int count, const int *tokens, int64_t most_rows, int first,
                            int second) {
    dataset_record records[8];
    int64_t indices[8];
    for (int i = 0; i < count; i++) {
        records[i] = (dataset_record){.length = tokens[i] + 1, .targets = 1};
        indices[i] = i;
    }
    pli_model *model = tiny_model_open(model_folder);
    for (int rank = 0; rank < 2; rank++) {
        load_balancer balancer;
        record_list share;
        assert_ok(load_balancer_init(&balancer, &model->weights, rank, 2));
        balancer.pair_cost = 0;
        assert_ok(load_balancer_assign(&balancer, &(dataset){.records = records},
                                       (record_list){indices, count}, most_rows, &share));
        int sum = 0;
        for (int64_t i = 0; i < share.count; i++) sum += tokens[share.indices[i]];
        assert_int_equal(sum, rank ? second : first);
        load_balancer_free(&balancer);
    }
    pli_model_free(model);
}

TEST(rows_are_balanced_by_cost) {
    assert_balanced(TINY_LENGTHS(10, 10, 40, 10, 10), 5, 40, 40);
    assert_balanced(TINY_LENGTHS(10, 10, 40, 10, 10), 3, 50, 30);
    assert_balanced(TINY_LENGTHS(3, 3, 2, 2, 2), 5, 6, 6); /* the greedy choice is 7 and 5 */
    assert_balanced(TINY_LENGTHS(7), 1, 7, 0);
}

int main(void) {
    thread_ranks_take_allocator();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_give_the_losses_and_weights_of_one_process),
        cmocka_unit_test(one_rank_stops_all_and_another_number_resumes),
        cmocka_unit_test(a_disagreement_or_an_error_ends_the_run_on_all_ranks),
        cmocka_unit_test(all_ranks_see_that_a_run_diverged),
        cmocka_unit_test(an_allocation_of_a_run_may_fail_on_one_rank),
        cmocka_unit_test(rows_are_balanced_by_cost),
    };
    model_folder = tiny_model_write((tiny_model){0});
    return cmocka_run_group_tests(tests, NULL, NULL);
}
