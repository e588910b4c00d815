// The disk's limit, with none of the library's code: plain direct transfers on a few threads.
// Usage: bench_disk SOURCE [TARGET]. Reads the source, or copies it, and prints the seconds taken.
// A target that is the source is rewritten in place, and not synced, as a spill file is.
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 8, BLOCK_BYTES = 4 << 20, HUGE_PAGE_BYTES = 2 << 20 };

typedef struct {
    int source, target; // no target: -1
    off_t bytes;
    _Atomic off_t next_offset;
} transfer;

static void *move_blocks(void *context) {
    transfer *self = context;
    void *block = aligned_alloc(HUGE_PAGE_BYTES, BLOCK_BYTES);
    if (!block)
        err(1, "aligned_alloc");
    // Into scattered small pages, a virtual disk can read at a third of its rate.
    (void)madvise(block, BLOCK_BYTES, MADV_HUGEPAGE);
    for (off_t at; (at = atomic_fetch_add(&self->next_offset, BLOCK_BYTES)) < self->bytes;) {
        const off_t wanted = self->bytes - at < BLOCK_BYTES ? self->bytes - at : BLOCK_BYTES;
        if (pread(self->source, block, BLOCK_BYTES, at) != wanted)
            err(1, "read");
        if (self->target >= 0 && pwrite(self->target, block, BLOCK_BYTES, at) != BLOCK_BYTES)
            err(1, "write");
    }
    free(block);
    return NULL;
}

static int open_direct(const char *path, int flags) {
    const int descriptor = open(path, flags | O_DIRECT, 0600);
    if (descriptor < 0)
        err(1, "%s", path);
    return descriptor;
}

int main(int count, char **words) {
    if (count != 2 && count != 3)
        errx(2, "usage: bench_disk SOURCE [TARGET]");
    transfer job = {.source = open_direct(words[1], O_RDONLY), .target = -1};
    job.bytes = lseek(job.source, 0, SEEK_END);
    const bool in_place = count == 3 && !strcmp(words[1], words[2]);
    if (in_place) {
        job.target = open_direct(words[2], O_WRONLY);
    } else if (count == 3) {
        job.target = open_direct(words[2], O_WRONLY | O_CREAT | O_EXCL);
        if (fallocate(job.target, 0, 0, job.bytes + BLOCK_BYTES))
            err(1, "%s", words[2]);
    }

    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        if (pthread_create(&threads[i], NULL, move_blocks, &job))
            errx(1, "cannot start a thread");
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    if (job.target >= 0 && !in_place && fsync(job.target))
        err(1, "fsync");
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%.6f\n", (double)(end.tv_sec - start.tv_sec) + 1e-9 * (end.tv_nsec - start.tv_nsec));
    return 0;
}
