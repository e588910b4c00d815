// Whether two stored tensors hold the same numbers, whatever their dtypes.
#pragma once

#include "formats/tensor.h"
#include "io/io.h"

typedef struct {
    io_file *file;
    const stored_tensor *stored;
} open_tensor;

// They must be contiguous and of one shape. Reads them up to the first difference, through buffers
// of `spare_bytes` at most, or of 1 MiB if that is more.
bool tensors_compare(io_queue *queue, open_tensor one, open_tensor other, int64_t spare_bytes,
                     const osp_observer *observer, bool *equal, osp_error *error);
