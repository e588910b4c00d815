// Choosing a card, its memory, and errors.
#include "backend/cuda/device.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

enum { OLDEST_CAPABILITY = 75, OPS_BYTES = SCRATCH_BYTES + BLAS_WORKSPACE_BYTES };

// No call tells what a context costs, and a plan measures nothing, so these are allowances, which
// `make gpu-check` tests. A context has stacks for all the threads that its card can run.
#define CONTEXT_BYTES (320 * MIB)
#define CONTEXT_BYTES_PER_MULTIPROCESSOR (3 * MIB)
#define DRIVER_HOST_BYTES (768 * MIB)
// The part of that which is taken later, since kernels are loaded when first used.
#define LATE_CONTEXT_BYTES (192 * MIB)
// The driver rounds an allocation up to 2 MiB, and a draft model makes a second.
#define ROUNDING_BYTES (4 * MIB)

static const char *advice_for(cudaError_t status) {
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion)
        return "; this build has no code for the card, so build again without CUDAARCHS";
    if (status == cudaErrorMemoryAllocation || status == cudaErrorDevicesUnavailable)
        return "; end the other programs that use it, or choose another with CUDA_VISIBLE_DEVICES";
    return "";
}

bool cuda_succeeds(cuda_backend *self, cudaError_t status, const char *call) {
    if (status != cudaSuccess && self->failure.status == OSP_OK)
        error_set(&self->failure, OSP_ERROR_SYSTEM, "the GPU failed in %s: %s%s", call,
                  cudaGetErrorString(status), advice_for(status));
    return status == cudaSuccess;
}

bool cuda_enter(cuda_backend *self) {
    if (self->moves.count)
        cuda_send_moves(self);
    return cuda_succeeds(self, cudaSetDevice(self->ordinal), "cudaSetDevice") &&
           self->failure.status == OSP_OK;
}

static bool check(gpu *card, osp_error *error) {
    if (cuda_of(card)->failure.status == OSP_OK)
        return true;
    *error = cuda_of(card)->failure;
    return false;
}

static void release(gpu *card, void *memory) {
    cuda_backend *self = cuda_of(card);
    for (int i = 0; i < QUEUES; i++)
        (void)CUDA(self, cudaStreamSynchronize, self->queues[i].stream);
    bool first = self->scratch && memory == self->scratch + OPS_BYTES;
    cudaFree(first ? self->scratch : memory);
    self->scratch = first ? NULL : self->scratch;
}

static void *allocate(gpu *card, int64_t bytes, osp_error *error) {
    cuda_backend *self = cuda_of(card);
    cudaStream_t stream = self->queues[QUEUE_OPS].stream;
    int64_t front_bytes = self->scratch ? 0 : OPS_BYTES;
    size_t all_bytes = (size_t)(front_bytes + bytes);
    char *memory = NULL;
    cudaError_t status = cuda_enter(self) ? cudaMalloc((void **)&memory, all_bytes) : cudaSuccess;
    if (status == cudaErrorMemoryAllocation) {
        error_set(error, OSP_ERROR_BUDGET,
                  "the GPU no longer has %s free; lower --gpu-memory, or end the other programs "
                  "that use it",
                  size_format(front_bytes + bytes).text);
        return NULL;
    }
    if (!cuda_succeeds(self, status, "cudaMalloc") ||
        !CUDA(self, cudaMemsetAsync, memory, 0, all_bytes, stream) ||
        !CUDA(self, cudaStreamSynchronize, stream) ||
        (front_bytes && !cuda_blas_use_workspace(self, memory + SCRATCH_BYTES))) {
        cudaFree(memory);
        *error = self->failure;
        return NULL;
    }
    self->scratch = front_bytes ? memory : self->scratch;
    return memory + front_bytes;
}

static bool pin(gpu *card, void *host_memory, int64_t bytes) {
    return cuda_enter(cuda_of(card)) &&
           cudaHostRegister(host_memory, (size_t)bytes, cudaHostRegisterDefault) == cudaSuccess;
}

static void unpin(gpu *card, void *host_memory) {
    cuda_enter(cuda_of(card));
    cudaHostUnregister(host_memory);
}

// The context stays: other code in the process may be using it.
static void close_backend(backend *base) {
    cuda_backend *self = cuda_of(base);
    assert(!self->scratch);
    if (self->queues[QUEUE_OPS].stream)
        cuda_enter(self);
    cuda_blas_close(self);
    cuda_queues_close(self);
    if (self->card.host)
        self->card.host->close(self->card.host);
    free(self);
}

