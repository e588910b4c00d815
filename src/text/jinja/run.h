// The state of one parse or rendering, which keeps it within its limits. The run owns all memory,
// so a failure at any depth simply jumps back to where the run began.
#pragma once

#include "text/jinja/jinja.h"

#include <setjmp.h>

enum { RUN_DEPTH_LIMIT = 256 };

typedef struct run_block run_block;

typedef struct {
    jmp_buf failure;
    osp_error *error;
    int line;  // of the template, for messages
    int depth; // of recursion
    int64_t steps_left;
    int64_t used_bytes, limit_bytes;
    run_block *blocks;
    time_t now;
    // The output, and above it, as on a stack, the strings that are being built.
    buffer text, copies;
    buffer origins;
    jinja_roles known_roles;
} run;

PRINTF_LIKE(3) _Noreturn void run_fail(run *self, osp_status status, const char *format, ...);
#define REJECT(self, ...) run_fail(self, OSP_ERROR_INPUT, __VA_ARGS__)
#define REFUSE(self, ...) run_fail(self, OSP_ERROR_UNSUPPORTED, __VA_ARGS__)

// Zeroed memory that lasts until run_free_blocks.
void *run_take(run *self, size_t count, size_t item_bytes);
void run_free_blocks(run_block *blocks);
// buffer_extend, with the growth counted.
void *run_extend(run *self, buffer *target, size_t bytes);

// A step is about the work of one node of the template, or of eight bytes of text.
void run_spend(run *self, size_t steps);
void run_enter(run *self);
static inline void run_leave(run *self) {
    self->depth--;
}
