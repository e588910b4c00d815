// Where a tile lies in its file, and where it lands in memory. Transfers move whole disk blocks, so
// its memory holds, in this order:
//
// 1. the blocks that hold its rows, which those of a narrowed tensor then fill only by half;
// 2. if the type has f32 scales beside its codes: those, spread so that each row has its own;
// 3. if it has any scales there: the blocks that hold them. Others than f32 are used where they
// land.
#include "store/internal.h"

#include <math.h>

// ---- Rows

// In its home.
static int64_t stride_of(const tile *piece) {
    return tile_codes(piece, NULL, 0).stride_bytes * tensor_home_factor(piece->whole);
}

// Of a tile's first row. A spilled tensor's file is not the tensor's to know.
static file_place home_of(const tile *piece) {
    const tensor *whole = piece->whole;
    const int64_t row = piece->first_row, rows = tensor_section_rows(whole);
    file_place home = {whole->file, whole->offset, whole->type};
    if (whole->shard.packed) {
        home.offset += tensor_tile_at(whole, row) * packed_tile_bytes(whole) +
                       row_in_tile(whole, row) * whole->stride_bytes;
        return home;
    }
    if (whole->spilled)
        home.offset += row / rows * spilled_section_bytes(whole);
    else
        home = tensor_section_home(whole, row / rows);
    home.offset += row % rows * stride_of(piece);
    return home;
}

static int64_t block_bytes(int64_t bytes, bool aligned) {
    return round_up(bytes, IO_ALIGNMENT) + (aligned ? 0 : IO_ALIGNMENT);
}

// For the bytes [first, end) from `home` on, where `memory` stands for the block that has `home`.
static io_request request_for(file_place home, int64_t first, int64_t end, char *memory) {
    const int64_t from = round_down(home.offset + first, IO_ALIGNMENT), to = home.offset + end;
    return (io_request){.file = home.file,
                        .data = memory + from - round_down(home.offset, IO_ALIGNMENT),
                        .offset = from,
                        .bytes = round_up(to, IO_ALIGNMENT) - from,
                        .needed_bytes = to - from};
}

io_request tile_request(const tile *piece, int64_t first_row) {
    return request_for(home_of(piece), first_row * stride_of(piece),
                       piece->filled_rows * stride_of(piece), piece->memory);
}

char *tile_data(const tile *piece) {
    const dtype type = tile_codes(piece, NULL, 0).type;
    return piece->memory +
           round_down(home_of(piece).offset % IO_ALIGNMENT, dtypes[type].alignment_bytes);
}

// `to` is not after `from`. The loops have a fixed length, so that the compiler vectorizes them.
static void narrow(char *to, const char *from, dtype type, int64_t count) {
    enum { AT_ONCE = 256 };
    float values[AT_ONCE] = {0};
    uint16_t halves[AT_ONCE];
    for (int64_t done = 0; done < count; done += AT_ONCE) {
        const size_t now = (size_t)min64(AT_ONCE, count - done);
        memcpy(values, from + done * (int64_t)sizeof *values, now * sizeof *values);
        if (type == DTYPE_BF16)
            for (int i = 0; i < AT_ONCE; i++)
                halves[i] = bf16_from_float(values[i]);
        else
            for (int i = 0; i < AT_ONCE; i++)
                halves[i] = f16_from_float(values[i]);
        memcpy(to + done * (int64_t)sizeof *halves, halves, now * sizeof *halves);
    }
}

// ---- Scales

static bool spreads_scales(const tensor *whole) {
    return dtypes[whole->type].scales.type == DTYPE_F32;
}

static int64_t stored_scale_stride(const tensor *whole) {
    return tensor_first_scales(whole).stride_bytes;
}

// Which row of its matrix's stored scales a row of the tile has.
static int64_t scale_row_of(const tile *piece, int64_t row) {
    const stored_scales *scales = piece->whole->scales;
    return (piece->first_row % scales->matrix_rows + row) / scales->block_rows;
}

