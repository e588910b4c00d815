// Projections and norms, a tile at a time, for the chunk of a pass.
#pragma once

#include "model/builder.h"
#include "model/tile_queue.h"

// y = x W' + bias, with LoRA's term if the weight has factors. y is f32.
void project(pass *p, projection which, matrix y, matrix x);
// The same, where only the outputs from `first` on are wanted. The others may be left as they are.
void project_from(pass *p, projection which, matrix y, matrix x, int64_t first);
// dx is f32, and is added to if `accumulate`.
void project_backward(pass *p, projection which, matrix dx, bool accumulate, matrix dy, matrix x);

// LoRA's share of those, if the weight has factors. Each adds to what is f32.
void add_adapter_term(pass *p, projection which, matrix sums, matrix x);
void adapter_backward(pass *p, projection which, matrix dx, matrix dy, matrix x);

// y = x W' and no more, added to y if `accumulate`.
void multiply_by_weight(pass *p, parameter *weight, matrix y, bool accumulate, matrix x);

// Projections of one input whose outputs lie side by side, such as queries, keys and values.
typedef struct {
    projection parts[4];
    int count;
    int64_t outputs;
} joined_projection;

// Of `count` parts with so many outputs each. If only the first has a name, it gives them all.
joined_projection add_joined_projection(builder *parts, const char *const *modules, int64_t inputs,
                                        const int64_t *outputs, int count, bool biased);
// y may be of any type. `sums` has room for joined_sum_columns floats a token.
void project_joined(pass *p, const joined_projection *which, matrix y, matrix x, float *sums);
int64_t joined_sum_columns(const model *owner, const joined_projection *which);
void project_joined_backward(pass *p, const joined_projection *which, matrix dx, matrix dy,
                             matrix x);

// Without a norm, these only convert, and do nothing. `gradient` turns from dy into dx.
void normalize(pass *p, normalizer which, matrix y, matrix x);
void normalize_backward(pass *p, normalizer which, matrix gradient, matrix x);
// For a norm of each run of columns, such as a head. `sums` has room for two floats a run.
void normalize_runs_backward(pass *p, normalizer which, matrix gradient, matrix x, float *sums);

// The same two, for a norm of another form than the architecture's.
void normalize_as(pass *p, norm_form form, normalizer which, matrix y, matrix x);
void normalize_as_backward(pass *p, norm_form form, normalizer which, matrix gradient, matrix x,
                           float *sums);

// The half of project_backward that is not for dx, for one tile.
void add_tile_gradient(pass *p, parameter *weight, int64_t tile, matrix dy, matrix x);
// project_backward for one expert's LoRA factors, which have no dropout. It adds to dx.
void expert_factors_backward(pass *p, parameter *bank, int expert, matrix dx, matrix dy, matrix x);

// The `multiply` of a process on its own.
void multiply_by_tiles(pass *p, tile_queue *queue, parameter *weight, matrix y, bool accumulate,
                       matrix x);
adapter_buffers adapter_carve(const model *owner, arena *memory);
