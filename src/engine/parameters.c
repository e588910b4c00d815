// Listing, reading and replacing parameters by name.
#include "engine/engine.h"

bool osp_parameter_at(const osp_engine *self, size_t index, osp_parameter *described) {
    if (index >= (size_t)self->model.parameter_count)
        return false;
    const parameter_shape *shape = &self->model.parameters[index].shape;
    *described = (osp_parameter){shape->name, shape->vector ? 1 : 2, shape->rows, shape->columns};
    return true;
}

static parameter *find_rows(osp_engine *self, const char *name, int64_t first_row, int64_t rows,
                            osp_error *error) {
    if (!engine_load_for_access(self, error))
        return NULL;
    model *whole = &self->model;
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

bool osp_get_parameter(osp_engine *self, const char *name, int64_t first_row, int64_t rows,
                       float *values, osp_error *error) {
    parameter *target = find_rows(self, name, first_row, rows, error);
    row_transfer request = {target, PART_VALUE, DTYPE_F32, first_row, rows, copy_out, &values};
    bool done = target && engine_place_for_access(self, 0, error) &&
                model_read_on_all_ranks(&self->model, &request, error);
    return engine_conclude(self, done, error);
}

static bool set_parameter(osp_engine *self, const char *name, int64_t first_row, int64_t rows,
                          const float *values, osp_error *error) {
    parameter *target = find_rows(self, name, first_row, rows, error);
    if (!target || (!target->weight.tiles && !engine_unplace(self, error)))
        return false;
    model_make_room(&self->model, target, false);
    bool trained_here =
        self->model.workspace && self->model.job.kind == JOB_TRAIN && target->trainable;
    if (!trained_here && self->model.job.kind != JOB_ACCESS && !engine_unplace(self, error))
        return false;
    return engine_place_for_access(self, 0, error) &&
           model_write(
               &self->model,
               &(row_transfer){target, PART_VALUE, DTYPE_F32, first_row, rows, copy_in, &values},
               error);
}

bool osp_set_parameter(osp_engine *self, const char *name, int64_t first_row, int64_t rows,
                       const float *values, osp_error *error) {
    return engine_conclude(self, set_parameter(self, name, first_row, rows, values, error), error);
}
