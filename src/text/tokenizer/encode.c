// Sends a text through the components, depth first, and the words that come out through the model.
#include "base/utf8.h"
#include "text/tokenizer/parts.h"

#include <stdlib.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum {
    CACHE_WORDS = 12288,
    CACHED_WORD_BYTES = 30,
    CACHED_WORD_TOKENS = 8,
    // Working arrays may take this much, which leaves the stated bound room for the allocator.
    ALLOWANCE_BYTES = 64 << 10,
    ALLOWANCE_PER_INPUT_BYTE = TOKENIZER_BYTES_PER_INPUT_BYTE * 3 / 4,
    KEPT_BYTES = 16 << 10, // the arrays of a text that took more are freed after it
};

// One cache line. A word replaces whichever had its slot.
typedef struct {
    char text[CACHED_WORD_BYTES];
    uint8_t bytes, count;
    uint32_t tokens[CACHED_WORD_TOKENS]; // id << 8 | the byte at which it begins
} cached_word;

_Static_assert(sizeof(cached_word) * CACHE_WORDS <= TOKENIZER_WORKER_BYTES * 3 / 4,
               "the cache leaves room for the working arrays");

struct tokenizer_worker {
    const tokenizer *shared;
    arena cache; // cached_word
    pipeline_work work;
    bpe_work merging;
    // For the text being encoded.
    const tokenizer_input *input;
    buffer *ids, *offsets;
};

// The functions that follow return false when memory or the allowance ran out.

static bool push_number(buffer *numbers, int32_t number) {
    if (numbers->size + sizeof number >= numbers->capacity) {
        BUFFER_PUSH(numbers, int32_t, number);
        return !numbers->failed;
    }
    memcpy(numbers->data + numbers->size, &number, sizeof number);
    numbers->size += sizeof number;
    numbers->data[numbers->size] = 0;
    return true;
}

static bool emit(tokenizer_worker *self, int32_t id, const piece *text, size_t at) {
    self->work.allowance_bytes -= 2 * (int64_t)sizeof(int32_t);
    return self->work.allowance_bytes >= 0 && push_number(self->ids, id) &&
           (!self->offsets || push_number(self->offsets, piece_origin(text, at)));
}

static bool merge_word(tokenizer_worker *self, const piece *word, cached_word *slot) {
    if (!bpe_encode(&self->shared->model, word->text, word->bytes, &self->merging,
                    &self->work.allowance_bytes))
        return false;
    const bpe_symbol *symbols = BUFFER_ITEMS(&self->merging.symbols.items, bpe_symbol);
    int64_t count = BUFFER_COUNT(&self->merging.symbols.items, bpe_symbol);
    if (slot && count <= CACHED_WORD_TOKENS) {
        memcpy(slot->text, word->text, word->bytes);
        slot->bytes = (uint8_t)word->bytes;
        slot->count = (uint8_t)count;
        for (int64_t i = 0; i < count; i++)
            slot->tokens[i] = (uint32_t)symbols[i].id << 8 | symbols[i].begin;
    }
    for (int64_t i = 0; i < count; i++)
        if (!emit(self, symbols[i].id, word, symbols[i].begin))
            return false;
    return true;
}

static bool encode_word(tokenizer_worker *self, const piece *word) {
    if (word->bytes > CACHED_WORD_BYTES)
        return merge_word(self, word, NULL);
    uint64_t index = (XXH3_64bits(word->text, word->bytes) >> 32) * CACHE_WORDS >> 32;
    cached_word *slot = &TABLE_ITEMS(&self->cache, cached_word)[index];
    if (slot->bytes != word->bytes || memcmp(slot->text, word->text, word->bytes))
        return merge_word(self, word, slot);
    for (int i = 0; i < slot->count; i++)
        if (!emit(self, (int32_t)(slot->tokens[i] >> 8), word, slot->tokens[i] & 0xff))
            return false;
    return true;
}

static bool run_model(tokenizer_worker *self, const piece *text) {
    for (size_t begin = 0, end; begin < text->bytes; begin = end) {
        end = begin +
              bpe_independent_bytes(&self->shared->model, text->text + begin, text->bytes - begin);
        piece word = piece_slice(text, begin, end);
        if (!encode_word(self, &word))
            return false;
    }
    return true;
}

static bool run_component(tokenizer_worker *self, int index, const piece *whole, size_t begin,
                          size_t end);

static bool run_added(tokenizer_worker *self, int index, const added_set *set, const piece *text) {
    added_search search = {
        .set = set, .text = text, .input = self->input, .matching = &self->work.matching};
    size_t done = 0;
    for (; added_search_next(&search); done = search.taken.end)
        if (!run_component(self, index + 1, text, done, search.taken.begin) ||
            !emit(self, search.id, text, search.taken.begin))
            return false;
    return run_component(self, index + 1, text, done, text->bytes);
}

// A split sees its piece as matches and the gaps between them, and holds each back until it knows
// whether the next one joins it.
typedef struct {
    int index;
    const component *rule;
    const piece *text;
    byte_range held;
    bool held_matches; // whether the last part of it is a match
} splitter;

