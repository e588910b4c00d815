// The CUDA runtime: cards, memory, streams and events.
#include "double.h"

#include <algorithm>
#include <deque>
#include <map>
#include <random>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <string>
#include <sys/mman.h>
#include <unistd.h>
#include <vector>

// What was in the stream when the event was last recorded.
struct CUevent_st {
    cudaStream_t stream;
    int64_t tasks;
    double tick;
};

struct CUstream_st {
    struct task {
        std::function<void()> work;
        CUevent_st after;
    };
    std::deque<task> pending;
    int64_t number, done = 0;
    double tick = 0, busy_ticks = 0;

    CUevent_st end() {
        return {this, done + int64_t(pending.size()), tick};
    }
};

namespace cuda_double {
namespace {

using regions = std::map<char *, size_t>;
constexpr size_t GUARD_BYTES = 2 << 20;

struct machine {
    regions device, pinned, mapped; // the last are pinned too, and kernels may use them
    std::deque<CUstream_st> streams;
    int64_t seed = setting("SEED", 0), fault_at = setting("FAULT_AT", INT64_MAX);
    std::mt19937_64 random{uint64_t(seed)};
    double host_tick = 0, engine_ticks[2] = {}; // when each is free: downloads, then uploads
    std::map<std::string, int64_t> counts;

    ~machine() {
        const char *path = getenv("CUDA_DOUBLE_COUNTS");
        FILE *file = path ? fopen(path, "w") : nullptr;
        if (!file)
            return;
        for (CUstream_st &stream : streams)
            counts["busy_ticks_" + std::to_string(stream.number)] = int64_t(stream.busy_ticks);
        fprintf(file, "{\"ticks\": %lld", (long long)host_tick);
        for (auto &[name, count] : counts)
            fprintf(file, ", \"%s\": %lld", name.c_str(), (long long)count);
        fputs("}\n", file);
        fclose(file);
    }
} state;

void count_held(const std::string &what, int64_t change) {
    int64_t &peak = state.counts["peak_" + what];
    peak = std::max(peak, state.counts[what] += change);
}

bool holds(const regions &all, const void *start, size_t bytes) {
    auto region = all.upper_bound((char *)start);
    return region != all.begin() &&
           (--region, (char *)start + bytes <= region->first + region->second);
}

bool is_partly_pinned(const void *start, size_t bytes) {
    auto next = state.pinned.upper_bound((char *)start);
    return holds(state.pinned, start, 1) ||
           (next != state.pinned.end() && next->first < (char *)start + bytes);
}

bool has_happened(const CUevent_st &event) {
    return !event.stream || event.stream->done >= event.tasks;
}

bool step(cudaStream_t stream) {
    if (stream->pending.empty() || !has_happened(stream->pending.front().after))
        return false;
    if (stream->pending.front().work)
        stream->pending.front().work();
    stream->pending.pop_front();
    stream->done++;
    return true;
}

void run_only_what_is_needed(CUevent_st goal) {
    while (!has_happened(goal))
        if (!step(goal.stream))
            run_only_what_is_needed(goal.stream->pending.front().after);
}

void run_at_random(CUevent_st goal) {
    while (!has_happened(goal)) {
        cudaStream_t stream = &state.streams[state.random() % state.streams.size()];
        for (int burst = 1 << state.random() % 8; burst && step(stream);)
            burst--;
    }
}

void protect(int access) {
    for (auto [start, bytes] : state.device)
        mprotect(start, bytes, access);
}

cudaError_t await(CUevent_st goal) {
    state.host_tick = std::max(state.host_tick, goal.tick);
    if (!has_happened(goal)) {
        protect(PROT_READ | PROT_WRITE);
        (state.seed % 2 ? run_at_random : run_only_what_is_needed)(goal);
        protect(PROT_NONE);
    }
    return state.counts["launches"] >= state.fault_at ? cudaErrorIllegalAddress : cudaSuccess;
}

int64_t free_bytes() {
    return setting("FREE_BYTES", int64_t(2) << 30) - state.counts["device_bytes"];
}

void pay(double ticks) {
    count("calls");
    state.host_tick += ticks;
}

thread_local int current_card;

} // namespace

void use_context() {
    if (state.counts.try_emplace("card", current_card).first->second != current_card)
        misuse("a second context would be made, on card %d", current_card);
}

void count(const char *what) {
    state.counts[what]++;
}

void misuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("CUDA double: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}

int64_t setting(const char *name, int64_t otherwise) {
    static std::map<const char *, const char *> known;
    auto [entry, fresh] = known.try_emplace(name);
    if (fresh)
        entry->second = getenv((std::string("CUDA_DOUBLE_") + name).c_str());
    return entry->second ? atoll(entry->second) : otherwise;
}

bool is_on_device(const void *start, size_t bytes) {
    return holds(state.device, start, bytes);
}

void enqueue(cudaStream_t stream, double ticks, std::function<void()> work) {
    if (!stream)
        misuse("the default stream would hold up the others");
    pay(CALL_TICKS);
    stream->tick = std::max(stream->tick, state.host_tick) + ticks;
    stream->busy_ticks += ticks;
    stream->pending.push_back({std::move(work), {}});
}

void check_pointers(const void *argument, size_t bytes) {
    static const uintptr_t page_bytes = getpagesize();
    for (size_t at = 0; at + sizeof(uintptr_t) <= bytes; at += sizeof(uintptr_t)) {
        uintptr_t word;
        unsigned char resident;
        memcpy(&word, (const char *)argument + at, sizeof word);
        if (word >> 44 && !(word >> 48) && !is_on_device((void *)word, 0) &&
            !holds(state.mapped, (void *)word, 0) &&
            !mincore((void *)(word - word % page_bytes), 1, &resident))
            misuse("a kernel was handed %p, which is host memory", (void *)word);
    }
}

cudaError_t launch(const cudaLaunchConfig_t &config, std::function<void()> thread) {
    use_context();
    dim3 grid = config.gridDim, block = config.blockDim;
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || std::max(grid.y, grid.z) > 65535 ||
        block.x * block.y * block.z - 1 >= 1024 || block.z > 64)
        return cudaErrorInvalidConfiguration;
    count("launches");
    enqueue(config.stream, 0, [=] { run_grid(grid, block, state.random() % 2, thread); });
    return cudaSuccess;
}

} // namespace cuda_double

