// An optimizer's lifetime, and the placement of its state.
#include "offload/optimizer.h"

#include "base/machine.h"
#include "base/pool.h"
#include "base/sizes.h"
#include "io/disk.h"

#include <stdlib.h>

// The I/O threads, and the heap's slack.
#define OWN_BYTES MIB
#define MOST_ELEMENTS ((int64_t)1 << 44)
#define SMALL_STATE_BYTES (64 * KIB)
// Nominal: what it costs to wake the threads for a tile, and to wait for the last of them.
#define SECONDS_PER_TILE 20e-6
enum { MOST_TILE_ROWS = 1024 * 1024 / ROW_ELEMENTS };
// A tile is soon stepped, so its slot is mostly with the disk. The plan deepens the queue by
// multiples of this; half as many left the I/O threads idle, and cost a tenth of the speed.
enum { TILES_IN_USE = 6 };

osp_optimizer *optimizer_open(optimizer_settings given, const osp_observer *observer,
                              const io_calls *calls, osp_error *error) {
    osp_optimizer *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    machine here = machine_measure();
    int64_t sharers = max64(given.ranks_on_host, 1);
    int64_t threads = given.threads ? given.threads : max64(here.cores / sharers, 1);
    // By default, half is left for the caller's activations and gradients.
    self->budget_bytes = given.budget_bytes ? given.budget_bytes : here.budget_bytes / 2 / sharers;
    // Adam touches none of the threads' scratch memory.
    self->standing_bytes = OWN_BYTES + threads * POOL_STACK_BYTES;
    self->folder = path_format("%s", given.folder);
    if ((*given.folder || default_offload_folder(&self->folder, error)) &&
        (self->io = io_open(calls, observer, error)) &&
        (self->device = cpu_backend_open((int)threads, error)) &&
        (self->store = store_open(self->io, self->device, self->folder.text, error)))
        return self;
    osp_optimizer_close(self);
    return NULL;
}

void osp_optimizer_close(osp_optimizer *optimizer) {
    if (!optimizer)
        return;
    store_close(optimizer->store);
    if (optimizer->device)
        optimizer->device->close(optimizer->device);
    io_close(optimizer->io);
    arena_unmap(&optimizer->window);
    buffer_free(&optimizer->tensors);
    free(optimizer);
}

bool optimizer_is_usable(const osp_optimizer *self, osp_error *error) {
    return self->failure.status == OSP_OK ||
           FAIL(error, OSP_ERROR_USAGE, "the optimizer's state was lost earlier: %s",
                self->failure.message);
}

osp_optimizer_usage osp_optimizer_measure(const osp_optimizer *optimizer) {
    return (osp_optimizer_usage){.offload_dir = optimizer->folder.text,
                                 .budget_bytes = optimizer->budget_bytes,
                                 .memory_bytes = optimizer->plan.memory_bytes,
                                 .disk_bytes = store_disk_bytes(optimizer->store),
                                 .disk_read_bytes = io_bytes_read(optimizer->io),
                                 .disk_written_bytes = io_bytes_written(optimizer->io)};
}

static bool append_tensor(osp_optimizer *self, buffer *list, osp_flat_tensor given,
                          osp_error *error) {
    if (given.elements < 1 || given.elements > MOST_ELEMENTS || (unsigned)given.type > OSP_F16)
        return FAIL(error, OSP_ERROR_USAGE,
                    "a tensor has from 1 to 2^44 elements of an osp_type, not %lld of type %d",
                    (long long)given.elements, (int)given.type);
    flat_tensor flat = {.elements = given.elements,
                        .columns = min64(given.elements, ROW_ELEMENTS),
                        .type = dtype_of(given.type)};
    flat.state = store_new_tensor(self->store, STATE_MOMENTS, DTYPE_F32,
                                  divide_up(flat.elements, flat.columns),
                                  state_parts(flat.type) * flat.columns);
    bool small = flat.state.rows * flat.state.stride_bytes <= SMALL_STATE_BYTES;
    flat.state.residence = small ? RESIDE_FIRST : RESIDE_SPREAD;
    BUFFER_PUSH(list, flat_tensor, flat);
    return buffer_check(list, error);
}

static int64_t window_bytes(int64_t tile_elements) {
    return STATE_PARTS * tile_elements * (int64_t)sizeof(float);
}

