// What a dry run expects of the real one, and which other flags would make it faster.
#include "base/decimal.h"
#include "base/quantized.h"
#include "base/sizes.h"
#include "io/reader.h"
#include "placing/placed_model.h"

#include <math.h>

#define MOST_PROBE_BYTES (96 * MIB) // of weights to multiply by: well past the caches
#define MOST_READ_BYTES (2 * GIB)
#define PROBE_SECONDS 1.0
#define NOMINAL_DISK_BYTES_PER_SECOND 2e9
#define OTHER_OPS 1.12    // a pass's time over that of its products
#define WORTH_SAYING 1.15 // the least gain in speed that gets advice

static int64_t probe_bytes(const placed_model *self) {
    return min64(MOST_PROBE_BYTES, self->plan.memory_bytes - self->planned.other_bytes);
}

static bool measure_disk(placed_model *self, osp_error *error) {
    if (!self->loaded->source.largest_file.text[0])
        return true;
    int64_t total = min64(self->loaded->source.largest_file_bytes, MOST_READ_BYTES), done = 0,
            bytes = 1;
    io_reader *reader = io_reader_open(self->runtime->io, self->loaded->source.largest_file.text, 0,
                                       total, probe_bytes(self), error);
    if (!reader)
        return false;
    double start = monotonic_seconds(), seconds = 0;
    bool going = true;
    for (const void *data; going && bytes && seconds < PROBE_SECONDS; done += bytes) {
        going = io_reader_borrow(reader, total, &data, &bytes, error);
        seconds = monotonic_seconds() - start;
    }
    io_reader_close(reader);
    self->forecast.disk_bytes_per_second = (double)done / seconds;
    return going;
}

// A tile of the type that most products of the job take. It has no memory yet.
static weight_view sample_tile(const placed_model *self) {
    const model *whole = &self->loaded->model;
    const parameter *sample = model_main_weight(whole);
    const bool as_stored =
        tensor_is_coded(&sample->source) && !sample->trainable && !sample->quantized.rows;
    const int64_t columns = as_stored ? sample->source.columns : whole->shape.width;
    const int64_t rows = max64(
        round_down(min64(self->plan.demand.geometry.tile_elements / columns, whole->shape.width),
                   TILE_ROW_UNIT),
        TILE_ROW_UNIT);
    if (as_stored)
        return (weight_view){tensor_codes(&sample->source, 0, NULL, rows),
                             tensor_scales(&sample->source, NULL, rows)};
    if (sample->quantized.rows && self->planned.kind != JOB_TRAIN)
        return (weight_view){.codes =
                                 quantized_matrix(NULL, sample->quantized.type, rows, columns)};
    const dtype type = sample->trainable ? self->planned.compute : self->loaded->source.stored_type;
    return (weight_view){.codes = matrix_dense(NULL, type, rows, columns)};
}

// Seconds for each weight, to multiply `tokens` tokens by tiles that are not in the caches.
static bool measure_products(placed_model *self, double tokens, double *seconds, osp_error *error) {
    const model *whole = &self->loaded->model;
    backend *device = self->runtime->device;
    weight_view w = sample_tile(self);
    const int64_t rows = w.codes.rows, columns = w.codes.columns, room = probe_bytes(self);
    int64_t count = max64(min64(min64((int64_t)tokens, 512), room / 16 / (rows + columns)), 1);
    arena memory = {0};
    int64_t tile_bytes = rows * w.codes.stride_bytes;
    int64_t tiles = max64(
        min64(room * 3 / 4 / tile_bytes, (int64_t)model_token_weights(whole) / (rows * columns)),
        1);
    int64_t x_elements = count * columns, y_elements = count * rows;
    if (!arena_map(&memory, tiles * tile_bytes + 4 * (x_elements + y_elements) + PAGE_BYTES, error))
        return false;
    memset(memory.base, 0x3c, (size_t)memory.capacity_bytes); // an ordinary number in every type
    char *first_tile = arena_take(&memory, tiles * tile_bytes, PAGE_BYTES);
    matrix x = matrix_dense(ARENA_ARRAY(&memory, float, x_elements), self->planned.compute, count,
                            columns);
    matrix y = matrix_dense(ARENA_ARRAY(&memory, float, y_elements), DTYPE_F32, count, rows);
    double start = monotonic_seconds(), taken = 0;
    int64_t done = 0;
    int64_t enough = 4 * divide_up((int64_t)model_token_weights(whole), rows * columns); // passes
    for (; done < enough && taken < PROBE_SECONDS; taken = monotonic_seconds() - start) {
        w.codes.data = w.scales.data = first_tile + done++ % tiles * tile_bytes;
        device->ops.matmul_weight(device, y, x, w, MATMUL_TRANSPOSE_B);
    }
    arena_unmap(&memory);
    *seconds = OTHER_OPS * taken / (double)(done * rows * columns) * tokens / (double)count;
    return true;
}

static double disk_seconds(const placed_model *self, const plan *chosen) {
    double rate = self->forecast.disk_bytes_per_second;
    return (chosen->read_bytes + chosen->written_bytes) /
           (rate > 0 ? rate : NOMINAL_DISK_BYTES_PER_SECOND);
}

// The two overlap, but not perfectly.
static double overlapped(double compute, double disk) {
    return fmax(compute, disk) + 0.1 * fmin(compute, disk);
}

