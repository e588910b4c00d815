// An engine's lifetime, and the public calls that need no other rank.
#include "engine/engine.h"

#include "jobs/destinations.h"
#include "jobs/report.h"

#include <stdlib.h>

const char *osp_version(void) {
    return OVERSPILL_VERSION;
}

osp_engine *engine_open(const char *name, const osp_options *options, const osp_observer *observer,
                        const io_calls *calls, osp_error *error) {
    osp_engine *self = calloc(1, sizeof *self);
    if (!self) {
        (void)FAIL_MEMORY(error);
        return NULL;
    }
    const osp_options *own = &self->runtime.options;
    bool done = runtime_open(&self->runtime, options, observer, calls, error) &&
                loaded_open(&self->loaded, &self->runtime, name,
                            (load_request){own->adapter, own->tokenizer, own->base_model,
                                           .quantize = own->quantize},
                            error);
    if (!comm_conclude(self->runtime.comm, done, error)) {
        osp_close(self);
        return NULL;
    }
    placed_open(&self->placed, &self->loaded);
    training_open(&self->training, &self->placed);
    generation_open(&self->generation, &self->placed, name);
    serving_open(&self->serving, &self->generation);
    return self;
}

osp_engine *osp_open(const char *model_name, const osp_options *options,
                     const osp_observer *observer, osp_error *error) {
    return engine_open(model_name, options, observer, &io_system_calls, error);
}

void osp_close(osp_engine *engine) {
    if (!engine)
        return;
    buffer_free(&engine->report);
    serving_close(&engine->serving);
    placed_close(&engine->placed);
    loaded_close(&engine->loaded);
    runtime_close(&engine->runtime);
    free(engine);
    release_free_heap();
}

bool osp_set_option(osp_engine *self, const char *name, const char *value, osp_error *error) {
    return serving_stop(&self->serving, error) &&
           options_override(&self->runtime.options, &self->runtime.opened_with, name, value, error);
}

int osp_rank(const osp_engine *engine) {
    return engine ? comm_rank(engine->runtime.comm) : comm_launched_rank();
}

int osp_ranks(const osp_engine *engine) {
    return engine ? comm_ranks(engine->runtime.comm) : (int)max64(comm_launched_ranks(), 1);
}

int64_t osp_steps_taken(const osp_engine *engine) {
    return engine->training.trainer.steps;
}

bool osp_parameter_at(const osp_engine *self, size_t index, osp_parameter *described) {
    const model *whole = &self->loaded.model;
    for (int i = 0; i < whole->parameter_count; i++) {
        const parameter_shape *shape = &whole->parameters[i].shape;
        if (shape->stored.leads || index--)
            continue;
        const element_map map = map_to_original(shape);
        *described = (osp_parameter){shape->name, shape->vector ? 1 : 2, map.rows, map.columns};
        return true;
    }
    return false;
}

const char *osp_plan_summary(osp_engine *engine) {
    return placed_summary(&engine->placed);
}

const char *osp_report(osp_engine *engine) {
    buffer *text = &engine->report;
    buffer_truncate(text, 0);
    report_format(&engine->placed, &engine->training, &engine->generation.counts, text);
    return text->failed ? "{}" : text->data;
}

bool osp_rows_include(const osp_rows *rows, const char *path) {
    return destination_is_among_rows(path, rows);
}

bool osp_same_file(const char *path, const char *other) {
    return path_leads_to(path, other);
}

bool osp_check_destination(osp_engine *engine, const char *path, osp_error *error) {
    return loaded_check_destination(&engine->loaded, path, error);
}

bool osp_check_replaceable(const char *path, const char *output_dir, osp_error *error) {
    return destination_check_replaceable(path, output_dir, error);
}
