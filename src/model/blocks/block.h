// A kind of block is one file in this folder, with one table. It computes the `f` of a residual
// block, for one chunk of tokens, and knows nothing of tiers, ranks, LoRA or other kinds.
#pragma once

#include "model/builder.h"
#include "model/layers.h"

// The memory that a block works in. While a job is being sized, the arenas only count.
typedef struct {
    const model *model;
    int64_t tokens;
    dtype compute;
    bool training;
    bool keeps; // what is saved lasts until the backward pass, which otherwise computes it again
    arena saved, scratch, host_scratch;
    matrix input;  // f32: the stream as the block found it
    matrix passed; // f32: the stream's passed columns; their gradient if `again`
    bool again;    // in the backward pass: the forward pass has seen these tokens before
    tensor *cache; // in generation: the block's pages or recurrent states, a tile for each
} block_room;

// Each takes a buffer with a row for each token: one that the backward pass needs of the forward
// pass, or one that lasts for a call.
matrix room_saved(block_room *room, dtype type, int64_t columns);
matrix room_scratch(block_room *room, dtype type, int64_t columns);
// As room_saved, for what cannot be computed again, such as a copy of passed columns.
matrix room_kept(block_room *room, dtype type, int64_t columns);
// Scratch memory of any shape.
matrix room_rows(block_room *room, dtype type, int64_t rows, int64_t columns);

typedef struct {
    dtype type;
    int64_t rows, columns; // the rows are a multiple of TILE_ROW_UNIT
} page_shape;

typedef struct block_kind {
    size_t bytes; // of its own struct
    // Adds its parameters, and fills in that struct.
    void (*declare)(block *self, builder *parts, const void *design);
    // Takes what it saves, and its scratch memory. Both passes begin with the same steps, so the
    // bytes that a plan counts are the bytes that they use.
    void (*carve)(const block *self, block_room *room);
    // Its state between tokens: what PAGE_TOKENS of them leave in the KV cache. NULL, or no rows,
    // for nothing.
    page_shape (*cache_page)(const block *self, dtype compute);
    // Or, of a recurrent block, the bytes that a row of any length leaves. NULL for none.
    int64_t (*state_bytes)(const block *self, dtype compute);
    // Its cost: how many weights a token is multiplied by.
    double (*token_weights)(const block *self, const model *owner);
    // y = f(x), with an f32 y. Without a y, it only fills in what it saves.
    void (*forward)(pass *p, const block *self, block_room room, matrix y, matrix x);
    // Gives the f32 dx, and adds to its parameters' gradients. It may write over dy.
    void (*backward)(pass *p, const block *self, block_room room, matrix dx, matrix dy);
    // Optional, in generation: starts to read what `forward` is likely to choose. It is given one
    // token, which has yet to pass the block before, and be multiplied by its `weights`.
    void (*expect)(pass *p, const block *self, block_room room, matrix x, double weights);
} block_kind;

// The cost of a dense block, in which every token meets every weight. It leaves banks out.
double all_block_weights(const block *self, const model *owner);
// The x of the forward pass, computed again.
void block_input(pass *p, const block *self, const block_room *room, matrix x);

// ---- A whole block, for the passes and their sizing ----

typedef struct {
    int64_t saved_bytes, scratch_bytes, host_scratch_bytes;
} block_sizes;

// For a full chunk of the model's geometry.
block_sizes block_measure(const model *owner, const block *self, bool training);
void block_forward(pass *p, int index);
void block_backward(pass *p, int index);
