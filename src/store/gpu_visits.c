// Handing out tiles on a GPU, and the copies around that. The invariants are in gpu_tier.h.
#include "base/sizes.h"
#include "store/gpu_tier.h"

#include <assert.h>

// ---- Claims that copies keep

static void end_loan(store *self, int index) {
    gpu_tier *above = self->above;
    loan ended = above->loans[index];
    above->card->wait(above->card, ended.until);
    memmove(&above->loans[index], &above->loans[index + 1],
            (size_t)(--above->loan_count - index) * sizeof ended);
    gpu_tier_check(self); // or a copy that failed would be written to the disk
    ended.tile->claims--;
    write_behind(self, ended.tile);
}

static void lend(store *self, tile *piece, gpu_mark until) {
    gpu_tier *above = self->above;
    if (piece->slot < 0)
        return;
    if (above->loan_count == LOANS)
        end_loan(self, 0);
    above->loans[above->loan_count++] = (loan){piece, until};
    piece->claims++;
}

static void end_finished_loans(store *self) {
    gpu_tier *above = self->above;
    while (above->loan_count && above->card->has_passed(above->card, above->loans[0].until))
        end_loan(self, 0);
}

bool gpu_tier_give_back(store *self, state_kind kind) {
    for (int i = 0; i < self->above->loan_count; i++) {
        if (self->above->loans[i].tile->whole->kind == kind) {
            end_loan(self, i);
            return true;
        }
    }
    return false;
}

void gpu_tier_check(store *self) {
    if (!has_failed(self))
        self->above->card->check(self->above->card, &self->failure);
}

void gpu_tier_end_run(store *self) {
    gpu_tier *above = self->above;
    for (int queue = 0; queue < QUEUES; queue++)
        above->card->wait(above->card, above->card->mark(above->card, queue));
    gpu_tier_check(self);
    while (above->loan_count)
        end_loan(self, 0);
    for (int64_t i = 0; i < self->tile_count; i++) {
        above->tiles[i].current[TURN_REHEARSAL] = above->tiles[i].current[TURN_RUN];
        above->tiles[i].used = 0;
    }
}

// ---- Copies

static void follow_ops(gpu *card, gpu_queue queue, gpu_tile *copy) {
    if (copy->used == UNMARKED)
        copy->used = card->mark(card, QUEUE_OPS);
    card->follow(card, queue, copy->used);
}

// The first rows of a tile and their scales, from `below` to the tile's `memory` on the card.
static void copy_up(store *self, const tile *piece, char *memory, weight_view below, int64_t rows) {
    gpu *card = self->above->card;
    const int64_t bytes = rows * below.codes.stride_bytes;
    const int64_t scale_bytes = rows * below.scales.stride_bytes;
    card->copy(card, QUEUE_UPLOADS, memory, below.codes.data, bytes);
    if (scale_bytes)
        card->copy(card, QUEUE_UPLOADS, tile_scales(piece, memory).data, below.scales.data,
                   scale_bytes);
    self->gpu_usage.uploaded_bytes += bytes + scale_bytes;
}

static void upload(store *self, tile *piece, int64_t rows) {
    gpu *card = self->above->card;
    gpu_tile *copy = copy_of(self, piece);
    follow_ops(card, QUEUE_UPLOADS, copy);
    card->follow(card, QUEUE_UPLOADS, copy->downloaded);
    copy_up(self, piece, copy->memory, tile_view(piece), rows);
    copy->uploaded = card->mark(card, QUEUE_UPLOADS);
    card->follow(card, QUEUE_OPS, copy->uploaded);
    lend(self, piece, copy->uploaded);
}

static void download(store *self, tile *piece) {
    gpu *card = self->above->card;
    gpu_tile *copy = copy_of(self, piece);
    int64_t offset = copy->changed_row * piece->whole->stride_bytes;
    int64_t bytes = piece->filled_rows * piece->whole->stride_bytes - offset;
    follow_ops(card, QUEUE_DOWNLOADS, copy);
    card->copy(card, QUEUE_DOWNLOADS, tile_data(piece) + offset, copy->memory + offset, bytes);
    copy->downloaded = card->mark(card, QUEUE_DOWNLOADS);
    copy->changed_row = UNCHANGED;
    lend(self, piece, copy->downloaded);
    self->gpu_usage.downloaded_bytes += bytes;
}

