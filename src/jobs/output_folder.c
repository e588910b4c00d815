// The rule for output folders: no input is written to, and no file is replaced unless the job can
// tell that it is its own. docs/outputs.md states it for users.
#include "base/random.h"
#include "base/sizes.h"
#include "formats/row_sources.h"
#include "jobs/export_job.h"
#include "train/run_identity.h"

// ---- Records

static const char *const kind_names[EXPORT_KINDS] = {"train", "merge", "save_pretrained"};

bool export_job_begin_record(export_job *self, osp_error *error) {
    const char *kind = kind_names[self->kind], *type = dtype_name(self->request.type);
    json_object *record = self->request.record = export_record_new();
    return (json_put_text(record, "job", kind, strlen(kind)) &&
            json_put_text(record, "save_dtype", type, strlen(type))) ||
           FAIL_MEMORY(error);
}

export_kind export_job_found_kind(const export_job *self) {
    const char *name = json_object_get_string(json_object_object_get(self->found, "job"));
    export_kind kind = 0;
    while (kind < EXPORT_KINDS && (!name || strcmp(name, kind_names[kind]) != 0))
        kind++;
    return kind;
}

// ---- Inputs

// Fails if `path` is an input, or holds one. A link is followed only at the top, since removing a
// folder follows none within it.
static bool protect_inputs(const export_job *self, const char *path, bool top, osp_error *error) {
    for (int i = 0; i < COUNT_OF(self->rows); i++) {
        if (rows_include(self->rows[i], path))
            return FAIL(error, OSP_ERROR_USAGE,
                        "cannot write %s: it holds the rows to %s, which are only read; choose "
                        "another output folder",
                        path, i ? "evaluate" : "train on");
    }
    if (!loaded_check_destination(self->loaded, path, error))
        return false;
    if (!path_is_folder(path) || (!top && path_is_link(path)))
        return true;
    buffer names = {0};
    bool allowed = folder_list(path, &names, error);
    FOR_EACH_NAME(name, &names) {
        allowed = allowed && protect_inputs(self, path_join(path, name).text, false, error);
    }
    buffer_free(&names);
    return allowed;
}

bool export_job_protect_inputs(const export_job *self, const char *name, osp_error *error) {
    return protect_inputs(self, path_join(self->request.folder, name).text, true, error);
}

bool export_job_look(export_job *self, osp_error *error) {
    export_request regardless = self->request;
    regardless.overwrite = true;
    return export_check_folder(&regardless, error) &&
           export_job_protect_inputs(self, export_config_name(regardless.adapter_config), error) &&
           export_record_read(regardless.folder, &self->found, error);
}

// ---- What an export would displace

bool export_job_find_writer(const export_job *self, weights_writer *writer, osp_error *error) {
    const char *folder = self->request.folder;
    buffer names = {0};
    bool done = !path_exists(folder) || folder_list(folder, &names, error);
    *writer = WEIGHTS_UNKNOWN;
    FOR_EACH_NAME(name, &names) {
        weights_writer of_file = WEIGHTS_UNKNOWN;
        if (done && export_is_weights(name) && path_has_suffix(name, ".safetensors"))
            done = export_find_writer(path_join(folder, name).text, &of_file, error);
        if (of_file != WEIGHTS_UNKNOWN && *writer != WEIGHTS_OTHERS)
            *writer = of_file;
    }
    buffer_free(&names);
    return done;
}

static bool is_own(const export_job *self, const char *name, int proofs, bool *own,
                   osp_error *error) {
    bool listed = json_object_object_get(json_object_object_get(self->found, "files"), name);
    *own = (proofs & OWN_IF_LISTED && listed) ||
           (proofs & OWN_IF_WRITTEN && export_writes(&self->request, name));
    return *own || !(proofs & OWN_IF_UNCHANGED) ||
           export_record_vouches(self->found, self->runtime->io, self->request.folder, name,
                                 placed_buffer_bytes(self->placed), own, error);
}

