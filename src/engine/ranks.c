// An engine among other ranks: dividing the host, checking that all have one job, and ending calls.
#include "backend/gpu.h"
#include "base/machine.h"
#include "base/random.h"
#include "engine/engine.h"

#include <stdlib.h>
#include <xxhash.h>

#define SAME_FILES "every host needs the same files"
#define SAME_FLAGS "all need the same flags and DeepSpeed configuration"

int osp_rank(const osp_engine *engine) {
    return engine ? comm_rank(engine->comm) : comm_launched_rank();
}

int osp_ranks(const osp_engine *engine) {
    return engine ? comm_ranks(engine->comm) : (int)max64(comm_launched_ranks(), 1);
}

// ---- The caller's observer hears rank 0, and every rank stops when one has failed

static void pass_notice(void *context, const char *text) {
    notify(&((osp_engine *)context)->callers_observer, "%s", text);
}

static void pass_progress(void *context, const osp_progress *progress) {
    notify_progress(&((osp_engine *)context)->callers_observer, *progress);
}

static void pass_step(void *context, const osp_step *step) {
    const osp_observer *caller = &((osp_engine *)context)->callers_observer;
    if (caller->step)
        caller->step(caller->context, step);
}

static bool should_stop(void *context) {
    osp_engine *self = context;
    return comm_is_alarmed(self->comm) || !may_continue(&self->callers_observer, &(osp_error){0});
}

// ---- Opening

static void notice_idle_cores(osp_engine *self, const machine *here, int64_t used) {
    int unbound = machine_unbound_cores();
    bool could_use_more = !self->options.threads || self->options.threads > here->cores;
    if (could_use_more && here->cores < unbound && used < unbound)
        notify(&self->observer,
               "The ranks on this host are bound to %lld of its %d cores. Start them with mpirun "
               "--bind-to none, or srun --cpu-bind=none, to use all",
               (long long)used, unbound);
}

// Ranks that may use the same cores divide them, and all on a host divide its memory.
static bool divide_host(osp_engine *self, machine *here, osp_error *error) {
    comm *ranks = self->comm;
    int64_t core_set = (int64_t)here->core_set;
    int rivals = 1, earlier_rivals = 0;
    if (!comm_meet(ranks, "dividing hosts", (rank_note){.counts = {core_set}}, error))
        return false;
    for (int rank = 0; rank < comm_ranks(ranks); rank++) {
        bool local = rank != comm_rank(ranks) && comm_is_on_this_host(ranks, rank);
        bool earlier = rank < comm_rank(ranks);
        bool rival = local && comm_note(ranks, rank)->counts[0] == core_set;
        self->local_ranks += local;
        self->local_rank += local && earlier;
        rivals += rival;
        earlier_rivals += rival && earlier;
    }
    int64_t cores = share_of(here->cores, earlier_rivals, rivals).count, used = 0;
    if (!comm_meet(ranks, "counting cores", (rank_note){.counts = {cores}}, error))
        return false;
    for (int rank = 0; rank < comm_ranks(ranks); rank++)
        used += comm_is_on_this_host(ranks, rank) ? comm_note(ranks, rank)->counts[0] : 0;
    if (comm_launched_ranks())
        notice_idle_cores(self, here, used);
    here->cores = (int)max64(cores, 1);
    here->budget_bytes = round_down(here->budget_bytes / self->local_ranks, MIB);
    return true;
}

bool engine_join(osp_engine *self, machine *here, osp_error *error) {
    if (!comm_open(&self->comm, self->options.ranks, self->options.dry_run, error)) {
        if (comm_launched_rank()) // rank 0 will never hear of it
            notify(&self->observer, "rank %d: %s", comm_launched_rank(), error->message);
        return false;
    }
    self->options.ranks = self->opened_with.ranks = comm_ranks(self->comm);
    if (!self->comm) {
        if (comm_launched_ranks() == 1)
            notice_idle_cores(self, here, here->cores);
        return true;
    }
    bool speaks = !comm_rank(self->comm);
    self->callers_observer = self->observer;
    self->observer = (osp_observer){self, speaks ? pass_notice : NULL,
                                    speaks ? pass_progress : NULL, pass_step, should_stop};
    return ((self->by_rank = calloc((size_t)comm_ranks(self->comm), sizeof *self->by_rank)) ||
            FAIL_MEMORY(error)) &&
           divide_host(self, here, error);
}

