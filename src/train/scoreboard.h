// A run's best evaluation, and early stopping, by the rules of transformers' Trainer.
#pragma once

#include "base/json.h"

typedef enum { METRIC_LOSS, METRIC_ACCURACY } metric_kind;

typedef struct {
    metric_kind metric;
    bool greater_is_better;
    int64_t patience;   // 0: never stop early
    double threshold;   // a smaller gain is a new best, but tries the patience all the same
    uint64_t rows_hash; // of the held-out rows
} best_rule;

typedef struct {
    int64_t step; // 0: there is none
    double loss, accuracy;
} step_score;

// Zeroed, it is empty. Checkpoints keep it.
typedef struct {
    step_score latest, best;
    int64_t misses;     // evaluations in a row without a gain
    uint64_t judged_by; // the best_rule_hash of the rule that chose `best`
} scoreboard;

// Rules with the same hash choose the same best.
uint64_t best_rule_hash(const best_rule *rule);
// Compares the latest score with the best.
void scoreboard_judge(scoreboard *self, const best_rule *rule);

static inline bool scoreboard_says_stop(const scoreboard *self, const best_rule *rule) {
    return rule->patience && self->misses >= rule->patience;
}

// As keys of a checkpoint's state.json, or of an output folder's record.
bool scoreboard_put(const scoreboard *self, json_object *object, osp_error *error);
scoreboard scoreboard_read(json_object *object);
