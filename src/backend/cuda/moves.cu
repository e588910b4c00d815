// Small copies and fills. They wait in a list, and one launch makes them all before the next call.
//
// A launch takes the host longer than such a move takes the card. And a card has one copy engine
// for each direction, on which they would wait behind the tiles; so this kernel reads and writes
// pinned memory itself.
#include "backend/cuda/kernels.cuh"

enum { MOVE_THREADS = 128 };

// A thread takes VECTOR_BYTES of one row.
static __global__ void move_kernel(const __grid_constant__ cuda_moves list) {
    int index = 0;
    while (list.each[index].end_block <= (int)blockIdx.x)
        index++;
    const cuda_move &move = list.each[index];
    const int block = (int)blockIdx.x - (index ? list.each[index - 1].end_block : 0);
    const int piece = block * MOVE_THREADS + (int)threadIdx.x;
    const int in_row = (int)divide_up(move.row_bytes, VECTOR_BYTES);
    const int64_t row = piece / in_row, offset = piece % in_row * VECTOR_BYTES;
    if (row >= move.rows)
        return;
    char *to = move.to + row * move.to_stride + offset;
    const char *from = move.from ? move.from + row * move.from_stride + offset : nullptr;
    const int bytes = (int)min64(move.row_bytes - offset, VECTOR_BYTES);
    if (bytes == VECTOR_BYTES && ((uintptr_t)to | (uintptr_t)from) % VECTOR_BYTES == 0)
        *(uint4 *)to = from ? *(const uint4 *)from : uint4{move.even_words, 0, move.even_words, 0};
    else
        for (int i = 0; i < bytes; i++)
            to[i] = from ? from[i] : (char)((uint64_t)move.even_words >> i % 8 * 8);
}

void cuda_send_moves(cuda_backend *self) {
    const cuda_moves list = self->moves;
    self->moves = {};
    launch(&self->card.base, move_kernel, dim3(list.each[list.count - 1].end_block),
           dim3(MOVE_THREADS), list);
}

// From the first byte that one side of a move touches to the last.
struct extent {
    uintptr_t start, end;

    extent(const cuda_move &move, const char *side, int64_t stride)
        : start((uintptr_t)side),
          end(side ? start + (move.rows - 1) * stride + move.row_bytes : 0) {
    }
    bool overlaps(extent other) const {
        return start < other.end && other.start < end;
    }
};

static bool must_follow(const cuda_move &late, const cuda_move &early) {
    const extent writes(late, late.to, late.to_stride), reads(late, late.from, late.from_stride);
    const extent written(early, early.to, early.to_stride);
    return writes.overlaps(written) || reads.overlaps(written) ||
           writes.overlaps(extent(early, early.from, early.from_stride));
}

static void add_move(cuda_backend *self, matrix to, matrix from, int64_t row_bytes,
                     uint32_t even_words) {
    cuda_move move = {
        (char *)to.data,
        (const char *)from.data,
        (int32_t)to.rows,
        (int32_t)row_bytes,
        (int32_t)to.stride_bytes,
        (int32_t)from.stride_bytes,
        even_words,
        (int32_t)divide_up(to.rows * divide_up(row_bytes, VECTOR_BYTES), MOVE_THREADS)};
    cuda_moves *list = &self->moves;
    if (!move.end_block)
        return;
    bool apart = list->count == MOVES;
    for (int i = 0; i < list->count; i++)
        apart |= must_follow(move, list->each[i]);
    if (apart)
        cuda_send_moves(self);
    move.end_block += list->count ? list->each[list->count - 1].end_block : 0;
    list->each[list->count++] = move;
}

void cuda_copy_soon(cuda_backend *self, matrix to, matrix from) {
    add_move(self, to, from, to.columns * dtype_bytes(to.type), 0);
}

void cuda_copy_bytes_soon(cuda_backend *self, void *to, const void *from, int64_t bytes) {
    add_move(self, {to, DTYPE_F32, 1, 0, 0}, {(void *)from, DTYPE_F32, 1, 0, 0}, bytes, 0);
}

void cuda_fill_soon(cuda_backend *self, matrix to, float even_columns) {
    add_move(self, to, matrix{}, to.columns * dtype_bytes(to.type), float_bits(even_columns));
}
