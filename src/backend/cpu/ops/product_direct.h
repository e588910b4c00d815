// a b' for up to eight rows of a, as in decoding. b is read once, where it lies, and transposed in
// registers, so that each lane adds up one output in the order of the index.
//
// A lane does not take the row next to its neighbour's, but a run of rows of its own. Memory then
// sees a few long streams, which it serves as fast as any pattern, and faster than a single one.
#pragma once

#include "backend/cpu/ops/cells.h"

enum {
    DIRECT_ROWS = 8,           // of a, at most
    DIRECT_DEPTH = 16 * 1024,  // cells
    CONVERTED_DEPTH = 256,     // cells
    SHORTEST_RUN_BYTES = 1024, // of a row; shorter ones do not repay scattering their sums
    DIRECT_AHEAD_BYTES = 256,
    // Rows whole pages apart crowd one set of the L1 cache, so the second vector stays this far
    // back.
    LAG_BYTES = 1024,
};
_Static_assert((DIRECT_DEPTH * DIRECT_ROWS) <= PACKED_FLOATS, "a fits");
_Static_assert(2 * LANES * CONVERTED_DEPTH <= SPARE_FLOATS, "two vectors of rows fit");

// The kernel comes in these heights. Two vectors of sums hide their latency where one would not.
static int direct_height(int64_t rows) {
    return (int)(rows == 1 ? 1 : round_up(rows, 2));
}

INLINE int direct_vectors(int height) {
    return height <= 2 || REGISTERS > 16 ? 2 : 1;
}

INLINE vec alternate(vec even, vec odd) {
    return vec_select((vec_bits)((vec_to_ints(vec_lanes()) & 1) == 0), even, odd);
}

// With one vector, every product would need a load of its own. So the cells of two rows of a are
// interleaved and loaded together, for alternate lanes, and b's lanes meet them twice: as they are,
// and swapped. Each output is still one chain, but in a lane that this function moves it to or
// from.
INLINE void twist(vec sums[2], bool back) {
    const vec first = sums[0], second = back ? vec_swap_neighbours(sums[1]) : sums[1];
    const vec crossed = alternate(second, first);
    sums[0] = alternate(first, second);
    sums[1] = back ? crossed : vec_swap_neighbours(crossed);
}

// Adds cell k of a line of each row.
INLINE void add_cell(vec *sum, const float *line, int k, vec b, int height, bool paired) {
    if (direct_vectors(height) == 2) {
        UNROLLED_FOR (int i = 0; i < height; i++)
            sum[i] = add_product(sum[i], vec_splat(line[i * LINE_CELLS + k]), b, paired);
        return;
    }
    const vec swapped = vec_swap_neighbours(b);
    UNROLLED_FOR (int i = 0; i < height; i += 2) {
        const vec two = vec_splat_two(line + (i + k % 2) * LINE_CELLS + k / 2 * 2);
        sum[i] = add_product(sum[i], two, b, paired);
        sum[i + 1] = add_product(sum[i + 1], two, swapped, paired);
    }
}

// What the kernel adds in one call. Each vector has LANES rows of b, and its own place along them.
typedef struct {
    vec sums[2][DIRECT_ROWS];
    const float *a[2]; // a line of cells of each row in turn
    const char *b[2];
    int64_t stride_bytes, ahead_bytes;
} stretch;

INLINE void stretch_kernel(stretch *job, int64_t words, int height, word_kind kind) {
    const int vectors = direct_vectors(height), cells = 4 * word_cells(kind);
    const int64_t stride = job->stride_bytes, ahead = job->ahead_bytes;
    const float *a[2] = {job->a[0], job->a[1]};
    const char *b[2] = {job->b[0], job->b[1]}, *last = b[0] + 4 * words - CACHE_LINE_BYTES;
    vec sum[2][DIRECT_ROWS], next[4];
    UNROLLED_FOR (int i = 0; i < vectors * height; i++)
        sum[i / height][i % height] = job->sums[i / height][i % height];
    vec_load_columns(next, b[0], stride);
    while (b[0] <= last) {
        const char *lines[] = {b[0], b[1], b[0] < last ? b[0] : b[0] - CACHE_LINE_BYTES};
        UNROLLED_FOR (int turn = 0; turn < 4 * vectors; turn++) {
            const int v = turn % vectors, quarter = turn / vectors, first = quarter * cells;
            UNROLLED_FOR (int i = 0; i < LANES / 4; i++)
                __builtin_prefetch(b[v] + ahead + (quarter * LANES / 4 + i) * stride);
            // The additions wait on each other, so the next words are transposed in the meantime.
            const vec these[4] = {next[0], next[1], next[2], next[3]};
            const char *following = lines[(turn + 1) % vectors + (turn + 1) / (4 * vectors) * 2];
            UNROLLED_FOR (int k = 0; k < cells; k++) {
                if (k == cells / 2)
                    vec_load_columns(next, following + (turn + 1) / vectors * 16, stride);
                const float *line = a[v] + (first + k) / LINE_CELLS * LINE_CELLS * height;
                add_cell(sum[v], line, (first + k) % LINE_CELLS, cell_of(these, k, kind), height,
                         kind == WORD_PAIR);
            }
        }
        UNROLLED_FOR (int v = 0; v < vectors; v++) {
            a[v] += 4 * cells * height;
            b[v] += CACHE_LINE_BYTES;
            __asm__("" : "+r"(b[v])); // or the compiler keeps a pointer for every row
        }
    }
    UNROLLED_FOR (int i = 0; i < vectors * height; i++)
        job->sums[i / height][i % height] = sum[i / height][i % height];
}

