/* pli_hub_resolve against a mock hub on loopback: the cache, faults, and the token. */
#include "support/testing.h"

#include "base/arena.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "lm/common/paths.h"
#include "pliant_lm.h"
#include "support/mock_hub.h"

#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#define FIRST_COMMIT "1111111111111111111111111111111111111111"
#define SECOND_COMMIT "2222222222222222222222222222222222222222"
#define WEIGHTS "model.safetensors"
#define GET_WEIGHTS "GET /cdn/" WEIGHTS
#define RETRY_NOW "Retry-After: 0\r\n"

static char weights[600000];
static mock_hub hub;
static const char *home;
static arena strings;
static pli_hub_options options;
static char last_warning[2048];
static atomic_int warnings;

PLI_PRINTF(1, 2) static const char *print(const char *format, ...) {
    char text[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return arena_string(&strings, text);
}

static const char *in_cache(const char *name) {
    return print("%s/hub/models--owner--model/%s", home, name);
}
static bool exists(const char *path) { return access(path, F_OK) == 0; }
static int requests(void) { return mock_hub_count(&hub, "\n"); }
static void forget_requests(void) { text_truncate(&hub.log, 0); }

static mock_file *put_text(const char *name, const char *text) {
    return mock_hub_put(&hub, name, text, strlen(text));
}
static mock_file *put_weights(void) { return mock_hub_put(&hub, WEIGHTS, weights, sizeof weights); }
static const char *weights_blob(void) { return in_cache(print("blobs/%s", put_weights()->etag)); }
static const char *weights_partial(void) { return print("%s.pliant.incomplete", weights_blob()); }

static void write_file(const char *path, const void *bytes, size_t length) {
    assert_ok(path_make_parents(path));
    testing_write("", path, bytes, length);
}

static void on_log(void *context, pli_log_level level, const char *message) {
    (void)context, (void)level;
    snprintf(last_warning, sizeof last_warning, "%s", message);
    warnings++;
}

static void use_new_cache(void) {
    home = testing_folder();
    setenv("HF_HOME", home, 1);
    forget_requests();
}

static int set_up(void **state) {
    (void)state;
    hub = (mock_hub){.commit = FIRST_COMMIT};
    put_text("config.json", "{\"model_type\": \"gpt2\"}");
    put_text("tokenizer.json", "{\"model\": {}}");
    put_text("tokenizer_config.json", "");
    put_weights();
    mock_hub_start(&hub);
    setenv("HF_ENDPOINT", print("%s//", hub.endpoint), 1);
    use_new_cache();
    options = (pli_hub_options){.size = sizeof options};
    warnings = 0;
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    mock_hub_stop(&hub);
    arena_free(&strings);
    return 0;
}

static const char *resolve(const char *name) {
    char *folder = pli_hub_resolve(name, &options);
    const char *kept = folder ? arena_string(&strings, folder) : NULL;
    pli_text_free(folder);
    return kept;
}

static void assert_file_holds(const char *path, const void *bytes, size_t size) {
    text_buffer contents = {0};
    assert_ok(file_read(path, &contents));
    assert_int_equal(contents.length, size);
    assert_memory_equal(text_string(&contents), bytes, size);
    text_free(&contents);
}

static void assert_resolves_to(const char *commit) {
    const char *folder = resolve(MOCK_REPO);
    assert_made(folder);
    assert_string_equal(folder, in_cache(print("snapshots/%s", commit)));
}

/* The snapshot is the hub's commit, and has each of its files. */
static void assert_resolves(void) {
    assert_resolves_to(hub.commit);
    for (const mock_file *file = hub.files; file < hub.files + hub.file_count; file++)
        assert_file_holds(in_cache(print("snapshots/%s/%s", hub.commit, file->name)), file->bytes,
                          file->size);
}

#define assert_refused(...)                       \
    do {                                          \
        assert_null(resolve(MOCK_REPO));          \
        assert_error_has(MOCK_REPO, __VA_ARGS__); \
    } while (0)

/* ---- Names ---- */

TEST(paths_never_reach_the_network) {
    assert_string_equal(resolve(home), home);
    const char *file = testing_write(home, WEIGHTS, "", 0);
    assert_null(resolve(file));
    assert_error_has(file, "is a file");
    static const char *const missing[] = {"./absent", "../absent/b", "/absent", "~/absent",
                                          "a/b/c",    "absent/",     "my model"};
    for (int i = 0; i < COUNT_OF(missing); i++) {
        assert_null(resolve(missing[i]));
        assert_error_has(missing[i], "No such file");
    }
    assert_null(resolve(""));
    assert_null(resolve(print("%s/" MOCK_REPO, hub.endpoint)));
    assert_error_has("is an address");
    options.revision = "../main";
    assert_refused("not a branch");
    assert_int_equal(requests(), 0);
}

TEST(refusals_say_why_and_are_not_retried) {
    assert_null(resolve("owner/other"));
    assert_error_has("owner/other", "no such model", "HF_TOKEN");
    options.revision = "v9";
    assert_refused("no revision v9");
    options.revision = NULL;
    hub.faults[0] =
        (mock_fault){"HEAD", 1, FAULT_STATUS, 403, .headers = "X-Error-Code: GatedRepo\r\n"};
    assert_refused("gated", "HF_TOKEN");
    hub.faults[0] = (mock_fault){"HEAD", 1, FAULT_STATUS, .status = 200};
    assert_refused("names no commit");
    assert_int_equal(requests(), 4);
    assert_false(exists(in_cache("")));
    setenv("HF_ENDPOINT", print("file://%s", home), 1);
    assert_refused("HF_ENDPOINT");
}

/* ---- The cache ---- */

TEST(a_download_fills_the_standard_cache) {
    assert_resolves();
    assert_file_holds(in_cache("refs/main"), FIRST_COMMIT, strlen(FIRST_COMMIT));
    char target[PATH_MAX] = "";
    assert_true(readlink(in_cache("snapshots/" FIRST_COMMIT "/" WEIGHTS), target, sizeof target) >
                0);
    assert_string_equal(target, print("../../blobs/%s", put_weights()->etag));
    assert_true(exists(in_cache(".no_exist/" FIRST_COMMIT "/chat_template.jinja")));
    assert_false(exists(weights_partial()));
    assert_int_equal(mock_hub_count(&hub, "/main/"), 1);
    assert_int_equal(warnings, 0);
}

TEST(an_embedder_comes_with_its_modules) {
    put_text("modules.json",
             "[{\"path\": \"\", \"type\": \"sentence_transformers.models.Transformer\"},"
             " {\"path\": \"1_Pooling\", \"type\": \"sentence_transformers.models.Pooling\"},"
             " {\"path\": \"2_Dense\", \"type\": \"sentence_transformers.models.Dense\"}]");
    put_text("config_sentence_transformers.json", "{ }");
    put_text("sentence_roberta_config.json", "{  }");
    put_text("1_Pooling/config.json", "{   }");
    put_text("2_Dense/config.json", "{    }");
    put_text("2_Dense/" WEIGHTS, "dense");
    options.skip_weights = true;
    assert_made(resolve(MOCK_REPO));
    assert_int_equal(mock_hub_count(&hub, WEIGHTS), 0);
    options.skip_weights = false;
    assert_resolves();
    forget_requests();
    assert_resolves();
    assert_int_equal(requests(), 1);

    hub.commit = SECOND_COMMIT;
    put_text("modules.json",
             "[{\"path\": \"\", \"type\": \"A\"}, {\"path\": \"../up\", \"type\": \"B\"}]");
    assert_made(resolve(MOCK_REPO));
    assert_int_equal(mock_hub_count(&hub, "up/"), 0);
}

TEST(the_cache_is_where_the_environment_says) {
    static const char *const places[][3] = {
        {"XDG_CACHE_HOME", "~/x", "x/huggingface/hub"},
        {"HF_HOME", "~/caf\xc3\xa9 noir", "caf\xc3\xa9 noir/hub"},
        {"HUGGINGFACE_HUB_CACHE", "~/old", "old"},
        {"HF_HUB_CACHE", "~/new", "new"},
    };
    setenv("HOME", home, 1);
    unsetenv("HF_HOME");
    assert_text_has(resolve(MOCK_REPO), print("%s/.cache/huggingface/hub/models--", home));
    for (int i = 0; i < COUNT_OF(places); i++) {
        setenv(places[i][0], places[i][1], 1);
        assert_text_has(resolve(MOCK_REPO), print("%s/%s/models--", home, places[i][2]));
    }
}

TEST(a_cached_model_costs_one_request_and_a_commit_none) {
    for (int mirror = 0; mirror <= 1; mirror++) {
        hub.is_mirror = mirror;
        options.revision = NULL;
        use_new_cache();
        assert_resolves();
        forget_requests();
        assert_resolves();
        options.revision = FIRST_COMMIT;
        assert_resolves();
        assert_int_equal(mock_hub_count(&hub, "GET "), 0);
        if (!mirror) assert_int_equal(requests(), 1);
        assert_int_equal(exists(in_cache(".no_exist/" FIRST_COMMIT "/chat_template.jinja")),
                         !mirror);
    }
}

TEST(a_revision_may_have_slashes) {
    options.revision = "refs/pr/1";
    assert_resolves();
    assert_true(exists(in_cache("refs/refs/pr/1")));
}

TEST(a_new_commit_downloads_only_what_changed) {
    assert_resolves();
    hub.commit = SECOND_COMMIT;
    put_text("config.json", "{}");
    hub.faults[0] = (mock_fault){"GET", 1, FAULT_STATUS, .status = 400};
    assert_refused("config.json", "400", "HF_HUB_OFFLINE=1");
    assert_file_holds(in_cache("refs/main"), FIRST_COMMIT, strlen(FIRST_COMMIT));
    assert_resolves();
    assert_file_holds(in_cache("refs/main"), SECOND_COMMIT, strlen(SECOND_COMMIT));
    assert_int_equal(mock_hub_count(&hub, GET_WEIGHTS), 1);
}

TEST(a_deleted_or_short_blob_is_fetched_again) {
    write_file(weights_blob(), weights, 10);
    assert_resolves();
    assert_int_equal(unlink(weights_blob()), 0);
    assert_resolves();
    assert_int_equal(mock_hub_count(&hub, GET_WEIGHTS), 2);
}

TEST(offline_mode_sends_nothing) {
    setenv("HF_HUB_OFFLINE", "Yes", 1);
    assert_refused("HF_HUB_OFFLINE", home);
    write_file(in_cache("refs/main"), FIRST_COMMIT, strlen(FIRST_COMMIT));
    write_file(in_cache("snapshots/" FIRST_COMMIT "/config.json"), "{}", 2);
    assert_refused("HF_HUB_OFFLINE", "has no " WEIGHTS);
    write_file(in_cache("snapshots/" FIRST_COMMIT "/" WEIGHTS), "", 0);
    assert_resolves_to(FIRST_COMMIT);
    assert_int_equal(requests(), 0);
}

TEST(a_cached_model_does_not_wait_for_a_failing_hub) {
    assert_resolves();
    forget_requests();
    setenv("HF_HUB_ETAG_TIMEOUT", "1500000000", 1);
    double start = clock_seconds();
    hub.faults[0] = (mock_fault){"HEAD", 9, FAULT_STATUS, .status = 503};
    assert_resolves();
    assert_int_equal(requests(), 1);
    hub.faults[0].kind = FAULT_SILENCE;
    assert_resolves();
    mock_hub_stop(&hub);
    assert_resolves();
    assert_true(clock_seconds() - start < 10);
    assert_int_equal(warnings, 3);
    assert_text_has(last_warning, "cannot reach", "using the cached copy");
    use_new_cache();
    assert_refused("cannot reach", hub.endpoint);
}

static void *resolve_on_thread(void *unused) {
    (void)unused;
    return pli_hub_resolve(MOCK_REPO, NULL);
}

TEST(a_blob_that_another_client_is_writing_is_waited_for) {
    const char *path =
        print("%s/hub/.locks/models--owner--model/%s.lock", home, put_weights()->etag);
    const char *blob = weights_blob();
    write_file(path, "", 0);
    int lock = open(path, O_RDWR | O_CLOEXEC);
    assert_int_equal(flock(lock, LOCK_EX), 0);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, resolve_on_thread, NULL), 0);
    for (double start = clock_seconds(); !warnings && clock_seconds() - start < 20;) usleep(1000);
    assert_text_has(last_warning, "waiting", path);
    write_file(blob, weights, sizeof weights);
    close(lock);
    void *folder;
    pthread_join(thread, &folder);
    assert_non_null(folder);
    pli_text_free(folder);
    assert_resolves();
    assert_int_equal(mock_hub_count(&hub, GET_WEIGHTS), 0);
}

