// --column: which of a file's columns stands for each of the names that rows are read by.
#pragma once

#include "base/json.h"

enum { COLUMN_LIMIT = 16, COLUMN_NAME_BYTES = 128 };

typedef struct {
    char ours[COLUMN_NAME_BYTES];
    char theirs[COLUMN_NAME_BYTES]; // empty if the column `ours` is to be ignored
} column_entry;

typedef struct {
    column_entry entries[COLUMN_LIMIT];
    int count;
} column_map;

// Takes "OURS=THEIRS".
bool columns_add(column_map *self, const char *text, osp_error *error);
// The entry that takes a file's column of this name, or -1. The map may be NULL.
int columns_find(const column_map *self, const char *theirs);
// Whether a row's column of this name is hidden by the entries in `applied`, a bit for each. It is
// if one takes its name or its value, or asks for a kind of row that it does not belong to.
bool columns_hide(const column_map *self, unsigned applied, const char *name);
// Whether the column holds what a model is to learn, which a prompt can do without.
bool column_is_answer(const char *ours);

// Some names for a message, as many as fit. Start from zero.
typedef struct {
    char text[400];
} column_list;

void column_list_add(column_list *self, const char *name);
column_list column_list_of(json_object *row);
// Adds the columns that were found to the message, and how to map them. Returns false.
bool columns_explain(const column_list *found, osp_error *error);
