// Moving tiles between their memory and their home.
#include "base/sizes.h"
#include "store/internal.h"

#include <assert.h>

static void wait_for_request(store *self, io_request *request) {
    osp_error error;
    double start = io_is_done(request) ? 0 : monotonic_seconds();
    if (!io_wait(self->io, request, &error) && !has_failed(self))
        self->failure = error;
    if (start > 0)
        self->waited_seconds += monotonic_seconds() - start;
}

static void finish(store *self, transfer *moving) {
    tile *piece = moving->tile;
    wait_for_request(self, &moving->request);
    if (moving->scales.bytes)
        wait_for_request(self, &moving->scales);
    if (!moving->request.write) {
        self->reads_in_flight--;
        tile_settle(piece);
    }
    self->transfers_in_flight--;
    piece->transfer = 0;
    moving->tile = NULL;
}

void wait_for_tile(store *self, tile *piece) {
    if (piece->transfer)
        finish(self, transfer_of(self, piece));
}

void wait_for_read(store *self, tile *piece) {
    if (piece->transfer && !transfer_of(self, piece)->request.write)
        finish(self, transfer_of(self, piece));
}

void wait_for_oldest(store *self) {
    transfer *oldest = NULL;
    for (transfer *moving = self->transfers; moving < self->transfers + TRANSFERS; moving++)
        if (moving->tile && (!oldest || moving->serial < oldest->serial))
            oldest = moving;
    assert(oldest); // invariant 3
    finish(self, oldest);
}

void wait_for_all(store *self) {
    while (self->transfers_in_flight)
        wait_for_oldest(self);
}

void collect_finished(store *self) {
    for (int i = 0; i < TRANSFERS && self->transfers_in_flight; i++)
        if (self->transfers[i].tile && transfer_is_done(&self->transfers[i]))
            finish(self, &self->transfers[i]);
}

// Invariant 8. Only a chosen tile and a scheduled one can be in each other's way.
static void wait_for_overlaps(store *self, const tensor *whole, const io_request *next) {
    for (transfer *moving = self->transfers; moving < self->transfers + TRANSFERS; moving++) {
        const io_request *other = &moving->request;
        if (moving->tile && moving->tile->whole == whole && (next->write || other->write) &&
            other->offset < next->offset + next->bytes &&
            next->offset < other->offset + other->bytes)
            finish(self, moving);
    }
}

// Moves the disk blocks that hold the tile's filled rows from `first_row` on.
static void start(store *self, tile *piece, int64_t first_row, bool write) {
    assert(!piece->transfer);
    if (has_failed(self) || first_row >= piece->filled_rows)
        return;
    const tensor *whole = piece->whole;
    io_request request = tile_request(piece, first_row);
    request.write = write;
    if (whole->spilled)
        request.file = self->spills[whole->kind].file;
    if (whole->chosen.rows && whole->spilled)
        wait_for_overlaps(self, whole, &request);
    if (self->transfers_in_flight == TRANSFERS)
        wait_for_oldest(self);
    transfer *moving = self->transfers;
    while (moving->tile)
        moving++;
    *moving = (transfer){request, tile_scales_request(piece), piece, .serial = self->clock++};
    self->moved_bytes[whole->kind] += request.bytes + moving->scales.bytes;
    piece->transfer = (uint8_t)(moving - self->transfers + 1);
    self->transfers_in_flight++;
    self->reads_in_flight += !write;
    if (moving->scales.bytes)
        io_submit(self->io, &moving->scales);
    io_submit(self->io, &moving->request);
}

void start_read(store *self, tile *piece) {
    piece->loaded = true;
    start(self, piece, 0, false);
}

void start_write(store *self, tile *piece) {
    if (piece->changed_row != UNCHANGED) {
        start(self, piece, piece->changed_row, true);
        piece->changed_row = UNCHANGED;
    }
}

void write_behind(store *self, tile *piece) {
    if (piece->slot >= 0 && !piece->claims)
        start_write(self, piece);
}