TEST(a_cached_model_does_not_run_once_the_hub_refuses_it) {
    static const struct {
        int status;
        const char *headers, *cause;
    } cases[] = {
        {401, "", "no such model"},
        {404, "X-Error-Code: RepoNotFound\r\n", "no such model"},
        {404, "X-Error-Code: RevisionNotFound\r\n", "no revision main"},
        {403, "X-Error-Code: GatedRepo\r\n", "gated"},
        {403, "X-Error-Message: It is \x1b[1mdisabled.\r\n", "It is ?[1mdisabled."},
    };
    assert_resolves();
    for (int i = 0; i < COUNT_OF(cases); i++) {
        hub.faults[0] = (mock_fault){"/", 99, FAULT_STATUS, cases[i].status, cases[i].headers, 0};
        assert_refused(cases[i].cause, "HF_HUB_OFFLINE=1");
    }
    for (int status = 403; status <= 404; status++) { /* with no headers, these are a proxy's */
        hub.faults[0] = (mock_fault){"/", 99, FAULT_STATUS, .status = status};
        assert_resolves();
    }
    assert_int_equal(warnings, 2);
    hub.faults[0].times = 0;
    hub.commit = SECOND_COMMIT;
    hub.file_count--;
    assert_refused("no safetensors weights", "HF_HUB_OFFLINE=1");
}

