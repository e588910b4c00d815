#include "engine/fingerprint.h"

#include <xxhash.h>

enum { SAMPLES = 3, SAMPLE_BYTES = IO_ALIGNMENT };

static bool hash_samples(io_queue *queue, const tensor *source, char *blocks, uint64_t *hash,
                         osp_error *error) {
    int64_t whole_bytes = source->rows * source->stride_bytes;
    int64_t bytes = min64(SAMPLE_BYTES, whole_bytes);
    for (int i = 0; i < SAMPLES; i++) {
        int64_t start = source->offset + (whole_bytes - bytes) * i / (SAMPLES - 1);
        int64_t lead = start % IO_ALIGNMENT;
        io_request read = {source->file, blocks, start - lead, round_up(lead + bytes, IO_ALIGNMENT),
                           .needed_bytes = lead + bytes};
        io_submit(queue, &read);
        if (!io_wait(queue, &read, error))
            return false;
        *hash = XXH3_64bits_withSeed(blocks + lead, (size_t)bytes, *hash);
    }
    return true;
}

bool engine_fingerprint_weights(osp_engine *self, uint64_t *hash, osp_error *error) {
    const model *whole = &self->model;
    arena blocks;
    if (!arena_map(&blocks, SAMPLE_BYTES + IO_ALIGNMENT, error))
        return false;
    *hash = XXH3_64bits(&whole->lora_scale, sizeof whole->lora_scale);
    bool done = true;
    for (int i = 0; done && i < whole->parameter_count; i++) {
        const tensor *source = &whole->parameters[i].source;
        done = !source->file || hash_samples(self->io, source, blocks.base, hash, error);
    }
    arena_unmap(&blocks);
    return done;
}

bool engine_fingerprint_model(osp_engine *self, uint64_t *hash, osp_error *error) {
    const char *config = json_text(self->config, JSON_C_TO_STRING_PLAIN);
    if (!config)
        return FAIL_MEMORY(error);
    if (!engine_fingerprint_weights(self, hash, error))
        return false;
    *hash = XXH3_64bits_withSeed(config, strlen(config), *hash);
    return true;
}
