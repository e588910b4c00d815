// Products of a chunk's tokens with the experts that they chose, whose weights lie in a bank.
//
// Each choice is a row, and the rows are sorted by expert. In generation the tiles of those experts
// are asked for as data chooses them, far enough ahead that the disk is never idle. Other jobs have
// tokens for nearly every expert, and go through the whole bank on the store's schedule.
#pragma once

#include "model/pass.h"

// Some experts that follow each other, and whose rows fit the buffers together.
typedef struct {
    int first, end; // in bank_walk.order
    int64_t first_row, rows;
} wave;

// A visit to a block's banks, one after the other, wave by wave. Each is followed by its LoRA
// factors, if it has any.
typedef struct {
    int32_t *first_rows; // of each expert, and the end of the last
    int32_t *order;      // the experts to visit; within a wave, those that are in memory first
    wave *waves;
    int wave_count;
    // In generation: every tile in the order of use, of which so many are claimed, and so many
    // done.
    tile_choice *choices;
    int64_t listed, claimed, done;
} bank_walk;

// For at most so many rows.
bank_walk bank_walk_carve(const parameter *const banks[2], int64_t rows, arena *host_memory);
// Once first_rows is filled in. A wave has at most `most_rows`, and is closed at `enough_rows`.
void bank_walk_begin(pass *p, bank_walk *self, parameter *const banks[2], int64_t most_rows,
                     int64_t enough_rows);

// Before a walk, in its memory: expects these experts, the first `likely` of them enough to read up
// to `most_reads` that are not in memory.
void bank_expect(pass *p, bank_walk *self, parameter *const banks[2], const int32_t *experts,
                 int count, int likely, int most_reads);

// Whether this process holds only a part of each expert, so that bank_multiply gives a partial sum.
bool bank_is_divided(const model *owner, const parameter *bank);
// Whether the y of bank_multiply has to be f32.
bool bank_sums_in_steps(const model *owner, const parameter *bank);
// y = x W', with each row's own expert. Both have the wave's rows.
void bank_multiply(pass *p, bank_walk *self, parameter *bank, wave part, matrix y, matrix x);
// dx = dy W in f32, with LoRA's term, and adds to the gradients. x is read only if there are any.
void bank_backward(pass *p, bank_walk *self, parameter *bank, wave part, matrix dx, matrix dy,
                   matrix x);
