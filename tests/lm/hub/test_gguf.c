/* Hub names of GGUF models, such as ORG/NAME:Q4_K_M, against a mock hub on loopback. */
#include "support/testing.h"

#include "base/file.h"
#include "base/memory.h"
#include "pliant_lm.h"
#include "support/mock_hub.h"

#include <stdlib.h>
#include <string.h>

#define COMMIT "1111111111111111111111111111111111111111"
#define FIRST_PART "Q6_K/m-Q6_K-00001-of-00002.gguf"
#define SECOND_PART "Q6_K/m-Q6_K-00002-of-00002.gguf"

static mock_hub hub;
static pli_hub_options options;

/* Each file holds its own name. */
static void publish(int count, const char *const *names) {
    for (int i = 0; i < count; i++) mock_hub_put(&hub, names[i], names[i], strlen(names[i]));
}
#define PUBLISH(...) publish(PLI_LIST_OF(const char *, __VA_ARGS__))

static int start_hub(void **state) {
    (void)state;
    hub = (mock_hub){.commit = COMMIT};
    mock_hub_start(&hub);
    setenv("HF_ENDPOINT", hub.endpoint, 1);
    setenv("HF_HOME", testing_folder(), 1);
    options = (pli_hub_options){.size = sizeof options};
    return 0;
}

static int stop_hub(void **state) {
    (void)state;
    mock_hub_stop(&hub);
    return 0;
}

static void assert_gives(const char *name, const char *file) {
    char *path = pli_hub_resolve(name, &options);
    assert_made(path);
    assert_string_equal(strstr(path, COMMIT "/") + strlen(COMMIT "/"), file);
    text_buffer contents = {0};
    assert_ok(file_read(path, &contents));
    assert_string_equal(text_string(&contents), file);
    text_free(&contents);
    pli_text_free(path);
}

#define assert_refused(name, ...)                     \
    do {                                              \
        assert_null(pli_hub_resolve(name, &options)); \
        assert_error_has(name, __VA_ARGS__);          \
    } while (0)