TEST(a_bare_404_is_not_remembered) {
    put_text("chat_template.jinja", "{{ 1 }}");
    hub.faults[0] = (mock_fault){"chat_template.jinja", 1, FAULT_STATUS, .status = 404};
    hub.faults[1] = (mock_fault){WEIGHTS " ", 1, FAULT_STATUS, .status = 404};
    assert_refused("no safetensors weights");
    assert_false(exists(in_cache(".no_exist/" FIRST_COMMIT "/chat_template.jinja")));
    assert_resolves();
}

TEST(a_file_that_the_hub_has_is_not_done_without) {
    put_text("generation_config.json", "{}");
    hub.faults[0] = (mock_fault){"generation_config.json", 1, FAULT_STATUS, .status = 404};
    assert_resolves_to(FIRST_COMMIT);
    hub.faults[0] = (mock_fault){"GET", 1, FAULT_STATUS, .status = 400};
    assert_refused("generation_config.json", "400");
}

/* ---- Which files ---- */

TEST(the_weights_are_those_that_transformers_fetches) {
    static const char index[] = "{\"weight_map\": {\"a\": \"1.safetensors\"}}";
    write_file(in_cache("snapshots/" FIRST_COMMIT "/" WEIGHTS ".index.json"), index, strlen(index));
    write_file(in_cache("snapshots/" FIRST_COMMIT "/1.safetensors"), "", 0);
    assert_resolves();
    use_new_cache();
    put_text("config.json", "{\"transformers_weights\": \"b.safetensors.index.json\"}");
    put_text("b.safetensors.index.json", index);
    put_text("1.safetensors", "one");
    assert_resolves_to(FIRST_COMMIT);
    assert_int_equal(mock_hub_count(&hub, "GET /cdn/1.safetensors"), 1);
    assert_int_equal(mock_hub_count(&hub, WEIGHTS), 0);
}

