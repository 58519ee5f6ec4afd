/* npy files as NumPy writes them, and damaged ones. */
#include "support/running.h"

#include <stdio.h>
#include <string.h>

static const char *write_npy(int version, const char *header, const char *data, size_t bytes) {
    char file[512] = "\x93NUMPY";
    size_t length = strlen(header), start = version == 1 ? 10 : 12;
    file[6] = (char)version;
    file[8] = (char)length;
    snprintf(file + start, sizeof file - start, "%s", header);
    memcpy(file + start + length, data, bytes);
    return testing_write(testing_folder(), "x.npy", file, start + length + bytes);
}

static const char *read_back(rig *r, const char *path) {
    pli_tensor tensor;
    if (pli_npy_read(path, &tensor) != PLI_OK) return pli_last_error();
    const char *text = rig_show(r, tensor);
    pli_tensor_free(&tensor);
    return text;
}

#define HEADER(descr, order, shape) \
    "{'descr': " descr ", 'fortran_order': " order ", 'shape': " shape ", }  \n"

RIG_TEST(orders_versions_and_mistakes) {
    static const struct {
        int version;
        const char *header;
        size_t bytes;
        const char *wanted;
    } cases[] = {
        {1, HEADER("'<i4'", "False", "(2, 3)"), 24, "i32[2,3] 1 2 3 4 5 6"},
        {2, HEADER("'<i4'", "True", "(2, 3)"), 24, "i32[2,3] 1 3 5 2 4 6"},
        {3, HEADER("'>i4'", "False", "()"), 4, "i32 16777216"},
        {1, HEADER("'|b1'", "False", "(2L,)"), 2, "bool[2] 1 0"},
        {1, HEADER("'|u1'", "False", "(2,)"), 2, "u8[2] 1 0"},
        {1, HEADER("'>i2'", "False", "(2,)"), 4, "i16[2] 256 0"},
        {1, HEADER("'<f8'", "True", "(0, 5)"), 0, "f64[0,5]"},
        {4, HEADER("'<i4'", "False", "()"), 4, "newer npy version 4"},
        {1, HEADER("'|O'", "False", "()"), 4, "has the dtype '|O';"},
        {1, HEADER("'<f16'", "False", "()"), 16, "has the dtype '<f16';"},
        {1, HEADER("[('a', '<i4')]", "False", "()"), 4, "has the dtype"},
        {1, HEADER("'<i4'", "False", "(2, 3)"), 23, "damaged: its length"},
        {1, HEADER("'<i4'", "False", "(4611686018427387904, 4)"), 0, "damaged: its length"},
        {1, HEADER("'<i4'", "False", "(-1,)"), 4, "damaged: its shape"},
        {1, HEADER("'<i4'", "False", "(1,1,1,1,1,1,1,1,1)"), 4, "more than 8 axes"},
        {1, HEADER("'<i4'", "None", "()"), 4, "no fortran_order"},
        {1, "{'descr': '<i4', 'shape': (1", 4, "damaged: its shape"},
        {1, "", 0, "no descr"},
    };
    static const int32_t data[] = {1, 2, 3, 4, 5, 6};
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_text_has(read_back(r, write_npy(cases[i].version, cases[i].header,
                                               (const char *)data, cases[i].bytes)),
                        cases[i].wanted);
    const char *folder = testing_folder();
    assert_text_has(read_back(r, testing_write(folder, "a", "\x93NUMPY\1\0\x40\0{", 11)),
                    "ends in");
    assert_text_has(read_back(r, testing_write(folder, "a", "\x93NUMPY", 6)), "ends in");
    assert_text_has(read_back(r, testing_write(folder, "a", "PK\3\4", 4)), "such as npz");
    assert_text_has(read_back(r, testing_write(folder, "a", "", 0)), "is not an npy file");
}

RIG_TEST(what_is_written_reads_back) {
    const char *path = testing_write(testing_folder(), "y.npy", "", 0);
    pli_tensor turned = viewed(rig_counting(r, PLI_BF16, SHAPE(6)), SHAPE(3, 2), (int64_t[]){1, 3});
    assert_ok(pli_npy_write(path, &turned));
    assert_string_equal(read_back(r, path), "f32[3,2] 0 3 1 4 2 5");
    assert_ok(pli_npy_write(path, &I64(-7)));
    assert_string_equal(read_back(r, path), "i64 -7");
    for (pli_dtype dtype = PLI_I8; dtype <= PLI_U64; dtype++) {
        pli_tensor x = rig_noise(r, 1, dtype, SHAPE(5));
        assert_ok(pli_npy_write(path, &x));
        assert_string_equal(read_back(r, path), rig_show(r, x));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {ON(REFERENCE, orders_versions_and_mistakes),
                                       ON(REFERENCE, what_is_written_reads_back)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
