// Attention on tensor cores. Each of four warps keeps 16 of the block's own heads, and their sums,
// in registers. The heads that they meet pass through shared memory, a step at a time.
//
// Softmax weights and their gradients are rounded to 16 bits before a product.
#include "backend/cuda/attention.cuh"

enum {
    WARP_HEADS = 16,
    THREADS = SIDE / WARP_HEADS * WARP,
    STEP = SIDE / 2, // heads of each of two kinds
    DEPTH = 16,      // of one product of squares
    GRADIENT_COLUMNS = 128,
    NO_ROW = -(1 << 30), // all keys lie ahead of it
};

// A thread's share of 16 rows: in each 8 columns, two neighbours of an upper row and two of a
// lower. Element e of square s is at own_head(e / 2), column_of(s, e).
template <int COLUMNS> using sums = float[COLUMNS / 8][4];
template <int COLUMNS> using operand = uint32_t[COLUMNS / DEPTH][4];

#define FOR_SUMS(square, e, COLUMNS)                                                               \
    UNROLLED_FOR (int square = 0; square < (COLUMNS) / 8; square++)                                \
        UNROLLED_FOR (int e = 0; e < 4; e++)

static __device__ int warp_head() {
    return (int)threadIdx.x / WARP * WARP_HEADS;
}

static __device__ int own_head(int lower) {
    return warp_head() + (int)threadIdx.x % WARP / 4 + 8 * lower;
}

static __device__ int column_of(int square, int e) {
    return 8 * square + (int)threadIdx.x % 4 * 2 + e % 2;
}

static __device__ float exponential(float x) {
    return exp2f(x * 1.44269504f);
}

// ---- Shared memory

struct line_facts {
    int row;
    float slope, stats[2];
    uint64_t dropout_key;
};

template <dtype TYPE, int WIDTH> struct bench {
    alignas(VECTOR_BYTES) uint16_t cells[SIDE][WIDTH + OCTET]; // padded to spread over the banks
    line_facts lines[SIDE];

    // With zeros where `source` has no more, as far as any product reads.
    template <int ROWS> __device__ void fill(int first_row, const heads &source) {
        constexpr int IN_ROW = WIDTH / OCTET;
        const int column = (int)threadIdx.x % IN_ROW * OCTET;
        UNROLLED_FOR (int i = 0; i < ROWS; i += THREADS / IN_ROW) {
            const int row = i + (int)threadIdx.x / IN_ROW;
            const bool absent = row >= source.count || column >= source.size;
            copy_to_shared(&cells[first_row + row][column],
                           absent ? source.whole.data : source.start(row, column), absent);
        }
    }

    // Visible after the next barrier.
    __device__ void describe_lines(const meeting &now) {
        const int line = (int)threadIdx.x;
        if (line < now.lines.count)
            lines[line] = {now.lines.row(line),
                           now.slope(line),
                           {now.stats(line)[0], now.stats(line)[1]},
                           now.job.form.dropout.probability > 0 ? now.dropout_key(line) : 0};
        else if (line < SIDE)
            lines[line] = {NO_ROW, 0, {0, 0}, 0};
    }

    // The upper half of the rows gets the front, and the lower the back.
    __device__ void take_step(const heads &front, const heads &back) {
        fill<STEP>(0, front);
        fill<STEP>(STEP, back);
        await_shared_copies();
        __syncthreads();
    }

    template <bool TRANSPOSED> __device__ void read(uint32_t (&to)[4], int row, int column) const {
        const int lane = (int)threadIdx.x % WARP;
        load_squares<TRANSPOSED>(to, &cells[row + lane % 16][column + lane / 16 * 8]);
    }

    __device__ void keep(operand<WIDTH> &own, const heads &source) {
        fill<SIDE>(0, source);
        await_shared_copies();
        __syncthreads();
        UNROLLED_FOR (int k = 0; k < WIDTH; k += DEPTH)
            read<false>(own[k / DEPTH], warp_head(), k);
        __syncthreads();
    }

    // Of own heads with the step's heads from `first_row`.
    __device__ void dot(sums<STEP> &dots, const operand<WIDTH> &own, int first_row,
                        int size) const {
        UNROLLED_FOR (int k = 0; k < WIDTH; k += DEPTH) {
            UNROLLED_FOR (int row = 0; row < STEP; row += 16) {
                uint32_t b[4];
                if (k >= WIDTH / 2 && size <= WIDTH / 2)
                    break;
                read<false>(b, first_row + row, k);
                multiply_squares<TYPE>(dots[row / 8], own[k / DEPTH], b[0], b[2]);
                multiply_squares<TYPE>(dots[row / 8 + 1], own[k / DEPTH], b[1], b[3]);
            }
        }
    }

    // to += weights times those heads, from `first_column` on.
    template <int COLUMNS>
    __device__ void add_weighted(sums<COLUMNS> &to, const sums<STEP> &weights, int first_row,
                                 int first_column, int size) const {
        UNROLLED_FOR (int k = 0; k < STEP; k += DEPTH) {
            uint32_t a[4], b[4];
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                const float *pair = &weights[k / 8 + i / 2][i % 2 * 2];
                a[i] = round_pair(pair[0], pair[1], TYPE);
            }
            UNROLLED_FOR (int column = 0; column < COLUMNS; column += 16) {
                if (column >= COLUMNS / 2 && size - first_column <= COLUMNS / 2)
                    break;
                read<true>(b, first_row + k, first_column + column);
                multiply_squares<TYPE>(to[column / 8], a, b[0], b[1]);
                multiply_squares<TYPE>(to[column / 8 + 1], a, b[2], b[3]);
            }
        }
    }
};