TEST(further_chat_templates_come_too) {
    put_text("additional_chat_templates/tool_use.jinja", "tools");
    hub.faults[0] = (mock_fault){"/api/models/", 1, FAULT_STATUS, .status = 404};
    assert_resolves();
    use_new_cache();
    put_text("additional_chat_templates/rag.jinja", "documents");
    assert_resolves();
}

TEST(an_adapter_comes_by_its_name) {
    put_text("adapter_config.json", "{}");
    put_text("adapter_model.safetensors", "factors");
    assert_resolves_to(FIRST_COMMIT);
    assert_int_equal(mock_hub_count(&hub, "GET /cdn/adapter_model.safetensors"), 1);
    assert_int_equal(mock_hub_count(&hub, GET_WEIGHTS), 0);
    hub.file_count = 0;
    put_text("adapter_config.json", "{}");
    for (int mirror = 0; mirror <= 1; mirror++) {
        hub.is_mirror = mirror;
        use_new_cache();
        assert_refused("has no adapter_model.safetensors");
        use_new_cache();
        put_text("adapter_model.safetensors", "factors");
        assert_resolves();
        hub.file_count--;
    }
}

TEST(the_index_decides_which_shards_come) {
    hub.file_count--;
    put_text(WEIGHTS ".index.json", "{\"weight_map\": {\"a\": \"1.safetensors\", \"b\": "
                                    "\"more/2.safetensors\", \"c\": \"1.safetensors\"}}");
    put_text("1.safetensors", "one");
    assert_refused("has no more/2.safetensors");
    put_text("more/2.safetensors", "two");
    assert_resolves();
    assert_int_equal(mock_hub_count(&hub, "GET /cdn/"), 2);
    forget_requests();
    assert_resolves();
    assert_int_equal(requests(), 1);
}

