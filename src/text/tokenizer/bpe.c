#include "text/tokenizer/bpe.h"

#include "base/random.h"
#include "text/tokenizer/characters.h"

#include <string.h>

// ---- Rules

bool bpe_create(bpe_model *self, osp_error *error) {
    self->unknown = TOKEN_NONE;
    return table_map(&self->listed, MERGE_LIMIT * sizeof(merge_rule), error);
}

void bpe_free(bpe_model *self) {
    arena_unmap(&self->listed);
    arena_unmap(&self->rules);
}

bool bpe_add_rule(bpe_model *self, merge_rule rule, osp_error *error) {
    if (TABLE_COUNT(&self->listed, merge_rule) == MERGE_LIMIT)
        return FAIL(error, OSP_ERROR_UNSUPPORTED, "there are more than %d merges", MERGE_LIMIT);
    *(merge_rule *)arena_take(&self->listed, sizeof rule, 1) = rule;
    return true;
}

// The pair's rule, or the empty slot where it would go.
static merge_rule *find_rule(const bpe_model *self, int32_t left, int32_t right) {
    merge_rule *slots = TABLE_ITEMS(&self->rules, merge_rule);
    uint64_t count = (uint64_t)TABLE_COUNT(&self->rules, merge_rule);
    uint64_t hash = random_derive(self->tokens->seed, (uint64_t)left << 32 | (uint64_t)right);
    uint64_t at = (hash >> 32) * count >> 32;
    while (slots[at].rank && (slots[at].left != left || slots[at].right != right))
        at = at + 1 < count ? at + 1 : 0;
    return &slots[at];
}

static int32_t find_token(const bpe_model *self, const char *text, size_t bytes) {
    int32_t id = vocabulary_find(self->tokens, text, bytes);
    return id < self->token_count ? id : TOKEN_NONE;
}

// Returns whether every character becomes some token.
static bool find_byte_tokens(bpe_model *self, vocabulary *tokens) {
    bool complete = self->byte_fallback;
    for (int byte = 0; byte < 256; byte++) {
        char text[BYTE_TOKEN_BYTES + 1] = {(char)byte};
        size_t bytes = self->byte_level ? byte_level_spell((uint8_t)byte, text) : 1;
        self->single_ids[byte] = find_token(self, text, bytes);
        byte_token_spell((uint8_t)byte, text);
        int32_t id = self->fallback_ids[byte] = find_token(self, text, BYTE_TOKEN_BYTES);
        if (id == TOKEN_NONE)
            complete = false;
        else
            vocabulary_entry(tokens, id)->flags |= TOKEN_BYTE;
    }
    return complete || self->unknown != TOKEN_NONE;
}

static void note_marker_join(bpe_model *self, const merge_rule *rule) {
    const token_entry *left = vocabulary_entry(self->tokens, rule->left);
    // A byte token and the unknown token are not spelled as the text that they stand for.
    if (left->flags & TOKEN_BYTE || rule->left == self->unknown)
        self->cuts_at_markers = false;
    if (!strncmp(vocabulary_text(self->tokens, rule->right), SPACE_MARKER, SPACE_MARKER_BYTES))
        self->joins_marker[(uint8_t)vocabulary_text(self->tokens, rule->left)[left->bytes - 1]] = 1;
}

static int64_t slots_for(int64_t rules) {
    return rules * 5 / 3 + 1;
}

int64_t bpe_finishing_bytes(const bpe_model *self) {
    int64_t count = TABLE_COUNT(&self->listed, merge_rule);
    return (count + slots_for(count)) * (int64_t)sizeof(merge_rule);
}

bool bpe_finish(bpe_model *self, vocabulary *tokens, osp_error *error) {
    self->tokens = tokens;
    self->token_count = vocabulary_size(tokens);
    self->cuts_at_markers = find_byte_tokens(self, tokens) && !self->byte_level &&
                            !self->whole_words &&
                            find_token(self, SPACE_MARKER, SPACE_MARKER_BYTES) != TOKEN_NONE;
    int64_t count = TABLE_COUNT(&self->listed, merge_rule);
    if (!table_reset(&self->rules, slots_for(count) * (int64_t)sizeof(merge_rule), error))
        return false;
    for (int64_t i = 0; i < count; i++) {
        const merge_rule *rule = &TABLE_ITEMS(&self->listed, merge_rule)[i];
        merge_rule *slot = find_rule(self, rule->left, rule->right);
        if (!slot->rank || !self->first_rule_wins)
            *slot = *rule;
        if (self->cuts_at_markers)
            note_marker_join(self, rule);
    }
    arena_unmap(&self->listed);
    return true;
}

