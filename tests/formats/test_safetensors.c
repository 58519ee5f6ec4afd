/* Reading sound, unusual and damaged safetensors files, and writing them. */
#include "support/testing.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/tensor.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#define FILE_NAME "model.safetensors"
#define ENTRY(name, dtype, shape, offsets) \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

static const float numbers[] = {1.5F, -2.25F, 3e-40F, 4, 5, 6, 7, 8};

/* A file with this header, whose data is the start of `numbers`. */
static const char *write_raw(const char *header, size_t data_bytes) {
    text_buffer bytes = {0};
    uint64_t length = strlen(header);
    text_append(&bytes, &length, sizeof length);
    text_add(&bytes, header);
    text_append(&bytes, numbers, data_bytes);
    const char *path = testing_write(testing_folder(), FILE_NAME, bytes.bytes, bytes.length);
    text_free(&bytes);
    return path;
}

static pli_tensor_file *open_file(const char *path) {
    pli_tensor_file *file = pli_tensor_file_open(path);
    assert_made(file);
    return file;
}

static void assert_holds(const pli_tensor_file *file, const char *name,
                         const pli_tensor *expected) {
    pli_tensor view;
    assert_ok(pli_tensor_file_get(file, name, &view));
    assert_int_equal(view.dtype, expected->dtype);
    assert_int_equal(view.rank, expected->rank);
    for (int axis = 0; axis < view.rank; axis++)
        assert_int_equal(view.shape[axis], expected->shape[axis]);
    size_t bytes = (size_t)pli_tensor_count(expected) * pli_dtype_size(expected->dtype);
    void *elements = mem_alloc(bytes);
    tensor_copy(elements, expected->dtype, expected);
    assert_memory_equal(view.data, elements, bytes);
    mem_free(elements);
}

static pli_tensor vector_of(const float *data, const int64_t *length) {
    return (pli_tensor){(void *)data, PLI_F32, 1, length, NULL};
}

static int files_beside(const char *path) {
    char *folder = strndup(path, (size_t)(strrchr(path, '/') - path));
    DIR *listing = opendir(folder);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(listing));) count += entry->d_name[0] != '.';
    closedir(listing);
    free(folder);
    return count - 1;
}

TEST(reads_tensors_in_any_header_order) {
    static const char header[] =
        "{" ENTRY("matrix", "F32", "[2,3]", "[4,28]") ",\"__metadata__\":{\"format\":\"pt\"}," //
        ENTRY("empty", "I64", "[0,5]", "[4,4]") "," ENTRY("scalar", "F32", "[]", "[0,4]") "}  ";
    pli_tensor_file *file = open_file(write_raw(header, 28));
    assert_int_equal(pli_tensor_file_count(file), 3);
    assert_string_equal(pli_tensor_file_name(file, 0), "scalar");
    assert_string_equal(pli_tensor_file_name(file, 2), "matrix");
    assert_null(pli_tensor_file_name(file, 3));
    assert_false(pli_tensor_file_has(file, "__metadata__"));
    assert_holds(file, "scalar", &(pli_tensor){(void *)numbers, PLI_F32, 0, NULL, NULL});
    assert_holds(file, "empty", &(pli_tensor){NULL, PLI_I64, 2, (int64_t[]){0, 5}, NULL});
    assert_holds(file, "matrix",
                 &(pli_tensor){(void *)(numbers + 1), PLI_F32, 2, (int64_t[]){2, 3}, NULL});
    pli_tensor view;
    assert_int_equal(pli_tensor_file_get(file, "absent", &view), PLI_ERROR_ARGUMENT);
    assert_error_has(FILE_NAME, "has no tensor absent");
    pli_tensor_file_free(file);
}

