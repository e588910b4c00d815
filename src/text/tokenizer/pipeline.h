// Normalizers, pre-tokenizers and the search for added tokens, reduced to one list of components.
// Each takes a piece of text and passes pieces on to the next; what leaves the last is a word.
#pragma once

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/scratch.h"

enum { COMPONENT_LIMIT = 24 };

typedef enum {
    COMPONENT_ADDED_RAW,        // always the first
    COMPONENT_ADDED_NORMALIZED, // follows the normalizers
    COMPONENT_UNICODE,
    COMPONENT_REPLACE,
    COMPONENT_PREPEND,
    COMPONENT_SPLIT,
} component_kind;

// What becomes of a split's matches.
typedef enum {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_WITH_PREVIOUS,
    SPLIT_WITH_NEXT,
    SPLIT_CONTIGUOUS,
} split_behavior;

typedef struct {
    component_kind kind;
    pattern sought;           // REPLACE, SPLIT
    const char *text;         // REPLACE, PREPEND; borrowed
    bool compose, compatible; // UNICODE: the C and the K of NFKC
    bool only_first;          // PREPEND: only at the start of the input
    bool only_missing;        // PREPEND: not before a space or `text` itself
    split_behavior behavior;  // SPLIT
    bool invert;              // SPLIT: what does not match counts as the match
} component;

typedef struct {
    component items[COMPONENT_LIMIT];
    int count;
} pipeline;

typedef enum { PREFIX_NEVER, PREFIX_FIRST, PREFIX_ALWAYS } prefix_scheme;

// `expression`, unless NULL, is compiled into the component's pattern.
bool pipeline_add(pipeline *self, component added, const char *expression, osp_error *error);
// Spells spaces as `marker`, which is borrowed, and puts one in front as the scheme says.
bool pipeline_add_metaspace(pipeline *self, const char *marker, prefix_scheme scheme,
                            osp_error *error);
// The components of the ByteLevel pre-tokenizer, apart from its alphabet, which the model applies.
bool pipeline_add_byte_level(pipeline *self, bool prefix_space, bool split, osp_error *error);
// Drops the components from `count` on.
void pipeline_truncate(pipeline *self, int count);

// Text on its way through the components. It knows which byte of the input each of its own came
// from.
typedef struct {
    const char *text;
    size_t bytes;
    const int32_t *origins; // or NULL for a stretch of the input itself, which begins at `base`
    int32_t base;
} piece;

static inline int32_t piece_origin(const piece *self, size_t at) {
    return self->origins ? self->origins[at] : self->base + (int32_t)at;
}

static inline piece piece_slice(const piece *self, size_t begin, size_t end) {
    if (self->origins)
        return (piece){self->text + begin, end - begin, self->origins + begin, 0};
    return (piece){self->text + begin, end - begin, NULL, self->base + (int32_t)begin};
}

typedef struct {
    scratch text, origins;
} rewritten_text;

typedef struct {
    matcher matching;
    int64_t allowance_bytes;
    rewritten_text outputs[COMPONENT_LIMIT];
    scratch characters; // of the cluster that is being normalized
} pipeline_work;

void pipeline_work_release(pipeline_work *self, bool keep);

// Applies a UNICODE, REPLACE or PREPEND component to a piece that is not empty. The result lasts
// until the component runs again. False when memory or the allowance ran out.
bool pipeline_rewrite(const pipeline *self, int index, pipeline_work *work, piece *text);