// ---- The pairs of a line and a key that a thread has in a step

template <bool OWNS_KEYS> struct pairs {
    const meeting &now;
    const line_facts *lines;
    uint32_t dropped = 0; // a bit for each

    __device__ pairs(const meeting &current, const line_facts *facts) : now(current), lines(facts) {
        const float probability = now.job.form.dropout.probability;
        ROLLED_FOR (int i = 0; probability > 0 && i < STEP / 2; i++) {
            const int64_t position =
                now.span.key_position + now.keys.first_line + key(i / 4, i % 4);
            dropped |= (dropout_factor(line(i / 4, i % 4).dropout_key, position, probability) == 0)
                       << i;
        }
    }
    __device__ const line_facts &line(int square, int e) const {
        return lines[OWNS_KEYS ? column_of(square, e) : own_head(e / 2)];
    }
    __device__ int key(int square, int e) const {
        return OWNS_KEYS ? own_head(e / 2) : column_of(square, e);
    }
    __device__ float score(float dot, int square, int e) const {
        const int lead =
            (int)(now.span.query_position - now.span.key_position) - now.keys.first_line;
        const int behind = lead + line(square, e).row - key(square, e);
        return now.score(dot, key(square, e) < now.keys.count ? behind : -1, line(square, e).slope);
    }
    __device__ float dropout(int square, int e) const {
        return dropped >> (4 * square + e) & 1 ? 0 : 1 / (1 - now.job.form.dropout.probability);
    }
};

// to = kept * to + scale * from, or without `kept` only the latter.
template <int COLUMNS>
static __device__ void write_head(const heads &to, int lower, int first_column, const float *kept,
                                  float scale, const sums<COLUMNS> &from) {
    if (own_head(lower) >= to.count)
        return;
    float *row = (float *)to.start(own_head(lower), first_column);
    UNROLLED_FOR (int square = 0; square < COLUMNS / 8; square++) {
        UNROLLED_FOR (int e = 0; e < 2; e++) {
            float *cell = row + column_of(square, e);
            if (first_column + 8 * square < to.size)
                *cell = (kept ? *kept * *cell : 0) + scale * from[square][2 * lower + e];
        }
    }
}

// ---- Forward

