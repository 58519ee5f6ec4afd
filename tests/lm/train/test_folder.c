/* What training leaves in its folder: saving, resuming, and what it will not touch. */
#include "base/file.h"
#include "base/memory.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <fnmatch.h>
#include <ftw.h>
#include <math.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define CHECKPOINT "checkpoint/run.state"

static const char *gpt2;

static bool holds(const char *folder, const char *name) {
    return access(tiny_path(folder, name), F_OK) == 0;
}

static bool same_file(const char *folder, const char *other_folder, const char *name) {
    text_buffer a = {0}, b = {0};
    assert_ok(file_read(tiny_path(folder, name), &a));
    assert_ok(file_read(tiny_path(other_folder, name), &b));
    bool same = a.length == b.length && memcmp(a.bytes, b.bytes, a.length) == 0;
    text_free(&a);
    text_free(&b);
    return same;
}

static pli_data *five_records(void) { return tiny_records(TINY_LENGTHS(4, 9, 2, 7, 5)); }

static tiny_run train(const char *model_folder, pli_data *data, pli_train_options options,
                      int stop_after) {
    pli_model *model = tiny_model_open(model_folder);
    tiny_run run = tiny_train(model, data, options, stop_after);
    pli_model_free(model);
    return run;
}

/* Three steps make an epoch. */
static pli_train_options busy_options(const char *folder, bool resume) {
    return (pli_train_options){.epochs = 3,
                               .batch_size = 1,
                               .accumulate = 2,
                               .seed = 7,
                               .learning_rate = PLI_SET(1e-2),
                               .weight_decay = 0.1,
                               .schedule = PLI_SCHEDULE_COSINE,
                               .warmup = 4,
                               .dropout = PLI_SET(0.1),
                               .folder = folder,
                               .resume = resume};
}

TEST(a_resumed_run_has_the_bits_of_an_unbroken_one) {
    const char *unbroken = testing_folder(), *broken = testing_folder();
    tiny_run whole = train(gpt2, five_records(), busy_options(unbroken, false), 0);
    assert_ok(whole.status);
    static const int lengths[] = {2, 1, 1, 5}; /* the second part ends with an epoch */
    for (int part = 0, done = 0; part < COUNT_OF(lengths); done += lengths[part++]) {
        tiny_run run = train(gpt2, five_records(), busy_options(broken, part > 0), lengths[part]);
        assert_ok(run.status);
        assert_int_equal(run.summary.steps, done + lengths[part]);
        assert_true(run.summary.stopped == (run.summary.steps < 9));
        for (int i = 0; i < lengths[part]; i++) {
            assert_int_equal(run.steps[i].step, done + i + 1);
            assert_true(run.steps[i].loss == whole.steps[done + i].loss);
        }
        assert_true(same_file(unbroken, broken, "model.safetensors") == !run.summary.stopped);
    }
    assert_true(same_file(unbroken, broken, CHECKPOINT));
}

static void assert_refused(const char *model, pli_data *data, pli_train_options options,
                           const char *message) {
    tiny_run run = train(model, data, options, 0);
    assert_true(run.status != PLI_OK && run.compiles == 0);
    assert_error_has(message);
}

TEST(only_the_same_run_resumes) {
    const char *folder = testing_folder(), *twin = testing_folder();
    pli_train_options resume = busy_options(folder, true), other = resume;
    assert_refused(gpt2, five_records(), resume, "has no " CHECKPOINT " to resume from");
    assert_ok(train(gpt2, five_records(), busy_options(folder, false), 2).status);
    assert_ok(train(gpt2, five_records(), busy_options(twin, false), 2).status);

    assert_refused(gpt2, five_records(), busy_options(folder, false), "exists: resume that run");
    assert_refused(gpt2, tiny_records(TINY_LENGTHS(9, 4, 2, 7, 5)), resume,
                   "the data was 5 records of 27 tokens");
    assert_refused(tiny_model_write((tiny_model){0}), five_records(), resume,
                   "another model: model.embed_tokens.weight was absent");
    assert_refused(twin, five_records(), resume, "another model: transformer.wte.weight was");
    tiny_model changed = {.family = "gpt2", .config = "{\"activation_function\": \"relu\"}"};
    assert_refused(tiny_model_write(changed), five_records(), resume, "config.json was");
    other.batch_size = 2;
    assert_refused(gpt2, five_records(), other, "the batch size was 1, and is now 2");
    assert_true(same_file(folder, twin, CHECKPOINT));
    assert_true(same_file(folder, twin, "model.safetensors"));

    assert_int_equal(truncate(tiny_path(folder, CHECKPOINT), 20000), 0);
    assert_refused(gpt2, five_records(), resume, CHECKPOINT);
}

static tiny_run train_adapter(const char *folder, bool resume, int stop_after) {
    pli_model *model = tiny_model_open(gpt2);
    pli_adapter_options adapter = {.size = sizeof adapter, .rank = 1, .targets = "attn.c_proj"};
    assert_ok(pli_model_add_adapter(model, &adapter));
    tiny_run run = tiny_train(model, five_records(), busy_options(folder, resume), stop_after);
    pli_model_free(model);
    return run;
}

