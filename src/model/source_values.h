// The values of a parameter whose source is coded, in the parameter's own shape.
#pragma once

#include "model/model.h"
#include "store/decoding.h"

// A turned source is swept once for each so many of the parameter's rows, so fewer are wasteful.
enum { TURNED_ROWS = 32 };

// The memory that a decoder of its source should have. 0 unless that is coded.
int64_t source_decoder_bytes(const parameter *self);
// For the parameter's rows before `end_row`.
decoder source_decoder(const model *owner, const parameter *self, int64_t end_row, char *memory,
                       int64_t memory_bytes);
// `to` is f32, in host memory.
bool source_values(decoder *from, const parameter *self, int64_t first_row, matrix to,
                   osp_error *error);