// Before the CPU touches the tile's RAM.
static void wait_for_copies(store *self, const gpu_tile *copy) {
    gpu *card = self->above->card;
    card->wait(card, copy->downloaded);
    card->wait(card, copy->uploaded);
}

// ---- Visits

// The least recently used slot. Its new tile takes over the marks of the work on that memory.
static void take_slot(store *self, slot_pool *pool, tile *piece) {
    gpu_tile *copy = copy_of(self, piece);
    slot *best = NULL;
    for (slot *each = pool->slots; each < pool->slots + pool->count; each++)
        if (!(each->tile && copy_of(self, each->tile)->holds) &&
            (!best || each->used_at < best->used_at))
            best = each;
    assert(best);
    if (best->tile) {
        gpu_tile *old = copy_of(self, best->tile);
        copy->used = max64(copy->used, old->used);
        copy->downloaded = max64(copy->downloaded, old->downloaded);
        old->memory = NULL;
        old->current[TURN_RUN] = false;
    }
    best->tile = piece;
    copy->memory = pool->memory + (best - pool->slots) * pool->slot_bytes;
}

static void pass_through(store *self, tile *piece) {
    slot_pool *pool = &self->above->pools[piece->whole->kind];
    gpu_tile *copy = copy_of(self, piece);
    if (!copy->memory)
        take_slot(self, pool, piece);
    pool->slots[(copy->memory - pool->memory) / pool->slot_bytes].used_at = ++self->clock;
}

static matrix visit_on_host(store *self, tile *piece, tile_access access, int64_t kept,
                            int64_t filled) {
    gpu_tile *copy = copy_of(self, piece);
    matrix view =
        acquire_in_ram(self, piece->whole, piece - piece->whole->tiles, access, kept, filled);
    if (access != ACCESS_READ)
        copy->current[self->turn] = false;
    if (self->turn != TURN_RUN)
        return view;
    if (copy->changed_row != UNCHANGED) {
        assert(access != ACCESS_READ);
        piece->filled_rows = (int32_t)filled;
        download(self, piece);
    }
    wait_for_copies(self, copy);
    return view;
}

matrix gpu_tier_acquire(store *self, tensor *whole, int64_t index, tile_access access, int64_t kept,
                        int64_t filled) {
    tile *piece = &whole->tiles[index];
    gpu_tile *copy = copy_of(self, piece);
    if (self->turn == TURN_RUN)
        end_finished_loans(self);
    if (self->on_host)
        return visit_on_host(self, piece, access, kept, filled);

    bool fetched = !copy->current[self->turn] && access != ACCESS_REPLACE;
    bool below = !copy->resident || fetched;
    if (below)
        acquire_in_ram(self, whole, index, copy->resident ? ACCESS_READ : access, kept, filled);
    matrix view = tile_codes(piece, self->memory.base, filled);
    if (self->turn != TURN_RUN) {
        copy->current[TURN_REHEARSAL] = true;
        return view;
    }

    if (!copy->resident)
        pass_through(self, piece);
    if (fetched)
        upload(self, piece, kept ? kept : piece->filled_rows);
    else if (access != ACCESS_READ)
        self->above->card->follow(self->above->card, QUEUE_OPS, copy->downloaded);
    if (access == ACCESS_UPDATE || access == ACCESS_REPLACE) {
        copy->changed_row = (int32_t)min64(copy->changed_row, kept);
        whole->written = true;
    }
    copy->current[TURN_RUN] = copy->resident || access != ACCESS_CONSUME;
    copy->holds++;
    copy->holds_below += below;
    view.data = copy->memory;
    return view;
}

void gpu_tier_release(store *self, tensor *whole, int64_t index) {
    tile *piece = &whole->tiles[index];
    gpu_tile *copy = copy_of(self, piece);
    if (self->on_host) {
        release_in_ram(self, piece);
        return;
    }
    copy->used = copy->resident ? UNMARKED : self->above->card->mark(self->above->card, QUEUE_OPS);
    if (!--copy->holds && !copy->resident && copy->changed_row != UNCHANGED)
        download(self, piece);
    if (copy->holds_below) {
        copy->holds_below--;
        release_in_ram(self, piece);
    }
}

