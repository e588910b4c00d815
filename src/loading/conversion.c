// Quantizing a model's weights into a file, a band of rows at a time, in bounded memory.
#include "base/quantized.h"
#include "io/reader.h"
#include "io/writer.h"
#include "loading/quantize.h"
#include "model/source_values.h"

#define XXH_INLINE_ALL // for a state on the stack
#include <xxhash.h>

#define LEAST_STREAM_BYTES (256 * KIB)
#define MOST_MEMORY_BYTES (32 * MIB)

typedef struct {
    const quantize_request *request;
    backend *device;
    const store *store;
    io_writer *writer;
    int64_t share_bytes; // for each of: reading, the source's rows, a band, and writing
    char *source, *band;
    osp_progress progress;
    XXH3_state_t *hash;
    int64_t section; // of the weight in hand
} conversion;

static int64_t tensor_disk_bytes(const tensor *whole) {
    return round_up(whole->rows * whole->stride_bytes, IO_ALIGNMENT);
}

int64_t quantize_disk_bytes(const model *whole) {
    int64_t bytes = 0;
    for (int i = 0; i < whole->parameter_count; i++)
        bytes += tensor_disk_bytes(&whole->parameters[i].quantized);
    return bytes;
}

static bool has_inputs_as_rows(const parameter *weight) {
    return weight->shape.transposed && !weight->source.turned;
}

// A source is read a block of inputs, or a panel of outputs, at a time.
static int64_t source_unit(const parameter *weight) {
    return has_inputs_as_rows(weight) ? QUANTIZED_BLOCK : QUANTIZED_PANEL;
}

static bool needs_decoder(const tensor *source) {
    return tensor_is_coded(source) || source->narrowed;
}

static dtype source_row_type(const tensor *source) {
    return needs_decoder(source) ? DTYPE_F32 : source->type;
}

static int64_t source_row_bytes(const tensor *source) {
    return source->columns * dtype_bytes(source_row_type(source));
}

int64_t quantize_least_bytes(const model *whole) {
    int64_t share = 0;
    for (int i = 0; i < whole->parameter_count; i++) {
        const parameter *each = &whole->parameters[i];
        if (each->quantized.rows)
            share = max64(max64(share, LEAST_STREAM_BYTES),
                          max64(source_unit(each) * source_row_bytes(&each->source),
                                QUANTIZED_PANEL * each->quantized.stride_bytes));
    }
    return 4 * round_up(share, PAGE_BYTES);
}

int64_t quantize_memory_bytes(const model *whole, const quantize_request *request) {
    return max64(min64(request->memory_bytes, MOST_MEMORY_BYTES), quantize_least_bytes(whole));
}

// The rows of the section in hand, in order.
typedef struct {
    io_reader *plain; // NULL for a source that needs the decoder
    decoder coded;
    arena memory; // the decoder's
    int64_t next_row;
} section_reader;

static bool open_source(const conversion *self, const tensor *source, section_reader *reader,
                        osp_error *error) {
    const int64_t rows = tensor_section_rows(source);
    const file_place home = tensor_section_home(source, self->section);
    *reader = (section_reader){.next_row = self->section * rows};
    if (!needs_decoder(source))
        return (reader->plain =
                    io_reader_over(self->request->io, home.file, home.offset,
                                   rows * source->stride_bytes, self->share_bytes, error));
    if (!arena_map(&reader->memory, self->share_bytes, error))
        return false;
    reader->coded =
        decoder_begin(self->store, source, source->rows, reader->memory.base, self->share_bytes);
    return true;
}

static void close_source(section_reader *reader) {
    io_reader_close(reader->plain);
    arena_unmap(&reader->memory);
}

// Reads as many of the next rows as fit, and at most `left`.
static bool read_source(const conversion *self, const parameter *weight, section_reader *reader,
                        int64_t left, matrix *rows, osp_error *error) {
    const tensor *source = &weight->source;
    int64_t room = round_down(self->share_bytes / source_row_bytes(source), source_unit(weight));
    *rows = matrix_dense(self->source, source_row_type(source), min64(room, left), source->columns);
    reader->next_row += rows->rows;
    return may_continue(self->request->observer, error) &&
           (reader->plain
                ? io_reader_read(reader->plain, rows->data, rows->rows * rows->stride_bytes, error)
                : decode_rows(&reader->coded, reader->next_row - rows->rows, *rows, error));
}