template <int WIDTH> struct running_softmax {
    sums<WIDTH> values = {};
    float largest[2], total[2] = {}; // the latter of this thread's keys alone

    // Turns dot products into weights.
    __device__ void weigh(sums<STEP> &weights, const pairs<false> &met) {
        float maximum[2] = {largest[0], largest[1]}, shrink[2];
        FOR_SUMS (square, e, STEP) {
            weights[square][e] = met.score(weights[square][e], square, e);
            maximum[e / 2] = fmaxf(maximum[e / 2], weights[square][e]);
        }
        UNROLLED_FOR (int lower = 0; lower < 2; lower++) {
            maximum[lower] = lane_max(maximum[lower], 4);
            shrink[lower] = exponential(largest[lower] - maximum[lower]);
            largest[lower] = maximum[lower];
            total[lower] *= shrink[lower];
        }
        FOR_SUMS (square, e, STEP) {
            const float weight = exponential(weights[square][e] - largest[e / 2]);
            total[e / 2] += weight;
            weights[square][e] = weight * met.dropout(square, e);
        }
        FOR_SUMS (square, e, WIDTH)
            values[square][e] *= shrink[e / 2];
    }

    // Joins what earlier calls have left.
    __device__ void finish(const meeting &now, const line_facts *lines) const {
        UNROLLED_FOR (int lower = 0; lower < 2; lower++) {
            const int line = own_head(lower);
            const float kept = exponential(lines[line].stats[0] - largest[lower]);
            const float sum = kept * lines[line].stats[1] + lane_sum(total[lower], 4);
            write_head<WIDTH>(now.lines.in(now.own_sums()), lower, 0, &kept, 1, values);
            if (line < now.lines.count && threadIdx.x % 4 == 0) {
                now.stats(line)[0] = largest[lower];
                now.stats(line)[1] = sum;
            }
        }
    }
};

template <dtype TYPE, int WIDTH>
static __global__ void __launch_bounds__(THREADS)
    attend_kernel(const __grid_constant__ attention_job job) {
    __shared__ bench<TYPE, WIDTH> space;
    const int first_span = job.first_spans[blockIdx.z], size = job.form.head_size;
    meeting start(job, job.spans[first_span]);
    if (!start.take_lines(own_first_line()))
        return;
    operand<WIDTH> queries;
    space.describe_lines(start);
    space.keep(queries, start.lines);
    running_softmax<WIDTH> softmax;
    UNROLLED_FOR (int lower = 0; lower < 2; lower++)
        softmax.largest[lower] = space.lines[own_head(lower)].stats[0];
    for (int index = first_span; index < job.first_spans[blockIdx.z + 1]; index++) {
        meeting now(job, job.spans[index]);
        now.take_lines(own_first_line());
        const int64_t last_key = now.own_key(now.lines.count - 1);
        for (int64_t key = now.first_key_seen(); key <= last_key && now.take_keys(key, STEP);
             key += STEP) {
            space.take_step(now.keys, now.keys.in(now.span.values));
            if (warp_head() < now.lines.count) {
                sums<STEP> weights = {};
                space.dot(weights, queries, 0, size);
                softmax.weigh(weights, pairs<false>(now, space.lines));
                space.template add_weighted<WIDTH>(softmax.values, weights, STEP, 0, size);
            }
            __syncthreads();
        }
    }
    softmax.finish(start, space.lines);
}

// ---- Backward
//
// A step's front half holds queries and its back half d_out; or keys, and their values. Either
// side's gradient is then the scores' gradient times the other side's front half. That of the
// values is the weights times d_out.

