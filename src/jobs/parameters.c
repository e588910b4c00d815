#include "jobs/parameters.h"

static parameter *find_rows(placed_model *placed, const char *name, int64_t first_row, int64_t rows,
                            osp_error *error) {
    if (!loaded_prepare_for_access(placed->loaded, error))
        return NULL;
    model *whole = &placed->loaded->model;
    parameter *found = NULL;
    for (int i = 0; !found && i < whole->parameter_count; i++)
        if (!strcmp(whole->parameters[i].shape.name, name) ||
            (i == whole->shape.head.weight && !strcmp(name, HEAD_NAME)))
            found = &whole->parameters[i];
    if (!found)
        error_set(error, OSP_ERROR_USAGE, "the model has no parameter named %s", name);
    else if (first_row < 0 || rows < 1 || rows > found->shape.rows - first_row)
        error_set(error, OSP_ERROR_USAGE,
                  "%s has %lld rows, so there are not %lld from row %lld on", name,
                  (long long)found->shape.rows, (long long)rows, (long long)first_row);
    else
        return found;
    return NULL;
}

// Rows come in order, so the caller's array is walked front to back.
static bool copy_out(void *context, int64_t first_row, matrix rows, osp_error *error) {
    float **next = context;
    (void)first_row, (void)error;
    memcpy(*next, rows.data, (size_t)(rows.rows * rows.stride_bytes));
    *next += rows.rows * rows.columns;
    return true;
}

static bool copy_in(void *context, int64_t first_row, matrix rows, osp_error *error) {
    const float **next = context;
    (void)first_row, (void)error;
    memcpy(rows.data, *next, (size_t)(rows.rows * rows.stride_bytes));
    *next += rows.rows * rows.columns;
    return true;
}

bool parameter_get_rows(placed_model *placed, const char *name, int64_t first_row, int64_t rows,
                        float *values, osp_error *error) {
    parameter *target = find_rows(placed, name, first_row, rows, error);
    row_transfer request = {target, PART_VALUE, DTYPE_F32, first_row, rows, copy_out, &values};
    return target && placed_ensure_access(placed, 0, error) &&
           model_read_on_all_ranks(&placed->loaded->model, &request, error);
}

bool parameter_set_rows(placed_model *placed, const char *name, int64_t first_row, int64_t rows,
                        const float *values, osp_error *error) {
    parameter *target = find_rows(placed, name, first_row, rows, error);
    if (!target || (!target->weight.tiles && !placed_release(placed, error)))
        return false;
    model *whole = &placed->loaded->model;
    model_make_room(whole, target, false);
    bool trained_here = whole->workspace && whole->job.kind == JOB_TRAIN && target->trainable;
    if (!trained_here && whole->job.kind != JOB_ACCESS && !placed_release(placed, error))
        return false;
    return placed_ensure_access(placed, 0, error) &&
           model_write(
               whole,
               &(row_transfer){target, PART_VALUE, DTYPE_F32, first_row, rows, copy_in, &values},
               error);
}