/* Written after step 4 by the first release, and never to be written again. It also holds the
 * fingerprints, the shuffling and dropout's keys to what they were. */
TEST(a_version_1_run_resumes) {
    const char *folder = testing_folder();
    text_buffer saved = {0};
    assert_ok(file_read(TEST_DATA "/checkpoints/run_version1.safetensors", &saved));
    assert_int_equal(
        chmod(testing_write(folder, "checkpoint.safetensors", saved.bytes, saved.length), 0600), 0);
    text_free(&saved);
    assert_refused(gpt2, five_records(), busy_options(folder, false), "exists: resume that run");
    tiny_run whole = train_adapter(testing_folder(), false, 0),
             rest = train_adapter(folder, true, 0);
    assert_ok(rest.status);
    assert_int_equal(rest.count, 5);
    for (int i = 0; i < rest.count; i++)
        assert_true(fabs(rest.steps[i].loss - whole.steps[4 + i].loss) < 1e-5);

    struct stat moved;
    assert_false(holds(folder, "checkpoint.safetensors"));
    assert_true(stat(tiny_path(folder, CHECKPOINT), &moved) == 0 && (moved.st_mode & 0777) == 0600);
}

TEST(the_run_of_a_newer_release_is_refused_by_its_number) {
    static const char note[] = "{\"version\": 3}";
    const char *folder = testing_folder();
    pli_train_state *state = pli_train_state_new(NULL);
    assert_ok(pli_train_state_save(state, tiny_path(folder, "checkpoint.safetensors"), note,
                                   strlen(note)));
    pli_train_state_free(state);
    assert_int_equal(train_adapter(folder, true, 0).status, PLI_ERROR_UNSUPPORTED);
    assert_error_has("from a newer release", "version 3");
}

static int loadable_files;

static int count_loadable(const char *path, const struct stat *status, int kind,
                          struct FTW *place) {
    (void)status, (void)kind, (void)place;
    loadable_files += fnmatch("*.safetensors", path, 0) == 0;
    return 0;
}

TEST(loaders_find_only_the_weights_and_the_checkpoint_names_no_path) {
    const char *folder = testing_folder();
    assert_ok(train_adapter(folder, false, 1).status);
    assert_int_equal(nftw(folder, count_loadable, 4, 0), 0);
    assert_true(loadable_files == 1 && holds(folder, "adapter_model.safetensors"));
    char *note = pli_checkpoint_note(tiny_path(folder, CHECKPOINT), NULL);
    assert_true(note && !strchr(note, '/'));
    pli_text_free(note);

    testing_write(folder, CHECKPOINT ".12-0.partial", "", 0);
    testing_write(folder, "checkpoint.safetensors", "stale", 5);
    assert_ok(train_adapter(folder, true, 1).status);
    assert_false(holds(folder, CHECKPOINT ".12-0.partial") ||
                 holds(folder, "checkpoint.safetensors"));
}

TEST(no_other_files_are_overwritten) {
    const char *source = tiny_model_write((tiny_model){0}),
               *other = tiny_model_write((tiny_model){0});
    assert_refused(source, five_records(), TINY_OPTIONS(.folder = tiny_path(source, ".")),
                   "the model's own folder");
    assert_refused(source, five_records(), TINY_OPTIONS(.folder = other), "already holds");
    assert_refused(source, five_records(), TINY_OPTIONS(.folder = tiny_path(other, "config.json")),
                   "Not a directory");
    assert_true(same_file(source, other, "model.safetensors"));

    const char *folder = testing_folder();
    int held = open(folder, O_RDONLY);
    assert_int_equal(flock(held, LOCK_EX), 0);
    assert_refused(source, five_records(), TINY_OPTIONS(.folder = folder), "another run is saving");
    close(held);

    testing_write(folder, "model.safetensors.12-0.partial", "", 0);
    testing_write(folder, "notes.12-0.partial", "", 0);
    assert_ok(train(source, five_records(), TINY_OPTIONS(.folder = folder), 0).status);
    assert_true(holds(folder, "notes.12-0.partial") &&
                !holds(folder, "model.safetensors.12-0.partial"));
}

TEST(bad_records_are_refused_before_any_write) {
    static const char *const cases[][2] = {
        {"{\"text\": \"a\"}\n\n{\"text\": \"abcdefgh\"}",
         "set.jsonl:3: the record has 9 tokens with its EOS, more than the maximum length of 8"},
        {"{\"ids\": [1, 2]}\n{\"ids\": [1, 32]}", "set.jsonl:2: the token id 32"},
        {"{\"prompt\": \"a\"}", "set.jsonl:1: the record has a \"prompt\" but no \"completion\""},
        {"{\"messages\": []}", "has no chat template"},
        {"\n", "set.jsonl has no records"},
        {"{\"ids\": [1]}\n{\"text\": \"\"}", "set.jsonl has no targets"},
    };
    const char *folder = testing_folder();
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *path = testing_write(folder, "set.jsonl", cases[i][0], strlen(cases[i][0]));
        pli_train_options options = {.folder = tiny_path(folder, "out"), .max_length = 8};
        assert_refused(gpt2, pli_data_open(path, NULL), options, cases[i][1]);
        options.held_out = pli_data_open(path, NULL);
        assert_refused(gpt2, tiny_records(TINY_LENGTHS(3)), options, cases[i][1]);
        assert_false(holds(folder, "out"));
    }
}

