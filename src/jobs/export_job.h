// One export of a model or its adapter: what it holds, and what it may replace in its folder.
#pragma once

#include "formats/export.h"
#include "placing/placed_model.h"

typedef enum { EXPORT_OF_RUN, EXPORT_OF_MERGE, EXPORT_ON_REQUEST, EXPORT_KINDS } export_kind;

typedef struct {
    parameter *source;
    adapter_name name; // only in an adapter
} exported_tensor;

// It points into itself, so it must not be copied.
typedef struct {
    runtime *runtime;
    loaded_model *loaded;
    placed_model *placed;
    bool trained; // training has begun, so the weights may be in no other file
    export_kind kind;
    export_request request;
    buffer tensors; // of exported_tensor
    // Of the files' tensors: those, where a bank may be many, and then the kept ones.
    buffer forms, names;
    int64_t bytes;
    buffer card;

    const osp_rows *rows[2]; // to train on and to evaluate; or NULL
    json_object *found;      // the folder's record, or NULL
    buffer replaceable;      // of file_stamp
    buffer in_the_way;       // names
} export_job;

// ---- export_job.c, for all ranks together

// Close it even after a failure.
bool export_job_open(export_job *self, placed_model *placed, const char *folder, export_kind kind,
                     bool trained, osp_error *error);
bool export_job_write(export_job *self, osp_error *error);
void export_job_close(export_job *self);
// An export that is a job by itself, from claiming the folder to the last file.
bool export_job_run(placed_model *placed, const char *folder, export_kind kind, bool trained,
                    osp_error *error);

// ---- export_card.c

// In the record, for the card.
bool export_job_name_base(export_job *self, osp_error *error);
// For rank 0 alone, once the record is complete.
bool export_job_make_card(export_job *self, osp_error *error);

// ---- output_folder.c, for rank 0 alone

// What shows a file in the folder to be the job's own.
enum {
    OWN_IF_UNCHANGED = 1, // the record lists it, with the checksum that it has
    OWN_IF_LISTED = 2,    // the record lists it
    OWN_IF_WRITTEN = 4,   // the export has a file of that name
};

bool export_job_begin_record(export_job *self, osp_error *error);
// Fails if the folder is one that the job reads. Reads its record.
bool export_job_look(export_job *self, osp_error *error);
// Who wrote the record that was found; EXPORT_KINDS if there is none.
export_kind export_job_found_kind(const export_job *self);
// Who wrote the weights that are in the folder.
bool export_job_find_writer(const export_job *self, weights_writer *writer, osp_error *error);
// Fails if the file or folder of that name is, or holds, one of the job's inputs.
bool export_job_protect_inputs(const export_job *self, const char *name, osp_error *error);
// Sorts what the export would displace into `replaceable` and `in_the_way`, by the OWN_IF flags.
bool export_job_survey(export_job *self, int proofs, osp_error *error);
// The path of the first file in the way, and the names of some more.
path_text export_job_name_obstacles(const export_job *self);
// All of the above, for an export that is a job by itself. Fails if anything is in the way.
bool export_job_claim(export_job *self, osp_error *error);
