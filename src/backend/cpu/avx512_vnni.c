// x86-64 with AVX-512 but not its BF16 instructions: Cascade Lake, Ice Lake, Tiger Lake.
#include "backend/cpu/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>

static bool has_avx512_vnni(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
}

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512bw,avx512dq,avx512vl,avx512vnni"))),     \
                             apply_to = function)
#else
#pragma GCC target("avx512bw,avx512dq,avx512vl,avx512vnni")
#endif

#define HAS_PAIRS 0
#include "backend/cpu/avx512.h"

#include "backend/cpu/ops/table.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const cpu_level cpu_level_avx512_vnni = {
    "avx512-vnni", "cpu avx512-vnni", has_avx512_vnni, &OPS, {120e9, 120e9, 120e9, 200e9, 350e9},
    NULL};
#else
const cpu_level cpu_level_avx512_vnni = {.name = "avx512-vnni"};
#endif
