// Choosing a run's best checkpoint, and ending with its weights.
#include "base/decimal.h"
#include "jobs/fit_state.h"

// The first flag that asks for a best score, or NULL.
static const char *choosing_flag(const osp_options *options) {
    return options->load_best_model_at_end                ? "--load-best-model-at-end"
           : options->early_stopping_patience             ? "--early-stopping-patience"
           : options->save_strategy == EVERY_BEST         ? "--save-strategy best"
           : OPTION_GIVEN(options, metric_for_best_model) ? "--metric-for-best-model"
                                                          : NULL;
}

bool fit_check_evaluation_flags(const fit *self, osp_error *error) {
    const osp_options *options = &self->runtime->options;
    const bool has_strategy =
        OPTION_GIVEN(options, eval_strategy) && options->eval_strategy != EVERY_NEVER;
    // A metric by itself asks for nothing where there are no scores.
    const bool compares = options->load_best_model_at_end || options->early_stopping_patience ||
                          options->save_strategy == EVERY_BEST;
    const char *flag = compares                 ? choosing_flag(options)
                       : has_strategy           ? "--eval-strategy"
                       : options->eval_on_start ? "--eval-on-start"
                                                : NULL;
    if (flag && !self->evaluates)
        return FAIL(error, OSP_ERROR_USAGE,
                    "%s needs rows to score: give --eval-data or --eval-fraction", flag);
    if (compares && !has_strategy &&
        (!options->eval_steps || options->eval_strategy == EVERY_NEVER))
        return FAIL(error, OSP_ERROR_USAGE,
                    "%s needs scores during the run: give --eval-steps N or --eval-strategy epoch",
                    flag);
    if (options->load_best_model_at_end && options->save_strategy == EVERY_NEVER)
        return FAIL(
            error, OSP_ERROR_USAGE,
            "--load-best-model-at-end needs checkpoints; --save-strategy best saves the fewest");
    return !options->early_stopping_threshold || options->early_stopping_patience ||
           FAIL(error, OSP_ERROR_USAGE,
                "--early-stopping-threshold needs --early-stopping-patience");
}

void fit_settle_rule(fit *self) {
    const osp_options *options = &self->runtime->options;
    self->chooses_best = self->evaluates && choosing_flag(options);
    self->rule = (best_rule){options->metric_for_best_model,
                             OPTION_GIVEN(options, greater_is_better)
                                 ? options->greater_is_better
                                 : options->metric_for_best_model != METRIC_LOSS,
                             options->early_stopping_patience, options->early_stopping_threshold,
                             self->evaluation.facts.content_hash};
}

void fit_adopt_scores(fit *self) {
    scoreboard *scores = &self->session->trainer.scores;
    const uint64_t judged_by = best_rule_hash(&self->rule);
    if (!self->chooses_best || scores->judged_by == judged_by)
        return;
    if (scores->best.step)
        notify(
            &self->runtime->observer,
            "Step %lld was the best by another metric or on other rows, so the choice starts anew",
            (long long)scores->best.step);
    *scores = (scoreboard){.judged_by = judged_by};
}

bool fit_load_best(fit *self, osp_error *error) {
    trainer *state = &self->session->trainer;
    const trainer last = *state;
    const step_score *best = &last.scores.best;
    self->exported_step = last.steps;
    if (!self->chooses_best || !best->step)
        return true;
    const bool loads = self->runtime->options.load_best_model_at_end;
    notify(&self->runtime->observer,
           "The best score came after step %lld: loss %s, token accuracy %s%s",
           (long long)best->step, decimal_round(best->loss, 5).text,
           decimal_round(best->accuracy, 4).text, loads ? ". The export has its weights" : "");
    if (!loads || best->step == last.steps)
        return true;
    const run_state run = fit_run_state(self);
    const path_text path = checkpoint_path(self->folder, best->step);
    bool whole = !runtime_is_leader(self->runtime) || checkpoint_verify(&run, path.text, error) ||
                 FAIL_WITHIN(error, "--load-best-model-at-end needs %s", path.text);
    if (!comm_vote(self->runtime->comm, "checking the best checkpoint", whole, error))
        return false;
    self->left_last_step = true;
    self->exported_step = 0;
    if (!checkpoint_load(&run, path.text, error))
        return false;
    self->exported_step = best->step;
    state->steps = last.steps;
    state->scores = last.scores;
    return true;
}
