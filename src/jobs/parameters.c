#include "jobs/parameters.h"

// Of a weight in two parts, the first.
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
    const int64_t all = found ? map_to_original(&found->shape).rows : 0;
    if (!found)
        error_set(error, OSP_ERROR_USAGE, "the model has no parameter named %s", name);
    else if (first_row < 0 || rows < 1 || rows > all - first_row)
        error_set(error, OSP_ERROR_USAGE,
                  "%s has %lld rows, so there are not %lld from row %lld on", name, (long long)all,
                  (long long)rows, (long long)first_row);
    else
        return found;
    return NULL;
}

// Some rows of transformers' parameter, in the caller's array.
typedef struct {
    element_map map;
    array_window window;
    portion rows; // ours, that have their elements
} selection;

static selection select_rows(const parameter *target, int64_t first_row, int64_t rows,
                             const float *values) {
    selection self = {.map = map_to_original(&target->shape), .rows = {first_row, rows}};
    self.window = (array_window){(float *)values, DTYPE_F32, first_row * self.map.columns,
                                 (first_row + rows) * self.map.columns};
    if (!shape_is_original(&target->shape))
        self.rows = map_rows_in(&self.map, target->shape.rows, self.window);
    return self;
}

static bool copy_out(void *context, int64_t first_row, matrix rows, osp_error *error) {
    const selection *self = context;
    (void)error;
    map_scatter(&self->map, self->window, rows, first_row);
    return true;
}

static bool copy_in(void *context, int64_t first_row, matrix rows, osp_error *error) {
    const selection *self = context;
    (void)error;
    map_gather(&self->map, rows, first_row, self->window);
    return true;
}

static row_transfer transfer_of(parameter *target, selection *chosen, row_handler *handle) {
    return (row_transfer){target, PART_VALUE, DTYPE_F32, chosen->rows.first, chosen->rows.count,
                          handle, chosen};
}

static bool get_part(model *whole, parameter *part, selection chosen, osp_error *error) {
    const row_transfer request = transfer_of(part, &chosen, copy_out);
    return !request.rows || model_read_on_all_ranks(whole, &request, error);
}

bool parameter_get_rows(placed_model *placed, const char *name, int64_t first_row, int64_t rows,
                        float *values, osp_error *error) {
    parameter *target = find_rows(placed, name, first_row, rows, error);
    bool done = target && placed_ensure_access(placed, 0, error);
    for (int i = 0; done && i <= target->shape.stored.leads; i++)
        done = get_part(&placed->loaded->model, target + i,
                        select_rows(target + i, first_row, rows, values), error);
    return done;
}

// Whether the rows are whole rows of ours too, so that nothing of the old value has to be kept.
static bool can_set(const parameter *target, const selection *chosen, osp_error *error) {
    const parameter_shape *shape = &target->shape;
    if (shape->stored.runs || shape->stored.change == VALUE_NEGATIVE_EXP)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "%s cannot be set on a GGUF file, which holds it in another form; use the "
                    "original model",
                    shape->name);
    return chosen->rows.count * shape->columns == chosen->window.end - chosen->window.first ||
           FAIL(error, OSP_ERROR_UNSUPPORTED,
                "a GGUF file has the rows of %s in another order, so set them all at once",
                shape->name);
}

bool parameter_set_rows(placed_model *placed, const char *name, int64_t first_row, int64_t rows,
                        const float *values, osp_error *error) {
    parameter *target = find_rows(placed, name, first_row, rows, error);
    if (!target)
        return false;
    selection chosen = select_rows(target, first_row, rows, values);
    if (!can_set(target, &chosen, error) ||
        (!target->weight.tiles && !placed_release(placed, error)))
        return false;
    model *whole = &placed->loaded->model;
    model_make_room(whole, target, false);
    bool trained_here = whole->workspace && whole->job.kind == JOB_TRAIN && target->trainable;
    if (!trained_here && whole->job.kind != JOB_ACCESS && !placed_release(placed, error))
        return false;
    const row_transfer request = transfer_of(target, &chosen, copy_in);
    return placed_ensure_access(placed, 0, error) && model_write(whole, &request, error);
}
