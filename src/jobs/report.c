#include "jobs/report.h"

#include "backend/gpu.h"
#include "base/decimal.h"
#include "base/sizes.h"
#include "loading/quantize.h"

static void add_integer(buffer *text, const char *key, int64_t value) {
    buffer_format(text, ",\n \"%s\": %lld", key, (long long)value);
}

static void add_real(buffer *text, const char *key, double value) {
    buffer_format(text, ",\n \"%s\": %s", key, decimal_round(value, 6).text);
}

static void report_plan(const placed_model *placed, buffer *text) {
    const plan *chosen = &placed->plan;
    geometry cut = chosen->demand.geometry;
    buffer_format(text, ",\n \"job\": \"%s\",\n \"dtype\": \"%s\",\n \"recompute\": %s",
                  job_name(placed->planned.kind), dtype_name(placed->planned.compute),
                  cut.keeps == KEEP_BLOCK_INPUTS ? "true" : "false");
    add_integer(text, "tile_elements", cut.tile_elements);
    add_integer(text, "chunk_tokens", cut.chunk_tokens);
    add_integer(text, "batch_size", cut.batch);
    add_integer(text, "planned_memory_bytes", chosen->memory_bytes);
    add_integer(text, "spill_bytes", chosen->disk_bytes);
    add_integer(text, "quantized_bytes", quantize_disk_bytes(&placed->loaded->model));
    add_integer(text, "planned_read_bytes_per_pass", (int64_t)chosen->read_bytes);
    add_integer(text, "planned_written_bytes_per_pass", (int64_t)chosen->written_bytes);
    if (placed->runtime->comm) {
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

static void report_gpu(const placed_model *placed, buffer *text) {
    const gpu_plan *chosen = &placed->plan.gpu;
    add_integer(text, "gpu_memory_budget_bytes", chosen->budget_bytes);
    add_integer(text, "minimum_gpu_memory_bytes", chosen->minimum_bytes);
    add_integer(text, "planned_gpu_memory_bytes", chosen->memory_bytes + placed->draft_gpu_bytes);
    add_integer(text, "gpu_context_bytes", placed->runtime->device->gpu->own_bytes);
    add_integer(
        text, "gpu_workspace_bytes",
        max64(placed->plan.demand.gpu_fixed_bytes - placed->runtime->device->gpu->own_bytes, 0));
    buffer_append_text(text, ",\n \"gpu_state\": {");
    for (int kind = 0; kind < STATE_KINDS; kind++)
        buffer_format(text, "%s\n  \"%s\": {\"resident_bytes\": %lld, \"slots\": %lld}",
                      kind ? "," : "", state_kinds[kind].name,
                      (long long)chosen->states[kind].resident_bytes,
                      (long long)chosen->states[kind].slots);
    buffer_append_text(text, "}");
    if (placed->runtime->options.dry_run)
        return;
    gpu_usage usage = store_gpu_usage(placed->loaded->store);
    add_integer(text, "peak_gpu_memory_bytes", usage.peak_bytes + placed->draft_gpu_bytes);
    add_integer(text, "pinned_bytes", usage.pinned_bytes);
    add_integer(text, "gpu_uploaded_bytes", usage.uploaded_bytes);
    add_integer(text, "gpu_downloaded_bytes", usage.downloaded_bytes);
}

static void report_ranks(const placed_model *placed, const training_session *trained,
                         buffer *text) {
    static const char *const names[] = {[MEASURE_PEAK_MEMORY] = "peak_memory_bytes",
                                        [MEASURE_DISK_READ] = "disk_read_bytes",
                                        [MEASURE_DISK_WRITTEN] = "disk_written_bytes",
                                        [MEASURE_SPILLED] = "spill_bytes",
                                        [MEASURE_SENT] = "sent_bytes"};
    if (trained->trainer.steps)
        add_integer(text, "last_step_sent_bytes", trained->trainer.step_sent_bytes);
    buffer_append_text(text, ",\n \"by_rank\": [");
    for (int rank = 0; rank < comm_ranks(placed->runtime->comm); rank++) {
        for (int i = 0; i < COUNT_OF(names); i++)
            buffer_format(text, "%s\"%s\": %lld",
                          i      ? ", "
                          : rank ? ",\n  {"
                                 : "\n  {",
                          names[i], (long long)placed->runtime->measures[rank].counts[i]);
        buffer_append_text(text, "}");
    }
    buffer_append_text(text, "]");
}

static void report_run(const placed_model *placed, const training_session *trained, buffer *text) {
    add_integer(text, "peak_memory_bytes", peak_resident_bytes());
    add_integer(text, "disk_read_bytes", io_bytes_read(placed->runtime->io));
    add_integer(text, "disk_written_bytes", io_bytes_written(placed->runtime->io));
    add_real(text, "seconds", monotonic_seconds() - placed->runtime->opened_at);
    add_real(text, "disk_wait_seconds", store_waited_seconds(placed->loaded->store));
    const cache_usage experts = store_cache_usage(placed->loaded->store, STATE_EXPERT_CACHE);
    if (experts.uses) {
        add_integer(text, "expert_tile_uses", experts.uses);
        add_integer(text, "expert_tile_reads", experts.reads);
        add_integer(text, "expert_tile_vain_reads", experts.vain_reads);
        add_real(text, "expert_cache_hit_rate", 1 - (double)experts.reads / (double)experts.uses);
    }
    if (trained->trainer.steps)
        add_integer(text, "last_step_state_bytes", trained->trainer.step_state_bytes);
    if (placed->runtime->comm)
        report_ranks(placed, trained, text);
    if (trained->checkpoint_seconds > 0)
        add_real(text, "last_checkpoint_seconds", trained->checkpoint_seconds);
}

static void report_generation(const generation_counts *generated, buffer *text) {
    if (!generated->passes)
        return;
    add_integer(text, "passes", generated->passes);
    add_integer(text, "prompt_tokens", generated->prompt_tokens);
    add_integer(text, "new_tokens", generated->new_tokens);
    add_integer(text, "run_tokens", generated->run_tokens);
    add_integer(text, "decode_passes", generated->decode_passes);
    add_integer(text, "decode_tokens", generated->decode_tokens);
    add_real(text, "decode_seconds", generated->decode_seconds);
    add_integer(text, "guesses", generated->draft_tokens);
    add_integer(text, "right_guesses", generated->accepted_tokens);
}

void report_format(const placed_model *placed, const training_session *trained,
                   const generation_counts *generated, buffer *text) {
    buffer_format(text, "{\"device\": \"%s\"", placed->runtime->device->name);
    add_integer(text, "ranks", comm_ranks(placed->runtime->comm));
    add_integer(text, "threads", placed->runtime->threads);
    add_integer(text, "parameters", loaded_count_parameters(placed->loaded, false));
    add_integer(text, "trained_parameters", loaded_count_parameters(placed->loaded, true));
    add_integer(text, "memory_budget_bytes", placed->budget_bytes);
    add_integer(text, "minimum_memory_bytes", placed_least_budget(placed));
    if (plan_fits(&placed->plan))
        report_plan(placed, text);
    if (placed->runtime->device->gpu)
        report_gpu(placed, text);
    if (!placed->runtime->options.dry_run) {
        report_run(placed, trained, text);
        report_generation(generated, text);
    }
    if (placed->forecast.tokens_per_second > 0) {
        add_real(text, "predicted_tokens_per_second", placed->forecast.tokens_per_second);
        add_real(text, "predicted_seconds", placed->forecast.seconds);
    }
    buffer_append_text(text, "}");
}