static bool check_same(osp_engine *self, uint64_t hash, const char *what, const char *advice,
                       osp_error *error) {
    if (!comm_meet(self->comm, what, (rank_note){.counts = {(int64_t)hash}}, error))
        return false;
    for (int rank = 1; rank < comm_ranks(self->comm); rank++)
        if (comm_note(self->comm, rank)->counts[0] != comm_note(self->comm, 0)->counts[0])
            return FAIL(error, OSP_ERROR_INPUT, "ranks 0 and %d differ in %s; %s", rank, what,
                        advice);
    return true;
}

static uint64_t hash_text(const char *text) {
    return XXH3_64bits(text, strlen(text));
}

// Cards of different kinds would each get a plan of their own.
static bool agree_on_card(osp_engine *self, gpu *card, osp_error *error) {
    for (dtype type = 0; type < DTYPES; type++) {
        int64_t slowest = -(int64_t)card->base.flops[type];
        if (!comm_most(self->comm, "cards", &slowest, 1, error))
            return false;
        card->base.flops[type] = (double)-slowest;
    }
    return comm_most(self->comm, "cards", &card->own_bytes, 1, error);
}

// All ranks carry out one plan, so it is made for the one that has least.
bool engine_agree_on_limits(osp_engine *self, osp_error *error) {
    if (!self->comm)
        return true;
    const backend *host = self->device->gpu ? self->device->gpu->host : self->device;
    int64_t most[] = {-self->budget_bytes, -self->gpu_budget_bytes, self->process_bytes};
    if (!comm_most(self->comm, "limits", most, COUNT_OF(most), error))
        return false;
    self->budget_bytes = -most[0];
    self->gpu_budget_bytes = -most[1];
    self->process_bytes = most[2];
    return check_same(self, hash_text(host->name) + (host != self->device),
                      "their device or their CPUs' instructions, and would round apart",
                      "give all the same --device, and set OVERSPILL_CPU to a level that all "
                      "have, such as avx2",
                      error) &&
           (!self->device->gpu || agree_on_card(self, self->device->gpu, error));
}

// ---- The model

// The shape, an adapter's scale, and the start of every parameter.
static bool fingerprint_model(osp_engine *self, char *blocks, uint64_t *hash, osp_error *error) {
    enum { SAMPLE_BYTES = 64 };
    const char *config = json_object_to_json_string(self->config);
    if (!config)
        return FAIL_MEMORY(error);
    *hash = XXH3_64bits_withSeed(&self->model.lora_scale, sizeof(float), hash_text(config));
    for (int i = 0; i < self->model.parameter_count; i++) {
        const tensor *source = &self->model.parameters[i].source;
        if (!source->file)
            continue;
        int64_t skipped = source->offset % IO_ALIGNMENT;
        int64_t bytes = min64(SAMPLE_BYTES, source->rows * source->stride_bytes);
        io_request read = {source->file, blocks, source->offset - skipped,
                           round_up(skipped + bytes, IO_ALIGNMENT),
                           .needed_bytes = skipped + bytes};
        io_submit(self->io, &read);
        if (!io_wait(self->io, &read, error))
            return false;
        *hash = XXH3_64bits_withSeed(blocks + skipped, (size_t)bytes, *hash);
    }
    return true;
}

bool engine_check_same_model(osp_engine *self, osp_error *error) {
    if (!self->comm)
        return true;
    arena blocks;
    uint64_t hash;
    if (!arena_map(&blocks, (int64_t)2 * IO_ALIGNMENT, error))
        return false;
    bool done = fingerprint_model(self, blocks.base, &hash, error);
    arena_unmap(&blocks);
    return done &&
           check_same(self, hash, "the model or the adapter that they found", SAME_FILES, error);
}

// What each id spells.
static bool fingerprint_tokenizer(const tokenizer *words, uint64_t *hash, osp_error *error) {
    token_decoder decoder = token_decoder_begin(words, NULL, 0, false);
    buffer text = {0};
    for (int32_t id = 0; id < tokenizer_describe(words)->vocabulary_size; id++) {
        token_decoder_push(words, &decoder, id, &text);
        buffer_append(&text, decoder.pending, decoder.pending_count);
        *hash = XXH3_64bits_withSeed(text.data, text.size, *hash + tokenizer_is_special(words, id));
        buffer_truncate(&text, 0);
    }
    bool done = buffer_check(&text, error);
    buffer_free(&text);
    return done;
}

