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

// Its owners update it first, all at the same time.
static void start_gather(pass *p, int64_t serial) {
    exchange *shared = p->space->exchange;
    tile_name next = shared->gathers[serial];
    tensor *value = multiplied_tensor(p->model, next.of);
    portion own = own_rows(p, value, next.index);
    matrix packed = packed_like(value, p->compute, shared->packed, own.count);
    char *whole = shared->gathered[serial % GATHERS];
    apply_update(p, next.of, next.index);
    if (own.count) {
        pack_for_sending(p, whole + own.first * packed.stride_bytes, packed,
                         store_acquire(p->store, value, next.index, ACCESS_READ));
        store_release(p->store, value, next.index);
    }
    int64_t unit = dtype_row_unit(value->type);
    if (is_running(p))
        comm_start_gather(p->model->comm, (int)(serial % GATHERS), whole,
                          divide_up(tensor_tile_rows(value, next.index), unit),
                          unit * packed.stride_bytes);
}

// The host memory that holds the next tile, until the one after it is asked for.
static const void *take_gathered(pass *p, tile_name wanted) {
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

matrix gathered_acquire(pass *p, parameter *self, int64_t index) {
    const tensor *value = multiplied_tensor(p->model, self);
    matrix whole =
        packed_like(value, p->compute, p->space->exchange->weight, tensor_tile_rows(value, index));
    gathered_copy *copy = copy_of(p, self);
    if (copy && copy->holds[p->turn].of != self)
        copy->holds[p->turn] = (copy_contents){self, 0};
    if (copy && index < copy->holds[p->turn].tiles) {
        whole.data = store_acquire(p->store, &copy->tiles, index, ACCESS_READ).data;
        return whole;
    }
    const void *gathered = take_gathered(p, (tile_name){self, index});
    if (copy) {
        whole.data = store_acquire(p->store, &copy->tiles, index, ACCESS_REPLACE).data;
        copy->holds[p->turn].tiles++;
    }
    OP(p, upload, whole.data, gathered, packed_bytes(whole));
    return whole;
}

void gathered_release(pass *p, parameter *self, int64_t index) {
    if (copy_of(p, self))
        store_release(p->store, &copy_of(p, self)->tiles, index);
}
