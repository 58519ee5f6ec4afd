/* pliant train under mpirun, on this machine alone. Built only where there is MPI. */
#include "base/memory.h"
#include "cli/command_runner.h"
#include "support/tiny_model.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>

static const char *model, *data, *this_program;

#define TRAIN(folder, ...)                                                            \
    (BUILD_DIR "/pliant"), "train", model, "--data", data, "--out", folder, "--json", \
        "--optimizer=sgd", "--momentum=0.5", "--lr=0.05", "--batch-size=2", __VA_ARGS__
#define WORDS(...) ((const char *[]){__VA_ARGS__, NULL})
#define MPIRUN(ranks, ...) WORDS(MPIRUN_HERE, "-n", ranks, __VA_ARGS__)

static void assert_runs(const char *const *words) {
    if (finish(start(words)) != 0) fail_msg("%s", text_string(&err));
}

static int count_of(const text_buffer *text, const char *part) {
    int count = 0;
    for (const char *at = text_string(text); (at = strstr(at, part)); at++) count++;
    return count;
}

static double loss_at(int step) {
    char start[32];
    snprintf(start, sizeof start, "{\"step\":%d,\"loss\":", step);
    assert_int_equal(count_of(&out, start), 1);
    return strtod(strstr(out.bytes, start) + strlen(start), NULL);
}

static void assert_losses(const double *wanted, int first, int last) {
    for (int step = first; step <= last; step++)
        assert_true(fabs(loss_at(step) - wanted[step]) <= 1e-5 * wanted[step]);
    assert_int_equal(count_of(&out, "\n"), last - first + 2);
    assert_true(summary_number("compiles") == 1);
}

/* Five records make batches of two, two and one, so shares are uneven and empty. */
TEST(two_ranks_then_three_follow_one_process) {
    enum { STEPS = 6 };
    const char *alone = testing_folder(), *together = testing_folder();
    double losses[STEPS + 1];
    assert_runs(WORDS(TRAIN(alone, "--steps=6")));
    for (int step = 1; step <= STEPS; step++) losses[step] = loss_at(step);
    double moments = summary_number("optimizer_bytes");

    assert_runs(MPIRUN("2", TRAIN(together, "--steps=3", "--shard-optimizer")));
    assert_losses(losses, 1, 3);
    assert_true(summary_number("ranks") == 2 && summary_number("optimizer_bytes") == moments / 2);
    assert_runs(MPIRUN("3", TRAIN(together, "--steps=6", "--resume")));
    assert_losses(losses, 4, 6);
    assert_int_equal(count_of(&err, "step 6/6"), 1);
    tiny_assert_same_tensors(together, alone, "model.safetensors", 1e-5);
}

static void assert_told_once(const char *const *words, int status, const char *message) {
    assert_int_equal(finish(start(words)), status);
    assert_text_has(text_string(&err), message);
    assert_int_equal(count_of(&err, "pliant: "), 1);
    assert_string_equal(text_string(&out), "");
}

TEST(a_refusal_is_told_once) {
    const char *folder = testing_folder();
    assert_told_once(MPIRUN("2", TRAIN(folder, "--nonsense")), 2, "pliant: unknown option");
    assert_told_once(
        MPIRUN("1", TRAIN(folder, "--seed=1"), ":", "-n", "1", TRAIN(folder, "--seed=2")), 1,
        "rank 1: the ranks disagree: the seed is 2 here, but 1 on rank 0");
    assert_told_once(
        MPIRUN("1", TRAIN(folder, "--seed=1"), ":", "-n", "1", TRAIN(folder, "--eval=absent")), 1,
        "rank 1: cannot read absent");
    assert_int_equal(rmdir(folder), 0);
}

/* Sends rank 1 a signal once three steps are printed. Its shell tells which process it is. */
static int signal_rank_1(const char *folder, int number) {
    const char *id_file = testing_write(testing_folder(), "id", "", 0);
#define ENDLESS TRAIN(folder, "--steps=1000000", "--save-every=1", "--shard-optimizer")
    child_process child = start(MPIRUN("1", ENDLESS, ":", "-n", "1", "sh", "-c",
                                       "echo $$ >\"$0\"; exec \"$@\"", id_file, ENDLESS));
    for (text_truncate(&out, 0); count_of(&out, "\n") < 3; usleep(1000)) {
        assert_int_equal(waitpid(child.id, NULL, WNOHANG), 0);
        text_truncate(&out, 0);
        assert_ok(file_read(child.paths[1], &out));
    }
    text_truncate(&out, 0);
    assert_ok(file_read(id_file, &out));
    long id = strtol(text_string(&out), NULL, 10);
    assert_true(id > 1);
    assert_int_equal(kill((pid_t)id, number), 0);
    return finish(child);
}

TEST(a_killed_rank_ends_the_job_and_leaves_a_whole_checkpoint) {
    const char *folder = testing_folder();
    assert_int_not_equal(signal_rank_1(folder, SIGKILL), 0);
    assert_text_has(text_string(&err), "rank 1");
    assert_runs(WORDS(TRAIN(folder, "--steps=1", "--resume")));
    assert_true(summary_number("steps") >= 2);
}

TEST(a_rank_that_is_asked_to_stop_stops_all_after_a_save) {
    assert_int_equal(signal_rank_1(testing_folder(), SIGTERM), 1);
    assert_int_equal(count_of(&err, "interrupted after step"), 1);
}

/* Runs in each rank. The first communicator keeps MPI going, while each allocation of a second one
 * fails in turn, on each rank in turn. */
static int join_short_of_memory(void) {
    pli_communicator *world = pli_communicator_world();
    assert_made(world);
    for (int failing = 0; failing < pli_communicator_ranks(world); failing++) {
        int allowed = 0;
        for (double spared = 0; spared == 0; allowed++) {
            mem_fail_after(pli_communicator_rank(world) == failing ? allowed : -1);
            pli_communicator *another = pli_communicator_world();
            spared = mem_fail_after(-1) >= 0;
            if (!another) assert_int_equal(pli_last_status(), PLI_ERROR_MEMORY);
            assert_ok(pli_communicator_sum(world, 1, &spared));
            assert_int_equal(another != NULL, spared);
            pli_communicator_free(another);
        }
        assert_true(allowed > 4);
    }
    pli_communicator_free(world);
    return 0;
}

TEST(any_allocation_may_fail_while_ranks_connect) {
    assert_runs(MPIRUN("2", this_program, "as-a-rank"));
}

static int set_up(void **state) {
    (void)state;
    static const char records[] = "{\"text\": \"ab\"}\n{\"text\": \"cdefghijk\"}\n{\"ids\": [4]}\n"
                                  "{\"text\": \"lmnop\"}\n{\"ids\": [4, 3, 2, 1]}\n";
    model = tiny_model_write((tiny_model){0});
    data = testing_write(testing_folder(), "set.jsonl", records, strlen(records));
    return setenv("HF_HUB_OFFLINE", "1", true);
}

int main(int argc, char **argv) {
    if (argc > 1) return join_short_of_memory();
    this_program = argv[0];
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_ranks_then_three_follow_one_process),
        cmocka_unit_test(a_refusal_is_told_once),
        cmocka_unit_test(a_killed_rank_ends_the_job_and_leaves_a_whole_checkpoint),
        cmocka_unit_test(a_rank_that_is_asked_to_stop_stops_all_after_a_save),
        cmocka_unit_test(any_allocation_may_fail_while_ranks_connect),
    };
    int failed = cmocka_run_group_tests(tests, set_up, NULL);
    text_free(&out);
    text_free(&err);
    return failed;
}