bool engine_check_same_tokenizer(osp_engine *self, osp_error *error) {
    uint64_t hash = 0;
    if (!self->comm || self->same_tokenizer)
        return true;
    return self->same_tokenizer =
               (!self->tokenizer || fingerprint_tokenizer(self->tokenizer, &hash, error)) &&
               check_same(self, hash, "the tokenizer that they found", SAME_FILES, error);
}

bool engine_check_same_recipe(osp_engine *self, const recipe *how, osp_error *error) {
    if (!self->comm)
        return true;
    json_object *fields = recipe_to_json(how);
    const char *text = fields ? json_object_to_json_string(fields) : NULL;
    uint64_t hash = text ? random_derive(hash_text(text), (uint64_t)self->settings.zero_stage) : 0;
    json_object_put(fields);
    return (text || FAIL_MEMORY(error)) &&
           check_same(self, hash, "their training settings", SAME_FLAGS, error);
}

bool engine_check_same_inference(osp_engine *self, osp_error *error) {
    const workload job = engine_workload(self, (workload){.kind = JOB_EVALUATE});
    const int64_t choices[] = {job.compute, job.zero_stage, self->options.quantize};
    return check_same(self, XXH3_64bits(choices, sizeof choices), "their types or their stage",
                      SAME_FLAGS, error);
}

static uint64_t hash_choosing(const generation *job) {
    uint64_t hash = random_derive(job->seed, job->setup.speculates);
    for (int i = 0; i < job->stops->count; i++)
        hash = random_derive(hash, hash_text(job->stops->strings[i]));
    return sampling_hash(&job->sampling, hash);
}

// Every rank chooses tokens and spells them out, from the files of its own host.
bool engine_check_same_generation(osp_engine *self, const generation *job, osp_error *error) {
    return engine_check_same_inference(self, error) && engine_check_same_tokenizer(self, error) &&
           check_same(self, random_derive(hash_choosing(job), self->options.tensor_parallel),
                      "their generation settings",
                      "all need the same flags and generation_config.json", error);
}

// ---- The disk

bool engine_inspect_disk(osp_engine *self, disk_facts *disk, osp_error *error) {
    if (!disk_inspect(self->spill_folder.text, disk, error))
        return false;
    disk->free_bytes = disk->in_memory ? 0 : disk->free_bytes;
    rank_note mine = {.counts = {(int64_t)disk->device}};
    if (!comm_meet(self->comm, "disks", mine, error))
        return false;
    self->disk_sharers = 0;
    for (int rank = 0; self->comm && rank < comm_ranks(self->comm); rank++)
        self->disk_sharers += comm_is_on_this_host(self->comm, rank) &&
                              comm_note(self->comm, rank)->counts[0] == mine.counts[0];
    self->disk_sharers = (int)max64(self->disk_sharers, 1);
    int64_t lack = -(disk->free_bytes / self->disk_sharers + store_disk_bytes(self->store));
    if (!comm_most(self->comm, "free disk", &lack, 1, error))
        return false;
    disk->free_bytes = -lack;
    return true;
}

// ---- Ending a call

bool engine_conclude(osp_engine *self, bool done, osp_error *error) {
    if (!self->comm)
        return done;
    const rank_note mine = {.counts = {[MEASURE_PEAK_MEMORY] = peak_resident_bytes(),
                                       [MEASURE_DISK_READ] = io_bytes_read(self->io),
                                       [MEASURE_DISK_WRITTEN] = io_bytes_written(self->io),
                                       [MEASURE_SPILLED] = store_disk_bytes(self->store),
                                       [MEASURE_SENT] = comm_sent_bytes(self->comm)}};
    done = done && comm_meet(self->comm, "measuring", mine, error);
    for (int rank = 0; done && rank < comm_ranks(self->comm); rank++)
        self->by_rank[rank] = *comm_note(self->comm, rank);
    if (comm_conclude(self->comm, done, error))
        return true;
    if (comm_rank(self->comm) && !comm_is_in_touch(self->comm))
        notify(&self->callers_observer, "%s", error->message);
    return false;
}