INLINE void stretch_of_height(stretch *job, int64_t words, int height, word_kind kind) {
    if (HAS_PAIRS && kind == WORD_PAIR)
        stretch_kernel(job, words, height, WORD_PAIR);
    else if (kind == WORD_TWO_BF16)
        stretch_kernel(job, words, height, WORD_TWO_BF16);
    else if (kind == WORD_TWO_F16)
        stretch_kernel(job, words, height, WORD_TWO_F16);
    else
        stretch_kernel(job, words, height, WORD_F32);
}

static __attribute__((noinline)) void add_words(stretch *job, int64_t words, int height,
                                                word_kind kind) {
    const int twisted = direct_vectors(height) == 1 ? height : 0;
    for (int i = 0; i < twisted; i += 2)
        twist(&job->sums[0][i], false);
    if (height == 1)
        stretch_of_height(job, words, 1, kind);
    else if (height == 2)
        stretch_of_height(job, words, 2, kind);
    else if (height == 4)
        stretch_of_height(job, words, 4, kind);
    else if (height == 6)
        stretch_of_height(job, words, 6, kind);
    else
        stretch_of_height(job, words, 8, kind);
    for (int i = 0; i < twisted; i += 2)
        twist(&job->sums[0][i], true);
}

// Some rows of b, and their sums. Lane i of vector v takes `run` rows from (v * LANES + i) * run.
typedef struct {
    product job;
    int64_t run;
    int height;
    int64_t in_place; // columns; a tail, or values to be rounded, are converted on the way
    cpu_scratch *scratch;
    stretch adding;
} bundle;

// The rows that a vector's lanes have at one step of their runs. Only a run of one may lack some.
static matrix lane_rows(const bundle *self, int v, int64_t step) {
    matrix b = self->job.b;
    const int64_t first = v * LANES * self->run;
    b = matrix_rows(b, first + step, max64(min64(b.rows - first, LANES), 0));
    b.stride_bytes *= self->run;
    return b;
}

static void begin_rows(bundle *self, int v, int64_t step) {
    const matrix sums = self->job.sums;
    const int64_t first = v * LANES * self->run + step;
    for (int i = 0; i < self->height; i++) {
        vec *sum = &self->adding.sums[v][i];
        if (i >= sums.rows || !(self->job.flags & MATMUL_ACCUMULATE))
            *sum = (vec){0};
        else if (self->run == 1)
            *sum = load(row_of_floats(matrix_row(sums, i), sums.columns), first);
        else
            for (int lane = 0; lane < LANES; lane++)
                (*sum)[lane] = ((float *)matrix_row(sums, i))[first + lane * self->run];
    }
}

static void end_rows(const bundle *self, int v, int64_t step) {
    const matrix sums = self->job.sums;
    const int64_t first = v * LANES * self->run + step;
    for (int i = 0; i < sums.rows; i++) {
        const vec *sum = &self->adding.sums[v][i];
        if (self->run == 1)
            store(row_of_floats(matrix_row(sums, i), sums.columns), first, *sum);
        else
            for (int lane = 0; lane < LANES; lane++)
                ((float *)matrix_row(sums, i))[first + lane * self->run] = (*sum)[lane];
    }
}

static const float *cells_from(const bundle *self, int64_t column) {
    return self->scratch->packed + cell_count(column, self->job.a.type) * self->height;
}

static void aim(bundle *self, int v, int64_t step, int64_t column) {
    self->adding.a[v] = cells_from(self, column);
    self->adding.b[v] = matrix_columns(lane_rows(self, v, step), column, 0).data;
}

static void add_in_place(bundle *self, int64_t columns) {
    const matrix a = self->job.a, b = self->job.b;
    const bool is_short = b.columns * dtype_bytes(b.type) < SHORTEST_RUN_BYTES;
    self->adding.stride_bytes = self->run * b.stride_bytes;
    self->adding.ahead_bytes = is_short ? 2 * LANES * b.stride_bytes : DIRECT_AHEAD_BYTES;
    if (columns)
        add_words(&self->adding, columns * dtype_bytes(b.type) / 4, self->height,
                  word_kind_of(b.type, a.type));
}

