#include "model/pass.h"

#include "base/random.h"

pass pass_begin(model *self) {
    turn now = store_turn(self->store);
    bool idle = now != TURN_RUN || store_has_failed(self->store);
    return (pass){.model = self,
                  .space = self->workspace,
                  .store = self->store,
                  .device = idle ? (backend *)&idle_backend : self->device,
                  .compute = self->job.compute,
                  .turn = now};
}

void pass_enter_chunk(pass *p, int64_t index) {
    p->chunk = p->space->chunks[index];
    p->chunk_index = index;
    if (p->device->gpu) {
        if (p->space->with_places == &p->space->chunks[index])
            return;
        p->space->with_places = &p->space->chunks[index];
    }
    int64_t long_after = p->model->shape.long_after;
    token_place *next = p->space->host_places;
    for (int64_t i = 0; i < p->chunk.count && is_running(p); i++) {
        const sequence *row = &p->chunk.rows[i];
        for (int32_t position = row->position; position < row->position + row->count; position++)
            *next++ = (token_place){position, long_after && row->length > long_after,
                                    random_derive(row->random_key, (uint64_t)position)};
    }
    OP(p, upload, p->space->places, p->space->host_places, p->chunk.tokens * (int64_t)sizeof *next);
}

matrix stream_acquire(pass *p, tile_access access) {
    tensor *stream = &p->space->stream;
    if (access == ACCESS_REPLACE)
        return store_fill(p->store, stream, p->chunk_index, 0, p->chunk.tokens);
    return matrix_rows(store_acquire(p->store, stream, p->chunk_index, access), 0, p->chunk.tokens);
}

void stream_release(pass *p) {
    store_release(p->store, &p->space->stream, p->chunk_index);
}

void drop(pass *p, dropout_form form, matrix x) {
    if (form.probability > 0)
        OP(p, dropout, form, x, p->space->places);
}