int64_t gpu_tier_hold_limit(const store *self, state_kind kind) {
    int64_t slots = self->above->pools[kind].count;
    return slots ? max64(slots / 2, 1) : INT64_MAX;
}

// ---- Whole tiles that data chooses. No copy can start early, so they go in turn with the ops.

bool gpu_tier_has_chosen(const store *self, const tile *piece) {
    return copy_of(self, piece)->resident && copy_of(self, piece)->current[TURN_RUN];
}

// The host waits, so the cache below may replace the tile at once.
static void upload_now(store *self, const tile *piece, char *memory, weight_view below) {
    gpu *card = self->above->card;
    card->follow(card, QUEUE_UPLOADS, card->mark(card, QUEUE_OPS));
    copy_up(self, piece, memory, below, piece->filled_rows);
    card->wait(card, card->mark(card, QUEUE_UPLOADS));
}

weight_view gpu_tier_acquire_chosen(store *self, tile *piece, weight_view below) {
    const slot_pool *pool = &self->above->pools[placed_kind(piece->whole)];
    gpu_tile *copy = copy_of(self, piece);
    char *memory = copy->resident ? copy->memory
                                  : pool->memory + self->above->chosen_uploads++ % pool->count *
                                                       pool->slot_bytes;
    const weight_view view = {tile_codes(piece, memory, piece->filled_rows),
                              tile_scales(piece, memory)};
    if (!below.codes.columns)
        return view;
    upload_now(self, piece, memory, below);
    copy->current[TURN_RUN] = copy->resident;
    return view;
}

// ---- Rows on demand. A step asks for thousands, and a call to the card for each would show.

static void move_rows_on_card(store *self, tile *piece, const int32_t *rows, matrix other,
                              bool write) {
    gpu *card = self->above->card;
    gpu_tile *copy = copy_of(self, piece);
    const tensor *whole = piece->whole;
    matrix held = {copy->memory, whole->type, whole->tile_rows, whole->columns,
                   whole->stride_bytes};
    card->move_rows(card, held, rows[0] - row_in_tile(whole, rows[0]), rows, other, write);
    copy->changed_row = write ? 0 : copy->changed_row;
    copy->used = UNMARKED;
}

static void move_rows_below(store *self, tensor *whole, const int32_t *rows, matrix other,
                            bool write) {
    backend *device = self->device;
    assert(other.stride_bytes == other.columns * dtype_bytes(other.type));
    matrix packed = matrix_dense(self->above->packed_rows, other.type, 0, other.columns);
    for (int64_t first = 0; first < other.rows; first += packed.rows) {
        packed.rows = min64(self->above->packed_bytes / packed.stride_bytes, other.rows - first);
        int64_t bytes = packed.rows * packed.stride_bytes;
        if (write)
            device->ops.download(device, packed.data, matrix_row(other, first), bytes);
        gpu_tier_check(self);
        move_rows(self, whole, rows + first, packed, write);
        if (!write)
            device->ops.upload(device, matrix_row(other, first), packed.data, bytes);
    }
}

void gpu_tier_move_rows(store *self, tensor *whole, const int32_t *rows, matrix other, bool write) {
    gpu *card = self->above->card;
    int64_t first_below = 0;
    // Only the host decodes rows.
    for (int64_t first = 0, end = 0; first < other.rows && !tensor_is_coded(whole); first = end) {
        int64_t index = tensor_tile_at(whole, rows[first]);
        while (end < other.rows && tensor_tile_at(whole, rows[end]) == index)
            end++;
        gpu_tile *copy = copy_of(self, &whole->tiles[index]);
        if (!copy->resident || !copy->current[TURN_RUN]) {
            card->wait(card, copy->downloaded);
            if (write) {
                card->wait(card, copy->uploaded);
                copy->current[TURN_RUN] = false;
            }
            continue;
        }
        move_rows_below(self, whole, rows + first_below,
                        matrix_rows(other, first_below, first - first_below), write);
        move_rows_on_card(self, &whole->tiles[index], rows + first,
                          matrix_rows(other, first, end - first), write);
        first_below = end;
    }
    move_rows_below(self, whole, rows + first_below,
                    matrix_rows(other, first_below, other.rows - first_below), write);
}
