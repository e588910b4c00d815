// Master weights and Adam.
#pragma once

#include "backend/cpu/ops/vector.h"

// Both halves are read as bf16, which puts their bits in the upper half of a lane, unchanged.
typedef struct {
    row_view weight, low_half, rounded;
} master_row;

INLINE master_row master_row_of(master whole, int64_t row) {
    if (whole.low_half.columns && whole.low_half.type == DTYPE_F32)
        return (master_row){
            row_of(whole.low_half, row), {NULL, DTYPE_BF16, 0}, row_of(whole.weight, row)};
    row_view low_half = {whole.low_half.columns ? matrix_row(whole.low_half, row) : NULL,
                         DTYPE_BF16, whole.low_half.columns};
    return (master_row){row_of(whole.weight, row), low_half, {0}};
}

INLINE vec load_master(master_row row, int64_t at) {
    vec weight = load(row.weight, at);
    if (!row.low_half.count)
        return weight;
    vec_bits low_half = (vec_bits)load(row.low_half, at) >> 16;
    return (vec)((vec_bits)weight + low_half - (low_half >> 15 << 16)); // undoes the rounding
}

INLINE void store_halves(row_view row, int64_t at, vec_bits halves) {
    if (LIKELY(at + LANES <= row.count)) {
        vec_store_u16(row.data + 2 * at, halves);
        return;
    }
    uint16_t padded[LANES];
    vec_store_u16(padded, halves);
    copy_tail(row.data + 2 * at, (char *)padded, 2 * (row.count - at));
}

INLINE void store_master(master_row row, int64_t at, vec value) {
    if (!row.low_half.count) {
        store(row.weight, at, value);
        if (row.rounded.count)
            store(row.rounded, at, value);
        return;
    }
    vec_bits bits = (vec_bits)vec_select(vec_is_nan(value), vec_splat(NAN), value);
    store_halves(row.weight, at, (bits + 0x8000) >> 16);
    store_halves(row.low_half, at, bits & 0xffff);
}

typedef struct {
    master value;
    matrix plain; // what is stored or loaded; for Adam, the gradient
    matrix first_moment, second_moment;
    adam_step step;
    matrix mirror; // optional
} master_job;

static void master_store_task(const void *context, int64_t first, int64_t end) {
    const master_job *job = context;
    for (int64_t row = first; row < end; row++) {
        master_row to = master_row_of(job->value, row);
        row_view from = row_of(job->plain, row);
        for (int64_t i = 0; i < from.count; i += LANES)
            store_master(to, i, load(from, i));
    }
}

static void op_master_store(backend *self, master to, matrix from) {
    cpu_split(self, from.rows, 1, from.columns, master_store_task,
              &(master_job){to, .plain = from});
}

static void master_load_task(const void *context, int64_t first, int64_t end) {
    const master_job *job = context;
    for (int64_t row = first; row < end; row++) {
        master_row from = master_row_of(job->value, row);
        row_view to = row_of(job->plain, row);
        for (int64_t i = 0; i < to.count; i += LANES)
            store(to, i, load_master(from, i));
    }
}

static void op_master_load(backend *self, matrix to, master from) {
    cpu_split(self, to.rows, 1, to.columns, master_load_task, &(master_job){from, .plain = to});
}

// Advances the moments, and returns the new weight.
INLINE vec adam_lanes(const adam_step *step, vec w, vec gradient, vec *m, vec *v) {
    vec g = step->gradient_scale * gradient + step->coupled_decay * w;
    *m = step->beta1 * *m + step->beta1_complement * g;
    *v = step->beta2 * *v + step->beta2_complement * g * g;
    vec change = step->step_size * *m / (vec_sqrt(*v) * step->correction + step->epsilon);
    return step->shrink * w - change;
}

// One row of each of Adam's operands.
typedef struct {
    master_row value;
    row_view mirror, gradient, means, squares;
} adam_row;

INLINE void adam_vector(const adam_step *step, adam_row row, int64_t at) {
    vec w = load_master(row.value, at), m = load(row.means, at), v = load(row.squares, at);
    if (row.mirror.count) {
        vec seen = load(row.mirror, at);
        w = vec_select((vec_bits)((vec_bits)vec_round(w, row.mirror.type) == (vec_bits)seen), w,
                       seen);
    }
    w = adam_lanes(step, w, load(row.gradient, at), &m, &v);
    store(row.means, at, m);
    store(row.squares, at, v);
    store_master(row.value, at, w);
    if (row.mirror.count)
        store(row.mirror, at, w);
}

