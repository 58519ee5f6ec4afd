/* The hashes by which the hub names its files. */
#ifndef PLIANT_LM_HUB_DIGEST_H
#define PLIANT_LM_HUB_DIGEST_H

#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>

enum { SHA1_DIGITS = 2 * SHA1_DIGEST_SIZE, SHA256_DIGITS = 2 * SHA256_DIGEST_SIZE };

typedef struct {
    const struct nettle_hash *algorithm;
    union {
        struct sha1_ctx sha1;
        struct sha256_ctx sha256;
    } state;
} digest;

digest digest_sha256(void);

/* The SHA-1 that git gives a file of `size` bytes. */
digest digest_git_blob(int64_t size);

void digest_add(digest *hash, const void *bytes, size_t length);
void digest_finish(digest *hash, char hex[static SHA256_DIGITS + 1]);

#endif
