// Hashes that tell models and tokenizers apart.
#include "loading/internal.h"

#include <xxhash.h>

// Pieces of a tensor, spread evenly from its start to its end. None is larger than a disk block.
typedef struct {
    int count;
    int64_t bytes;
} sample_pattern;

static bool hash_samples(io_queue *queue, const tensor *source, sample_pattern pattern,
                         char *blocks, uint64_t *hash, osp_error *error) {
    int64_t steps = max64(pattern.count - 1, 1);
    for (int i = 0; i < pattern.count; i++) {
        int64_t index = (tensor_sections(source) - 1) * i / steps;
        file_place section = tensor_section_home(source, index);
        int64_t section_bytes =
            tensor_rows_in(source, index) * dtype_row_bytes(section.type, source->columns);
        int64_t bytes = min64(pattern.bytes, section_bytes);
        int64_t start = section.offset + (section_bytes - bytes) * i / steps;
        int64_t lead = start % IO_ALIGNMENT;
        io_request read = {section.file, blocks, start - lead, round_up(lead + bytes, IO_ALIGNMENT),
                           .needed_bytes = lead + bytes};
        io_submit(queue, &read);
        if (!io_wait(queue, &read, error))
            return false;
        *hash = XXH3_64bits_withSeed(blocks + lead, (size_t)bytes, *hash);
    }
    return true;
}

static bool hash_parameters(const loaded_model *self, sample_pattern pattern, uint64_t *hash,
                            osp_error *error) {
    arena blocks;
    if (!arena_map(&blocks, (int64_t)2 * IO_ALIGNMENT, error))
        return false;
    bool done = true;
    for (int i = 0; done && i < self->model.parameter_count; i++) {
        const parameter *each = &self->model.parameters[i];
        const tensor *source = &each->source;
        if (each->down && each->lora_scale != self->model.lora_scale)
            *hash = XXH3_64bits_withSeed(&each->lora_scale, sizeof each->lora_scale, *hash);
        done = !source->file ||
               hash_samples(self->runtime->io, source, pattern, blocks.base, hash, error);
        if (done && source->file && source->scales) {
            const tensor scales = tensor_first_scales(source);
            done = hash_samples(self->runtime->io, &scales, pattern, blocks.base, hash, error);
        }
    }
    arena_unmap(&blocks);
    return done;
}

// Records in output folders hold this hash, so it cannot change.
bool loaded_fingerprint_weights(const loaded_model *self, uint64_t *hash, osp_error *error) {
    *hash = XXH3_64bits(&self->model.lora_scale, sizeof self->model.lora_scale);
    return hash_parameters(self, (sample_pattern){3, IO_ALIGNMENT}, hash, error);
}

bool loaded_fingerprint_model(const loaded_model *self, uint64_t *hash, osp_error *error) {
    const char *config = json_text(self->source.config, JSON_C_TO_STRING_PLAIN);
    if (!config)
        return FAIL_MEMORY(error);
    if (!loaded_fingerprint_weights(self, hash, error))
        return false;
    *hash = XXH3_64bits_withSeed(config, strlen(config), *hash);
    return true;
}

// ---- Among ranks

bool loaded_check_same_model(const loaded_model *self, osp_error *error) {
    if (!self->runtime->comm)
        return true;
    const char *config = json_object_to_json_string(self->source.config);
    if (!config)
        return FAIL_MEMORY(error);
    uint64_t hash = XXH3_64bits_withSeed(&self->model.lora_scale, sizeof(float),
                                         XXH3_64bits(config, strlen(config)));
    return hash_parameters(self, (sample_pattern){1, 64}, &hash, error) &&
           runtime_check_same(self->runtime, hash, "the model or the adapter that they found",
                              SAME_FILES, error);
}

// What each id spells.
static bool fingerprint_tokenizer(const tokenizer *words, uint64_t *hash, osp_error *error) {
    token_decoder decoder = token_decoder_begin(words, NULL, 0, false);
    buffer text = {0};
    for (int32_t id = 0; id < tokenizer_describe(words)->vocabulary_size; id++) {
        token_decoder_push(words, &decoder, id, &text);
        buffer_append(&text, decoder.pending, decoder.pending_count);
        *hash = XXH3_64bits_withSeed(text.data, text.size, *hash + tokenizer_is_special(words, id));
        buffer_truncate(&text, 0);
    }
    bool done = buffer_check(&text, error);
    buffer_free(&text);
    return done;
}

bool loaded_check_same_tokenizer(loaded_model *self, osp_error *error) {
    uint64_t hash = 0;
    if (!self->runtime->comm || self->text.same_on_all_ranks)
        return true;
    return self->text.same_on_all_ranks =
               (!self->text.tokenizer ||
                fingerprint_tokenizer(self->text.tokenizer, &hash, error)) &&
               runtime_check_same(self->runtime, hash, "the tokenizer that they found", SAME_FILES,
                                  error);
}