// The second vector finishes each row while the first starts on its next. At either end of the run,
// one of them has nothing to do, and its sums are dropped.
static void add_lagging(bundle *self) {
    const int64_t columns = self->job.b.columns, lag = LAG_BYTES / dtype_bytes(self->job.b.type);
    begin_rows(self, 1, 0);
    for (int64_t step = 0;; step++) {
        const int64_t leading = min64(step, self->run - 1);
        begin_rows(self, 0, leading);
        aim(self, 0, leading, 0);
        aim(self, 1, max64(step - 1, 0), columns - lag);
        add_in_place(self, lag);
        if (step > 0)
            end_rows(self, 1, step - 1);
        if (step == self->run)
            return;
        begin_rows(self, 1, step);
        aim(self, 0, step, lag);
        aim(self, 1, step, 0);
        add_in_place(self, columns - lag);
        end_rows(self, 0, step);
    }
}

static void add_converted(bundle *self, int64_t step) {
    const matrix a = self->job.a;
    self->adding.stride_bytes = 4 * CONVERTED_DEPTH;
    for (int64_t first = self->in_place, count; first < a.columns; first += count) {
        count = min64(CONVERTED_DEPTH * cell_values(a.type), a.columns - first);
        for (int v = 0; v < direct_vectors(self->height); v++) {
            float *cells = self->scratch->spare + v * LANES * CONVERTED_DEPTH;
            read_along(cells, CONVERTED_DEPTH,
                       matrix_columns(lane_rows(self, v, step), first, count), a.type);
            self->adding.a[v] = cells_from(self, first);
            self->adding.b[v] = (char *)cells;
        }
        add_words(&self->adding, round_up(cell_count(count, a.type), LINE_CELLS), self->height,
                  cell_kind(a.type));
    }
}

static void add_abreast(bundle *self) {
    const int vectors = direct_vectors(self->height);
    for (int64_t step = 0; step < self->run; step++) {
        for (int v = 0; v < vectors; v++) {
            begin_rows(self, v, step);
            aim(self, v, step, 0);
        }
        add_in_place(self, self->in_place);
        add_converted(self, step);
        for (int v = 0; v < vectors; v++)
            end_rows(self, v, step);
    }
}

// Rows past a's last keep stale cells, whose sums are dropped. Two interleaved rows have their even
// cells in one line and their odd cells in the next.
static void pack_direct(float *to, matrix a) {
    const int64_t line = LINE_CELLS * cell_values(a.type), lines = a.columns / line;
    const int64_t stride = direct_height(a.rows) * LINE_CELLS;
    for (int64_t i = 0; i < a.rows; i++)
        read_along(to + i * LINE_CELLS, stride, matrix_dense(matrix_row(a, i), a.type, lines, line),
                   a.type);
    if (a.columns % line)
        read_along(to + lines * stride, LINE_CELLS,
                   matrix_columns(a, lines * line, a.columns % line), a.type);
    if (direct_vectors(direct_height(a.rows)) == 2)
        return;
    for (float *end = to + divide_up(a.columns, line) * stride; to < end; to += 2 * LINE_CELLS)
        for (int k = 0; k < LINE_CELLS; k += LANES) {
            const vec first = vec_load(to + k), second = vec_load(to + LINE_CELLS + k);
            vec_store(to + k, alternate(first, vec_swap_neighbours(second)));
            vec_store(to + LINE_CELLS + k, alternate(vec_swap_neighbours(first), second));
        }
}

// pack_direct has put a in scratch->packed.
static void multiply_direct(product job, cpu_scratch *scratch) {
    bundle self; // not zeroed, which would slow products as small as attention's
    self.height = direct_height(job.a.rows);
    self.scratch = scratch;
    const int64_t lanes = direct_vectors(self.height) * LANES;
    const int64_t row_bytes = job.b.columns * dtype_bytes(job.b.type);
    const int64_t line = CACHE_LINE_BYTES / dtype_bytes(job.b.type);
    const bool readable = !needs_rounding(job.b.type, job.a.type);
    for (int64_t first = 0; first < job.b.rows; first += self.job.b.rows) {
        const int64_t left = job.b.rows - first;
        self.run = row_bytes < SHORTEST_RUN_BYTES ? 1 : max64(left / lanes, 1);
        // Streams a power of two apart meet in one set of the caches, and 32 overflow it.
        self.run -= LANES == 16 && self.run % 2 == 0;
        self.job = product_columns(job, first, min64(self.run * lanes, left));
        self.in_place = readable && left >= lanes ? round_down(job.b.columns, line) : 0;
        if (self.in_place == job.b.columns && lanes > LANES && row_bytes >= 2 * LAG_BYTES)
            add_lagging(&self);
        else
            add_abreast(&self);
    }
}
