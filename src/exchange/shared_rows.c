// Rows of a table whose owners are other ranks. All ranks go through one list, of the rows that any
// of them looks up, so a row travels once in a pass however many tokens need it.
#include "exchange/exchange.h"
#include "model/embedding.h"
#include "model/update.h"
#include "model/weights.h"

static void mark_rows(const model *self, table_kind kind, const sequence *row, uint8_t *set) {
    for (int32_t token = 0; token < row->count; token++) {
        for (int head = 0; head < table_heads(self, kind); head++) {
            int32_t used = table_row(self, kind, head, row, token);
            set[used / 8] |= (uint8_t)(1 << used % 8);
        }
    }
}

int64_t list_shared_rows(const model *self, table_kind kind, const sequence *rows, int64_t count,
                         int32_t *used) {
    uint8_t *set = self->workspace->exchange->row_sets[0];
    uint8_t *other = self->workspace->exchange->row_sets[1];
    int64_t bytes = divide_up(table_of(self, kind)->shape.rows, 8), distinct = 0;
    memset(set, 0, (size_t)bytes);
    for (int64_t i = 0; i < count; i++)
        mark_rows(self, kind, &rows[i], set);
    if (self->job.kind != JOB_GENERATE) {
        // Needed or not: that depends on the budget, and the list must not.
        mark_rows(self, kind, &idle_row, set);
        for (int shift = 1; shift < comm_ranks(self->comm); shift *= 2) {
            comm_shift(self->comm, shift, set, bytes, other, bytes);
            for (int64_t i = 0; i < bytes; i++)
                set[i] |= other[i];
        }
    }
    for (int32_t row = 0; row < 8 * bytes; row += set[row / 8] ? 1 : 8)
        if (set[row / 8] >> row % 8 & 1)
            used[distinct++] = row;
    return distinct;
}

// Some rows of the list: as many as fit the buffers.
typedef struct {
    const tensor *table;
    const int32_t *rows;
    int64_t count;
} slice;

static slice slice_at(const pass *p, const tensor *table, const int32_t *rows, int64_t left) {
    int64_t fit = p->space->exchange->buffer_bytes / table->columns / (int64_t)sizeof(float);
    return (slice){table, rows, min64(fit, left)};
}

static bool owns(const pass *p, int rank, const tensor *table, int32_t row) {
    const int64_t tile = tensor_tile_at(table, row), within = row - tensor_first_row(table, tile);
    const portion rows = tensor_share(table, tile, rank, ranks_of(p));
    return within >= rows.first && within < rows.first + rows.count;
}

// Lists a rank's rows of the slice, if `rows` is not NULL, and uploads an index: for each row of
// the slice its place among those, or else, if `packing`, the other way round.
static int64_t index_rows_of(pass *p, slice some, int rank, bool packing, int32_t *rows) {
    int32_t *index = p->space->host_index, count = 0;
    for (int32_t i = 0; i < some.count; i++) {
        bool owned = owns(p, rank, some.table, some.rows[i]);
        if (!packing)
            index[i] = owned ? count : -1;
        else if (owned)
            index[count] = i;
        if (owned && rows)
            rows[count] = some.rows[i];
        count += owned;
    }
    OP(p, upload, p->space->index, index, some.count * (int64_t)sizeof *index);
    return count;
}

static void fetch_slice(pass *p, parameter *table, slice some, matrix to) {
    exchange *shared = p->space->exchange;
    comm *ranks = p->model->comm;
    int32_t *own_list = p->space->host_rows;
    matrix own =
        matrix_dense(NULL, tensor_row_type(some.table),
                     index_rows_of(p, some, comm_rank(ranks), false, own_list), to.columns);
    if (own.rows) {
        own = current_rows(p, table, own_list, own.rows);
        OP(p, gather_rows, to, own, p->space->index);
        OP(p, download, shared->gathered[0], own.data, packed_bytes(own));
    }
    for (int shift = 1; shift < comm_ranks(ranks); shift++) {
        int64_t count = index_rows_of(p, some, comm_neighbor(ranks, -shift), false, NULL);
        matrix other = matrix_dense(shared->packed, own.type, count, to.columns);
        comm_shift(ranks, shift, shared->gathered[0], packed_bytes(own), shared->gathered[1],
                   packed_bytes(other));
        if (count) {
            OP(p, upload, other.data, shared->gathered[1], packed_bytes(other));
            OP(p, gather_rows, to, other, p->space->index);
        }
    }
}

