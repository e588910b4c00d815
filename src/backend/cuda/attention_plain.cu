// Attention by plain multiply-adds in f32, for operands of any type, size and alignment.
#include "backend/cuda/attention.cuh"

// ---- The product of two tiles of 64 by 64 in shared memory. Each thread gets a patch of it.

enum {
    PATCH = 4,
    PATCH_LANES = SIDE / PATCH, // the threads that share some rows
};
static_assert(PATCH_LANES * PATCH_LANES == BLOCK_THREADS, "the patches cover a tile");

typedef float patch[PATCH][PATCH];

static inline __device__ int patch_row(int i) {
    return (int)threadIdx.x / PATCH_LANES * PATCH + i;
}

static inline __device__ int patch_column(int j) {
    return (int)threadIdx.x % PATCH_LANES + j * PATCH_LANES;
}

struct tile {
    float cells[SIDE][SIDE + 1]; // padded to spread a column over the banks

    __device__ void fill(const patch &values) {
        UNROLLED_FOR (int i = 0; i < PATCH; i++)
            UNROLLED_FOR (int j = 0; j < PATCH; j++)
                cells[patch_row(i)][patch_column(j)] = values[i][j];
    }

    // From the columns of `source` that start at `first`, with zeros where it has no more.
    __device__ void fill(const heads &source, int first) {
        for (int at = (int)threadIdx.x * OCTET; at < SIDE * SIDE; at += BLOCK_THREADS * OCTET) {
            const int row = at / SIDE, column = at % SIDE;
            octet values = {};
            if (row < source.count)
                values = load_octet({source.start(row, 0), source.whole.type, 1, source.size, 0}, 0,
                                    first + column);
            FOR_OCTET (i)
                cells[row][column + i] = values[i];
        }
    }
};

struct tile_space {
    tile a, b;
};

// Which index of an operand's tile is summed over.
enum layout { SUMS_ALONG_ROWS, SUMS_DOWN_COLUMNS };

template <layout LAYOUT> static inline __device__ float cell(const tile &from, int outer, int k) {
    return LAYOUT == SUMS_ALONG_ROWS ? from.cells[outer][k] : from.cells[k][outer];
}

// fill(a, b, first) loads the operands from `first` on, of the `depth` that is summed over. Past
// `rows`, the result is zero.
template <layout A, layout B, class Fill>
static __device__ void multiply(patch &sums, tile_space &space, int rows, int depth, Fill fill) {
    UNROLLED_FOR (int i = 0; i < PATCH; i++)
        UNROLLED_FOR (int j = 0; j < PATCH; j++)
            sums[i][j] = 0;
    for (int first = 0; first < depth; first += SIDE) {
        __syncthreads();
        fill(space.a, space.b, first);
        __syncthreads();
        for (int k = 0; patch_row(0) < rows && k < min64(depth - first, SIDE); k++)
            UNROLLED_FOR (int i = 0; i < PATCH; i++)
                UNROLLED_FOR (int j = 0; j < PATCH; j++)
                    sums[i][j] +=
                        cell<A>(space.a, patch_row(i), k) * cell<B>(space.b, patch_column(j), k);
    }
}

// ---- Heads

static __device__ float score(const meeting &now, float dot, int line, int key) {
    if (line >= now.lines.count || key >= now.keys.count)
        return -INFINITY;
    return now.score(dot, (int)(now.own_key(line) - now.keys.row(key)), now.slope(line));
}

static __device__ float dropout(const meeting &now, int line, int key) {
    const float probability = now.job.form.dropout.probability;
    if (probability == 0 || line >= now.lines.count)
        return 1;
    return dropout_factor(now.dropout_key(line), now.span.key_position + now.keys.row(key),
                          probability);
}

static __device__ void dot_heads(patch &dots, tile_space &space, const heads &lines,
                                 const heads &keys) {
    multiply<SUMS_ALONG_ROWS, SUMS_ALONG_ROWS>(dots, space, lines.count, lines.size,
                                               [&](tile &a, tile &b, int first) {
                                                   a.fill(lines, first);
                                                   b.fill(keys, first);
                                               });
}

// to = kept * to + scale * weights from, with the weights laid out as lines by keys. Each element
// of `to` stays with one thread from call to call.
template <layout WEIGHTS>
static __device__ void add_weighted(tile_space &space, const heads &to, const float *kept,
                                    float scale, const patch &weights, const heads &from) {
    for (int first = 0; first < to.size; first += SIDE) {
        patch sums;
        multiply<WEIGHTS, SUMS_DOWN_COLUMNS>(sums, space, to.count, from.count,
                                             [&](tile &a, tile &b, int) {
                                                 a.fill(weights);
                                                 b.fill(from, first);
                                             });
        UNROLLED_FOR (int i = 0; i < PATCH; i++) {
            if (patch_row(i) >= to.count)
                continue;
            float *row = (float *)to.start(patch_row(i), first);
            UNROLLED_FOR (int j = 0; j < PATCH; j++)
                if (first + patch_column(j) < to.size)
                    row[patch_column(j)] =
                        (kept ? kept[i] : 1) * row[patch_column(j)] + scale * sums[i][j];
        }
    }
}

// ---- Forward

