// The store hands out tiles, runs of a tensor's rows, wherever they live.
//
// Work is a list of stages. The store first rehearses each stage, to learn which tiles it will ask
// for, and reads those ahead while earlier stages run; changed tiles are written behind. So the
// order of a pass is stated once, in the code that computes it.
//
// A running stage may also ask for tiles that its data has chosen, which no rehearsal can foresee:
// the embeddings of its tokens, or the experts that a router picks. Those go through a cache.
//
// Failure is sticky. After an I/O error, tiles still come, holding anything; nothing more is read
// or written, and store_run reports the error at the end of the stage and ever after.
#pragma once

#include "backend/backend.h"
#include "base/arena.h"
#include "base/sizes.h"
#include "io/io.h"
#include "plan/plan.h"

// Tiles start at multiples of this many rows. Rows in spill files are padded so that such a run is
// a whole number of disk blocks, which makes the layout the same for every tile size.
enum { TILE_ROW_UNIT = 32 };

// In which order tensors of one kind get the RAM that the plan gives to the kind.
typedef enum {
    RESIDE_FIRST,  // small: a request would cost more than its bytes
    RESIDE_SPREAD, // every so many tiles, so that the disk works all through a pass
    RESIDE_FRONT,  // the first tiles of each, which its owner fills first
    RESIDE_LAST,   // read a few rows at a time
    RESIDE_NEVER,  // soon replaced by another tensor
    RESIDE_CACHED, // only ever chosen, so it counts to its cache and not to its kind
} residence;

// Of a tensor that ranks share, each has a run of the rows of every tile, which may be empty.
typedef struct {
    int rank, ranks; // no ranks: it is not shared
    bool packed;     // its home holds only these rows, so its tiles can never change size
} shard;

typedef struct {
    io_file *file; // borrowed
    int64_t offset;
    dtype type; // of what lies there
} file_place;

// Scales that the user's files keep beside a tensor's codes. They are read with each of its tiles.
typedef struct {
    int64_t block_rows, block_columns; // that share one
    int64_t matrix_rows; // the tensor is a stack of such matrices, whose blocks each start anew
    file_place homes[];  // of each matrix's scales, all of one type
} stored_scales;

typedef struct {
    state_kind kind;
    dtype type;
    int64_t rows, columns; // no rows: no tensor
    int64_t stride_bytes;
    bool spilled;  // its home is its kind's spill file, and not `file`
    io_file *file; // borrowed
    int64_t offset;
    bool written; // its home holds its value
    // A stack of matrices, such as a layer's experts, is cut into tiles one section at a time.
    int64_t section_rows; // 0: it is one section. The last may have fewer
    // Borrowed: where each section lies, unless they follow each other in `file`.
    const file_place *sections;

    // Only of a weight in the user's files.
    const stored_scales *scales; // borrowed; NULL unless its type has them beside its codes
    bool mixed;    // its sections differ in type; `type` and `stride_bytes` are the largest one's
    bool turned;   // it holds the transpose of its parameter, or of each expert of that
    bool narrowed; // the file holds f32, which is rounded to `type` as it is read

    // Set before each placement.
    int64_t tile_rows;
    residence residence;
    shard shard;
    struct {
        int64_t rows;     // in a tile that data chooses; 0 if it never does
        state_kind cache; // that keeps such tiles
        int group;        // such as a layer: the groups divide the cache evenly
    } chosen;
    struct tile *tiles; // the store's own
} tensor;

static inline int64_t tensor_section_rows(const tensor *self) {
    return self->section_rows ? self->section_rows : self->rows;
}

static inline int64_t tensor_sections(const tensor *self) {
    return self->section_rows ? divide_up(self->rows, self->section_rows) : 1;
}

static inline int64_t tensor_section_tiles(const tensor *self) {
    return divide_up(tensor_section_rows(self), self->tile_rows);
}

static inline int64_t tensor_rows_in(const tensor *self, int64_t section) {
    return min64(tensor_section_rows(self), self->rows - section * self->section_rows);
}

static inline int64_t tensor_tiles(const tensor *self) {
    const int64_t last = tensor_sections(self) - 1;
    return last * tensor_section_tiles(self) +
           divide_up(tensor_rows_in(self, last), self->tile_rows);
}

// Where a tile starts in its section, and in the tensor.
static inline int64_t tensor_row_in_section(const tensor *self, int64_t index) {
    return index % tensor_section_tiles(self) * self->tile_rows;
}

static inline int64_t tensor_first_row(const tensor *self, int64_t index) {
    return index / tensor_section_tiles(self) * self->section_rows +
           tensor_row_in_section(self, index);
}

// The tile that has a row.
static inline int64_t tensor_tile_at(const tensor *self, int64_t row) {
    int64_t rows = tensor_section_rows(self);
    return row / rows * tensor_section_tiles(self) + row % rows / self->tile_rows;
}

// Over all ranks.
static inline int64_t tensor_tile_rows(const tensor *self, int64_t index) {
    return min64(self->tile_rows, tensor_rows_in(self, index / tensor_section_tiles(self)) -
                                      tensor_row_in_section(self, index));
}

