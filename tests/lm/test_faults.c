/* Language models when memory runs out, the disk fills, or the compiler fails: the call says so and
 * changes nothing. AddressSanitizer, where it is on, shows that nothing leaks. */
#include "support/tiny_model.h"

#include "base/file.h"
#include "base/scalar.h"
#include "lm/common/span.h"
#include "lm/data/data.h"
#include "support/testing.h"

#include <dirent.h>
#include <errno.h>
#include <jansson.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define TEMPLATE                                                                       \
    "{% for m in messages %}{% if m.role == 'assistant' %}b{% else %}c{% endif %} {{ " \
    "m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}b {% endif %}"

static const char *folder;
static int64_t digest; /* of all that an attempt has given */

static void note(const void *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) digest = random_bits(digest, ((const char *)bytes)[i]);
}

static const char *put(const char *place, const char *name, const char *text) {
    return testing_write(place, name, text, strlen(text));
}

/* jansson's allocations fail in turn too, but for those of its lexer's buffer, whose sizes are
 * powers of two: 2.14 drops a byte after losing one, and does not say so. */
static void *allocate_for_jansson(size_t bytes) {
    if ((bytes & (bytes - 1)) == 0 || mem_admit(bytes)) return malloc(bytes);
    errno = ENOMEM;
    return NULL;
}

/* Repeats `attempt` with its first allocation failing, then its second, until none fails. An
 * attempt may do without what it was refused, if it gives the same. */
static void fail_each_allocation(pli_status (*attempt)(void *), void *context,
                                 void (*check_unchanged)(void *)) {
    digest = 0;
    assert_ok(attempt(context));
    int64_t expected = digest, count = 0;
    for (bool refused = true; refused; count++) {
        digest = 0;
        pli_fail(PLI_ERROR_IO, "a stale error");
        mem_fail_after(count);
        pli_status status = attempt(context);
        refused = mem_fail_after(-1) < 0;
        if (status == PLI_OK ? digest == expected
                             : refused && status == PLI_ERROR_MEMORY &&
                                   strstr(pli_last_error(), "out of memory")) {
            if (check_unchanged) check_unchanged(context);
            continue;
        }
        fail_msg("allocation %d gave status %d: %s", (int)count, status, pli_last_error());
    }
    assert_true(count > 2);
}

/* ---- Memory ---- */

static pli_status note_chat(const pli_tokenizer *tokenizer) {
    size_t length;
    char *text = pli_tokenizer_render_chat(
        tokenizer, "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}]}", true, &length);
    if (!text) return pli_last_status();
    note(text, length);
    pli_text_free(text);
    return PLI_OK;
}

static pli_status attempt_load(void *path) {
    pli_model *model = tiny_model_interpret(path);
    if (!model) return pli_last_status();
    pli_model_info info = {.size = sizeof info};
    assert_ok(pli_model_get_info(model, &info));
    note((int64_t[]){info.weight_bytes, info.adapter_parameters}, 2 * sizeof(int64_t));
    pli_status status = note_chat(pli_model_tokenizer(model));
    pli_model_free(model);
    return status;
}

TEST(while_loading) { fail_each_allocation(attempt_load, (void *)folder, NULL); }

static pli_status attempt_tokenize(void *path) {
    pli_tokenizer *tokenizer = pli_tokenizer_load(path);
    if (!tokenizer) return pli_last_status();
    pli_tokens tokens = {0};
    pli_status status = pli_tokenizer_encode(tokenizer, "ab<p>ab <n>", 11, true, &tokens);
    note(tokens.ids, tokens.count * sizeof *tokens.ids);
    pli_tokens_free(&tokens);
    pli_tokenizer_free(tokenizer);
    return status;
}

TEST(while_configuring_a_tokenizer) {
    const char *place = testing_folder();
    assert_int_equal(
        symlink(TEST_DATA "/tokenizers/byte_fallback.json", tiny_path(place, "tokenizer.json")), 0);
    put(place, "tokenizer_config.json", "{\"tokenizer_class\": \"LlamaTokenizer\"}");
    put(place, "special_tokens_map.json", "{\"pad_token\": \"<p>\"}");
    put(place, "added_tokens.json", "{\"<n>\": 13}");
    fail_each_allocation(attempt_tokenize, (void *)place, NULL);
}

typedef struct {
    const char *path;
    const pli_tokenizer *tokenizer;
    bool as_chat;
} data_file;

static pli_status attempt_read(void *context) {
    const data_file *file = context;
    pli_data *data = pli_data_open(file->path, NULL);
    if (!data) return pli_last_status();
    pli_chat_options chat = {.size = sizeof chat, .system = "s", .variables = "{\"a\": \"b\"}"};
    pli_status status = file->as_chat ? pli_data_set_chat(data, &chat) : PLI_OK;
    const pli_record *record;
    while (status == PLI_OK && (status = pli_data_next(data, file->tokenizer, &record)) == PLI_OK &&
           record)
        note(record->ids, record->count * sizeof *record->ids);
    pli_data_free(data);
    return status;
}

