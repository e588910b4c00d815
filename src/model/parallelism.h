// The few places where a pass would differ if other processes took part in it. The arithmetic goes
// through this table there. exchange/ has the tables of data parallelism and tensor parallelism.
#pragma once

#include "model/tile_queue.h"

typedef struct parallelism {
    // Once the sequences are packed into the workspace's chunks, to which it may add. Lists the
    // table rows that the pass needs listed.
    bool (*prepare)(model *self, const sequence *rows, int64_t count, bool training,
                    const osp_observer *observer, osp_error *error);
    // As store_run.
    bool (*run)(model *self, int64_t stages, store_stage *stage, void *context,
                const osp_observer *observer, osp_error *error);

    // y = x W', which is added to y if `accumulate`, once the queue is finished.
    void (*multiply)(pass *p, tile_queue *queue, parameter *weight, matrix y, bool accumulate,
                     matrix x);
    // Adds up the f32 y of all processes. NULL unless each multiplies by a part of the weights.
    void (*add_up)(pass *p, matrix y);
    // A whole tile of a parameter's current value.
    weight_view (*value_acquire)(pass *p, parameter *self, int64_t index);
    void (*value_release)(pass *p, parameter *self, int64_t index);
    // As gradient_acquire and gradient_release, in weights.h.
    matrix (*gradient_acquire)(pass *p, parameter *self, int64_t index);
    void (*gradient_release)(pass *p, parameter *self, int64_t index, matrix sums);

    // The current value of a table's rows, which are listed in rising order.
    matrix (*look_up)(pass *p, table_kind kind, const int32_t *rows, int64_t count);
    // Completes the gradients of such rows, and leaves those that this process keeps. NULL where
    // its own are all there are.
    matrix (*complete_rows)(pass *p, parameter *table, const int32_t **rows, matrix sums);
    // Gives every process the sum of their counts. NULL where its own are all there are.
    void (*add_up_counts)(pass *p, double *host_total, const double *host_own, double *host_room,
                          int64_t count);
    bool lends_one_tile; // value_acquire reuses one buffer
} parallelism;

// Every tile is in the process's own store.
extern const parallelism on_its_own;