static bool split_part(tokenizer_worker *self, splitter *split, size_t end, bool matches) {
    matches ^= split->rule->invert;
    split_behavior behavior = split->rule->behavior;
    bool joins = behavior == SPLIT_WITH_PREVIOUS ? matches && !split->held_matches
                 : behavior == SPLIT_WITH_NEXT   ? !matches && split->held_matches
                 : behavior == SPLIT_CONTIGUOUS  ? matches == split->held_matches
                                                 : false;
    if (!joins) {
        if (!run_component(self, split->index + 1, split->text, split->held.begin, split->held.end))
            return false;
        split->held.begin = behavior == SPLIT_REMOVED && matches ? end : split->held.end;
    }
    split->held.end = end;
    split->held_matches = matches;
    return true;
}

static bool run_split(tokenizer_worker *self, int index, const component *rule, const piece *text) {
    splitter split = {.index = index, .rule = rule, .text = text};
    byte_range match = PATTERN_START;
    while (pattern_next(&rule->sought, &self->work.matching, text->text, text->bytes, &match))
        if ((split.held.end < match.begin && !split_part(self, &split, match.begin, false)) ||
            !split_part(self, &split, match.end, true))
            return false;
    return (split.held.end == text->bytes || split_part(self, &split, text->bytes, false)) &&
           run_component(self, index + 1, text, split.held.begin, split.held.end);
}

static bool run_component(tokenizer_worker *self, int index, const piece *whole, size_t begin,
                          size_t end) {
    if (begin >= end)
        return true;
    const tokenizer *shared = self->shared;
    piece text = piece_slice(whole, begin, end);
    if (index == shared->components.count)
        return run_model(self, &text);
    const component *rule = &shared->components.items[index];
    switch (rule->kind) {
    case COMPONENT_ADDED_RAW:
        return run_added(self, index, &shared->added_raw, &text);
    case COMPONENT_ADDED_NORMALIZED:
        return run_added(self, index, &shared->added_normalized, &text);
    case COMPONENT_SPLIT:
        return run_split(self, index, rule, &text);
    default:
        return pipeline_rewrite(&shared->components, index, &self->work, &text) &&
               run_component(self, index + 1, &text, 0, text.bytes);
    }
}

static void release_arrays(tokenizer_worker *self, bool keep) {
    pipeline_work_release(&self->work, keep);
    scratch_release(&self->merging.symbols, keep);
    scratch_release(&self->merging.ranks, keep);
    scratch_release(&self->merging.tree, keep);
}

static bool check_text(const tokenizer_input *input, osp_error *error) {
    if (input->bytes > TOKENIZER_TEXT_LIMIT_BYTES)
        return FAIL(error, OSP_ERROR_INPUT, "the text is longer than %s",
                    size_format(TOKENIZER_TEXT_LIMIT_BYTES).text);
    size_t valid_bytes = utf8_valid_bytes(input->text, input->bytes);
    return valid_bytes == input->bytes ||
           FAIL(error, OSP_ERROR_INPUT, "the text is not UTF-8 at byte %zu", valid_bytes + 1);
}

bool tokenizer_encode(tokenizer_worker *worker, const tokenizer_input *input, buffer *ids,
                      buffer *offsets, osp_error *error) {
    if (!check_text(input, error))
        return false;
    int64_t allowed_bytes = ALLOWANCE_BYTES + ALLOWANCE_PER_INPUT_BYTE * (int64_t)input->bytes;
    worker->work.allowance_bytes = allowed_bytes;
    worker->input = input;
    worker->ids = ids;
    worker->offsets = offsets;
    matcher_begin(&worker->work.matching, input->bytes);
    bool ok =
        run_component(worker, 0, &(piece){input->text, input->bytes, NULL, 0}, 0, input->bytes);
    release_arrays(worker, ok && allowed_bytes - worker->work.allowance_bytes <= KEPT_BYTES);
    if (worker->work.matching.fault)
        return FAIL(error, OSP_ERROR_INPUT,
                    "the tokenizer's search for its patterns or added tokens backtracks too much "
                    "on this text");
    if (worker->work.allowance_bytes < 0)
        return FAIL(error, OSP_ERROR_INPUT,
                    "the tokenizer's normalizer makes this text too many times longer");
    return ok || FAIL_MEMORY(error);
}

bool tokenizer_worker_create(const tokenizer *shared, tokenizer_worker **worker, osp_error *error) {
    tokenizer_worker *self = *worker = calloc(1, sizeof *self);
    if (!self)
        return FAIL_MEMORY(error);
    self->shared = shared;
    if (table_reset(&self->cache, sizeof(cached_word) * CACHE_WORDS, error) &&
        matcher_create(&self->work.matching, error))
        return true;
    tokenizer_worker_free(self);
    *worker = NULL;
    return false;
}

void tokenizer_worker_free(tokenizer_worker *worker) {
    if (!worker)
        return;
    release_arrays(worker, false);
    matcher_free(&worker->work.matching);
    arena_unmap(&worker->cache);
    free(worker);
}
