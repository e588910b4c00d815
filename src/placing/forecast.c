// What a dry run expects of the real one, and which other flags would make it faster.
#include "base/decimal.h"
#include "base/quantized.h"
#include "base/sizes.h"
#include "io/reader.h"
#include "placing/internal.h"

#include <math.h>

#define MOST_PROBE_BYTES (96 * MIB) // of weights to multiply by: well past the caches
#define MOST_READ_BYTES (2 * GIB)
#define PROBE_SECONDS 1.0
#define OTHER_OPS 1.12    // a pass's time over that of its products
#define EXPOSED 0.1       // as in plan_pass_seconds
#define WORTH_SAYING 1.15 // the least gain in speed that gets advice

enum { MOST_PROBE_TOKENS = 512 };

// Each size of product is timed once, or noise would make the advice contradict itself.
typedef struct {
    placed_model *placed;
    double weight_seconds[MOST_PROBE_TOKENS + 1]; // by the number of tokens; 0 until it is timed
} forecaster;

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

// The most whose inputs and outputs for one tile have room in a probe.
static int64_t fitting_tokens(const placed_model *self) {
    const matrix tile = sample_tile(self).codes;
    return probe_bytes(self) / 16 / (tile.rows + tile.columns);
}

// Seconds for each weight, to multiply `count` tokens by tiles that are not in the caches.
static bool measure_products(placed_model *self, int64_t count, double *seconds, osp_error *error) {
    const model *whole = &self->loaded->model;
    backend *device = self->runtime->device;
    weight_view w = sample_tile(self);
    const int64_t rows = w.codes.rows, columns = w.codes.columns, room = probe_bytes(self);
    arena memory = {0};
    int64_t tile_bytes = rows * w.codes.stride_bytes;
    int64_t tiles = max64(
        min64(room * 3 / 4 / tile_bytes, (int64_t)model_token_weights(whole) / (rows * columns)),
        1);
    // Resident tiles are multiplied several at once, and many cores need that.
    const int group = (int)min64(min64(tiles, GROUP_LIMIT), max64(fitting_tokens(self) / count, 1));
    int64_t x_elements = count * columns, y_elements = count * rows * group;
    if (!arena_map(&memory, tiles * tile_bytes + 4 * (x_elements + y_elements) + PAGE_BYTES, error))
        return false;
    memset(memory.base, 0x3c, (size_t)memory.capacity_bytes); // an ordinary number in every type
    char *first_tile = arena_take(&memory, tiles * tile_bytes, PAGE_BYTES);
    matrix x = matrix_dense(ARENA_ARRAY(&memory, float, x_elements), self->planned.compute, count,
                            columns);
    matrix y =
        matrix_dense(ARENA_ARRAY(&memory, float, y_elements), DTYPE_F32, count, rows * group);
    double start = monotonic_seconds(), taken = 0;
    int64_t done = 0;
    int64_t enough = 4 * divide_up((int64_t)model_token_weights(whole), rows * columns); // passes
    for (; done < enough && taken < PROBE_SECONDS; taken = monotonic_seconds() - start) {
        weight_product products[GROUP_LIMIT];
        for (int i = 0; i < group; i++) {
            w.codes.data = w.scales.data = first_tile + done++ % tiles * tile_bytes;
            products[i] =
                (weight_product){matrix_columns(y, i * rows, rows), x, w, MATMUL_TRANSPOSE_B};
        }
        device->ops.matmul_group(device, products, group);
    }
    arena_unmap(&memory);
    *seconds = OTHER_OPS * taken / (double)(done * rows * columns);
    return true;
}

// The same for any number of tokens.
static bool time_products(forecaster *self, double tokens, double *seconds, osp_error *error) {
    const int64_t fitting = fitting_tokens(self->placed);
    const int64_t count = max64(min64(min64((int64_t)tokens, MOST_PROBE_TOKENS), fitting), 1);
    double *known = &self->weight_seconds[count];
    if (!(*known > 0) && !measure_products(self->placed, count, known, error))
        return false;
    *seconds = *known * tokens / (double)count;
    return true;
}

static double pass_seconds(const placed_model *self, const plan *chosen, double compute_seconds) {
    const double rate = self->forecast.disk_bytes_per_second;
    const double bytes = chosen->read_bytes + chosen->written_bytes;
    return plan_pass_seconds(chosen, compute_seconds,
                             bytes / (rate > 0 ? rate : DISK_BYTES_PER_SECOND), EXPOSED);
}

// Tokens a second: of a training step, of evaluating, or of decoding a full batch.
static bool rate_of(forecaster *self, const workload *job, const plan *chosen, double *rate,
                    osp_error *error) {
    const placed_model *placed = self->placed;
    const demand *work = &chosen->demand;
    double tokens = job->kind == JOB_GENERATE ? (double)work->geometry.batch
                    : job->kind == JOB_TRAIN  ? (double)job->usual_tokens
                                              : (double)job->tokens / work->passes;
    double chunk = fmin(tokens, (double)work->geometry.chunk_tokens), per_weight;
    if (!time_products(self, chunk, &per_weight, error))
        return false;
    double products = job->kind == JOB_TRAIN ? work->multiplications
                                             : tokens * model_token_weights(&placed->loaded->model);
    *rate = tokens / pass_seconds(placed, chosen, per_weight * products / chunk);
    return true;
}