TEST(the_saved_model_is_f32_still_tied_and_keeps_its_files) {
    tiny_model spec = {.dtype = PLI_BF16,
                       .head = TINY_HEAD_COPY,
                       .bare_names = true,
                       .sharded = true,
                       .config = "{\"torch_dtype\": \"bfloat16\"}",
                       .generation_config = "{\"top_k\": 3}"};
    const char *source = tiny_model_write(spec), *folder = testing_folder();
    testing_write(source, "chat_template.jinja", "{{ x }}", 7);
    pli_model *model = pli_model_load(
        source, &(pli_model_options){.size = sizeof(pli_model_options), .kv = PLI_F32});
    assert_made(model);
    assert_ok(tiny_train(model, five_records(), busy_options(folder, false), 0).status);
    pli_model *saved = pli_model_load(folder, NULL);
    assert_made(saved);
    tiny_scores trained = tiny_probe(model), loaded = tiny_probe(saved);
    assert_true(tiny_difference(&trained, &loaded) == 0);
    pli_model_free(model);
    pli_model_free(saved);

    pli_tensor_file *file = pli_tensor_file_open(tiny_path(folder, "model.safetensors"));
    pli_tensor embedding;
    assert_ok(pli_tensor_file_get(file, "model.embed_tokens.weight", &embedding));
    assert_true(embedding.dtype == PLI_F32 && pli_tensor_file_count(file) == 2 + 2 * 9);
    pli_tensor_file_free(file);
    text_buffer config = {0};
    assert_ok(file_read(tiny_path(folder, "config.json"), &config));
    assert_text_has(config.bytes, "\"torch_dtype\": \"float32\"", "\"vocab_size\": 32,");
    text_free(&config);
    static const char *const kept[] = {"tokenizer.json", "generation_config.json",
                                       "chat_template.jinja"};
    for (int i = 0; i < COUNT_OF(kept); i++) assert_true(same_file(folder, source, kept[i]));
}

static const char *start_from_scratch(const char *source, uint64_t seed) {
    pli_model_options options = {.size = sizeof options, .from_scratch = true, .seed = seed};
    pli_model *model = pli_model_load(source, &options);
    const char *folder = testing_folder();
    assert_made(model);
    assert_ok(pli_model_save(model, folder));
    pli_model_free(model);
    return folder;
}

TEST(a_model_from_scratch_needs_only_its_config_and_a_seed) {
    const char *source = tiny_model_write((tiny_model){.no_tokenizer = true});
    assert_int_equal(unlink(tiny_path(source, "model.safetensors")), 0);
    const char *first = start_from_scratch(source, 1);
    assert_true(same_file(first, start_from_scratch(source, 1), "model.safetensors"));
    assert_false(same_file(first, start_from_scratch(source, 2), "model.safetensors"));
    double loss = train(first, five_records(), TINY_OPTIONS(0), 0).steps[0].loss;
    assert_true(loss > 3.4 && loss < 3.55); /* about log(32) */
}

TEST(running_out_of_memory_is_an_error) {
    const char *source = tiny_model_write((tiny_model){0});
    pli_model *model = tiny_model_open(source);
    assert_ok(pli_model_add_adapter(model, NULL));
    for (int64_t allowed = 0;; allowed += 1 + allowed / 16) {
        pli_data *data = five_records();
        pli_train_options options = {.folder = testing_folder(), .batching = PLI_BATCHING_BUCKETS};
        mem_fail_after(allowed);
        pli_status status = tiny_train(model, data, options, 0).status;
        bool failed = mem_fail_after(-1) < 0;
        if (status != PLI_OK) assert_error_has("memory");
        if (failed) continue;
        assert_true(status == PLI_OK && allowed > 20);
        break;
    }
    pli_model_free(model);
}

static int write_model(void **state) {
    (void)state;
    gpt2 = tiny_model_write((tiny_model){.family = "gpt2"});
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_resumed_run_has_the_bits_of_an_unbroken_one),
        cmocka_unit_test(only_the_same_run_resumes),
        cmocka_unit_test(a_version_1_run_resumes),
        cmocka_unit_test(the_run_of_a_newer_release_is_refused_by_its_number),
        cmocka_unit_test(loaders_find_only_the_weights_and_the_checkpoint_names_no_path),
        cmocka_unit_test(no_other_files_are_overwritten),
        cmocka_unit_test(bad_records_are_refused_before_any_write),
        cmocka_unit_test(the_saved_model_is_f32_still_tied_and_keeps_its_files),
        cmocka_unit_test(a_model_from_scratch_needs_only_its_config_and_a_seed),
        cmocka_unit_test(running_out_of_memory_is_an_error),
    };
    return cmocka_run_group_tests(tests, write_model, NULL);
}
