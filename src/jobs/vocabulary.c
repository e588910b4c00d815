// Growing the token embedding and the head. Their state waits on disk while they change shape.
#include "base/sizes.h"
#include "io/spool.h"
#include "jobs/parameters.h"
#include "model/families/family.h"

#include <stdlib.h>

typedef struct {
    parameter *target, before;
    spool *kept;  // a record for each part
    double *sums; // of each column of the value
    parameter_part part;
} table;

static parameter_part last_part(const model *whole, const table *self) {
    return self->before.has_moments ? model_moment_tensors(whole, self->target) : PART_VALUE;
}

static bool keep_rows(void *context, int64_t first_row, matrix rows, osp_error *error) {
    table *self = context;
    (void)first_row;
    for (int64_t i = 0; self->part == PART_VALUE && i < rows.rows; i++)
        for (int64_t j = 0; j < rows.columns; j++)
            self->sums[j] += ((const float *)matrix_row(rows, i))[j];
    return spool_write(self->kept, rows.data, rows.rows * rows.stride_bytes, error);
}

// A new token starts as the mean of the others, so its logit is never the highest.
static bool fill_rows(void *context, int64_t first_row, matrix rows, osp_error *error) {
    table *self = context;
    int64_t old_count = self->before.shape.rows;
    int64_t old_rows = min64(max64(old_count - first_row, 0), rows.rows);
    for (int64_t i = old_rows; i < rows.rows; i++) {
        memset(matrix_row(rows, i), 0, (size_t)rows.stride_bytes);
        for (int64_t j = 0; self->part == PART_VALUE && j < rows.columns; j++)
            ((float *)matrix_row(rows, i))[j] = (float)(self->sums[j] / (double)old_count);
    }
    return !old_rows || spool_read_part(self->kept, self->part, first_row * rows.stride_bytes,
                                        rows.data, old_rows * rows.stride_bytes, error);
}

static row_transfer all_rows(table *self, row_handler *handle) {
    parameter *target = self->target;
    dtype type = self->part == PART_VALUE ? DTYPE_F32 : target->moments[0].type;
    return (row_transfer){target, self->part, type, 0, target->shape.rows, handle, self};
}

static bool put_aside(placed_model *placed, table *self, osp_error *error) {
    self->before = *self->target;
    self->sums = calloc((size_t)self->target->shape.columns, sizeof *self->sums);
    bool done =
        (self->sums || FAIL_MEMORY(error)) &&
        (self->kept = spool_open(placed->runtime->io, placed->runtime->spill_folder.text, error));
    for (self->part = 0; done && self->part <= last_part(&placed->loaded->model, self);
         self->part++) {
        row_transfer all = all_rows(self, keep_rows);
        done =
            model_read(&placed->loaded->model, &all, error) && spool_end_record(self->kept, error);
    }
    return done;
}

static bool bring_back(model *whole, table *self, osp_error *error) {
    bool done = true;
    for (self->part = 0; done && self->part <= last_part(whole, self); self->part++) {
        row_transfer all = all_rows(self, fill_rows);
        done = model_write(whole, &all, error);
    }
    return done;
}

// The model's file no longer has its shape, so from here on it has only a value of its own.
static void reshape(model *whole, table *self, int64_t rows) {
    self->before = *self->target;
    *self->target = (parameter){.shape = self->before.shape, .trainable = self->before.trainable};
    self->target->shape.rows = rows;
    model_make_room(whole, self->target, self->before.has_moments);
}

static void set_vocabulary(model *whole, int64_t tokens) {
    architecture *shape = &whole->shape;
    shape->vocabulary = shape->parameters[shape->embedding.tokens].rows =
        shape->parameters[shape->head.weight].rows = tokens;
}

// The old tensors stay where they were, so a failure can go back to them.
static bool grow(placed_model *placed, table *tables, int count, int64_t tokens, osp_error *error) {
    model *whole = &placed->loaded->model;
    set_vocabulary(whole, tokens);
    for (int i = 0; i < count; i++)
        reshape(whole, &tables[i], tokens);
    bool done = placed_ensure_access(placed, 0, error);
    for (int i = 0; done && i < count; i++)
        done = bring_back(whole, &tables[i], error);
    if (done)
        return true;
    if (!placed_release(placed, &(osp_error){0}))
        return loaded_give_up(placed->loaded, error);
    set_vocabulary(whole, tables[0].before.shape.rows);
    for (int i = 0; i < count; i++)
        *tables[i].target = tables[i].before;
    return false;
}

// An adapter that holds one of the tables now needs the other too, or their sizes would differ.
static bool hold_both_tables(placed_model *placed) {
    int tables[] = {placed->loaded->model.shape.embedding.tokens,
                    placed->loaded->model.shape.head.weight};
    if (loaded_holding(placed->loaded, tables[0]) == NOT_HELD &&
        loaded_holding(placed->loaded, tables[1]) == NOT_HELD)
        return false;
    for (int i = 0; i < COUNT_OF(tables); i++)
        if (placed->loaded->adapter.holdings[tables[i]] == NOT_HELD)
            placed->loaded->adapter.holdings[tables[i]] = HELD_FROZEN;
    return true;
}

bool vocabulary_resize(placed_model *placed, int64_t tokens, bool training_begun,
                       osp_error *error) {
    if (!loaded_prepare_for_access(placed->loaded, error))
        return false;
    model *whole = &placed->loaded->model;
    const architecture *shape = &whole->shape;
    if (tokens < shape->vocabulary || tokens > VOCABULARY_LIMIT)
        return FAIL(error, OSP_ERROR_USAGE,
                    "the vocabulary has room for %lld tokens and can only grow, up to %d, so it "
                    "cannot have %lld",
                    (long long)shape->vocabulary, VOCABULARY_LIMIT, (long long)tokens);
    if (tokens == shape->vocabulary)
        return true;
    const int inputs = shape->embedding.layer_inputs;
    if (inputs != NO_PARAMETER && tokens > shape->parameters[inputs].rows)
        return FAIL(error, OSP_ERROR_UNSUPPORTED,
                    "%s has rows for %lld tokens, and Overspill cannot add to them; resize the "
                    "model with transformers",
                    shape->parameters[inputs].name, (long long)shape->parameters[inputs].rows);

    table tables[] = {{.target = &whole->parameters[shape->embedding.tokens]},
                      {.target = &whole->parameters[shape->head.weight]}};
    int count = tables[0].target == tables[1].target ? 1 : 2;
    // The spools take the place of a file's buffer, which every placement has room for.
    bool done = placed_ensure_access(placed, 0, error) && model_flush(whole, error);
    for (int i = 0; done && i < count; i++)
        done = put_aside(placed, &tables[i], error);
    done = done && placed_release(placed, error) && grow(placed, tables, count, tokens, error);
    for (int i = 0; i < count; i++) {
        spool_close(tables[i].kept);
        free(tables[i].sums);
    }
    if (!done)
        return false;
    encoder_close(placed->loaded->text.encoder); // it refuses the new ids
    placed->loaded->text.encoder = NULL;
    if (!hold_both_tables(placed) && (placed->runtime->options.lora.rank ||
                                      (training_begun && loaded_has_adapter(placed->loaded))))
        notify(&placed->runtime->observer,
               "LoRA leaves the new tokens' rows frozen, and an adapter's export "
               "does not hold them");
    return true;
}
