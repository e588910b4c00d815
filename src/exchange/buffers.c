// How ranks divide a matrix, and the buffers through which its parts travel.
#include "exchange/exchange.h"
#include "model/embedding.h"
#include "model/weights.h"

enum {
    // Elements. A rank's rows of a tile should be worth a request to the disk, and the buffers for
    // whole tiles stay small beside the model.
    WORTHWHILE_SHARE = 512 * 1024,
    USUAL_TILE = 2 * 1024 * 1024,
    LARGEST_TILE = 8 * 1024 * 1024,
    SMALLEST_TILE = 64 * 1024,
    FEWEST_TILES = 64,
    // So that one row more or less is no great imbalance.
    FEWEST_ROWS_A_RANK = 16,
};

int64_t shared_tile_rows(const model *self, int64_t rows, int64_t columns) {
    const architecture *shape = &self->shape;
    int64_t ranks = comm_ranks(self->comm), rough_size = 12 * shape->width * shape->width;
    int64_t elements = min64(max64(ranks * WORTHWHILE_SHARE, USUAL_TILE), LARGEST_TILE);
    elements =
        max64(min64(elements, rough_size * shape->block_count / 2 / FEWEST_TILES), SMALLEST_TILE);
    int64_t most = max64(elements / columns, ranks * FEWEST_ROWS_A_RANK);
    // Tiles of about one size, and no stub at the end.
    return round_up(divide_up(rows, divide_up(rows, most)), TILE_ROW_UNIT);
}

int64_t most_rows_looked_up(const model *self, table_kind kind) {
    const workload *job = &self->job;
    int64_t tokens = job->kind == JOB_TRAIN ? job->tokens : self->geometry.chunk_tokens;
    if (job->kind != JOB_GENERATE)
        tokens *= comm_ranks(self->comm);
    return table_of(self, kind) ? min64((tokens + IDLE_TOKENS) * table_heads(self, kind),
                                        table_of(self, kind)->shape.rows)
                                : 0;
}

// A tile, with every rank's part as large as the largest.
static int64_t travelling_bytes(const model *self, const tensor *whole, dtype type) {
    int ranks = comm_ranks(self->comm);
    int64_t rows = round_up(tensor_share(whole, 0, 0, ranks).count, dtype_row_unit(whole->type));
    return ranks * rows * packed_row_bytes(whole, type);
}

static int64_t buffer_bytes(const model *self) {
    const workload *job = &self->job;
    int64_t bytes = TILE_ROW_UNIT * self->workspace->stream.columns * (int64_t)sizeof(float);
    for (int i = 0; i < self->parameter_count; i++) {
        const parameter *each = &self->parameters[i];
        const tensor *value = multiplied_tensor(self, each);
        if (job->kind == JOB_TRAIN && each->trainable)
            bytes = max64(bytes, travelling_bytes(self, &each->gradient, each->gradient.type));
        if (!value->shard.ranks || is_lookup_only(self, each))
            continue;
        // Generation sends outputs, of some dozens of tokens at once if there are so many.
        int64_t tokens = i == self->shape.head.weight ? 1 : min64(self->geometry.chunk_tokens, 32);
        bytes =
            max64(bytes, job->kind == JOB_GENERATE ? tokens * shares_bytes_per_token(self, each)
                                                   : travelling_bytes(self, value, job->compute));
    }
    return round_up(bytes, CACHE_LINE_BYTES);
}

static void *take_if(bool needed, arena *memory, int64_t bytes) {
    return arena_take(memory, needed ? bytes : 0, CACHE_LINE_BYTES);
}

void exchange_carve(const model *owner) {
    workspace *space = owner->workspace;
    exchange *self = space->exchange;
    arena *host = &space->host_memory, *device = &space->device_memory;
    bool trains = owner->job.kind == JOB_TRAIN, gathers = owner->job.kind != JOB_GENERATE;
    int64_t bytes = self->buffer_bytes = buffer_bytes(owner), tiles = 0, table_rows = 0;
    for (int i = 0; i < owner->parameter_count; i++)
        tiles += parameter_tiles(&owner->parameters[i]);
    self->gathers = ARENA_ARRAY(host, tile_name, gathers ? 2 * tiles : 0);
    for (table_kind kind = 0; kind < TABLES; kind++)
        if (table_of(owner, kind) &&
            current_value(owner, table_of(owner, kind))->residence != RESIDE_CACHED)
            table_rows = max64(table_rows, table_of(owner, kind)->shape.rows);
    for (int i = 0; i < 2; i++)
        self->row_sets[i] = ARENA_ARRAY(host, uint8_t, divide_up(table_rows, 8));
    for (int i = 0; i < GATHERS; i++)
        self->gathered[i] = take_if(gathers || i < 2, host, bytes);
    for (int i = 0; i < REDUCTIONS; i++) {
        self->outgoing[i] = take_if(trains, host, bytes);
        self->incoming[i] = take_if(trains, host, bytes);
    }
    self->packed = take_if(true, device, bytes);
    self->weight = take_if(gathers, device, bytes);
    self->gradient = take_if(trains, device, bytes);
    self->sums = take_if(trains, device, bytes); // a rank has at most half of a 16-bit tile
}

void pack_for_sending(pass *p, void *host_to, matrix packed, matrix from) {
    OP(p, convert, packed, from);
    OP(p, download, host_to, packed.data, packed_bytes(packed));
}
