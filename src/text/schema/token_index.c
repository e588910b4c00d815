#include "text/schema/token_index.h"

#include "base/sizes.h"
#include "text/schema/lexers.h"

#include <stdlib.h>
#include <string.h>

static void carve(token_index *self, int32_t count) {
    self->count = count;
    self->offsets = ARENA_ARRAY(&self->memory, uint32_t, count + 1);
    self->plain_characters = ARENA_ARRAY(&self->memory, uint8_t, count);
    self->plain.ids = ARENA_ARRAY(&self->memory, int32_t, count);
    self->plain.shared = ARENA_ARRAY(&self->memory, uint8_t, count);
    self->plain.later = ARENA_ARRAY(&self->memory, int32_t, count);
}

static int64_t table_bytes(const tokenizer *words) {
    token_index counted = {0};
    carve(&counted, tokenizer_describe(words)->vocabulary_size);
    return round_up(counted.memory.used_bytes, PAGE_BYTES);
}

int64_t token_index_bytes(const tokenizer *words) {
    return table_bytes(words) + 2 * tokenizer_spelling_bytes(words) + 64 * KIB;
}

static bool is_plain(const token_index *self, int32_t id) {
    const uint8_t *bytes = token_bytes(self, id);
    const size_t length = (size_t)token_length(self, id);
    return !memchr(bytes, '"', length) && !memchr(bytes, '\\', length) &&
           !memchr(bytes, '>', length);
}

static uint8_t count_characters(const token_index *self, int32_t id) {
    lexer string = {0};
    for (int i = 0; i < token_length(self, id); i++)
        if (lex_string(&string, 0, INT64_MAX, token_bytes(self, id)[i]) == BYTE_REFUSED)
            return 0;
    return (uint8_t)string.count;
}

static void spell_tokens(token_index *self) {
    for (int32_t id = 0; id < self->count; id++) {
        const size_t start = self->text.size;
        if (!tokenizer_is_special(self->words, id))
            tokenizer_append_bytes(self->words, id, &self->text);
        if (self->text.size - start > LONGEST_TOKEN_BYTES)
            buffer_truncate(&self->text, start);
        self->offsets[id + 1] = (uint32_t)self->text.size;
        if (token_length(self, id) && is_plain(self, id))
            self->plain_characters[id] = count_characters(self, id);
    }
}

// 0 past its end.
static int key_at(const token_index *self, int32_t id, int place) {
    return place < token_length(self, id) ? 1 + token_bytes(self, id)[place] : 0;
}

static void swap(int32_t *a, int32_t *b) {
    const int32_t kept = *a;
    *a = *b;
    *b = kept;
}

// Bentley and Sedgewick's three-way radix quicksort, of tokens that agree before `place`. It loops
// over the largest part, so the stack stays shallow.
static void sort_tokens(const token_index *self, int32_t *ids, int32_t count, int place) {
    while (count > 1) {
        const int pivot = key_at(self, ids[count / 2], place);
        int32_t below = 0, above = count;
        for (int32_t i = 0; i < above;) {
            const int key = key_at(self, ids[i], place);
            if (key < pivot)
                swap(&ids[i++], &ids[below++]);
            else if (key > pivot)
                swap(&ids[i], &ids[--above]);
            else
                i++;
        }
        const portion parts[] = {
            {0, below}, {below, pivot ? above - below : 0}, {above, count - above}};
        int largest = parts[1].count > parts[0].count;
        largest = parts[2].count > parts[largest].count ? 2 : largest;
        for (int i = 0; i < COUNT_OF(parts); i++)
            if (i != largest)
                sort_tokens(self, ids + parts[i].first, (int32_t)parts[i].count, place + (i == 1));
        ids += parts[largest].first;
        count = (int32_t)parts[largest].count;
        place += largest == 1;
    }
}

static void fill_run(const token_index *self, token_run *run, bool plain) {
    for (int32_t id = 0; id < self->count; id++)
        if (token_length(self, id) && is_plain(self, id) == plain)
            run->ids[run->count++] = id;
    sort_tokens(self, run->ids, run->count, 0);
    for (int32_t i = 1; i < run->count; i++) {
        int same = 0;
        while (key_at(self, run->ids[i], same) &&
               key_at(self, run->ids[i], same) == key_at(self, run->ids[i - 1], same))
            same++;
        run->shared[i] = (uint8_t)same;
    }
    for (int32_t i = run->count - 1; i >= 0; i--) {
        int32_t later = run->shared[i] ? i + 1 : run->count;
        while (later < run->count && run->shared[later] >= run->shared[i])
            later = run->later[later];
        run->later[i] = later;
    }
}

token_index *token_index_open(const tokenizer *words, osp_error *error) {
    token_index *self = calloc(1, sizeof *self);
    if ((self || FAIL_MEMORY(error)) && arena_map(&self->memory, table_bytes(words), error)) {
        self->words = words;
        carve(self, tokenizer_describe(words)->vocabulary_size);
        spell_tokens(self);
        if (buffer_check(&self->text, error)) {
            const token_run *plain = &self->plain;
            fill_run(self, &self->plain, true);
            self->others = (token_run){0, plain->ids + plain->count, plain->shared + plain->count,
                                       plain->later + plain->count};
            fill_run(self, &self->others, false);
            return self;
        }
    }
    token_index_close(self);
    return NULL;
}

void token_index_close(token_index *self) {
    if (!self)
        return;
    arena_unmap(&self->memory);
    buffer_free(&self->text);
    free(self);
}
