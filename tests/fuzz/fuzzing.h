/* What the fuzz targets share. Each fuzz_NAME.c gives one reader an input, and aborts if the reader
 * breaks a promise. libFuzzer drives it under `make fuzz`, and replay.c in other builds. */
#ifndef PLIANT_TESTS_FUZZING_H
#define PLIANT_TESTS_FUZZING_H

#include "lm/common/span.h"
#include "nn/files/checksummed_file.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_abort(#condition, __FILE__, __LINE__))
_Noreturn void fuzz_abort(const char *condition, const char *file, int line);

/* Whether a call succeeded. If not, it must have blamed its input, and said why. */
bool accepted(pli_status status);
bool made(const void *pointer);

/* Cuts the input at its first line of "---", and returns what follows, or `otherwise`. */
span second_part(span *input, span otherwise);

/* The process's one scratch file, with this text. */
const char *scratch_file(span text);

/* Reads each byte, for the sanitizer to see. */
void read_all(const pli_tensor *tensor);

/* Makes the scratch file one with a right checksum, which no mutation of bytes would find. It has
 * the tensors of `base`, unless that is NULL. Each line of `edits` sets one, as in "name i64 2x3 7
 * 8", where missing elements are 0, or removes one, as in "name". NULL if no file can hold them. */
const char *checksummed_scratch_file(const checksummed_format *format, const char *base,
                                     span edits);

#endif
