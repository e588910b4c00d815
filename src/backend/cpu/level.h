// What a level defines. Before including this file, it sets these constants:
//
//   LANES                    floats in a vector: 4, 8 or 16
//   REGISTERS                vector registers
//   TILE_ROWS, TILE_VECTORS  the block of sums that a product keeps in registers
//   HAS_PAIRS                whether vec_dot_pairs is an instruction
//   UNSIGNED_CODES           whether codes that fill a byte are unsigned, or else signed
//   HALF_SUMS                whether dot_bytes can add in the 16-bit halves of a lane
//   OPTIONAL_DOT             whether it can use an extension that only some of the level's CPUs
//   have
//
// The operators on these types are the compiler's own.
#pragma once

#include "backend/cpu/cpu.h"

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t vec_bits __attribute__((vector_size(4 * LANES)));
typedef int32_t vec_ints __attribute__((vector_size(4 * LANES)));
typedef int8_t byte_table __attribute__((vector_size(16)));

// For functions whose arguments are constants that shape their loops. Where vectors do not live in
// registers, flattening them all would only swell the stack frames and the time to compile.
#if defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__) && !defined(AVX512_EMULATED)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#else
#define INLINE static inline
#define UNROLLED_FOR(...) for (__VA_ARGS__)
#endif

INLINE vec vec_splat(float value);
// a * b + c, fused or not, but the same wherever it is used.
INLINE vec vec_fma(vec a, vec b, vec c);
// The same, in place, for the inner loops of products.
INLINE vec vec_accumulate(vec sum, vec a, vec b);
// These two may return either operand for a NaN.
INLINE vec vec_max(vec a, vec b);
INLINE float vec_largest(vec value);
INLINE float vec_sum(vec value);
INLINE vec vec_sqrt(vec value);

// LANES 16-bit values in memory. The lanes given to vec_store_u16 are below 65536.
INLINE vec_bits vec_load_u16(const void *from);
INLINE void vec_store_u16(void *to, vec_bits value);
INLINE vec vec_load_f16(const void *from);
INLINE void vec_store_f16(void *to, vec value);

// Lane i of columns[j] is the j-th 32-bit word of row i.
INLINE void vec_load_columns(vec columns[4], const char *rows, int64_t stride_bytes);

#if HAS_PAIRS
// Each lane of a and b is two bf16 values; adds both products to c.
INLINE vec vec_dot_pairs(vec a, vec b, vec c);
#endif

// LANES codes in memory, a byte each.
INLINE vec_ints vec_load_codes(const void *from);
// Each byte, which is below 16, becomes that entry of the table.
INLINE vec_bits vec_lookup(byte_table table, vec_bits nibbles);
// Each lane adds the products of its four codes with the signed bytes of `inputs`, none of which is
// -128. Codes that are not `wide` are below 64. With HALF_SUMS, and neither `wide` nor `extended`,
// each half of the lane takes two of the products.
INLINE vec_ints dot_bytes(vec_ints sums, vec_bits codes, int32_t inputs, bool wide, bool extended);
#if HALF_SUMS
INLINE vec_ints vec_add_halves(vec_ints halves);
#endif

// For int8 and int4, a level also defines a type dot_sums, which starts as zero bits, and two
// functions. Each lane of dot_add adds up the products of its codes with the signed `inputs`: four
// in a byte each for int4, or two in 16 bits each for int8. The sums have room for one block.
//
//   dot_sums dot_add(dot_sums sums, vec_bits codes, int32_t inputs, dtype type)
//   vec dot_total(dot_sums sums, dtype type)
