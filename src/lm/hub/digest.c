/* Nettle's SHA-1 and SHA-256, as hexadecimal text. */
#include "lm/hub/digest.h"

#include <inttypes.h>
#include <nettle/version.h>
#include <stdio.h>
#include <string.h>

static digest begin(const struct nettle_hash *algorithm) {
    digest hash = {.algorithm = algorithm};
    algorithm->init(&hash.state);
    return hash;
}

digest digest_sha256(void) { return begin(&nettle_sha256); }

digest digest_git_blob(int64_t size) {
    digest hash = begin(&nettle_sha1);
    char prefix[32];
    snprintf(prefix, sizeof prefix, "blob %" PRId64, size);
    digest_add(&hash, prefix, strlen(prefix) + 1);
    return hash;
}

void digest_add(digest *hash, const void *bytes, size_t length) {
    hash->algorithm->update(&hash->state, length, bytes);
}

void digest_finish(digest *hash, char hex[static SHA256_DIGITS + 1]) {
    uint8_t bytes[SHA256_DIGEST_SIZE];
#if NETTLE_VERSION_MAJOR >= 4
    hash->algorithm->digest(&hash->state, bytes);
#else
    hash->algorithm->digest(&hash->state, hash->algorithm->digest_size, bytes);
#endif
    for (size_t i = 0; i < hash->algorithm->digest_size; i++)
        snprintf(hex + 2 * i, 3, "%02x", bytes[i]);
}
