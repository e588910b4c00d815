// The CPU back end. Its ops are written once, in ops/, over a handful of vector primitives. A level
// is a file that defines those for one instruction set and then includes the ops.
#pragma once

#include "backend/cpu/threads.h"
#include "base/arena.h"
#include "base/encodings.h"
#include "base/pool.h"
#include "base/random.h"
#include "base/sizes.h"

// The ops' system headers come first, so that a level's target pragma does not reach them.
#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdalign.h>

typedef struct {
    const char *name, *backend_name;
    bool (*is_supported)(void); // NULL in a build for another architecture
    const backend_ops *ops;
    double thread_flops[DTYPES];     // nominal, by type
    bool (*has_dot_extension)(void); // NULL without OPTIONAL_DOT
} cpu_level;

extern const cpu_level cpu_level_portable, cpu_level_avx2, cpu_level_avx512_vnni, cpu_level_avx512,
    cpu_level_neon;

backend *cpu_backend_open_level(const cpu_level *level, int threads, osp_error *error);

enum { PACKED_FLOATS = 132 * 1024, SPARE_FLOATS = 12 * 1024, WORK_FLOATS = 128 * 1024 };

// One thread's memory.
typedef struct {
    alignas(CACHE_LINE_BYTES) float packed[PACKED_FLOATS]; // a product's operands, reordered
    float spare[SPARE_FLOATS];                             // operands being converted for packing
    float work[WORK_FLOATS];                               // the op's own
    uint64_t last_product;                                 // the latest that this thread worked on
} cpu_scratch;

typedef struct {
    backend base;
    pool *pool;
    bool has_dot_extension; // it changes no bit
    arena memory;
    cpu_scratch *scratch; // by thread
    uint64_t products;    // so far
} cpu_backend;

static inline cpu_backend *cpu_of(backend *self) {
    return (cpu_backend *)self;
}
