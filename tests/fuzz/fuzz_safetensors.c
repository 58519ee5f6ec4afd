/* safetensors: no view of an accepted file reaches outside it. */
#include "fuzz/fuzzing.h"

static void open_and_read(const char *bytes, size_t length) {
    pli_tensor_file *file = pli_tensor_file_open_bytes("input", bytes, length);
    if (!made(file)) return;
    for (int i = 0; i < pli_tensor_file_count(file); i++) {
        pli_tensor view;
        const char *name = pli_tensor_file_name(file, i);
        REQUIRE(pli_tensor_file_has(file, name));
        if (accepted(pli_tensor_file_get(file, name, &view))) read_all(&view);
    }
    pli_tensor_file_free(file);
}

/* An input in two parts is a header and the data, and gets the right length before them. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    span header = {(const char *)bytes, length}, data = second_part(&header, (span){0});
    if (!data.bytes) {
        open_and_read(header.bytes, length);
        return 0;
    }
    uint64_t header_length = header.length;
    size_t total = sizeof header_length + header.length + data.length;
    char *file = mem_alloc(total), *end = mempcpy(file, &header_length, sizeof header_length);
    memcpy(mempcpy(end, header.bytes, header.length), data.bytes, data.length);
    open_and_read(file, total);
    mem_free(file);
    return 0;
}
