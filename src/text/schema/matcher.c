#include "text/schema/matcher.h"

#include "base/sizes.h"

#include <string.h>

enum { INDENT_BYTES = 4 }; // for each level

typedef enum {
    BEFORE_ROOT,
    AFTER_ROOT,
    IN_SCALAR,
    AFTER_BRACKET, // that opens an array or an object
    AFTER_COMMA,
    IN_KEY,
    IN_OTHER_KEY, // one of the additionalProperties
    AFTER_KEY,
    AFTER_COLON,
    AFTER_VALUE,
} phase;

enum { AFTER_SPACE = 0xff }; // as a gap: a lone space, which nothing may extend

// One byte, on its way through all readings.
typedef struct {
    matcher_memory *memory;
    const json_schema *schema;
    match_state next;
    uint8_t byte;
} stepping;

static void step(stepping *self, reading at);

static void keep(stepping *self, const reading *at) {
    match_state *next = &self->next;
    // Alternatives that overlap would otherwise double the readings with every value.
    for (int i = next->begin; i < next->end && at->phase != IN_SCALAR; i++) {
        const reading *other = &self->memory->readings[i];
        if (other->node == at->node && other->parent == at->parent && other->phase == at->phase &&
            other->member == at->member && other->lexer.count == at->lexer.count)
            return;
    }
    if (next->end < MATCHER_READINGS && next->end - next->begin < SCHEMA_CHOICE_LIMIT)
        self->memory->readings[next->end++] = *at;
}

static const reading *parent_of(const stepping *self, const reading *at) {
    return &self->memory->frames[at->parent];
}

static void keep_lexed(stepping *self, const reading *at, lexing outcome) {
    if (outcome != BYTE_REFUSED)
        keep(self, outcome == BYTE_ENDS ? parent_of(self, at) : at);
}

// Whether a value of that node can be completed within `at`.
static bool fits(const stepping *self, const reading *at, int32_t node) {
    return node != NO_NODE && at->depth + node_at(self->schema, node)->depth <= SCHEMA_DEPTH_LIMIT;
}

// ---- Literals and keys. `member` matches the first `lexer.count` bytes.

static const char *text_of(const stepping *self, const schema_member *member) {
    return self->schema->text.data + member->text;
}

// Moves on to the first member that goes on with the byte. No required key may be passed over.
static bool match_member(const stepping *self, reading *at, const schema_node *node) {
    const size_t done = (size_t)at->lexer.count++;
    for (const schema_member *so_far = member_of(self->schema, node, at->member), *each = so_far;
         at->member < node->count; at->member++, each++) {
        if (each->bytes > done && (uint8_t)text_of(self, each)[done] == self->byte &&
            !memcmp(text_of(self, each), text_of(self, so_far), done) &&
            (node->kind != NODE_OBJECT || fits(self, at, each->node)))
            return true;
        if (each->required)
            break;
    }
    return false;
}

// A number may be the start of another, as 1 is of 12.
static void step_literal(stepping *self, reading at, const schema_node *node) {
    if (!match_member(self, &at, node))
        return;
    const schema_member *found = member_of(self->schema, node, at.member);
    const size_t done = (size_t)at.lexer.count;
    const bool is_number = strchr("-0123456789", *text_of(self, found));
    at.may_end = found->bytes == done;
    for (int32_t i = 1; is_number && !at.may_end && at.member + i < node->count; i++)
        at.may_end =
            found[i].bytes == done && !memcmp(text_of(self, found + i), text_of(self, found), done);
    keep(self, at.may_end && !is_number ? parent_of(self, &at) : &at);
}

// ---- Values

static void step_scalar(stepping *self, reading at) {
    const schema_node *node = node_at(self->schema, at.node);
    if (at.may_end)
        step(self, *parent_of(self, &at));
    if (node->kind == NODE_LITERALS) {
        step_literal(self, at, node);
    } else if (node->kind == NODE_STRING) {
        keep_lexed(self, &at, lex_string(&at.lexer, node->least, node->most, self->byte));
    } else if (node->kind == NODE_SHAPED) {
        keep_lexed(self, &at, lex_shaped(&at.lexer, node->shape, self->byte));
    } else if (lex_number(&at.lexer, node, self->byte)) {
        at.may_end = number_may_end(&at.lexer, node);
        keep(self, &at);
    }
}

