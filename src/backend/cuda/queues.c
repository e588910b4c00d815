// Streams, the events behind marks, and copies.
#include "backend/cuda/device.h"

enum { STAGED_BYTES = STAGING_BYTES / 4 }; // in one piece

static cuda_queue *queue_of(gpu *card, gpu_mark mark) {
    return &cuda_of(card)->queues[mark % QUEUES];
}

static cudaEvent_t event_of(gpu *card, gpu_mark mark) {
    return queue_of(card, mark)->events[mark / QUEUES % MARKS];
}

static bool is_known_past(gpu *card, gpu_mark mark) {
    return mark / QUEUES <= queue_of(card, mark)->passed || cuda_of(card)->failure.status != OSP_OK;
}

static void wait_for(gpu *card, gpu_mark mark) {
    if (!is_known_past(card, mark) &&
        CUDA(cuda_of(card), cudaEventSynchronize, event_of(card, mark)))
        queue_of(card, mark)->passed = mark / QUEUES;
}

static bool has_passed(gpu *card, gpu_mark mark) {
    if (is_known_past(card, mark) || !cuda_enter(cuda_of(card)))
        return true;
    cudaError_t status = cudaEventQuery(event_of(card, mark));
    if (status == cudaErrorNotReady)
        return false;
    cuda_succeeds(cuda_of(card), status, "cudaEventQuery");
    queue_of(card, mark)->passed = mark / QUEUES;
    return true;
}

static gpu_mark set_mark(gpu *card, gpu_queue queue) {
    cuda_queue *line = &cuda_of(card)->queues[queue];
    gpu_mark mark = ++line->marked * QUEUES + queue;
    if (line->marked > MARKS) // the event still stands for an earlier mark
        wait_for(card, mark - (gpu_mark)MARKS * QUEUES);
    (void)CUDA(cuda_of(card), cudaEventRecord, event_of(card, mark), line->stream);
    return mark;
}

static void follow(gpu *card, gpu_queue queue, gpu_mark mark) {
    cuda_backend *self = cuda_of(card);
    if (!is_known_past(card, mark))
        (void)CUDA(self, cudaStreamWaitEvent, self->queues[queue].stream, event_of(card, mark), 0);
}

static void copy(gpu *card, gpu_queue queue, void *to, const void *from, int64_t bytes) {
    cuda_backend *self = cuda_of(card);
    if (bytes > 0)
        (void)CUDA(self, cudaMemcpyAsync, to, from, (size_t)bytes,
                   queue == QUEUE_DOWNLOADS ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice,
                   self->queues[queue].stream);
}

// Pinned memory, which is the caller's until the ops that it queues next are done.
static char *take_staging(cuda_backend *self, int64_t bytes) {
    if (self->staging_used_bytes + bytes > STAGING_BYTES) {
        wait_for(&self->card, self->other_half_free);
        self->other_half_free = set_mark(&self->card, QUEUE_OPS);
        self->staging_half ^= 1;
        self->staging_used_bytes = 0;
    }
    char *taken =
        self->staging + (int64_t)self->staging_half * STAGING_BYTES + self->staging_used_bytes;
    self->staging_used_bytes += round_up(bytes, 64);
    return taken;
}

// The caller may reuse its memory at once. A copy from pageable memory would allow that too, but
// may first wait for the stream, and the host would lose its lead.
static void upload(backend *base, void *to, const void *host_from, int64_t bytes) {
    cuda_backend *self = cuda_of(base);
    for (int64_t done = 0, part; done < bytes; done += part) {
        part = min64(bytes - done, STAGED_BYTES);
        char *pinned = take_staging(self, part);
        memcpy(pinned, (const char *)host_from + done, (size_t)part);
        cuda_copy_bytes_soon(self, (char *)to + done, pinned, part);
    }
}

static void download(backend *base, void *host_to, const void *from, int64_t bytes) {
    cuda_backend *self = cuda_of(base);
    cudaStream_t stream = self->queues[QUEUE_OPS].stream;
    char *pinned = bytes <= STAGED_BYTES ? take_staging(self, bytes) : NULL;
    if (pinned)
        cuda_copy_bytes_soon(self, pinned, from, bytes);
    else
        (void)CUDA(self, cudaMemcpyAsync, host_to, from, (size_t)bytes, cudaMemcpyDeviceToHost,
                   stream);
    if (!CUDA(self, cudaStreamSynchronize, stream))
        memset(host_to, 0, (size_t)bytes);
    else if (pinned)
        memcpy(host_to, pinned, (size_t)bytes);
}

bool cuda_queues_open(cuda_backend *self) {
    gpu *card = &self->card;
    card->copy = copy;
    card->mark = set_mark;
    card->follow = follow;
    card->has_passed = has_passed;
    card->wait = wait_for;
    card->base.ops.upload = upload;
    card->base.ops.download = download;
    for (cuda_queue *line = self->queues; line < self->queues + QUEUES; line++) {
        (void)CUDA(self, cudaStreamCreateWithFlags, &line->stream, cudaStreamNonBlocking);
        for (int i = 0; i < MARKS; i++)
            (void)CUDA(self, cudaEventCreateWithFlags, &line->events[i], cudaEventDisableTiming);
    }
    // With unified addressing, which every 64-bit process has, kernels use it by the same pointer.
    return CUDA(self, cudaHostAlloc, (void **)&self->staging, (size_t)2 * STAGING_BYTES,
                cudaHostAllocMapped);
}

void cuda_queues_close(cuda_backend *self) {
    for (cuda_queue *line = self->queues; line < self->queues + QUEUES; line++) {
        for (int i = 0; i < MARKS && line->events[i]; i++)
            cudaEventDestroy(line->events[i]);
        if (line->stream)
            cudaStreamDestroy(line->stream);
    }
    if (self->staging)
        cudaFreeHost(self->staging);
}
