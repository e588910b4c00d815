// x86-64 with AVX-512 BF16: Zen 4, Cooper Lake, Sapphire Rapids and later. The tests also build
// this file over scalar definitions of its intrinsics, with AVX512_EMULATED.
#include "backend/cpu/cpu.h"

#if defined(__x86_64__) || defined(AVX512_EMULATED)
#ifndef AVX512_EMULATED
#include <immintrin.h>

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
}

#ifdef __clang__
#pragma clang attribute push(                                                                      \
    __attribute__((target("avx512bf16,avx512bw,avx512dq,avx512vl,avx512vnni"))),                   \
    apply_to = function)
#else
#pragma GCC target("avx512bf16,avx512bw,avx512dq,avx512vl,avx512vnni")
#endif
#endif

#define HAS_PAIRS 1
#include "backend/cpu/avx512.h"

#include "backend/cpu/ops/table.h"

#if defined(__clang__) && !defined(AVX512_EMULATED)
#pragma clang attribute pop
#endif

const cpu_level cpu_level_avx512 = {
    "avx512", "cpu avx512", has_avx512, &OPS, {170e9, 340e9, 170e9, 300e9, 500e9}, NULL};
#else
const cpu_level cpu_level_avx512 = {.name = "avx512"};
#endif
