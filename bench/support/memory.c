// The memory's limit, with none of the library's code: all threads read a buffer far larger than
// the caches. Usage: bench_memory THREADS. Prints the bytes a second of the fastest way to do so.
#include <err.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BYTES = 1 << 30, LINE_BYTES = 64, HUGE_PAGE_BYTES = 2 << 20, MOST_STREAMS = 8, LAPS = 8 };
enum { MOST_THREADS = BYTES / HUGE_PAGE_BYTES };

typedef struct {
    const volatile char *data;
    int64_t bytes, streams;
} share;

// One byte brings in its whole line. A core fetches more lines at once from several streams.
static void *read_lines(void *context) {
    const share mine = *(share *)context;
    const int64_t length = mine.bytes / mine.streams;
    for (int lap = 0; lap < LAPS; lap++)
        for (int64_t at = 0; at < length; at += LINE_BYTES)
            for (int64_t stream = 0; stream < mine.streams; stream++)
                (void)mine.data[stream * length + at];
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double read_rate(const char *data, int64_t count, int64_t streams) {
    pthread_t threads[MOST_THREADS];
    share shares[MOST_THREADS];
    const int64_t bytes = MOST_THREADS / count * HUGE_PAGE_BYTES;
    const double start = now();
    for (int i = 0; i < count; i++) {
        shares[i] = (share){data + i * bytes, bytes, streams};
        if (pthread_create(&threads[i], NULL, read_lines, &shares[i]))
            errx(1, "cannot start a thread");
    }
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    return (double)(LAPS * count * bytes) / (now() - start);
}

int main(int count, char **words) {
    const int64_t threads = count == 2 ? strtol(words[1], NULL, 10) : 0;
    if (threads < 1 || threads > MOST_THREADS)
        errx(2, "usage: bench_memory THREADS");
    char *data = aligned_alloc(HUGE_PAGE_BYTES, BYTES);
    if (!data)
        err(1, "aligned_alloc");
    (void)madvise(data, BYTES, MADV_HUGEPAGE);
    memset(data, 1, BYTES);
    double best = 0;
    for (int streams = 1; streams <= MOST_STREAMS; streams *= 2) {
        const double rate = read_rate(data, threads, streams);
        best = rate > best ? rate : best;
    }
    printf("%.0f\n", best);
    free(data);
    return 0;
}