static bool choose_card(cuda_backend *self, int local_rank, int local_ranks) {
    osp_error *error = &self->failure;
    int cards = 0, driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || !driver)
        return FAIL(error, OSP_ERROR_SYSTEM,
                    "no NVIDIA driver is installed; install one (for a container, start it with "
                    "--gpus all), or use --device cpu");
    cudaError_t status = cudaGetDeviceCount(&cards);
    if (status == cudaErrorInsufficientDriver)
        return FAIL(error, OSP_ERROR_SYSTEM,
                    "the NVIDIA driver supports CUDA %d.%d, and this build needs %d.0; update the "
                    "driver, build with an older toolkit, or use --device cpu",
                    driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (status != cudaSuccess || !cards)
        return FAIL(error, OSP_ERROR_SYSTEM,
                    "the NVIDIA driver shows no GPU (%s); check nvidia-smi and "
                    "CUDA_VISIBLE_DEVICES, or use --device cpu",
                    cudaGetErrorString(status));
    self->ordinal = local_rank % cards;
    self->card.sharers = (int)divide_up(local_ranks - self->ordinal, cards);
    return true;
}

static bool describe_card(cuda_backend *self) {
    struct cudaDeviceProp facts;
    if (!cuda_succeeds(self, cudaGetDeviceProperties(&facts, self->ordinal),
                       "cudaGetDeviceProperties"))
        return false;
    self->capability = 10 * facts.major + facts.minor;
    self->multiprocessors = facts.multiProcessorCount;
    if (self->capability < OLDEST_CAPABILITY)
        return FAIL(&self->failure, OSP_ERROR_SYSTEM,
                    "the %s has compute capability %d.%d, and 7.5 (Turing) is the oldest that "
                    "works; choose another with CUDA_VISIBLE_DEVICES, or use --device cpu",
                    facts.name, facts.major, facts.minor);
    snprintf(self->name, sizeof self->name, "cuda:%d %s", self->ordinal, facts.name);
    double plain = 0.2e12 * facts.multiProcessorCount;
    double tensor = plain * (facts.major == 9 || facts.major == 10 ? 20 : 6);
    double *flops = self->card.base.flops;
    flops[DTYPE_F32] = plain;
    flops[DTYPE_F16] = flops[DTYPE_INT8] = flops[DTYPE_INT4] = tensor;
    flops[DTYPE_BF16] = facts.major >= 8 ? tensor : plain;
    self->card.own_bytes = CONTEXT_BYTES +
                           CONTEXT_BYTES_PER_MULTIPROCESSOR * facts.multiProcessorCount +
                           OPS_BYTES + ROUNDING_BYTES;
    return true;
}

static bool measure_free(cuda_backend *self) {
    size_t free_bytes, total_bytes;
    if (!CUDA(self, cudaMemGetInfo, &free_bytes, &total_bytes))
        return false;
    int64_t context_bytes = self->card.own_bytes - OPS_BYTES - ROUNDING_BYTES;
    self->card.free_bytes =
        round_down((int64_t)free_bytes + context_bytes - LATE_CONTEXT_BYTES, MIB);
    return true;
}

__attribute__((visibility("default"))) gpu_module_open overspill_cuda_open;

gpu *overspill_cuda_open(const char *version, size_t table_bytes, int local_rank, int local_ranks,
                         osp_error *error) {
    if (strcmp(version, OVERSPILL_VERSION) != 0 || table_bytes != sizeof(gpu)) {
        error_set(error, OSP_ERROR_SYSTEM, "the CUDA module is from another build; build it again");
        return NULL;
    }
    cuda_backend *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    self->card = (gpu){.base = {.name = self->name,
                                .host_bytes = DRIVER_HOST_BYTES + (int64_t)2 * STAGING_BYTES,
                                .gpu = &self->card,
                                .close = close_backend},
                       .allocate = allocate,
                       .release = release,
                       .pin = pin,
                       .unpin = unpin,
                       .move_rows = cuda_move_rows,
                       .check = check};
    cuda_add_row_ops(&self->card.base.ops);
    cuda_add_layer_ops(&self->card.base.ops);
    cuda_add_attention_ops(&self->card.base.ops);
    cuda_add_training_ops(&self->card.base.ops);
    if (choose_card(self, local_rank, local_ranks) && describe_card(self) &&
        cuda_queues_open(self) && cuda_blas_open(self) && measure_free(self))
        return &self->card;
    *error = self->failure;
    close_backend(&self->card.base);
    return NULL;
}
