/* cmocka, and assertions on Pliant's statuses and messages. */
#ifndef PLIANT_TESTS_TESTING_H
#define PLIANT_TESTS_TESTING_H

#include "pliant.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define TEST(name) static void name(void **cmocka_state __attribute__((unused)))

#define assert_ok(call) testing_ok((call) == PLI_OK, __FILE__, __LINE__)
#define assert_made(pointer) testing_ok((pointer) != NULL, __FILE__, __LINE__)

/* The latest error contains each of the given strings. */
#define assert_error_has(...) \
    testing_contains(pli_last_error(), (const char *[]){__VA_ARGS__, NULL}, __FILE__, __LINE__)
#define assert_text_has(string, ...) \
    testing_contains(string, (const char *[]){__VA_ARGS__, NULL}, __FILE__, __LINE__)

void testing_ok(bool ok, const char *file, int line);
void testing_contains(const char *string, const char *const *parts, const char *file, int line);

/* Whether native programs go to the CUDA device: see tests/cuda/CMakeLists.txt. */
bool testing_on_gpu(void);

/* A new folder, removed with its contents when the test program ends. */
const char *testing_folder(void);

/* Writes bytes to FOLDER/NAME, and returns that path, valid until the program ends. */
const char *testing_write(const char *folder, const char *name, const void *bytes, size_t length);

#endif
