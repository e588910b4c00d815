#include "base/arena.h"

#include "base/sizes.h"

#include <assert.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef MREMAP_DONTUNMAP // glibc before 2.32
#define MREMAP_DONTUNMAP 4
#endif

// At `place`, unless that is NULL.
static void *map_zeros(void *place, int64_t bytes, bool huge) {
    void *base = mmap(place, (size_t)bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0), -1, 0);
    if (base == MAP_FAILED)
        return NULL;
    // Huge pages spare the TLB, and let a direct read go to the disk in fewer pieces.
    (void)madvise(base, (size_t)bytes, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    // A forked child, such as a data loader's worker, would keep a copy of each page that changes.
    (void)madvise(base, (size_t)bytes, MADV_DONTFORK);
    return base;
}

bool arena_map(arena *memory, int64_t bytes, osp_error *error) {
    bytes = round_up(max64(bytes, 1), PAGE_BYTES);
    void *base = map_zeros(NULL, bytes, true);
    if (!base)
        return FAIL_SYSTEM(error, "cannot map %s of memory", size_format(bytes).text);
    *memory = (arena){.base = base, .capacity_bytes = bytes};
    return true;
}

bool arena_map_sparse(arena *memory, int64_t bytes, bool huge, osp_error *error) {
    bytes = round_up(max64(bytes, 1), sysconf(_SC_PAGESIZE));
    if (!arena_map(memory, bytes + (huge ? HUGE_PAGE_BYTES : 0), error))
        return false;
    if (!huge) {
        arena_use_small_pages(memory);
        return true;
    }
    size_t before = -(uintptr_t)memory->base % HUGE_PAGE_BYTES;
    if (before)
        munmap(memory->base, before);
    *memory = (arena){.base = memory->base + before, .capacity_bytes = bytes};
    munmap(memory->base + bytes, HUGE_PAGE_BYTES - before);
    return true;
}

void arena_release(arena *memory, int64_t offset, int64_t bytes) {
    (void)madvise(memory->base + offset, (size_t)bytes, MADV_DONTNEED);
}

void arena_renew(arena *memory, int64_t offset, int64_t bytes, bool huge) {
    if (!map_zeros(memory->base + offset, bytes, huge))
        arena_release(memory, offset, bytes);
}

bool arena_move(arena *from, int64_t from_offset, arena *to, int64_t to_offset, int64_t bytes,
                bool huge) {
    // Another thread could map something into a hole, so the source stays mapped.
    if (mremap(from->base + from_offset, (size_t)bytes, (size_t)bytes,
               MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP,
               to->base + to_offset) != MAP_FAILED)
        return true;
    arena_renew(to, to_offset, bytes, huge); // it may have been unmapped first
    return false;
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