using namespace cuda_double;

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorNoDevice         ? "no CUDA-capable device is detected"
           : error == cudaErrorIllegalAddress ? "an illegal memory access was encountered"
                                              : "invalid argument";
}

// ---- Cards

cudaError_t cudaDriverGetVersion(int *version) {
    *version = int(setting("DRIVER", CUDART_VERSION));
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    if (setting("DRIVER", CUDART_VERSION) / 1000 < CUDART_VERSION / 1000)
        return cudaErrorInsufficientDriver;
    return (*count = int(setting("CARDS", 1))) ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= setting("CARDS", 1))
        return cudaErrorInvalidDevice;
    current_card = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *facts, int device) {
    *facts = {};
    strcpy(facts->name, "test double");
    facts->major = int(setting("CAPABILITY", 86) / 10);
    facts->minor = int(setting("CAPABILITY", 86) % 10);
    facts->multiProcessorCount = int(setting("MULTIPROCESSORS", 40));
    return device < setting("CARDS", 1) ? cudaSuccess : cudaErrorInvalidDevice;
}

// ---- Memory

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    use_context();
    *free = free_bytes();
    *total = *free + state.counts["device_bytes"];
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **start, size_t bytes) {
    use_context();
    if (int64_t(bytes) > free_bytes() - setting("TAKEN_BYTES", 0))
        return cudaErrorMemoryAllocation;
    char *memory = GUARD_BYTES + (char *)mmap(nullptr, bytes + 2 * GUARD_BYTES, PROT_NONE,
                                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, bytes, MADV_HUGEPAGE); // which makes mprotect quick
    mprotect(memory, bytes, PROT_READ | PROT_WRITE);
    memset(memory, 0xff, bytes); // NaN in every type
    mprotect(memory, bytes, PROT_NONE);
    state.device[memory] = bytes;
    count_held("allocations", 1);
    count_held("device_bytes", bytes);
    *start = memory;
    return cudaSuccess;
}