// The rows of a tile that are one rank's, or would be if the tensor were shared.
static inline portion tensor_share(const tensor *self, int64_t index, int rank, int ranks) {
    int64_t unit = dtype_row_unit(self->type);
    int64_t rows = tensor_tile_rows(self, index);
    portion units = share_of(divide_up(rows, unit), rank, ranks);
    int64_t first = min64(units.first * unit, rows);
    return (portion){first, min64(units.count * unit, rows - first)};
}

// The rows of a tile that the store hands out.
static inline portion tensor_held(const tensor *self, int64_t index) {
    return self->shard.ranks ? tensor_share(self, index, self->shard.rank, self->shard.ranks)
                             : (portion){0, tensor_tile_rows(self, index)};
}

// The fewest rows that are whole disk blocks. Chosen tiles that change are a multiple of that.
static inline int64_t tensor_block_rows(const tensor *self) {
    int64_t rows = 1;
    while (rows * self->stride_bytes % IO_ALIGNMENT)
        rows *= 2;
    return rows;
}

// Whether only products can take its tiles as they are. Any other use needs store/decoding.h.
static inline bool tensor_is_coded(const tensor *self) {
    return dtype_is_quantized(self->type) || self->mixed || self->turned;
}

// The type in which store_read_rows gives its rows.
static inline dtype tensor_row_type(const tensor *self) {
    return tensor_is_coded(self) ? DTYPE_F32 : self->type;
}

// A view of rows from `first_row` on, within one section, that lie at `data`.
static inline matrix tensor_codes(const tensor *self, int64_t first_row, void *data, int64_t rows) {
    if (!self->mixed)
        return (matrix){data, self->type, rows, self->columns, self->stride_bytes};
    const dtype type = self->sections[first_row / self->section_rows].type;
    return (matrix){data, type, rows, self->columns, dtype_row_bytes(type, self->columns)};
}

// The same for their scales. In memory every row has its own, whatever the file's blocks are.
static inline matrix tensor_scales(const tensor *self, void *data, int64_t rows) {
    if (!self->scales)
        return NO_MATRIX;
    const dtype type = dtypes[self->type].scales.type;
    const int64_t columns = divide_up(self->columns, dtypes[self->type].scales.columns);
    return (matrix){data, type, rows, columns, dtype_row_bytes(type, columns)};
}

// How many bytes of its home make one in memory.
static inline int64_t tensor_home_factor(const tensor *self) {
    return self->narrowed ? 2 : 1;
}

// Where a section of a tensor in the user's files starts.
static inline file_place tensor_section_home(const tensor *self, int64_t section) {
    const int64_t stride_bytes = self->stride_bytes * tensor_home_factor(self);
    return self->sections
               ? self->sections[section]
               : (file_place){self->file,
                              self->offset + section * tensor_section_rows(self) * stride_bytes,
                              self->narrowed ? DTYPE_F32 : self->type};
}

tensor tensor_in_file(io_file *file, int64_t offset, dtype type, int64_t rows, int64_t columns);
// Makes a tensor of plain f32 in a file one of this compute type. Leaves any other as it is.
void tensor_narrow(tensor *self, dtype type);
// Of a tensor that has stored scales, those of its first matrix.
tensor tensor_first_scales(const tensor *self);

typedef struct store store;

// Spill files are made when first needed, in `folder`, which is borrowed.
store *store_open(io_queue *io, backend *device, const char *folder, osp_error *error);
void store_close(store *self);

// A tensor with no value yet, whose home is the next free place in its kind's spill file.
tensor store_new_tensor(store *self, state_kind kind, dtype type, int64_t rows, int64_t columns);
// The same in full: with the kind, type, rows, columns and sections of `form`. If that has a shard
// and its tile_rows, there is room only for the shard's rows.
tensor store_new_like(store *self, tensor form);
// Ends all of a kind's spilled tensors and frees their disk. None may be placed.
void store_forget(store *self, state_kind kind);
// The same for every kind that does not outlive a placement.
void store_forget_transient(store *self);

// What the spill files take now.
int64_t store_disk_bytes(const store *self);

// ---- Placement: which tensors a job uses, and the memory for them ----

typedef struct {
    tensor **tensors;
    int64_t count;
    int64_t stage_visits; // the most that a stage makes; 0 for three to every tile
} tensor_set;

// Fills in the sizes of each kind, and adds the store's own tables to the fixed bytes.
void store_measure(const store *self, tensor_set set, demand *sizes);
bool store_place(store *self, tensor_set set, const plan *chosen, osp_error *error);
// After store_place: gives an arena that has counted its bytes that much of the back end's memory.
bool store_map_workspace(store *self, arena *memory, osp_error *error);
void store_unmap_workspace(store *self, arena *memory);
// Writes the changed tiles of weights, masters and moments home. All other spilled state is lost.
bool store_save(store *self, osp_error *error);
// Spares store_save a kind whose value is no longer wanted.
void store_disown(store *self, state_kind kind);
// Gives the placement's memory back; what was not saved is lost.
void store_unplace(store *self);

// ---- Running ----

