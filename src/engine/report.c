// The plan and the measurements, for people and for programs.
#include "backend/gpu.h"
#include "base/decimal.h"
#include "base/machine.h"
#include "base/sizes.h"
#include "engine/engine.h"

#include <math.h>

#define HEAVY_WRITING_BYTES 1e12

static const char *const job_names[] = {[JOB_GENERATE] = "generate",
                                        [JOB_EVALUATE] = "eval",
                                        [JOB_TRAIN] = "train",
                                        [JOB_ACCESS] = "export"};

static int64_t count_parameters(const model *whole, bool only_trained) {
    int64_t count = 0;
    for (int i = 0; i < whole->parameter_count; i++) {
        const parameter *each = &whole->parameters[i];
        count += !only_trained || each->trainable ? each->shape.rows * each->shape.columns : 0;
    }
    return count;
}

static void describe_count(buffer *text, int64_t count) {
    double scale = count >= 999500000 ? 1e9 : count >= 999500 ? 1e6 : 1e3;
    buffer_format(text, "%s%s", decimal_round((double)count / scale, 3).text,
                  scale == 1e9   ? "B"
                  : scale == 1e6 ? "M"
                                 : "K");
}

static void describe_work(const osp_engine *self, buffer *text) {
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

static void describe_ranks(const osp_engine *self, buffer *text) {
    static const char *const stages[] = {"nothing", "the optimizer and the gradients",
                                         "the optimizer and the gradients",
                                         "the optimizer, the gradients and the weights"};
    const demand *work = &self->plan.demand;
    job_kind kind = self->planned.kind;
    int stage = work->geometry.zero_stage;
    buffer_format(text, "  ranks:    this is one of %d, ", comm_ranks(self->comm));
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

static void warn_of_writing(const osp_engine *self, buffer *text) {
    disk_facts disk;
    if (self->plan.written_bytes * self->plan.demand.passes > HEAVY_WRITING_BYTES)
        buffer_format(text, "\n  warning:  that much writing wears an SSD. To write less: %s",
                      self->planned.kind == JOB_TRAIN
                          ? "a larger --memory, more --gradient-accumulation-steps, --optim "
                            "adamw_8bit, or --lora-rank"
                          : "a larger --memory, or a smaller --batch-size");
    if (self->plan.disk_bytes && disk_inspect(self->spill_folder.text, &disk, &(osp_error){0}) &&
        disk.on_network)
        buffer_format(text,
                      "\n  warning:  %s is on a network file system, which will be slow. Give "
                      "--offload-dir a local disk, or raise --memory",
                      self->spill_folder.text);
}

static void describe_duration(buffer *text, double seconds) {
    static const struct {
        double seconds;
        const char *name;
    } units[] = {{86400, "days"}, {3600, "hours"}, {60, "minutes"}, {1, "seconds"}};
    int unit = 0;
    while (unit + 1 < COUNT_OF(units) && seconds < 2 * units[unit].seconds)
        unit++;
    buffer_format(text, "%s %s", decimal_round(seconds / units[unit].seconds, 3).text,
                  units[unit].name);
}

static void describe_forecast(const forecast *expected, buffer *text) {
    if (!(expected->tokens_per_second > 0))
        return;
    double rate = expected->tokens_per_second;
    buffer_format(text, "\n  speed:    about %s tokens a second, and ",
                  decimal_round(rate < 100 ? rate : round(rate), rate < 100 ? 2 : 9).text);
    describe_duration(text, expected->seconds);
    if (expected->disk_bytes_per_second > 0)
        buffer_format(text, " in all; the disk reads %s a second",
                      size_format((int64_t)expected->disk_bytes_per_second).text);
    else
        buffer_append_text(text, " in all, with a disk that reads 2 GB a second");
    if (expected->advice.size)
        buffer_format(text, "\n  faster:   %s", expected->advice.data);
}

const char *osp_plan_summary(osp_engine *engine) {
    buffer *text = &engine->text;
    buffer_truncate(text, 0);
    if (!plan_fits(&engine->plan))
        return "";
    const workload *job = &engine->planned;
    buffer_format(text, "Plan to %s: %s, ", job_names[job->kind], engine->model.shape.family);
    describe_count(text, count_parameters(&engine->model, false));
    buffer_append_text(text, " parameters");
    if (job->kind == JOB_TRAIN && engine->adapter.rank) {
        buffer_append_text(text, " of which LoRA trains ");
        describe_count(text, count_parameters(&engine->model, true));
    }
    buffer_format(text, ", in %s on %s with %d thread%s\n", dtype_name(job->compute),
                  engine->device->name, engine->threads, engine->threads == 1 ? "" : "s");
    if (job->kind != JOB_ACCESS && engine->comm)
        describe_ranks(engine, text);
    if (job->kind != JOB_ACCESS)
        describe_work(engine, text);
    plan_describe(&engine->plan, job->kind == JOB_TRAIN ? "step" : "pass", text);
    if (engine->plan.disk_bytes)
        buffer_format(text, " in %s", engine->spill_folder.text);
    if (dtype_is_quantized(engine->options.quantize))
        buffer_format(text, "\n  cache:    %s of weights in %s, converted once and kept in %s",
                      size_format(quantize_disk_bytes(&engine->model)).text,
                      dtype_name(engine->options.quantize), engine->spill_folder.text);
    if (engine->draft && job->kind == JOB_GENERATE)
        buffer_format(text, "\n  draft:    %s, in %s of that memory%s", engine->options.draft,
                      size_format(engine->draft->plan.memory_bytes).text,
                      engine->draft->plan.read_bytes > 0 ? "; it streams too, so more would help"
                                                         : "");
    if (!engine->has_weights)
        buffer_format(text, "\n  assumed:  weights in %s, going by config.json",
                      dtype_name(engine->stored_type));
    if (engine->assumptions.size)
        buffer_format(text, "\n  assumed:  %s", engine->assumptions.data);
    describe_forecast(&engine->forecast, text);
    warn_of_writing(engine, text);
    return buffer_text(text);
}

void engine_announce(osp_engine *self) {
    bool amid_chat = self->chat_bytes && self->has_generated;
    if (!self->options.dry_run && !amid_chat)
        notify(&self->observer, "%s", osp_plan_summary(self));
    if (!self->mentioned_gpu && !OPTION_GIVEN(&self->options, device) && gpu_seems_present())
        notify(&self->observer, "This machine has an NVIDIA GPU. --device cuda would use it, but "
                                "has not yet been run on a real one");
    self->mentioned_gpu = true;
}

static void add_integer(buffer *text, const char *key, int64_t value) {
    buffer_format(text, ",\n \"%s\": %lld", key, (long long)value);
}

static void add_real(buffer *text, const char *key, double value) {
    buffer_format(text, ",\n \"%s\": %s", key, decimal_round(value, 6).text);
}

static void report_plan(const osp_engine *self, buffer *text) {
    const plan *chosen = &self->plan;
    geometry cut = chosen->demand.geometry;
    buffer_format(text, ",\n \"job\": \"%s\",\n \"dtype\": \"%s\",\n \"recompute\": %s",
                  job_names[self->planned.kind], dtype_name(self->planned.compute),
                  cut.keeps == KEEP_BLOCK_INPUTS ? "true" : "false");
    add_integer(text, "tile_elements", cut.tile_elements);
    add_integer(text, "chunk_tokens", cut.chunk_tokens);
    add_integer(text, "batch_size", cut.batch);
    add_integer(text, "planned_memory_bytes", chosen->memory_bytes);
    add_integer(text, "spill_bytes", chosen->disk_bytes);
    add_integer(text, "quantized_bytes", quantize_disk_bytes(&self->model));
    add_integer(text, "planned_read_bytes_per_pass", (int64_t)chosen->read_bytes);
    add_integer(text, "planned_written_bytes_per_pass", (int64_t)chosen->written_bytes);
    if (self->comm) {
        add_integer(text, "zero_stage", cut.zero_stage);
        add_integer(text, "planned_sent_bytes_per_pass", (int64_t)chosen->demand.sent_bytes);
    }
    const char *separator = "";
    buffer_append_text(text, ",\n \"state\": {");
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        if (!chosen->demand.states[kind].bytes)
            continue;
        buffer_format(
            text, "%s\n  \"%s\": {\"bytes\": %lld, \"resident_bytes\": %lld, \"slots\": %lld}",
            separator, state_kinds[kind].name, (long long)chosen->demand.states[kind].bytes,
            (long long)chosen->states[kind].resident_bytes, (long long)chosen->states[kind].slots);
        separator = ",";
    }
    buffer_append_text(text, "}");
}

static void report_gpu(const osp_engine *self, buffer *text) {
    const gpu_plan *chosen = &self->plan.gpu;
    add_integer(text, "gpu_memory_budget_bytes", chosen->budget_bytes);
    add_integer(text, "minimum_gpu_memory_bytes", chosen->minimum_bytes);
    add_integer(text, "planned_gpu_memory_bytes", chosen->memory_bytes + self->draft_gpu_bytes);
    add_integer(text, "gpu_context_bytes", self->device->gpu->own_bytes);
    add_integer(text, "gpu_workspace_bytes",
                max64(self->plan.demand.gpu_fixed_bytes - self->device->gpu->own_bytes, 0));
    buffer_append_text(text, ",\n \"gpu_state\": {");
    for (int kind = 0; kind < STATE_KINDS; kind++)
        buffer_format(text, "%s\n  \"%s\": {\"resident_bytes\": %lld, \"slots\": %lld}",
                      kind ? "," : "", state_kinds[kind].name,
                      (long long)chosen->states[kind].resident_bytes,
                      (long long)chosen->states[kind].slots);
    buffer_append_text(text, "}");
    if (self->options.dry_run)
        return;
    gpu_usage usage = store_gpu_usage(self->store);
    add_integer(text, "peak_gpu_memory_bytes", usage.peak_bytes + self->draft_gpu_bytes);
    add_integer(text, "pinned_bytes", usage.pinned_bytes);
    add_integer(text, "gpu_uploaded_bytes", usage.uploaded_bytes);
    add_integer(text, "gpu_downloaded_bytes", usage.downloaded_bytes);
}

static void report_ranks(const osp_engine *self, buffer *text) {
    static const char *const names[] = {[MEASURE_PEAK_MEMORY] = "peak_memory_bytes",
                                        [MEASURE_DISK_READ] = "disk_read_bytes",
                                        [MEASURE_DISK_WRITTEN] = "disk_written_bytes",
                                        [MEASURE_SPILLED] = "spill_bytes",
                                        [MEASURE_SENT] = "sent_bytes"};
    if (self->trainer.steps)
        add_integer(text, "last_step_sent_bytes", self->trainer.step_sent_bytes);
    buffer_append_text(text, ",\n \"by_rank\": [");
    for (int rank = 0; rank < comm_ranks(self->comm); rank++) {
        for (int i = 0; i < COUNT_OF(names); i++)
            buffer_format(text, "%s\"%s\": %lld",
                          i      ? ", "
                          : rank ? ",\n  {"
                                 : "\n  {",
                          names[i], (long long)self->by_rank[rank].counts[i]);
        buffer_append_text(text, "}");
    }
    buffer_append_text(text, "]");
}

static void report_run(const osp_engine *self, buffer *text) {
    add_integer(text, "peak_memory_bytes", peak_resident_bytes());
    add_integer(text, "disk_read_bytes", io_bytes_read(self->io));
    add_integer(text, "disk_written_bytes", io_bytes_written(self->io));
    add_real(text, "seconds", monotonic_seconds() - self->opened_at);
    add_real(text, "disk_wait_seconds", store_waited_seconds(self->store));
    if (self->trainer.steps)
        add_integer(text, "last_step_state_bytes", self->trainer.step_state_bytes);
    if (self->comm)
        report_ranks(self, text);
    if (self->checkpoint_seconds > 0)
        add_real(text, "last_checkpoint_seconds", self->checkpoint_seconds);
    if (!self->generated.passes)
        return;
    add_integer(text, "passes", self->generated.passes);
    add_integer(text, "prompt_tokens", self->generated.prompt_tokens);
    add_integer(text, "new_tokens", self->generated.new_tokens);
    add_integer(text, "run_tokens", self->generated.run_tokens);
    add_integer(text, "decode_passes", self->generated.decode_passes);
    add_integer(text, "decode_tokens", self->generated.decode_tokens);
    add_real(text, "decode_seconds", self->generated.decode_seconds);
    add_integer(text, "guesses", self->generated.draft_tokens);
    add_integer(text, "right_guesses", self->generated.accepted_tokens);
}

const char *osp_report(osp_engine *engine) {
    buffer *text = &engine->text;
    buffer_truncate(text, 0);
    buffer_format(text, "{\"device\": \"%s\"", engine->device->name);
    add_integer(text, "ranks", comm_ranks(engine->comm));
    add_integer(text, "threads", engine->threads);
    add_integer(text, "parameters", count_parameters(&engine->model, false));
    add_integer(text, "trained_parameters", count_parameters(&engine->model, true));
    add_integer(text, "memory_budget_bytes", engine->budget_bytes);
    add_integer(text, "minimum_memory_bytes", engine->plan.minimum_bytes);
    if (plan_fits(&engine->plan))
        report_plan(engine, text);
    if (engine->device->gpu)
        report_gpu(engine, text);
    if (!engine->options.dry_run)
        report_run(engine, text);
    if (engine->forecast.tokens_per_second > 0) {
        add_real(text, "predicted_tokens_per_second", engine->forecast.tokens_per_second);
        add_real(text, "predicted_seconds", engine->forecast.seconds);
    }
    buffer_append_text(text, "}");
    return text->failed ? "{}" : text->data;
}