// Tokens a second: of a training step, of evaluating, or of decoding a full batch.
static bool rate_of(placed_model *self, const workload *job, const plan *chosen, double *rate,
                    osp_error *error) {
    const demand *work = &chosen->demand;
    double tokens = job->kind == JOB_GENERATE ? (double)work->geometry.batch
                    : job->kind == JOB_TRAIN  ? (double)job->usual_tokens
                                              : (double)job->tokens / work->passes;
    double chunk = fmin(tokens, (double)work->geometry.chunk_tokens), per_weight;
    if (!measure_products(self, chunk, &per_weight, error))
        return false;
    double products = job->kind == JOB_TRAIN ? work->multiplications
                                             : tokens * model_token_weights(&self->loaded->model);
    *rate = tokens / overlapped(per_weight * products / chunk, disk_seconds(self, chosen));
    return true;
}

static bool whole_job_seconds(placed_model *self, osp_error *error) {
    const workload *job = &self->planned;
    forecast *expected = &self->forecast;
    double tokens = job->kind == JOB_TRAIN      ? (double)(job->usual_tokens * job->steps)
                    : job->kind == JOB_GENERATE ? (double)(job->rows * (job->steps - 1))
                                                : (double)job->tokens;
    expected->seconds = tokens / expected->tokens_per_second;
    if (job->kind != JOB_GENERATE)
        return true;
    int64_t prompted = job->usual_tokens ? job->usual_tokens : job->tokens; // not the room to grow
    double chunk = (double)min64(prompted, self->plan.demand.geometry.chunk_tokens), per_weight;
    if (chunk < 1 || !measure_products(self, chunk, &per_weight, error))
        return chunk < 1;
    expected->seconds += ceil((double)prompted / chunk) *
                         overlapped(per_weight * model_token_weights(&self->loaded->model),
                                    disk_seconds(self, &self->plan));
    return true;
}

static void advise(placed_model *self, const char *change, double rate) {
    buffer *advice = &self->forecast.advice;
    double gain = rate / self->forecast.tokens_per_second;
    if (gain >= WORTH_SAYING)
        buffer_format(advice, "%s%s: %s times as fast", advice->size ? "; " : "", change,
                      decimal_round(gain, 2).text);
}

static bool advise_on(placed_model *self, const char *change, const workload *job,
                      int64_t budget_bytes, osp_error *error) {
    plan other = {.budget_bytes = budget_bytes, .free_disk_bytes = self->plan.free_disk_bytes};
    double rate = 0;
    if (!model_plan(&self->loaded->model, job, &other, error) ||
        (plan_fits(&other) && !rate_of(self, job, &other, &rate, error)))
        return false;
    advise(self, change, rate);
    return true;
}

static bool advise_on_memory(placed_model *self, osp_error *error) {
    if (!(self->plan.read_bytes > 0))
        return true;
    int64_t ample = self->plan.memory_bytes;
    for (int kind = 0; kind < STATE_KINDS; kind++)
        ample += self->plan.demand.states[kind].bytes - self->plan.states[kind].resident_bytes;
    int64_t budgets[] = {min64(2 * self->budget_bytes, ample), ample};
    for (int i = budgets[0] == ample; i < COUNT_OF(budgets); i++) {
        char change[48];
        snprintf(change, sizeof change, "--memory %lldMiB",
                 (long long)divide_up(budgets[i] * 33 / 32, MIB));
        if (!advise_on(self, change, &self->planned, budgets[i], error))
            return false;
    }
    return true;
}

static bool advise_on_batch(placed_model *self, osp_error *error) {
    workload larger = self->planned;
    larger.rows *= 8;
    larger.tokens *= 8;
    larger.usual_tokens *= 8;
    larger.most_batch *= 8;
    return larger.kind == JOB_EVALUATE ||
           advise_on(self,
                     larger.kind == JOB_TRAIN ? "8 times the rows a step" : "8 times the prompts",
                     &larger, self->budget_bytes, error);
}

// Fewer bytes stream, and the same memory keeps more of them.
static bool advise_on_quantizing(placed_model *self, osp_error *error) {
    static const struct {
        const char *change;
        double bytes;
    } forms[] = {{"--quantize int8 (lossy)", 8.5 / 8}, {"--quantize int4 (lossy)", 4.6 / 8}};
    const state_kind kinds[] = {STATE_FROZEN, STATE_EXPERT_CACHE};
    const tensor *source = &model_main_weight(&self->loaded->model)->source;
    for (int i = 0; i < COUNT_OF(forms) && !dtype_is_quantized(self->runtime->options.quantize);
         i++) {
        plan smaller = self->plan;
        double share = forms[i].bytes * (double)source->columns / (double)source->stride_bytes,
               rate;
        for (int j = 0; j < COUNT_OF(kinds); j++) {
            const state_demand *state = &self->plan.demand.states[kinds[j]];
            double busy = (double)(state->bytes - state->idle_bytes);
            double resident = (double)self->plan.states[kinds[j]].resident_bytes;
            double spared = fmax(busy - fmax(busy * share, resident), 0) * state->moved.reads;
            smaller.read_bytes = fmax(smaller.read_bytes - spared, 0);
        }
        if (!(smaller.read_bytes < self->plan.read_bytes))
            continue;
        if (!rate_of(self, &self->planned, &smaller, &rate, error))
            return false;
        advise(self, forms[i].change, rate);
    }
    return true;
}

bool placed_forecast(placed_model *self, osp_error *error) {
    if (self->runtime->device->gpu ||
        self->runtime->comm) // its probes know neither a GPU nor a network
        return true;
    buffer_truncate(&self->forecast.advice, 0);
    return measure_disk(self, error) &&
           rate_of(self, &self->planned, &self->plan, &self->forecast.tokens_per_second, error) &&
           whole_job_seconds(self, error) && advise_on_memory(self, error) &&
           advise_on_batch(self, error) && advise_on_quantizing(self, error);
}
