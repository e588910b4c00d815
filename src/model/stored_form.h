// How a parameter differs from the one that transformers has. Weights are used where they lie, and
// llama.cpp's converter has rearranged some, so the model computes in that order. What leaves it or
// enters it, such as an adapter, is in transformers' order.
#pragma once

#include "base/matrix.h"
#include "base/sizes.h"

// From `first` on, transformers' indices count [outer][inner][size], over and over, and ours
// [inner][outer][size].
typedef struct {
    int first, outer, inner, size; // no size: nothing moves
} regrouping;

typedef enum { VALUE_AS_IS, VALUE_PLUS_ONE, VALUE_NEGATIVE_EXP } value_change;

typedef struct {
    regrouping outputs, inputs; // of one matrix; a vector has only outputs
    bool flipped;               // transformers has each matrix the other way round
    value_change change;
    // Two parameters in a row, of one name, may each hold a part of transformers': the same outputs
    // of each of its `runs` matrices. The second stands for both, and has the LoRA factors.
    bool leads;
    int runs, first_output, all_outputs; // no runs: it is whole
} stored_form;

struct parameter_shape;

// Where a parameter's elements are in a dense array in another order.
typedef struct {
    regrouping order;
    int64_t first, count; // where ours start, and how many the array has
    int64_t step;
} map_axis;

typedef struct {
    int64_t rows, columns;      // of the array
    int64_t run_rows, run_step; // from one matrix of a stack to the next
    map_axis by_row, by_column;
    value_change change;
} element_map;

bool shape_is_original(const struct parameter_shape *shape);
// To the parameter as transformers has it.
element_map map_to_original(const struct parameter_shape *shape);

// The elements [first, end) of such an array.
typedef struct {
    void *data;
    dtype type;
    int64_t first, end;
} array_window;

// A run of the parameter's `rows` that has all of its elements in the window.
portion map_rows_in(const element_map *self, int64_t rows, array_window window);
// Each copies the elements that the window and the parameter's rows from `first_row` on share.
void map_scatter(const element_map *self, array_window to, matrix from, int64_t first_row);
void map_gather(const element_map *self, matrix to, int64_t first_row, array_window from);