TEST(a_bad_index_is_refused) {
    static const char *const cases[][2] = {
        {"{\"weight_map\": {\"a\": \"../x.safetensors\"}}", "../x.safetensors, which is not"},
        {"{\"weight_map\": {\"a\": \"/x.safetensors\"}}", "/x.safetensors, which is not"},
        {"{\"weight_map\": []}", "no weight_map"},
        {"{", "line 1"},
    };
    hub.file_count--;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        use_new_cache();
        put_text(WEIGHTS ".index.json", cases[i][0]);
        assert_refused(WEIGHTS ".index.json", cases[i][1]);
        assert_int_equal(mock_hub_count(&hub, "x.safetensors"), 0);
    }
}

TEST(a_repo_without_safetensors_says_so) {
    hub.file_count--;
    put_text("pytorch_model.bin", "");
    assert_refused("no safetensors weights", "save_pretrained");
    assert_int_equal(pli_last_status(), PLI_ERROR_UNSUPPORTED);
}

TEST(a_tokenizer_needs_neither_weights_nor_config) {
    options.skip_weights = true;
    assert_resolves_to(FIRST_COMMIT);
    assert_int_equal(mock_hub_count(&hub, WEIGHTS), 0);
    hub.file_count = 0;
    put_text("tokenizer.json", "{}");
    for (int mirror = 0; mirror <= 1; mirror++) {
        hub.is_mirror = mirror;
        use_new_cache();
        options.skip_weights = true;
        assert_resolves();
        options.skip_weights = false;
        assert_refused("config.json");
    }
}

/* ---- Faults ---- */

typedef struct {
    int64_t first, latest;
    int calls, endings;
} progress_record;

static void on_progress(void *context, const char *file, int64_t done, int64_t total) {
    progress_record *record = context;
    if (strcmp(file, WEIGHTS) != 0) return;
    if (record->calls++ == 0) record->first = done;
    record->latest = done;
    record->endings += done == total;
}

TEST(a_later_call_resumes_and_reports_progress) {
    hub.faults[0] = (mock_fault){GET_WEIGHTS, 1, FAULT_CUT, .bytes = 1000};
    hub.faults[1] = (mock_fault){GET_WEIGHTS, 6, FAULT_STATUS, 503, .headers = RETRY_NOW};
    assert_refused(WEIGHTS, "503");
    assert_int_equal(mock_hub_count(&hub, GET_WEIGHTS), 7);
    assert_false(exists(weights_blob()) || exists(in_cache("refs/main")));
    forget_requests();
    progress_record record = {0};
    options.progress = on_progress;
    options.progress_context = &record;
    assert_resolves();
    assert_int_equal(mock_hub_count(&hub, GET_WEIGHTS " offset=1000 "), 1);
    assert_int_equal(record.first, 1000);
    assert_int_equal(record.latest, sizeof weights);
    assert_int_equal(record.endings, 1);
    assert_true(record.calls > 2);
}

