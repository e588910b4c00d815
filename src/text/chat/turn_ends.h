// Which tokens end the assistant's turns, learned from the rows. Threads note them in any order.
#pragma once

#include "text/tokenizer.h"

#include <stdatomic.h>

typedef enum {
    ENDS_REPLY = 1,   // the row's last message, or a tool call: generation has to stop here
    ENDS_HISTORY = 2, // an earlier turn, which some templates close in another way
    WITHIN_TURN = 4,  // the assistant goes on after it, so it must not stop generation
} token_use;

typedef struct {
    atomic_uchar *uses; // for each id, its token_use bits
    int32_t count;
} turn_ends;

bool turn_ends_init(turn_ends *self, int32_t vocabulary_size, osp_error *error);
void turn_ends_free(turn_ends *self);
void turn_ends_note(turn_ends *self, int32_t id, token_use use);
// In ascending order. Returns their number.
int turn_ends_list(const turn_ends *self, int32_t ids[EOS_ID_LIMIT]);