// `at` is the new value's reading, but for its node.
static void begin_node(stepping *self, reading at, int32_t index) {
    const schema_node *node = node_at(self->schema, index);
    if (!fits(self, &at, index))
        return;
    at.node = index;
    if (node->kind == NODE_CHOICE) {
        for (int32_t i = 0; i < node->count; i++)
            begin_node(self, at, member_of(self->schema, node, i)->node);
    } else if (node->kind == NODE_ARRAY || node->kind == NODE_OBJECT) {
        at.phase = AFTER_BRACKET;
        at.depth++;
        if (self->byte == (node->kind == NODE_ARRAY ? '[' : '{'))
            keep(self, &at);
    } else if (node->kind != NODE_STRING) {
        step_scalar(self, at);
    } else if (self->byte == '"') {
        keep(self, &at);
    }
}

static void begin_value(stepping *self, reading outer, int32_t node) {
    const int readings = self->next.end, frame = self->next.frames;
    if (frame == MATCHER_FRAMES)
        return;
    outer.phase = outer.phase == BEFORE_ROOT ? AFTER_ROOT : AFTER_VALUE;
    outer.gap = 0;
    outer.lexer = (lexer){0};
    self->memory->frames[frame] = outer;
    begin_node(self, (reading){.parent = (int16_t)frame, .phase = IN_SCALAR, .depth = outer.depth},
               node);
    self->next.frames += self->next.end > readings;
}

// A gap is one space, or a line break and some indentation. Returns whether the byte is white
// space.
static bool step_gap(stepping *self, reading at, bool allowed) {
    const uint8_t byte = self->byte;
    if (byte != ' ' && byte != '\n' && byte != '\t')
        return false;
    if (at.phase == BEFORE_ROOT)
        allowed = at.gap++ < 2;
    else if (!at.gap && byte == ' ')
        at.gap = AFTER_SPACE;
    else
        allowed &= at.phase != AFTER_COLON && (byte == '\n') == !at.gap &&
                   at.gap++ <= INDENT_BYTES * at.depth;
    if (allowed)
        keep(self, &at);
    return true;
}

// ---- Arrays and objects

static int32_t node_of_member(const stepping *self, const schema_node *node, int32_t member) {
    return member < node->count ? member_of(self->schema, node, member)->node : node->rest;
}

static bool may_close(const stepping *self, const reading *at, const schema_node *node) {
    if (node->kind == NODE_ARRAY)
        return at->member >= node->least;
    for (int32_t i = at->member; i < node->count; i++)
        if (member_of(self->schema, node, i)->required)
            return false;
    return true;
}

static bool may_grow(const stepping *self, const reading *at, const schema_node *node) {
    if (node->kind == NODE_ARRAY)
        return at->member < node->most && fits(self, at, node_of_member(self, node, at->member));
    for (int32_t i = at->member; i < node->count; i++)
        if (fits(self, at, member_of(self->schema, node, i)->node))
            return true;
    return fits(self, at, node->rest);
}

static void step_key(stepping *self, reading at, const schema_node *node) {
    if (!match_member(self, &at, node))
        return;
    at.phase =
        member_of(self->schema, node, at.member)->bytes == at.lexer.count ? AFTER_KEY : IN_KEY;
    keep(self, &at);
}

static uint32_t hash_further(uint32_t hash, uint8_t byte) {
    return hash * 31 + byte;
}

static bool may_be_declared(const stepping *self, const schema_node *node, uint32_t key_hash) {
    for (int32_t i = 0; i < node->count; i++) {
        const schema_member *each = member_of(self->schema, node, i);
        uint32_t hash = 0;
        for (uint32_t at = 1; at + 1 < each->bytes; at++)
            hash = hash_further(hash, (uint8_t)text_of(self, each)[at]);
        if (hash == key_hash)
            return true;
    }
    return false;
}

// Such a key must not be a declared one, which an escape could spell in another way. `member` holds
// its hash meanwhile.
static void step_other_key(stepping *self, reading at, const schema_node *node) {
    const lexing outcome = lex_string(&at.lexer, 0, INT64_MAX, self->byte);
    if (outcome == BYTE_REFUSED || (node->count && self->byte == '\\') ||
        (outcome == BYTE_ENDS && may_be_declared(self, node, (uint32_t)at.member)))
        return;
    at.member =
        outcome == BYTE_ENDS ? node->count : (int32_t)hash_further((uint32_t)at.member, self->byte);
    at.phase = outcome == BYTE_ENDS ? AFTER_KEY : IN_OTHER_KEY;
    keep(self, &at);
}

static void begin_member(stepping *self, reading at, const schema_node *node) {
    at.gap = 0;
    if (node->kind == NODE_ARRAY) {
        if (may_grow(self, &at, node)) {
            const int32_t item = node_of_member(self, node, at.member++);
            begin_value(self, at, item);
        }
    } else if (self->byte == '"') {
        step_key(self, at, node);
        if (fits(self, &at, node->rest) && may_close(self, &at, node))
            keep(self, &(reading){.node = at.node,
                                  .parent = at.parent,
                                  .phase = IN_OTHER_KEY,
                                  .depth = at.depth});
    }
}

