// Generation from one of OpenAI's batch files. Each line is a request, as the server would take it.
#pragma once

#include "jobs/generation_session.h"

// Hands the sink a line in the shape of OpenAI's batch output for each of the job's prompts, in
// their order. One that is refused gets its error there, and fails the call once all are out.
bool batch_file_run(generation_session *session, const generation *job, int64_t began_at,
                    osp_error *error);
