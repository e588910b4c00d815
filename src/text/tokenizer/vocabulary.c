#include "text/tokenizer/vocabulary.h"

#include "base/machine.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

bool vocabulary_create(vocabulary *self, osp_error *error) {
    if (!machine_entropy(&self->seed))
        return FAIL_SYSTEM(error, "cannot get a random number");
    return table_map(&self->entries, VOCABULARY_LIMIT * sizeof(token_entry), error) &&
           table_map(&self->text, VOCABULARY_TEXT_LIMIT_BYTES, error);
}

void vocabulary_free(vocabulary *self) {
    arena_unmap(&self->entries);
    arena_unmap(&self->text);
    arena_unmap(&self->index);
}

static int64_t slots_for(int64_t tokens) {
    return 2 * tokens + 1;
}

int64_t vocabulary_resident_bytes(const vocabulary *self) {
    return table_resident_bytes(&self->entries) + table_resident_bytes(&self->text) +
           table_resident_bytes(&self->index);
}

int64_t vocabulary_indexed_bytes(const vocabulary *self) {
    return self->entries.used_bytes + self->text.used_bytes +
           slots_for(vocabulary_size(self)) * (int64_t)sizeof(int32_t);
}

bool vocabulary_keep(vocabulary *self, const char *text, size_t bytes, const char **kept,
                     osp_error *error) {
    if (bytes > TOKEN_LIMIT_BYTES)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "a token is longer than %d bytes",
                    TOKEN_LIMIT_BYTES);
    if (self->text.used_bytes + (int64_t)bytes >= VOCABULARY_TEXT_LIMIT_BYTES)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "the tokens' text is longer than %s",
                    size_format(VOCABULARY_TEXT_LIMIT_BYTES).text);
    *kept = memcpy(arena_take(&self->text, (int64_t)bytes + 1, 1), text, bytes);
    return true;
}

bool vocabulary_set(vocabulary *self, int64_t id, const char *text, size_t bytes,
                    osp_error *error) {
    if (id < 0 || id >= VOCABULARY_LIMIT)
        return FAIL(error, OSP_ERROR_INPUT, "the id %" PRId64 " is not between 0 and %d", id,
                    VOCABULARY_LIMIT - 1);
    int64_t missing = max64(id + 1 - vocabulary_size(self), 0);
    arena_take(&self->entries, missing * (int64_t)sizeof(token_entry), 1);
    token_entry *entry = vocabulary_entry(self, (int32_t)id);
    if (entry->bytes)
        return FAIL(error, OSP_ERROR_INPUT, "two tokens have the id %" PRId64, id);
    const char *kept;
    if (!vocabulary_keep(self, text, bytes, &kept, error))
        return false;
    *entry = (token_entry){.offset = (uint32_t)(kept - self->text.base), .bytes = (uint16_t)bytes};
    return true;
}

// The slot that holds the token, or the empty one where it would go.
static int32_t *find_slot(const vocabulary *self, const char *text, size_t bytes) {
    int32_t *slots = TABLE_ITEMS(&self->index, int32_t);
    uint64_t count = (uint64_t)TABLE_COUNT(&self->index, int32_t);
    uint64_t at = (XXH3_64bits_withSeed(text, bytes, self->seed) >> 32) * count >> 32;
    for (; slots[at]; at = at + 1 < count ? at + 1 : 0) {
        int32_t id = slots[at] - 1;
        if (vocabulary_entry(self, id)->bytes == bytes &&
            !memcmp(vocabulary_text(self, id), text, bytes))
            break;
    }
    return &slots[at];
}

bool vocabulary_index(vocabulary *self, int64_t spare, osp_error *error) {
    int64_t slot_count = slots_for(vocabulary_size(self) + spare);
    if (!table_reset(&self->index, slot_count * (int64_t)sizeof(int32_t), error))
        return false;
    for (int32_t id = 0; id < vocabulary_size(self); id++) {
        size_t bytes = vocabulary_entry(self, id)->bytes;
        if (bytes)
            *find_slot(self, vocabulary_text(self, id), bytes) = id + 1;
    }
    return true;
}

int32_t vocabulary_find(const vocabulary *self, const char *text, size_t bytes) {
    return *find_slot(self, text, bytes) - 1;
}

bool vocabulary_intern(vocabulary *self, const char *text, size_t bytes, int32_t *id,
                       osp_error *error) {
    int32_t *slot = find_slot(self, text, bytes);
    if (!*slot) {
        if (!vocabulary_set(self, vocabulary_size(self), text, bytes, error))
            return false;
        *slot = vocabulary_size(self);
    }
    *id = *slot - 1;
    return true;
}

// The first spelling moves to the end of the text, so that the second can follow it.
bool vocabulary_respell(vocabulary *self, int32_t id, const char *text, size_t bytes,
                        const char **kept, osp_error *error) {
    token_entry *entry = vocabulary_entry(self, id);
    const char *moved;
    if (!vocabulary_keep(self, vocabulary_text(self, id), entry->bytes, &moved, error) ||
        !vocabulary_keep(self, text, bytes, kept, error))
        return false;
    entry->offset = (uint32_t)(moved - self->text.base);
    entry->flags |= TOKEN_RESPELLED;
    return true;
}

const char *vocabulary_decoded_text(const vocabulary *self, int32_t id, size_t *bytes) {
    const token_entry *entry = vocabulary_entry(self, id);
    const char *text = vocabulary_text(self, id);
    *bytes = entry->bytes;
    if (entry->flags & TOKEN_RESPELLED) {
        text += entry->bytes + 1;
        *bytes = strlen(text);
    }
    return text;
}
