/* The two compression functions, and the padding that they share. */
#include "lm/hub/digest.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { BLOCK_WORDS = 16, LENGTH_BYTES = 8 };

static uint32_t rotate_right(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }
static uint32_t rotate_left(uint32_t x, int bits) { return rotate_right(x, 32 - bits); }
static uint32_t choose(uint32_t x, uint32_t y, uint32_t z) { return z ^ (x & (y ^ z)); }
static uint32_t majority(uint32_t x, uint32_t y, uint32_t z) { return (x & y) | (z & (x | y)); }

static void load_big_endian(uint32_t *words, const uint8_t *block) {
    for (int i = 0; i < BLOCK_WORDS; i++, block += 4)
        words[i] = (uint32_t)block[0] << 24 | (uint32_t)block[1] << 16 | (uint32_t)block[2] << 8 |
                   block[3];
}

static void compress_sha1(uint32_t *state, const uint8_t *block) {
    static const uint32_t constants[] = {0x5a827999, 0x6ed9eba1, 0x8f1bbcdc, 0xca62c1d6};
    uint32_t w[80];
    load_big_endian(w, block);
    uint32_t a = state[0], b = state[1], c = state[2], d = state[3], e = state[4];
    for (int t = 0; t < 80; t++) {
        if (t >= BLOCK_WORDS) w[t] = rotate_left(w[t - 3] ^ w[t - 8] ^ w[t - 14] ^ w[t - 16], 1);
        int stage = t / 20;
        uint32_t mixed = stage == 0 ? choose(b, c, d) : stage == 2 ? majority(b, c, d) : b ^ c ^ d;
        uint32_t next = rotate_left(a, 5) + mixed + e + constants[stage] + w[t];
        e = d, d = c, c = rotate_left(b, 30), b = a, a = next;
    }
    state[0] += a, state[1] += b, state[2] += c, state[3] += d, state[4] += e;
}

static void compress_sha256(uint32_t *state, const uint8_t *block) {
    /* The fractional parts of the cube roots of the first 64 primes. */
    static const uint32_t constants[] = {
        0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4,
        0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe,
        0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f,
        0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7,
        0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc,
        0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
        0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116,
        0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
        0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
        0xc67178f2,
    };
    uint32_t w[64];
    load_big_endian(w, block);
    uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
    uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
#pragma GCC unroll 64
    for (int t = 0; t < 64; t++) {
        if (t >= BLOCK_WORDS) {
            uint32_t far = w[t - 15], near = w[t - 2];
            w[t] = w[t - 16] + (rotate_right(far, 7) ^ rotate_right(far, 18) ^ far >> 3) +
                   w[t - 7] + (rotate_right(near, 17) ^ rotate_right(near, 19) ^ near >> 10);
        }
        uint32_t from_e = h + (rotate_right(e, 6) ^ rotate_right(e, 11) ^ rotate_right(e, 25)) +
                          choose(e, f, g) + constants[t] + w[t];
        uint32_t from_a =
            (rotate_right(a, 2) ^ rotate_right(a, 13) ^ rotate_right(a, 22)) + majority(a, b, c);
        h = g, g = f, f = e, e = d + from_e, d = c, c = b, b = a, a = from_e + from_a;
    }
    state[0] += a, state[1] += b, state[2] += c, state[3] += d;
    state[4] += e, state[5] += f, state[6] += g, state[7] += h;
}

digest digest_sha1(void) {
    return (digest){.compress = compress_sha1,
                    .state = {0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0},
                    .state_words = 5};
}

digest digest_sha256(void) {
    return (digest){.compress = compress_sha256,
                    .state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f,
                              0x9b05688c, 0x1f83d9ab, 0x5be0cd19},
                    .state_words = 8};
}

digest digest_git_blob(int64_t size) {
    digest hash = digest_sha1();
    char prefix[32];
    snprintf(prefix, sizeof prefix, "blob %" PRId64, size);
    digest_add(&hash, prefix, strlen(prefix) + 1);
    return hash;
}

void digest_add(digest *hash, const void *bytes, size_t length) {
    for (const uint8_t *next = bytes; length > 0;) {
        size_t held = hash->length % DIGEST_BLOCK_BYTES, room = DIGEST_BLOCK_BYTES - held;
        size_t taken = length < room ? length : room;
        if (taken == DIGEST_BLOCK_BYTES) {
            hash->compress(hash->state, next);
        } else {
            memcpy(hash->pending + held, next, taken);
            if (taken == room) hash->compress(hash->state, hash->pending);
        }
        hash->length += taken;
        next += taken;
        length -= taken;
    }
}

void digest_finish(digest *hash, char hex[static SHA256_DIGITS + 1]) {
    uint64_t bits = hash->length * 8;
    digest_add(hash, "\x80", 1);
    while (hash->length % DIGEST_BLOCK_BYTES != DIGEST_BLOCK_BYTES - LENGTH_BYTES)
        digest_add(hash, "", 1);
    for (int shift = 56; shift >= 0; shift -= 8)
        digest_add(hash, &(uint8_t){(uint8_t)(bits >> shift)}, 1);
    for (int i = 0; i < hash->state_words; i++, hex += 8)
        snprintf(hex, 9, "%08" PRIx32, hash->state[i]);
}
