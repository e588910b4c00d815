// The parallelism of a process that needs no other.
#include "model/embedding.h"
#include "model/layers.h"
#include "model/parallelism.h"
#include "model/update.h"
#include "model/weights.h"

static bool prepare(model *self, const sequence *rows, int64_t count, bool training,
                    const osp_observer *observer, osp_error *error) {
    (void)observer, (void)error;
    for (table_kind kind = 0; kind < TABLES; kind++) {
        row_list *list = &self->workspace->looked_up[kind];
        list->count = training && table_is_trained(self, kind)
                          ? list_table_rows(self, kind, rows, count, list->host_rows)
                          : 0;
    }
    return true;
}

static bool run(model *self, int64_t stages, store_stage *stage, void *context,
                const osp_observer *observer, osp_error *error) {
    return store_run(self->store, stages, stage, context, observer, error);
}

static matrix look_up(pass *p, table_kind kind, const int32_t *rows, int64_t count) {
    return current_rows(p, table_of(p->model, kind), rows, count);
}

const parallelism on_its_own = {.prepare = prepare,
                                .run = run,
                                .multiply = multiply_by_tiles,
                                .value_acquire = own_value_acquire,
                                .value_release = own_value_release,
                                .gradient_acquire = own_gradient_acquire,
                                .gradient_release = own_gradient_release,
                                .look_up = look_up};