size_t bpe_independent_bytes(const bpe_model *self, const char *text, size_t bytes) {
    if (self->cuts_at_markers)
        for (size_t at = 1; at + SPACE_MARKER_BYTES <= bytes; at++)
            if (!memcmp(text + at, SPACE_MARKER, SPACE_MARKER_BYTES) &&
                !self->joins_marker[(uint8_t)text[at - 1]])
                return at;
    return bytes;
}

// ---- A word's first symbols

// The word's id if it is one token. A special token that got this far is meant as plain text.
static int32_t find_whole_word(const bpe_model *self, const char *word, size_t bytes) {
    char spelled[2 * TOKEN_LIMIT_BYTES];
    if (bytes > TOKEN_LIMIT_BYTES)
        return TOKEN_NONE;
    if (self->byte_level) {
        size_t length = 0;
        for (size_t i = 0; i < bytes; i++)
            length += byte_level_spell((uint8_t)word[i], spelled + length);
        word = spelled;
        bytes = length;
    }
    int32_t id = find_token(self, word, bytes);
    bool special = id != TOKEN_NONE && vocabulary_entry(self->tokens, id)->flags & TOKEN_SPECIAL;
    return special ? TOKEN_NONE : id;
}

// Returns how many ids stand for the character, which is 0 for an unknown one.
static size_t character_ids(const bpe_model *self, const char *text, size_t bytes, int32_t ids[4]) {
    ids[0] = bytes == 1 ? self->single_ids[(uint8_t)*text] : find_token(self, text, bytes);
    if (ids[0] != TOKEN_NONE)
        return 1;
    if (!self->byte_fallback)
        return 0;
    for (size_t i = 0; i < bytes; i++)
        if ((ids[i] = self->fallback_ids[(uint8_t)text[i]]) == TOKEN_NONE)
            return 0;
    return bytes;
}

static bool push_symbol(scratch *symbols, int32_t id, size_t begin, int64_t *allowance_bytes) {
    int32_t index = (int32_t)BUFFER_COUNT(&symbols->items, bpe_symbol);
    bpe_symbol *symbol = scratch_extend(symbols, sizeof *symbol, allowance_bytes);
    if (symbol)
        *symbol = (bpe_symbol){id, (uint32_t)begin, index - 1, index + 1};
    return symbol;
}

static bool push_characters(const bpe_model *self, const char *word, size_t bytes, scratch *symbols,
                            int64_t *allowance_bytes) {
    bool after_unknown = false;
    for (size_t at = 0, length; at < bytes; at += length) {
        length = self->byte_level ? 1 : character_bytes(word[at]);
        int32_t ids[4];
        size_t count = character_ids(self, word + at, length, ids);
        bool unknown = !count;
        if (unknown && (self->unknown != TOKEN_NONE || self->unknown_separates) &&
            !(after_unknown && self->fuse_unknown))
            ids[count++] = self->unknown;
        after_unknown = unknown;
        for (size_t i = 0; i < count; i++)
            if (!push_symbol(symbols, ids[i], at + i, allowance_bytes))
                return false;
    }
    return true;
}

// ---- Merging
// The best pair of each block of symbols is found by a scan, and the best block by a tournament.
// Most words are one block and need no more than the scan; a word of any length takes n log n.

enum { BLOCK_SYMBOLS = 16 };
#define NO_RANK UINT32_MAX

typedef struct {
    const bpe_model *model;
    bpe_symbol *symbols;
    uint32_t *ranks; // of each symbol with its right neighbour
    uint64_t *tree;  // rank << 32 | index; the root is node 1, and block b is node block_count + b
    int32_t count, block_count;
} merger;

static void rank_pair(const merger *self, int32_t left) {
    int32_t right = self->symbols[left].next;
    self->ranks[left] = NO_RANK;
    if (right < self->count) // an empty slot's 0 wraps to NO_RANK
        self->ranks[left] =
            find_rule(self->model, self->symbols[left].id, self->symbols[right].id)->rank - 1;
}

