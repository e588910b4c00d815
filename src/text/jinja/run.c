#include "text/jinja/run.h"

#include "base/sizes.h"

#include <stdarg.h>
#include <stdlib.h>

enum { BLOCK_BYTES = 16 * 1024 };

struct run_block {
    run_block *next;
    size_t used_bytes, bytes;
    int64_t data[];
};

void run_fail(run *self, osp_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    self->error->status = status;
    vsnprintf(self->error->message, sizeof self->error->message, format, arguments);
    va_end(arguments);
    if (self->line && status != OSP_ERROR_BUDGET)
        error_prefix(self->error, "line %d", self->line);
    longjmp(self->failure, 1);
}

void run_spend(run *self, size_t steps) {
    bool too_many = steps > (size_t)self->steps_left;
    self->steps_left = too_many ? 0 : self->steps_left - (int64_t)steps;
    if (too_many)
        REJECT(self, "the template does too much work, or writes too much");
}

void run_enter(run *self) {
    run_spend(self, 1);
    if (++self->depth > RUN_DEPTH_LIMIT)
        REJECT(self, "the template nests or recurses too deeply");
}

static void charge(run *self, size_t bytes) {
    self->used_bytes += (int64_t)bytes;
    if (self->used_bytes > self->limit_bytes)
        run_fail(self, OSP_ERROR_BUDGET, "the template takes more than %s of memory",
                 size_format(max64(self->limit_bytes, 0)).text);
}

// A large piece gets a block of its own, behind the one that is being filled.
static run_block *add_block(run *self, size_t bytes) {
    bool large = bytes > BLOCK_BYTES / 4;
    bytes = large ? bytes : BLOCK_BYTES;
    charge(self, bytes + 64);
    run_block *block = calloc(1, sizeof *block + bytes);
    if (!block)
        run_fail(self, OSP_ERROR_SYSTEM, "out of memory");
    run_block **link = large && self->blocks ? &self->blocks->next : &self->blocks;
    block->bytes = bytes;
    block->next = *link;
    return *link = block;
}

void *run_take(run *self, size_t count, size_t item_bytes) {
    run_spend(self, count / 8); // first, so that the product cannot overflow
    size_t bytes = (count * item_bytes + 7) / 8 * 8;
    run_spend(self, bytes / 8);
    run_block *block = self->blocks;
    if (!block || bytes > block->bytes - block->used_bytes)
        block = add_block(self, bytes);
    block->used_bytes += bytes;
    return (char *)block->data + block->used_bytes - bytes;
}

void run_free_blocks(run_block *blocks) {
    while (blocks) {
        run_block *next = blocks->next;
        free(blocks);
        blocks = next;
    }
}

void *run_extend(run *self, buffer *target, size_t bytes) {
    run_spend(self, bytes / 8);
    // Counted twice: the copies that a buffer has outgrown may stay resident.
    if (bytes >= target->capacity - target->size)
        charge(self, 2 * (target->size + target->size / 2 + bytes + 64 - target->capacity));
    void *room = buffer_extend(target, bytes);
    if (!room)
        run_fail(self, OSP_ERROR_SYSTEM, "out of memory");
    return room;
}