cudaError_t cudaFree(void *start) {
    use_context();
    auto region = state.device.find((char *)start);
    if (region == state.device.end())
        return start ? cudaErrorInvalidValue : cudaSuccess;
    for (CUstream_st &stream : state.streams)
        await(stream.end());
    munmap(region->first - GUARD_BYTES, region->second + 2 * GUARD_BYTES);
    count_held("allocations", -1);
    count_held("device_bytes", -int64_t(region->second));
    state.device.erase(region);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned) {
    use_context();
    if (!bytes)
        return cudaErrorInvalidValue;
    if (state.counts["pinned_bytes"] + int64_t(bytes) > setting("PINNABLE_BYTES", INT64_MAX))
        return cudaErrorMemoryAllocation;
    if (is_partly_pinned(start, bytes))
        return cudaErrorHostMemoryAlreadyRegistered;
    state.pinned[(char *)start] = bytes;
    count_held("pinned_bytes", bytes);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
    use_context();
    auto region = state.pinned.find((char *)start);
    if (region == state.pinned.end())
        return cudaErrorHostMemoryNotRegistered;
    for (CUstream_st &stream : state.streams)
        if (!stream.pending.empty())
            misuse("host memory was given up with work still queued");
    count_held("pinned_bytes", -int64_t(region->second));
    state.pinned.erase(region);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **start, size_t bytes, unsigned) {
    use_context();
    *start = aligned_alloc(256, bytes);
    state.mapped[(char *)*start] = state.pinned[(char *)*start] = bytes;
    count_held("pinned_bytes", bytes);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *start) {
    cudaError_t status = cudaHostUnregister(start);
    state.mapped.erase((char *)start);
    free(start);
    return status;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    use_context();
    if (!is_on_device(to, bytes))
        return cudaErrorInvalidValue;
    enqueue(stream, 0, [=] { memset(to, value, bytes); });
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    use_context();
    const bool up = kind == cudaMemcpyHostToDevice;
    const void *device = up ? to : from, *host = up ? from : to;
    if ((!up && kind != cudaMemcpyDeviceToHost) || !is_on_device(device, bytes) ||
        is_on_device(host, 1) || is_partly_pinned(host, bytes) != holds(state.pinned, host, bytes))
        return cudaErrorInvalidValue;
    count("copies");
    state.counts[up ? "uploaded_bytes" : "downloaded_bytes"] += bytes;
    state.counts["pageable_bytes"] += holds(state.pinned, host, bytes) ? 0 : bytes;
    stream->tick = std::max(stream->tick, state.engine_ticks[up]);
    enqueue(stream, double(bytes), [=] { memcpy(to, from, bytes); });
    state.engine_ticks[up] = stream->tick;
    return cudaSuccess;
}

// ---- Streams and events

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    use_context();
    *stream = &state.streams.emplace_back();
    (*stream)->number = int64_t(state.streams.size());
    count_held("handles", 1);
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) {
    use_context();
    count_held("handles", -1);
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    use_context();
    pay(EVENT_TICKS);
    return await(stream->end());
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    use_context();
    pay(EVENT_TICKS);
    if (stream->number == setting("DEAF_STREAM", 0))
        return cudaSuccess;
    stream->tick = std::max(stream->tick, event->tick);
    stream->pending.push_back({nullptr, *event});
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    use_context();
    *event = new CUevent_st{};
    count_held("handles", 1);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    use_context();
    delete event;
    count_held("handles", -1);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    use_context();
    pay(EVENT_TICKS);
    count("events");
    *event = stream->end();
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    use_context();
    pay(EVENT_TICKS);
    return await(*event);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    use_context();
    pay(EVENT_TICKS);
    return has_happened(*event) && event->tick <= state.host_tick ? cudaSuccess : cudaErrorNotReady;
}
