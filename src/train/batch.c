#include "train/batch.h"

#include "base/sizes.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    int64_t first_row, rows;
} pack;

// A sample on its way to a rank.
typedef struct assignment {
    pack rows;
    int64_t place; // of its first row in the step
    int64_t tokens;
} assignment;

// What a rank has been dealt so far.
typedef struct load {
    int64_t tokens;
    int rank;
} load;

static void carve(batch *self, batch_limits most) {
    self->rows = ARENA_ARRAY(&self->memory, sequence, most.rows);
    // A row is read whole before its tail is trimmed.
    self->ids = ARENA_ARRAY(&self->memory, int32_t, most.tokens + most.longest);
    self->targets = ARENA_ARRAY(&self->memory, int32_t, most.tokens + most.longest);
    self->assignments = ARENA_ARRAY(&self->memory, assignment, most.ranks);
    self->loads = ARENA_ARRAY(&self->memory, load, most.ranks);
}

int64_t batch_bytes(batch_limits most) {
    batch counted = {0};
    carve(&counted, most);
    return round_up(counted.memory.used_bytes, PAGE_BYTES);
}

bool batch_open(batch *self, batch_limits most, osp_error *error) {
    *self = (batch){.whole_rows = most.whole_rows};
    if (!arena_map(&self->memory, batch_bytes(most), error))
        return false;
    carve(self, most);
    return true;
}

void batch_close(batch *self) {
    arena_unmap(&self->memory);
}

void batch_clear(batch *self) {
    self->count = self->tokens = self->target_count = self->next_place = 0;
}

bool batch_add(batch *self, dataset *data, int64_t index, osp_error *error) {
    int32_t *ids = self->ids + self->tokens, *targets = self->targets + self->tokens;
    int64_t length, needed = 0;
    if (!dataset_read(data, index, ids, targets, &length, error))
        return false;
    for (int64_t i = 0; i < length; i++) {
        targets[i] = i + 1 < length ? targets[i + 1] : NO_TARGET;
        if (targets[i] != NO_TARGET) {
            needed = i + 1;
            self->target_count++;
        }
    }
    if (self->whole_rows) {
        needed = length;
        ids[length] = 0;
        targets[length] = NO_TARGET;
    }
    // Tokens after the last target change nothing, and are trimmed. The last token never has a
    // target, so there is always one to spare for making the count even.
    self->rows[self->count] = (sequence){.ids = ids,
                                         .targets = targets,
                                         .count = (int32_t)round_up(needed, 2),
                                         .length = (int32_t)length,
                                         .random_key = (uint64_t)self->next_place++};
    self->count++;
    self->tokens += round_up(needed, 2);
    return true;
}

static bool make_packs(samples *self, int64_t max_length, osp_error *error) {
    pack open = {0};
    for (int64_t row = 0, tokens = 0, length; row < self->facts.rows; row++) {
        if (!dataset_row_length(self->data, row, &length, error))
            return false;
        if (tokens + length > max_length) {
            if (!spool_append(self->packs, &open, sizeof open, error))
                return false;
            open = (pack){.first_row = row};
            tokens = 0;
        }
        tokens += length;
        self->most_rows = max64(self->most_rows, ++open.rows);
        self->most_tokens = max64(self->most_tokens, tokens);
    }
    self->count = spool_count(self->packs) + 1;
    return spool_append(self->packs, &open, sizeof open, error);
}

static void take_rows_as_samples(samples *self) {
    self->count = self->facts.rows;
    self->most_rows = 1;
    self->most_tokens = self->facts.longest_row;
}

bool samples_build(samples *self, const dataset_source *source, io_queue *queue,
                   const char *spill_folder, osp_error *error) {
    *self = (samples){.fields = source->fields};
    self->data = dataset_build(source, queue, spill_folder, &self->facts, error);
    take_rows_as_samples(self);
    return self->data;
}

bool samples_hold_out(samples *self, double fraction, samples *held, io_queue *queue,
                      const char *spill_folder, osp_error *error) {
    const int64_t held_rows = (int64_t)ceil(fraction * (double)self->count); // as datasets rounds
    if (held_rows >= self->count)
        return FAIL(error, OSP_ERROR_INPUT,
                    "--eval-fraction leaves no row to train on: there %s only %lld with targets",
                    self->count == 1 ? "is" : "are", (long long)self->count);
    samples all = *self;
    *self = (samples){0};
    const bool done = (self->data = dataset_open(queue, spill_folder, error)) &&
                      (held->data = dataset_open(queue, spill_folder, error)) &&
                      dataset_divide((dataset_part){all.data, &all.facts}, held_rows,
                                     (dataset_part){self->data, &self->facts},
                                     (dataset_part){held->data, &held->facts}, error);
    samples_close(&all);
    take_rows_as_samples(self);
    take_rows_as_samples(held);
    return done;
}

bool samples_pack(samples *self, int64_t max_length, io_queue *queue, const char *spill_folder,
                  osp_error *error) {
    return (self->packs = spool_open(queue, spill_folder, error)) &&
           make_packs(self, max_length, error);
}

void samples_close(samples *self) {
    dataset_close(self->data);
    spool_close(self->packs);
    spool_close(self->fields);
    *self = (samples){0};
}

