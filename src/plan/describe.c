#include "base/sizes.h"
#include "plan/plan.h"

#include <math.h>

size_text format_amount(double bytes) {
    return size_format((int64_t)fmin(bytes, 0x1p59));
}

// What is resident in `places`; or, given `all`, what is not.
static void list_states(buffer *text, const char *label, const placement *places,
                        const state_demand *all, const char *if_none) {
    const char *separator = "";
    buffer_append_text(text, label);
    for (int kind = 0; kind < STATE_KINDS; kind++) {
        const int64_t resident_bytes = places[kind].resident_bytes;
        const int64_t bytes = all ? all[kind].bytes - resident_bytes : resident_bytes;
        if (bytes) {
            buffer_format(text, "%s%s %s", separator, state_kinds[kind].name,
                          size_format(bytes).text);
            separator = ", ";
        }
    }
    buffer_format(text, "%s\n", *separator ? "" : if_none);
}

static void describe_gpu(const gpu_plan *self, const char *pass, buffer *text) {
    buffer_format(text, "  GPU:      %s of a budget of %s; the least that would do is %s\n",
                  size_format(self->memory_bytes).text, size_format(self->budget_bytes).text,
                  size_format(round_up(self->minimum_bytes, MIB)).text);
    list_states(text, "  on it:    ", self->states, NULL, "only what is in use");
    buffer_format(text, "  bus:      each %s sends %s up and %s down%s\n", pass,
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
    list_states(text, "  resident: ", self->states, NULL, "nothing");
    list_states(text, "  streamed: ", self->states, self->demand.states, "nothing");
    buffer_format(text, "  disk:     each %s reads %s and writes %s", pass,
                  size_format((int64_t)self->read_bytes).text,
                  size_format((int64_t)self->written_bytes).text);
    if (self->disk_bytes)
        buffer_format(text, "; about %s written in all, to %s of spill files",
                      format_amount(plan_all_written_bytes(self)).text,
                      size_format(self->disk_bytes).text);
}
