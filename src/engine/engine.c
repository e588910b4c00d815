// An engine's lifetime.
#include "engine/engine.h"

#include "backend/gpu.h"
#include "base/machine.h"
#include "base/sizes.h"
#include "formats/hub.h"
#include "formats/model_folder.h"

#include <stdlib.h>

// The program and its libraries, a finished download, the I/O threads, and the heap's slack.
#define PROCESS_BYTES (20 * MIB)

const char *osp_version(void) {
    return OVERSPILL_VERSION;
}

static bool open_model(osp_engine *self, osp_error *error) {
    if (!hub_resolve(self->name.data, HUB_WITHOUT_WEIGHTS, &self->observer, &self->folder, error) ||
        !engine_find_adapter(self, error) ||
        !(self->store = store_open(self->io, self->device, self->spill_folder.text, error)))
        return false;
    // A folder with only a tokenizer can still tokenize.
    if (!model_folder_read_config(self->folder.text, &self->config, &self->no_model)) {
        *error = self->no_model;
        return path_exists(path_join(self->folder.text, "tokenizer.json").text) &&
               !path_exists(path_join(self->folder.text, "config.json").text);
    }
    architecture shape;
    if (!architecture_read(&shape, self->config, error))
        return FAIL_WITHIN(error, "%s", path_join(self->folder.text, "config.json").text);
    return model_open(&self->model, &shape, self->store, self->device, error) &&
           engine_find_text(self, error);
}

static bool open_device(osp_engine *self, osp_error *error) {
    const osp_options *options = &self->options;
    if (options->gpu_memory_bytes && options->device != DEVICE_CUDA)
        return FAIL(error, OSP_ERROR_USAGE, "--gpu-memory needs --device cuda");
    self->device = cpu_backend_open(self->threads, error);
    if (self->device && options->device == DEVICE_CUDA)
        self->device = gpu_backend_open(self->device, self->local_rank, self->local_ranks, error);
    if (!self->device)
        return false;
    const gpu *card = self->device->gpu;
    if (card) {
        int64_t given = options->gpu_memory_bytes;
        self->gpu_budget_bytes =
            max64(min64(given ? given : card->free_bytes / card->sharers, card->free_bytes), 1);
    }
    self->process_bytes = PROCESS_BYTES + self->device->host_bytes + comm_memory_bytes(self->comm);
    return true;
}

static osp_engine *allocate(const char *name, const osp_options *options,
                            const osp_observer *observer, osp_error *error) {
    osp_engine *self = calloc(1, sizeof *self);
    if (self)
        buffer_append_text(&self->name, name);
    if (!self || self->name.failed) {
        free(self);
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    if (options)
        self->options = *options;
    else
        options_init(&self->options);
    if (observer)
        self->observer = *observer;
    self->opened_with = self->options;
    self->opened_at = monotonic_seconds();
    self->local_ranks = 1;
    return self;
}

osp_engine *osp_open(const char *model_name, const osp_options *options,
                     const osp_observer *observer, osp_error *error) {
    return engine_open(model_name, options, observer, &io_system_calls, error);
}

osp_engine *engine_open(const char *name, const osp_options *options, const osp_observer *observer,
                        const io_calls *calls, osp_error *error) {
    osp_engine *self = allocate(name, options, observer, error);
    if (!self)
        return NULL;
    machine here = machine_measure();
    bool done = engine_join(self, &here, error);
    self->budget_bytes =
        self->options.memory_bytes ? self->options.memory_bytes : here.budget_bytes;
    self->threads = self->options.threads ? (int)self->options.threads : here.cores;
    done = done && (self->io = io_open(calls, &self->observer, error)) &&
           open_device(self, error) && engine_agree_on_limits(self, error) &&
           open_model(self, error);
    self->model.comm = self->comm;
    if (comm_conclude(self->comm, done, error))
        return self;
    osp_close(self);
    return NULL;
}

osp_engine *engine_open_draft(osp_engine *owner, const char *name, const osp_options *options,
                              osp_error *error) {
    osp_engine *self = allocate(name, options, &owner->observer, error);
    if (!self)
        return NULL;
    self->is_draft = true;
    self->comm = owner->comm; // to agree on plans; each rank runs the whole draft
    self->gpu_budget_bytes = owner->gpu_budget_bytes;
    self->io = owner->io;
    self->device = owner->device;
    if (open_model(self, error))
        return self;
    osp_close(self);
    return NULL;
}

void osp_close(osp_engine *engine) {
    if (!engine)
        return;
    osp_close(engine->draft);
    kv_cache_close(&engine->cache);
    batch_close(&engine->batch);
    model_drop_placement(&engine->model);
    model_close(&engine->model);
    for (int64_t i = 0; i < BUFFER_COUNT(&engine->earlier_models, model); i++)
        model_close(&BUFFER_ITEMS(&engine->earlier_models, model)[i]);
    store_close(engine->store);
    for (int64_t i = 0; i < BUFFER_COUNT(&engine->files, io_file *); i++)
        io_file_close(BUFFER_ITEMS(&engine->files, io_file *)[i]);
    io_file_close(engine->quantized_file);
    if (engine->device && !engine->is_draft)
        engine->device->close(engine->device);
    if (engine->io && !engine->is_draft)
        io_close(engine->io);
    if (engine->adapter.rank)
        adapter_config_free(&engine->adapter);
    export_sources_close(engine->sources);
    encoder_close(engine->encoder);
    tokenizer_free(engine->tokenizer);
    json_object_put(engine->config);
    json_object_put(engine->generation_config);
    free(engine->holdings);
    buffer_free(&engine->earlier_models);
    buffer_free(&engine->files);
    buffer_free(&engine->name);
    buffer_free(&engine->assumptions);
    buffer_free(&engine->forecast.advice);
    buffer_free(&engine->text);
    if (!engine->is_draft)
        comm_close(engine->comm);
    free(engine->by_rank);
    free(engine);
    release_free_heap();
}

bool osp_set_option(osp_engine *self, const char *name, const char *value, osp_error *error) {
    return options_override(&self->options, &self->opened_with, name, value, error);
}
