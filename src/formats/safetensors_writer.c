#include "formats/safetensors_writer.h"

#include "base/json.h"
#include "io/writer.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

struct safetensors_writer {
    io_writer *output;
    XXH3_state_t *hash;
    int64_t remaining_bytes;
};

static void append_quoted(buffer *header, const char *text) {
    json_object *string = json_object_new_string(text);
    json_append(header, string, JSON_C_TO_STRING_PLAIN);
    json_object_put(string);
}

static void append_layout(buffer *header, const tensor_form *form) {
    if (form->layout) {
        buffer_append_text(header, form->layout);
        return;
    }
    assert(!tensor_needs_layout(form));
    buffer_format(header, "\"dtype\":\"%s\",\"shape\":[",
                  dtypes[form->type].in_files[NAMED_IN_SAFETENSORS]);
    if (form->leading)
        buffer_format(header, "%" PRId64 ",", form->leading);
    if (form->dimensions > 1)
        buffer_format(header, "%" PRId64 ",",
                      form->leading ? form->rows / form->leading : form->rows);
    buffer_format(header, "%" PRId64 "]", form->columns);
}

// Returns the length of the data.
static int64_t format_header(const tensor_form *tensors, int tensor_count, buffer *header) {
    buffer_append(header, &(uint64_t){0}, 8);
    buffer_append_text(header, "{\"__metadata__\":{\"format\":\"pt\"");
    int64_t offset = 0;
    for (int i = 0; i < tensor_count; i++) {
        const tensor_form *form = &tensors[i];
        buffer_append_text(header, "},");
        append_quoted(header, form->name);
        buffer_append_text(header, ":{");
        append_layout(header, form);
        buffer_format(header, ",\"data_offsets\":[%" PRId64 ",%" PRId64 "]", offset,
                      offset + tensor_bytes(form));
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
    bool ok = buffer_check(&header, error) && (writer->hash = checksum_begin(error)) &&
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
        *sum = checksum_result(writer->hash);
    return io_writer_finish(writer->output, error);
}

void safetensors_writer_close(safetensors_writer *writer) {
    if (!writer)
        return;
    io_writer_close(writer->output);
    XXH3_freeState(writer->hash);
    free(writer);
}
