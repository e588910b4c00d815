#include "model/source_values.h"

#define USUAL_BYTES (512 * KIB)
// A turned matrix that fits is read once, and not in every sweep. gpt-oss's largest has 8.4 MiB.
#define MOST_TURNED_BYTES (9 * MIB)

int64_t source_decoder_bytes(const parameter *self) {
    const tensor *source = &self->source;
    if (!tensor_is_coded(source))
        return 0;
    const int64_t section_bytes = decoder_bytes(source, tensor_section_rows(source));
    return max64(min64(section_bytes, source->turned ? MOST_TURNED_BYTES : USUAL_BYTES),
                 decoder_bytes(source, 1));
}

decoder source_decoder(const model *owner, const parameter *self, int64_t end_row, char *memory,
                       int64_t memory_bytes) {
    return decoder_begin(owner->store, &self->source,
                         self->source.turned ? self->source.rows : end_row, memory, memory_bytes);
}

bool source_values(decoder *from, const parameter *self, int64_t first_row, matrix to,
                   osp_error *error) {
    if (!self->source.turned)
        return decode_rows(from, first_row, to, error);
    const int64_t each = parameter_rows(self); // of an expert, which are its source's columns
    for (int64_t done = 0, count; done < to.rows; done += count) {
        const int64_t expert = (first_row + done) / each, within = (first_row + done) % each;
        count = min64(to.rows - done, each - within);
        if (!decode_columns(from, expert * to.columns, within, matrix_rows(to, done, count), error))
            return false;
    }
    return true;
}
