#include "train/dataset.h"

#include "base/random.h"
#include "train/tokenize_rows.h"

#include <assert.h>
#include <stdlib.h>

enum { ID_BYTES = sizeof(int32_t) };

static bool keep_row(void *context, const int32_t *ids, const int32_t *labels, int64_t length,
                     osp_error *error) {
    dataset *self = context;
    return spool_write(self->records, ids, length * ID_BYTES, error) &&
           spool_append(self->records, labels, length * ID_BYTES, error);
}

dataset *dataset_open(io_queue *queue, const char *spill_folder, osp_error *error) {
    dataset *self = calloc(1, sizeof *self);
    if ((self || FAIL_MEMORY(error)) && (self->records = spool_open(queue, spill_folder, error)))
        return self;
    free(self);
    return NULL;
}

dataset *dataset_build(const dataset_source *source, io_queue *queue, const char *spill_folder,
                       dataset_facts *facts, osp_error *error) {
    *facts = (dataset_facts){0};
    dataset *self = dataset_open(queue, spill_folder, error);
    if (self && tokenize_rows(source, ROWS_WITH_TARGETS, keep_row, self, facts, error))
        return self;
    dataset_close(self);
    return NULL;
}

bool dataset_stream(const dataset_source *source, dataset_visitor *visit, void *context,
                    dataset_facts *facts, osp_error *error) {
    return tokenize_rows(source, ALL_ROWS, visit, context, facts, error);
}

void dataset_close(dataset *self) {
    if (self)
        spool_close(self->records);
    free(self);
}

// No --seed moves the held rows, so that runs which differ in it have scores to compare.
static bool is_held(int64_t rows, int64_t held_rows, int64_t index) {
    return dataset_shuffled(rows, 0x68656c64 /* "held" */, 0, index) < held_rows;
}

bool dataset_divide(dataset_part all, int64_t held_rows, dataset_part kept, dataset_part held,
                    osp_error *error) {
    const dataset_part parts[] = {kept, held};
    XXH3_state_t *hashes[] = {XXH3_createState(), XXH3_createState()};
    buffer record = {0};
    bool done = (hashes[0] && hashes[1]) || FAIL_MEMORY(error);
    for (int side = 0; done && side < 2; side++) {
        *parts[side].facts =
            (dataset_facts){.minimum_memory_bytes = all.facts->minimum_memory_bytes};
        XXH3_64bits_reset(hashes[side]);
    }
    for (int64_t index = 0; done && index < all.facts->rows; index++) {
        const bool side = is_held(all.facts->rows, held_rows, index);
        done = spool_read(all.data->records, index, &record, error) &&
               spool_append(parts[side].data->records, record.data, (int64_t)record.size, error);
        if (done)
            facts_count_row(parts[side].facts, hashes[side], dataset_record_row(&record));
    }
    for (int side = 0; side < 2; side++) {
        parts[side].facts->content_hash = done ? XXH3_64bits_digest(hashes[side]) : 0;
        XXH3_freeState(hashes[side]);
    }
    buffer_free(&record);
    return done;
}

labelled_row dataset_record_row(const buffer *record) {
    const int32_t *ids = BUFFER_ITEMS(record, int32_t);
    const int64_t length = BUFFER_COUNT(record, int32_t) / 2;
    return (labelled_row){ids, ids + length, length};
}

bool dataset_row_length(dataset *self, int64_t index, int64_t *length, osp_error *error) {
    int64_t bytes;
    if (!spool_record_bytes(self->records, index, &bytes, error))
        return false;
    *length = bytes / 2 / ID_BYTES;
    return true;
}

bool dataset_read(dataset *self, int64_t index, int32_t *ids, int32_t *labels, int64_t *length,
                  osp_error *error) {
    if (!dataset_row_length(self, index, length, error))
        return false;
    int64_t bytes = *length * ID_BYTES;
    return spool_read_part(self->records, index, 0, ids, bytes, error) &&
           spool_read_part(self->records, index, bytes, labels, bytes, error);
}

// A Feistel network permutes the numbers below a power of four. Applying it until the result is a
// row permutes the rows, and takes under four passes on average.
int64_t dataset_shuffled(int64_t rows, uint64_t seed, int64_t epoch, int64_t position) {
    assert(position >= 0 && position < rows);
    int half_bits = 3; // narrower halves mix badly
    while ((rows - 1) >> half_bits >> half_bits)
        half_bits++;
    uint64_t mask = ((uint64_t)1 << half_bits) - 1, index = (uint64_t)position;
    uint64_t key = random_derive(random_derive(seed, 0x726f7773 /* "rows" */), (uint64_t)epoch);
    do {
        for (uint64_t round = 0; round < 8; round++) {
            uint64_t high = index >> half_bits, low = index & mask;
            index =
                low << half_bits | ((high ^ random_derive(random_derive(key, round), low)) & mask);
        }
    } while (index >= (uint64_t)rows);
    return (int64_t)index;
}
