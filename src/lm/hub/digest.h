/* SHA-1 and SHA-256 (FIPS 180-4), by which the hub names its files. */
#ifndef PLIANT_LM_HUB_DIGEST_H
#define PLIANT_LM_HUB_DIGEST_H

#include <stddef.h>
#include <stdint.h>

enum { DIGEST_BLOCK_BYTES = 64, SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

typedef struct {
    void (*compress)(uint32_t *state, const uint8_t *block);
    uint32_t state[8];
    int state_words;
    uint64_t length;
    uint8_t pending[DIGEST_BLOCK_BYTES];
} digest;

digest digest_sha1(void);
digest digest_sha256(void);

/* The SHA-1 that git gives a file of `size` bytes. */
digest digest_git_blob(int64_t size);

void digest_add(digest *hash, const void *bytes, size_t length);
void digest_finish(digest *hash, char hex[static SHA256_DIGITS + 1]);

#endif
