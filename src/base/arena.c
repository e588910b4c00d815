#include "base/arena.h"

#include "base/sizes.h"

#include <assert.h>
#include <sys/mman.h>

bool arena_map(arena *memory, int64_t bytes, osp_error *error) {
    bytes = round_up(max64(bytes, 1), PAGE_BYTES);
    void *base = mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return FAIL_SYSTEM(error, "cannot map %s of memory", size_format(bytes).text);
    // Huge pages spare the TLB, and let a direct read go to the disk in fewer pieces.
    (void)madvise(base, (size_t)bytes, MADV_HUGEPAGE);
    // A forked child, such as a data loader's worker, would keep a copy of each page that changes.
    (void)madvise(base, (size_t)bytes, MADV_DONTFORK);
    *memory = (arena){.base = base, .capacity_bytes = bytes};
    return true;
}

void arena_unmap(arena *memory) {
    if (memory->base)
        munmap(memory->base, (size_t)memory->capacity_bytes);
    *memory = (arena){0};
}

void arena_use_small_pages(arena *memory) {
    (void)madvise(memory->base, (size_t)memory->capacity_bytes, MADV_NOHUGEPAGE);
}

void *arena_take(arena *memory, int64_t bytes, int64_t alignment) {
    int64_t start = round_up(memory->used_bytes, alignment);
    memory->used_bytes = start + bytes;
    if (!memory->base)
        return NULL;
    assert(memory->used_bytes <= memory->capacity_bytes);
    return memory->base + start;
}
