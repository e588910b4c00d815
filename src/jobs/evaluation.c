#include "jobs/evaluation.h"

#include "jobs/scored_rows.h"
#include "placing/reading.h"

enum { ASSUMED_EVAL_ROWS = 8 };

static workload workload_of(const placed_model *placed, const dataset_facts *facts,
                            bool writes_rows) {
    const int64_t own_rows = divide_up(facts->rows, comm_ranks(placed->runtime->comm));
    const int64_t chunk_tokens = max64(LARGEST_CHUNK, facts->longest_row);
    return placed_workload(
        placed,
        (workload){.kind = JOB_EVALUATE,
                   .rows = own_rows,
                   .tokens = min64(facts->tokens, own_rows * facts->longest_row),
                   .longest = facts->longest_row,
                   .other_bytes = writes_rows ? scored_rows_bytes(facts, chunk_tokens) : 0});
}

static bool score_samples(placed_model *placed, samples *all, const osp_sink *sink,
                          osp_score *score, osp_error *error) {
    const runtime *shared = placed->runtime;
    model *scorer = &placed->loaded->model;
    if (!sink)
        return evaluate(scorer, all, &placed->batch, NULL, &shared->observer, score, NULL, error);
    spool *waiting = spool_open(shared->io, shared->spill_folder.text, error);
    const bool done = waiting && evaluate_each(scorer, all, &placed->batch, waiting, sink,
                                               &shared->observer, score, error);
    spool_close(waiting);
    return done;
}

bool evaluate_rows(placed_model *placed, const osp_rows *rows, const osp_sink *sink,
                   osp_score *score, osp_error *error) {
    samples all = {0};
    placed_begin_job(placed);
    bool done = loaded_prepare(placed->loaded, SETTINGS_FOR_INFERENCE, error) &&
                placed_check_same_inference(placed, error) &&
                (sink ? placed_read_samples_and_fields(placed, rows, ASSUMED_EVAL_ROWS, &all, error)
                      : placed_read_samples(placed, rows, ASSUMED_EVAL_ROWS, &all, error));
    if (done) {
        workload job = workload_of(placed, &all.facts, sink);
        done =
            placed_ensure(placed, &job, NULL, error) &&
            (placed->runtime->options.dry_run || score_samples(placed, &all, sink, score, error));
    }
    samples_close(&all);
    return done && source_check_unchanged(&placed->loaded->source, error);
}