// A cache line's worth of f32.
enum { ADAM_RUN = CACHE_LINE_BYTES / 4 };

// ADAM_RUN elements from `at`; with a constant length and type, the compiler drops their tests. It
// prefetches the next row, since Adam waits for memory and the CPU's own prefetching starts afresh
// at each row and each page.
INLINE row_view adam_run(row_view whole, dtype type, int64_t at, matrix of) {
    char *data = whole.data + at * dtype_bytes(type);
    __builtin_prefetch(data + of.stride_bytes);
    return (row_view){data, type, ADAM_RUN};
}

// The usual forms of a value. The gradient is f32 in the first, and otherwise bf16.
typedef enum { ADAM_PLAIN, ADAM_SPLIT, ADAM_MIRRORED, ADAM_UNUSUAL } adam_form;

static adam_form adam_form_of(const master_job *job) {
    const dtype weight = job->value.weight.type, gradient = job->plain.type;
    if (weight == DTYPE_BF16 && gradient == DTYPE_BF16)
        return job->value.low_half.columns && job->value.low_half.type == DTYPE_BF16 ? ADAM_SPLIT
                                                                                     : ADAM_UNUSUAL;
    if (weight == DTYPE_F32 && job->mirror.columns)
        return gradient == DTYPE_BF16 && job->mirror.type == DTYPE_BF16 ? ADAM_MIRRORED
                                                                        : ADAM_UNUSUAL;
    return weight == DTYPE_F32 && gradient == DTYPE_F32 ? ADAM_PLAIN : ADAM_UNUSUAL;
}

// A row's whole runs. Returns where they end.
INLINE int64_t adam_runs(const master_job *job, adam_row row, adam_form form) {
    int64_t at = 0;
    for (; at + ADAM_RUN <= row.gradient.count; at += ADAM_RUN) {
        adam_row run = {
            .value.weight = adam_run(row.value.weight, form == ADAM_SPLIT ? DTYPE_BF16 : DTYPE_F32,
                                     at, job->value.weight),
            .gradient =
                adam_run(row.gradient, form == ADAM_PLAIN ? DTYPE_F32 : DTYPE_BF16, at, job->plain),
            .means = adam_run(row.means, DTYPE_F32, at, job->first_moment),
            .squares = adam_run(row.squares, DTYPE_F32, at, job->second_moment)};
        if (form == ADAM_SPLIT)
            run.value.low_half = adam_run(row.value.low_half, DTYPE_BF16, at, job->value.low_half);
        if (form == ADAM_MIRRORED)
            run.mirror = adam_run(row.mirror, DTYPE_BF16, at, job->mirror);
        UNROLLED_FOR (int i = 0; i < ADAM_RUN; i += LANES)
            adam_vector(&job->step, run, i);
    }
    return at;
}

static void adam_task(const void *context, int64_t first, int64_t end) {
    const master_job job = *(const master_job *)context;
    const adam_form form = adam_form_of(&job);
    for (int64_t i = first; i < end; i++) {
        adam_row row = {
            master_row_of(job.value, i), job.mirror.columns ? row_of(job.mirror, i) : (row_view){0},
            row_of(job.plain, i), row_of_floats(matrix_row(job.first_moment, i), job.plain.columns),
            row_of_floats(matrix_row(job.second_moment, i), job.plain.columns)};
        int64_t at = form == ADAM_PLAIN      ? adam_runs(&job, row, ADAM_PLAIN)
                     : form == ADAM_SPLIT    ? adam_runs(&job, row, ADAM_SPLIT)
                     : form == ADAM_MIRRORED ? adam_runs(&job, row, ADAM_MIRRORED)
                                             : 0;
        for (; at < row.gradient.count; at += LANES)
            adam_vector(&job.step, row, at);
    }
}

static void op_adam(backend *self, const adam_step *step, master value, matrix first_moment,
                    matrix second_moment, matrix gradient) {
    master_job job = {value, gradient, first_moment, second_moment, *step, NO_MATRIX};
    cpu_split(self, gradient.rows, 1, 4 * gradient.columns, adam_task, &job);
}

static void op_adam_mirrored(backend *self, const adam_step *step, matrix value, matrix mirror,
                             matrix first_moment, matrix second_moment, matrix gradient) {
    master_job job = {{value, NO_MATRIX}, gradient, first_moment, second_moment, *step, mirror};
    cpu_split(self, gradient.rows, 1, 4 * gradient.columns, adam_task, &job);
}
