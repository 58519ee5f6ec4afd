/* npy: what is accepted can be written, and reads back the same. */
#include "fuzz/fuzzing.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    const char *path = scratch_file((span){(const char *)bytes, length});
    pli_tensor array, again;
    if (!accepted(pli_npy_read(path, &array))) return 0;
    REQUIRE(pli_npy_write(path, &array) == PLI_OK && pli_npy_read(path, &again) == PLI_OK);
    REQUIRE(again.dtype == array.dtype && again.rank == array.rank);
    for (int axis = 0; axis < array.rank; axis++) REQUIRE(again.shape[axis] == array.shape[axis]);
    REQUIRE(named_tensor_hash("", &again) == named_tensor_hash("", &array));
    pli_tensor_free(&array);
    pli_tensor_free(&again);
    return 0;
}
