// What this process may use, and what it does use, by the kernel's account.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int cores;            // the affinity mask, capped by the control groups' CPU quotas
    uint64_t core_set;    // a hash of that mask
    int64_t free_bytes;   // MemAvailable, capped by the room left under the control groups' limits
    int64_t budget_bytes; // a share of that which leaves room for the rest of the system
} machine;

machine machine_measure(void);
// The same, with /proc and /sys looked up under `root`.
machine machine_measure_under(const char *root);

// The cores that this process would have if no launcher had pinned it to some.
int machine_unbound_cores(void);

bool machine_has_nvidia_driver(void);
// 64 bits that nobody can predict. Fails with errno set.
bool machine_entropy(uint64_t *bits);

// Gives the system the pages that free() has kept, which would count against the budget.
void release_free_heap(void);
// VmRSS and VmHWM; 0 without /proc.
int64_t resident_bytes(void);
int64_t peak_resident_bytes(void);
