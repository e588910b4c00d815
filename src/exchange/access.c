#include "exchange/access.h"

#include "backend/gpu.h"
#include "exchange/exchange.h"
#include "model/source_values.h"
#include "model/update.h"
#include "model/weights.h"

int64_t access_scratch_bytes(const model *self) {
    int64_t elements = 64 * KIB;
    for (int i = 0; i < self->parameter_count; i++) {
        const parameter *each = &self->parameters[i];
        const int64_t rows = each->source.turned ? TURNED_ROWS : 1;
        elements = max64(elements, rows * round_up(each->shape.columns, PACKED_BLOCK));
    }
    return elements * (int64_t)sizeof(float);
}

// First the rows that a handler sees. With coded sources, the same in f32 and a decoder follow.
int64_t access_host_scratch_bytes(const model *self) {
    const bool has_access = self->job.kind == JOB_TRAIN || self->job.kind == JOB_ACCESS;
    int64_t most = 0;
    for (int i = 0; has_access && i < self->parameter_count; i++)
        most = max64(most, source_decoder_bytes(&self->parameters[i]));
    return most ? 2 * access_scratch_bytes(self) + IO_ALIGNMENT + most : access_scratch_bytes(self);
}

// ---- Coded sources, which each rank reads from the files, and not through the store

typedef struct {
    const parameter *target;
    decoder from;
} decoding;

static decoding decoding_begin(const model *self, const parameter *target, int64_t end_row) {
    char *memory = self->workspace->host_scratch.base + 2 * access_scratch_bytes(self);
    memory += -(uintptr_t)memory % IO_ALIGNMENT;
    return (decoding){target,
                      source_decoder(self, target, end_row, memory, source_decoder_bytes(target))};
}

static bool fill_decoded(void *context, int64_t first_row, matrix rows, osp_error *error) {
    decoding *self = context;
    return source_values(&self->from, self->target, first_row, rows, error);
}

static bool read_decoded(model *self, const row_transfer *request, osp_error *error) {
    const int64_t end = request->first_row + request->rows,
                  columns = request->target->shape.columns;
    const int64_t bytes = access_scratch_bytes(self),
                  most = bytes / columns / (int64_t)sizeof(float);
    char *memory = self->workspace->host_scratch.base;
    backend *host = backend_on_host(self->device);
    decoding source = decoding_begin(self, request->target, end);
    for (int64_t row = request->first_row; row < end; row += most) {
        const matrix values =
            matrix_dense(memory + bytes, DTYPE_F32, min64(most, end - row), columns);
        const matrix rows = matrix_dense(memory, request->type, values.rows, columns);
        if (!fill_decoded(&source, row, values, error))
            return false;
        host->ops.convert(host, rows, values);
        if (!request->handle(request->context, row, rows, error))
            return false;
    }
    return true;
}

static bool write_decoded(model *self, parameter *target, osp_error *error) {
    const int64_t rows = target->shape.rows;
    decoding source = decoding_begin(self, target, rows);
    return model_write(
        self, &(row_transfer){target, PART_VALUE, DTYPE_F32, 0, rows, fill_decoded, &source},
        error);
}

bool model_decode_trained(model *self, const osp_observer *observer, osp_error *error) {
    osp_progress progress = {"dequantizing", "weights", .total = 0};
    for (int i = 0; i < self->parameter_count; i++)
        progress.total += self->parameters[i].is_decoded && !self->parameters[i].has_value;
    for (parameter *each = self->parameters; progress.done < progress.total; each++) {
        if (!each->is_decoded || each->has_value)
            continue;
        if (!may_continue(observer, error) || !write_decoded(self, each, error))
            return false;
        progress.done++;
        notify_progress(observer, progress);
    }
    return true;
}

// ---- Tiles

typedef struct {
    model *model;
    const row_transfer *request;
    bool write, fresh;    // fresh: the tensors hold nothing yet, so every tile is written
    const tensor *layout; // any that is cut up like the part
    int64_t first_tile;
    int64_t most_elements; // that move at once
    bool shared, travels;  // the ranks divide the rows; rows go from rank to rank
    bool to_all, failed;
    osp_error *error;
} access_run;

static tensor *moment_of(const row_transfer *request) {
    return &request->target->moments[request->part - PART_FIRST_MOMENT];
}