static int by_most_tokens(const void *a, const void *b) {
    const assignment *x = a, *y = b;
    return x->tokens != y->tokens ? (x->tokens < y->tokens ? 1 : -1) : x->place < y->place ? -1 : 1;
}

static int by_least_load(const void *a, const void *b) {
    const load *x = a, *y = b;
    return x->tokens != y->tokens ? (x->tokens < y->tokens ? -1 : 1) : x->rank - y->rank;
}

static bool draw(samples *all, const recipe *how, int64_t epoch, int64_t position, pack *rows,
                 osp_error *error) {
    int64_t index = how->shuffle
                        ? dataset_shuffled(all->count, (uint64_t)how->seed, epoch, position)
                        : position;
    *rows = (pack){index, 1};
    return !all->packs || spool_read_part(all->packs, index, 0, rows, sizeof *rows, error);
}

static bool weigh(samples *all, assignment *drawn, osp_error *error) {
    for (int64_t i = 0, length; i < drawn->rows.rows; i++, drawn->tokens += length)
        if (!dataset_row_length(all->data, drawn->rows.first_row + i, &length, error))
            return false;
    return true;
}

static bool take(batch *self, samples *all, const assignment *dealt, osp_error *error) {
    self->next_place = dealt->place;
    for (int64_t i = 0; i < dealt->rows.rows; i++)
        if (!batch_add(self, all->data, dealt->rows.first_row + i, error))
            return false;
    return true;
}

// In each round every rank gets one sample, and the longest goes to the rank with the fewest tokens
// so far, since a step waits for the busiest rank.
bool batch_of_step(batch *self, samples *all, const recipe *how, int64_t step, const comm *ranks,
                   osp_error *error) {
    int64_t epoch_steps = divide_up(all->count, how->step_rows), place = 0;
    int64_t position = step % epoch_steps * how->step_rows;
    int64_t end = min64(position + how->step_rows, all->count);
    assignment *assignments = self->assignments;
    load *loads = self->loads;
    batch_clear(self);
    for (int rank = 0; rank < comm_ranks(ranks); rank++)
        loads[rank] = (load){0, rank};
    while (position < end) {
        int count = (int)min64(comm_ranks(ranks), end - position);
        for (int i = 0; i < count; i++) {
            assignments[i] = (assignment){.place = place};
            if (!draw(all, how, step / epoch_steps, position++, &assignments[i].rows, error) ||
                (ranks && !weigh(all, &assignments[i], error)))
                return false;
            place += assignments[i].rows.rows;
        }
        qsort(assignments, (size_t)count, sizeof *assignments, by_most_tokens);
        qsort(loads, (size_t)comm_ranks(ranks), sizeof *loads, by_least_load);
        for (int i = 0; i < count; i++) {
            loads[i].tokens += assignments[i].tokens;
            if (loads[i].rank == comm_rank(ranks) && !take(self, all, &assignments[i], error))
                return false;
        }
    }
    return true;
}

// Takes rows *next, *next + apart and so on, for as long as they fit in `tokens`.
static bool fill_chunk(batch *room, samples *all, int64_t *next, int64_t apart, int64_t tokens,
                       osp_error *error) {
    batch_clear(room);
    for (int64_t length; *next < all->facts.rows; *next += apart) {
        if (!dataset_row_length(all->data, *next, &length, error))
            return false;
        if (room->tokens + length + room->whole_rows > tokens)
            break;
        if (!batch_add(room, all->data, *next, error))
            return false;
    }
    return true;
}

bool evaluate(model *scorer, samples *all, batch *room, const pass_listener *listener,
              const osp_observer *observer, osp_score *score, double *accuracy, osp_error *error) {
    enum { ROWS, TOKENS, TARGETS, LOSS, CORRECT, SUMS };
    osp_progress progress = {"evaluating", "rows", .total = all->facts.rows};
    double own[SUMS] = {0}, total[SUMS] = {0};
    target_sums sums = {0};
    for (int64_t next = comm_rank(scorer->comm); progress.done < progress.total;) {
        notify_progress(observer, progress);
        if (!fill_chunk(room, all, &next, comm_ranks(scorer->comm), scorer->geometry.chunk_tokens,
                        error))
            return false;
        for (int64_t i = 0; listener && i < room->count; i++)
            room->rows[i].logprobs = listener->logprobs + (room->rows[i].targets - room->targets);
        if (!model_score(scorer, room->rows, room->count, &sums, observer, error) ||
            (listener && !listener->take(listener->context, room, next, error)))
            return false;
        own[ROWS] += (double)room->count;
        own[TOKENS] += (double)room->tokens;
        own[TARGETS] += (double)room->target_count;
        own[LOSS] = sums.loss;
        own[CORRECT] = sums.correct;
        memcpy(total, own, sizeof total);
        if (!comm_sum(scorer->comm, "scoring", total, SUMS, error))
            return false;
        progress.done = (int64_t)total[ROWS];
        progress.tokens = (int64_t)total[TOKENS];
    }
    notify_progress(observer, progress);
    double loss = total[LOSS] / total[TARGETS];
    *score = (osp_score){loss, exp(loss), (int64_t)total[TARGETS]};
    if (accuracy)
        *accuracy = total[CORRECT] / total[TARGETS];
    return true;
}
