/* Reads a descriptor, through zlib or libzstd if its first bytes are their magic number. */
#include "lm/data/readers/bytes.h"

#include "base/error.h"

#include <errno.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

enum { MAGIC_BYTES = 4, GZIP_WINDOW = 16 + MAX_WBITS, ZSTD_LONGEST_WINDOW_LOG = 31 };

static pli_status fill_block(byte_stream *stream) {
    if (stream->start == stream->end) stream->start = stream->end = 0;
    ssize_t count =
        read(stream->descriptor, stream->block + stream->end, BLOCK_BYTES - stream->end);
    if (count < 0) return FAIL(PLI_ERROR_IO, "cannot read: %s", strerror(errno));
    stream->end += (size_t)count;
    stream->at_end = count == 0;
    return PLI_OK;
}

static pli_status begin(byte_stream *stream) {
    while (!stream->at_end && stream->end < MAGIC_BYTES &&
           !memchr(stream->block, '\n', stream->end))
        TRY(fill_block(stream));
    stream->begun = true;
    span head = {stream->block, stream->end};
    /* pzstd starts with a skippable frame. */
    if (span_starts_with(head, span_of("\x28\xB5\x2F\xFD")) ||
        span_starts_with(head, span_of("\x50\x2A\x4D\x18"))) {
        if (!(stream->zstd = ZSTD_createDCtx())) return mem_fail(BLOCK_BYTES);
        ZSTD_DCtx_setParameter(stream->zstd, ZSTD_d_windowLogMax, ZSTD_LONGEST_WINDOW_LOG);
    } else if (span_starts_with(head, span_of("\x1F\x8B"))) {
        if (!(stream->gzip = mem_zeroed(1, sizeof *stream->gzip))) return PLI_ERROR_MEMORY;
        if (inflateInit2(stream->gzip, GZIP_WINDOW) != Z_OK) return mem_fail(BLOCK_BYTES);
    }
    return PLI_OK;
}

static pli_status decompress_gzip(byte_stream *stream, char *out, size_t room, size_t *count) {
    z_stream *gzip = stream->gzip;
    if (!stream->mid_member) {
        /* Zeros may pad a member. */
        while (stream->start < stream->end && !stream->block[stream->start]) stream->start++;
        if (stream->start == stream->end) return PLI_OK;
        inflateReset(gzip);
    }
    gzip->next_in = (Bytef *)stream->block + stream->start;
    gzip->avail_in = (uInt)(stream->end - stream->start);
    gzip->next_out = (Bytef *)out;
    gzip->avail_out = (uInt)room;
    int result = inflate(gzip, Z_NO_FLUSH);
    stream->start = stream->end - gzip->avail_in;
    stream->mid_member = result != Z_STREAM_END;
    if (result == Z_MEM_ERROR) return mem_fail(BLOCK_BYTES);
    if (result != Z_OK && result != Z_STREAM_END && result != Z_BUF_ERROR)
        return FAIL(PLI_ERROR_FORMAT, "the gzip data is damaged: %s",
                    gzip->msg ? gzip->msg : zError(result));
    *count = room - gzip->avail_out;
    return PLI_OK;
}

static pli_status decompress_zstd(byte_stream *stream, void *out, size_t room, size_t *count) {
    if (!stream->mid_member && stream->start == stream->end) return PLI_OK;
    ZSTD_inBuffer input = {stream->block, stream->end, stream->start};
    ZSTD_outBuffer output = {out, room, 0};
    size_t result = ZSTD_decompressStream(stream->zstd, &output, &input);
    if (ZSTD_getErrorCode(result) == ZSTD_error_memory_allocation) return mem_fail(BLOCK_BYTES);
    if (ZSTD_isError(result))
        return FAIL(PLI_ERROR_FORMAT, "the zstd data is damaged: %s", ZSTD_getErrorName(result));
    stream->start = input.pos;
    stream->mid_member = result != 0;
    *count = output.pos;
    return PLI_OK;
}

static pli_status copy(byte_stream *stream, char *out, size_t room, size_t *count) {
    *count = stream->end - stream->start < room ? stream->end - stream->start : room;
    memcpy(out, stream->block + stream->start, *count);
    stream->start += *count;
    return PLI_OK;
}

pli_status bytes_read(byte_stream *stream, char *out, size_t room, size_t *count) {
    *count = 0;
    if (!stream->begun) TRY(begin(stream));
    for (;;) {
        TRY(stream->gzip   ? decompress_gzip(stream, out, room, count)
            : stream->zstd ? decompress_zstd(stream, out, room, count)
                           : copy(stream, out, room, count));
        if (*count) return PLI_OK;
        if (stream->start < stream->end) continue;
        if (stream->at_end) break;
        TRY(fill_block(stream));
    }
    if (!stream->mid_member) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "the %s data ends too soon: is the file cut short?",
                stream->gzip ? "gzip" : "zstd");
}

void bytes_free(byte_stream *stream) {
    if (stream->gzip) inflateEnd(stream->gzip);
    mem_free(stream->gzip);
    ZSTD_freeDCtx(stream->zstd);
}