void fetch_rows(pass *p, table_kind kind, int64_t part) {
    parameter *table = table_of(p->model, kind);
    tensor *fetched = &p->space->exchange->fetched[kind];
    const row_list listed = listed_part(p->model, kind, part);
    matrix to = store_fill(p->store, fetched, part, 0, listed.count);
    slice some;
    for (int64_t done = 0; done < listed.count && is_running(p); done += some.count) {
        some = slice_at(p, current_value(p->model, table), listed.host_rows + done,
                        listed.count - done);
        fetch_slice(p, table, some, matrix_rows(to, done, some.count));
    }
    store_release(p->store, fetched, part);
}

matrix look_up_fetched(pass *p, table_kind kind, const int32_t *rows, int64_t count) {
    tensor *fetched = &p->space->exchange->fetched[kind];
    if (!fetched->rows) // every rank has all of the table
        return current_rows(p, table_of(p->model, kind), rows, count);
    const int32_t *listed = p->space->looked_up[kind].host_rows;
    int32_t *places = p->space->host_index;
    int64_t limit = p->model->geometry.chunk_tokens;
    for (int64_t i = 0, at = 0; i < count; i++) {
        while (listed[at] < rows[i])
            at++;
        places[i] = (int32_t)(at / limit * fetched->tile_rows + at % limit);
    }
    matrix values = matrix_dense(p->space->table.values, DTYPE_F32, count, fetched->columns);
    store_read_rows(p->store, fetched, places, values);
    return values;
}

// Returns the sums of the rows that it lists in `own_list`.
static matrix reduce_slice(pass *p, slice some, matrix sums, int32_t *own_list) {
    exchange *shared = p->space->exchange;
    comm *ranks = p->model->comm;
    dtype type = some.table->type;
    matrix own =
        matrix_dense(shared->sums, DTYPE_F32,
                     index_rows_of(p, some, comm_rank(ranks), true, own_list), sums.columns);
    if (own.rows)
        OP(p, gather_rows, own, sums, p->space->index);
    for (int shift = 1; shift < comm_ranks(ranks); shift++) {
        int64_t count = index_rows_of(p, some, comm_neighbor(ranks, shift), true, NULL);
        matrix out = matrix_dense(shared->packed, type, count, sums.columns);
        matrix in = matrix_dense(shared->packed, type, own.rows, sums.columns);
        if (count) {
            OP(p, gather_rows, out, sums, p->space->index);
            OP(p, download, shared->gathered[0], out.data, packed_bytes(out));
        }
        comm_shift(ranks, shift, shared->gathered[0], packed_bytes(out), shared->gathered[1],
                   packed_bytes(in));
        if (own.rows) {
            OP(p, upload, in.data, shared->gathered[1], packed_bytes(in));
            OP(p, add, own, own, in);
        }
    }
    return own;
}

matrix reduce_rows(pass *p, parameter *table, const int32_t **rows, matrix sums) {
    int32_t *own_list = p->space->host_rows;
    int64_t kept = 0;
    slice some;
    finish_reductions(p); // a tied head's gradient is added to
    for (int64_t done = 0; done < sums.rows && is_running(p); done += some.count) {
        some = slice_at(p, &table->gradient, *rows + done, sums.rows - done);
        matrix own = reduce_slice(p, some, matrix_rows(sums, done, some.count), own_list + kept);
        if (own.rows)
            OP(p, convert, matrix_rows(sums, kept, own.rows), own);
        kept += own.rows;
    }
    *rows = own_list;
    return matrix_rows(sums, 0, kept);
}
