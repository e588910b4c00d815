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

// ---- Spans, in runs that each go to their own blocks of threads

struct span_list {
    listed_span spans[SPAN_BATCH];
    int first_spans[SPAN_BATCH + 1]; // of each run, and the end
    int count, runs;

    // A run is all the spans with the same queries.
    span_list(const attention_span *given, int64_t left) : count((int)min64(left, SPAN_BATCH)) {
        runs = 0;
        for (int i = 0; i < count; i++) {
            spans[i] = {given[i], given[i].first_query};
            if (!i || given[i].first_query != given[i - 1].first_query)
                first_spans[runs++] = i;
        }
        first_spans[runs] = count;
    }
    int64_t most_queries() const {
        int64_t most = 0;
        for (int i = 0; i < count; i++)
            most = max64(most, spans[i].queries);
        return most;
    }
};

static int64_t line_blocks(const attention_form &form, int64_t queries) {
    return divide_up(queries * (form.heads / form.key_heads), SIDE);
}

template <class Item>
static const Item *upload_list(backend *self, char **room, const Item *items, int64_t count) {
    Item *copy = (Item *)*room;
    self->ops.upload(self, copy, items, count * sizeof *items);
    *room += round_up(count * sizeof *items, VECTOR_BYTES);
    return copy;
}

// The grid has a block for each 64 lines of each run.
static dim3 upload_spans(backend *self, char **room, attention_job *job, const span_list &list) {
    job->spans = upload_list(self, room, list.spans, list.count);
    job->first_spans = upload_list(self, room, list.first_spans, list.runs + 1);
    return dim3(line_blocks(job->form, list.most_queries()), job->form.key_heads, list.runs);
}

// ---- Few queries with many keys would leave most of the card idle. Their runs are then cut into
// parts with sums of their own, which are merged in the order of the keys.

enum { BLOCKS_PER_MULTIPROCESSOR = 4, LEAST_PART_SPANS = 2, PART_BYTES = SCRATCH_BYTES / 2 };

struct cut_run {
    int first_query, queries;
    int first_sum, parts; // which lie one after another
};

struct run_cuts {
    cut_run runs[SPAN_BATCH];
    int count = 0, part_spans;
    int64_t sum_rows = 0;

    run_cuts(const span_list &list, const attention_form &form, int multiprocessors) {
        int64_t meetings = 0;
        for (int i = 0; i < list.count; i++)
            meetings += line_blocks(form, list.spans[i].queries) * form.key_heads;
        part_spans = (int)max64(divide_up(meetings, BLOCKS_PER_MULTIPROCESSOR * multiprocessors),
                                LEAST_PART_SPANS);
        for (; count < list.runs; count++) {
            const int *ends = &list.first_spans[count];
            const listed_span &first = list.spans[ends[0]];
            runs[count] = {(int)first.first_query, (int)first.queries, (int)sum_rows,
                           (int)divide_up(ends[1] - ends[0], part_spans)};
            sum_rows += runs[count].parts * first.queries;
        }
    }
    bool cut_anything() const {
        for (int i = 0; i < count; i++)
            if (runs[i].parts > 1)
                return true;
        return false;
    }
    // Makes each part a run.
    void apply_to(span_list &list) const {
        list.runs = 0;
        for (int i = 0, run = -1, place = 0; i < list.count; i++, place++) {
            if (!i || list.spans[i].first_query != list.spans[i - 1].first_query)
                run++, place = 0;
            list.spans[i].first_sum = runs[run].first_sum + place / part_spans * runs[run].queries;
            if (place % part_spans == 0)
                list.first_spans[list.runs++] = i;
        }
        list.first_spans[list.runs] = list.count;
    }
};

