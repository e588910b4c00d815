// A whole training run, from the checks before it to the export.
#pragma once

#include "jobs/training.h"

// `eval_rows` may be NULL, and so may `rows` and `folder` in a dry run.
bool fit_run(training_session *session, const osp_rows *rows, const osp_rows *eval_rows,
             const char *folder, osp_error *error);
