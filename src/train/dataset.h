// Rows for training or evaluation, tokenized once and kept in spill files. A bad row thus stops a
// job before any long work, and memory does not depend on the number of rows.
#pragma once

#include "base/pool.h"
#include "formats/rows.h"
#include "io/spool.h"
#include "text/encoder.h"
#include "text/row/display.h"

// A record is a row's ids, then its labels.
typedef struct {
    spool *records;
} dataset;

enum { DATASET_MEMORY_BYTES = SPOOL_MEMORY_BYTES }; // held once it is built

// All is borrowed, and only while rows are tokenized.
typedef struct {
    const osp_rows *rows;
    encoder *encoder;
    int64_t max_length;
    int64_t memory_bytes; // what tokenizing may take, beside the loaded tokenizer and the pool
    pool *threads;        // may be NULL
    const osp_observer *observer;
    bool may_be_empty; // other ranks bring rows too
    // Unless NULL, gets a record for every row, kept or not: a byte that says whether it has
    // targets, and its fields as JSON, less those that scoring sets.
    spool *fields;
    row_options options;
} dataset_source;

// Nothing here depends on the budget or the threads.
typedef struct {
    int64_t rows, longest_row, tokens;
    int64_t targets;       // labels other than NO_TARGET, past the first of each row
    uint64_t content_hash; // XXH3 of the rows' lengths, ids and labels, in order
    // The smallest memory_bytes with which these rows can be tokenized. After an OSP_ERROR_BUDGET,
    // what the rows up to the refused one are known to need.
    int64_t minimum_memory_bytes;
    int64_t longest_fields_bytes; // if they are kept
} dataset_facts;

// An empty dataset, to receive a copy of another rank's. The queue is borrowed until it is closed.
dataset *dataset_open(io_queue *queue, const char *spill_folder, osp_error *error);
// Opens one and fills it. Rows without targets are left out, and having no others is an error.
dataset *dataset_build(const dataset_source *source, io_queue *queue, const char *spill_folder,
                       dataset_facts *facts, osp_error *error);
void dataset_close(dataset *self); // NULL is allowed

// A dataset and its facts.
typedef struct {
    dataset *data;
    dataset_facts *facts;
} dataset_part;

// Copies `held_rows` of the rows to `held`, and the others to `kept`, both empty so far. The order
// stays. Which rows they are depends on the two counts alone.
bool dataset_divide(dataset_part all, int64_t held_rows, dataset_part kept, dataset_part held,
                    osp_error *error);

labelled_row dataset_record_row(const buffer *record);

// Reading rows in order, or one row twice, seldom touches the disk.
bool dataset_row_length(dataset *self, int64_t index, int64_t *length, osp_error *error);
// The arrays have room for the row. Labels are not shifted: labels[i + 1] is position i's target.
bool dataset_read(dataset *self, int64_t index, int32_t *ids, int32_t *labels, int64_t *length,
                  osp_error *error);

// The row at `position` of an epoch: a permutation of [0, rows) that the seed and epoch choose.
int64_t dataset_shuffled(int64_t rows, uint64_t seed, int64_t epoch, int64_t position);

typedef bool dataset_visitor(void *context, const int32_t *ids, const int32_t *labels,
                             int64_t length, osp_error *error);
// Passes every row to `visit`, in order and on the calling thread, and keeps none. Rows without
// targets come too, so that the output lines up with the input.
bool dataset_stream(const dataset_source *source, dataset_visitor *visit, void *context,
                    dataset_facts *facts, osp_error *error);