static uint64_t lower(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static uint64_t scan_block(const merger *self, int32_t block) {
    uint64_t best = UINT64_MAX;
    int64_t begin = (int64_t)block * BLOCK_SYMBOLS, end = min64(begin + BLOCK_SYMBOLS, self->count);
    for (int64_t i = begin; i < end; i++)
        best = lower(best, (uint64_t)self->ranks[i] << 32 | (uint64_t)i);
    return best;
}

static void replay_block(const merger *self, int32_t block) {
    int32_t node = self->block_count + block;
    self->tree[node] = scan_block(self, block);
    for (; node > 1; node /= 2)
        self->tree[node / 2] = lower(self->tree[node], self->tree[node ^ 1]);
}

static void merge_pair(const merger *self, int32_t index) {
    bpe_symbol *left = &self->symbols[index];
    int32_t gone = left->next, block = index / BLOCK_SYMBOLS;
    left->id = find_rule(self->model, left->id, self->symbols[gone].id)->result;
    left->next = self->symbols[gone].next;
    if (left->next < self->count)
        self->symbols[left->next].previous = index;
    self->ranks[gone] = NO_RANK;
    rank_pair(self, index);
    if (left->previous >= 0) {
        rank_pair(self, left->previous);
        if (left->previous / BLOCK_SYMBOLS != block)
            replay_block(self, left->previous / BLOCK_SYMBOLS);
    }
    if (gone / BLOCK_SYMBOLS != block)
        replay_block(self, gone / BLOCK_SYMBOLS);
    replay_block(self, block);
}

static void merge_all(const merger *self) {
    for (int32_t i = 0; i < self->count; i++)
        rank_pair(self, i);
    for (int32_t block = 0; block < self->block_count; block++)
        self->tree[self->block_count + block] = scan_block(self, block);
    for (int32_t node = self->block_count - 1; node >= 1; node--)
        self->tree[node] = lower(self->tree[2 * node], self->tree[2 * node + 1]);
    while (self->tree[1] >> 32 != NO_RANK)
        merge_pair(self, (int32_t)(uint32_t)self->tree[1]);
}

// Moves the symbols that are left to the front.
static void close_gaps(buffer *items) {
    bpe_symbol *symbols = BUFFER_ITEMS(items, bpe_symbol);
    size_t kept = 0;
    for (int32_t i = 0; i < BUFFER_COUNT(items, bpe_symbol); i = symbols[i].next)
        if (symbols[i].id != TOKEN_NONE)
            symbols[kept++] = symbols[i];
    items->size = kept * sizeof *symbols;
}

bool bpe_encode(const bpe_model *self, const char *word, size_t bytes, bpe_work *work,
                int64_t *allowance_bytes) {
    scratch_clear(&work->symbols);
    scratch_clear(&work->ranks);
    scratch_clear(&work->tree);
    const bool may_be_whole = self->whole_words || (self->whole_line_breaks && *word == '\n');
    int32_t whole = may_be_whole ? find_whole_word(self, word, bytes) : TOKEN_NONE;
    if (whole != TOKEN_NONE)
        return push_symbol(&work->symbols, whole, 0, allowance_bytes);
    if (!push_characters(self, word, bytes, &work->symbols, allowance_bytes))
        return false;
    size_t count = work->symbols.items.size / sizeof(bpe_symbol);
    if (count < 2) {
        close_gaps(&work->symbols.items);
        return true;
    }
    size_t block_count = (count + BLOCK_SYMBOLS - 1) / BLOCK_SYMBOLS;
    merger state = {
        .model = self,
        .symbols = BUFFER_ITEMS(&work->symbols.items, bpe_symbol),
        .ranks = scratch_extend(&work->ranks, count * sizeof(uint32_t), allowance_bytes),
        .tree = scratch_extend(&work->tree, 2 * block_count * sizeof(uint64_t), allowance_bytes),
        .count = (int32_t)count,
        .block_count = (int32_t)block_count,
    };
    if (!state.ranks || !state.tree)
        return false;
    merge_all(&state);
    close_gaps(&work->symbols.items);
    return true;
}
