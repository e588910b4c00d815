// Blocked attention, with a running softmax. No matrix of all scores ever exists.
//
// The heads that share a key head meet the same keys, so each pair of a query and such a head is a
// line of a product: line = query * group + head. A block of threads owns 64 lines and walks the
// keys or, for the keys' and values' gradients, owns 64 keys and walks the lines.
//
// On the way forward, a head's two stats are its largest score so far, and the sum of
// exp(score - that). On the way back they are the log of its softmax's sum, and d_out . out.
#pragma once

#include "backend/cuda/kernels.cuh"

enum { SIDE = ATTENTION_BLOCK };

// Up to 64 heads in a matrix: lines, or with a group of 1, keys.
struct heads {
    matrix whole;
    int first_line, count, group, first_head, size;

    __device__ int row(int i) const {
        return (first_line + i) / group;
    }
    __device__ int head(int i) const {
        return first_head + (first_line + i) % group;
    }
    __device__ char *start(int i, int column) const {
        return (char *)matrix_row(whole, row(i)) +
               (head(i) * size + column) * dtype_bytes(whole.type);
    }
    __device__ heads in(const matrix &other) const {
        return {other, first_line, count, group, first_head, size};
    }
};

struct listed_span : attention_span {
    int64_t first_sum; // its first row of the job's sums and stats
};

struct attention_job {
    attention_form form;
    matrix stats, queries;
    matrix sums, d_out; // in the backward pass, the sums are the gradient
    const listed_span *spans;
    const int *first_spans; // of each run of spans with the same sums, and the end
};

// Some lines, and the keys that they now meet. blockIdx.y is their key head.
struct meeting {
    const attention_job &job;
    const listed_span &span;
    heads lines, keys;

    __device__ meeting(const attention_job &whole, const listed_span &own) : job(whole), span(own) {
        const int group = job.form.heads / job.form.key_heads, size = job.form.head_size;
        lines = {rows_of(job.queries), 0, 0, group, (int)blockIdx.y * group, size};
        keys = {span.keys, 0, 0, 1, (int)blockIdx.y, size};
    }
    __device__ matrix rows_of(const matrix &whole) const {
        return matrix_rows(whole, span.first_query, span.queries);
    }
    __device__ matrix own_sums() const {
        return matrix_rows(job.sums, span.first_sum, span.queries);
    }
    __device__ bool take_lines(int64_t first, int most = SIDE) {
        lines.first_line = (int)first;
        return (lines.count = (int)min64(span.queries * lines.group - first, most)) > 0;
    }
    __device__ bool take_keys(int64_t first, int most = SIDE) {
        keys.first_line = (int)first;
        return (keys.count = (int)min64(span.keys.rows - first, most)) > 0;
    }
    // The row of the span's keys at a line's own position.
    __device__ int64_t own_key(int line) const {
        return span.query_position + lines.row(line) - span.key_position;
    }
    __device__ int64_t first_key_seen() const {
        int64_t earliest = job.form.window ? own_key(0) - job.form.window + 1 : 0;
        return round_down(max64(earliest, 0), SIDE);
    }
    __device__ float *stats(int line) const {
        return &at<float>(job.stats, span.first_sum + lines.row(line), 2 * lines.head(line));
    }
    __device__ uint64_t dropout_key(int line) const {
        uint64_t token = job.form.places[span.first_query + lines.row(line)].random_key;
        return random_derive(random_derive(token, job.form.dropout.site), lines.head(line));
    }
    __device__ float slope(int line) const {
        return job.form.slopes ? job.form.slopes[lines.head(line)] : 0;
    }
    // From a dot product with a key so far behind; minus infinity if it must not be seen.
    __device__ float score(float dot, int behind, float slope) const {
        const unsigned reach = job.form.window ? job.form.window : INT32_MAX;
        return (unsigned)behind < reach ? dot * job.form.scale - (float)behind * slope : -INFINITY;
    }
    __device__ matrix key_gradient(bool of_values) const {
        const int64_t width = span.keys.columns;
        return matrix_columns(own_sums(), job.queries.columns + of_values * width, width);
    }
};

// The late lines, which see the most keys, go first.
static inline __device__ int64_t own_first_line() {
    return (int64_t)(gridDim.x - 1 - blockIdx.x) * SIDE;
}

struct attention_kernels {
    void (*attend)(attention_job), (*query_gradient)(attention_job), (*key_gradient)(attention_job);
    int threads;
    bool adds; // to the gradient, which must then be cleared first
};

enum { LARGEST_CORE_HEAD = 256 };

attention_kernels plain_attention();
// All operands have that 16-bit type, and all their heads start at multiples of VECTOR_BYTES.
attention_kernels attention_on_cores(dtype type, int head_size);
