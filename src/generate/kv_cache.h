// Which pages of a model's KV cache hold which rows. A full page is named by all tokens up to its
// end, so rows with the same start share it, and it stays of use until its place is needed.
//
// A recurrent block has one state for a row in place of pages. A row of such a model can share a
// start only if a snapshot of the state was left at its end. One is left where a row parts from an
// earlier one, and, in a conversation, at the last full page of the prompt and of the reply.
//
// A cache that serves requests has a pool of pages, which may be too few for all rows to reach
// their ends. A page there whose place is needed moves to a slower tier, and back when it is used
// again.
#pragma once

#include "generate/page_pool.h"
#include "model/page_copies.h"

enum { WAITING_COPIES = 128 };

typedef struct kv_cache {
    model *model;
    arena memory;
    page_pool pages, states, snapshots;
    int64_t long_after;  // past this length, a row's keys turn by other frequencies
    bool snapshots_ends; // of prompts and replies
    bool serves;
    page_copy copies[WAITING_COPIES]; // to be made before the next pass
    int copy_count;
} kv_cache;

// One row's share. `pages` has room for the longest row; the rest starts as zero.
typedef struct {
    int32_t *pages;
    int32_t page_count;
    int32_t named_pages; // of those, which others can find
    int32_t tokens;      // whose keys and values are in the cache, or on their way
    bool is_long;
    // With recurrent blocks.
    recurrence state;
    int32_t prompt_tokens;
    int32_t branch_pages; // that it has in common with earlier rows
    int32_t reply_pages;  // after which its reply last left a snapshot
} kv_row;

// A row's tokens as they stand.
typedef struct {
    const int32_t *ids; // the `known` ones, and then `drafted` more
    int32_t known, drafted;
    int32_t first_wanted; // from this token on, logits are needed
} kv_text;

int64_t kv_cache_bytes(int64_t rows, int64_t longest);
bool kv_cache_open(kv_cache *self, model *placed, osp_error *error);
void kv_cache_close(kv_cache *self);

// Where kv_cache_next would begin.
int32_t kv_cache_position(const kv_cache *self, const kv_row *row, kv_text text);
// At most so many free pages are taken as the row grows to hold the text.
int32_t kv_cache_missing_pages(const kv_cache *self, const kv_row *row, kv_text text);

// The next tokens of a row that the cache lacks, at most `limit`. They count as cached from now on,
// so they have to be run before any sequence that a later call returns, or in the same pass.
sequence kv_cache_next(kv_cache *self, kv_row *row, kv_text text, int64_t limit);
// Runs such sequences. If that does not finish, their rows can only be released.
bool kv_cache_run(kv_cache *self, const sequence *rows, int64_t count, const osp_observer *observer,
                  osp_error *error);
// Once a row has grown to `known` tokens: drops what is of no more use, such as rejected draft
// tokens.
void kv_cache_trim(kv_cache *self, kv_row *row, int32_t known);
void kv_cache_release(kv_cache *self, kv_row *row);
