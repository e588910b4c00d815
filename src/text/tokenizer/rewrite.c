// The components that change text. Each keeps track of where in the input every byte came from.
#include "base/sizes.h"
#include "text/tokenizer/characters.h"
#include "text/tokenizer/pipeline.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

typedef struct {
    const component *rule;
    const piece *source;
    pipeline_work *work;
    rewritten_text *output;
} rewriter;

// Appends the text, and returns the room for its origins, or NULL.
static int32_t *write_text(const rewriter *self, const char *text, size_t bytes) {
    char *room = scratch_extend(&self->output->text, bytes, &self->work->allowance_bytes);
    if (!room)
        return NULL;
    memcpy(room, text, bytes);
    return scratch_extend(&self->output->origins, bytes * sizeof(int32_t),
                          &self->work->allowance_bytes);
}

static bool copy(const rewriter *self, size_t begin, size_t end) {
    int32_t *origins = write_text(self, self->source->text + begin, end - begin);
    for (size_t at = begin; origins && at < end; at++)
        origins[at - begin] = piece_origin(self->source, at);
    return origins;
}

// Writes new text that stands for the source's byte `at`.
static bool insert(const rewriter *self, const char *text, size_t bytes, size_t at) {
    int32_t *origins = write_text(self, text, bytes);
    int32_t origin = piece_origin(self->source, at < self->source->bytes ? at : at - 1);
    for (size_t i = 0; origins && i < bytes; i++)
        origins[i] = origin;
    return origins;
}

// ---- Unicode normal forms

enum { DECOMPOSITION_LIMIT = 18 }; // U+FDFA has the longest

static int decompose(const component *rule, const char *text, int32_t parts[DECOMPOSITION_LIMIT]) {
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (rule->compatible ? UTF8PROC_COMPAT : 0);
    return (int)utf8proc_decompose_char(character_at(text), parts, DECOMPOSITION_LIMIT, options,
                                        NULL);
}

// Marks, and Hangul vowels and finals, are all that can reorder or compose with what precedes.
static bool leans_left(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME) ||
           (code >= 0x1161 && code <= 0x1175) || (code >= 0x11a8 && code <= 0x11c2);
}

// The end of a character and of all that lean on it. Sets *plain if normalizing cannot change it.
static size_t cluster_end(const rewriter *self, size_t begin, bool *plain) {
    const char *text = self->source->text;
    int32_t parts[DECOMPOSITION_LIMIT];
    size_t end = begin + character_bytes(text[begin]);
    *plain = end == begin + 1 || (decompose(self->rule, text + begin, parts) == 1 &&
                                  parts[0] == character_at(text + begin));
    for (; end < self->source->bytes && text[end] & 0x80; end += character_bytes(text[end])) {
        decompose(self->rule, text + end, parts);
        if (!leans_left(parts[0]))
            break;
        *plain = false;
    }
    return end;
}

// A character packed with its combining class and place, so that sorting numbers is a stable sort
// by class. utf8proc's own ordering takes quadratic time on a long run of marks.
enum { CODE_BITS = 21, CLASS_SHIFT = 56 };

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

static void order_marks(uint64_t *keys, size_t count) {
    for (size_t begin = 0, end; begin < count; begin = end + 1) {
        for (end = begin; end < count && keys[end] >> CLASS_SHIFT;)
            end++;
        if (end - begin > 1)
            qsort(keys + begin, end - begin, sizeof *keys, compare_keys);
    }
}

static bool decompose_cluster(const rewriter *self, size_t begin, size_t end) {
    scratch *keys = &self->work->characters;
    scratch_clear(keys);
    for (size_t at = begin; at < end; at += character_bytes(self->source->text[at])) {
        int32_t parts[DECOMPOSITION_LIMIT];
        int count = decompose(self->rule, self->source->text + at, parts);
        for (int i = 0; i < count; i++) {
            uint64_t place = keys->items.size / sizeof(uint64_t);
            uint64_t class = (uint64_t)utf8proc_get_property(parts[i])->combining_class;
            uint64_t *key = scratch_extend(keys, sizeof *key, &self->work->allowance_bytes);
            if (!key)
                return false;
            *key = class << CLASS_SHIFT | place << CODE_BITS | (uint64_t)parts[i];
        }
    }
    return true;
}

static bool normalize_cluster(const rewriter *self, size_t begin, size_t end) {
    if (!decompose_cluster(self, begin, end))
        return false;
    // In place: keys become characters, and those become UTF-8.
    buffer *room = &self->work->characters.items;
    size_t count = room->size / sizeof(uint64_t);
    order_marks(BUFFER_ITEMS(room, uint64_t), count);
    for (size_t i = 0; i < count; i++) {
        int32_t code = (int32_t)(BUFFER_ITEMS(room, uint64_t)[i] & ((1 << CODE_BITS) - 1));
        memcpy(room->data + i * sizeof code, &code, sizeof code);
    }
    utf8proc_option_t options = self->rule->compose ? UTF8PROC_COMPOSE | UTF8PROC_STABLE : 0;
    size_t bytes =
        (size_t)utf8proc_reencode(BUFFER_ITEMS(room, int32_t), (utf8proc_ssize_t)count, options);
    if (bytes == end - begin && !memcmp(room->data, self->source->text + begin, bytes))
        return copy(self, begin, end);
    return insert(self, room->data, bytes, begin);
}

// ---- Components
// Each writes nothing for as long as the source stays as it is, and moves *done past what it wrote.

static bool normalize(const rewriter *self, size_t *done) {
    const piece *source = self->source;
    for (size_t begin = 0, end; begin < source->bytes; begin = end) {
        while (begin + 1 < source->bytes &&
               !((source->text[begin] | source->text[begin + 1]) & 0x80))
            begin++;
        bool plain;
        end = cluster_end(self, begin, &plain);
        if (plain)
            continue;
        if (!copy(self, *done, begin) || !normalize_cluster(self, begin, end))
            return false;
        *done = end;
    }
    return true;
}

static bool replace(const rewriter *self, size_t *done) {
    size_t bytes = strlen(self->rule->text);
    for (byte_range match = PATTERN_START;
         pattern_next(&self->rule->sought, &self->work->matching, self->source->text,
                      self->source->bytes, &match);
         *done = match.end)
        if (!copy(self, *done, match.begin) || !insert(self, self->rule->text, bytes, match.begin))
            return false;
    return true;
}

static bool prepend(const rewriter *self) {
    const piece *source = self->source;
    size_t bytes = strlen(self->rule->text);
    bool present = source->text[0] == ' ' ||
                   (source->bytes >= bytes && !memcmp(source->text, self->rule->text, bytes));
    if ((self->rule->only_missing && present) ||
        (self->rule->only_first && piece_origin(source, 0)))
        return true;
    return insert(self, self->rule->text, bytes, 0);
}

bool pipeline_rewrite(const pipeline *self, int index, pipeline_work *work, piece *text) {
    rewritten_text *output = &work->outputs[index];
    const rewriter state = {&self->items[index], text, work, output};
    scratch_clear(&output->text);
    scratch_clear(&output->origins);
    size_t done = 0;
    bool ok = state.rule->kind == COMPONENT_UNICODE   ? normalize(&state, &done)
              : state.rule->kind == COMPONENT_REPLACE ? replace(&state, &done)
                                                      : prepend(&state);
    if (!ok || (!done && !output->text.items.size))
        return ok;
    if (!copy(&state, done, text->bytes))
        return false;
    *text = (piece){output->text.items.data, output->text.items.size,
                    BUFFER_ITEMS(&output->origins.items, int32_t), 0};
    return true;
}