static bool whole_job_seconds(forecaster *self, osp_error *error) {
    placed_model *placed = self->placed;
    const workload *job = &placed->planned;
    forecast *expected = &placed->forecast;
    double tokens = job->kind == JOB_TRAIN      ? (double)(job->usual_tokens * job->steps)
                    : job->kind == JOB_GENERATE ? (double)(job->rows * (job->steps - 1))
                                                : (double)job->tokens;
    expected->seconds = tokens / expected->tokens_per_second;
    if (job->kind != JOB_GENERATE)
        return true;
    int64_t prompted = job->usual_tokens ? job->usual_tokens : job->tokens; // not the room to grow
    double chunk = (double)min64(prompted, placed->plan.demand.geometry.chunk_tokens), per_weight;
    if (chunk < 1 || !time_products(self, chunk, &per_weight, error))
        return chunk < 1;
    expected->seconds += ceil((double)prompted / chunk) *
                         pass_seconds(placed, &placed->plan,
                                      per_weight * model_token_weights(&placed->loaded->model));
    return true;
}

// Of changes that ask ever more of the user, each has to beat the `best` rate of those before it.
static bool advise(forecaster *self, const char *change, const workload *job, const plan *other,
                   double *best, osp_error *error) {
    forecast *expected = &self->placed->forecast;
    double rate = 0;
    if (plan_fits(other) && !rate_of(self, job, other, &rate, error))
        return false;
    if (rate < WORTH_SAYING * *best)
        return true;
    *best = rate;
    buffer_format(&expected->advice, "%s%s: %s times as fast", expected->advice.size ? "; " : "",
                  change, decimal_round(rate / expected->tokens_per_second, 2).text);
    return true;
}

static bool advise_on_memory(forecaster *self, osp_error *error) {
    placed_model *placed = self->placed;
    if (!(placed->plan.read_bytes > 0))
        return true;
    int64_t ample = placed->budget_bytes;
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        const state_demand *state = &placed->plan.demand.states[kind];
        ample +=
            max64(state->bytes - state->idle_bytes - placed->plan.states[kind].resident_bytes, 0);
    }
    const int64_t budgets[] = {2 * placed->budget_bytes, ample};
    double best = placed->forecast.tokens_per_second;
    plan other;
    for (int i = budgets[0] >= ample; i < COUNT_OF(budgets); i++)
        if (!placed_plan_other(placed, &placed->planned, budgets[i], &other, error) ||
            !advise(self, placed_memory_flag(placed, budgets[i]).text, &placed->planned, &other,
                    &best, error))
            return false;
    return true;
}

static bool advise_on_batch(forecaster *self, osp_error *error) {
    placed_model *placed = self->placed;
    const workload larger = workload_enlarged(placed->planned);
    double best = placed->forecast.tokens_per_second;
    plan other;
    return larger.kind == JOB_EVALUATE ||
           (placed_plan_other(placed, &larger, placed->budget_bytes, &other, error) &&
            advise(self,
                   larger.kind == JOB_TRAIN ? "8 times the rows a step" : "8 times the prompts",
                   &larger, &other, &best, error));
}

// Fewer bytes stream, and the same memory keeps more of them.
static plan with_smaller_weights(const plan *chosen, double share) {
    const state_kind kinds[] = {STATE_FROZEN, STATE_EXPERT_CACHE};
    plan smaller = *chosen;
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        const state_demand *state = &chosen->demand.states[kinds[i]];
        double busy = (double)(state->bytes - state->idle_bytes);
        double resident = (double)chosen->states[kinds[i]].resident_bytes;
        double spared = fmax(busy - fmax(busy * share, resident), 0) * state->moved.reads;
        smaller.read_bytes = fmax(smaller.read_bytes - spared, 0);
    }
    return smaller;
}

static bool advise_on_quantizing(forecaster *self, osp_error *error) {
    static const struct {
        const char *change;
        double bytes;
    } forms[] = {{"--quantize int8 (lossy)", 8.5 / 8}, {"--quantize int4 (lossy)", 4.6 / 8}};
    const placed_model *placed = self->placed;
    const tensor *source = &model_main_weight(&placed->loaded->model)->source;
    double best = placed->forecast.tokens_per_second;
    for (int i = 0; i < COUNT_OF(forms) && !dtype_is_quantized(placed->runtime->options.quantize);
         i++) {
        const plan smaller = with_smaller_weights(
            &placed->plan, forms[i].bytes * (double)source->columns / (double)source->stride_bytes);
        if (!advise(self, forms[i].change, &placed->planned, &smaller, &best, error))
            return false;
    }
    return true;
}

bool placed_forecast(placed_model *placed, osp_error *error) {
    // Its probes know neither a GPU nor a network.
    if (placed->runtime->device->gpu || placed->runtime->comm)
        return true;
    forecaster self = {.placed = placed};
    buffer_truncate(&placed->forecast.advice, 0);
    return measure_disk(placed, error) &&
           rate_of(&self, &placed->planned, &placed->plan, &placed->forecast.tokens_per_second,
                   error) &&
           whole_job_seconds(&self, error) && advise_on_memory(&self, error) &&
           advise_on_batch(&self, error) && advise_on_quantizing(&self, error);
}
