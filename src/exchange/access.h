// Rows of a parameter's value or moments, to and from the host, a few at a time. With ranks, they
// go between their owners and rank 0.
#pragma once

#include "model/model.h"

typedef enum { PART_VALUE, PART_FIRST_MOMENT, PART_SECOND_MOMENT } parameter_part;

// Takes or fills some dense rows in host memory.
typedef bool row_handler(void *context, int64_t first_row, matrix host_rows, osp_error *error);

typedef struct {
    parameter *target;
    parameter_part part;
    dtype type; // of the rows that the handler sees
    int64_t first_row, rows;
    row_handler *handle;
    void *context;
} row_transfer;

// These need a placement for training or for access, and flush first. Moments are written whole.
// All ranks make the call, and only rank 0's handler hears of it.
bool model_read(model *self, const row_transfer *request, osp_error *error);
bool model_read_on_all_ranks(model *self, const row_transfer *request, osp_error *error);
bool model_write(model *self, const row_transfer *request, osp_error *error);

// Gives each parameter that `is_decoded` its source's value, unless it has one.
bool model_decode_trained(model *self, const osp_observer *observer, osp_error *error);

// The scratch memory that they take, in the back end's memory and in the host's.
int64_t access_scratch_bytes(const model *self);
int64_t access_host_scratch_bytes(const model *self);
