#include "model/experts/bank.h"

#include "model/layers.h"
#include "model/parallelism.h"
#include "model/weights.h"

#include <assert.h>

enum { CLAIMS_AHEAD = 96 }; // tiles; more would push others out of the cache before their time

// ---- Planning a walk

static int64_t tiles_with_factors(const parameter *bank) {
    return expert_tiles(bank) +
           (bank->down ? expert_tiles(bank->down) + expert_tiles(bank->up) : 0);
}

bank_walk bank_walk_carve(const parameter *const banks[2], int64_t rows, arena *host_memory) {
    const int64_t experts = banks[0]->shape.experts;
    const int64_t tiles = tiles_with_factors(banks[0]) + tiles_with_factors(banks[1]);
    bank_walk own = {0};
    own.first_rows = ARENA_ARRAY(host_memory, int32_t, experts + 1);
    own.order = ARENA_ARRAY(host_memory, int32_t, experts);
    own.waves = ARENA_ARRAY(host_memory, wave, min64(experts, rows));
    own.choices = ARENA_ARRAY(host_memory, tile_choice,
                              banks[0]->is_chosen ? min64(experts, rows) * tiles : 0);
    return own;
}

static int64_t rows_of(const bank_walk *self, int expert) {
    return self->first_rows[expert + 1] - self->first_rows[expert];
}

static void form_waves(bank_walk *self, const parameter *bank, int64_t most_rows,
                       int64_t enough_rows) {
    wave *open = self->waves;
    *open = (wave){0};
    for (int expert = 0; expert < bank->shape.experts; expert++) {
        const int64_t rows = rows_of(self, expert);
        if (rows && (open->rows >= enough_rows || open->rows + rows > most_rows)) {
            open[1] = (wave){open->end, open->end, open->first_row + open->rows, 0};
            open++;
        }
        if (rows || !bank->is_chosen)
            self->order[open->end++] = expert;
        open->rows += rows;
    }
    self->wave_count = (int)(open - self->waves) + 1;
}

static tile_choice choice_of(const pass *p, const parameter *bank, int64_t tile) {
    tensor *value = multiplied_tensor(p->model, bank);
    return (tile_choice){value, tensor_first_row(value, tile) + tensor_held(value, tile).first,
                         ACCESS_READ};
}

// Those can be computed while the others arrive.
static void put_present_first(pass *p, bank_walk *self, const parameter *bank, wave part) {
    for (int i = part.first, present = part.first; i < part.end; i++) {
        const int32_t expert = self->order[i];
        const int64_t tile = expert * expert_tiles(bank);
        if (weight_held_span(p->model, bank, tile).count &&
            store_has_chosen(p->store, choice_of(p, bank, tile))) {
            self->order[i] = self->order[present];
            self->order[present++] = expert;
        }
    }
}

static void list_tiles(pass *p, bank_walk *self, const parameter *bank) {
    const int64_t tiles = expert_tiles(bank);
    for (int i = 0; i < self->waves[self->wave_count - 1].end; i++)
        for (int64_t tile = self->order[i] * tiles; tile < (self->order[i] + 1) * tiles; tile++)
            if (weight_held_span(p->model, bank, tile).count)
                self->choices[self->listed++] = choice_of(p, bank, tile);
    if (bank->down) {
        list_tiles(p, self, bank->down);
        list_tiles(p, self, bank->up);
    }
}

static void claim_ahead(pass *p, bank_walk *self) {
    const int64_t end = min64(self->listed, self->done + CLAIMS_AHEAD);
    if (self->claimed < end)
        self->claimed += store_choose(p->store, self->choices + self->claimed, end - self->claimed);
}

void bank_walk_begin(pass *p, bank_walk *self, parameter *const banks[2], int64_t most_rows,
                     int64_t enough_rows) {
    form_waves(self, banks[0], most_rows, enough_rows);
    self->listed = self->claimed = self->done = 0;
    if (!banks[0]->is_chosen || !is_running(p))
        return;
    for (int i = 0; i < self->wave_count; i++)
        put_present_first(p, self, banks[0], self->waves[i]);
    list_tiles(p, self, banks[0]);
    list_tiles(p, self, banks[1]);
    claim_ahead(p, self);
}

void bank_expect(pass *p, bank_walk *self, parameter *const banks[2], const int32_t *experts,
                 int count, int likely, int most_reads) {
    const int64_t tiles = expert_tiles(banks[0]) + expert_tiles(banks[1]);
    tile_choice *next = self->choices;
    for (int i = 0; i < count; i++)
        for (parameter *const *bank = banks; bank < banks + 2; bank++)
            for (int64_t tile = 0; tile < expert_tiles(*bank); tile++)
                *next++ = choice_of(p, *bank, experts[i] * expert_tiles(*bank) + tile);
    store_expect(p->store, self->choices, count * tiles, likely * tiles, most_reads * tiles);
}

// ---- Multiplying

bool bank_is_divided(const model *owner, const parameter *bank) {
    return bank->is_chosen && multiplied_tensor(owner, bank)->shard.ranks;
}

