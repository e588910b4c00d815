// A model with no folder, config or engine: an architecture that a test builds, with random
// weights. Any failure of these fails the test.
#pragma once

#include "model/blocks/attention.h"
#include "model/blocks/mlp.h"
#include "sizing/sizing.h"
#include "unit.h"

enum { BARE_WIDTH = 160, BARE_VOCABULARY = 50, BARE_CONTEXT = 512 };

typedef struct {
    io_queue *io;
    io_file *file;
    backend *device;
    store *store;
    model model;
} bare_model;

typedef void block_adder(builder *parts);

// Every weight of the blocks is one that FP8 can hold, so `type`, FP8 or f32, changes no value.
void bare_open(bare_model *self, const char *folder, block_adder *add_blocks, dtype type);
void bare_close(bare_model *self);
// In `budget_bytes`, or if that is 0 in the smallest budget. Returns the geometry.
geometry bare_place(bare_model *self, workload job, int64_t budget_bytes);

void bare_add_attention(builder *parts, int heads, int key_heads, int head_size);
void bare_add_mlp(builder *parts, int inner_width);