TEST(misaligned_data_keeps_its_values) {
    static const char header[] = "{" ENTRY("odd", "F32", "[8]", "[0,32]") "}";
    assert_int_equal(strlen(header) % 2, 1);
    pli_tensor_file *file = open_file(write_raw(header, sizeof numbers));
    pli_tensor view;
    assert_ok(pli_tensor_file_get(file, "odd", &view));
    assert_false(tensor_is_plain(&view));
    float copy[8];
    tensor_copy(copy, PLI_F32, &view);
    assert_memory_equal(copy, numbers, sizeof numbers);
    pli_tensor_file_free(file);
}

TEST(an_unsupported_tensor_fails_alone) {
    static const char header[] = "{" ENTRY("weight", "F32", "[1]", "[0,4]") "," //
        ENTRY("mask", "F8_E4M3", "[2,2]", "[4,8]") ","                          //
        ENTRY("future", "F3", "[5]", "[8,10]") ","                              //
        ENTRY("deep", "F16", "[1,1,1,1,1,1,1,1,1]", "[10,12]") "}";
    pli_tensor_file *file = open_file(write_raw(header, 12));
    static const char *const refusals[][2] = {
        {"mask", "F8_E4M3"}, {"future", "F3"}, {"deep", "rank 9"}};
    pli_tensor view;
    for (int i = 0; i < COUNT_OF(refusals); i++) {
        assert_true(pli_tensor_file_has(file, refusals[i][0]));
        assert_int_equal(pli_tensor_file_get(file, refusals[i][0], &view), PLI_ERROR_UNSUPPORTED);
        assert_error_has(FILE_NAME, refusals[i][0], refusals[i][1]);
    }
    assert_ok(pli_tensor_file_get(file, "weight", &view));
    pli_tensor_file_free(file);
}

