#include "base/sizes.h"
#include "plan/plan.h"

#include <math.h>

size_text format_amount(double bytes) {
    return size_format((int64_t)fmin(bytes, 0x1p59));
}

static void list_states(const plan *self, bool resident, buffer *text) {
    const char *separator = "";
    buffer_append_text(text, resident ? "  resident: " : "  streamed: ");
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        int64_t bytes = self->states[kind].resident_bytes;
        if (!resident)
            bytes = self->demand.states[kind].bytes - bytes;
        if (bytes) {
            buffer_format(text, "%s%s %s", separator, state_kinds[kind].name,
                          size_format(bytes).text);
            separator = ", ";
        }
    }
    buffer_append_text(text, *separator ? "\n" : "nothing\n");
}

static void describe_gpu(const gpu_plan *self, const char *pass, buffer *text) {
    buffer_format(text, "  GPU:      %s of a budget of %s; the least that would do is %s\n",
                  size_format(self->memory_bytes).text, size_format(self->budget_bytes).text,
                  size_format(round_up(self->minimum_bytes, MIB)).text);
    const char *separator = "";
    buffer_append_text(text, "  on it:    ");
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        if (self->states[kind].resident_bytes) {
            buffer_format(text, "%s%s %s", separator, state_kinds[kind].name,
                          size_format(self->states[kind].resident_bytes).text);
            separator = ", ";
        }
    }
    buffer_format(text, "%s\n  bus:      each %s sends %s up and %s down%s\n",
                  *separator ? "" : "only what is in use", pass,
                  size_format((int64_t)self->uploaded_bytes).text,
                  size_format((int64_t)self->downloaded_bytes).text,
                  self->updates_on_host ? "; the CPU updates what is not on the GPU" : "");
}

void plan_describe(const plan *self, int64_t least_budget_bytes, const char *pass, buffer *text) {
    if (self->gpu.budget_bytes)
        describe_gpu(&self->gpu, pass, text);
    buffer_format(text, "  memory:   up to %s of a budget of %s; the least that would do is %s\n",
                  size_format(self->memory_bytes).text, size_format(self->budget_bytes).text,
                  size_format(round_up(least_budget_bytes, MIB)).text);
    list_states(self, true, text);
    list_states(self, false, text);
    buffer_format(text, "  disk:     each %s reads %s and writes %s", pass,
                  size_format((int64_t)self->read_bytes).text,
                  size_format((int64_t)self->written_bytes).text);
    if (self->disk_bytes)
        buffer_format(text, "; about %s written in all, to %s of spill files",
                      format_amount(plan_all_written_bytes(self)).text,
                      size_format(self->disk_bytes).text);
}