TEST(while_reading_records) {
    static const char *const files[][2] = {
        {"a.txt", "ab\n\ncd e\n"},
        {"a", "Title\nn;prompt;completion\n1;\"a\nb\";c\n2;d;e\n"},
        {"a.tsv", "ids\ttext\n1 2 3\t\n\tab\n"},
        {"a.json", "[{\"text\": \"ab\", \"n\": NaN}, {\"ids\": [1, 2]},\n"
                   "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}], \"tools\": []}]"},
    };
    pli_tokenizer *tokenizer = pli_tokenizer_load(folder);
    for (int i = 0; i < 2 * COUNT_OF(files); i++) {
        const char *path = put(testing_folder(), files[i / 2][0], files[i / 2][1]);
        fail_each_allocation(attempt_read, &(data_file){path, tokenizer, i % 2}, NULL);
    }
    pli_tokenizer_free(tokenizer);
}

static pli_status attempt_targets(void *tokenizer) {
    pli_data *data = pli_data_new();
    const pli_record *record = NULL;
    pli_status status = data ? pli_data_add_completion(data, "a", 1, "de", 2) : pli_last_status();
    if (status == PLI_OK) status = pli_data_set_chat(data, NULL);
    if (status == PLI_OK) status = data_next(data, DATA_TO_LEARN, tokenizer, "", &record);
    for (size_t i = 0; record && i < record->count; i++) note(&(bool){record->targets[i]}, 1);
    pli_data_free(data);
    return status;
}

TEST(while_finding_the_turns_of_a_chat) {
    pli_tokenizer *tokenizer = pli_tokenizer_load(folder);
    fail_each_allocation(attempt_targets, tokenizer, NULL);
    pli_tokenizer_free(tokenizer);
}

static pli_status note_generation(void *context, const pli_generation *result) {
    (void)context;
    note(result->ids, result->count * sizeof *result->ids);
    note(result->text, result->text_length);
    return PLI_OK;
}

static pli_status note_scores(void *context, const pli_scores *result) {
    (void)context;
    note(result->logprobs, result->count * sizeof *result->logprobs);
    return PLI_OK;
}

/* With no beams it scores. */
static pli_status run_text(pli_model *model, int beams) {
    pli_data *data = pli_data_new();
    pli_status status = data ? pli_data_add_text(data, "ab", 2) : pli_last_status();
    pli_generate_options options = {.size = sizeof options,
                                    .max_tokens = PLI_SET(2),
                                    .stops = (const char *[]){"zzz"},
                                    .stop_count = beams == 1,
                                    .on_result = note_generation,
                                    .beams = beams};
    pli_score_options scoring = {.size = sizeof scoring, .on_result = note_scores};
    if (status == PLI_OK)
        status = beams ? pli_generate(model, data, &options, NULL)
                       : pli_score(model, data, &scoring, NULL);
    pli_data_free(data);
    return status;
}

static pli_status attempt_score(void *model) { return run_text(model, 0); }
static pli_status attempt_generate(void *model) { return run_text(model, 1); }
static pli_status attempt_beams(void *model) { return run_text(model, 2); }

TEST(while_generating_and_scoring) {
    pli_model *model = tiny_model_open(folder);
    fail_each_allocation(attempt_score, model, NULL);
    fail_each_allocation(attempt_generate, model, NULL);
    fail_each_allocation(attempt_beams, model, NULL);
    pli_model_free(model);
}

typedef struct {
    pli_model *model;
    const char *folder;
    int64_t contents;
} saving;

/* Of the names and bytes of all the files. */
static int64_t contents_of(const char *place) {
    struct dirent **names;
    int count = scandir(place, &names, NULL, alphasort);
    assert_true(count > 2);
    digest = 0;
    for (int i = 0; i < count; i++) {
        text_buffer file = {0};
        if (names[i]->d_type != DT_DIR)
            assert_ok(file_read(tiny_path(place, names[i]->d_name), &file));
        note(names[i]->d_name, strlen(names[i]->d_name));
        note(file.bytes, file.length);
        text_free(&file);
        free(names[i]);
    }
    free(names);
    return digest;
}

static saving saved_once(pli_model *model) {
    const char *place = testing_folder();
    assert_ok(pli_model_save(model, place));
    return (saving){model, place, contents_of(place)};
}

static pli_status attempt_save(void *context) {
    const saving *job = context;
    return pli_model_save(job->model, job->folder);
}

static void check_folder(void *context) {
    const saving *job = context;
    assert_int_equal(contents_of(job->folder), job->contents);
}

