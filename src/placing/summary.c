// A plan, as a few lines for people.
#include "backend/gpu.h"
#include "base/decimal.h"
#include "base/duration.h"
#include "base/sizes.h"
#include "loading/quantize.h"
#include "placing/internal.h"

#include <math.h>

const char *job_name(job_kind kind) {
    static const char *const names[] = {[JOB_GENERATE] = "generate",
                                        [JOB_EVALUATE] = "eval",
                                        [JOB_TRAIN] = "train",
                                        [JOB_ACCESS] = "export"};
    return names[kind];
}

static void describe_count(buffer *text, int64_t count) {
    double scale = count >= 999500000 ? 1e9 : count >= 999500 ? 1e6 : 1e3;
    buffer_format(text, "%s%s", decimal_round((double)count / scale, 3).text,
                  scale == 1e9   ? "B"
                  : scale == 1e6 ? "M"
                                 : "K");
}

static void describe_work(const placed_model *self, buffer *text) {
    const workload *job = &self->planned;
    geometry cut = self->plan.demand.geometry;
    buffer_append_text(text, "  work:     ");
    if (job->kind == JOB_TRAIN && job->steps)
        buffer_format(text, "%lld step%s, ", (long long)job->steps, job->steps == 1 ? "" : "s");
    if (job->kind == JOB_GENERATE)
        buffer_format(text, "%lld prompt%s in flight, ", (long long)cut.batch,
                      cut.batch == 1 ? "" : "s");
    buffer_format(text, "up to %lld tokens at once%s\n", (long long)cut.chunk_tokens,
                  cut.keeps == KEEP_BLOCK_INPUTS ? ", activations recomputed" : "");
}

static void describe_ranks(const placed_model *self, buffer *text) {
    static const char *const stages[] = {"nothing", "the optimizer and the gradients",
                                         "the optimizer and the gradients",
                                         "the optimizer, the gradients and the weights"};
    const demand *work = &self->plan.demand;
    job_kind kind = self->planned.kind;
    int stage = work->geometry.zero_stage;
    buffer_format(text, "  ranks:    this is one of %d, ", comm_ranks(self->runtime->comm));
    if (kind == JOB_TRAIN)
        buffer_format(text, "which divide %s (ZeRO stage %d)\n", stages[stage], stage);
    else
        buffer_format(text, "which divide %s\n",
                      kind == JOB_GENERATE ? stage == 3 ? "the weights" : "the prompts"
                      : stage == 3         ? "the rows and the weights"
                                           : "the rows");
    if (work->sent_bytes > 0)
        buffer_format(text, "  network:  each %s sends %s, and receives as much\n",
                      kind == JOB_TRAIN ? "step" : "pass",
                      size_format((int64_t)work->sent_bytes).text);
}

// The plan has no line for a table that takes no memory.
static void describe_ngrams(const model *whole, buffer *text) {
    int64_t bytes = 0;
    const ngram_hash *hashes = whole->shape.embedding.ngrams;
    for (int i = 0; i < NGRAM_TABLE_LIMIT && hashes[i].heads; i++) {
        const tensor *source = &whole->parameters[hashes[i].table].source;
        bytes += source->residence == RESIDE_CACHED ? source->rows * source->stride_bytes : 0;
    }
    if (bytes)
        buffer_format(text, "\n  n-grams:  %s stay on disk, and are read by rows",
                      size_format(bytes).text);
}

// The weights that the model's own files hold quantized.
static void describe_types(const model *whole, buffer *text) {
    int64_t bytes[DTYPES] = {0};
    for (int i = 0; i < whole->parameter_count; i++) {
        const tensor *source = &whole->parameters[i].source;
        for (int64_t j = 0; !whole->parameters[i].quantized.rows && tensor_is_coded(source) &&
                            j < tensor_sections(source);
             j++) {
            const matrix codes =
                tensor_codes(source, j * source->section_rows, NULL, tensor_rows_in(source, j));
            bytes[codes.type] += codes.rows * codes.stride_bytes;
        }
    }
    const char *before = "\n  stored:   ";
    for (dtype type = 0; type < DTYPES; type++) {
        if (!bytes[type] || !dtype_is_quantized(type))
            continue;
        buffer_format(text, "%s%s in %s", before, size_format(bytes[type]).text, dtype_name(type));
        before = ", ";
    }
}

