// Whole tiles of weights that ranks share, gathered a few ahead of their use.
//
// A weight that is used again has a copy, so a tile is gathered once for each visit to its block,
// however many chunks there are; or, if the copy is the weight's alone, once for each update.
#include "exchange/exchange.h"
#include "model/update.h"
#include "model/weights.h"

#include <assert.h>

void survey_gathers(model *self, int64_t stages, store_stage *stage, void *context) {
    exchange *shared = self->workspace->exchange;
    for (int i = 0; i < self->parameter_count; i++) {
        copy_contents *holds = shared->copies[i].holds;
        if (shared->copied_revision != self->revision)
            holds[TURN_RUN] = holds[TURN_REHEARSAL] = (copy_contents){0};
        holds[TURN_SURVEY] = holds[TURN_RUN];
    }
    shared->copied_revision = self->revision;
    memset(shared->gathering, 0, sizeof shared->gathering);
    shared->gather_count = 0;
    store_survey(self->store, stages, stage, context);
}

// So many of a tile's rows at `data`, with no padding: first any scales, and then the rest.
static weight_view packed_tile(const pass *p, const tensor *value, int64_t index, void *data,
                               int64_t rows) {
    if (!tensor_is_coded(value))
        return (weight_view){.codes = packed_like(value, p->compute, data, rows)};
    const matrix scales = tensor_scales(value, data, rows);
    return (weight_view){tensor_codes(value, tensor_first_row(value, index),
                                      (char *)data + packed_bytes(scales), rows),
                         scales};
}

static int64_t row_bytes_of(weight_view packed) {
    return packed.codes.stride_bytes + packed.scales.stride_bytes;
}

static void hand_in(pass *p, tensor *value, int64_t index, char *host_to) {
    const weight_view own = store_acquire_weight(p->store, value, index);
    const weight_view to = packed_tile(p, value, index, host_to, own.codes.rows);
    if (own.scales.columns)
        OP(p, download, to.scales.data, own.scales.data, packed_bytes(to.scales));
    if (tensor_is_coded(value))
        OP(p, download, to.codes.data, own.codes.data, packed_bytes(to.codes));
    else
        pack_for_sending(p, host_to,
                         packed_like(value, p->compute, p->space->exchange->packed, own.codes.rows),
                         own.codes);
    store_release(p->store, value, index);
}

// Its owners update it first, all at the same time.
static void start_gather(pass *p, int64_t serial) {
    exchange *shared = p->space->exchange;
    tile_name next = shared->gathers[serial];
    tensor *value = multiplied_tensor(p->model, next.of);
    portion own = own_rows(p, value, next.index);
    char *whole = shared->gathered[serial % GATHERS];
    const int64_t row_bytes = row_bytes_of(packed_tile(p, value, next.index, whole, 0));
    apply_update(p, next.of, next.index);
    if (own.count)
        hand_in(p, value, next.index, whole + own.first * row_bytes);
    int64_t unit = dtype_row_unit(value->type);
    if (is_running(p))
        comm_start_gather(p->model->comm, (int)(serial % GATHERS), whole,
                          divide_up(tensor_tile_rows(value, next.index), unit), unit * row_bytes);
}

// The host memory that holds the next tile, until the one after it is asked for.
static char *take_gathered(pass *p, tile_name wanted) {
    exchange *shared = p->space->exchange;
    if (p->turn == TURN_SURVEY) {
        shared->gathers[shared->gather_count++] = wanted;
        return NULL;
    }
    int64_t serial = shared->gathering[p->turn].taken++;
    int64_t *started = &shared->gathering[p->turn].started;
    assert(shared->gathers[serial].of == wanted.of &&
           shared->gathers[serial].index == wanted.index);
    while (*started < min64(serial + GATHERS, shared->gather_count))
        start_gather(p, (*started)++);
    if (is_running(p))
        comm_wait(p->model->comm, (int)(serial % GATHERS));
    return shared->gathered[serial % GATHERS];
}

static gathered_copy *copy_of(const pass *p, const parameter *self) {
    return p->space->exchange->copies[self - p->model->parameters].used;
}

// Each rank has packed its own rows, so scales and codes come in turn.
static void unpack(pass *p, const tensor *value, int64_t index, weight_view whole, char *gathered) {
    if (!whole.scales.columns)
        OP(p, upload, whole.codes.data, gathered, packed_bytes(whole.codes));
    for (int rank = 0; whole.scales.columns && rank < ranks_of(p); rank++) {
        const portion rows = tensor_share(value, index, rank, ranks_of(p));
        const weight_view to = weight_rows(whole, rows.first, rows.count);
        const weight_view from =
            packed_tile(p, value, index, gathered + rows.first * row_bytes_of(whole), rows.count);
        OP(p, upload, to.scales.data, from.scales.data, packed_bytes(from.scales));
        OP(p, upload, to.codes.data, from.codes.data, packed_bytes(from.codes));
    }
}

weight_view gathered_acquire(pass *p, parameter *self, int64_t index) {
    const tensor *value = multiplied_tensor(p->model, self);
    const int64_t rows = tensor_tile_rows(value, index);
    gathered_copy *copy = copy_of(p, self);
    if (copy && copy->holds[p->turn].of != self)
        copy->holds[p->turn] = (copy_contents){self, 0};
    if (copy && index < copy->holds[p->turn].tiles)
        return packed_tile(p, value, index,
                           store_acquire(p->store, &copy->tiles, index, ACCESS_READ).data, rows);
    char *gathered = take_gathered(p, (tile_name){self, index});
    void *memory = p->space->exchange->weight;
    if (copy) {
        memory = store_acquire(p->store, &copy->tiles, index, ACCESS_REPLACE).data;
        copy->holds[p->turn].tiles++;
    }
    const weight_view whole = packed_tile(p, value, index, memory, rows);
    if (is_running(p))
        unpack(p, value, index, whole, gathered);
    return whole;
}

void gathered_release(pass *p, parameter *self, int64_t index) {
    if (copy_of(p, self))
        store_release(p->store, &copy_of(p, self)->tiles, index);
}
