// The attention ops: choosing kernels, and the work before and after them.
#include "backend/cuda/attention.cuh"

enum { SPAN_BATCH = 512 };

static bool suits_cores(matrix operand, dtype type) {
    return operand.type == type &&
           ((uintptr_t)operand.data | operand.stride_bytes) % VECTOR_BYTES == 0;
}

static attention_kernels choose_kernels(backend *self, const attention_job &job,
                                        const attention_span *spans, int64_t count) {
    const dtype type = job.queries.type;
    const int size = job.form.head_size;
    bool suited = (type == DTYPE_F16 || (type == DTYPE_BF16 && cuda_of(self)->capability >= 80)) &&
                  size % OCTET == 0 && size <= LARGEST_CORE_HEAD &&
                  suits_cores(job.queries, type) &&
                  (!job.d_out.columns || suits_cores(job.d_out, type));
    for (int64_t i = 0; i < count; i++)
        suited &= suits_cores(spans[i].keys, type) && suits_cores(spans[i].values, type);
    return suited ? attention_on_cores(type, size) : plain_attention();
}

// Uploads the spans and their runs. The grid has a block for each 64 lines of each run.
static dim3 list_spans(backend *self, attention_job *job, const attention_span *spans, int count) {
    int first_spans[SPAN_BATCH + 1], runs = 0;
    int64_t most_queries = 0;
    for (int i = 0; i < count; i++) {
        if (!i || spans[i].first_query != spans[i - 1].first_query)
            first_spans[runs++] = i;
        most_queries = max64(most_queries, spans[i].queries);
    }
    first_spans[runs] = count;
    job->spans = (attention_span *)cuda_of(self)->scratch;
    job->first_spans = (int *)(job->spans + count);
    self->ops.upload(self, (void *)job->spans, spans, count * sizeof *spans);
    self->ops.upload(self, (void *)job->first_spans, first_spans, (runs + 1) * sizeof(int));
    int64_t lines = most_queries * (job->form.heads / job->form.key_heads);
    return dim3(divide_up(lines, SIDE), job->form.key_heads, runs);
}

static void attend_begin(backend *self, matrix sums, matrix stats) {
    self->ops.zero(self, sums);
    each_element(self, stats.rows, stats.columns, [=] __device__(int64_t row, int64_t column) {
        at<float>(stats, row, column) = column % 2 ? 0 : -FLT_MAX;
    });
}

static void attend_sinks(backend *self, matrix stats, matrix sinks) {
    each_element(self, stats.rows, stats.columns, [=] __device__(int64_t row, int64_t column) {
        at<float>(stats, row, column) = column % 2 ? 1 : load(sinks, 0, column / 2);
    });
}

static void attend_sinks_backward(backend *self, matrix dots, matrix stats, matrix sinks) {
    each_element(self, dots.rows, dots.columns, [=] __device__(int64_t row, int64_t head) {
        at<float>(dots, row, head) *= -expf(load(sinks, 0, head) - at<float>(stats, row, 2 * head));
    });
}

static void attend(backend *self, const attention_form *form, matrix sums, matrix stats,
                   matrix queries, const attention_span *host_spans, int64_t span_count) {
    attention_job job = {*form, stats, queries, sums, {}, nullptr, nullptr};
    const attention_kernels kernels = choose_kernels(self, job, host_spans, span_count);
    for (int64_t first = 0; first < span_count; first += SPAN_BATCH) {
        int count = (int)min64(span_count - first, SPAN_BATCH);
        dim3 grid = list_spans(self, &job, host_spans + first, count);
        launch(self, kernels.attend, grid, dim3(kernels.threads), job);
    }
}

static void attend_end(backend *self, const attention_form *form, matrix out, matrix sums,
                       matrix stats) {
    const int size = form->head_size;
    each_octet(self, out.rows, out.columns, [=] __device__(int64_t row, int64_t column) {
        octet values = load_octet(sums, row, column);
        const int first_head = (int)column / size;
        FOR_OCTET (i) {
            int head = size % OCTET ? (int)min64(column + i, out.columns - 1) / size : first_head;
            values[i] /= at<float>(stats, row, 2 * head + 1);
        }
        store_octet(out, row, column, values);
    });
    each_element(self, out.rows, form->heads, [=] __device__(int64_t row, int64_t head) {
        at<float>(stats, row, 2 * head) += logf(at<float>(stats, row, 2 * head + 1));
    });
}

// Puts d_out . out in each head's second stat.
static void prepare_backward(backend *self, const attention_job &job, matrix out, int64_t first,
                             int64_t rows) {
    const int64_t count = job.form.heads, size = job.form.head_size;
    const matrix d_out = job.d_out, stats = job.stats;
    each_warp(self, rows * count, [=] __device__(int64_t item, int lane) {
        const int64_t row = first + item / count, head = item % count;
        float dot = 0;
        for (int64_t i = head * size + lane; i < (head + 1) * size; i += WARP)
            dot += load(d_out, row, i) * load(out, row, i);
        dot = lane_sum(dot);
        if (!lane)
            at<float>(stats, row, 2 * head + 1) = dot;
    });
}

static void attend_backward(backend *self, const attention_form *form, matrix gradient,
                            matrix d_out, matrix out, matrix stats, matrix queries,
                            const attention_span *host_spans, int64_t span_count) {
    attention_job job = {*form, stats, queries, gradient, d_out, nullptr, nullptr};
    const attention_kernels kernels = choose_kernels(self, job, host_spans, span_count);
    for (int64_t i = 0; i < span_count;) { // adjacent sequences are prepared together
        int64_t first = host_spans[i].first_query, rows = 0;
        while (i < span_count && host_spans[i].first_query == first + rows)
            rows += host_spans[i++].queries;
        if (kernels.adds)
            self->ops.zero(self, matrix_rows(gradient, first, rows));
        prepare_backward(self, job, out, first, rows);
    }
    for (int64_t first = 0; first < span_count; first += SPAN_BATCH) {
        int count = (int)min64(span_count - first, SPAN_BATCH);
        dim3 grid = list_spans(self, &job, host_spans + first, count);
        launch(self, kernels.query_gradient, grid, dim3(kernels.threads), job);
        grid.x = divide_up(grid.x, form->heads / form->key_heads);
        launch(self, kernels.key_gradient, grid, dim3(kernels.threads), job);
    }
}

void cuda_add_attention_ops(backend_ops *ops) {
    ops->attend_begin = attend_begin;
    ops->attend = attend;
    ops->attend_end = attend_end;
    ops->attend_backward = attend_backward;
    ops->attend_sinks = attend_sinks;
    ops->attend_sinks_backward = attend_sinks_backward;
}