static void describe_wear(const placed_model *self, buffer *text) {
    const bool is_measured = self->forecast.seconds > 0;
    const double days = (is_measured ? self->forecast.seconds : self->plan.seconds) / 86400;
    if (self->plan.written_bytes > 0 && self->planned.kind != JOB_ACCESS)
        buffer_format(text, "\n  wear:     %s written a day, at %s speed",
                      format_amount(plan_all_written_bytes(&self->plan) / days).text,
                      is_measured ? "that" : "a nominal");
    if (placed_writes_heavily(self))
        buffer_format(text, "\n  warning:  that much writing wears an SSD%s%s",
                      self->wear_advice.size ? ". These write less in all: " : "",
                      buffer_text(&self->wear_advice));
}

static void warn_of_network(const placed_model *self, buffer *text) {
    disk_facts disk;
    if (self->plan.disk_bytes &&
        disk_inspect(self->runtime->spill_folder.text, &disk, &(osp_error){0}) && disk.on_network)
        buffer_format(text,
                      "\n  warning:  %s is on a network file system, which will be slow. Give "
                      "--offload-dir a local disk, or raise --memory",
                      self->runtime->spill_folder.text);
}

static void describe_forecast(const forecast *expected, buffer *text) {
    if (!(expected->tokens_per_second > 0))
        return;
    double rate = expected->tokens_per_second;
    buffer_format(text, "\n  speed:    about %s tokens a second, and %s",
                  decimal_round(rate < 100 ? rate : round(rate), rate < 100 ? 2 : 9).text,
                  duration_format(expected->seconds).text);
    if (expected->disk_bytes_per_second > 0)
        buffer_format(text, " in all; the disk reads %s a second",
                      size_format((int64_t)expected->disk_bytes_per_second).text);
    else
        buffer_append_text(text, " in all, with a disk that reads 2 GB a second");
    if (expected->advice.size)
        buffer_format(text, "\n  faster:   %s", expected->advice.data);
}

const char *placed_summary(placed_model *self) {
    buffer *text = &self->summary;
    buffer_truncate(text, 0);
    if (!plan_fits(&self->plan))
        return "";
    const workload *job = &self->planned;
    buffer_format(text, "Plan to %s: %s, ", job_name(job->kind), self->loaded->model.shape.family);
    describe_count(text, loaded_count_parameters(self->loaded, false));
    buffer_append_text(text, " parameters");
    if (job->kind == JOB_TRAIN && loaded_has_adapter(self->loaded)) {
        buffer_append_text(text, " of which LoRA trains ");
        describe_count(text, loaded_count_parameters(self->loaded, true));
    }
    buffer_format(text, ", in %s on %s with %d thread%s\n", dtype_name(job->compute),
                  self->runtime->device->name, self->runtime->threads,
                  self->runtime->threads == 1 ? "" : "s");
    if (job->kind != JOB_ACCESS && self->runtime->comm)
        describe_ranks(self, text);
    if (job->kind != JOB_ACCESS)
        describe_work(self, text);
    plan_describe(&self->plan, placed_least_budget(self), job->kind == JOB_TRAIN ? "step" : "pass",
                  text);
    if (self->plan.disk_bytes)
        buffer_format(text, " in %s", self->runtime->spill_folder.text);
    describe_ngrams(&self->loaded->model, text);
    describe_types(&self->loaded->model, text);
    if (quantize_disk_bytes(&self->loaded->model))
        buffer_format(text, "\n  cache:    %s of weights in %s, converted once and kept in %s",
                      size_format(quantize_disk_bytes(&self->loaded->model)).text,
                      dtype_name(self->runtime->options.quantize),
                      self->runtime->spill_folder.text);
    if (self->draft && job->kind == JOB_GENERATE)
        buffer_format(
            text, "\n  draft:    %s, in %s of that memory%s", self->runtime->options.draft,
            size_format(self->draft->placed.plan.memory_bytes).text,
            self->draft->placed.plan.read_bytes > 0 ? "; it streams too, so more would help" : "");
    if (!self->loaded->source.has_weights)
        buffer_format(text, "\n  assumed:  weights in %s, going by config.json",
                      dtype_name(self->loaded->source.stored_type));
    if (self->assumptions.size)
        buffer_format(text, "\n  assumed:  %s", self->assumptions.data);
    describe_forecast(&self->forecast, text);
    describe_wear(self, text);
    warn_of_network(self, text);
    return buffer_text(text);
}

void placed_announce(placed_model *self) {
    bool amid_chat = self->runtime->chat_bytes && self->has_generated;
    if (!self->runtime->options.dry_run && !amid_chat)
        notify(&self->runtime->observer, "%s", placed_summary(self));
    if (!self->mentioned_gpu && !OPTION_GIVEN(&self->runtime->options, device) &&
        gpu_seems_present())
        notify(&self->runtime->observer,
               "This machine has an NVIDIA GPU. --device cuda would use it, but "
               "has not yet been run on a real one");
    self->mentioned_gpu = true;
}