static bool sort_file(export_job *self, const char *name, int proofs, osp_error *error) {
    const export_request *request = &self->request;
    path_text path = path_join(request->folder, name);
    file_stamp stamp;
    bool own = false, regular = file_take_stamp(path.text, &stamp);
    if (!path_check(path.text, error) ||
        (regular && !request->overwrite && !is_own(self, name, proofs, &own, error)))
        return false;
    if (!own && !request->overwrite && request->spares && !export_writes(request, name))
        return true;
    if (own)
        buffer_append(&self->replaceable, &stamp, sizeof stamp);
    else if (!request->overwrite)
        buffer_append(&self->in_the_way, name, strlen(name) + 1);
    return export_job_protect_inputs(self, name, error);
}

bool export_job_survey(export_job *self, int proofs, osp_error *error) {
    export_request any = self->request;
    any.replaceable = NULL;
    weights_writer writer;
    buffer names = {0};
    bool done =
        export_job_find_writer(self, &writer, error) && export_list_displaced(&any, &names, error);
    if (writer == WEIGHTS_OTHERS) // another program uses the same file names
        proofs &= OWN_IF_UNCHANGED;
    FOR_EACH_NAME(name, &names) {
        done = done && sort_file(self, name, proofs, error);
    }
    buffer_free(&names);
    if (done && path_exists(path_join(any.folder, EXPORT_WORK_FOLDER).text))
        done = export_job_protect_inputs(self, EXPORT_WORK_FOLDER, error) &&
               (any.overwrite || export_check_work(any.folder, error));
    return done && buffer_check(&self->replaceable, error) &&
           buffer_check(&self->in_the_way, error);
}

path_text export_job_name_obstacles(const export_job *self) {
    enum { NAMED = 10 };
    path_text text = {""};
    int count = 0;
    FOR_EACH_NAME(name, &self->in_the_way) {
        if (count++ < NAMED)
            text = *text.text ? path_format("%s, %s", text.text, name)
                              : path_join(self->request.folder, name);
    }
    return count > NAMED ? path_format("%s and %d more", text.text, count - NAMED) : text;
}

// ---- Exports that are a job by themselves

// Weights that were set or trained are in no file, so a merge of them is like no other.
static bool identify_merge(export_job *self, bool *same, osp_error *error) {
    *same = false;
    for (int i = 0; i < self->loaded->model.parameter_count; i++)
        if (self->loaded->model.parameters[i].has_value)
            return true;
    uint64_t hash;
    if (!loaded_fingerprint_weights(self->loaded, &hash, error) ||
        !export_sources_hash(self->loaded->export_sources, &hash, error))
        return false;
    hash = random_derive(random_derive(hash, config_hash(self->loaded->source.config)),
                         self->request.type);
    *same =
        json_object_object_get(self->found, "merged") && hash_agrees(self->found, "merged", hash);
    return hash_put(self->request.record, "merged", hash) || FAIL_MEMORY(error);
}

static bool choose_proofs(export_job *self, int *proofs, osp_error *error) {
    if (self->kind == EXPORT_OF_MERGE) {
        bool same;
        if (!identify_merge(self, &same, error))
            return false;
        *proofs = same ? OWN_IF_UNCHANGED : 0;
        return true;
    }
    // Any earlier export makes way, and what the user has added to it stays.
    if (json_object_object_get(self->found, "files")) {
        self->request.spares = true;
        *proofs = OWN_IF_LISTED;
        return true;
    }
    weights_writer writer;
    if (!export_job_find_writer(self, &writer, error))
        return false;
    *proofs = writer == WEIGHTS_OURS ? OWN_IF_WRITTEN : 0;
    return true;
}

bool export_job_claim(export_job *self, osp_error *error) {
    int proofs;
    return export_job_look(self, error) && export_check_folder(&self->request, error) &&
           choose_proofs(self, &proofs, error) && export_job_survey(self, proofs, error) &&
           (!self->in_the_way.size || export_refuse(export_job_name_obstacles(self).text, error));
}
