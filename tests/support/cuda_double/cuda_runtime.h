// Takes the place of NVIDIA's header of this name: the part of CUDA C++ that our kernels use.
#pragma once

#include "double.h"

#include <stdlib.h>
#include <string.h>

#undef __global__
#undef __device__
#undef __host__
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__
#define __device__
#define __host__
#define __shared__ static // blocks run one after another
#define __launch_bounds__(threads)
#define __grid_constant__

inline void __syncthreads() {
    cuda_double::block_barrier();
}

inline void __syncwarp() {
    cuda_double::exchange(0, 0);
}

inline void __trap() {
    cuda_double::misuse("a kernel trapped");
}

template <class Number> Number __shfl_xor_sync(unsigned lanes, Number value, int mask) {
    if (lanes != ~0u)
        cuda_double::misuse("only shuffles of a whole warp are modelled");
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = cuda_double::exchange(bits, mask);
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
    static_assert((sizeof arguments + ...) <= 4096, "the limit on a kernel's parameters");
#if __has_builtin(__builtin_clear_padding) // which could hold a stale address
    ((__builtin_clear_padding(&arguments),
      cuda_double::check_pointers(&arguments, sizeof arguments)),
     ...);
#endif
    return cuda_double::launch(*config, [=] { kernel(arguments...); });
}
