// What a pass does with other ranks.
//
// Every tile of a matrix is divided among the ranks by rows. The size of such a tile depends on the
// model and the number of ranks alone, so a row has one owner whatever the budget or the stage, and
// that owner adds up the row's gradient in one order.
//
// Ranks that share anything run the same stages, and so start the same exchanges in the same order.
#pragma once

#include "comm/comm.h"
#include "model/parallelism.h"

// Each rank has rows of its own, gathers whole weights, and sends its gradients to their owners.
extern const parallelism data_parallel;
// All ranks have the same rows, and each multiplies them by its part of every weight.
extern const parallelism tensor_parallel;

enum {
    GATHERS = 3, // under way while the cores work; each has a channel and a buffer
    REDUCTIONS = 2,
    IDLE_TOKENS = 2, // in the row that a rank runs while others have more chunks
};

typedef struct {
    parameter *of;
    int64_t index;
} tile_name;

typedef struct {
    const parameter *of;
    int64_t tiles; // its first so many
} copy_contents;

// Room for whole tiles of a weight that ranks share.
typedef struct gathered_copy {
    tensor tiles;
    copy_contents holds[TURNS];
    struct gathered_copy *used; // for this parameter: this copy, another's, or none
} gathered_copy;

typedef struct exchange {
    int64_t buffer_bytes; // of each buffer
    bool training;        // in this pass

    gathered_copy *copies; // for each parameter
    int64_t copied_revision;

    // Every tile that the pass gathers, in order.
    tile_name *gathers;
    int64_t gather_count;
    struct {
        int64_t started, taken;
    } gathering[TURNS];
    struct {
        int64_t started, finished;
        tile_name tiles[REDUCTIONS];
    } reducing[TURNS];

    // The rows of a table that the pass looks up on any rank, as f32.
    tensor fetched[TABLES];
    uint8_t *row_sets[2]; // a bit for each row: this rank's, and another's

    // Host memory. Exchanges that are waited for at once borrow the first two buffers.
    char *gathered[GATHERS], *outgoing[REDUCTIONS], *incoming[REDUCTIONS];
    // The back end's memory.
    void *packed, *weight, *gradient;
    float *sums;
} exchange;

static inline int ranks_of(const pass *p) {
    return comm_ranks(p->model->comm);
}

static inline portion own_rows(const pass *p, const tensor *whole, int64_t index) {
    return tensor_share(whole, index, comm_rank(p->model->comm), ranks_of(p));
}

// Rows as they travel: with no padding between them.
static inline matrix packed_like(const tensor *whole, dtype type, void *data, int64_t rows) {
    return matrix_dense(data, type, rows, whole->columns);
}

// The most that a row of a weight takes. A coded one travels as it is stored, with its scales.
static inline int64_t packed_row_bytes(const tensor *whole, dtype type) {
    return tensor_is_coded(whole) ? whole->stride_bytes + tensor_scales(whole, NULL, 0).stride_bytes
                                  : whole->columns * dtype_bytes(type);
}

static inline int64_t packed_bytes(matrix rows) {
    return rows.rows * rows.stride_bytes;
}

// ---- buffers.c

// The rows in a tile of a matrix that ranks divide.
int64_t shared_tile_rows(const model *self, int64_t rows, int64_t columns);
// How many rows of a table a pass can look up, over all ranks.
int64_t most_rows_looked_up(const model *self, table_kind kind);
void exchange_carve(const model *owner);
// Converts `from` into `packed`, in the back end's memory, and copies that to the host.
void pack_for_sending(pass *p, void *host_to, matrix packed, matrix from);

// ---- lockstep.c: `prepare` and `run` of both kinds of parallelism

// It has no target, and so adds only zeros.
extern const sequence idle_row;

bool lockstep_prepare(model *self, const sequence *rows, int64_t count, bool training,
                      const osp_observer *observer, osp_error *error);
bool lockstep_run(model *self, int64_t stages, store_stage *stage, void *context,
                  const osp_observer *observer, osp_error *error);

// ---- gathering.c: weights

// Lists the gathers of a pass, so that each can start some tiles early.
void survey_gathers(model *self, int64_t stages, store_stage *stage, void *context);
weight_view gathered_acquire(pass *p, parameter *self, int64_t index);
void gathered_release(pass *p, parameter *self, int64_t index);

// ---- reducing.c: gradients

// Starts adding up the ranks' shares of a gradient tile. Each owner then stores and squares its
// rows.
void start_reduction(pass *p, parameter *self, int64_t index, matrix sums);
void finish_reductions(pass *p);
// Gives every rank the whole of a gradient that each keeps.
void spread_gradient(pass *p, parameter *self);

// ---- shared_rows.c: tables

// The rows that any rank's sequences look up, in rising order.
int64_t list_shared_rows(const model *self, table_kind kind, const sequence *rows, int64_t count,
                         int32_t *used);
// Brings the `part`th chunk's worth of those from their owners.
void fetch_rows(pass *p, table_kind kind, int64_t part);
// The `look_up` of both kinds of parallelism.
matrix look_up_fetched(pass *p, table_kind kind, const int32_t *rows, int64_t count);
// Adds up the ranks' gradients of some rows, and keeps those that this rank owns.
matrix reduce_rows(pass *p, parameter *table, const int32_t **rows, matrix sums);

// ---- tensor_parallel.c

// A bound on the bytes that a product with the weight sends for each token.
int64_t shares_bytes_per_token(const model *self, const parameter *weight);
