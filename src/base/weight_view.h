// A borrowed view of a weight, or a part of one, in any stored type.
#pragma once

#include "base/matrix.h"
#include "base/sizes.h"

typedef struct weight_view {
    matrix codes;  // for a floating-point type, simply its values
    matrix scales; // absent unless the type keeps them beside the codes
} weight_view;

// `first` is a multiple of the type's dtype_row_unit.
static inline weight_view weight_rows(weight_view whole, int64_t first, int64_t count) {
    int64_t each = dtypes[whole.codes.type].scales.rows;
    return (weight_view){matrix_rows(whole.codes, first, count),
                         each ? matrix_rows(whole.scales, first / each, divide_up(count, each))
                              : NO_MATRIX};
}

// `first` is where a block starts, of codes and of scales.
static inline weight_view weight_columns(weight_view whole, int64_t first, int64_t count) {
    const dtype_entry *type = &dtypes[whole.codes.type];
    int64_t each = type->scales.columns;
    whole.codes.data = matrix_part_at(whole.codes, first / type->block_columns * type->block_bytes);
    whole.codes.columns = count;
    if (each) {
        whole.scales.data =
            matrix_part_at(whole.scales, first / each * dtypes[type->scales.type].block_bytes);
        whole.scales.columns = divide_up(count, each);
    }
    return whole;
}