TEST(a_damaged_header_is_refused_with_its_cause) {
#define FIRST ENTRY("a", "F32", "[2]", "[0,8]")
    static const struct {
        const char *header;
        size_t data_bytes;
        const char *cause;
    } cases[] = {
        {"", 0, "not a JSON object"},
        {"[]", 0, "not a JSON object"},
        {"{" FIRST, 8, "damaged header"},
        {"{" FIRST "}x", 8, "damaged header"},
        {"{\"\xff\":{}}", 0, "damaged header"},
        {"{" FIRST "," FIRST "}", 8, "duplicate"},
        {"{\"__metadata__\":[]}", 0, "__metadata__ is not an object"},
        {"{\"__metadata__\":{\"step\":3}}", 0, "step is not a string"},
        {"{\"a\":7}", 0, "tensor a has no valid dtype"},
        {"{" ENTRY("a", "F32", "[-2]", "[0,8]") "}", 8, "no valid shape"},
        {"{" ENTRY("a", "F32", "[2.0]", "[0,8]") "}", 8, "no valid shape"},
        {"{" ENTRY("a", "F32", "2", "[0,8]") "}", 8, "no valid shape"},
        {"{" ENTRY("a", "F32", "[2]", "[8,0]") "}", 8, "no valid data_offsets"},
        {"{" ENTRY("a", "F32", "[2]", "[-4,4]") "}", 8, "no valid data_offsets"},
        {"{" ENTRY("a", "F32", "[2]", "[0,8,8]") "}", 8, "no valid data_offsets"},
        {"{" ENTRY("a", "F32", "[3]", "[0,8]") "}", 8,
         "8 bytes, but its 3 elements of F32 need 12"},
        {"{" ENTRY("a", "U8", "[3]", "[0,8]") "}", 8, "3 elements of U8 need 3"},
        {"{" ENTRY("a", "F32", "[4294967296,4294967296]", "[0,0]") "}", 0, "too large"},
        {"{" ENTRY("a", "F3", "[1]", "[0,9223372036854775807]") "}", 8, "truncated"},
        {"{" FIRST "," ENTRY("b", "F32", "[2]", "[4,12]") "}", 12, "tensors a and b overlap"},
        {"{" FIRST "," ENTRY("b", "F32", "[1]", "[12,16]") "}", 16, "gap of 4 bytes"},
        {"{" FIRST "}", 12, "it has 74 bytes, but its header describes 70"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *path = write_raw(cases[i].header, cases[i].data_bytes);
        assert_null(pli_tensor_file_open(path));
        assert_int_equal(pli_last_status(), PLI_ERROR_FORMAT);
        assert_error_has(path, cases[i].cause);
    }
}

TEST(every_truncation_is_called_one) {
    text_buffer whole = {0};
    assert_ok(file_read(write_raw("{" FIRST "}", 8), &whole));
    const char *folder = testing_folder();
    for (size_t length = 0; length < whole.length; length++) {
        assert_null(pli_tensor_file_open(testing_write(folder, FILE_NAME, whole.bytes, length)));
        assert_error_has(FILE_NAME " is truncated");
    }
    text_free(&whole);
}

TEST(other_things_are_named) {
    const char *folder = testing_folder();
    assert_null(pli_tensor_file_open(folder));
    assert_error_has(folder, "a folder");
    assert_null(pli_tensor_file_open("/no/such/" FILE_NAME));
    assert_int_equal(pli_last_status(), PLI_ERROR_IO);
    assert_error_has("/no/such/" FILE_NAME, "No such file");
    static const char *const files[][2] = {
        {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
        {"<!DOCTYPE html>", "not a safetensors file"},
    };
    for (int i = 0; i < COUNT_OF(files); i++) {
        const char *path = testing_write(folder, FILE_NAME, files[i][0], strlen(files[i][0]));
        assert_null(pli_tensor_file_open(path));
        assert_error_has(path, files[i][1]);
    }
}

TEST(written_tensors_come_back_aligned) {
    enum { ROWS = 701, COLUMNS = 903 }; /* more than the writer gathers at once */
    int32_t *grid = mem_alloc(sizeof *grid * ROWS * COLUMNS);
    for (int i = 0; i < ROWS * COLUMNS; i++) grid[i] = i;
    const char *names[] = {"flags", "half", "caf\xc3\xa9 \"x\"", "empty", "turned", "back", "wide"};
    const pli_tensor tensors[] = {
        {(bool[]){true, false, true}, PLI_BOOL, 1, (int64_t[]){3}, NULL},
        {(uint16_t[]){0x3f80}, PLI_BF16, 0, NULL, NULL},
        {(double[]){0.1, -0.0}, PLI_F64, 1, (int64_t[]){2}, NULL},
        {NULL, PLI_F16, 2, (int64_t[]){4, 0}, NULL},
        {grid, PLI_I32, 3, (int64_t[]){1, COLUMNS, ROWS}, (int64_t[]){7, 1, COLUMNS}},
        {&grid[ROWS * COLUMNS - 1], PLI_I32, 1, (int64_t[]){ROWS * COLUMNS - 1}, (int64_t[]){-1}},
        {(int64_t[]){INT64_MIN, 9}, PLI_I64, 2, (int64_t[]){3, 2}, (int64_t[]){0, 1}},
    };
    const char *path = write_raw("{}", 0);
    assert_ok(pli_tensor_file_write(path, COUNT_OF(names), names, tensors));
    pli_tensor_file *file = open_file(path);
    assert_int_equal(pli_tensor_file_count(file), COUNT_OF(names));
    for (int i = 0; i < COUNT_OF(names); i++) {
        assert_holds(file, names[i], &tensors[i]);
        pli_tensor view;
        assert_ok(pli_tensor_file_get(file, names[i], &view));
        assert_true(tensor_is_plain(&view));
    }
    pli_tensor_file_free(file);
    mem_free(grid);
}

static long resident_kilobytes(void) {
    text_buffer status = {0};
    assert_ok(file_read("/proc/self/status", &status));
    assert_text_has(text_string(&status), "VmRSS:");
    long kilobytes = strtol(strstr(text_string(&status), "VmRSS:") + strlen("VmRSS:"), NULL, 10);
    text_free(&status);
    return kilobytes;
}

TEST(eviction_keeps_the_view) {
    const pli_tensor repeated = {(void *)numbers, PLI_F32, 2, (int64_t[]){1 << 19, 8},
                                 (int64_t[]){0, 1}};
    const char *path = write_raw("{}", 0);
    assert_ok(pli_tensor_file_write(path, 1, (const char *[]){"large"}, &repeated));
    pli_tensor_file *file = open_file(path);
    assert_holds(file, "large", &repeated);
    long before = resident_kilobytes();
    pli_tensor_file_evict(file, "large");
    assert_true(before - resident_kilobytes() > 12 << 10);
    assert_holds(file, "large", &repeated);
    pli_tensor_file_free(file);
}

static void assert_still_the_old_file(const char *path) {
    pli_tensor_file *file = open_file(path);
    pli_tensor old = vector_of(numbers, (int64_t[]){2});
    assert_holds(file, "a", &old);
    pli_tensor_file_free(file);
    assert_int_equal(files_beside(path), 0);
}

TEST(a_refused_write_leaves_the_old_file) {
    const char *path = write_raw("{" FIRST "}", 8);
    const int64_t length = 8;
    pli_tensor tensors[] = {vector_of(numbers, &length), vector_of(numbers, &length)};
    static const char *const refusals[][2] = {
        {"x", "x is already in use"},
        {"__metadata__", "already in use"},
        {"\xff", "UTF-8"},
        {NULL, "tensor 1 is NULL"},
    };
    for (int i = 0; i < COUNT_OF(refusals); i++) {
        const char *names[] = {"x", refusals[i][0]};
        assert_int_equal(pli_tensor_file_write(path, 2, names, tensors), PLI_ERROR_ARGUMENT);
        assert_error_has(refusals[i][1]);
        assert_still_the_old_file(path);
    }
}

TEST(a_write_that_runs_out_of_room_leaves_the_old_file) {
    const char *path = write_raw("{" FIRST "}", 8);
    const pli_tensor large = {(void *)numbers, PLI_F32, 1, (int64_t[]){1 << 20}, (int64_t[]){0}};
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    signal(SIGXFSZ, SIG_IGN);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){1 << 16, usual.rlim_max}), 0);
    pli_status status = pli_tensor_file_write(path, 1, (const char *[]){"large"}, &large);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_int_equal(status, PLI_ERROR_IO);
    assert_error_has(path, "File too large");
    assert_still_the_old_file(path);
}

