// Moving tiles between their memory and their home.
#include "base/sizes.h"
#include "store/internal.h"

#include <assert.h>

// Of a tile's first row. A spilled tensor's file is not the tensor's to know.
static file_place home_of(const tile *piece) {
    const tensor *whole = piece->whole;
    const int64_t row = piece->first_row, rows = tensor_section_rows(whole);
    file_place home = {whole->file, whole->offset};
    if (whole->shard.packed) {
        home.offset += tensor_tile_at(whole, row) * packed_tile_bytes(whole) +
                       row_in_tile(whole, row) * whole->stride_bytes;
        return home;
    }
    if (whole->spilled)
        home.offset += row / rows * spilled_section_bytes(whole);
    else
        home = tensor_section_home(whole, row / rows);
    home.offset += row % rows * whole->stride_bytes;
    return home;
}

static int64_t offset_of(const tile *piece) {
    return home_of(piece).offset;
}

char *tile_data(const tile *piece) {
    return piece->memory +
           round_down(offset_of(piece) % IO_ALIGNMENT, dtypes[piece->whole->type].alignment_bytes);
}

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
    if (!moving->request.write) {
        self->reads_in_flight--;
        // A file may hold a tensor at an odd offset; kernels need whole elements aligned.
        char *landed = piece->memory + offset_of(piece) % IO_ALIGNMENT;
        if (landed != tile_data(piece))
            memmove(tile_data(piece), landed,
                    (size_t)(piece->filled_rows * piece->whole->stride_bytes));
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
        if (self->transfers[i].tile && io_is_done(&self->transfers[i].request))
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
    int64_t offset = offset_of(piece);
    int64_t from = round_down(offset + first_row * whole->stride_bytes, IO_ALIGNMENT);
    int64_t to = offset + piece->filled_rows * whole->stride_bytes;
    io_request request = {.file =
                              whole->spilled ? self->spills[whole->kind].file : home_of(piece).file,
                          .data = piece->memory + from - round_down(offset, IO_ALIGNMENT),
                          .offset = from,
                          .bytes = round_up(to, IO_ALIGNMENT) - from,
                          .needed_bytes = to - from,
                          .write = write};
    if (whole->chosen.rows && whole->spilled)
        wait_for_overlaps(self, whole, &request);
    if (self->transfers_in_flight == TRANSFERS)
        wait_for_oldest(self);
    transfer *moving = self->transfers;
    while (moving->tile)
        moving++;
    *moving = (transfer){request, piece, .serial = self->clock++};
    self->moved_bytes[whole->kind] += request.bytes;
    piece->transfer = (uint8_t)(moving - self->transfers + 1);
    self->transfers_in_flight++;
    self->reads_in_flight += !write;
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