static void step_between_members(stepping *self, reading at, const schema_node *node) {
    const bool closes = at.phase != AFTER_COMMA && may_close(self, &at, node);
    if (step_gap(self, at, closes || at.phase != AFTER_VALUE))
        return;
    if (self->byte == (node->kind == NODE_ARRAY ? ']' : '}')) {
        if (closes)
            keep(self, parent_of(self, &at));
    } else if (at.phase != AFTER_VALUE) {
        begin_member(self, at, node);
    } else if (self->byte == ',' && !at.gap && may_grow(self, &at, node)) {
        at.phase = AFTER_COMMA;
        keep(self, &at);
    }
}

static void step(stepping *self, reading at) {
    const schema_node *node = node_at(self->schema, at.node);
    switch ((phase)at.phase) {
    case BEFORE_ROOT:
        if (!step_gap(self, at, true))
            begin_value(self, at, at.node);
        break;
    case AFTER_ROOT: // a line break can end a number where the model has no end token
        if (self->byte == '\n' && !at.gap++)
            keep(self, &at);
        break;
    case IN_SCALAR:
        step_scalar(self, at);
        break;
    case IN_KEY:
        step_key(self, at, node);
        break;
    case IN_OTHER_KEY:
        step_other_key(self, at, node);
        break;
    case AFTER_KEY:
        at.phase = AFTER_COLON;
        if (self->byte == ':')
            keep(self, &at);
        break;
    case AFTER_COLON:
        if (!step_gap(self, at, true)) {
            const int32_t value = node_of_member(self, node, at.member);
            at.member += at.member < node->count;
            begin_value(self, at, value);
        }
        break;
    default:
        step_between_members(self, at, node);
    }
}

// ---- States

match_state match_begin(matcher_memory *self) {
    self->readings[0] = (reading){.parent = -1, .phase = BEFORE_ROOT};
    return (match_state){0, 1, 0};
}

match_state match_step(matcher_memory *self, match_state state, uint8_t byte) {
    stepping going = {self, self->schema, {state.end, state.end, state.frames}, byte};
    for (int i = state.begin; i < state.end; i++)
        step(&going, self->readings[i]);
    return going.next;
}

// Half of the frames stay free, for the steps to come.
match_state match_keep(matcher_memory *self, match_state state) {
    int16_t moved[MATCHER_FRAMES] = {0}; // 1 for a frame in use, and then its new place
    match_state kept = {0};
    for (int i = state.begin, used = 0; i < state.end && used < MATCHER_FRAMES / 2; i++) {
        const reading *at = &self->readings[kept.end++];
        self->readings[kept.end - 1] = self->readings[i];
        for (; at->parent >= 0 && !moved[at->parent]; at = &self->frames[at->parent], used++)
            moved[at->parent] = 1;
    }
    for (int i = 0; i < state.frames; i++) {
        if (!moved[i])
            continue;
        moved[i] = (int16_t)kept.frames++;
        reading *frame = &self->frames[moved[i]];
        *frame = self->frames[i];
        frame->parent = frame->parent < 0 ? frame->parent : moved[frame->parent];
    }
    for (reading *at = self->readings; at < self->readings + kept.end; at++)
        at->parent = at->parent < 0 ? at->parent : moved[at->parent];
    return kept;
}

bool match_may_end(const matcher_memory *self, match_state state) {
    for (const reading *at = self->readings + state.begin; at < self->readings + state.end; at++)
        if (at->phase == AFTER_ROOT || (at->may_end && !at->depth))
            return true;
    return false;
}

bool match_is_done(const matcher_memory *self, match_state state) {
    return match_is_alive(state) && self->readings[state.begin].phase == AFTER_ROOT;
}

match_state match_outside_strings(matcher_memory *self, match_state state, int64_t *room) {
    match_state others = {state.end, state.end, state.frames};
    *room = 0;
    for (const reading *at = self->readings + state.begin; at < self->readings + state.end; at++) {
        const schema_node *node = node_at(self->schema, at->node);
        const bool in_string = at->phase == IN_SCALAR && node->kind == NODE_STRING;
        if ((in_string || at->phase == IN_OTHER_KEY) && lexer_is_between_characters(&at->lexer))
            *room = max64(*room, in_string ? node->most - at->lexer.count : INT64_MAX);
        else
            self->readings[others.end++] = *at;
    }
    return others;
}
