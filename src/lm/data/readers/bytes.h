/* The bytes of a file or a pipe, decompressed if they are gzip or zstd. */
#ifndef PLIANT_LM_DATA_READERS_BYTES_H
#define PLIANT_LM_DATA_READERS_BYTES_H

#include "lm/common/span.h"

enum { BLOCK_BYTES = 16384 };

/* Starts as {descriptor}. It never reads ahead, since a pipe may block. */
typedef struct {
    int descriptor;
    bool begun, at_end;
    struct z_stream_s *gzip;
    struct ZSTD_DCtx_s *zstd;
    bool mid_member;   /* A gzip member or a zstd frame is unfinished. */
    size_t start, end; /* of the bytes in `block` that are not yet used */
    char block[BLOCK_BYTES];
} byte_stream;

/* *count is 0 only at the end. Compressed data that is cut short or damaged is an error. */
pli_status bytes_read(byte_stream *stream, char *out, size_t room, size_t *count);

/* Leaves the descriptor open. */
void bytes_free(byte_stream *stream);

#endif
