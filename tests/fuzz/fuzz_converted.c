/* The weights of a converted model. The input edits the part of the stored one. */
#include "base/file.h"
#include "fuzz/fuzzing.h"
#include "lm/load/packed_file.h"
#include "pliant_lm.h"

#define STORED TEST_DATA "/converted/version1/"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    const char *path =
        checksummed_scratch_file(&(checksummed_format){"", "pliant/version", 1},
                                 STORED PACKED_FIRST_PART, (span){(const char *)bytes, length});
    if (!path) return 0;
    text_buffer config = {0}, part = {0};
    REQUIRE(file_read(STORED "config.json", &config) == PLI_OK && file_read(path, &part) == PLI_OK);
    const pli_file files[] = {{"config.json", config.bytes, config.length},
                              {PACKED_FIRST_PART, part.bytes, part.length}};
    pli_model_options options = {
        .size = sizeof options, .threads = 1, .files = files, .file_count = 2};
    pli_model *model = pli_model_load("converted", &options);
    pli_model_info info = {.size = sizeof info};
    if (model)
        REQUIRE(pli_model_get_info(model, &info) == PLI_OK &&
                info.quantization == PLI_QUANTIZATION_INT4);
    else /* the input may claim more parts than there are */
        REQUIRE(length > 0 && (pli_last_status() == PLI_ERROR_IO || !made(model)));
    pli_model_free(model);
    text_free(&config);
    text_free(&part);
    return 0;
}
