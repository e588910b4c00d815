// A pushdown automaton for the values of a schema, a byte at a time. A text may have several
// readings, as within an anyOf, and each is followed.
//
// 1. Every reading can be completed. So dropping one, when there is no room, loses some values and
//    never makes an invalid one.
// 2. A step only appends, so the state before it stays valid: trying a token copies nothing.
#pragma once

#include "text/schema/lexers.h"

enum { MATCHER_READINGS = 1792, MATCHER_FRAMES = 1792 };

// A place within one value.
typedef struct {
    lexer lexer;
    int32_t node;
    int32_t member; // the next item or property; or the literal or key that matches so far
    int16_t parent; // the frame that goes on after this value, or -1
    uint8_t phase, depth;
    uint8_t gap; // bytes of white space so far
    bool may_end;
} reading;

typedef struct {
    int begin, end; // of its readings; none is left once the text cannot become valid
    int frames;     // in use
} match_state;

typedef struct {
    const json_schema *schema;
    reading readings[MATCHER_READINGS];
    reading frames[MATCHER_FRAMES]; // each lies after its parent
} matcher_memory;

static inline bool match_is_alive(match_state state) {
    return state.begin < state.end;
}

match_state match_begin(matcher_memory *self);
// Overwrites any state that was stepped from this one before.
match_state match_step(matcher_memory *self, match_state state, uint8_t byte);
// Frees the memory of all other states.
match_state match_keep(matcher_memory *self, match_state state);

// Whether the text is a whole value; and whether, besides, no byte may follow.
bool match_may_end(const matcher_memory *self, match_state state);
bool match_is_done(const matcher_memory *self, match_state state);

// Gives the readings that are not between two characters of a string. `room` gets the most further
// characters that one of the others has room for, or 0.
match_state match_outside_strings(matcher_memory *self, match_state state, int64_t *room);
