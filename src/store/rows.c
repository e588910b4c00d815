// Copying scattered rows of a tensor, such as the embeddings of some tokens.
#include "store/decoding.h"
#include "store/gpu_tier.h"

#include <assert.h>

enum { ROWS_AT_ONCE = 64 };

void move_rows(store *self, tensor *whole, const int32_t *rows, matrix other, bool write) {
    assert(other.type == tensor_row_type(whole) && other.columns == whole->columns);
    size_t row_bytes = (size_t)(whole->columns * dtype_bytes(other.type));
    tile_choice choices[ROWS_AT_ONCE];
    for (int64_t first = 0, count; first < other.rows; first += count) {
        count = min64(other.rows - first, ROWS_AT_ONCE);
        for (int64_t i = 0; i < count; i++)
            choices[i] = (tile_choice){whole, rows[first + i], write ? ACCESS_UPDATE : ACCESS_READ};
        count = store_choose(self, choices, count);
        assert(count > 0);
        for (int64_t i = 0; i < count; i++) {
            const weight_view stored = store_acquire_chosen(self, choices[i]);
            const matrix copy = matrix_rows(other, first + i, 1);
            if (write)
                memcpy(stored.codes.data, copy.data, row_bytes);
            else if (tensor_is_coded(whole))
                decode_weight(copy, weight_rows(stored, 0, 1));
            else
                memcpy(copy.data, stored.codes.data, row_bytes);
            store_release_chosen(self, choices[i]);
        }
    }
}

static void move_in_any_tier(store *self, tensor *whole, const int32_t *rows, matrix other,
                             bool write) {
    if (self->turn == TURN_RUN)
        (self->above ? gpu_tier_move_rows : move_rows)(self, whole, rows, other, write);
}

void store_read_rows(store *self, tensor *whole, const int32_t *rows, matrix to) {
    move_in_any_tier(self, whole, rows, to, false);
}

void store_write_rows(store *self, tensor *whole, const int32_t *rows, matrix from) {
    move_in_any_tier(self, whole, rows, from, true);
}