static bool quantize_rows(const conversion *self, const parameter *weight, matrix to, matrix from,
                          osp_error *error) {
    return self->device->ops.quantize(self->device, to, from, has_inputs_as_rows(weight)) ||
           FAIL(error, OSP_ERROR_INPUT,
                "%s: %s cannot be quantized: it holds a value that is not finite, or is beyond %d",
                io_file_path(weight->source.file), weight->shape.name, QUANTIZED_LARGEST);
}

static bool fill_band(const conversion *self, const parameter *weight, section_reader *reader,
                      matrix band, osp_error *error) {
    matrix rows;
    for (int64_t row = 0; row < band.rows; row += rows.rows)
        if (!read_source(self, weight, reader, band.rows - row, &rows, error) ||
            !quantize_rows(self, weight, matrix_rows(band, row, rows.rows), rows, error))
            return false;
    return true;
}

// The band's rows are some of the source's columns, so each band reads all of the source.
static bool fill_transposed_band(const conversion *self, const parameter *weight, int64_t first,
                                 matrix band, osp_error *error) {
    section_reader reader;
    bool done = open_source(self, &weight->source, &reader, error);
    matrix rows;
    for (int64_t column = 0; done && column < band.columns; column += rows.rows)
        done = read_source(self, weight, &reader, band.columns - column, &rows, error) &&
               quantize_rows(self, weight, quantized_columns(band, column, rows.rows),
                             matrix_columns(rows, first, band.rows), error);
    close_source(&reader);
    return done;
}

static bool append(conversion *self, int64_t bytes, osp_error *error) {
    self->progress.done += bytes;
    notify_progress(self->request->observer, self->progress);
    XXH3_64bits_update(self->hash, self->band, (size_t)bytes);
    return io_writer_append(self->writer, self->band, bytes, error);
}

static bool convert_section(conversion *self, const parameter *weight, osp_error *error) {
    const tensor *to = &weight->quantized;
    const int64_t outputs = parameter_section_outputs(weight);
    const int64_t room = round_down(self->share_bytes / to->stride_bytes, QUANTIZED_PANEL);
    const bool transposes = has_inputs_as_rows(weight);
    section_reader reader = {0};
    bool done = transposes || open_source(self, &weight->source, &reader, error);
    for (int64_t first = 0; done && first < outputs; first += room) {
        matrix band =
            quantized_matrix(self->band, to->type, min64(room, outputs - first), to->columns);
        done = (transposes ? fill_transposed_band(self, weight, first, band, error)
                           : fill_band(self, weight, &reader, band, error)) &&
               append(self, quantized_bytes(band), error);
    }
    close_source(&reader);
    return done;
}

static bool convert_weight(conversion *self, const parameter *weight, osp_error *error) {
    const tensor *to = &weight->quantized;
    bool done = true;
    for (self->section = 0; done && self->section < tensor_sections(to); self->section++)
        done = convert_section(self, weight, error);
    memset(self->band, 0, IO_ALIGNMENT);
    return done && append(self, tensor_disk_bytes(to) - to->rows * to->stride_bytes, error);
}

bool quantize_convert(const model *whole, const quantize_request *request, const buffer *header,
                      const char *path, uint64_t *checksum, osp_error *error) {
    XXH3_state_t hash;
    XXH3_64bits_reset(&hash);
    conversion self = {
        request,
        whole->device,
        whole->store,
        .share_bytes = round_down(quantize_memory_bytes(whole, request) / 4, PAGE_BYTES),
        .hash = &hash,
        .progress = {"quantizing", "bytes", .total = quantize_disk_bytes(whole)}};
    arena memory = {0};
    if (!arena_map(&memory, 2 * self.share_bytes, error))
        return false;
    self.source = arena_take(&memory, self.share_bytes, PAGE_BYTES);
    self.band = arena_take(&memory, self.share_bytes, PAGE_BYTES);
    bool done = (self.writer =
                     io_writer_open(request->io, path, (int64_t)header->size + self.progress.total,
                                    self.share_bytes, error)) &&
                io_writer_append(self.writer, header->data, (int64_t)header->size, error);
    for (int i = 0; done && i < whole->parameter_count; i++)
        if (whole->parameters[i].quantized.rows)
            done = convert_weight(&self, &whole->parameters[i], error);
    done = done && io_writer_finish(self.writer, error);
    io_writer_close(self.writer);
    arena_unmap(&memory);
    *checksum = XXH3_64bits_digest(&hash);
    return done;
}
