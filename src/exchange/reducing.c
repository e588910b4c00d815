// Adding up the ranks' gradients, a tile at a time, behind the backward pass.
//
// Each rank's sum is rounded to the gradient's type for the journey. The owner of a row adds them
// in f32, in the order of the ranks, and rounds once more.
#include "exchange/exchange.h"
#include "model/weights.h"

_Static_assert(GATHERS + REDUCTIONS <= COMM_CHANNELS, "each exchange has a channel");

static void finish_oldest(pass *p) {
    exchange *shared = p->space->exchange;
    int slot = (int)(shared->reducing[p->turn].finished++ % REDUCTIONS);
    tile_name oldest = shared->reducing[p->turn].tiles[slot];
    tensor *gradient = &oldest.of->gradient;
    portion own = own_rows(p, gradient, oldest.index);
    if (is_running(p))
        comm_wait(p->model->comm, GATHERS + slot);
    if (!own.count)
        return;

    matrix parts = packed_like(gradient, gradient->type, shared->packed, ranks_of(p) * own.count);
    matrix sums = packed_like(gradient, DTYPE_F32, shared->sums, own.count);
    OP(p, upload, parts.data, shared->incoming[slot], packed_bytes(parts));
    OP(p, convert, sums, matrix_rows(parts, 0, own.count));
    for (int rank = 1; rank < ranks_of(p); rank++)
        OP(p, add, sums, sums, matrix_rows(parts, rank * own.count, own.count));

    matrix stored = store_acquire(p->store, gradient, oldest.index, ACCESS_REPLACE);
    stored = matrix_rows(stored, gradient->shard.ranks ? 0 : own.first, own.count);
    OP(p, convert, stored, sums);
    OP(p, sum_squares, &squares_of(p, oldest.of)->counted, stored, 1);
    store_release(p->store, gradient, oldest.index);
}

void start_reduction(pass *p, parameter *self, int64_t index, matrix sums) {
    exchange *shared = p->space->exchange;
    int64_t serial = shared->reducing[p->turn].started++;
    int slot = (int)(serial % REDUCTIONS);
    if (serial - shared->reducing[p->turn].finished == REDUCTIONS)
        finish_oldest(p);
    shared->reducing[p->turn].tiles[slot] = (tile_name){self, index};
    matrix packed = packed_like(&self->gradient, self->gradient.type, shared->packed, sums.rows);
    pack_for_sending(p, shared->outgoing[slot], packed, sums);
    if (is_running(p))
        comm_start_scatter(p->model->comm, GATHERS + slot, shared->outgoing[slot],
                           shared->incoming[slot], packed.rows, packed.stride_bytes);
}

void finish_reductions(pass *p) {
    const exchange *shared = p->space->exchange;
    while (shared->reducing[p->turn].finished < shared->reducing[p->turn].started)
        finish_oldest(p);
}

void spread_gradient(pass *p, parameter *self) {
    exchange *shared = p->space->exchange;
    tensor *gradient = &self->gradient;
    for (int64_t index = 0; index < tensor_tiles(gradient); index++) {
        matrix stored = store_acquire(p->store, gradient, index, ACCESS_UPDATE);
        matrix packed = packed_like(gradient, gradient->type, shared->packed, stored.rows);
        pack_for_sending(p, shared->gathered[0], packed, stored);
        if (is_running(p)) {
            comm_start_gather(p->model->comm, 0, shared->gathered[0], packed.rows,
                              packed.stride_bytes);
            comm_wait(p->model->comm, 0);
        }
        OP(p, upload, packed.data, shared->gathered[0], packed_bytes(packed));
        OP(p, convert, stored, packed);
        store_release(p->store, gradient, index);
    }
}