static file_place scales_home(const tile *piece) {
    const stored_scales *scales = piece->whole->scales;
    file_place home = scales->homes[piece->first_row / scales->matrix_rows];
    home.offset += scale_row_of(piece, 0) * stored_scale_stride(piece->whole);
    return home;
}

// Where parts 2 and 3 start.
static int64_t spread_scales_offset(const tensor *whole, int64_t rows) {
    return block_bytes(rows * whole->stride_bytes, false);
}

static int64_t stored_scales_offset(const tensor *whole, int64_t rows) {
    const int64_t stride = spreads_scales(whole) ? tensor_scales(whole, NULL, 0).stride_bytes : 0;
    return spread_scales_offset(whole, rows) + block_bytes(rows * stride, true);
}

int64_t landing_bytes(const tensor *whole, int64_t rows, bool aligned) {
    if (!whole->scales)
        return block_bytes(rows * whole->stride_bytes * tensor_home_factor(whole), aligned);
    const int64_t scale_rows = divide_up(rows - 1, whole->scales->block_rows) + 1;
    return stored_scales_offset(whole, rows) +
           block_bytes(scale_rows * stored_scale_stride(whole), false);
}

io_request tile_scales_request(const tile *piece) {
    const tensor *whole = piece->whole;
    if (!whole->scales)
        return (io_request){0};
    const int64_t rows = scale_row_of(piece, piece->filled_rows - 1) + 1 - scale_row_of(piece, 0);
    return request_for(scales_home(piece), 0, rows * stored_scale_stride(whole),
                       piece->memory + stored_scales_offset(whole, piece->filled_rows));
}

static int64_t landed_scales_offset(const tile *piece) {
    return stored_scales_offset(piece->whole, piece->filled_rows) +
           scales_home(piece).offset % IO_ALIGNMENT;
}

matrix tile_scales(const tile *piece, char *memory) {
    const tensor *whole = piece->whole;
    if (!whole->scales)
        return NO_MATRIX;
    memory += spreads_scales(whole) ? spread_scales_offset(whole, piece->filled_rows)
                                    : landed_scales_offset(piece);
    return tensor_scales(whole, memory, piece->filled_rows);
}

static float load_scale(const char *row, dtype type, int64_t column) {
    if (dtype_is_compute_type(type))
        return number_load(row + column * dtype_bytes(type), type);
    const int exponent = (uint8_t)row[column];
    return exponent == UINT8_MAX ? NAN : ldexpf(1, exponent - 127);
}

static void spread_scales(const tile *piece) {
    const tensor *whole = piece->whole;
    const stored_scales *stored = whole->scales;
    const matrix spread = tile_scales(piece, piece->memory);
    const char *next = piece->memory + landed_scales_offset(piece);
    for (int64_t row = 0; row < spread.rows; row++) {
        float *to = matrix_row(spread, row);
        if (row && scale_row_of(piece, row) == scale_row_of(piece, row - 1)) {
            memcpy(to, matrix_row(spread, row - 1), (size_t)spread.stride_bytes);
            continue;
        }
        for (int64_t i = 0; i < spread.columns; i++)
            to[i] = load_scale(next, stored->homes[0].type,
                               i * dtypes[whole->type].scales.columns / stored->block_columns);
        next += stored_scale_stride(whole);
    }
}

// ---- Both

weight_view tile_view(const tile *piece) {
    return (weight_view){tile_codes(piece, tile_data(piece), piece->filled_rows),
                         tile_scales(piece, piece->memory)};
}

void tile_settle(const tile *piece) {
    // A file may hold a tensor at an odd offset; kernels need whole elements aligned.
    const char *landed = piece->memory + home_of(piece).offset % IO_ALIGNMENT;
    if (piece->whole->narrowed)
        narrow(tile_data(piece), landed, piece->whole->type,
               piece->filled_rows * piece->whole->columns);
    else if (landed != tile_data(piece))
        memmove(tile_data(piece), landed, (size_t)(piece->filled_rows * stride_of(piece)));
    if (piece->whole->scales && spreads_scales(piece->whole))
        spread_scales(piece);
}