typedef void store_stage(void *context, int64_t index);

// Why a stage is being called. Only when it is run do its tiles hold memory.
typedef enum { TURN_RUN, TURN_REHEARSAL, TURN_SURVEY, TURNS } turn;

// Calls each stage twice: to rehearse it, some stages early, and to run it. Both calls must ask for
// the same tiles in the same order. `observer` may end the run between stages.
bool store_run(store *self, int64_t stages, store_stage *stage, void *context,
               const osp_observer *observer, osp_error *error);
// For stages that other ranks take part in: all are run, even after a failure.
bool store_run_through(store *self, int64_t stages, store_stage *stage, void *context,
                       osp_error *error);
// A rehearsal of which the store takes no note, for a caller who has a schedule of its own to
// learn.
void store_survey(store *self, int64_t stages, store_stage *stage, void *context);
turn store_turn(const store *self);

// For a stage that must not let a tile of garbage reach memory that is not the store's.
bool store_has_failed(const store *self);
// Makes a failure elsewhere the store's.
void store_fail(store *self, const osp_error *cause);

typedef enum {
    ACCESS_READ,
    ACCESS_UPDATE,
    ACCESS_REPLACE, // the old value is not needed
    ACCESS_CONSUME, // the value is not needed afterwards, and may be scribbled on
} tile_access;

matrix store_acquire(store *self, tensor *whole, int64_t index, tile_access access);
// The same, to read a weight that may have scales.
weight_view store_acquire_weight(store *self, tensor *whole, int64_t index);
// For tiles that are not always full: keeps the first `kept` rows, for the caller to write the
// others up to `filled`. Only those rows are ever moved.
matrix store_fill(store *self, tensor *whole, int64_t index, int64_t kept, int64_t filled);
void store_release(store *self, tensor *whole, int64_t index);
// How many tiles of a kind may be held at once, and still leave room to read ahead.
int64_t store_hold_limit(const store *self, state_kind kind);

// Whether a tile is in RAM, so that acquiring it would not wait for the disk.
bool store_has_arrived(store *self, const tensor *whole, int64_t index);

// Where a tile stays between its uses, from the fastest place to the slowest.
typedef enum { TIER_GPU, TIER_RAM, TIER_DISK, TIERS } tier;
tier store_tier(const store *self, const tensor *whole, int64_t index);
// Between these, tiles are acquired and released in RAM, for the back end that is returned.
backend *store_enter_host(store *self);
void store_leave_host(store *self);

// ---- Tiles that data chooses ----
//
// They are not rehearsed, and need no run. Those of a RESIDE_CACHED tensor are only read, and come
// in the back end's memory; under a GPU they are whole tiles. Others are in RAM, also under a GPU,
// which must not have changed them. No row is held as part of a chosen tile and of a scheduled one
// at once.

typedef struct {
    tensor *whole;
    int64_t row;        // any in the tile; of a shard, it is this rank's
    tile_access access; // not ACCESS_CONSUME
} tile_choice;

// Claims the first few of the choices, and starts to read those that are not in memory, together.
// Returns how many: as many as there are slots and requests to the disk for, and at least one if
// none is claimed. The others are spared from being replaced, as far as possible.
int64_t store_choose(store *self, const tile_choice *choices, int64_t count);
// For tiles that may soon be chosen, none resident or under a GPU. Of the first `likely`, starts to
// read at most so many that are not in memory. They replace none of the others, and get no claim.
void store_expect(store *self, const tile_choice *choices, int64_t count, int64_t likely,
                  int64_t most_reads);
// The share of its tiles that a cache has room for, beyond the slots that reading ahead takes.
double store_cache_share(const store *self, state_kind cache);
// Whether the tile is in memory, so that acquiring it would not wait for the disk.
bool store_has_chosen(store *self, tile_choice choice);
// Waits for a claimed tile, and returns its rows from the chosen one on.
weight_view store_acquire_chosen(store *self, tile_choice choice);
// Ends a claim. One that was never acquired has only read ahead.
void store_release_chosen(store *self, tile_choice choice);

// Chooses rows, listed in rising order, and copies them to or from a matrix of tensor_row_type in
// the back end's memory. A rehearsal passes over these.
void store_read_rows(store *self, tensor *whole, const int32_t *rows, matrix to);
void store_write_rows(store *self, tensor *whole, const int32_t *rows, matrix from);

// ---- Measurements ----

// How long compute has stood still for the disk.
double store_waited_seconds(const store *self);
// Read from the disk and written to it, so far.
int64_t store_moved_bytes(const store *self, state_kind kind);

typedef struct {
    int64_t uses, reads; // of tiles
    int64_t vain_reads;  // those of the reads that were expected, and never used
} cache_usage;

cache_usage store_cache_usage(const store *self, state_kind cache);

typedef struct {
    int64_t peak_bytes, pinned_bytes;
    int64_t uploaded_bytes, downloaded_bytes; // of tiles
} gpu_usage;

// Pins one more run of RAM for a GPU, if the system allows it, until the placement ends.
void store_pin(store *self, void *memory, int64_t bytes);
gpu_usage store_gpu_usage(const store *self);
