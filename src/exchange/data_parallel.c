// ZeRO: every rank computes with whole tiles, wherever their rows are kept.
#include "exchange/exchange.h"
#include "model/layers.h"
#include "model/weights.h"

static bool is_shared(const pass *p, const parameter *self) {
    return multiplied_tensor(p->model, self)->shard.ranks;
}

static weight_view value_acquire(pass *p, parameter *self, int64_t index) {
    return (is_shared(p, self) ? gathered_acquire : own_value_acquire)(p, self, index);
}

static void value_release(pass *p, parameter *self, int64_t index) {
    (is_shared(p, self) ? gathered_release : own_value_release)(p, self, index);
}

// A shard has no room for a whole tile, so one that is summed in a single stage lies in a buffer.
static matrix sums_acquire(pass *p, parameter *self, int64_t index) {
    const tensor *sums = gradient_sums(p, self);
    if (!sums->shard.ranks)
        return own_gradient_acquire(p, self, index);
    return packed_like(sums, sums->type, p->space->exchange->gradient,
                       tensor_tile_rows(sums, index));
}

static void sums_release(pass *p, parameter *self, int64_t index, matrix sums) {
    tensor *summed_in = gradient_sums(p, self);
    if (p->last)
        start_reduction(p, self, index, sums);
    if (!summed_in->shard.ranks)
        store_release(p->store, summed_in, index);
}

// They are whole numbers, so their order does not matter.
static void add_up_counts(pass *p, double *host_total, const double *host_own, double *host_room,
                          int64_t count) {
    const int64_t bytes = count * (int64_t)sizeof *host_own;
    for (int shift = 1; shift < ranks_of(p); shift++) {
        comm_shift(p->model->comm, shift, host_own, bytes, host_room, bytes);
        for (int64_t i = 0; i < count; i++)
            host_total[i] += host_room[i];
    }
}

const parallelism data_parallel = {.prepare = lockstep_prepare,
                                   .run = lockstep_run,
                                   .multiply = multiply_by_tiles,
                                   .value_acquire = value_acquire,
                                   .value_release = value_release,
                                   .gradient_acquire = sums_acquire,
                                   .gradient_release = sums_release,
                                   .look_up = look_up_fetched,
                                   .complete_rows = reduce_rows,
                                   .add_up_counts = add_up_counts,
                                   .lends_one_tile = true};
