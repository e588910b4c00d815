#include "formats/tensor_comparison.h"

#include "base/sizes.h"
#include "io/reader.h"

enum { PIECE_ELEMENTS = 2048 };

typedef struct {
    io_reader *reader;
    dtype type;
    char piece[PIECE_ELEMENTS * sizeof(float)];
} side;

static bool open_side(side *self, io_queue *queue, open_tensor from, int64_t memory_bytes,
                      osp_error *error) {
    self->type = from.stored->form.type;
    return (self->reader = io_reader_over(queue, from.file, from.stored->offset,
                                          tensor_bytes(&from.stored->form), memory_bytes, error));
}

static bool read_piece(side *self, int64_t count, osp_error *error) {
    return io_reader_read(self->reader, self->piece, count * dtype_bytes(self->type), error);
}

static float value_at(const side *self, int64_t i) {
    return number_load(self->piece + i * dtype_bytes(self->type), self->type);
}

static bool pieces_are_equal(const side *one, const side *other, int64_t count) {
    if (one->type == other->type &&
        !memcmp(one->piece, other->piece, (size_t)(count * dtype_bytes(one->type))))
        return true;
    for (int64_t i = 0; i < count; i++)
        if (value_at(one, i) != value_at(other, i))
            return false;
    return true;
}

bool tensors_compare(io_queue *queue, open_tensor one, open_tensor other, int64_t spare_bytes,
                     const osp_observer *observer, bool *equal, osp_error *error) {
    const tensor_form *form = &one.stored->form;
    *equal = true;
    if (one.file == other.file && one.stored->offset == other.stored->offset &&
        form->type == other.stored->form.type)
        return true; // torch.save stores tied tensors once
    int64_t memory_bytes = max64(min64(spare_bytes / 2, 4 * MIB), MIB / 2);
    side left = {0}, right = {0};
    bool done = open_side(&left, queue, one, memory_bytes, error) &&
                open_side(&right, queue, other, memory_bytes, error);
    for (int64_t rest = form->rows * form->columns; done && *equal && rest > 0;
         rest -= PIECE_ELEMENTS) {
        int64_t count = min64(rest, PIECE_ELEMENTS);
        bool asks = rest % (16 * MIB) < PIECE_ELEMENTS; // seldom, as the observer may be slow
        done = (!asks || may_continue(observer, error)) && read_piece(&left, count, error) &&
               read_piece(&right, count, error);
        *equal = done && pieces_are_equal(&left, &right, count);
    }
    io_reader_close(left.reader);
    io_reader_close(right.reader);
    return done;
}