TEST(passing_faults_are_survived) {
    static const struct {
        mock_fault fault;
        int downloads;
    } cases[] = {
        {{"HEAD", 5, FAULT_STATUS, 502, .headers = RETRY_NOW}, 1},
        {{"HEAD", 2, FAULT_STATUS, 429, .headers = "RateLimit: \"resolvers\";r=0;t=0\r\n"}, 1},
        {{GET_WEIGHTS, 1, FAULT_CUT, .bytes = 0}, 2},
        {{GET_WEIGHTS, 99, FAULT_CUT, .bytes = sizeof weights / 10}, 10},
        {{GET_WEIGHTS, 1, FAULT_STALL, .bytes = 1}, 2},
        {{GET_WEIGHTS, 1, .kind = FAULT_FLIP}, 2},
        {{GET_WEIGHTS, 1, .kind = FAULT_WRONG_RANGE}, 2},
        {{GET_WEIGHTS, 1, FAULT_STATUS, .status = 416}, 2},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        use_new_cache();
        hub.faults[0] = cases[i].fault;
        setenv("HF_HUB_DOWNLOAD_TIMEOUT", cases[i].fault.kind == FAULT_STALL ? "1" : "", 1);
        assert_resolves();
        assert_int_equal(mock_hub_count(&hub, GET_WEIGHTS), cases[i].downloads);
    }
}

TEST(a_partial_file_that_cannot_be_continued_is_replaced) {
    write_file(weights_partial(), "wrong", 5);
    assert_resolves();
    use_new_cache();
    write_file(weights_partial(), weights, 1000);
    hub.ignores_range = true;
    assert_resolves();
    assert_int_equal(mock_hub_count(&hub, GET_WEIGHTS), 1);
}

TEST(wrong_bytes_never_enter_the_cache) {
    static const struct {
        mock_fault fault;
        const char *cause;
    } cases[] = {
        {{GET_WEIGHTS, 99, .kind = FAULT_FLIP}, "its hash is"},
        {{GET_WEIGHTS, 99, .kind = FAULT_EXTRA}, "more than the 600000 bytes"},
        {{GET_WEIGHTS, 99, FAULT_STATUS, .status = 200}, "0 of the 600000 bytes"},
        {{GET_WEIGHTS, 99, FAULT_STATUS, 302, .headers = "Location: /cdn/" WEIGHTS "\r\n"},
         "more than 10 times"},
        {{GET_WEIGHTS, 99, FAULT_STATUS, 429, .headers = "Retry-After: 86400\r\n"}, "429"},
        {{"GET /api/resolve-cache/config.json", 99, .kind = FAULT_FLIP},
         "config.json: the download is damaged"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        use_new_cache();
        hub.faults[0] = cases[i].fault;
        assert_refused(cases[i].cause);
        assert_false(exists(weights_blob()) || exists(weights_partial()));
    }
}

TEST(a_server_cannot_choose_local_paths) {
    const char *secret = testing_write(home, "secret", weights, sizeof weights);
    hub.faults[0] = (mock_fault){GET_WEIGHTS, 1, FAULT_STATUS, 302,
                                 .headers = print("Location: file://%s\r\n", secret)};
    assert_refused("not a web address");
    snprintf(put_weights()->etag, sizeof hub.files->etag, "../../outside");
    assert_refused("no usable ETag");
    hub.commit = "../outside";
    assert_refused("names no commit");
}

TEST(an_etag_that_is_no_hash_still_names_a_blob) {
    snprintf(put_weights()->etag, sizeof hub.files->etag, "5f3a-1");
    assert_resolves();
    assert_true(exists(in_cache("blobs/5f3a-1")));
}

TEST(running_out_of_room_is_reported_and_recovered_from) {
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    signal(SIGXFSZ, SIG_IGN);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){5000, usual.rlim_max}), 0);
    const char *folder = resolve(MOCK_REPO);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_null(folder);
    assert_error_has("cannot write", "File too large");
    assert_resolves();
    assert_int_equal(mock_hub_count(&hub, GET_WEIGHTS " offset=5000 "), 1);
}