// Turns dot products into weights, and says by what the earlier sums shrink.
static __device__ void weigh(const meeting &now, patch &weights, float *largest, float *total,
                             float *shrink) {
    UNROLLED_FOR (int i = 0; i < PATCH; i++) {
        float maximum = largest[i], sum = 0;
        UNROLLED_FOR (int j = 0; j < PATCH; j++) {
            weights[i][j] = score(now, weights[i][j], patch_row(i), patch_column(j));
            maximum = fmaxf(maximum, weights[i][j]);
        }
        maximum = lane_max(maximum, PATCH_LANES);
        UNROLLED_FOR (int j = 0; j < PATCH; j++) {
            float weight = expf(weights[i][j] - maximum);
            sum += weight;
            weights[i][j] = weight * dropout(now, patch_row(i), patch_column(j));
        }
        shrink[i] = expf(largest[i] - maximum);
        largest[i] = maximum;
        total[i] = total[i] * shrink[i] + lane_sum(sum, PATCH_LANES);
    }
}

static __global__ void __launch_bounds__(BLOCK_THREADS)
    attend_kernel(const __grid_constant__ attention_job job) {
    __shared__ tile_space space;
    meeting start(job, job.spans[job.first_spans[blockIdx.z]]);
    if (!start.take_lines(own_first_line()))
        return;
    float largest[PATCH], total[PATCH], shrink[PATCH];
    UNROLLED_FOR (int i = 0; i < PATCH; i++) {
        bool real = patch_row(i) < start.lines.count;
        largest[i] = real ? start.stats(patch_row(i))[0] : 0;
        total[i] = real ? start.stats(patch_row(i))[1] : 0;
    }
    for (int index = job.first_spans[blockIdx.z]; index < job.first_spans[blockIdx.z + 1];
         index++) {
        meeting now(job, job.spans[index]);
        now.take_lines(own_first_line());
        for (int64_t key = now.first_key_seen();
             key <= now.own_key(now.lines.count - 1) && now.take_keys(key); key += SIDE) {
            patch weights;
            dot_heads(weights, space, now.lines, now.keys);
            weigh(now, weights, largest, total, shrink);
            add_weighted<SUMS_ALONG_ROWS>(space, now.lines.in(now.own_sums()), shrink, 1, weights,
                                          now.keys.in(now.span.values));
        }
    }
    UNROLLED_FOR (int i = 0; i < PATCH; i++) {
        if (patch_row(i) < start.lines.count && !patch_column(0)) {
            start.stats(patch_row(i))[0] = largest[i];
            start.stats(patch_row(i))[1] = total[i];
        }
    }
}

// ---- Backward

// The softmax weights, as dropped, and the gradient of the scores.
static __device__ void differentiate(const meeting &now, tile_space &space, patch &weights,
                                     patch &slopes) {
    dot_heads(weights, space, now.lines, now.keys);
    dot_heads(slopes, space, now.lines.in(now.rows_of(now.job.d_out)),
              now.keys.in(now.span.values));
    UNROLLED_FOR (int i = 0; i < PATCH; i++) {
        const int line = patch_row(i);
        const float log_sum = line < now.lines.count ? now.stats(line)[0] : 0;
        const float mean_slope = line < now.lines.count ? now.stats(line)[1] : 0;
        UNROLLED_FOR (int j = 0; j < PATCH; j++) {
            float weight = expf(score(now, weights[i][j], line, patch_column(j)) - log_sum);
            float factor = dropout(now, line, patch_column(j));
            weights[i][j] = weight * factor;
            slopes[i][j] = weight * (slopes[i][j] * factor - mean_slope);
        }
    }
}

static __global__ void __launch_bounds__(BLOCK_THREADS)
    query_gradient_kernel(const __grid_constant__ attention_job job) {
    __shared__ tile_space space;
    meeting now(job, job.spans[blockIdx.z]);
    if (!now.take_lines(own_first_line()))
        return;
    for (int64_t key = now.first_key_seen();
         key <= now.own_key(now.lines.count - 1) && now.take_keys(key); key += SIDE) {
        patch weights, slopes;
        differentiate(now, space, weights, slopes);
        add_weighted<SUMS_ALONG_ROWS>(space, now.lines.in(now.own_sums()), nullptr, job.form.scale,
                                      slopes, now.keys);
    }
}

static __global__ void __launch_bounds__(BLOCK_THREADS)
    key_gradient_kernel(const __grid_constant__ attention_job job) {
    __shared__ tile_space space;
    meeting now(job, job.spans[blockIdx.z]);
    const int64_t key = (int64_t)blockIdx.x * SIDE;
    if (!now.take_keys(key))
        return;
    const matrix d_keys = now.key_gradient(false), d_values = now.key_gradient(true);
    for (int64_t line = key * now.lines.group; now.take_lines(line) && now.first_key_seen() <= key;
         line += SIDE) {
        patch weights, slopes;
        differentiate(now, space, weights, slopes);
        add_weighted<SUMS_DOWN_COLUMNS>(space, now.keys.in(d_values), nullptr, 1, weights,
                                        now.lines.in(now.rows_of(job.d_out)));
        add_weighted<SUMS_DOWN_COLUMNS>(space, now.keys.in(d_keys), nullptr, job.form.scale, slopes,
                                        now.lines);
    }
}

attention_kernels plain_attention() {
    return {attend_kernel, query_gradient_kernel, key_gradient_kernel, BLOCK_THREADS, true};
}
