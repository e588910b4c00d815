// Products in which each rank multiplies by its own rows of the weight. Rows are outputs, which are
// gathered; or, in a weight that is stored transposed, inputs, whose sums are added up.
#include "exchange/exchange.h"
#include "model/layers.h"
#include "model/weights.h"

// Where a rank's rows of a tile are among the columns. Quantized rows are padded at the end.
static portion columns_of(const tensor *value, int64_t index, int rank, int ranks,
                          int64_t columns) {
    portion rows = tensor_share(value, index, rank, ranks);
    int64_t first = min64(index * value->tile_rows + rows.first, columns);
    return (portion){first, min64(rows.count, columns - first)};
}

static int64_t most_rows_a_rank(const tensor *value, int ranks) {
    int64_t last = tensor_tiles(value) - 1;
    return last * tensor_share(value, 0, 0, ranks).count +
           tensor_share(value, last, 0, ranks).count;
}

int64_t shares_bytes_per_token(const model *self, const parameter *weight) {
    int ranks = comm_ranks(self->comm);
    int64_t each = rows_are_inputs(weight) || weight->shape.experts
                       ? divide_up(parameter_outputs(weight), ranks)
                       : most_rows_a_rank(multiplied_tensor(self, weight), ranks);
    return ranks * each * (int64_t)sizeof(float);
}

// Between a rank's columns of y, which are scattered, and the same side by side.
static void move_columns(pass *p, const tensor *value, int rank, matrix y, matrix packed,
                         bool packing) {
    for (int64_t index = 0, at = 0; index < tensor_tiles(value); index++) {
        portion columns = columns_of(value, index, rank, ranks_of(p), y.columns);
        matrix scattered = matrix_columns(y, columns.first, columns.count);
        matrix together = matrix_columns(packed, at, columns.count);
        if (columns.count)
            OP(p, convert, packing ? together : scattered, packing ? scattered : together);
        at += columns.count;
    }
}

static void gather_outputs(pass *p, const tensor *value, matrix y) {
    exchange *shared = p->space->exchange;
    comm *ranks = p->model->comm;
    int own = comm_rank(ranks);
    matrix all = matrix_dense(shared->packed, y.type, ranks_of(p) * y.rows,
                              most_rows_a_rank(value, ranks_of(p)));
    matrix mine = matrix_rows(all, own * y.rows, y.rows);
    move_columns(p, value, own, y, mine, true);
    OP(p, download, shared->gathered[0] + own * packed_bytes(mine), mine.data, packed_bytes(mine));
    comm_start_gather(ranks, 0, shared->gathered[0], ranks_of(p), packed_bytes(mine));
    comm_wait(ranks, 0);
    OP(p, upload, all.data, shared->gathered[0], packed_bytes(all));
    for (int rank = 0; rank < ranks_of(p); rank++)
        if (rank != own)
            move_columns(p, value, rank, y, matrix_rows(all, rank * y.rows, y.rows), false);
}

static void add_up_outputs(pass *p, matrix y) {
    exchange *shared = p->space->exchange;
    comm *ranks = p->model->comm;
    matrix packed = matrix_dense(shared->packed, DTYPE_F32, y.rows, y.columns);
    float *sums = (float *)(void *)shared->gathered[0],
          *parts = (float *)(void *)shared->gathered[1];
    int64_t count = y.rows * y.columns;
    portion own = share_of(count, comm_rank(ranks), ranks_of(p));
    pack_for_sending(p, sums, packed, y);
    comm_start_scatter(ranks, 0, sums, parts, count, sizeof *sums);
    comm_wait(ranks, 0);
    for (int rank = 0; rank < ranks_of(p); rank++)
        for (int64_t i = 0; i < own.count; i++)
            sums[own.first + i] = (rank ? sums[own.first + i] : 0) + parts[rank * own.count + i];
    comm_start_gather(ranks, 0, sums, count, sizeof *sums);
    comm_wait(ranks, 0);
    OP(p, upload, packed.data, sums, packed_bytes(packed));
    OP(p, convert, y, packed);
}

static void add_up(pass *p, matrix y) {
    int64_t row_bytes = round_up(y.columns, ranks_of(p)) * (int64_t)sizeof(float);
    int64_t fit = p->space->exchange->buffer_bytes / row_bytes;
    for (int64_t row = 0; row < y.rows && is_running(p); row += fit)
        add_up_outputs(p, matrix_rows(y, row, min64(fit, y.rows - row)));
}

// y = x W' from this rank's rows of W and the others' results.
static void multiply_in_shares(pass *p, tile_queue *queue, parameter *weight, matrix y,
                               bool accumulate, matrix x) {
    tensor *value = multiplied_tensor(p->model, weight);
    bool inputs = rows_are_inputs(weight);
    if (inputs) // only an adapter's factors are added to a result, and they are never transposed
        OP(p, zero, y);
    for (int64_t index = 0; index < tensor_tiles(value); index++) {
        portion own = weight_held_span(p->model, weight, index);
        if (own.count)
            tile_queue_add(p, queue, weight, index, own, y, accumulate || inputs, x);
    }
    tile_queue_finish(p, queue);
    if (inputs) {
        add_up(p, y);
        return;
    }
    const int64_t fit =
        p->space->exchange->buffer_bytes / max64(shares_bytes_per_token(p->model, weight), 1);
    for (int64_t token = 0; token < y.rows && is_running(p); token += fit)
        gather_outputs(p, value, matrix_rows(y, token, min64(fit, y.rows - token)));
}

static void multiply(pass *p, tile_queue *queue, parameter *weight, matrix y, bool accumulate,
                     matrix x) {
    bool shared = multiplied_tensor(p->model, weight)->shard.ranks;
    (shared ? multiply_in_shares : multiply_by_tiles)(p, queue, weight, y, accumulate, x);
}

const parallelism tensor_parallel = {.prepare = lockstep_prepare,
                                     .run = lockstep_run,
                                     .multiply = multiply,
                                     .add_up = add_up,
                                     .value_acquire = own_value_acquire,
                                     .value_release = own_value_release,
                                     .look_up = look_up_fetched};