/* ---- The token ---- */

TEST(the_token_goes_to_the_hub_and_nowhere_else) {
    testing_write(home, "token", " from-file\n", 11);
    assert_resolves();
    assert_int_equal(mock_hub_count(&hub, GET_WEIGHTS " offset=0 token=\n"), 1);
    assert_int_equal(mock_hub_count(&hub, "token=from-file\n"), requests() - 1);

    forget_requests();
    setenv("HF_TOKEN", "from-variable", 1);
    hub.faults[0] = (mock_fault){
        "HEAD", 1, FAULT_STATUS, 308,
        .headers = print("Location: %s/" MOCK_REPO "/resolve/main/config.json\r\n", hub.cdn)};
    assert_resolves();
    assert_text_has(text_string(&hub.log), "token=from-variable\nHEAD", "token=\n");

    setenv("HF_TOKEN", "secret\r\nX-Other: 1", 1);
    assert_refused("the token in HF_TOKEN");
    assert_null(strstr(pli_last_error(), "secret"));
}

TEST(an_expired_login_is_called_one) {
    static const char *const headers[] = {
        "X-Error-Message: Invalid credentials in Authorization header\r\n",
        "X-Error-Code: RepoNotFound\r\nX-Error-Message: The token is expired\r\n"};
    const char *file = testing_write(home, "token", "secret", 6);
    for (int i = 0; i < COUNT_OF(headers); i++) {
        hub.faults[0] = (mock_fault){"HEAD", 1, FAULT_STATUS, 401, .headers = headers[i]};
        assert_refused(file, "invalid or expired", "hf auth login");
        assert_null(strstr(pli_last_error(), "no such model"));
        assert_null(strstr(pli_last_error(), "secret"));
    }
    assert_null(resolve("owner/other"));
    assert_error_has("no such model");
}

#define HUB_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    for (size_t i = 0; i < sizeof weights; i++) weights[i] = (char)scramble(i);
    pli_set_log_callback(on_log, NULL);
    const struct CMUnitTest tests[] = {
        HUB_TEST(paths_never_reach_the_network),
        HUB_TEST(refusals_say_why_and_are_not_retried),
        HUB_TEST(a_download_fills_the_standard_cache),
        HUB_TEST(an_embedder_comes_with_its_modules),
        HUB_TEST(the_cache_is_where_the_environment_says),
        HUB_TEST(a_cached_model_costs_one_request_and_a_commit_none),
        HUB_TEST(a_revision_may_have_slashes),
        HUB_TEST(a_new_commit_downloads_only_what_changed),
        HUB_TEST(a_deleted_or_short_blob_is_fetched_again),
        HUB_TEST(offline_mode_sends_nothing),
        HUB_TEST(a_cached_model_does_not_wait_for_a_failing_hub),
        HUB_TEST(a_blob_that_another_client_is_writing_is_waited_for),
        HUB_TEST(a_cached_model_does_not_run_once_the_hub_refuses_it),
        HUB_TEST(a_bare_404_is_not_remembered),
        HUB_TEST(a_file_that_the_hub_has_is_not_done_without),
        HUB_TEST(the_weights_are_those_that_transformers_fetches),
        HUB_TEST(further_chat_templates_come_too),
        HUB_TEST(an_adapter_comes_by_its_name),
        HUB_TEST(the_index_decides_which_shards_come),
        HUB_TEST(a_bad_index_is_refused),
        HUB_TEST(a_repo_without_safetensors_says_so),
        HUB_TEST(a_tokenizer_needs_neither_weights_nor_config),
        HUB_TEST(a_later_call_resumes_and_reports_progress),
        HUB_TEST(passing_faults_are_survived),
        HUB_TEST(a_partial_file_that_cannot_be_continued_is_replaced),
        HUB_TEST(wrong_bytes_never_enter_the_cache),
        HUB_TEST(a_server_cannot_choose_local_paths),
        HUB_TEST(an_etag_that_is_no_hash_still_names_a_blob),
        HUB_TEST(running_out_of_room_is_reported_and_recovered_from),
        HUB_TEST(the_token_goes_to_the_hub_and_nowhere_else),
        HUB_TEST(an_expired_login_is_called_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