// The tensor that holds the part alone; NULL for a value of the parameter's own, which is a master.
static tensor *plain_tensor(const access_run *run) {
    parameter *target = run->request->target;
    if (run->request->part != PART_VALUE)
        return moment_of(run->request);
    return target->has_value || run->write ? NULL : &target->source;
}

static master master_rows(master whole, int64_t first, int64_t count) {
    return (master){matrix_rows(whole.weight, first, count),
                    whole.low_half.columns ? matrix_rows(whole.low_half, first, count) : NO_MATRIX};
}

// Where the pass's device converts rows on their way to or from `host`.
static matrix staging_for(const pass *p, matrix host) {
    host.data = p->device->gpu ? p->space->scratch.base : host.data;
    return host;
}

static void read_rows(pass *p, access_run *run, int owner, master held, matrix host,
                      int64_t first_row) {
    const row_transfer *request = run->request;
    comm *ranks = run->model->comm;
    const matrix staged = staging_for(p, host);
    if (owner == comm_rank(ranks)) {
        if (held.low_half.columns)
            OP(p, master_load, staged, held);
        else
            OP(p, convert, staged, held.weight);
        if (p->device->gpu)
            OP(p, download, host.data, staged.data, packed_bytes(host));
    }
    if (run->travels && run->to_all)
        comm_broadcast(ranks, owner, host.data, packed_bytes(host));
    else if (run->travels)
        comm_send(ranks, owner, 0, host.data, packed_bytes(host));
    if (!run->failed && (run->to_all || !comm_rank(ranks)))
        run->failed = !request->handle(request->context, first_row, host, run->error);
}

static void write_rows(pass *p, access_run *run, int owner, master held, matrix host,
                       int64_t first_row) {
    const row_transfer *request = run->request;
    comm *ranks = run->model->comm;
    const matrix staged = staging_for(p, host);
    if (!run->failed && !comm_rank(ranks))
        run->failed = !request->handle(request->context, first_row, host, run->error);
    if (run->shared)
        comm_send(ranks, 0, owner, host.data, packed_bytes(host));
    else
        comm_broadcast(ranks, 0, host.data, packed_bytes(host));
    if (run->failed || owner != comm_rank(ranks))
        return;
    if (p->device->gpu)
        OP(p, upload, staged.data, host.data, packed_bytes(host));
    if (held.low_half.columns)
        OP(p, master_store, held, staged);
    else
        OP(p, convert, held.weight, staged);
}

// Rows [from, to) of a tile.
static void move_rows(pass *p, access_run *run, int64_t tile, master held, int64_t from,
                      int64_t to) {
    comm *ranks = run->model->comm;
    if (run->travels &&
        (run->failed = !comm_meet(ranks, "moving rows", (rank_note){0}, run->error)))
        return;
    int64_t columns = held.weight.columns, most = run->most_elements / columns;
    for (int rank = 0; rank < (run->shared ? comm_ranks(ranks) : 1); rank++) {
        int owner = run->shared ? rank : comm_rank(ranks);
        portion owned = run->shared ? tensor_share(run->layout, tile, rank, comm_ranks(ranks))
                                    : (portion){0, to};
        int64_t end = min64(to, owned.first + owned.count);
        for (int64_t row = max64(from, owned.first); row < end; row += most) {
            int64_t count = min64(most, end - row);
            (run->write ? write_rows : read_rows)(
                p, run, owner,
                owner == comm_rank(ranks) ? master_rows(held, row - owned.first, count) : held,
                matrix_dense(p->space->host_scratch.base, run->request->type, count, columns),
                tensor_first_row(run->layout, tile) + row);
        }
    }
}