TEST(while_saving_a_model_and_an_adapter) {
    pli_model *model = tiny_model_open(folder);
    saving job = saved_once(model);
    fail_each_allocation(attempt_save, &job, check_folder);
    pli_adapter_options adapter = {.size = sizeof adapter, .targets = "q_proj"};
    assert_ok(pli_model_add_adapter(model, &adapter));
    job = saved_once(model);
    fail_each_allocation(attempt_save, &job, check_folder);
    fail_each_allocation(attempt_load, (void *)job.folder, NULL);
    pli_model_free(model);
}

/* ---- The disk and the compiler ---- */

static void limit_files_to(rlim_t bytes) {
    struct rlimit limit;
    signal(SIGXFSZ, SIG_IGN);
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &limit), 0);
    limit.rlim_cur = bytes < limit.rlim_max ? bytes : limit.rlim_max;
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
}

TEST(a_full_disk_leaves_the_last_save_and_a_run_resumes_from_it) {
    pli_model *model = tiny_model_open(folder), *unbroken = tiny_model_open(folder);
    pli_train_options options = {.steps = PLI_SET(3), .save_every = 1, .folder = testing_folder()};
    assert_ok(tiny_train(model, tiny_records(TINY_LENGTHS(4, 3)), options, 1).status);
    saving job = {model, options.folder, contents_of(options.folder)};
    options.resume = true;
    limit_files_to(1000);
    pli_status trained = tiny_train(model, tiny_records(TINY_LENGTHS(4, 3)), options, 0).status;
    pli_status saved = attempt_save(&job);
    limit_files_to(RLIM_INFINITY);
    assert_int_equal(trained, PLI_ERROR_IO);
    assert_int_equal(saved, PLI_ERROR_IO);
    assert_error_has("cannot write", "model.safetensors");
    check_folder(&job);

    assert_ok(tiny_train(model, tiny_records(TINY_LENGTHS(4, 3)), options, 0).status);
    options = TINY_OPTIONS(.steps = PLI_SET(3));
    assert_ok(tiny_train(unbroken, tiny_records(TINY_LENGTHS(4, 3)), options, 0).status);
    tiny_scores resumed = tiny_probe(model), expected = tiny_probe(unbroken);
    assert_true(tiny_difference(&resumed, &expected) == 0);
    pli_model_free(model);
    pli_model_free(unbroken);
}

TEST(a_model_outlives_a_failing_compiler_and_no_room_for_its_code) {
    const char *compiler = put(testing_folder(), "cc", "#!/bin/sh\necho no thanks\nexit 1\n");
    const char *temporary = testing_folder();
    assert_int_equal(chmod(compiler, 0700), 0);
    setenv("PLIANT_CC", compiler, 1);
    setenv("TMPDIR", temporary, 1);
    put(temporary, "kept", "");
    int64_t before = contents_of(temporary);
    pli_model *model = pli_model_load(folder, NULL), *interpreted = tiny_model_open(folder);
    assert_int_equal(attempt_generate(model), PLI_ERROR_COMPILER);
    assert_error_has("no thanks");
    assert_int_equal(tiny_train(model, tiny_records(TINY_LENGTHS(4)), TINY_OPTIONS(0), 0).status,
                     PLI_ERROR_COMPILER);
    limit_files_to(1000);
    pli_status status = attempt_generate(model);
    limit_files_to(RLIM_INFINITY);
    assert_int_equal(status, PLI_ERROR_IO);
    assert_int_equal(contents_of(temporary), before);

    setenv("PLIANT_CC", "pliant-no-such-compiler", 1);
    tiny_scores found = tiny_probe(model), expected = tiny_probe(interpreted);
    assert_true(tiny_difference(&found, &expected) == 0);
    pli_model_free(model);
    pli_model_free(interpreted);
}

static int write_model(void **state) {
    (void)state;
    json_set_alloc_funcs(allocate_for_jansson, free);
    folder = tiny_model_write((tiny_model){.config = "{\"num_hidden_layers\": 1}",
                                           .generation_config = "{\"eos_token_id\": [31]}",
                                           .sharded = true});
    put(folder, "tokenizer_config.json", "{\"eos_token\": \"<eos>\"}");
    put(folder, "chat_template.jinja", TEMPLATE);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(while_loading),
        cmocka_unit_test(while_configuring_a_tokenizer),
        cmocka_unit_test(while_reading_records),
        cmocka_unit_test(while_finding_the_turns_of_a_chat),
        cmocka_unit_test(while_generating_and_scoring),
        cmocka_unit_test(while_saving_a_model_and_an_adapter),
        cmocka_unit_test(a_full_disk_leaves_the_last_save_and_a_run_resumes_from_it),
        /* Last, since it changes the environment. */
        cmocka_unit_test(a_model_outlives_a_failing_compiler_and_no_room_for_its_code),
    };
    return cmocka_run_group_tests(tests, write_model, NULL);
}
