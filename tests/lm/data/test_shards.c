/* Folders of shards, and lists of files. */
#include "base/memory.h"
#include "base/text.h"
#include "support/entries.h"
#include "support/testing.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_FILES = 16 };

static const char *paths[MOST_FILES + 1];

/* A folder of the space-separated files, each of which holds its own name. Sets `paths`. */
static const char *folder_of(const char *names) {
    const char *folder = testing_folder();
    char list[512], text[512], *rest = list;
    snprintf(list, sizeof list, "%s", names);
    int count = 0;
    for (char *name; (name = strsep(&rest, " "));) {
        for (char *slash = name; (slash = strchr(slash, '/')); slash++) {
            snprintf(text, sizeof text, "%s/%.*s", folder, (int)(slash - name), name);
            mkdir(text, 0700);
        }
        snprintf(text, sizeof text, "\"%s\"", name);
        paths[count++] = testing_write(folder, name, text, strlen(text));
    }
    paths[count] = NULL;
    return folder;
}

static const char *rows_in_folder(const char *names, pli_data_format format) {
    return entries_of_files((const char *[]){folder_of(names), NULL},
                            (pli_data_options){.format = format});
}

TEST(a_folder_gives_its_shards_in_natural_order) {
    static const char *const cases[][2] = {
        {"p10.jsonl p2.jsonl.gz p01.jsonl", "1:'p01.jsonl' 1:'p2.jsonl.gz' 1:'p10.jsonl' "},
        {"README.md .gitattributes dataset_info.json LICENSE.txt load.py .cache/a.json "
         "data/train-00001-of-00002.json data/train-00000-of-00002.json",
         "1:'data/train-00000-of-00002.json' 1:'data/train-00001-of-00002.json' "},
        {"train/b/1.json train/a/2.json", "1:'train/a/2.json' 1:'train/b/1.json' "},
        {"state.json city.json", "1:'city.json' 1:'state.json' "},
        {"license_plates.txt", "1:'\\'license_plates.txt\\'' "},
        {"contest.json latest.json", "1:'contest.json' 1:'latest.json' "},
        {"readme.txt a.txt", "1:'\\'a.txt\\'' "}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(rows_in_folder(cases[i][0], PLI_DATA_DEFAULT), cases[i][1]);
    assert_string_equal(rows_in_folder("a.json notes.txt", PLI_DATA_JSON), "1:'a.json' ");
    assert_string_equal(rows_in_folder("part-1 _SUCCESS README a.py", PLI_DATA_JSON),
                        "1:'part-1' ");
}

TEST(a_mixed_or_partial_folder_is_refused) {
    static const char *const cases[][3] = {
        {"train.json test.json dev.json",
         "validation (dev.json), test (test.json), train (train.json)"},
        {"train/0.json test/0.json", "ambiguous", "test (test/0.json)"},
        {"train_sft-00000-of-00001.json train_gen-00000-of-00001.json", "train_gen (",
         "train_sft ("},
        {"en/train.json fr/train.json", "en/train (", "fr/train ("},
        {"a.json a_test.json", "no split (a.json)", "test (a_test.json)"},
        {"TrainData.json TestData.json", "train (TrainData", "test (TestData"},
        {"trainset.json testset.json", "train (", "test ("},
        {"a.json a_holdout.json", "test (a_holdout"},
        {"a.jsonl stats.json", "two kinds", "stats.json"},
        {"a.jsonl a.jsonl.gz", "the same data"},
        {"a-00000-of-00003.json a-00002-of-00003.json", "has 2 shards", "says 3"},
        {"README.md", "has no .jsonl"}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_text_has(rows_in_folder(cases[i][0], PLI_DATA_DEFAULT), "!", cases[i][1],
                        cases[i][2]);

    const char *folder = folder_of("a.json");
    char link[512];
    snprintf(link, sizeof link, "%s/again", folder);
    assert_int_equal(symlink(".", link), 0);
    assert_text_has(entries_of_files((const char *[]){folder, NULL}, (pli_data_options){0}),
                    "a loop");
}

TEST(named_files_keep_their_order) {
    const pli_data_options defaults = {0};
    folder_of("b.json README.md a.jsonl");
    assert_string_equal(entries_of_files(paths, defaults), "1:'b.json' 1:'a.jsonl' ");
    assert_text_has(entries_warnings(), "README.md");
    folder_of("train.json test.json");
    assert_text_has(entries_of_files(paths, defaults), "!the files are of several splits");
    assert_string_equal(entries_of_files(paths, (pli_data_options){.mix_splits = true}),
                        "1:'train.json' 1:'test.json' ");
}

TEST(each_shard_has_its_own_header_and_is_named_in_errors) {
    const char *folder = testing_folder();
    testing_write(folder, "1.csv", "id,text\n1,a", 11);
    testing_write(folder, "2.csv", "", 0);
    testing_write(folder, "3.csv", "text;id\nb;2\nc\n", 14);
    assert_text_has(
        entries_of_files((const char *[]){folder, NULL}, (pli_data_options){0}),
        "2:{'id':'1','text':'a'} 2:{'text':'b','id':'2'} !3.csv:3: the row has 1 field");
    assert_text_has(
        entries_of_files((const char *[]){folder, "absent", NULL}, (pli_data_options){0}),
        "!cannot read absent");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_folder_gives_its_shards_in_natural_order),
        cmocka_unit_test(a_mixed_or_partial_folder_is_refused),
        cmocka_unit_test(named_files_keep_their_order),
        cmocka_unit_test(each_shard_has_its_own_header_and_is_named_in_errors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
