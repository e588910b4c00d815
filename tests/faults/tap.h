// Runs a job with a hand on all that it asks of the system. File calls are caught where they enter
// the kernel, so those of stdio and of other libraries are among them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    CALL_OPEN,     // openat
    CALL_CLOSE,    // happens even if it fails
    CALL_READ,     // read, pread
    CALL_WRITE,    // write
    CALL_WRITE_AT, // pwrite
    CALL_RESERVE,  // fallocate
    CALL_TRUNCATE, // ftruncate
    CALL_SYNC,     // fsync, fdatasync
    CALL_MAKE,     // mkdirat
    CALL_REMOVE,   // unlinkat
    CALL_RENAME,   // renameat
    CALL_STATUS,   // the stat family
    CALL_OTHER,
} call_kind;

typedef struct {
    const char *name;
    call_kind kind;
    long number;
    union {
        long number;
        const char *data;
    } arguments[5];
} file_call;

// Both may be called on any of the job's threads, and neither is itself tapped.
typedef struct {
    void *context;
    // Returns what the kernel would: a result, or a negated errno.
    long (*file)(void *context, file_call call);
    // Whether to deny a block of the heap, a mapping or a thread. `caller` is a code address.
    bool (*denies)(void *context, const char *name, const void *caller);
} tap;

// For speed, nothing is synced, no file is direct, and a folder in RAM passes for one on a disk.
long tap_perform(file_call call);

// Returns NULL, or what the job did not give back; last of all, leaked_block.
extern const char leaked_block[];
const char *tap_run(const tap *hand, void (*job)(void *), void *argument);
