// A stand-in for the CUDA runtime and cuBLAS, so that the real back end runs without a GPU. Types
// and prototypes come from NVIDIA's own headers. It is as unkind as CUDA's documentation allows:
//
// - Device memory is mapped only while queued work runs, so host code that touches it crashes. A
//   kernel that is handed a pointer to host memory, but for cudaHostAlloc's, ends the process.
// - Nothing runs until the host waits. With an even seed, only what that wait needs runs; with an
//   odd one, the streams take turns at random. A copy reads its source only when it runs.
// - A kernel's threads run one at a time, each as far as its next barrier or shuffle. A
//   misaligned access ends the process.
// - Each host thread starts on card 0, and a process must keep to one card.
//
// It is set up through the environment, each name after CUDA_DOUBLE_:
//
//   SEED, CARDS, MULTIPROCESSORS, CAPABILITY (86 for 8.6), DRIVER (13000, or 0), FREE_BYTES
//   TAKEN_BYTES  of those, what another program takes before the first allocation
//   PINNABLE_BYTES  the most host memory that can be pinned, as on WSL2
//   DEAF_STREAM  the stream, counted from 1, that ignores cudaStreamWaitEvent
//   FAULT_AT     the launch, counted from 1, from which on every wait reports a fault
//   COUNTS       a file for what was allocated, copied and called, as JSON, at exit
#pragma once

#include <cuda_runtime_api.h>
#include <functional>
#include <stdint.h>

namespace cuda_double {

[[noreturn]] __attribute__((format(printf, 1, 2))) void misuse(const char *format, ...);
int64_t setting(const char *name, int64_t otherwise);
void use_context();
void count(const char *what);
bool is_on_device(const void *start, size_t bytes);

// A model clock shows what can overlap. A copied byte takes one tick, and all streams share one
// copy engine for each direction, which serves them in the order of the calls. The host pays for
// each call that queues work, and for each use of an event. Those are 4 and 2 microseconds of a
// 24 GB/s bus, shrunk 256 times, as the tests' tiles are. Our own kernels take no time.
constexpr double FLOPS_PER_TICK = 64, CALL_TICKS = 375, EVENT_TICKS = CALL_TICKS / 2;
void enqueue(cudaStream_t stream, double ticks, std::function<void()> work);

cudaError_t launch(const cudaLaunchConfig_t &config, std::function<void()> thread);
void check_pointers(const void *argument, size_t bytes);

// ---- threads.cpp

void run_grid(dim3 grid, dim3 block, bool backwards, const std::function<void()> &thread);
void block_barrier();
// Waits for the whole warp, and returns what the lane at own ^ mask offered.
uint64_t exchange(uint64_t offer, int mask);
// Waits for the whole warp, which then does `work` once, on what each lane has brought.
void with_warp(void (*work)(void *const *lanes), void *own);
int own_thread();

// ---- instructions.cpp

void copy_later(void *to, const void *from, bool zeros);
void finish_copies();
void load_matrices(uint32_t to[4], const uint16_t *row, bool transposed);
void multiply_m16n8k16(float c[4], const uint32_t a[4], uint32_t b0, uint32_t b1, bool bf16);

} // namespace cuda_double

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
