// From token ids to the stream, and from the stream's gradient back into the tables' rows.
#pragma once

#include "model/pass.h"

// NULL for a table that the model lacks.
parameter *table_of(const model *self, table_kind kind);
bool table_is_trained(const model *self, table_kind kind);
// Whether it is a table that is only ever read a few rows at a time, unlike a tied one.
bool is_lookup_only(const model *self, const parameter *which);
bool is_ngram_table(const model *self, const parameter *which);
// How many rows a token looks up, in one table and at most in any; and the row of one such head.
int table_heads(const model *self, table_kind kind);
int most_table_heads(const model *self);
int32_t table_row(const model *self, table_kind kind, int head, const sequence *row, int32_t token);
// Lists the distinct rows that some sequences look up, in rising order, and returns how many.
int64_t list_table_rows(const model *self, table_kind kind, const sequence *rows, int64_t count,
                        int32_t *listed);
// The table buffers hold a chunk's worth of rows, so the pass's list is gone through in parts.
int64_t listed_parts(const model *self, table_kind kind);
row_list listed_part(const model *self, table_kind kind, int64_t part);

// The width of the stream without its passed columns, or that of a token if it is more.
int64_t operand_columns(const model *self);
table_buffers table_carve(const model *owner, arena *memory);
void embedding_forward(pass *p);
// Applies the pending update to the `part`th of `parts` shares of the tables that are only looked
// up, and clears their gradients.
void embedding_sweep(pass *p, int64_t part, int64_t parts);
// Each takes the chunk's stream gradient back to where one table was added in.
void embedding_backward_to_positions(pass *p);
void embedding_backward_to_tokens(pass *p);
// Adds the gradients in all chunks' streams to those of one part of the listed rows.
void table_backward(pass *p, table_kind kind, int64_t part);