template <dtype TYPE, int WIDTH, bool OWNS_KEYS> struct differentiator {
    meeting &now;
    bench<TYPE, WIDTH> &space;
    operand<WIDTH> front, back;

    __device__ heads front_of(bool keys) const {
        return keys ? now.keys : now.lines;
    }
    __device__ heads back_of(bool keys) const {
        return front_of(keys).in(keys ? now.span.values : now.rows_of(now.job.d_out));
    }

    __device__ void add_step(sums<GRADIENT_COLUMNS> &gradient, bool of_values, int first_column) {
        const int size = now.job.form.head_size;
        sums<STEP> weights = {}, slopes = {};
        space.dot(weights, front, 0, size);
        if (!of_values)
            space.dot(slopes, back, STEP, size);
        const pairs<OWNS_KEYS> met(now, space.lines);
        FOR_SUMS (square, e, STEP) {
            const float *stats = met.line(square, e).stats, factor = met.dropout(square, e);
            weights[square][e] = exponential(met.score(weights[square][e], square, e) - stats[0]) *
                                 (of_values ? factor : slopes[square][e] * factor - stats[1]);
        }
        space.template add_weighted<GRADIENT_COLUMNS>(gradient, weights, of_values ? STEP : 0,
                                                      first_column, size);
    }

    __device__ bool take_others(int64_t first) {
        if (OWNS_KEYS)
            return now.take_lines(first, STEP) && now.first_key_seen() <= now.keys.first_line;
        return first <= now.own_key(now.lines.count - 1) && now.take_keys(first, STEP);
    }

    // Registers hold only so many columns of one gradient.
    __device__ void sweep(bool of_values, int first_column) {
        sums<GRADIENT_COLUMNS> gradient = {};
        for (int64_t first = OWNS_KEYS ? (int64_t)now.keys.first_line * now.lines.group
                                       : now.first_key_seen();
             take_others(first); first += STEP) {
            if (OWNS_KEYS)
                space.describe_lines(now);
            space.take_step(front_of(!OWNS_KEYS), back_of(!OWNS_KEYS));
            if (warp_head() < front_of(OWNS_KEYS).count)
                add_step(gradient, of_values, first_column);
            __syncthreads();
        }
        const heads to =
            front_of(OWNS_KEYS).in(OWNS_KEYS ? now.key_gradient(of_values) : now.own_sums());
        UNROLLED_FOR (int lower = 0; lower < 2; lower++)
            write_head<GRADIENT_COLUMNS>(to, lower, first_column, nullptr,
                                         of_values ? 1 : now.job.form.scale, gradient);
    }
};

template <dtype TYPE, int WIDTH, bool OWNS_KEYS>
static __global__ void __launch_bounds__(THREADS)
    gradient_kernel(const __grid_constant__ attention_job job) {
    __shared__ bench<TYPE, WIDTH> space;
    meeting now(job, job.spans[blockIdx.z]);
    if (!(OWNS_KEYS ? now.take_keys((int64_t)blockIdx.x * SIDE) : now.take_lines(own_first_line())))
        return;
    differentiator<TYPE, WIDTH, OWNS_KEYS> own = {now, space, {}, {}};
    if (!OWNS_KEYS)
        space.describe_lines(now);
    space.keep(own.front, own.front_of(OWNS_KEYS));
    space.keep(own.back, own.back_of(OWNS_KEYS));
    ROLLED_FOR (int of_values = 0; of_values <= OWNS_KEYS; of_values++)
        ROLLED_FOR (int column = 0; column < min64(job.form.head_size, WIDTH);
                    column += GRADIENT_COLUMNS)
            own.sweep(of_values, column);
}

template <dtype TYPE, int WIDTH> static attention_kernels kernels_for() {
    return {attend_kernel<TYPE, WIDTH>, gradient_kernel<TYPE, WIDTH, false>,
            gradient_kernel<TYPE, WIDTH, true>, THREADS, false};
}

attention_kernels attention_on_cores(dtype type, int head_size) {
    constexpr int WIDE = LARGEST_CORE_HEAD, USUAL = WIDE / 2;
    if (type == DTYPE_BF16)
        return head_size > USUAL ? kernels_for<DTYPE_BF16, WIDE>()
                                 : kernels_for<DTYPE_BF16, USUAL>();
    return head_size > USUAL ? kernels_for<DTYPE_F16, WIDE>() : kernels_for<DTYPE_F16, USUAL>();
}
