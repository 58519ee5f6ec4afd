/* What a build with no MPI does under a launcher. Only this one file of the library differs. */
#include "nn/distributed/mpi.c" // NOLINT(bugprone-suspicious-include)

#include "support/testing.h"

static void assert_alone(void) {
    pli_communicator *world = pli_communicator_world();
    assert_made(world);
    assert_int_equal(pli_communicator_ranks(world), 1);
    pli_communicator_free(world);
}

TEST(several_ranks_are_refused_and_one_is_not) {
    static const char *const names[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS",
                                        "PMIX_RANK"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        setenv(names[i], "2", true);
        assert_null(pli_communicator_world());
        assert_int_equal(pli_last_status(), PLI_ERROR_UNSUPPORTED);
        assert_error_has("several ranks were started", "built without MPI");
        setenv("PLIANT_MPI", "0", true);
        assert_alone();
        unsetenv("PLIANT_MPI");
        unsetenv(names[i]);
    }
    setenv(names[0], "1", true);
    assert_alone();
    assert_null(pli_communicator_from_mpi(0));
    assert_error_has("built without MPI");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(several_ranks_are_refused_and_one_is_not)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