// Whether products add to y, or leave some of it out.
static bool starts_from_zero(const model *owner, const parameter *bank) {
    return rows_are_inputs(bank) || bank_is_divided(owner, bank);
}

bool bank_sums_in_steps(const model *owner, const parameter *bank) {
    return starts_from_zero(owner, bank) || multiplies_by_codes(bank);
}

// As a tile_queue, for one bank, whose tiles may be chosen ones. An expert's product is too small
// to be worth sharing alone, so as many wait as may be held, even where the disk is the bound.
typedef struct {
    bank_walk *walk;
    parameter *bank;
    weight_product products[GROUP_LIMIT];
    int64_t tiles[GROUP_LIMIT];
    int count, limit;
} product_queue;

static int hold_limit(const pass *p, const parameter *bank) {
    const tensor *value = multiplied_tensor(p->model, bank);
    if (p->space->parallelism->lends_one_tile)
        return 1;
    return (int)min64(
        store_hold_limit(p->store, bank->is_chosen ? value->chosen.cache : value->kind),
        GROUP_LIMIT);
}

static void multiply_now(pass *p, product_queue *queue) {
    bank_walk *walk = queue->walk;
    if (queue->count)
        OP(p, matmul_group, queue->products, queue->count);
    for (int i = 0; i < queue->count; i++)
        if (queue->bank->is_chosen)
            store_release_chosen(p->store, walk->choices[walk->done++]);
        else
            weight_release(p, queue->bank, queue->tiles[i]);
    queue->count = 0;
    claim_ahead(p, walk);
}

static void enqueue(pass *p, product_queue *queue, int64_t tile, weight_product product) {
    queue->products[queue->count] = product;
    queue->tiles[queue->count++] = tile;
    if (queue->count == queue->limit)
        multiply_now(p, queue);
}

// What is at hand is multiplied first, if the next tile would have to be waited for.
static weight_view acquire_next(pass *p, product_queue *queue, int64_t tile) {
    bank_walk *walk = queue->walk;
    if (!queue->bank->is_chosen)
        return weight_acquire(p, queue->bank, tile);
    const int64_t next = walk->done + queue->count;
    if (queue->count && (next == walk->claimed || !store_has_chosen(p->store, walk->choices[next])))
        multiply_now(p, queue);
    assert(next < walk->claimed);
    return store_acquire_chosen(p->store, walk->choices[next]);
}

static void multiply_soon(pass *p, product_queue *queue, int64_t tile, matrix y, matrix x) {
    const parameter *bank = queue->bank;
    const portion span =
        (bank->is_chosen ? weight_held_span : weight_tile_span)(p->model, bank, tile);
    if (!span.count)
        return;
    weight_view w = acquire_next(p, queue, tile);
    w.codes.rows = span.count;
    enqueue(p, queue, tile, output_product(bank, w, span.first, y, rows_are_inputs(bank), x));
}

// Of a matrix that has the wave's rows.
static matrix rows_of_expert(const bank_walk *self, wave part, int expert, matrix all) {
    return matrix_rows(all, self->first_rows[expert] - part.first_row, rows_of(self, expert));
}

void bank_multiply(pass *p, bank_walk *self, parameter *bank, wave part, matrix y, matrix x) {
    product_queue queue = {self, bank, .limit = hold_limit(p, bank)};
    const int64_t tiles = expert_tiles(bank);
    if (starts_from_zero(p->model, bank))
        OP(p, zero, y);
    for (int i = part.first; i < part.end; i++) {
        const int expert = self->order[i];
        for (int64_t tile = expert * tiles; tile < (expert + 1) * tiles; tile++)
            multiply_soon(p, &queue, tile, rows_of_expert(self, part, expert, y),
                          rows_of_expert(self, part, expert, x));
    }
    multiply_now(p, &queue);
}

// Only the products for dx wait. A weight's gradient is large enough for all threads whatever its
// rows, and to hold it back would make the order of the tiles depend on the routing.
static void expert_backward(pass *p, product_queue *queue, int expert, matrix dx, matrix dy,
                            matrix x) {
    parameter *bank = queue->bank;
    const int64_t tiles = expert_tiles(bank);
    for (int64_t tile = expert * tiles; tile < (expert + 1) * tiles; tile++) {
        const int64_t row = weight_tile_span(p->model, bank, tile).first;
        enqueue(p, queue, tile,
                input_gradient_product(bank, weight_acquire(p, bank, tile), row, dx, false, dy));
        add_tile_gradient(p, bank, tile, dy, x);
    }
    if (bank->down) {
        multiply_now(p, queue);
        expert_factors_backward(p, bank, expert, dx, dy, x);
    }
}

void bank_backward(pass *p, bank_walk *self, parameter *bank, wave part, matrix dx, matrix dy,
                   matrix x) {
    product_queue queue = {self, bank, .limit = hold_limit(p, bank)};
    for (int expert = part.first; expert < part.end; expert++)
        expert_backward(p, &queue, expert, rows_of_expert(self, part, expert, dx),
                        rows_of_expert(self, part, expert, dy),
                        rows_of_expert(self, part, expert, x));
    multiply_now(p, &queue);
}
