#include "jobs/evaluation.h"

#include "placing/reading.h"

enum { ASSUMED_EVAL_ROWS = 8 };

bool evaluate_rows(placed_model *placed, const osp_rows *rows, osp_score *score, osp_error *error) {
    samples all = {0};
    placed_begin_job(placed);
    bool done = loaded_prepare(placed->loaded, SETTINGS_FOR_INFERENCE, error) &&
                placed_check_same_inference(placed, error) &&
                placed_read_samples(placed, rows, false, ASSUMED_EVAL_ROWS, &all, error);
    if (done) {
        int64_t own_rows = divide_up(all.facts.rows, comm_ranks(placed->runtime->comm));
        workload job = placed_workload(
            placed, (workload){.kind = JOB_EVALUATE,
                               .rows = own_rows,
                               .tokens = min64(all.facts.tokens, own_rows * all.facts.longest_row),
                               .longest = all.facts.longest_row});
        done = placed_ensure(placed, &job, NULL, error) &&
               (placed->runtime->options.dry_run ||
                evaluate(&placed->loaded->model, &all, &placed->batch, &placed->runtime->observer,
                         score, error));
    }
    samples_close(&all);
    return done && source_check_unchanged(&placed->loaded->source, error);
}
