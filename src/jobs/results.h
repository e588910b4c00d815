// The output file of a generation, in which a later run can go on. Only rank 0 has one.
//
// 1. Nothing in the file changes before the first new row is ready.
// 2. From then until its last row, a record of the job lies beside it, in PATH.unfinished.
// 3. A finished file carries that record as a note, which is lost with any change to the file.
// 4. Rows without a record are trusted only once the last of them has come out the same again.
#pragma once

#include "generate/earlier_rows.h"
#include "generate/generate.h"
#include "placing/placed_model.h"

// What decides a job's rows.
typedef struct {
    int64_t began_at; // in seconds since 1970, for chat templates that write the date
    uint64_t model, settings;
    int digest_count;
    uint64_t digests[PROMPT_DIGESTS];
} job_record;

typedef struct {
    runtime *runtime;
    loaded_model *loaded;
    placed_model *placed;
    int64_t steps_trained; // since the model was read from its files
    line_file file;
    path_text record_path;
    bool resume;
    bool stopped, finished; // as far as a record tells
    bool recorded;          // `earlier_job` is known
    job_record earlier_job, job;
    earlier_rows earlier;
    int64_t next, total; // the index of the row that the sink gets next, and the number of rows
    bool writing;
    osp_error failure;
} results;

// Before any work. Close it even after a failure.
bool results_open(results *self, placed_model *placed, const char *path, bool resume,
                  int64_t steps_trained, osp_error *error);
void results_close(results *self);
// Refuses what may neither be replaced nor continued, and sets self->next.
bool results_inspect(results *self, const generation *job, osp_error *error);
osp_sink results_sink(results *self);
// Seals the file if it has every row. Returns false if the generation was not `done`, and if the
// cause was the file, puts that in the error.
bool results_finish(results *self, bool done, osp_error *error);

// Fails if `path` is the output of a generation that has not finished.
bool results_check_absent(const char *path, osp_error *error);
