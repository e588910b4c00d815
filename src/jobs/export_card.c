// What an export's model card says. No path gets into it, and nothing that the budget, the threads
// or a resume could change.
#include "base/utf8.h"
#include "formats/export/card.h"
#include "formats/hub.h"
#include "jobs/export_job.h"
#include "train/checkpoint_origin.h"
#include "train/run_identity.h"

static bool put_name(json_object *record, const char *key, const char *name, osp_error *error) {
    return !*name || json_put_text(record, key, name, utf8_valid_bytes(name, strlen(name))) ||
           FAIL_MEMORY(error);
}

// A folder on this machine is shown by its own name, without those above it.
bool export_job_name_base(export_job *self, osp_error *error) {
    const model_source *source = &self->loaded->source;
    json_object *record = self->request.record;
    const path_text pinned = hub_pinned_name(source->name.data, source->folder.text);
    if (*pinned.text)
        return put_name(record, "base", pinned.text, error) &&
               put_name(record, "hub_base", hub_name_parse(pinned.text).repository.text, error);
    const path_text path = source->gguf ? source->folder : path_resolve(source->folder.text);
    const char *slash = strrchr(path.text, '/');
    return put_name(record, "base", slash ? slash + 1 : path.text, error) &&
           put_name(record, "hub_base", source->original.text, error);
}

static bool agree(json_object *one, json_object *other, const char *key) {
    json_object *value = json_object_object_get(one, key);
    return value && json_object_equal(value, json_object_object_get(other, key));
}

// A resumed run keeps the name that its base had, wherever that lies now.
static bool recall_base(export_job *self, osp_error *error) {
    static const char *const keys[] = {"base", "hub_base"};
    json_object *record = self->request.record;
    if (!self->runtime->options.resume || !json_object_object_get(self->found, "base") ||
        !agree(record, self->found, "model_weights"))
        return true;
    for (int i = 0; i < COUNT_OF(keys); i++) {
        json_object *name = json_object_object_get(self->found, keys[i]);
        if (!name)
            json_object_object_del(record, keys[i]);
        else if (!json_put(record, keys[i], json_object_get(name)))
            return FAIL_MEMORY(error);
    }
    return true;
}

static bool describe_trainer(const trainer *state, json_object **run, osp_error *error) {
    const struct {
        const char *key;
        json_object *value;
    } entries[] = {{"steps", json_object_new_int64(state->steps)},
                   {"recipe", recipe_to_json(&state->recipe)}};
    bool done = true;
    *run = json_object_new_object();
    for (int i = 0; i < COUNT_OF(entries); i++)
        done &= json_put_new(*run, entries[i].key, entries[i].value);
    return done || FAIL_MEMORY(error);
}

// The topmost of the adapter and the checkpoints tells how the model was trained.
static bool find_earlier_run(const loaded_model *loaded, json_object **run, osp_error *error) {
    const char *adapter = loaded_adapter_place(loaded);
    const char *folder = *adapter ? adapter : loaded_full_checkpoint(loaded);
    if (!folder || !checkpoint_recognize(folder))
        return !folder || export_record_read(folder, run, error);
    checkpoint_origin origin;
    const bool done = checkpoint_origin_read(&origin, loaded->runtime->io, folder, error);
    *run = json_object_get(origin.state);
    checkpoint_origin_close(&origin);
    return done;
}

// The caller owns *run, which may be NULL.
static bool find_run(export_job *self, json_object **run, osp_error *error) {
    loaded_model *loaded = self->loaded;
    if (self->kind == EXPORT_OF_RUN)
        loaded_note_run(loaded, self->request.record);
    if (loaded->run_record && loaded->run_revision == loaded->model.revision) {
        *run = json_object_get(loaded->run_record);
        return true;
    }
    return self->trained ? describe_trainer(self->placed->trainer, run, error)
                         : find_earlier_run(loaded, run, error);
}

bool export_job_make_card(export_job *self, osp_error *error) {
    card_facts facts = {self->request.record, .of_adapter = self->request.adapter_config};
    const bool done = recall_base(self, error) && find_run(self, &facts.run, error);
    buffer_truncate(&self->card, 0);
    if (done)
        card_format(&facts, &self->card);
    json_object_put(facts.run);
    self->request.card = &self->card;
    return done && buffer_check(&self->card, error);
}
