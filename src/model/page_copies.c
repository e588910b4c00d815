#include "model/page_copies.h"

#include "model/pass.h"

typedef struct {
    model *model;
    const page_copy *copies;
} copying;

static void copy_page(void *context, int64_t stage) {
    const copying *self = context;
    const page_copy copy = self->copies[stage];
    pass p = pass_begin(self->model);
    for (int i = 0; i < p.model->shape.block_count; i++) {
        tensor *cache = &p.space->blocks[i].cache;
        if (!cache->rows || cache->kind != STATE_KV)
            continue;
        const matrix from = store_acquire(p.store, cache, copy.from, ACCESS_READ);
        OP(&p, convert, store_acquire(p.store, cache, copy.to, ACCESS_REPLACE), from);
        store_release(p.store, cache, copy.to);
        store_release(p.store, cache, copy.from);
    }
}

void model_copy_pages(model *self, const page_copy *copies, int64_t count) {
    if (count)
        (void)store_run(self->store, count, copy_page, &(copying){self, copies}, NULL,
                        &(osp_error){0});
}