TEST(each_allocation_may_fail) {
    const char *path = write_raw("{" FIRST "}", 8);
    const pli_tensor same = vector_of(numbers, (int64_t[]){2});
    for (int64_t allowed = 0;; allowed++) {
        mem_fail_after(allowed);
        pli_status status = pli_tensor_file_write(path, 1, (const char *[]){"a"}, &same);
        pli_tensor_file *file = status == PLI_OK ? pli_tensor_file_open(path) : NULL;
        bool none_failed = mem_fail_after(-1) >= 0;
        assert_int_equal(file != NULL, none_failed);
        pli_tensor_file_free(file);
        if (none_failed) break;
        assert_int_equal(pli_last_status(), PLI_ERROR_MEMORY);
        assert_still_the_old_file(path);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_tensors_in_any_header_order),
        cmocka_unit_test(misaligned_data_keeps_its_values),
        cmocka_unit_test(an_unsupported_tensor_fails_alone),
        cmocka_unit_test(a_damaged_header_is_refused_with_its_cause),
        cmocka_unit_test(every_truncation_is_called_one),
        cmocka_unit_test(other_things_are_named),
        cmocka_unit_test(written_tensors_come_back_aligned),
        cmocka_unit_test(eviction_keeps_the_view),
        cmocka_unit_test(a_refused_write_leaves_the_old_file),
        cmocka_unit_test(a_write_that_runs_out_of_room_leaves_the_old_file),
        cmocka_unit_test(each_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