static void access_tile(void *context, int64_t stage) {
    access_run *run = context;
    const row_transfer *request = run->request;
    parameter *target = request->target;
    int64_t tile = run->first_tile + stage, start = tensor_first_row(run->layout, tile);
    pass p = pass_begin(run->model);
    p = enter_state(&p, target, tile);
    int64_t rows = tensor_tile_rows(run->layout, tile);
    int64_t from = max64(request->first_row - start, 0);
    int64_t to = min64(request->first_row + request->rows - start, rows);
    bool whole = from == 0 && to == rows;

    tile_access access = !run->write           ? ACCESS_READ
                         : whole || run->fresh ? ACCESS_REPLACE
                                               : ACCESS_UPDATE;
    tensor *plain = plain_tensor(run);
    master held = plain ? (master){.weight = store_acquire(p.store, plain, tile, access)}
                        : master_acquire(&p, target, tile, access);
    if (run->fresh && !whole && held.weight.rows) {
        OP(&p, master_store, held, store_acquire(p.store, &target->source, tile, ACCESS_READ));
        store_release(p.store, &target->source, tile);
    }
    if (is_running(&p))
        move_rows(&p, run, tile, held, from, to);
    if (plain)
        store_release(p.store, plain, tile);
    else
        master_release(&p, target, tile);
    store_leave_host(p.store);
}

// For a table that is never read on a schedule. Each rank has all of it.
static bool read_chosen_rows(access_run *run, tensor *table) {
    const row_transfer *request = run->request;
    pass p = pass_begin(run->model);
    const int64_t end = request->first_row + request->rows;
    for (int64_t row = request->first_row, count; row < end && !run->failed; row += count) {
        const tile_choice choice = {table, row, ACCESS_READ};
        store_choose(p.store, &choice, 1);
        const matrix held = store_acquire_chosen(p.store, choice).codes;
        count = min64(held.rows, end - row);
        if (!store_has_failed(p.store))
            read_rows(&p, run, comm_rank(run->model->comm),
                      (master){.weight = matrix_rows(held, 0, count)},
                      matrix_dense(p.space->host_scratch.base, request->type, count, held.columns),
                      row);
        store_release_chosen(p.store, choice);
    }
    return !run->failed && store_run(p.store, 0, access_tile, run, NULL, run->error); // any failure
}

static bool has_failed(void *context) {
    return ((access_run *)context)->failed;
}

static bool transfer(model *self, const row_transfer *request, bool write, bool to_all,
                     osp_error *error) {
    if (!model_flush(self, error))
        return false;
    parameter *target = request->target;
    if (request->part == PART_VALUE && !target->has_value && tensor_is_coded(&target->source)) {
        if (!write)
            return (!to_all && comm_rank(self->comm)) || read_decoded(self, request, error);
        if (request->rows < target->shape.rows && !write_decoded(self, target, error))
            return false;
    }
    access_run run = {.model = self,
                      .request = request,
                      .write = write,
                      .to_all = to_all,
                      .fresh = write && request->part == PART_VALUE && !target->has_value,
                      .layout = state_layout(target),
                      .most_elements = access_scratch_bytes(self) / (int64_t)sizeof(float),
                      .error = error};
    run.shared = (plain_tensor(&run) ? plain_tensor(&run) : &target->weight)->shard.ranks;
    run.travels = self->comm && (run.shared || write);
    if (!run.travels && !to_all && comm_rank(self->comm))
        return true;
    if (plain_tensor(&run) && plain_tensor(&run)->residence == RESIDE_CACHED)
        return read_chosen_rows(&run, plain_tensor(&run));
    int64_t end_row = run.fresh ? target->shape.rows : request->first_row + request->rows;
    int64_t end = end_row ? tensor_tile_at(run.layout, end_row - 1) + 1 : 0;
    run.first_tile = run.fresh ? 0 : min64(tensor_tile_at(run.layout, request->first_row), end);
    osp_error failure;
    if (store_run(self->store, end - run.first_tile, access_tile, &run,
                  &(osp_observer){.context = &run, .should_stop = has_failed}, &failure))
        return !run.travels || comm_meet(self->comm, "having moved rows", (rank_note){0}, error);
    if (!run.failed || store_has_failed(self->store))
        *error = failure;
    return false;
}

bool model_read(model *self, const row_transfer *request, osp_error *error) {
    return transfer(self, request, false, false, error);
}

bool model_read_on_all_ranks(model *self, const row_transfer *request, osp_error *error) {
    return transfer(self, request, false, true, error);
}

bool model_write(model *self, const row_transfer *request, osp_error *error) {
    self->revision++;
    if (!transfer(self, request, true, false, error))
        return false;
    if (request->part == PART_VALUE)
        request->target->has_value = true;
    if (request->part ==
        (request->target->moments[1].rows ? PART_SECOND_MOMENT : PART_FIRST_MOMENT))
        request->target->has_moments = true;
    return true;
}
