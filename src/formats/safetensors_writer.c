#include "formats/safetensors_writer.h"

#include "base/json.h"
#include "io/reader.h"
#include "io/writer.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

struct safetensors_writer {
    io_writer *output;
    XXH3_state_t *hash;
    int64_t remaining_bytes;
};

static XXH3_state_t *hash_begin(osp_error *error) {
    XXH3_state_t *hash = XXH3_createState();
    if (hash)
        XXH3_128bits_reset(hash);
    else
        (void)FAIL_MEMORY(error);
    return hash;
}

static checksum spell(XXH128_hash_t value) {
    checksum sum;
    snprintf(sum.text, sizeof sum.text, "%016" PRIx64 "%016" PRIx64, value.high64, value.low64);
    return sum;
}

static checksum hash_result(const XXH3_state_t *hash) {
    return spell(XXH3_128bits_digest(hash));
}

static void append_quoted(buffer *header, const char *text) {
    json_object *string = json_object_new_string(text);
    json_append(header, string, JSON_C_TO_STRING_PLAIN);
    json_object_put(string);
}

// Returns the length of the data.
static int64_t format_header(const tensor_form *tensors, int tensor_count, buffer *header) {
    buffer_append(header, &(uint64_t){0}, 8);
    buffer_append_text(header, "{\"__metadata__\":{\"format\":\"pt\"");
    int64_t offset = 0;
    for (int i = 0; i < tensor_count; i++) {
        const tensor_form *form = &tensors[i];
        assert(form->dimensions == 2 || (form->dimensions == 1 && form->rows == 1));
        buffer_append_text(header, "},");
        append_quoted(header, form->name);
        buffer_format(header, ":{\"dtype\":\"%s\",\"shape\":[",
                      dtypes[form->type].in_files[NAMED_IN_SAFETENSORS]);
        if (form->dimensions == 2)
            buffer_format(header, "%" PRId64 ",", form->rows);
        buffer_format(header, "%" PRId64 "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]",
                      form->columns, offset, offset + tensor_bytes(form));
        offset += tensor_bytes(form);
    }
    buffer_append_text(header, "}}");
    // The data starts on a block, so that it is aligned in memory when it is read directly.
    buffer_format(header, "%*s", (int)(-header->size % IO_ALIGNMENT), "");
    for (int i = 0; i < 8 && !header->failed; i++)
        header->data[i] = (char)((uint64_t)(header->size - 8) >> (8 * i));
    return offset;
}

safetensors_writer *safetensors_writer_open(io_queue *queue, const char *path,
                                            const tensor_form *tensors, int tensor_count,
                                            int64_t memory_bytes, osp_error *error) {
    safetensors_writer *writer = calloc(1, sizeof *writer);
    if (!writer) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    buffer header = {0};
    writer->remaining_bytes = format_header(tensors, tensor_count, &header);
    writer->remaining_bytes += (int64_t)header.size;
    bool ok = buffer_check(&header, error) && (writer->hash = hash_begin(error)) &&
              (writer->output =
                   io_writer_open(queue, path, writer->remaining_bytes, memory_bytes, error)) &&
              safetensors_writer_append(writer, header.data, (int64_t)header.size, error);
    buffer_free(&header);
    if (ok)
        return writer;
    safetensors_writer_close(writer);
    return NULL;
}

bool safetensors_writer_append(safetensors_writer *writer, const void *data, int64_t bytes,
                               osp_error *error) {
    assert(bytes <= writer->remaining_bytes);
    writer->remaining_bytes -= bytes;
    XXH3_128bits_update(writer->hash, data, (size_t)bytes);
    return io_writer_append(writer->output, data, bytes, error);
}

bool safetensors_writer_finish(safetensors_writer *writer, checksum *sum, osp_error *error) {
    assert(!writer->remaining_bytes);
    if (sum)
        *sum = hash_result(writer->hash);
    return io_writer_finish(writer->output, error);
}

void safetensors_writer_close(safetensors_writer *writer) {
    if (!writer)
        return;
    io_writer_close(writer->output);
    XXH3_freeState(writer->hash);
    free(writer);
}

bool checksum_verify(io_queue *queue, const char *path, const char *expected, int64_t memory_bytes,
                     osp_error *error) {
    struct stat status;
    if (stat(path, &status))
        return errno == ENOENT ? FAIL(error, OSP_ERROR_INPUT, "%s is missing", path)
                               : FAIL_SYSTEM(error, "cannot open %s", path);
    XXH3_state_t *hash = hash_begin(error);
    io_reader *reader =
        hash ? io_reader_open(queue, path, 0, status.st_size, memory_bytes, error) : NULL;
    const void *data;
    int64_t bytes;
    bool ok = reader;
    while (ok && (ok = io_reader_borrow(reader, INT64_MAX, &data, &bytes, error)) && bytes)
        XXH3_128bits_update(hash, data, (size_t)bytes);
    if (ok && strcmp(hash_result(hash).text, expected) != 0)
        ok = FAIL(error, OSP_ERROR_INPUT, "%s is damaged: its checksum is %s, not %s", path,
                  hash_result(hash).text, expected);
    io_reader_close(reader);
    XXH3_freeState(hash);
    return ok;
}

checksum checksum_of_text(const buffer *text) {
    return spell(XXH3_128bits(text->data, text->size));
}

bool checksum_of_file(int descriptor, const char *name, checksum *sum, osp_error *error) {
    XXH3_state_t *hash = hash_begin(error);
    if (!hash)
        return false;
    char piece[32 << 10];
    ssize_t bytes;
    off_t done = 0;
    while ((bytes = pread(descriptor, piece, sizeof piece, done)) > 0 ||
           (bytes && errno == EINTR)) {
        size_t count = bytes > 0 ? (size_t)bytes : 0;
        XXH3_128bits_update(hash, piece, count);
        done += (off_t)count;
    }
    bool ok = !bytes || FAIL_SYSTEM(error, "cannot read %s", name);
    (void)posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    *sum = hash_result(hash);
    XXH3_freeState(hash);
    return ok;
}