TEST(a_tag_picks_one_file) {
    PUBLISH("m-BF16.gguf", "m-f16.gguf", "mmproj-m-f16.gguf", "m.Q4_K_M.gguf", "m-Q4_K_S-imat.gguf",
            "m-Q4_0_4_4.gguf", "m_q4_0.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "README.md");
    assert_gives(MOCK_REPO ":q4_k_m", "m.Q4_K_M.gguf");
    assert_int_equal(mock_hub_count(&hub, "GET /cdn/"), 1);
    assert_gives(MOCK_REPO ":F16", "m-f16.gguf");
    assert_gives(MOCK_REPO ":Q4_0", "m_q4_0.gguf");
    assert_gives(MOCK_REPO ":Q4_K_S", "m-Q4_K_S-imat.gguf");
    assert_gives(MOCK_REPO ":b-Q8_0", "b-Q8_0.gguf");
    assert_gives(MOCK_REPO ":a-Q8_0.gguf", "a-Q8_0.gguf");
    assert_refused(MOCK_REPO ":Q8_0", "several GGUF files for Q8_0", ": a-Q8_0, b-Q8_0");
    assert_refused(MOCK_REPO ":Q4_K", "no GGUF file for Q4_K; it has m-BF16, m-f16, m.Q4_K_M,");
    assert_refused("owner/other:Q4_0", "no such model");
    options.revision = "v9";
    assert_refused(MOCK_REPO ":Q4_0", "no revision v9");
}

TEST(every_part_of_a_split_file_comes) {
    PUBLISH(FIRST_PART, "m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", "m-Q8_0.gguf");
    assert_refused(MOCK_REPO ":Q6_K", "has no " SECOND_PART);
    PUBLISH(SECOND_PART);
    assert_gives(MOCK_REPO ":Q6_K", FIRST_PART);
    assert_int_equal(mock_hub_count(&hub, "GET /cdn/" SECOND_PART), 1);
    assert_gives(MOCK_REPO ":Q8_0", "m-Q8_0.gguf");
}

TEST(a_repository_of_only_gguf_files_needs_no_tag) {
    for (int variant = 0; variant < 3; variant++) {
        setenv("HF_HOME", testing_folder(), 1);
        hub.file_count = 0;
        hub.is_mirror = variant == 1;
        if (variant == 2) PUBLISH("config.json");
        PUBLISH("m-Q5_1.gguf", "mmproj-f16.gguf", "imatrix.gguf");
        assert_gives(MOCK_REPO, "m-Q5_1.gguf");
        setenv("HF_HUB_OFFLINE", "1", 1);
        assert_gives(MOCK_REPO, "m-Q5_1.gguf");
        unsetenv("HF_HUB_OFFLINE");
    }
    setenv("HF_HOME", testing_folder(), 1);
    PUBLISH("m-Q6_K.gguf");
    assert_refused(MOCK_REPO, "several GGUF files; ", "m-Q5_1, m-Q6_K");
    PUBLISH("m-Q8_0.gguf");
    assert_gives(MOCK_REPO, "m-Q8_0.gguf");
    PUBLISH("m-Q4_K_M.gguf");
    assert_gives(MOCK_REPO, "m-Q4_K_M.gguf");
}

TEST(a_gguf_file_never_stands_in_for_safetensors) {
    PUBLISH("config.json", "model.safetensors", "m-Q4_K_M.gguf");
    assert_gives(MOCK_REPO ":Q4_K_M", "m-Q4_K_M.gguf");
    setenv("HF_HUB_OFFLINE", "1", 1);
    assert_refused(MOCK_REPO, "cached copy has no config.json");
    unsetenv("HF_HUB_OFFLINE");
    char *folder = pli_hub_resolve(MOCK_REPO, &options);
    assert_made(folder);
    assert_string_equal(strrchr(folder, '/') + 1, COMMIT);
    pli_text_free(folder);
}

TEST(a_cached_file_needs_no_hub) {
    PUBLISH(FIRST_PART, SECOND_PART, "m-Q8_0.gguf");
    hub.faults[0] =
        (mock_fault){"/api/models/", 1, FAULT_STATUS, 503, .headers = "Retry-After: 0\r\n"};
    assert_gives(MOCK_REPO ":Q6_K", FIRST_PART);
    text_truncate(&hub.log, 0);
    assert_gives(MOCK_REPO ":Q6_K", FIRST_PART);
    assert_int_equal(mock_hub_count(&hub, "\n"), 1);
    options.revision = COMMIT;
    assert_gives(MOCK_REPO ":Q6_K", FIRST_PART);
    assert_int_equal(mock_hub_count(&hub, "\n"), 1);
    options.revision = NULL;
    hub.faults[0] = (mock_fault){"/api/models/", 1, FAULT_STATUS, .status = 500};
    assert_gives(MOCK_REPO ":Q6_K", FIRST_PART);
    setenv("HF_HUB_OFFLINE", "1", 1);
    assert_gives(MOCK_REPO ":q6_k", FIRST_PART);
    assert_refused(MOCK_REPO ":Q8_0", "cached copy has no GGUF file for Q8_0", "HF_HUB_OFFLINE");
}

TEST(a_listing_cannot_choose_local_paths) {
    PUBLISH("../m-Q4_0.gguf", "/m-Q4_0.gguf");
    assert_refused(MOCK_REPO ":Q4_0", "has no GGUF files");
    hub.faults[0] = (mock_fault){"/api/models/", 1, FAULT_STATUS, .status = 200};
    assert_refused(MOCK_REPO ":Q4_0", "list of files", "not valid JSON");
}

TEST(a_local_file_is_its_own_name) {
    const char *file = testing_write(testing_folder(), "m:1.gguf", "", 0);
    char *path = pli_hub_resolve(file, &options);
    assert_string_equal(path, file);
    pli_text_free(path);
    assert_refused("absent.gguf", "No such file");
    assert_refused(MOCK_REPO ":", "No such file");
    assert_int_equal(hub.log.length, 0);
}

#define WITH_HUB(name) cmocka_unit_test_setup_teardown(name, start_hub, stop_hub)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_HUB(a_tag_picks_one_file),
        WITH_HUB(every_part_of_a_split_file_comes),
        WITH_HUB(a_repository_of_only_gguf_files_needs_no_tag),
        WITH_HUB(a_gguf_file_never_stands_in_for_safetensors),
        WITH_HUB(a_cached_file_needs_no_hub),
        WITH_HUB(a_listing_cannot_choose_local_paths),
        WITH_HUB(a_local_file_is_its_own_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
