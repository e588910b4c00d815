// Reads rows in batches, encodes each batch on the pool, and delivers the rows in order.
#pragma once

#include "train/dataset.h"

#include <xxhash.h>

typedef enum { ALL_ROWS, ROWS_WITH_TARGETS } row_choice;

// The content_hash is the digest of `hash` after the last row.
void facts_count_row(dataset_facts *facts, XXH3_state_t *hash, labelled_row row);

// The facts describe the rows that were chosen.
bool tokenize_rows(const dataset_source *source, row_choice choice, dataset_visitor *visit,
                   void *context, dataset_facts *facts, osp_error *error);
