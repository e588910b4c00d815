// A model's quantized weights, converted once and kept in a file under the offload folder.
//
// model_quantize gives those weights their sizes, which is all that a plan needs. quantize_bind
// then gives them their bytes, before the model is placed.
#pragma once

#include "model/model.h"

typedef struct {
    io_queue *io;
    const char *offload_folder;
    int64_t memory_bytes;     // that a conversion may take; it takes quantize_least_bytes anyway
    int64_t other_disk_bytes; // that have to stay free there
    const osp_observer *observer;
} quantize_request;

// Ties the quantized weights to their file, which is made first unless an undamaged one matches the
// model's own files. The caller closes the result when the model is done with. NULL on failure.
io_file *quantize_bind(model *whole, const quantize_request *request, osp_error *error);

// ---- conversion.c

// The least memory that a conversion takes, and the bytes of all quantized weights.
int64_t quantize_least_bytes(const model *whole);
int64_t quantize_disk_bytes(const model *whole);
// What a conversion, or the check of a file, takes.
int64_t quantize_memory_bytes(const model *whole, const quantize_request *request);
// Writes a new file: `header`, of whole disk blocks, and then each quantized weight at its offset.
// The checksum is the XXH3 of all that follows the header.
bool quantize_convert(const model *whole, const quantize_request *request, const buffer *header,
                      const char *path, uint64_t *checksum, osp_error *error);
