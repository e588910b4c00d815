// Hyper-connections: several residual streams, in the first of the passed columns, each followed by
// the weight with which the next result joins it:
//
//   [stream 0 | stream 1 | ... | weight 0, weight 1, ...]
//
// The stream proper then holds only a block's input or its result, and blocks have no skip of their
// own. This is what the kinds that work on all streams share.
#pragma once

#include "model/blocks/block.h"

enum { STREAM_LIMIT = 64 };

typedef struct {
    int count;
    bool begins; // the block's input is the embedding, which each stream starts as
} stream_set;

static inline int64_t stream_set_columns(int count, int64_t width) {
    return count * (width + 1);
}

typedef struct {
    matrix passed, passed_weights; // or their gradients, in the backward pass
    matrix joined, weights;        // f32, kept: the streams once the input has joined, and by what
    matrix wide;                   // f32 scratch, as wide as all streams
} stream_buffers;

stream_buffers streams_carve(stream_set set, block_room *room);
// Adds the block's input to each stream, by its weight.
void streams_join(pass *p, stream_set set, const stream_buffers *own, const block_room *room);
// From the streams' gradient to dx and that of the weights.
void streams_join_backward(pass *p, const stream_buffers *own, const block_room *room, matrix dx);

// Between one row and as many runs of that width: every run = one, and one = the sum of the runs.
void repeat_in_runs(pass *p, matrix runs, matrix one);
void sum_runs(pass *p, matrix one, matrix runs);
// Each run = its weight * one. The backward pass writes over `scratch`, which may be `gradient`.
void weigh_into_runs(pass *p, matrix runs, matrix one, matrix weights);
void weigh_into_runs_backward(pass *p, matrix d_one, matrix d_weights, matrix gradient, matrix one,
                              matrix weights, matrix scratch);

// A norm of each stream, with its own part of the weight. `gradient` turns from dy into dx.
void normalize_streams(pass *p, int weight, matrix y, matrix x);
void normalize_streams_backward(pass *p, int weight, matrix gradient, matrix x);