// Cuts every tensor into tiles of this size, and counts them.
static int64_t cut_into_tiles(tensor_set set, int64_t tile_elements) {
    int64_t tiles = 0;
    for (int64_t i = 0; i < set.count; i++) {
        set.tensors[i]->tile_rows = tile_elements / ROW_ELEMENTS;
        tiles += tensor_tiles(set.tensors[i]);
    }
    return tiles;
}

static void consider_tile_sizes(const osp_optimizer *self, tensor_set set, plan *best) {
    int64_t list_bytes = 2 * set.count * (int64_t)(sizeof(flat_tensor) + sizeof(tensor *));
    for (int64_t rows = MOST_TILE_ROWS; rows > 1; rows /= 2) {
        int64_t elements = rows * ROW_ELEMENTS;
        demand offer = {.geometry.tile_elements = elements,
                        .fixed_bytes = self->standing_bytes + list_bytes + window_bytes(elements),
                        .states[STATE_MOMENTS] = {.least_slots = TILES_IN_USE,
                                                  .moved = {.reads = 1, .writes = 1}},
                        .compute_seconds = SECONDS_PER_TILE * (double)cut_into_tiles(set, elements),
                        .passes = 1};
        store_measure(self->store, set, &offer);
        plan_consider(best, &offer);
    }
}

static bool make_plan(const osp_optimizer *self, tensor_set set, plan *chosen, osp_error *error) {
    disk_facts disk;
    if (!disk_inspect(self->folder.text, &disk, error))
        return false;
    int64_t held_bytes = store_disk_bytes(self->store);
    *chosen = (plan){.budget_bytes = self->budget_bytes,
                     .free_disk_bytes = disk.in_memory ? 0 : disk.free_bytes + held_bytes};
    consider_tile_sizes(self, set, chosen);
    if (!plan_fits(chosen))
        return FAIL(error, OSP_ERROR_BUDGET,
                    "the optimizer needs %lld bytes of memory, and the budget is %lld; %lldMiB "
                    "would do",
                    (long long)chosen->minimum_bytes, (long long)self->budget_bytes,
                    (long long)divide_up(chosen->minimum_bytes, MIB));
    cut_into_tiles(set, chosen->demand.geometry.tile_elements);
    return !chosen->disk_bytes || (disk_allows_spills(self->folder.text, error) &&
                                   disk_require(self->folder.text, chosen->disk_bytes - held_bytes,
                                                "the optimizer's state", error));
}

// Until the old placement is given up, a failure changes nothing.
static bool place(osp_optimizer *self, const buffer *list, osp_error *error) {
    tensor_set set = {.count = BUFFER_COUNT(list, flat_tensor)};
    if (!(set.tensors = calloc((size_t)set.count, sizeof(tensor *))))
        return FAIL_MEMORY(error);
    for (int64_t i = 0; i < set.count; i++)
        set.tensors[i] = &BUFFER_ITEMS(list, flat_tensor)[i].state;
    plan chosen;
    bool done = make_plan(self, set, &chosen, error) && store_save(self->store, error);
    if (done) {
        store_unplace(self->store);
        arena_unmap(&self->window);
        self->plan = chosen;
        done =
            arena_map(&self->window, window_bytes(chosen.demand.geometry.tile_elements), error) &&
            store_place(self->store, set, &chosen, error);
        if (!done)
            self->failure = *error;
    }
    free(set.tensors);
    return done;
}

bool osp_optimizer_add(osp_optimizer *self, const osp_flat_tensor *tensors, size_t count,
                       osp_error *error) {
    if (!optimizer_is_usable(self, error))
        return false;
    if (!count)
        return true;
    // A new list, since the store points into the old one for as long as that is placed.
    buffer list = {0};
    // An empty tensor marks where the new ones start, to take them back after a failure.
    const tensor first_new = store_new_tensor(self->store, STATE_MOMENTS, DTYPE_F32, 0, 0);
    buffer_append(&list, buffer_text(&self->tensors), self->tensors.size);
    bool done = true;
    for (size_t i = 0; done && i < count; i++)
        done = append_tensor(self, &list, tensors[i], error);
    if (!done || !place(self, &list, error)) {
        store_take_back(self->store, &first_new);
        buffer_free(&list);
        return false;
    }
    buffer_free(&self->tensors);
    self->tensors = list;
    return true;
}