// A warp takes one head of one query.
static void merge_parts(backend *self, const attention_job &whole, const attention_job &parts,
                        const cut_run *runs, int64_t run_count, int64_t most_queries) {
    const matrix sums = whole.sums, stats = whole.stats;
    const matrix part_sums = parts.sums, part_stats = parts.stats;
    const int64_t heads = whole.form.heads, size = whole.form.head_size;
    each_warp(self, run_count * most_queries * heads, [=] __device__(int64_t item, int lane) {
        const cut_run run = runs[item / heads / most_queries];
        const int64_t query = item / heads % most_queries, head = item % heads;
        if (query >= run.queries)
            return;
        const int64_t row = run.first_query + query, first = run.first_sum + query;
        const int64_t end = first + (int64_t)run.parts * run.queries;
        float *own = &at<float>(stats, row, 2 * head);
        const float earlier = own[0], earlier_total = own[1];
        float largest = earlier, total = 0;
        for (int64_t part = first + lane * run.queries; part < end; part += WARP * run.queries)
            largest = fmaxf(largest, at<float>(part_stats, part, 2 * head));
        largest = lane_max(largest);
        const float kept = expf(earlier - largest);
        for (int64_t column = head * size + lane; column < (head + 1) * size; column += WARP) {
            float sum = kept * at<float>(sums, row, column);
            total = kept * earlier_total;
            for (int64_t part = first; part < end; part += run.queries) {
                const float weight = expf(at<float>(part_stats, part, 2 * head) - largest);
                sum += weight * at<float>(part_sums, part, column);
                total += weight * at<float>(part_stats, part, 2 * head + 1);
            }
            at<float>(sums, row, column) = sum;
        }
        __syncwarp(); // all have read the stats
        if (!lane)
            own[0] = largest, own[1] = total;
    });
}

// ---- The ops

static void attend_begin(backend *self, matrix sums, matrix stats) {
    self->ops.zero(self, sums);
    cuda_fill_soon(cuda_of(self), stats, -FLT_MAX);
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

static void attend_listed(backend *self, const attention_kernels &kernels,
                          const attention_job &whole, span_list &list) {
    const run_cuts cuts(list, whole.form, cuda_of(self)->multiprocessors);
    const int64_t columns = whole.sums.columns, stats = whole.stats.columns;
    const bool cut = cuts.cut_anything() && cuts.sum_rows * (columns + stats) * 4 <= PART_BYTES;
    char *scratch = cuda_of(self)->scratch, *room = scratch + PART_BYTES;
    attention_job job = whole;
    if (cut) {
        cuts.apply_to(list);
        job.sums = matrix_dense(scratch, DTYPE_F32, cuts.sum_rows, columns);
        job.stats =
            matrix_dense(matrix_row(job.sums, cuts.sum_rows), DTYPE_F32, cuts.sum_rows, stats);
        attend_begin(self, job.sums, job.stats);
    }
    const cut_run *runs = upload_list(self, &room, cuts.runs, cut ? cuts.count : 0);
    const dim3 grid = upload_spans(self, &room, &job, list);
    launch(self, kernels.attend, grid, dim3(kernels.threads), job);
    if (cut)
        merge_parts(self, whole, job, runs, cuts.count, list.most_queries());
}

static void attend(backend *self, const attention_form *form, matrix sums, matrix stats,
                   matrix queries, const attention_span *host_spans, int64_t span_count) {
    const attention_job job = {*form, stats, queries, sums, {}, nullptr, nullptr};
    const attention_kernels kernels = choose_kernels(self, job, host_spans, span_count);
    for (int64_t first = 0; first < span_count; first += SPAN_BATCH) {
        span_list list(host_spans + first, span_count - first);
        attend_listed(self, kernels, job, list);
    }
}

// The thread that has a head's first column also finishes its first stat, which no other reads.
static void attend_end(backend *self, const attention_form *form, matrix out, matrix sums,
                       matrix stats) {
    const int size = form->head_size;
    each_octet(self, out.rows, out.columns, [=] __device__(int64_t row, int64_t column) {
        octet values = load_octet(sums, row, column);
        int head = (int)column / size, within = (int)column % size;
        FOR_OCTET (i) {
            if (column + i >= out.columns)
                break;
            float *own = &at<float>(stats, row, 2 * head);
            values[i] /= own[1];
            if (!within)
                own[0] += logf(own[1]);
            if (++within == size)
                head++, within = 0;
        }
        store_octet(out, row, column, values);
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
        char *room = cuda_of(self)->scratch;
        dim3 grid = upload_spans(self, &room, &job, {host_spans + first, span_count - first});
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
