#include "io/decompressor.h"

#include "base/sizes.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

enum {
    GZIP_MEMORY_BYTES = 48 * 1024, // a window of 32 KiB, and the tables
    GZIP_ONLY = 16,                // added to zlib's window bits
    USUAL_WINDOW_LOG = 27,         // of `zstd --long`
    MOST_WINDOW_LOG = 31,
};

struct decompressor {
    compression kind;
    int64_t limit_bytes, memory_bytes;
    bool within_member, padded;
    z_stream gzip;
    ZSTD_DCtx *zstd;
    int window_log; // the largest that zstd accepts
};

compression compression_of(const char *start, size_t bytes) {
    if (bytes >= 2 && !memcmp(start, "\x1f\x8b", 2))
        return COMPRESSION_GZIP;
    if (bytes < COMPRESSION_MAGIC_BYTES)
        return COMPRESSION_NONE;
    const bool skippable = (*start & 0xf0) == 0x50 && !memcmp(start + 1, "\x2a\x4d\x18", 3);
    return skippable || !memcmp(start, "\x28\xb5\x2f\xfd", 4) ? COMPRESSION_ZSTD : COMPRESSION_NONE;
}

size_t compression_suffix_bytes(const char *path) {
    static const char *const suffixes[] = {".gz", ".gzip", ".zst", ".zstd"};
    const char *dot = strrchr(path, '.');
    for (int i = 0; dot && i < COUNT_OF(suffixes); i++)
        if (!strcasecmp(dot, suffixes[i]))
            return strlen(dot);
    return 0;
}

static const char *name_of(const decompressor *self) {
    return self->kind == COMPRESSION_GZIP ? "gzip" : "zstd";
}

static bool refuse_damage(const decompressor *self, const char *cause, osp_error *error) {
    return FAIL(error, OSP_ERROR_INPUT, "the %s data is damaged (%s)", name_of(self), cause);
}

static bool charge(decompressor *self, int64_t bytes, osp_error *error) {
    self->memory_bytes = max64(self->memory_bytes, bytes);
    return bytes <= self->limit_bytes ||
           FAIL(error, OSP_ERROR_BUDGET,
                "unpacking its %s data takes at least %s, and the budget leaves %s; unpack the "
                "file, or raise --memory",
                name_of(self), size_format(bytes).text,
                size_format(max64(self->limit_bytes, 0)).text);
}

static bool run_gzip(decompressor *self, byte_window *input, byte_window *output,
                     osp_error *error) {
    z_stream *stream = &self->gzip;
    if (!self->within_member) {
        // As gzip does, pass over the zeros that fill a last block.
        for (; input->used_bytes < input->bytes && !input->data[input->used_bytes];
             input->used_bytes++)
            self->padded = true;
        if (input->used_bytes == input->bytes)
            return true;
        if (self->padded)
            return refuse_damage(self, "zeros between two members", error);
        inflateReset(stream);
    }
    stream->next_in = (Bytef *)input->data + input->used_bytes;
    stream->avail_in = (uInt)(input->bytes - input->used_bytes);
    stream->next_out = (Bytef *)output->data + output->used_bytes;
    stream->avail_out = (uInt)(output->bytes - output->used_bytes);
    const int status = inflate(stream, Z_NO_FLUSH);
    input->used_bytes = input->bytes - stream->avail_in;
    output->used_bytes = output->bytes - stream->avail_out;
    self->within_member = status != Z_STREAM_END;
    if (status == Z_MEM_ERROR)
        return FAIL_MEMORY(error);
    return status == Z_OK || status == Z_STREAM_END || status == Z_BUF_ERROR ||
           refuse_damage(self, stream->msg ? stream->msg : zError(status), error);
}

// zstd allocates a frame's window as the frame begins, but its pages become resident only as they
// are filled. So it is soon enough to refuse a window after the call that made it.
static bool run_zstd(decompressor *self, byte_window *input, byte_window *output,
                     osp_error *error) {
    if (!self->within_member && input->used_bytes == input->bytes)
        return true;
    ZSTD_inBuffer from = {input->data, input->bytes, input->used_bytes};
    ZSTD_outBuffer to = {output->data, output->bytes, output->used_bytes};
    const size_t result = ZSTD_decompressStream(self->zstd, &to, &from);
    input->used_bytes = from.pos;
    output->used_bytes = to.pos;
    self->within_member = result != 0;
    const ZSTD_ErrorCode code = ZSTD_getErrorCode(result);
    if (code == ZSTD_error_memory_allocation)
        return FAIL_MEMORY(error);
    if (code == ZSTD_error_frameParameter_windowTooLarge &&
        !charge(self, ((int64_t)1 << self->window_log) + 1, error))
        return false;
    return code ? refuse_damage(self, ZSTD_getErrorName(result), error)
                : charge(self, (int64_t)ZSTD_sizeof_DCtx(self->zstd), error);
}

static bool open_zstd(decompressor *self, osp_error *error) {
    self->window_log = USUAL_WINDOW_LOG;
    while (self->window_log < MOST_WINDOW_LOG && (int64_t)1 << self->window_log < self->limit_bytes)
        self->window_log++;
    if (!(self->zstd = ZSTD_createDCtx()))
        return FAIL_MEMORY(error);
    ZSTD_DCtx_setParameter(self->zstd, ZSTD_d_windowLogMax, self->window_log);
    return true;
}

static bool open_gzip(decompressor *self, osp_error *error) {
    self->memory_bytes = GZIP_MEMORY_BYTES;
    return inflateInit2(&self->gzip, MAX_WBITS + GZIP_ONLY) == Z_OK || FAIL_MEMORY(error);
}

decompressor *decompressor_open(compression kind, int64_t limit_bytes, osp_error *error) {
    decompressor *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->kind = kind;
    self->limit_bytes = limit_bytes;
    if ((kind == COMPRESSION_GZIP ? open_gzip : open_zstd)(self, error))
        return self;
    decompressor_close(self);
    return NULL;
}

void decompressor_close(decompressor *self) {
    if (!self)
        return;
    inflateEnd(&self->gzip); // which ignores a stream that has not begun
    ZSTD_freeDCtx(self->zstd);
    free(self);
}

bool decompressor_run(decompressor *self, byte_window *input, byte_window *output,
                      osp_error *error) {
    return (self->kind == COMPRESSION_GZIP ? run_gzip : run_zstd)(self, input, output, error);
}

bool decompressor_finish(const decompressor *self, osp_error *error) {
    return !self->within_member ||
           FAIL(error, OSP_ERROR_INPUT, "the %s data is truncated", name_of(self));
}

int64_t decompressor_memory_bytes(const decompressor *self) {
    return self->memory_bytes;
}
